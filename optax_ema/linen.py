"""Recomputes the batch statistics of a Flax Linen model for its averaged weights.

The weights themselves need no helper: they are `ema_params(state.opt_state, params)`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar, cast

import flax.core

from optax_ema import _batch_stats
from optax_ema._common.types import PyTree

__all__ = ["recompute_batch_stats"]

_Variables = TypeVar("_Variables", bound=Mapping[str, PyTree])  # A dict or a FrozenDict.


def recompute_batch_stats(
    apply_fn: Callable[[PyTree, PyTree], PyTree],
    variables: _Variables,
    batches: Iterable[PyTree],
) -> _Variables:
    """Recomputes BatchNorm's statistics for the weights in `variables`, as torch's `update_bn`.

    The live statistics belong to the live weights, and can ruin the averaged ones. The new ones are
    the plain mean over the batches, whatever each layer's momentum. Layers that `apply_fn` does not
    update keep theirs. The first batch is run twice more, to find the momenta.

    Args:
        apply_fn: `apply_fn(variables, batch)` runs the model in training mode, and returns the new
            `batch_stats` collection. Jit it for speed.
        variables: The model's variables, with the averaged `params`.
        batches: Any iterable, read once.

    Returns:
        `variables` with the new `batch_stats`.

    Examples:
        >>> model = flax.linen.BatchNorm(use_running_average=False)
        >>> batches = jnp.array([[[0.0], [2.0]], [[4.0], [8.0]]])
        >>> def apply_fn(variables, batch):
        ...     return model.apply(variables, batch, mutable="batch_stats")[1]["batch_stats"]
        >>> variables = model.init(jax.random.key(0), batches[0])
        >>> stats = oe.linen.recompute_batch_stats(apply_fn, variables, batches)["batch_stats"]
        >>> print(f"{stats['mean'][0]:.2f} {stats['var'][0]:.2f}")
        3.50 2.50
    """
    if "batch_stats" not in variables:
        raise ValueError(
            f"variables has no 'batch_stats', only {list(variables)}. "
            "Pass {'params': averaged, 'batch_stats': batch_stats}."
        )

    def update_stats(stats: PyTree, batch: PyTree) -> PyTree:
        return apply_fn(_with_batch_stats(variables, stats), batch)

    new_stats = _batch_stats.recompute(update_stats, variables["batch_stats"], batches)
    return _with_batch_stats(variables, new_stats)


def _with_batch_stats(variables: _Variables, stats: PyTree) -> _Variables:
    """Returns a copy of `variables`, of the same type, whose `batch_stats` are `stats`."""
    copied = flax.core.copy(variables, {"batch_stats": stats})  # type: ignore[arg-type]
    return cast(_Variables, copied)
