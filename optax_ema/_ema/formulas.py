"""The exponential moving average `a` of the targets `x`, with the decay `d`."""

import jax
import jax.numpy as jnp
from jax import Array

from optax_ema._common.dtypes import NEGATIVE_ZERO

SLOW = 2.0**-14  # Below this rate, rounding to the nearest float32 loses much of the movement.


def move_average(average: Array, target: Array, rate: Array, dither: Array | None = None) -> Array:
    """a + (1 - d) * (x - a), where `rate` is 1 - d. With a `dither`, float32 has no bias."""
    # Written as a difference, because -0.0 - 0.0 keeps its sign and -0.0 + 0.0 does not.
    gap = average - target
    return average - _times(rate, gap, None if dither is None else _dithered(gap, average, dither))


def dither_for(rate: Array, r: Array) -> Array:
    """r / (1 - d) for a slow average and else 0, where `r` is uniform in (-0.5, 0.5)."""
    is_slow = (rate > 0) & (rate < SLOW)
    return jax.lax.stop_gradient(jnp.where(is_slow, r.astype(rate.dtype) / rate, 0))


def coarse_rate(rate: Array, r: Array) -> Array:
    """A slow rate as SLOW or 0, without bias. For bfloat16, that does all that a dither would."""
    is_slow, is_taken = (rate > 0) & (rate < SLOW), (r.astype(rate.dtype) + 0.5) * SLOW < rate
    return rate * jax.lax.stop_gradient(jnp.where(is_slow, jnp.where(is_taken, SLOW / rate, 0), 1))


def _dithered(gap: Array, average: Array, dither: Array) -> Array:
    """The gap that turns the step s = (1 - d) * gap into s + r * ulp(a).

    Added to the step itself, even a dither of 0 would change which operations a device fuses, and
    so the last bits of every average.
    """
    if jnp.iscomplexobj(gap):
        parts = (_dithered(part(gap), part(average), dither) for part in (jnp.real, jnp.imag))
        return jax.lax.complex(*parts)
    if gap.dtype != jnp.float32:
        return gap
    # The spacing on the side that it moves to, which from a power of two toward 0 is half as wide.
    ahead = average.view(jnp.int32) - (gap * average > NEGATIVE_ZERO).astype(jnp.int32)
    ulp = (ahead & 0x7F800000).view(jnp.float32) * 2.0**-23
    shaken = gap + dither.astype(gap.dtype) * ulp
    # It never moves backward, or without a gap.
    return jnp.where(gap * shaken > NEGATIVE_ZERO, shaken, gap)


def kahan_decrement(average: Array, residual: Array, target: Array, rate: Array) -> Array:
    """s = (1 - d) * (a + r - x) - r, so that a - s is `move_average` of the true average a + r."""
    return _times(rate, average - target + residual) - residual


def kahan_residual(average: Array, decrement: Array, moved: Array) -> Array:
    """r = (a - a') - s: what the stored a' = a - s has lost to rounding."""
    return (average - moved) - decrement


def debias(weight: Array, rate: Array, dither: Array) -> tuple[Array, Array]:
    """w' = w + (1 - d) * (1 - w), the updates' total weight, and the debiased rate (1 - d) / w'."""
    # A decay that is NaN spoils the average, which then starts again. So does its weight.
    weight = jnp.where(jnp.isnan(weight), 0, weight)
    total = move_average(weight, jnp.ones_like(weight), rate, dither)
    # The first update is exactly a copy, however the device divides.
    return total, jnp.where(weight > 0, rate / jnp.where(weight > 0, total, 1), jnp.sign(rate))


@jax.custom_jvp
def _times(rate: Array, gap: Array, dithered: Array | None = None) -> Array:
    """rate * gap, where neither a dither nor an infinite gap spoils the derivative in `rate`.

    Clearing such gaps in the step itself would slow the CPU's loop by a third.
    """
    return rate * (gap if dithered is None else dithered)


@_times.defjvp
def _times_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (rate, gap, _), (d_rate, d_gap, _) = primals, tangents
    return _times(*primals), rate * d_gap + d_rate * jnp.where(jnp.isfinite(gap), gap, 0)
