import re

import numpy as np

from tests.helpers import assert_same_bits, background, python, restored, wait_for


def held_out(result):
    """The loss and the accuracy in each line that an example reports."""
    assert result.returncode == 0, result.stderr
    rows = re.findall(r"held-out loss ([\d.]+)  accuracy ([\d.]+)%", result.stdout)
    return [tuple(map(float, row)) for row in rows]


def test_in_the_demo_the_average_wins():
    (live_loss, _), (loss, accuracy) = held_out(python("examples/train_mnist.py"))
    assert loss < live_loss
    assert accuracy >= 95


def test_the_sharded_example_learns():
    assert held_out(python("examples/train_sharded.py"))[1][1] >= 95


def test_the_linen_example_ends_the_same_after_a_kill(tmp_path):
    # An odd interval stops it with a gradient half accumulated.
    command = ["examples/train_linen.py", "--batches=750", "--save-every=151", "--checkpoints"]
    with background(*command, tmp_path / "killed") as process:
        wait_for(tmp_path / "killed/151", process)
    assert not (tmp_path / "killed/750").exists()
    resumed, unbroken = (python(*command, tmp_path / name) for name in ("killed", "unbroken"))
    assert "Resuming" in resumed.stdout
    assert held_out(resumed) == held_out(unbroken)
    assert_same_bits(
        *(restored(tmp_path / name / "750/default") for name in ("killed", "unbroken"))
    )


def test_fine_tuning_carries_what_still_fits():
    result = python("examples/fine_tune.py")
    assert held_out(result)[-1][1] >= 95
    started, dropped = re.findall(r"^(?:started|dropped): (.*)", result.stdout, re.M)
    assert {"mu/body/kernel", "mu/head/kernel", "ema_count"} <= set(started.split(", "))
    assert "mu/hidden/kernel" not in started
    assert all("/head/" in name for name in dropped.split(", "))


def test_in_less_memory_it_learns_as_float32_does():
    options = "--optimizers=adamw", "--seeds=1", "--steps=100", "--rate=1e-4"
    result = python("examples/low_memory.py", *options)
    rows = re.findall(r"live ([\d.]+), averaged ([\d.]+).* ([\d.]+) bytes", result.stdout)
    assert len(rows) == 4, result.stderr
    full, *narrow = np.float64(rows)
    assert [row[2] for row in (full, *narrow)] == [16, 8, 8, 6.1]
    assert full[0] < 0.75 * np.log(256)  # A guess scores the logarithm.
    np.testing.assert_allclose([row[:2] for row in narrow], [full[:2]] * 3, rtol=0.005)
