"""Two real `jax.distributed` processes on this machine."""

import contextlib
import socket

import optax_ema as oe
from tests import host
from tests.helpers import assert_same_bits, background, restored, wait_for


@contextlib.contextmanager
def two_hosts(folder, stop_at):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with (
        background(host.__file__, folder, 0, port, stop_at) as first,
        background(host.__file__, folder, 1, port, stop_at) as second,
    ):
        yield first, second


def test_two_hosts_are_killed_resume_and_match_one_process(tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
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
