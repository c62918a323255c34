"""Two writers that save the same step at once, as when a job is started twice."""

import os
import re
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import optax_ema as oe
from optax_ema import posthoc
from optax_ema.posthoc._snapshots import writer as writer_module
from tests.helpers import background

UNIFORM = 12**-0.5
TX = oe.power_ema(UNIFORM)
OTHER_WRITER = "Another run is saving|already holds snapshots"


def weights(value):
    return {name: np.full(100, value, np.float32) for name in "abc"}


def opened(folder, value):
    """A new writer, and a state of its run at step 1."""
    start = TX.init(weights(0))
    return posthoc.SnapshotWriter(folder, start), oe.update_ema(TX, start, weights(value))


def saved_values(folder):
    params = posthoc.reconstruct(folder, sigma_rel=UNIFORM).params
    return set(np.concatenate(list(params.values())).tolist())


@pytest.mark.parametrize("is_rival_first", [True, False])
@pytest.mark.parametrize("has_rival_saved_before", [True, False])
def test_a_rival_in_the_middle_of_a_save(
    tmp_path, monkeypatch, is_rival_first, has_rival_saved_before
):
    (slow, slow_state), (rival, rival_state) = opened(tmp_path, 1), opened(tmp_path, 2)
    if has_rival_saved_before:  # Only a writer's first save moves unfinished ones away.
        rival.save(TX.init(weights(0)))
    write_save = writer_module.write_save

    def interrupted(*arguments, **options):
        monkeypatch.undo()
        if is_rival_first:
            rival.save(rival_state)
        write_save(*arguments, **options)
        if not is_rival_first:
            rival.save(rival_state)

    monkeypatch.setattr(writer_module, "write_save", interrupted)
    with pytest.raises(FileExistsError, match=OTHER_WRITER):
        slow.save(slow_state)
    assert saved_values(tmp_path) == {2}
    assert set(os.listdir(tmp_path)) <= {"step_0000000001", "superseded"}


def test_a_workspace_that_was_moved_away_is_never_committed(tmp_path, monkeypatch):
    (slow, state), (rival, _) = opened(tmp_path, 1), opened(tmp_path, 2)
    write_save = writer_module.write_save

    def interrupted(*arguments, **options):
        rival.save(TX.init(weights(0)))
        write_save(*arguments, **options)

    monkeypatch.setattr(writer_module, "write_save", interrupted)
    with pytest.raises(FileExistsError, match=OTHER_WRITER):
        slow.save(state)
    assert os.listdir(tmp_path) == ["superseded"]


def test_a_save_that_appears_after_the_check_is_not_superseded(tmp_path, monkeypatch):
    (slow, slow_state), (rival, rival_state) = opened(tmp_path, 1), opened(tmp_path, 2)
    check = slow._check_no_other_writer
    monkeypatch.setattr(slow, "_check_no_other_writer", lambda: check() or rival.save(rival_state))
    with pytest.raises(FileExistsError, match=OTHER_WRITER):
        slow.save(slow_state)
    assert saved_values(tmp_path) == {2}


def race(root, value, rounds):
    """One of two processes. In each round, the second starts a little later."""
    for number in range(rounds):
        writer, state = opened(root / f"snapshots {number}", value)
        (root / f"ready {number} {value}").touch()
        while not (root / f"ready {number} {3 - value}").exists():
            time.sleep(0.001)
        time.sleep(0.1 * (value - 1) * (number / rounds) ** 3)
        outcome = "saved"
        try:
            writer.save(state)
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
        (root / f"outcome {number} {value}").write_text(outcome)


@pytest.mark.parametrize("rounds", [6, pytest.param(24, marks=pytest.mark.full)])
def test_two_processes_leave_one_whole_snapshot_and_one_clear_error(tmp_path, rounds):
    with (
        background("-m", __name__, tmp_path, 1, rounds) as first,
        background("-m", __name__, tmp_path, 2, rounds) as second,
    ):
        assert (first.wait(timeout=240), second.wait(timeout=240)) == (0, 0)
    for number in range(rounds):
        outcomes = {(tmp_path / f"outcome {number} {n}").read_text(): n for n in (1, 2)}
        assert saved_values(tmp_path / f"snapshots {number}") == {outcomes.pop("saved")}
        (error,) = outcomes
        assert re.match(f"FileExistsError: .*({OTHER_WRITER})", error)


if __name__ == "__main__":
    race(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
