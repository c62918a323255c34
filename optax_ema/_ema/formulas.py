"""The equations of an EMA `a` of the targets `x`, on arrays.

With the decay `d`, one update is

    a = a + (1 - d) * (x - a)

which is Polyak averaging, in the form of `torch.lerp`. `1 - d` is called the step size.

The rest of this module handles a *slow* EMA, such as one with d = 0.99999. Its movement is often
less than half the gap between two float32 numbers, so rounding to nearest would stall it. There
are three remedies, which are chosen for a state as a whole:

    by default                   a dither, which makes that rounding stochastic
    if any leaf is bfloat16      rare large steps in the place of many small ones
    with `compensated=True`      Kahan summation, which keeps what rounding has lost
"""

import jax
import jax.numpy as jnp
from jax import Array

from optax_ema._common.dtypes import NEGATIVE_ZERO

# An EMA is slow if its step size is below this, and above 0.
SLOW_STEP_SIZE = 2.0**-14

_FLOAT32_EXPONENT_BITS = 0x7F800000
_FLOAT32_EPS = 2.0**-23


def move_average(
    average: Array, target: Array, step_size: Array, dither: Array | None = None
) -> Array:
    """Returns a + (1 - d) * (x - a). With a `dither`, float32 is stochastically rounded."""
    # It is written as a - (1 - d) * (a - x), which keeps a weight of -0.0: -0.0 - 0.0 is -0.0, but
    # -0.0 + 0.0 is 0.0.
    gap = average - target
    dithered_gap = None if dither is None else _dithered_gap(gap, average, dither)
    return average - scale_gap(step_size, gap, dithered_gap)


def debias(total_weight: Array, step_size: Array, dither: Array) -> tuple[Array, Array]:
    """Returns the updates' new total weight, and the step size with bias correction.

    The total weight `w` is an EMA of the constant 1 that starts from 0, as in Adam's bias
    correction. Dividing the step size by it leaves the EMA's initial value no weight:

        w' = w + (1 - d) * (1 - w)
        step size = (1 - d) / w'
    """
    # A decay that is NaN spoils the EMA, which then starts again. Its total weight does the same.
    total_weight = jnp.where(jnp.isnan(total_weight), 0, total_weight)
    new_total = move_average(total_weight, jnp.ones_like(total_weight), step_size, dither)
    has_started = total_weight > 0
    corrected = step_size / jnp.where(has_started, new_total, 1)
    # On the first update the quotient is 1, or 0 for a decay of 1. `sign` gives exactly that,
    # however inexactly the device divides.
    return new_total, jnp.where(has_started, corrected, jnp.sign(step_size))


def dither_for(step_size: Array, uniform: Array) -> Array:
    """Returns r / (1 - d) for a slow EMA, and else 0. `uniform` is r, drawn from (-0.5, 0.5)."""
    dither = jnp.where(_is_slow(step_size), uniform.astype(step_size.dtype) / step_size, 0)
    return jax.lax.stop_gradient(dither)


def randomized_step_size(step_size: Array, uniform: Array) -> Array:
    """Returns a step size for a bfloat16 EMA that is right on average, and is never slow.

    A slow one becomes `SLOW_STEP_SIZE` with the probability `step_size / SLOW_STEP_SIZE`, and
    otherwise 0. That does all that a dither would, and compiles faster.
    """
    is_slow = _is_slow(step_size)
    takes_step = (uniform.astype(step_size.dtype) + 0.5) * SLOW_STEP_SIZE < step_size
    slow_factor = jnp.where(takes_step, SLOW_STEP_SIZE / step_size, 0)
    # As a constant factor, it leaves the derivative in the step size right on average too.
    return step_size * jax.lax.stop_gradient(jnp.where(is_slow, slow_factor, 1))


def _is_slow(step_size: Array) -> Array:
    return (step_size > 0) & (step_size < SLOW_STEP_SIZE)


def _dithered_gap(gap: Array, average: Array, dither: Array) -> Array:
    """Returns gap + dither * ulp, where ulp is the distance from `average` to the next float32.

    Times the step size, that is the usual step plus r * ulp. So rounding the new EMA to nearest
    becomes stochastic rounding. The dither is added to the gap and not to the step, where even a
    dither of 0 would change what a device fuses, and so the last bits of every EMA.
    """
    if jnp.iscomplexobj(gap):
        real = _dithered_gap(jnp.real(gap), jnp.real(average), dither)
        imaginary = _dithered_gap(jnp.imag(gap), jnp.imag(average), dither)
        return jax.lax.complex(real, imaginary)
    if gap.dtype != jnp.float32:
        return gap

    # The ulp is that on the side to which the EMA moves. Just below a power of two it is half as
    # wide as above, so a move toward 0 takes the exponent of the next float in that direction.
    bits = average.view(jnp.int32)
    moves_toward_zero = gap * average > NEGATIVE_ZERO
    bits_ahead = bits - moves_toward_zero.astype(jnp.int32)
    power_of_two = (bits_ahead & _FLOAT32_EXPONENT_BITS).view(jnp.float32)
    ulp = power_of_two * _FLOAT32_EPS

    dithered = gap + dither.astype(gap.dtype) * ulp
    # The EMA must not move away from its target, nor move at all once it has reached it.
    keeps_direction = gap * dithered > NEGATIVE_ZERO
    return jnp.where(keeps_direction, dithered, gap)


def kahan_decrement(average: Array, residual: Array, target: Array, step_size: Array) -> Array:
    """Returns s = (1 - d) * (a + r - x) - r, for the residual `r`.

    The exact EMA is a + r, and after this update it is a - s.
    """
    return scale_gap(step_size, average - target + residual) - residual


def kahan_residual(average: Array, decrement: Array, new_average: Array) -> Array:
    """Returns the new residual (a - a') - s: what the stored a' = a - s has lost to rounding."""
    return (average - new_average) - decrement


@jax.custom_jvp
def scale_gap(factor: Array, gap: Array, dithered_gap: Array | None = None) -> Array:
    """Returns `factor * gap`, or `factor * dithered_gap` if that is given.

    Its derivative ignores the dither, and counts a gap that is not finite as 0. Such a gap, as at
    an attention mask of -inf, would make the derivative in `factor` NaN. Clearing it in the step
    itself would slow a CPU's loop by a third.
    """
    return factor * (gap if dithered_gap is None else dithered_gap)


@scale_gap.defjvp
def _scale_gap_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    factor, gap, _ = primals
    factor_tangent, gap_tangent, _ = tangents
    finite_gap = jnp.where(jnp.isfinite(gap), gap, 0)
    return scale_gap(*primals), factor * gap_tangent + factor_tangent * finite_gap
