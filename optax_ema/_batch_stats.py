"""Recomputes BatchNorm's statistics as a plain mean over batches, for NNX and Linen alike.

A normalization layer never reports the statistic of a batch. It only updates a running one:

    new = momentum * old + (1 - momentum) * statistic

Both unknowns can be recovered by choosing `old`:

    old = HUGE, which dwarfs the statistic:    momentum = new / HUGE
    old = 0:                                   statistic = new / (1 - momentum)
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from optax_ema import presets
from optax_ema._common.checks import is_traced
from optax_ema._common.dtypes import compute_dtype
from optax_ema._common.storage import store_like
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Path, PyTree
from optax_ema._state.read import ema_params
from optax_ema._state.write import update_ema

# `update_stats(stats, batch)` runs the model from these statistics, and returns the new ones.
_UpdateStats: TypeAlias = Callable[[PyTree, PyTree], PyTree]

_HUGE = 2.0**60  # A power of two, so that the momentum comes back unrounded.


def is_running_statistic(path: Path) -> bool:
    """Returns whether a leaf of the batch statistics is a running mean or variance.

    Not all are: spectral normalization keeps its vectors in the same collection.
    """
    return bool(path) and path[-1].endswith(("mean", "var"))


def recompute(update_stats: _UpdateStats, stats: PyTree, batches: Iterable[PyTree]) -> PyTree:
    """Returns `stats`, with each running mean and variance replaced by its mean over `batches`.

    Args:
        update_stats: `update_stats(stats, batch)` runs the model, and returns its new statistics.
        stats: The model's statistics. Those that `update_stats` does not change keep their values.
        batches: Any iterable, read once. The first batch is run twice more.
    """
    later_batches = iter(batches)
    try:
        first_batch = next(later_batches)
    except StopIteration:
        raise ValueError(
            "batches is empty. Pass at least one batch; an iterator may be used up."
        ) from None

    old_stats = Leaves(stats)
    running_paths = [path for path in old_stats if is_running_statistic(path)]
    if not running_paths:
        return stats
    run_from = functools.partial(_run_from_constant, update_stats, old_stats)

    # The layers that do not update their statistics are found first. They feed the other layers,
    # so in all later runs they must keep their true statistics.
    probed = run_from(_HUGE, running_paths, first_batch)
    updated_paths = [path for path, new in probed.items() if jnp.any(new != _HUGE)]
    if not updated_paths:
        raise ValueError(
            "The forward pass updated no batch statistics. Make it run the normalization layers "
            "in training mode, with use_running_average=False."
        )

    from_huge = run_from(_HUGE, updated_paths, first_batch)
    one_minus_momentum = {path: 1 - new / _HUGE for path, new in from_huge.items()}

    swa = presets.swa()  # SWA is a plain mean.
    swa_state = swa.init(one_minus_momentum)  # Its first update overwrites these values.
    for batch in itertools.chain([first_batch], later_batches):
        from_zero = run_from(0, updated_paths, batch)
        statistics = {path: new / one_minus_momentum[path] for path, new in from_zero.items()}
        swa_state = update_ema(swa, swa_state, statistics)

    means = ema_params(swa_state)
    new_stats = {path: store_like(mean, old_stats[path]) for path, mean in means.items()}
    return old_stats.rebuild(new_stats)


def _run_from_constant(
    update_stats: _UpdateStats, stats: Leaves, constant: float, paths: list[Path], batch: PyTree
) -> dict[Path, jax.Array]:
    """Sets the statistics at `paths` to `constant`, runs a batch, and returns their new values."""
    constants = {}
    for path in paths:
        dtype = compute_dtype(stats[path].dtype)  # At least float32.
        constants[path] = jnp.full_like(stats[path], constant, dtype)

    returned = update_stats(stats.rebuild(constants), batch)
    new_stats = stats.match(Leaves(returned), "the returned batch_stats")
    if any(is_traced(leaf) for leaf in new_stats.values()):
        raise TypeError(
            "Batch statistics cannot be recomputed under jit, since that reads their values. "
            "Do it outside, and jit only the forward pass."
        )
    return {path: new_stats[path] for path in paths}
