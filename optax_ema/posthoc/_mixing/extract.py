"""The averages that a training checkpoint holds."""

import numpy as np

from optax_ema._base.messages import warn
from optax_ema._base.trees import Leaves, is_vector
from optax_ema._base.types import Name, Params
from optax_ema._checkpoints import finding, items, stored
from optax_ema._checkpoints.orbax import epath
from optax_ema._checkpoints.stored import Location
from optax_ema._state.read import refuse_misplaced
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
    return load(average_in(finding.at_step(checkpoint, step).path, name), params)[0]


def average_in(path: epath.Path, name: Name) -> Mix:
    tree = items.whole(path)
    try:
        parts = find_average(tree, name)
    except ValueError as error:
        raise ValueError(f"In {path}, {error}") from None
    refuse_misplaced(tree, parts)
    return Mix([Source(path, leaves_of(parts, "ema_params"))], np.ones((1, 1)))


def live_weights(path: epath.Path, item: str | None, average: Leaves) -> Params:
    """The `params` for an average, of which only what fills its gaps is read."""
    if item is not None:
        live = Leaves(items.weights(path, item))
        return stored.outline(live, () if is_vector(average.get(())) else live.keys() - average)
    if names := [average.name(place) for place in average.absent]:
        warn(
            f"The average has no value for {names[:8]}. Pass --item, the path to the live weights, "
            "to fill in what is masked out."
        )
    return None
