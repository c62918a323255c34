"""The line and the half cosine that several schedules are made of."""

import functools
import math

import jax
import jax.numpy as jnp

from optax_ema._common import checks
from optax_ema._common.types import Count, Leaf, Scalar


def as_float(count: Leaf) -> jax.Array:
    """Returns an array of JAX's default float: float32, or float64 in 64-bit mode."""
    return jnp.asarray(count, float)


def check_steps(name: str, steps: Count, least: int = 1) -> Scalar:
    """Checks a number of steps. It returns a float, since an int32 may be too small for it."""
    steps = checks.whole_number(name, steps, least, math.inf)
    return float(steps) if isinstance(steps, int) else as_float(steps)


def ramp(start: Scalar, end: Scalar, steps: Scalar, k: jax.Array, *, cosine: bool) -> jax.Array:
    """Returns the value at step `k` of a line or a half cosine.

    It goes from `start` at step 0 to `end` at step `steps`, and is constant before and after. With
    `steps=0` it is always the higher of the two.
    """
    height = abs(end - start)  # Outside `jit`, Python takes this difference in float64.
    return _ramp(start, end, height, steps, k, cosine)


@functools.partial(jax.jit, static_argnames="cosine")
def _ramp(
    start: Scalar, end: Scalar, height: Scalar, steps: Scalar, k: jax.Array, cosine: bool
) -> jax.Array:
    """Computes `ramp` upward from its lower end, so that values near 0 keep their digits."""
    is_rising = start <= end
    low = jnp.where(is_rising, start, end)
    high = jnp.where(is_rising, end, start)
    steps_from_low = jnp.clip(jnp.where(is_rising, k, steps - k), 0, steps)
    fraction = steps_from_low / jnp.maximum(steps, 1)
    if cosine:
        fraction = jnp.sin(jnp.pi / 2 * fraction) ** 2  # This is (1 - cos(pi * fraction)) / 2.
    # Rounding must neither overshoot the upper end nor miss it.
    return jnp.where(steps_from_low < steps, jnp.minimum(low + height * fraction, high), high)
