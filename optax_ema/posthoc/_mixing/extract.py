"""The averages that a training checkpoint holds."""

import numpy as np

from optax_ema._base.trees import Leaves, is_vector
from optax_ema._base.types import Name, Params
from optax_ema._checkpoints import finding, items, listing, stored
from optax_ema._checkpoints.listing import Entry
from optax_ema._checkpoints.stored import Location
from optax_ema._state.read import is_of_params, refuse_misplaced
from optax_ema._state.search import find_average, leaves_of
from optax_ema.posthoc._mixing.loading import load
from optax_ema.posthoc._mixing.sums import Mix, Source


def read_average(
    checkpoint: Location, *, step: int | None = None, name: Name = None, params: Params = None
) -> Params:
    """`ema_params` of an Orbax checkpoint on disk. It reads the average and nothing else.

    Args:
        checkpoint: One checkpoint, or the folder of a `CheckpointManager`.
        step: In a folder, the checkpoint's number. The default is the latest.
        name: As in `ema_params`. The name of an item serves too.
        params: As in `merge`. Without them, the result is nested dicts and lists of NumPy arrays,
            with None for masked-out leaves.
    """
    folder = listing.scan(checkpoint, finding.KINDS)
    return load(average_in(finding.at_step(folder, finding.survey(folder), step), name), params)[0]


def average_in(checkpoint: Entry, name: Name) -> Mix:
    tree = items.whole(checkpoint)
    try:
        parts = find_average(tree, name)
    except ValueError as error:
        raise ValueError(f"In {checkpoint.path}, {error}") from None
    refuse_misplaced(tree, parts)
    return Mix([Source(checkpoint.path, leaves_of(parts, "ema_params"))], np.ones((1, 1)))


def with_live_weights(
    average: Mix, checkpoint: Entry, item: str, with_statistics: bool
) -> tuple[Mix, Params]:
    """The `params` for an average, of which only what fills its gaps is read."""
    tree_in = items.variables if with_statistics else items.weights
    live = Leaves(tree_in(checkpoint, item, None))
    if is_of_params(average.latest.leaves, live):
        average = average.under("params")
    leaves = average.latest.leaves
    return average, stored.outline(live, () if is_vector(leaves.get(())) else live.keys() - leaves)
