"""Finding the power-function EMAs in an optimizer's state, whether it is live or on disk."""

from typing import NamedTuple

import numpy as np

from optax_ema._common import checks
from optax_ema._common.trees import Leaves, format_path
from optax_ema._common.types import Leaf, OptState, PyTree
from optax_ema._ema import ParamsEmaState
from optax_ema._io.checkpoints import stored
from optax_ema._io.checkpoints.stored import LazyArray
from optax_ema._state.read import check_readable
from optax_ema._state.search import find_all, merge_parts
from optax_ema._state.walk import FoundState
from optax_ema.posthoc._checkpoints.stored_ema import check_readable_on_disk
from optax_ema.posthoc._mean.sources import SourceTree


class PowerEma(NamedTuple):
    """Identifies a power-function EMA as of one update. The fields are also keys of a manifest.

    Attributes:
        sigma_rel: Its length.
        update_every: Its stride.
        time: Its count at that update.
    """

    sigma_rel: float
    update_every: int
    time: int


class Snapshot(NamedTuple):
    """A power-function EMA on disk.

    Attributes:
        ema: Which EMA it is, and as of which time.
        source: Its weights, unread.
        step: The number of its checkpoint or, in a snapshot folder, `ema.time`.
    """

    ema: PowerEma
    source: SourceTree
    step: int


def find_parts(opt_state: OptState) -> list[FoundState]:
    """Returns every state of a `power_ema`. Under `optax.partition`, one EMA has several."""
    return [part for part in find_all(opt_state, ParamsEmaState) if part.is_power_ema]


def common_count(parts: list[FoundState]) -> int:
    """Returns the count of the EMAs, or raises an error if it is not one plain number for all."""
    counts = _read_scalars([part.scalar("ema_count") for part in parts])
    if checks.is_traced(counts[0]) or np.ndim(counts[0]) > 0:
        raise ValueError(
            f"The state has the count {counts[0]}, not a plain number. Save outside jit, and take "
            "one copy of a state that pmap or vmap has stacked: "
            "jax.tree.map(lambda x: x[0], state)."
        )
    distinct = {int(count) for count in counts}
    if len(distinct) > 1:
        raise ValueError(
            f"The power-function EMAs have the unequal counts {sorted(distinct)}, so their steps "
            "do not line up. Start them all again together, with reset_ema or migrate."
        )
    return distinct.pop()


def trees_by_ema(
    opt_state: OptState, parts: list[FoundState], count: int
) -> dict[PowerEma, PyTree]:
    """Returns the weights of each EMA, with the parts of `optax.partition` put together.

    Raises an error if an EMA is misplaced in its chain, such as before the optimizer.

    Args:
        opt_state: The whole state.
        parts: The result of `find_parts`.
        count: The result of `common_count`.
    """
    parts_by_ema: dict[PowerEma, list[FoundState]] = {}
    for part in parts:
        parts_by_ema.setdefault(_identify(part, count), []).append(part)
    trees = {ema: merge_parts(group, "ema_params") for ema, group in parts_by_ema.items()}

    is_on_disk = isinstance(parts[0].scalar("ema_count"), LazyArray)
    check = check_readable_on_disk if is_on_disk else check_readable
    for ema, tree in trees.items():
        if Leaves(tree):
            check(opt_state, parts_by_ema[ema])
    return trees


def _identify(part: FoundState, count: int) -> PowerEma:
    """Returns the length and the stride that a state records, and the time of its last update."""
    profile = Leaves(part.field("ema_profile"))
    recorded = [profile[("sigma_rel",)], profile[("update_every",)]]
    stored_sigma_rel, stored_stride = _read_scalars(recorded)
    # By way of text, a float32 becomes 0.05 and not 0.0500000007.
    sigma_rel = float(str(np.asarray(stored_sigma_rel)))
    if not sigma_rel > 0:  # An update with other options than the recorded ones marks it so.
        raise ValueError(
            f"The sigma_rel or the stride of the power-function EMA at {format_path(part.path)} "
            "changed in mid-run, so it has no profile. Start the EMAs again, with reset_ema or "
            "migrate, and save them to a new folder."
        )
    update_every = int(stored_stride)
    time = count // update_every * update_every
    return PowerEma(sigma_rel, update_every, time)


def _read_scalars(scalars: list[Leaf]) -> list[Leaf]:
    """Reads scalars that are on disk, and returns live ones as they are."""
    if not isinstance(scalars[0], LazyArray):
        return scalars
    values = stored.read(dict(enumerate(scalars)))
    return list(values.values())
