"""The line and the half cosine that the schedules are made of."""

import functools
import math

import jax
import jax.numpy as jnp

from optax_ema._common import checks
from optax_ema._common.types import Count, Leaf, Scalar


def as_float(count: Leaf) -> jax.Array:
    return jnp.asarray(count, float)


def check_steps(name: str, steps: Count, least: int = 1) -> Scalar:
    """A length of time, as a float: it may lie beyond what an int32 counter reaches."""
    steps = checks.whole_number(name, steps, least, math.inf)
    return float(steps) if isinstance(steps, int) else as_float(steps)


def ramp(start: Scalar, end: Scalar, steps: Scalar, k: jax.Array, *, cosine: bool) -> jax.Array:
    """Goes from `start` at 0 to `end` at `steps`, along a line or half a cosine, and stays."""
    return _ramp(start, end, abs(end - start), steps, k, cosine)


@functools.partial(jax.jit, static_argnames="cosine")
def _ramp(
    start: Scalar, end: Scalar, span: Scalar, steps: Scalar, k: jax.Array, cosine: bool
) -> jax.Array:
    # Measured from the lower end no term is negative, so values near 0 keep their digits.
    rising = start <= end
    low, high = jnp.where(rising, start, end), jnp.where(rising, end, start)
    climbed = jnp.clip(jnp.where(rising, k, steps - k), 0, steps)
    share = climbed / jnp.maximum(steps, 1)
    if cosine:
        share = jnp.sin(jnp.pi / 2 * share) ** 2
    return jnp.where(climbed < steps, jnp.minimum(low + span * share, high), high)
