"""The power averages in a state, whether that is live or still on disk."""

from typing import NamedTuple

import numpy as np

from optax_ema._common import checks
from optax_ema._common.messages import warn
from optax_ema._common.trees import Leaves, format_path
from optax_ema._common.types import Leaf, OptState, PyTree
from optax_ema._ema import ParamsEmaState
from optax_ema._io.checkpoints import items
from optax_ema._io.checkpoints.finding import Checkpoint
from optax_ema._io.checkpoints.stored import LazyArray, read
from optax_ema._state.read import check_readable
from optax_ema._state.search import find_all, merge_parts
from optax_ema._state.walk import FoundState
from optax_ema.posthoc._mixing.extract import check_readable_on_disk
from optax_ema.posthoc._mixing.sums import SourceTree


class Average(NamedTuple):
    """A power average, as of its last update at `time`."""

    sigma_rel: float
    update_every: int
    time: int


class Snapshot(NamedTuple):
    """`step` is what the user knows it by: its checkpoint's number, or else the average's time."""

    average: Average
    source: SourceTree
    step: int


def parts_in(opt_state: OptState) -> list[FoundState]:
    return [part for part in find_all(opt_state, ParamsEmaState) if part.is_power_ema]


def count_of(parts: list[FoundState]) -> int:
    """The calls so far, on which all the power averages of a run must agree."""
    counts = _values([part.scalar("ema_count") for part in parts])
    if checks.is_traced(counts[0]) or np.ndim(counts[0]):
        raise ValueError(
            f"The state has the count {counts[0]}, not a plain number. Save outside jit, and take "
            "one copy of a state that pmap or vmap has stacked: "
            "jax.tree.map(lambda x: x[0], state)."
        )
    if len(distinct := set(map(int, counts))) > 1:
        raise ValueError(
            f"The power averages have the unequal counts {sorted(distinct)}, so they share no "
            "clock. Start them all again together, with reset_ema or migrate."
        )
    return distinct.pop()


def trees_of(opt_state: OptState, parts: list[FoundState], count: int) -> dict[Average, PyTree]:
    """Each average's tree, with the parts of `optax.partition` put together."""
    groups: dict[Average, list[FoundState]] = {}
    for part in parts:
        profile = Leaves(part.field("ema_profile"))
        width, every = _values([profile["sigma_rel",], profile["update_every",]])
        sigma_rel = float(str(np.asarray(width)))  # 0.05, not 0.0500000007
        if not sigma_rel > 0:
            raise ValueError(
                f"The sigma_rel or the stride of the power average at {format_path(part.path)} changed in "
                "mid-run, so it has no profile. Start the power averages again, with reset_ema or "
                "migrate, and save them to a new folder."
            )
        average = Average(sigma_rel, int(every), count // int(every) * int(every))
        groups.setdefault(average, []).append(part)
    trees = {average: merge_parts(group, "ema_params") for average, group in groups.items()}
    for average in (average for average, tree in trees.items() if Leaves(tree)):
        if isinstance(parts[0].scalar("ema_count"), LazyArray):
            check_readable_on_disk(opt_state, groups[average])
        else:
            check_readable(opt_state, groups[average])
    return trees


def in_checkpoints(checkpoints: list[Checkpoint], until: int | None) -> list[Snapshot]:
    """The power averages in a trainer's checkpoints, since they last started again."""
    snapshots, later = list[Snapshot](), list[tuple[int, int]]()
    for entry, step, _ in reversed(checkpoints):
        try:
            path, whole = entry.path, items.whole_tree(entry)
        except ValueError:
            if until is None or (step or 0) <= until:
                raise
            continue
        if step is None or not (parts := parts_in(whole)):
            continue
        try:
            count = count_of(parts)
            if later and _is_before_a_restart(step, count, later):
                warn(
                    f"The power averages started again after {path}, so it and all earlier "
                    "checkpoints are left out."
                )
                break
            trees = trees_of(whole, parts, count)
        except ValueError as error:
            raise ValueError(f"{path} cannot be used. {error}") from None
        later.append((step, count))
        for average, tree in trees.items():
            if average.time:
                source = SourceTree(path, Leaves(tree, open_ended=True))
                snapshots.append(Snapshot(average, source, step))
    return snapshots[::-1]


def _is_before_a_restart(step: int, count: int, later: list[tuple[int, int]]) -> bool:
    """`later` has the step and the count of each later checkpoint, from the last one backward."""
    (last_step, last_count), (next_step, next_count) = later[0], later[-1]
    if count > next_count:
        return True
    # At the pace of the later ones, their count was 0 only after this checkpoint's step.
    return count > 0 and (next_step - step) * (last_count - next_count) > next_count * (
        last_step - next_step
    )


def _values(scalars: list[Leaf]) -> list[Leaf]:
    return (
        list(read(dict(enumerate(scalars))).values())
        if isinstance(scalars[0], LazyArray)
        else scalars
    )
