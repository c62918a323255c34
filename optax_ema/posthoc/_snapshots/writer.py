"""`SnapshotWriter`: saving snapshots during a run, so that a folder only ever holds one history.

A writer can meet saves that are not part of its run's history in three ways:

- The run has resumed from an earlier checkpoint. Its first `save` supersedes the later saves.
- They are those of another run. That is an error, unless `restart=True` has them superseded.
- Another writer saves into the folder at the same time. That is always an error.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
from jax.experimental import multihost_utils

from optax_ema._common import checks
from optax_ema._common.trees import Leaves, describe_contents
from optax_ema._common.types import OptState, Path, PyTree, Shape
from optax_ema._io.checkpoints import orbax
from optax_ema._io.checkpoints.hosts import Hosts
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.paths import FilePath, locate
from optax_ema._io.checkpoints.stored import Location
from optax_ema._state.walk import FoundState
from optax_ema.posthoc._snapshots import manifest, power_emas
from optax_ema.posthoc._snapshots.folder import (
    adding_save,
    is_snapshot_folder,
    list_saves,
    next_superseded_path,
    other_writer_error,
    supersede,
)
from optax_ema.posthoc._snapshots.power_emas import PowerEma
from optax_ema.posthoc._snapshots.saves import has_other_values, open_save, write_save


class _FolderState(NamedTuple):
    """What any save by another writer would change, since it adds a step or supersedes one."""

    steps: list[int]
    next_superseded: FilePath


class SnapshotWriter:
    """Saves the power-function EMAs of a run, for `reconstruct` and `sweep`.

    Open it once, after `init` or after a restore. With several hosts, every process opens it and
    calls `save`. Nothing in the folder is ever overwritten or deleted.

    A writer that is opened past step 0 resumes the run. Its first `save` moves any later snapshots,
    which the restore has abandoned, under `superseded/`. If its step is already saved with other
    values, the folder is another run's, and it raises an error. Between saved steps it cannot tell
    that, so give each run its own folder.

    Args:
        directory: A local path or a `gs://` one.
        opt_state: Any pytree that holds one or more `power_ema` states.
        restart: Lets a run use a folder that holds another run's snapshots. The first `save` moves
            them under `superseded/`.
    """

    def __init__(self, directory: Location, opt_state: OptState, *, restart: bool = False) -> None:
        parts = _find_parts_or_raise(opt_state)
        self._folder = locate(directory)
        orbax.check_writable(self._folder)
        if self._folder.exists() and not self._folder.is_dir():
            raise NotADirectoryError(f"{self._folder} is a file. Pass a folder for the snapshots.")
        self._opened_at = power_emas.common_count(parts)
        trees = power_emas.trees_by_ema(opt_state, parts, self._opened_at)
        self._shapes = _common_shapes(trees)
        self._restart = checks.boolean("restart", restart)
        self._hosts = Hosts(is_alone=jax.process_count() == 1)
        self._has_claimed_folder = False  # The first `save` does, by moving other runs' saves away.

        # A state past step 0 is first checked as a resume, which shows that its shapes match. If
        # its values then differ from the saved ones, it is checked again as another run.
        is_past_start = self._opened_at > 0
        self._check_history(is_resume=is_past_start)
        is_another_run = is_past_start and self._conflicts_with_save(trees)
        if is_another_run:
            self._check_history(is_resume=False)
        self._is_resume = is_past_start and not is_another_run
        self._last_seen = self._folder_state()

    def save(self, opt_state: OptState) -> None:
        """Saves every power-function EMA in the state, and returns once they are on disk.

        It writes nothing if no EMA has been updated since the last save, or at all. Even so, the
        first call moves the saves that are not this run's under `superseded/`.
        """
        parts = _find_parts_or_raise(opt_state)
        count = power_emas.common_count(parts)
        trees = power_emas.trees_by_ema(opt_state, parts, count)
        self._check_shapes(_common_shapes(trees), "this writer was opened with")
        if self._has_claimed_folder:
            self._check_no_other_writer()
        else:
            own_steps = self._check_history(is_resume=self._is_resume)
            self._check_no_other_writer()
            self._supersede_all_but(own_steps)

        updated = {ema: tree for ema, tree in trees.items() if ema.time > 0}
        if not updated:
            return
        step = max(ema.time for ema in updated)
        saved_steps = self._last_seen.steps
        if step in saved_steps and not self._conflicts_with_save(updated):
            return
        if saved_steps and step <= max(saved_steps):
            raise ValueError(
                f"opt_state is at step {step}, but step {max(saved_steps)} is already saved, from "
                "another history. After a restore or a reset, open a new SnapshotWriter."
            )

        # No host may write before all have checked, or its save would look like another writer's.
        multihost_utils.sync_global_devices("optax_ema: folder checked")
        marks_holes = all(part.marks_absent for part in parts)
        with adding_save(self._folder, step, self._hosts) as path:
            write_save(path, updated, marks_holes=marks_holes)
        # The folder is not listed again, or what another writer has added would pass for our own.
        self._last_seen = self._last_seen._replace(steps=[*saved_steps, step])

    def _check_history(self, *, is_resume: bool) -> set[int]:
        """Raises an error if this run may not use the folder. Returns the run's own saved steps."""
        folder = self._scan_folder()
        saves = list_saves(folder).finished
        if not saves:
            return set()
        if not is_snapshot_folder(folder):
            raise FileExistsError(
                f"{self._folder} holds checkpoints that are not snapshots. Use another folder."
            )
        if not is_resume:
            if not self._restart:
                raise self._other_run_error(last_step=max(saves))
            return set()

        own_steps = {step for step in saves if step <= self._opened_at}
        if own_steps:
            last_step = max(own_steps)
            snapshot = open_save(last_step, saves[last_step])[0]
            saved_shapes = manifest.stored_shapes(snapshot.source.leaves)
            self._check_shapes(saved_shapes, f"{self._folder} holds")
        return own_steps

    def _other_run_error(self, last_step: int) -> FileExistsError:
        if self._opened_at == 0:
            evidence = "is at step 0"
        else:
            evidence = f"has other values at step {self._opened_at}"
        return FileExistsError(
            f"{self._folder} already holds snapshots, to step {last_step}, and opt_state "
            f"{evidence}. Use another folder, open the writer after restoring that run's "
            "checkpoint, or pass restart=True to move them under superseded/."
        )

    def _check_shapes(self, shapes: dict[Path, Shape], compared_with: str) -> None:
        """Raises an error if `shapes` are not those that this writer was opened with."""
        if shapes != self._shapes:
            raise ValueError(
                f"The EMAs in opt_state have other leaves or shapes than {compared_with}. "
                "Give each run a folder and a writer of its own."
            )

    def _check_no_other_writer(self) -> None:
        """Raises an error if the folder has changed since this writer last looked at it."""
        if self._folder_state() != self._last_seen:
            raise other_writer_error(self._folder)

    def _conflicts_with_save(self, trees: dict[PowerEma, PyTree]) -> bool:
        """Returns whether the step of these EMAs is already saved, with other values."""
        step = max(ema.time for ema in trees)
        saves = list_saves(self._scan_folder()).finished
        if step not in saves:
            return False
        for snapshot in open_save(step, saves[step]):
            if snapshot.ema in trees and has_other_values(snapshot, trees[snapshot.ema]):
                return True
        return False

    def _supersede_all_but(self, own_steps: set[int]) -> None:
        """Moves every other save, finished or not, under `superseded/`. One host does the work."""

        def move_others() -> None:
            saves = list_saves(self._scan_folder())
            if list(saves.finished) != self._last_seen.steps:  # One has appeared since the check.
                raise other_writer_error(self._folder)
            others = [save for step, save in saves.finished.items() if step not in own_steps]
            # Latest first: if this is cut short, what remains is still one history.
            supersede(self._folder, saves.unfinished + others[::-1])

        multihost_utils.sync_global_devices("optax_ema: folder read")
        self._hosts.run_on_writer(move_others)
        self._last_seen = _FolderState(
            sorted(own_steps), next_superseded_path(locate(self._folder))
        )
        self._has_claimed_folder = True

    def _folder_state(self) -> _FolderState:
        steps = list(list_saves(self._scan_folder()).finished)
        return _FolderState(steps, next_superseded_path(self._folder))

    def _scan_folder(self) -> DiskEntry:
        """Returns the folder with no cached listing. `locate` also clears the cache of a bucket."""
        return DiskEntry(locate(self._folder))


def _find_parts_or_raise(opt_state: OptState) -> list[FoundState]:
    """Returns every state of a `power_ema`, or raises an error if there is none."""
    parts = power_emas.find_parts(opt_state)
    if not parts:
        raise ValueError(
            f"opt_state holds no power-function EMA. It holds {describe_contents(opt_state)}. "
            "Put power_ema(0.05) and power_ema(0.10) last in the chain."
        )
    return parts


def _common_shapes(trees: dict[PowerEma, PyTree]) -> dict[Path, Shape]:
    """Returns the shapes of the EMAs' leaves, or raises an error if the EMAs differ in them."""
    first, *others = [manifest.stored_shapes(Leaves(tree)) for tree in trees.values()]
    if any(shapes != first for shapes in others):
        raise ValueError(
            "The power-function EMAs in opt_state cover different leaves, so they cannot be "
            "combined. Give them the same mask, or save each part of the state to a folder of its "
            "own."
        )
    return first
