"""Training half-precision weights without losing their small updates."""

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
        rounding_count: The calls so far, from which the random bits come.
    """

    rounding_count: jax.Array


def stochastic_rounding() -> optax.GradientTransformationExtraArgs:
    """Lets bfloat16 and float16 weights train in a chain with no average. It goes last.

    `optax.apply_updates` rounds to nearest, which drops every update below 1/512 of a bfloat16
    weight, and so all weight decay. This rewrites the update `u` of a parameter `p` as
    `round(p + u) - p`, where `round` goes up or down with the odds that make it right on average.
    Other leaves pass through. It needs no key, and repeats after a resume and on any sharding.
    Every average does the same by itself.

    Examples:
        >>> tx, params = oe.stochastic_rounding(), jnp.ones(100_000, jnp.bfloat16)
        >>> updates, state = tx.update(jnp.full_like(params, -0.001), tx.init(params), params)
        >>> print(f"{optax.apply_updates(params, updates).astype(float).mean():.4f}")
        0.9990
    """

    def init(params: Params) -> StochasticRoundingState:
        return StochasticRoundingState(scalar_factory(Leaves(params).values())(0, jnp.int32))

    def update(
        updates: Updates,
        state: StochasticRoundingState,
        params: Params = None,
        **extra_args: object,
    ) -> tuple[Updates, StochasticRoundingState]:
        checks.require_params(params, "stochastic_rounding")
        checks.check_state_class(
            state, params, StochasticRoundingState._fields, "stochastic_rounding"
        )
        weights, steps = Leaves(params), Leaves(updates)
        weights.match(steps, "updates", optional=True)
        checks.check_no_float8_updates(steps, weights)
        count = state.rounding_count
        rounded = rounded_updates(weights, steps, count)
        return steps.rebuild(rounded), StochasticRoundingState(optax.safe_increment(count))

    return optax.GradientTransformationExtraArgs(init, storage.with_state_on_device(update))


def rounded_updates(params: ByPath, updates: ByPath, count: jax.Array) -> ByPath:
    """The new updates of those weights that are in half precision, on the call with this count."""
    halves = (path for path, param in params.items() if is_half(param) and path in updates)
    pairs = {path: (params[path], updates[path]) for path in halves if is_real_float(updates[path])}
    return storage.map_leaves(rounded_update, pairs, storage.seed_for(count)) if pairs else {}


@jax.jit  # Leaves of one shape are traced once.
def rounded_update(pair: tuple[Leaf, Leaf], noise: Noise, _: None = None) -> jax.Array:
    """round(p + u) - p, which `optax.apply_updates` adds without rounding again."""
    param, update = sharded_like(*pair), pair[1]
    p, u = storage.read(param), cast(update, jnp.float32)
    new = storage.write(p + u, param, noise.salted_with(update), Stream.WEIGHT)
    # An infinite constant keeps its update, which would otherwise be inf - inf.
    is_rounded = jnp.isfinite(p)
    if is_half(update):
        # One that is as large as its weight loses nothing to nearest. Its dtype cannot hold the
        # difference, so a second rounding would change it again, behind the first average's back.
        is_rounded &= abs(u) < abs(p)
    return jnp.where(is_rounded, (storage.read(new) - p).astype(dtype_of(update)), update)
