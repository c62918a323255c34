"""Stochastic rounding of the updates of half-precision weights, so that small ones still count.

`stochastic_rounding` does only this. Every EMA does it too, through `rounded_updates`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ema._common import checks, storage
from optax_ema._common.dtypes import cast, dtype_of, is_half, is_real_float
from optax_ema._common.sharding.placing import scalar_factory, sharded_like
from optax_ema._common.storage import ByPath, Noise, Stream
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Leaf, Params, Updates


class StochasticRoundingState(NamedTuple):
    """The state of `stochastic_rounding`.

    Attributes:
        rounding_count: The number of updates so far, which seeds the random bits.
    """

    rounding_count: jax.Array


def stochastic_rounding() -> optax.GradientTransformationExtraArgs:
    """Lets bfloat16 and float16 weights train in a chain with no EMA. It goes last.

    `optax.apply_updates` rounds to nearest, which drops every update below 1/512 of a bfloat16
    weight, and so all weight decay. This rewrites the update `u` of a parameter `p` as
    `round(p + u) - p`, where `round` goes up or down at random, so that it is right on average.
    Other leaves pass through. It needs no key, and repeats after a resume and on any sharding.
    Every EMA does the same by itself.

    Returns:
        A transformation whose state is a `StochasticRoundingState`.

    Examples:
        >>> tx, params = oe.stochastic_rounding(), jnp.ones(100_000, jnp.bfloat16)
        >>> updates, state = tx.update(jnp.full_like(params, -0.001), tx.init(params), params)
        >>> print(f"{optax.apply_updates(params, updates).astype(float).mean():.4f}")
        0.9990
    """

    def init(params: Params) -> StochasticRoundingState:
        make_scalar = scalar_factory(Leaves(params).values())
        return StochasticRoundingState(rounding_count=make_scalar(0, jnp.int32))

    def update(
        updates: Updates,
        state: StochasticRoundingState,
        params: Params = None,
        **extra_args: object,
    ) -> tuple[Updates, StochasticRoundingState]:
        checks.require_params(params, "stochastic_rounding")
        fields = StochasticRoundingState._fields
        checks.check_state_class(state, params, fields, "stochastic_rounding")
        weights = Leaves(params)
        all_updates = Leaves(updates)
        weights.match(all_updates, "updates", optional=True)  # It raises an error if they differ.
        checks.check_no_float8_updates(all_updates, weights)

        rounded = rounded_updates(weights, all_updates, state.rounding_count)
        new_state = StochasticRoundingState(optax.safe_increment(state.rounding_count))
        return all_updates.rebuild(rounded), new_state

    return optax.GradientTransformationExtraArgs(init, storage.with_state_on_device(update))


def rounded_updates(params: ByPath, updates: ByPath, count: jax.Array) -> ByPath:
    """Returns new updates for the half-precision weights alone. `count` seeds the random bits."""
    pairs = {}
    for path, param in params.items():
        if is_half(param) and path in updates and is_real_float(updates[path]):
            pairs[path] = (param, updates[path])
    if not pairs:
        return {}
    return storage.map_leaves(rounded_update, pairs, storage.seed_for(count))


@jax.jit  # Leaves of one shape are traced once.
def rounded_update(
    param_and_update: tuple[Leaf, Leaf], noise: Noise, unused_shared: None = None
) -> jax.Array:
    """Returns round(p + u) - p, where `round` is stochastic rounding to the weight's dtype.

    `optax.apply_updates` then lands exactly on round(p + u), with nothing left to round. The third
    argument is there because `storage.map_leaves` passes one.
    """
    param, update = param_and_update
    param = sharded_like(param, update)
    p = storage.read(param)
    u = cast(update, jnp.float32)
    # The random bits depend on the update too, so a state that is made anew does not repeat them.
    new_param = storage.write(p + u, param, noise.salted_with(update), Stream.WEIGHT)

    # Only a finite weight's update is rounded. That of an infinite constant would become inf - inf.
    is_rounded = jnp.isfinite(p)
    if is_half(update):
        # Only an update with |u| < |p| is rounded. A larger one is not lost anyway, and its dtype
        # could not hold round(p + u) - p exactly. A second EMA in the chain would then change it
        # again, and the first would have followed other weights than the model's.
        is_rounded &= abs(u) < abs(p)
    difference = (storage.read(new_param) - p).astype(dtype_of(update))
    return jnp.where(is_rounded, difference, update)
