"""The averages that a training checkpoint holds."""

import numpy as np

from optax_ema._base.types import Name, Params
from optax_ema._checkpoints import finding, items
from optax_ema._checkpoints.orbax import epath
from optax_ema._checkpoints.stored import Location
from optax_ema._state.order import refuse_misplaced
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
    source = average_in(finding.at_step(checkpoint, step).path, name)
    return load(Mix([source], np.ones((1, 1))), params)[0]


def average_in(path: epath.Path, name: Name) -> Source:
    tree = items.whole(path)
    try:
        parts = find_average(tree, name)
    except ValueError as error:
        raise ValueError(f"In {path}, {error}") from None
    refuse_misplaced(tree, parts)
    return Source(path, leaves_of(parts, "ema_params"))
