"""The exponential moving average `a` of the targets `x`, with the decay `d`."""

import jax
import jax.numpy as jnp
from jax import Array


def move_average(average: Array, target: Array, rate: Array) -> Array:
    """a + (1 - d) * (x - a), where `rate` is 1 - d."""
    # Written as a difference, because -0.0 - 0.0 keeps its sign and -0.0 + 0.0 does not.
    return average - _times(rate, average - target)


def kahan_decrement(average: Array, residual: Array, target: Array, rate: Array) -> Array:
    """s = (1 - d) * (a + r - x) - r, so that a - s is `move_average` of the true average a + r."""
    return _times(rate, average - target + residual) - residual


def kahan_residual(average: Array, decrement: Array, moved: Array) -> Array:
    """r = (a - a') - s: what the stored a' = a - s has lost to rounding."""
    return (average - moved) - decrement


def debias(weight: Array, rate: Array) -> tuple[Array, Array]:
    """w' = w + (1 - d) * (1 - w), the updates' total weight, and the debiased rate (1 - d) / w'."""
    # A decay that is NaN spoils the average, which then starts again. So does its weight.
    weight = jnp.where(jnp.isnan(weight), 0, weight)
    total = move_average(weight, jnp.ones_like(weight), rate)
    # The first update is exactly a copy, however the device divides.
    return total, jnp.where(weight > 0, rate / jnp.where(weight > 0, total, 1), jnp.sign(rate))


def primal_target(average: Array, param: Array, update: Array, odds: Array) -> Array:
    """z = a + (y - a) / (1 - c) + u, for the parameters y = c * a + (1 - c) * z before the update.

    It is written from y with `odds` = c / (1 - c), so that c = 0 gives exactly y + u.
    """
    return param + (update + _times(odds, param - average))


def primal_update(movement: Array, update: Array, c: Array, one_minus_c: Array) -> Array:
    """c * a' + (1 - c) * z - y = c * (a' - a) + (1 - c) * u, where `movement` is a' - a.

    The left side is a small difference of whole weights, and would lose the update's digits.
    """
    return _times(c, movement) + one_minus_c * update


@jax.custom_jvp
def _times(rate: Array, gap: Array) -> Array:
    """rate * gap, where an infinite gap does not spoil the derivative in `rate`.

    Clearing such gaps in the step itself would slow the CPU's loop by a third.
    """
    return rate * gap


@_times.defjvp
def _times_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (rate, gap), (d_rate, d_gap) = primals, tangents
    return _times(rate, gap), rate * d_gap + d_rate * jnp.where(jnp.isfinite(gap), gap, 0)
