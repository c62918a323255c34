"""The averages that a training checkpoint holds."""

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
from optax_ema.posthoc._mixing.loading import load
from optax_ema.posthoc._mixing.sums import SourceTree, WeightedMean


def read_average(
    checkpoint: Location, *, step: int | None = None, name: Name = None, params: Params = None
) -> Params:
    """`ema_params` of an Orbax checkpoint on disk. It reads the average and nothing else.

    Args:
        checkpoint: One checkpoint, or the folder of a `CheckpointManager`.
        step: In a folder, the checkpoint's number. The default is the latest.
        name: As in `ema_params`. The name of an item serves too. The whole path of an EMA, such as
            `"opt_state/0"`, reads it even if its chain is in the wrong order.
        params: As in `merge`. Without them, the result is nested dicts and lists of NumPy arrays,
            with None for masked-out leaves.
    """
    folder = listing.open_entry(checkpoint, finding.FORMATS_ADVICE)
    average, parts = average_in(finding.at_step(folder, finding.find_series(folder), step), name)
    (result,) = load(average, params)
    if params is None or not are_fresh(parts):
        return result
    live = Leaves(params)
    return Leaves(result).rebuild({path: copy_tree(x) for path, x in live.items() if has_values(x)})


def average_in(checkpoint: DiskEntry, name: Name) -> tuple[WeightedMean, list[FoundState]]:
    """Returns an average that is not read yet, and the parts of its state."""
    tree = items.whole_tree(checkpoint)
    try:
        parts = find_ema(tree, name)
    except ValueError as error:
        raise ValueError(f"In {checkpoint.path}, {error}") from None
    if _names_the_state(tree, parts[0], name):
        check_not_empty(parts)
    else:
        check_readable_on_disk(tree, parts)
    average = WeightedMean(
        [SourceTree(checkpoint.path, leaves_of(parts, "ema_params"))], np.ones((1, 1))
    )
    return average, parts


def are_fresh(parts: list[FoundState]) -> bool:
    """Returns whether an average on disk still waits for its first update."""
    for part in parts:
        scalars = stored.read({field: part.scalar(field) for field in ("ema_count", "ema_decay")})
        if not is_fresh(scalars["ema_count"], scalars["ema_decay"]):
            return False
    return True


def check_readable_on_disk(tree: PyTree, parts: list[FoundState]) -> None:
    path = "/".join(parts[0].path)
    anyway = f"To read it anyway, pass name={path!r} (--name) to read_average or extract."
    check_readable(tree, parts, anyway)


def _names_the_state(tree: PyTree, state: FoundState, name: Name) -> bool:
    """Returns whether `name` asks for this state alone, and is not only there to choose it."""
    if name is None:
        return False
    is_only_average = len(find_all(tree, ParamsEmaState)) == 1
    return str(name) == "/".join(state.path) or (is_only_average and state.path[-1] == str(name))


def live_weights(checkpoint: DiskEntry, item: str) -> WeightedMean:
    """Returns the weights at `item`, which an EMA is until its first update."""
    leaves = Leaves(items.weights(checkpoint, item, None), open_ended=True)
    return WeightedMean([SourceTree(checkpoint.path, leaves)], np.ones((1, 1)))


def with_live_weights(
    average: WeightedMean, checkpoint: DiskEntry, item: str, with_statistics: bool
) -> tuple[WeightedMean, Params]:
    """The `params` for an average, of which only what fills its gaps is read."""
    tree_in = items.variables if with_statistics else items.weights
    live = Leaves(tree_in(checkpoint, item, None))
    if averages_params_collection(average.latest.leaves, live):
        average = average.under("params")
    leaves = average.latest.leaves
    return average, stored.outline(live, () if is_one_vector(leaves) else live.keys() - leaves)
