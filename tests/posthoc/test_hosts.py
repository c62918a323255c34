"""Two real `jax.distributed` processes on this machine."""

import contextlib
import itertools
import socket

import numpy as np
import pytest
from safetensors.numpy import load_file

import optax_ema as oe
from tests.helpers import MODEL, assert_same_bits, background, lay_out, restored, wait_for
from tests.posthoc import host


@contextlib.contextmanager
def two_hosts(folder, stop_at):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with (
        background(host.__file__, folder, 0, port, stop_at) as first,
        background(host.__file__, folder, 1, port, stop_at) as second,
    ):
        yield first, second


@pytest.mark.usefixtures("on_the_cpu")
def test_two_hosts_are_killed_resume_and_match_one_process(tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    lay_out(tmp_path / "like", {MODEL: {"w": np.zeros((8, 3), np.float32)}})
    layers = {f"h.{n}.weight": x.T.copy() for n, x in enumerate(host.STACK)}
    shards = {name: f"model-{n + 1}-of-4.safetensors" for n, name in enumerate(layers)}
    lay_out(tmp_path / "base", {shards[name]: {name: x} for name, x in layers.items()})
    lay_out(tmp_path / "base", {f"{MODEL}.index.json": {"weight_map": shards}})
    with two_hosts(two, stop_at=12) as processes:
        host.run(one)
        for index, process in enumerate(processes):
            wait_for(two / f"waiting {index}", process)
    with two_hosts(two, stop_at=-1) as processes:
        assert [process.wait(timeout=120) for process in processes] == [0, 0]

    assert len(list((two / "snapshots/superseded/0").iterdir())) == 2  # Those of steps 10 and 12.
    assert_same_bits(*(restored(run / f"checkpoints/{host.STEPS}/default") for run in (one, two)))
    rebuilt = (oe.posthoc.reconstruct(run / "snapshots", sigma_rel=0.075) for run in (one, two))
    assert_same_bits(*(result.params for result in rebuilt))

    saved = [restored(two / f"checkpoints/{step}/default")[0]["w"] for step in (8, 16)]
    halves = [np.vstack(list(np.load(two / f"merged {index}.npz").values())) for index in (0, 1)]
    np.testing.assert_allclose(halves, np.split(np.mean(saved, 0), 2), atol=2e-7)
    np.testing.assert_array_equal(load_file(two / "model" / MODEL)["w"], np.vstack(halves))
    assert oe.posthoc.reconstruct(two / "pmap", sigma_rel=12**-0.5).params == 1

    for index, name in itertools.product(range(3), layers):
        np.testing.assert_array_equal(
            load_file(tmp_path / f"shipped{index}" / shards[name])[name], -layers[name]
        )
    assert "was not written" in (tmp_path / "error0").read_text()
    assert "The first process" in (tmp_path / "error1").read_text()
    assert not [*tmp_path.glob("failed"), *tmp_path.glob(".*")]
