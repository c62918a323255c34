"""Training bfloat16 weights without losing their small updates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ema import _storage as storage
from optax_ema._base import checks, disagreement
from optax_ema._base.dtypes import cast, dtype_of
from optax_ema._base.placement import scalars_beside
from optax_ema._base.resharding import sharded_like
from optax_ema._base.trees import Leaves
from optax_ema._base.types import Leaf, Params, Updates
from optax_ema._base.underflow import warn_of_narrow_updates
from optax_ema._storage import Noise, Stream


class StochasticRoundingState(NamedTuple):
    """The state of `stochastic_rounding`.

    Attributes:
        rounding_count: The calls so far, from which the random bits come.
    """

    rounding_count: jax.Array


def stochastic_rounding() -> optax.GradientTransformationExtraArgs:
    """Makes the updates of bfloat16 parameters unbiased. It goes between optimizer and average.

    `optax.apply_updates` rounds to the nearest bfloat16, which drops every update below 1/512 of
    the weight, and so all weight decay. This rewrites the update `u` of a parameter `p` as
    `round(p + u) - p`, where `round` goes up or down with the odds that make it right on average.
    Other leaves pass through. It needs no key, and repeats after a resume and on any sharding.

    Examples:
        >>> tx, params = oe.stochastic_rounding(), jnp.ones(100_000, jnp.bfloat16)
        >>> updates, state = tx.update(jnp.full_like(params, -0.001), tx.init(params), params)
        >>> print(f"{optax.apply_updates(params, updates).astype(float).mean():.4f}")
        0.9990
    """

    def init(params: Params) -> StochasticRoundingState:
        return StochasticRoundingState(scalars_beside(Leaves(params).values())(0, jnp.int32))

    def update(
        updates: Updates,
        state: StochasticRoundingState,
        params: Params = None,
        **extra_args: object,
    ) -> tuple[Updates, StochasticRoundingState]:
        checks.require_params(params, "stochastic_rounding")
        disagreement.check_class(state, StochasticRoundingState._fields, "stochastic_rounding")
        weights, steps = Leaves(params), Leaves(updates)
        matched = weights.match(steps, "updates", optional=True)
        halves = {p: weights[p] for p in matched if storage.is_rounded(weights[p])}
        warn_of_narrow_updates(steps, halves)
        pairs, count = {p: (x, matched[p]) for p, x in halves.items()}, state.rounding_count
        rounded = storage.map_leaves(_round_leaf, pairs, storage.seed_for(count))
        return steps.rebuild(rounded), StochasticRoundingState(optax.safe_increment(count))

    return optax.GradientTransformationExtraArgs(init, storage.fetching_state(update))


@jax.jit  # Leaves of one shape are traced once.
def _round_leaf(pair: tuple[Leaf, Leaf], noise: Noise, _: None) -> jax.Array:
    param, update = sharded_like(*pair), pair[1]
    rounded = rounded_update(param, cast(update, jnp.float32), noise)
    # An infinite constant keeps its update, which would otherwise be inf - inf.
    return jnp.where(jnp.isfinite(param), rounded.astype(dtype_of(update)), update)


def rounded_update(param: Leaf, update: jax.Array, noise: Noise) -> jax.Array:
    """round(p + u) - p, which `optax.apply_updates` adds without rounding again."""
    p = storage.read(param).astype(update.dtype)
    new = storage.write(p + update, param, noise, Stream.WEIGHT)
    return storage.read(new).astype(update.dtype) - p
