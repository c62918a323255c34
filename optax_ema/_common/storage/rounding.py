"""The formulas of stochastic rounding to a smaller float, in JAX and in NumPy.

A value x lies between two neighbours `low <= x <= high` in the target dtype. It is rounded to

    high   with probability (x - low) / (high - low)
    low    otherwise

So the result equals x on average, and a value that the dtype can represent stays as it is.

The functions for JAX take `random_bits`, a uniform uint32 for each element from `Noise.draw`, and
use its upper bits. Their derivative is 1. Those for NumPy serve merging and exporting checkpoints,
and use 16 random bits for each element. Rounding to 8 bits is in `int8_formulas`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ema._common.dtypes import BFLOAT16, clip_to_range
from optax_ema._common.storage.noise import numpy_noise
from optax_ema._common.types import DType

# Masks for the bits of a float32.
_UPPER_HALF = np.uint32(0xFFFF0000)
_EXPONENT = np.uint32(0x7F800000)

_BLOCK_SIZE = 2**15  # NumPy rounds this many elements at once, so that they stay in the cache.


@jax.custom_jvp
def round_to_bfloat16(x: Array, random_bits: Array) -> Array:
    """Rounds the float32 array `x` stochastically to bfloat16.

    A bfloat16 is the upper half of a float32. Adding 16 random bits to the lower half carries into
    the upper half with just the right probability. The lower half is then dropped.
    """
    bits = x.view(jnp.uint32)
    # A carry would make the largest floats infinite, and turn a NaN with all bits set into zero.
    is_in_range = abs(x) < float(jnp.finfo(BFLOAT16).max)
    bits = jnp.where(is_in_range, bits + (random_bits >> 16), bits)
    return (bits & _UPPER_HALF).view(jnp.float32).astype(BFLOAT16)


@round_to_bfloat16.defjvp
def _pass_tangent_through(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Gives the rounding a derivative of 1 with respect to `x`."""
    x_tangent, _ = tangents
    return round_to_bfloat16(*primals), x_tangent.astype(BFLOAT16)


def round_to_small_float(x: Array, dtype: DType, random_bits: Array) -> Array:
    """Rounds the float32 array `x` stochastically to float16 or to a float8.

    These have fewer exponent bits than float32, so dropping bits does not give them. The two
    neighbours are computed from the spacing of `dtype` at x instead.
    """
    info = jnp.finfo(dtype)
    value = jax.lax.stop_gradient(x)

    power_of_two = (value.view(jnp.uint32) & _EXPONENT).view(jnp.float32)  # The largest <= |x|.
    # Subnormal numbers have the spacing of the smallest normal number, `tiny`.
    spacing = jnp.maximum(power_of_two, float(info.tiny)) * float(info.eps)
    low = jnp.floor(value / spacing) * spacing

    remainder = value - low
    uniform = (random_bits >> 8).astype(jnp.float32) * 2.0**-24  # In [0, 1).
    rounds_up = remainder > spacing * uniform
    rounded = jnp.where(rounds_up, low + spacing, low)

    # `value - x` is 0, and supplies the derivative. Adding `x - value` would turn -0.0 into +0.0.
    rounded = rounded - (value - x)
    is_in_range = abs(x) < float(info.max)
    return jnp.where(is_in_range, rounded, x).astype(dtype)


@np.errstate(invalid="ignore", over="ignore")
def round_with_generator(
    array: np.ndarray, dtype: DType, generator: np.random.BitGenerator
) -> np.ndarray:
    """Rounds a NumPy array stochastically to `dtype`, with random bits from a seeded generator."""
    flat = array.reshape(-1)
    rounded = np.empty(flat.size, dtype)
    word_count = (flat.size + 3) // 4  # A word of 64 random bits serves four elements.
    random_bits = generator.random_raw(word_count).view(np.uint16)[: flat.size]
    for start in range(0, flat.size, _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        rounded[block] = _numpy_round(flat[block], dtype, random_bits[block])
    return rounded.reshape(array.shape)


@np.errstate(invalid="ignore", over="ignore")
def round_by_position(block: np.ndarray, positions: np.ndarray, dtype: DType) -> np.ndarray:
    """Rounds part of a NumPy array stochastically, the same way however the array is split.

    Args:
        block: Some of the array's elements, in float32.
        positions: Their indices in the whole flattened array, as uint32.
        dtype: The dtype of the result.
    """
    return _numpy_round(block, dtype, numpy_noise(positions, block))


def _numpy_round(x: np.ndarray, dtype: DType, random_bits: np.ndarray) -> np.ndarray:
    """Rounds `x` stochastically from any float to any other, with shortcuts for the usual two."""
    largest = float(jnp.finfo(dtype).max)
    is_float32_in_range = x.dtype == np.float32 and -largest < x.min() <= x.max() < largest
    if is_float32_in_range and dtype == BFLOAT16:
        return _numpy_round_to_bfloat16(x, random_bits)
    if is_float32_in_range and dtype == np.float16:
        return _numpy_round_to_float16(x, random_bits)
    return _numpy_round_to_any_float(x, dtype, random_bits)


def _numpy_round_to_bfloat16(x: np.ndarray, random_bits: np.ndarray) -> np.ndarray:
    """Adds the random bits to the lower half of each float32, and keeps the upper half."""
    upper_half = (x.view(np.uint32) + random_bits) >> 16
    return upper_half.astype(np.uint16).view(BFLOAT16)


def _numpy_round_to_float16(x: np.ndarray, random_bits: np.ndarray) -> np.ndarray:
    """Adds 13 random bits to the 13 mantissa bits of each float32 that a float16 lacks."""
    # The exponent biases are 127 and 15. Once scaled by 2**(15 - 127), a float32 has the exponent
    # and the mantissa of the float16 in its bits 13 to 27.
    magnitude = (abs(x) * np.float32(2.0**-112)).view(np.uint32)
    magnitude = (magnitude + (random_bits >> 3)) >> 13
    sign = (x.view(np.uint32) >> 16) & 0x8000
    return (sign | magnitude).astype(np.uint16).view(np.float16)


def _numpy_round_to_any_float(x: np.ndarray, dtype: DType, random_bits: np.ndarray) -> np.ndarray:
    """Chooses between the nearest value of `dtype`, and the neighbour on the other side of `x`."""
    nearest = clip_to_range(x, dtype).astype(dtype)
    direction = np.copysign(np.inf, x - nearest.astype(x.dtype)).astype(dtype)
    other = np.nextafter(nearest, direction)

    distance = abs(x.astype(np.float64) - nearest.astype(np.float64))
    spacing = abs(other.astype(np.float64) - nearest.astype(np.float64))
    threshold = spacing * (random_bits + 0.5) * 2.0**-16  # Uniform between 0 and `spacing`.
    return np.where(distance > threshold, other, nearest)
