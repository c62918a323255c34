"""`read_average`: the EMA in the optimizer state of one checkpoint.

A tree that is only to be read is described as a `WeightedMean` of one source. So it is loaded and
saved by the same code as a merge.
"""

from __future__ import annotations

import numpy as np

from optax_ema._common.storage import copy_tree
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Name, Params, PyTree
from optax_ema._ema import ParamsEmaState
from optax_ema._io.checkpoints import finding, items, listing, stored
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.stored import Location
from optax_ema._state.flattened import is_one_vector
from optax_ema._state.read import (
    averages_params_collection,
    check_not_empty,
    check_readable,
    has_values,
    is_fresh,
)
from optax_ema._state.search import find_all, find_ema, leaves_of
from optax_ema._state.walk import FoundState
from optax_ema.posthoc._mean.loading import load
from optax_ema.posthoc._mean.sources import SourceTree
from optax_ema.posthoc._mean.weighted_mean import WeightedMean


def read_average(
    checkpoint: Location, *, step: int | None = None, name: Name = None, params: Params = None
) -> Params:
    """Returns the EMA in an Orbax checkpoint, as `ema_params` would, and reads nothing else.

    Args:
        checkpoint: One checkpoint, or the folder of a `CheckpointManager`.
        step: In a folder, the checkpoint's number. The default is the latest.
        name: Chooses among several EMAs, as in `ema_params`. The name of an item serves too. The
            whole path of an EMA, such as `"opt_state/0"`, reads it even if its chain is in the
            wrong order.
        params: As in `merge`. Without them, the result is nested dicts and lists of NumPy arrays,
            with None for masked-out leaves.

    Returns:
        The EMA, as a pytree like the parameters.
    """
    folder = listing.open_entry(checkpoint, finding.FORMATS_ADVICE)
    entry = finding.at_step(folder, finding.find_series(folder), step)
    ema, parts = open_ema(entry, name)
    (result,) = load(ema, params)
    if params is None or not awaits_first_update(parts):
        return result

    # Until its first update, an EMA equals the live weights.
    live = Leaves(params)
    copies = {path: copy_tree(leaf) for path, leaf in live.items() if has_values(leaf)}
    return Leaves(result).rebuild(copies)


def open_ema(checkpoint: DiskEntry, name: Name) -> tuple[WeightedMean, list[FoundState]]:
    """Finds and checks the EMA that `name` chooses. Returns it unread, and its state's parts."""
    tree = items.whole_tree(checkpoint)
    try:
        parts = find_ema(tree, name)
    except ValueError as error:
        raise ValueError(f"In {checkpoint.path}, {error}") from None
    if _waives_order_check(name, tree, parts[0]):
        check_not_empty(parts)
    else:
        check_readable_on_disk(tree, parts)
    return _as_mean(checkpoint, leaves_of(parts, "ema_params")), parts


def _waives_order_check(name: Name, tree: PyTree, ema: FoundState) -> bool:
    """Returns whether `name` asks for this EMA even if it is misplaced in its chain.

    Its whole path does, such as "opt_state/0". Its last key, such as 0, does only if there is no
    other EMA, because otherwise the user may have given it just to choose among them.
    """
    if name is None:
        return False
    if str(name) == "/".join(ema.path):
        return True
    is_only_ema = len(find_all(tree, ParamsEmaState)) == 1
    return is_only_ema and str(name) == ema.path[-1]


def check_readable_on_disk(tree: PyTree, parts: list[FoundState]) -> None:
    """Raises an error if the EMA in a checkpoint's `tree` is empty, or misplaced in its chain."""
    path = "/".join(parts[0].path)
    remedy = f"To read it anyway, pass name={path!r} (--name) to read_average or extract."
    check_readable(tree, parts, remedy)


def awaits_first_update(parts: list[FoundState]) -> bool:
    """Returns whether an EMA on disk was saved before its first update."""
    for part in parts:
        lazy_scalars = {"count": part.scalar("ema_count"), "decay": part.scalar("ema_decay")}
        scalars = stored.read(lazy_scalars)
        if not is_fresh(scalars["count"], scalars["decay"]):
            return False
    return True


def read_count(parts: list[FoundState]) -> int:
    """Returns the number of steps that an EMA on disk has seen."""
    counts = stored.read({part.path: part.scalar("ema_count") for part in parts})
    return max(int(np.max(count)) for count in counts.values())


def open_live_weights(checkpoint: DiskEntry, item: str) -> WeightedMean:
    """Returns the model's own weights at `item`, unread, for the command's `extract`.

    An EMA equals them until its first update.
    """
    tree = items.weights(checkpoint, item, None)
    return _as_mean(checkpoint, Leaves(tree, open_ended=True))


def with_live_weights(
    ema: WeightedMean, checkpoint: DiskEntry, item: str, *, with_batch_stats: bool
) -> tuple[WeightedMean, Params]:
    """Pairs an EMA with the checkpoint's live weights, which fill in the leaves that it lacks.

    The command's `--item` does this. Here the live weights are the trained model's, on disk.

    Args:
        ema: The EMA, unread.
        checkpoint: The checkpoint that holds the live weights.
        item: Their path in it.
        with_batch_stats: Also takes the `batch_stats` that a Linen run saves beside its `params`.

    Returns:
        The EMA with paths that match those of the live weights, and the live weights, of which only
        the leaves that the EMA lacks have been read.
    """
    open_tree = items.variables if with_batch_stats else items.weights
    live = Leaves(open_tree(checkpoint, item, None))
    if averages_params_collection(ema.latest.leaves, live):
        # The live tree is Linen's {"params": ..., "batch_stats": ...}, and the EMA is of the first.
        ema = ema.nested_under("params")
    if is_one_vector(ema.latest.leaves):  # Under `optax.flatten`, that vector holds every leaf.
        return ema, stored.read_partly(live)
    gaps = live.keys() - ema.latest.leaves
    return ema, stored.read_partly(live, gaps)


def _as_mean(checkpoint: DiskEntry, leaves: Leaves) -> WeightedMean:
    """Returns the mean whose only source is `leaves`."""
    return WeightedMean([SourceTree(checkpoint.path, leaves)], np.ones((1, 1)))
