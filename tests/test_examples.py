import re

import numpy as np
import pytest

from tests.helpers import assert_same_bits, background, restored, wait_for


def held_out(printed):
    """The loss and the accuracy in each line that an example reports."""
    rows = re.findall(r"held-out loss ([\d.]+)  accuracy ([\d.]+)%", printed)
    assert rows
    return [tuple(map(float, row)) for row in rows]


@pytest.mark.long
def test_in_the_demo_the_average_wins(example):
    (live_loss, _), (loss, accuracy) = held_out(example("examples/train_mnist.py"))
    assert loss < live_loss
    assert accuracy >= 95


@pytest.mark.long
def test_the_sharded_example_learns(example):
    assert held_out(example("examples/train_sharded.py"))[1][1] >= 95


@pytest.mark.long
def test_the_linen_example_ends_the_same_after_a_kill(example, tmp_path):
    command = ["examples/train_linen.py", "--steps=400", "--save-every=75", "--checkpoints"]
    with background(*command, tmp_path / "killed") as process:
        wait_for(tmp_path / "killed/75", process)
    assert not (tmp_path / "killed/400").exists()
    resumed, unbroken = (example(*command, tmp_path / name) for name in ("killed", "unbroken"))
    assert "Resuming" in resumed
    assert held_out(resumed) == held_out(unbroken)
    assert_same_bits(
        *(restored(tmp_path / name / "400/default") for name in ("killed", "unbroken"))
    )


@pytest.mark.long
def test_fine_tuning_carries_what_still_fits(example):
    result = example("examples/fine_tune.py")
    assert held_out(result)[-1][1] >= 95
    started, dropped = re.findall(r"^(?:started|dropped): (.*)", result, re.M)
    assert {"mu/body/kernel", "mu/head/kernel", "ema_count"} <= set(started.split(", "))
    assert "mu/hidden/kernel" not in started
    assert all("/head/" in name for name in dropped.split(", "))


@pytest.mark.parametrize(
    "sizes",
    [
        {"low_memory int8": 6.1},
        pytest.param({"plain bfloat16": 8, "low_memory bfloat16": 8}, marks=pytest.mark.full),
    ],
)
def test_in_less_memory_it_learns_as_float32_does(example, sizes):
    options = "--optimizers=adamw", "--seeds=1", "--steps=100", "--rate=1e-4"
    printed = example("examples/low_memory.py", *options, "--recipes", "float32", *sizes)
    rows = re.findall(r"live ([\d.]+), averaged ([\d.]+).* ([\d.]+) bytes", printed)
    full, *narrow = np.float64(rows)
    assert [row[2] for row in (full, *narrow)] == [16, *sizes.values()]
    assert full[0] < 0.75 * np.log(256)  # A guess scores the logarithm.
    np.testing.assert_allclose([row[:2] for row in narrow], [full[:2]] * len(sizes), rtol=0.005)
