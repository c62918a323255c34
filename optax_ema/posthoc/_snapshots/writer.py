"""Saving snapshots during a run, so that a folder only ever holds one history."""

import jax
from jax.experimental import multihost_utils

from optax_ema._common import checks
from optax_ema._common.trees import Leaves, describe_contents
from optax_ema._common.types import OptState, Path, PyTree
from optax_ema._io.checkpoints import listing, orbax
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.stored import Location
from optax_ema._state.walk import FoundState
from optax_ema.posthoc._snapshots import folders, manifest, power_averages
from optax_ema.posthoc._snapshots.power_averages import Average


class SnapshotWriter:
    """Saves the power averages of a run, for `reconstruct` and `sweep`.

    Open it once, after `init` or after a restore. With several hosts, every process opens it and
    calls `save`. Nothing in the folder is ever overwritten or deleted.

    Opened past step 0 it is a resume: the first `save` moves later snapshots, which belong to the
    abandoned future, under `superseded/`. If its step is saved with other values, it is another
    run, and is refused. Between saved steps that cannot be told, so give each run its own folder.

    Args:
        directory: A local path or a `gs://` one.
        opt_state: Any tree that holds one or more `power_ema` states.
        restart: Lets a run use a folder that holds another's snapshots, which are superseded.
    """

    def __init__(self, directory: Location, opt_state: OptState, *, restart: bool = False) -> None:
        parts = _parts(opt_state)
        self._folder = listing.locate(directory)
        orbax.check_writable(self._folder)
        if self._folder.exists() and not self._folder.is_dir():
            raise NotADirectoryError(f"{self._folder} is a file. Pass a folder for the snapshots.")
        self._opened_at = power_averages.count_of(parts)
        trees = power_averages.trees_of(opt_state, parts, self._opened_at)
        self._shapes, self._restart = _shapes(trees), checks.boolean("restart", restart)
        self._has_taken_over = False
        self._is_resume = self._opened_at > 0
        self._own_history()
        if self._is_resume and self._has_other_values(trees):
            self._is_resume = False
            self._own_history()
        self._seen = self._look()

    def save(self, opt_state: OptState) -> None:
        """Saves every power average in the state, and returns once they are on disk.

        It does nothing if no average has been updated since a save, or at all.
        """
        parts = _parts(opt_state)
        trees = power_averages.trees_of(opt_state, parts, power_averages.count_of(parts))
        self._check_shapes(_shapes(trees), "this writer was opened with")
        kept = None if self._has_taken_over else self._own_history()
        if self._look() != self._seen:
            raise FileExistsError(
                f"Another run is saving into {self._folder}. Give each run a folder of its own."
            )
        if kept is not None:
            self._take_over(kept)

        trees = {average: tree for average, tree in trees.items() if average.time > 0}
        step, saves = max((average.time for average in trees), default=0), self._seen[0]
        if step in saves and not self._has_other_values(trees):
            return
        if 0 < step <= max(saves, default=0):
            raise ValueError(
                f"opt_state is at step {step}, but step {max(saves)} is already saved, from "
                "another history. After a restore or a reset, open a new SnapshotWriter."
            )
        if step:
            multihost_utils.sync_global_devices("optax_ema: folder checked")
            folders.write(self._folder, step, trees, all(part.marks_absent for part in parts))
            self._seen = self._look()

    def _scan(self) -> DiskEntry:
        return DiskEntry(listing.locate(self._folder))

    def _look(self) -> tuple[list[int], orbax.epath.Path]:
        """What any save by another writer changes: it adds a step, or it supersedes one."""
        return list(folders.list_saves(self._scan())[0]), folders.next_superseded(self._folder)

    def _has_other_values(self, trees: dict[Average, PyTree]) -> bool:
        """Whether the step of these averages is saved, from another history."""
        step, saves = max(average.time for average in trees), folders.list_saves(self._scan())[0]
        snapshots = folders.snapshots_in(step, saves[step]) if step in saves else []
        return any(folders.differs(s, trees[s.average]) for s in snapshots if s.average in trees)

    def _own_history(self) -> set[int]:
        """The saved steps that this run continues from, once it is known that it may."""
        saves = folders.list_saves(folder := self._scan())[0]
        if saves and not folders.holds_snapshots(folder):
            raise FileExistsError(
                f"{self._folder} holds checkpoints that are not snapshots. Use another folder."
            )
        if saves and not (self._is_resume or self._restart):
            state = (
                f"has other values at step {self._opened_at}" if self._opened_at else "is at step 0"
            )
            raise FileExistsError(
                f"{self._folder} already holds snapshots, to step {max(saves)}, and opt_state "
                f"{state}. Use another folder, open the writer after restoring that run's "
                "checkpoint, or pass restart=True to move them under superseded/."
            )
        kept = {step for step in saves if step <= self._opened_at and self._is_resume}
        if kept:
            leaves = folders.snapshots_in(max(kept), saves[max(kept)])[0].source.leaves
            self._check_shapes(manifest.shapes(leaves), f"{self._folder} holds")
        return kept

    def _take_over(self, kept: set[int]) -> None:
        multihost_utils.sync_global_devices("optax_ema: folder read")
        if jax.process_index() == 0:
            saves, unfinished = folders.list_saves(self._scan())
            # Latest first: if this is cut short, what remains is still one history.
            later = [save for step, save in reversed(saves.items()) if step not in kept]
            folders.supersede(self._folder, unfinished + later)
        multihost_utils.sync_global_devices("optax_ema: folder cleared")
        self._has_taken_over, self._seen = True, self._look()

    def _check_shapes(self, shapes: dict[Path, tuple[int, ...]], source: str) -> None:
        if shapes != self._shapes:
            raise ValueError(
                f"The averages in opt_state have other leaves or shapes than {source}. "
                "Give each run a folder and a writer of its own."
            )


def _parts(opt_state: OptState) -> list[FoundState]:
    if parts := power_averages.parts_in(opt_state):
        return parts
    raise ValueError(
        f"opt_state holds no power average. It holds {describe_contents(opt_state)}. "
        "Put power_ema(0.05) and power_ema(0.10) last in the chain."
    )


def _shapes(trees: dict[Average, PyTree]) -> dict[Path, tuple[int, ...]]:
    first, *others = (manifest.shapes(Leaves(tree)) for tree in trees.values())
    if any(shapes != first for shapes in others):
        raise ValueError(
            "The power averages in opt_state cover different leaves, so they cannot be mixed. "
            "Give them the same mask, or save each part of the state to a folder of its own."
        )
    return first
