"""An index, a header or a manifest that is huge, deep or damaged is refused before it is parsed."""

import json
import shutil

import numpy as np
import pytest

import optax_ema as oe
from optax_ema import posthoc
from optax_ema._io.checkpoints import listing
from optax_ema.posthoc._snapshots import saves
from tests.helpers import DATA, MODEL, lay_out, refused

TEXTS = {
    "long": lambda: b" " * listing.MAX_JSON_BYTES + b"{}",
    "wide": lambda: b"[" + b"[]," * listing.MAX_JSON_VALUES + b"[]]",
    "not ASCII": lambda: '"🙂"'.encode() + b" " * (listing.MAX_JSON_BYTES // 4),
    "deep": lambda: b"[" * 10**5 + b"]" * 10**5,
    "cut": lambda: b'{"weight_map": {',
    "no dict": lambda: b'{"weight_map": [1], "format": 1, "averages": []}',
    "no names": lambda: b'{"weight_map": {"w": [1]}, "format": 1, "averages": {"a": 1}}',
    "long path": lambda: b'{"weight_map": {"w": "%s"}}' % (b"a/" * 10**6),
    "empty": lambda: b'{"weight_map": {}, "format": 1, "averages": {}}',
}


@pytest.mark.parametrize("kind", TEXTS)
def test_each_is_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(saves, "_MANIFEST_LIMIT_FACTOR", 1)
    text, cause = TEXTS[kind](), "has over" if kind in ("long", "wide") else ""
    snapshots = shutil.copytree(DATA / "snapshots_v1", tmp_path / "snapshots")
    (snapshots / "step_0000000003/manifest/metadata").write_bytes(text)
    with refused(f"0003 is damaged.*{cause}"):
        posthoc.reconstruct(snapshots, sigma_rel=0.2)
    (index := tmp_path / f"{MODEL}.index.json").write_bytes(text)
    (file := tmp_path / "a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    for path in (index, file):
        with refused(f"{path.name} is damaged.*{cause}"):
            posthoc.merge(path)


def test_an_index_of_the_largest_models_is_within_the_limits():
    name, shard = "model.layers.60.mlp.experts.{}.down_proj.weight_scale_inv", "model-{0}-of-{0}"
    names = {name.format(i): shard.format("00163") + ".safetensors" for i in range(200_000)}
    assert (
        listing.parse_json(json.dumps({"weight_map": names}, indent=2).encode())["weight_map"]
        == names
    )


def test_a_tokenizers_config_has_no_limit(tmp_path, monkeypatch):
    like = lay_out(tmp_path / "like", {MODEL: 1, "tokenizer_config.json": {"a": [0] * 100}})
    monkeypatch.setattr(listing, "MAX_JSON_VALUES", 50)
    oe.pytorch.save_like(tmp_path / "out", {"w": np.float32([2])}, like=like)
    assert (tmp_path / "out/tokenizer_config.json").exists()


def test_no_snapshot_is_written_that_could_not_be_read(tmp_path, monkeypatch):
    tx, params = oe.power_ema(), {"w": np.float32([1])}
    state = oe.update_ema(tx, tx.init(params), params)
    monkeypatch.setattr(listing, "MAX_JSON_VALUES", 1)
    with refused("has over"):
        posthoc.SnapshotWriter(tmp_path, state).save(state)
    assert not any(tmp_path.iterdir())


def test_a_manifest_may_have_200_000_leaves_in_each_of_two_emas():
    path = ["model", "layers", 60, "mlp", "experts", 255, "down_proj", "kernel", "value"]
    leaves = [{"path": path, "shape": [2048, 7168], "dtype": "bfloat16"}] * 200_000
    record = {"leaves": leaves, "checksums": dict.fromkeys(range(200_000), 2**32 - 1)}
    text = json.dumps({"averages": {"average_0": record, "average_1": record}}).encode()
    with refused("has over"):
        listing.check_json_size(text)
    listing.check_json_size(text, saves._MANIFEST_LIMIT_FACTOR)


def test_a_snapshot_opens_whose_manifest_is_over_the_limit_of_an_index(tmp_path, monkeypatch):
    tx, params = oe.power_ema(0.1), {"w": np.float32([1])}
    state = oe.update_ema(tx, tx.init(params), params)
    monkeypatch.setattr(listing, "MAX_JSON_VALUES", 10)
    posthoc.SnapshotWriter(tmp_path, state).save(state)
    assert posthoc.reconstruct(tmp_path, sigma_rel=0.1).params == params
