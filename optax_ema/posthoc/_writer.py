"""Saving snapshots during a run, so that a folder only ever holds one history."""

import jax
import numpy as np
from jax.experimental import multihost_utils

from optax_ema import _checks
from optax_ema._ema import ParamsEmaState
from optax_ema._search import Found, contents, find_all, merged
from optax_ema._trees import Leaves, PyTree
from optax_ema.posthoc import _folder, _layout


class SnapshotWriter:
    """Saves the power averages of a run, for `reconstruct` and `sweep`.

    Open it once, after `init` or after a restore. With several hosts, every process opens it and
    calls `save`. Nothing in the folder is ever overwritten or deleted.

    Opened past step 0 it is a resume: the first `save` moves later snapshots, which belong to the
    abandoned future, under `superseded/`. It cannot tell a resume from another run with the same
    shapes that is past step 0, so give each run a folder of its own.

    Args:
        directory: A local path or a `gs://` one.
        opt_state: Any tree that holds one or more `power_ema` states.
        restart: Lets a run at step 0 use a folder that holds snapshots, which are superseded.
    """

    def __init__(
        self, directory: _folder.Directory, opt_state: PyTree, *, restart: bool = False
    ) -> None:
        parts = _power_averages(opt_state)
        self._folder = _folder.locate(directory)
        self._opened_at = max(int(part.scalar("ema_count")) for part in parts)
        self._may_supersede = _checks.flag("restart", restart) or self._opened_at > 0
        self._shapes = _shapes(_trees(parts))
        self._saved: set[int] | None = None  # The steps of this history, from the first save on.
        self._own_history()

    def save(self, opt_state: PyTree) -> None:
        """Saves every power average in the state, and returns once they are on disk.

        It does nothing if no average has been updated since a save, or at all.
        """
        parts = _power_averages(opt_state)
        trees = _trees(parts)
        self._check_shapes(_shapes(trees), "this writer was opened with")
        if self._saved is None:
            self._saved = self._take_over()
        trees = {average: tree for average, tree in trees.items() if average.time > 0}
        step = max((average.time for average in trees), default=0)
        if step == 0 or step in self._saved:
            return
        if step < max(self._saved, default=0):
            raise ValueError(
                f"opt_state is at step {step}, but step {max(self._saved)} is already saved. "
                "After a restore or a reset, open a new SnapshotWriter."
            )
        if _folder.list_saves(self._folder)[0].keys() - self._saved:
            raise FileExistsError(
                f"Another run is saving into {self._folder}. Give each run a folder of its own."
            )
        _folder.write(self._folder, step, trees, all(part.marks_holes for part in parts))
        self._saved.add(step)

    def _own_history(self) -> set[int]:
        """The saved steps that this run continues from, once it is known that it may."""
        saves = _folder.list_saves(self._folder)[0]
        if saves and not self._may_supersede:
            raise FileExistsError(
                f"{self._folder} already holds snapshots, to step {max(saves)}, and opt_state is "
                "at step 0. Use another folder, open the writer after restoring a checkpoint, or "
                "pass restart=True to move them under superseded/."
            )
        kept = {step for step in saves if step <= self._opened_at}
        if kept:
            entries = _folder.snapshots_in(saves[max(kept)])[0].entries
            self._check_shapes(_layout.shapes(entries), f"{self._folder} holds")
        return kept

    def _take_over(self) -> set[int]:
        kept = self._own_history()
        multihost_utils.sync_global_devices("optax_ema: folder read")
        if jax.process_index() == 0:
            saves, unfinished = _folder.list_saves(self._folder)
            # Latest first: if this is cut short, what remains is still one history.
            later = [save for step, save in reversed(saves.items()) if step not in kept]
            _folder.supersede(self._folder, unfinished + later)
        multihost_utils.sync_global_devices("optax_ema: folder cleared")
        return kept

    def _check_shapes(self, shapes: list[object], source: str) -> None:
        if shapes != self._shapes:
            raise ValueError(
                f"The averages in opt_state have other leaves or shapes than {source}. "
                "Give each run a folder and a writer of its own."
            )


def _power_averages(opt_state: PyTree) -> list[Found]:
    averages = find_all(opt_state, ParamsEmaState)
    parts = [part for part in averages if jax.tree.leaves(part.field("ema_profile"))]
    if not parts:
        raise ValueError(
            f"opt_state holds no power average. It holds {contents(opt_state)}. "
            "Put power_ema(0.05) and power_ema(0.10) last in the chain."
        )
    count = parts[0].scalar("ema_count")
    if _checks.is_traced(count) or np.ndim(count):
        raise ValueError(
            f"opt_state has the count {count}, not a plain number. Save outside jit, and take one "
            "copy of a state that pmap or vmap has stacked."
        )
    return parts


def _trees(parts: list[Found]) -> dict[_folder.Average, PyTree]:
    """Each average's tree, with the parts of `optax.partition` put together."""
    groups: dict[_folder.Average, list[Found]] = {}
    for part in parts:
        profile = Leaves(part.field("ema_profile"))
        every = int(profile["update_every",])
        time = int(part.scalar("ema_count")) // every * every
        sigma_rel = float(str(np.asarray(profile["sigma_rel",])))  # 0.05, not 0.0500000007
        groups.setdefault(_folder.Average(sigma_rel, every, time), []).append(part)
    return {average: merged(group, "ema_params") for average, group in groups.items()}


def _shapes(trees: dict[_folder.Average, PyTree]) -> list[object]:
    first, *others = (_layout.shapes(_layout.encode(tree)[0]) for tree in trees.values())
    if any(shapes != first for shapes in others):
        raise ValueError(
            "The power averages in opt_state cover different leaves, so they cannot be mixed. "
            "Give them the same mask, or save each part of the state to a folder of its own."
        )
    return list(first)
