"""Numbers that describe an EMA during a run."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from optax_ema._common import checks
from optax_ema._common.dtypes import NEGATIVE_ZERO, is_float, upcast
from optax_ema._common.sharding.placing import sharded_like
from optax_ema._common.storage import read, to_device
from optax_ema._common.trees import Leaves, is_array
from optax_ema._common.types import Leaf, Name, OptState, Params, Path
from optax_ema._ema.start import without_fresh_mark
from optax_ema._state.read import check_readable, stored_values
from optax_ema._state.search import find_ema, leaves_of
from optax_ema._state.walk import FoundState


def ema_metrics(opt_state: OptState, params: Params, *, name: Name = None) -> dict[str, jax.Array]:
    """Returns scalars to log about an EMA. It works under `jit`.

    Args:
        opt_state: Any tree that holds an EMA.
        params: The live parameters.
        name: As in `ema_params`.

    Returns:
        A dict. `count` is the calls so far, and `decay` the last decay applied, or 0 before any.
        `distance` is the norm of the EMA minus `params`, over the norm of `params`. It uses the
        stored values, which are not rounded to the dtype of `params`. A leaf that is not averaged
        counts only in the norm of `params`.

    Examples:
        >>> tx, params = oe.ema(0.75), {"w": jnp.array([3.0, 4.0])}
        >>> state = oe.update_ema(tx, tx.init({"w": jnp.zeros(2)}), params)
        >>> {key: value.item() for key, value in oe.ema_metrics(state, params).items()}
        {'count': 1, 'decay': 0.75, 'distance': 0.75}
    """
    if params is None:
        raise ValueError("params is None. Pass the live parameters, to measure the distance from.")
    parts = find_ema(opt_state, name)
    check_readable(opt_state, parts)
    live = Leaves(params)
    averaged = stored_values(leaves_of(parts, "ema_params"), live)
    checks.check_numeric(live, averaged)

    gap_norm, weight_norm = _norms_of_gap_and_weights(averaged, live)
    count, decay = _count_and_decay(parts)
    # Weights that are all zero, with an EMA that is too, have a distance of 0 and not of 0 / 0.
    distance = jnp.where(gap_norm == 0, 0, gap_norm / weight_norm)
    return {"count": count, "decay": decay, "distance": distance}


def _norms_of_gap_and_weights(averaged: dict[Path, Leaf], live: Leaves) -> jax.Array:
    """Returns a vector of two norms: that of the EMA minus the weights, and that of the weights."""
    squares = [jnp.zeros(2)]
    for path, weight in live.items():
        # An Equinox model also holds functions, and Python floats that are settings.
        is_weight = path in averaged or is_array(weight)
        if is_weight and is_float(weight):
            stored = averaged.get(path, weight)  # A leaf that is not averaged has no gap.
            squares.append(_squared_gap_and_norm(stored, weight))
    return jnp.sqrt(jnp.stack(squares).sum(0))


def _count_and_decay(parts: list[FoundState]) -> tuple[jax.Array, jax.Array]:
    """Returns the count and the last decay of the part that has had the most calls.

    The parts differ if a label of `optax.partition` has started late.
    """
    count = jnp.int32(-1)
    decay = jnp.asarray(0.0)
    for part in parts:
        part_count = read(part.scalar("ema_count"))
        has_more_calls = part_count > count
        decay = jnp.where(has_more_calls, read(part.scalar("ema_decay")), decay)
        count = jnp.maximum(part_count, count)
    return count, without_fresh_mark(decay)


@jax.jit  # Leaves of one shape are traced once.
def _squared_gap_and_norm(stored: Leaf, weight: Leaf) -> jax.Array:
    """Returns the squared norms of one leaf's EMA minus its weight, and of the weight."""
    # In a training step, XLA would otherwise have the optimizer's kernel write out the squares.
    stored, weight = jax.lax.optimization_barrier((to_device(stored), to_device(weight)))
    average = read(stored)
    live = sharded_like(upcast(weight, average.dtype), average)

    # A constant such as an attention mask may be infinite, or too large to square.
    is_huge_constant = (average == live) & jnp.isinf(abs(live) ** 2)
    squared_gap = _sum_of_squares(average - live, is_huge_constant)
    squared_norm = _sum_of_squares(live, is_huge_constant)
    return jnp.stack([squared_gap, squared_norm])


def _sum_of_squares(values: jax.Array, is_left_out: jax.Array) -> jax.Array:
    """Returns the sum of the squared magnitudes of the elements that are not left out."""
    # With +0.0 here, XLA may keep a whole array of zeros in memory. `NEGATIVE_ZERO` says why.
    squares = jnp.where(is_left_out, NEGATIVE_ZERO, abs(values) ** 2)
    return squares.sum().astype(float)
