"""Orbax checkpoints and snapshots in a bucket, which is in memory here."""

import numpy as np
import orbax.checkpoint as ocp
import pytest

from optax_ema import posthoc
from optax_ema._io.checkpoints import output
from tests.checkpoints.bucket import mount
from tests.helpers import MODEL, lay_out, refused
from tests.posthoc.test_folder import mean, save_run


@pytest.fixture
def bucket(monkeypatch):
    bucket = mount(monkeypatch)
    for step in (1, 3):
        ocp.PyTreeCheckpointer().save(f"gs://b/run/{step}", {"w": np.float32([step])})
    return bucket


def test_each_merge_sees_what_another_process_has_saved_since(bucket):
    assert posthoc.merge("gs://b/run").params == {"w": 2}
    for key in (key for key in bucket.keys() if key.startswith("b/run/3/")):  # noqa: SIM118
        bucket.store[key.replace("/3/", "/5/")] = bucket.store[key]
        if not key.endswith("commit_success.txt"):
            bucket.store[key.replace("/3/", "/7/")] = bucket.store[key]
    assert bucket.ls("b/run", detail=False) == ["b/run/1", "b/run/3"]
    assert posthoc.merge("gs://b/run").steps == (1, 3, 5)


def test_a_failed_out_is_removed_and_a_retry_works(bucket, command, monkeypatch):
    def fail(*_):
        assert any(key.startswith("b/best/") for key in bucket.keys())  # noqa: SIM118
        raise OSError("The network is down")

    before = bucket.keys()
    with monkeypatch.context() as patch:
        patch.setattr(ocp.PyTreeCheckpointHandler, "finalize", fail)
        patch.setattr(output, "_QUIET_SECONDS", 0.1)
        assert "The network is down" in command("merge", "gs://b/run", "--out=gs://b/best")
    assert bucket.keys() == before
    assert "Wrote" in command("merge", "gs://b/run", "--out=gs://b/best")
    assert "already exists" in command("merge", "gs://b/run", "--out=gs://b/best")
    assert posthoc.merge("gs://b/best").params == {"w": 2}


def test_all_but_orbax_is_refused_before_any_work(bucket, command, tmp_path):
    local = lay_out(tmp_path / "model", {MODEL: 1})
    bucket.store[f"b/hf/checkpoint-1/{MODEL}"] = (local / MODEL).read_bytes()
    before = bucket.keys()
    for source in ("gs://b/hf", f"gs://b/hf/checkpoint-1/{MODEL}"):
        with refused("only Orbax checkpoints are read"):
            posthoc.merge(source)
    for arguments in [
        "gs://b/run --out=gs://b/mean.safetensors",
        "gs://b/run --like=model --out=gs://b/best",
        "gs://b/run --like=gs://b/hf --out=best",
        "model --like=gs://b/hf --out=best",
        "model --out=gs://b/best",
    ]:
        assert "is in a bucket, where only Orbax" in command("merge", *arguments.split())
    assert (bucket.keys(), list(tmp_path.iterdir())) == (before, [local])


def test_snapshots_are_saved_superseded_and_rebuilt(bucket):
    history = save_run("gs://b/snapshots", [1, 3, 100])
    save_run("gs://b/snapshots", [5], history[2])
    assert mean("gs://b/snapshots") == 3
    assert mean("gs://b/snapshots/superseded/0") == 104 / 3
