"""Listing the snapshots in a snapshot folder, or in a trainer's checkpoints."""

from typing import NamedTuple

from optax_ema._common.messages import warn
from optax_ema._common.trees import Leaves
from optax_ema._common.types import PyTree
from optax_ema._io.checkpoints import finding, items
from optax_ema._io.checkpoints.finding import Checkpoint
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema.posthoc._mean.sources import SourceTree
from optax_ema.posthoc._snapshots import power_emas
from optax_ema.posthoc._snapshots.folder import is_snapshot_folder, list_saves
from optax_ema.posthoc._snapshots.power_emas import Snapshot
from optax_ema.posthoc._snapshots.saves import open_save

FOLDER_ADVICE = "Pass the folder of a SnapshotWriter, or of checkpoints that hold a power_ema."


class _Progress(NamedTuple):
    """A checkpoint's number, and the count of the EMAs in it."""

    step: int
    ema_count: int


def list_snapshots(folder: DiskEntry, needed_step: int | None = None) -> list[Snapshot]:
    """Returns the snapshots in a folder, sorted by step, or raises an error if there is none.

    Args:
        folder: A snapshot folder, a folder of Orbax checkpoints, or one such checkpoint.
        needed_step: The step that is to be reconstructed. A save or a checkpoint that cannot be
            read is then an error only if that step needs it.
    """
    if is_snapshot_folder(folder):
        snapshots = _in_snapshot_folder(folder, needed_step)
    elif folder.is_orbax or any(entry.is_orbax for entry in folder.entries.values()):
        snapshots = _in_checkpoints(finding.find_series(folder).checkpoints, needed_step)
    else:
        snapshots = []
    if not snapshots:
        raise ValueError(
            f"{folder.path} holds no snapshots, and no power-function EMA that has been updated. "
            f"{FOLDER_ADVICE}"
        )
    # An EMA with a long stride may be in several saves with the same time.
    distinct = {(snapshot.step, snapshot.ema): snapshot for snapshot in snapshots}
    return sorted(distinct.values(), key=lambda snapshot: snapshot.step)


def _in_snapshot_folder(folder: DiskEntry, needed_step: int | None) -> list[Snapshot]:
    """Returns the snapshots of each save, up to the first save that reaches `needed_step`."""
    snapshots = []
    for step, save in list_saves(folder).finished.items():
        snapshots += open_save(step, save)
        if needed_step is not None and step >= needed_step:
            break
    return snapshots


def _in_checkpoints(checkpoints: list[Checkpoint], needed_step: int | None) -> list[Snapshot]:
    """Returns the snapshots in a trainer's checkpoints since the EMAs were last reset.

    It goes back from the latest checkpoint, and stops with a warning at the first reset it finds.
    """
    snapshots = []
    later: list[_Progress] = []  # Of the checkpoints taken so far, latest first.
    for checkpoint in reversed(checkpoints):
        path = checkpoint.entry.path
        tree = _open_checkpoint(checkpoint, needed_step)
        if tree is None or checkpoint.step is None:
            continue
        parts = power_emas.find_parts(tree)
        if not parts:
            continue

        try:
            progress = _Progress(checkpoint.step, power_emas.common_count(parts))
            if later and _was_reset_after(progress, following=later[-1], last=later[0]):
                warn(
                    f"The power-function EMAs started again after {path}, so it and all earlier "
                    "checkpoints are left out."
                )
                break
            ema_trees = power_emas.trees_by_ema(tree, parts, progress.ema_count)
        except ValueError as error:
            raise ValueError(f"{path} cannot be used. {error}") from None

        later.append(progress)
        for ema, ema_tree in ema_trees.items():
            if ema.time != 0:
                source = SourceTree(path, Leaves(ema_tree, open_ended=True))
                snapshots.append(Snapshot(ema, source, checkpoint.step))
    return snapshots[::-1]


def _open_checkpoint(checkpoint: Checkpoint, needed_step: int | None) -> PyTree | None:
    """Returns a checkpoint's lazy tree, or None if it is unreadable but after `needed_step`."""
    try:
        return items.whole_tree(checkpoint.entry)
    except ValueError:
        is_needed = needed_step is None or (checkpoint.step or 0) <= needed_step
        if is_needed:
            raise
        return None


def _was_reset_after(current: _Progress, following: _Progress, last: _Progress) -> bool:
    """Returns whether the EMAs were reset between a checkpoint and the following one.

    A count that falls shows a reset. So does a count that is too low for the pace of the later
    checkpoints. At the steps 20, 30 and 40, the counts 5, 8 and 18 rise by one per step from 30 on,
    so the count was 0 at step 22.
    """
    if current.ema_count > following.ema_count:
        return True
    if current.ema_count <= 0:  # It had not started, so there was nothing to reset.
        return False
    # This is following.ema_count < steps_between * later_counts / later_steps, kept in integers.
    # If `following` is the last checkpoint, there is no pace to go by, and both sides are 0.
    steps_between = following.step - current.step
    later_steps = last.step - following.step
    later_counts = last.ema_count - following.ema_count
    return following.ema_count * later_steps < steps_between * later_counts
