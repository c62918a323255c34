"""The format of 8 bits: the top of a float32, counted down from the largest in its row.

Without its last 20 bits, the magnitude of a float32 is a whole number: its level. A level has the
exponent and 3 bits of mantissa, so 8 levels make a factor of 2. Checkpoints hold this format.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ema._common.dtypes import NEGATIVE_ZERO
from optax_ema._common.types import DType, Leaf

_DROPPED = 20
_LOWEST, _HIGHEST = 8, 2039  # The levels of normal numbers.
# By the codes' dtype: L, which is the code of `top`, and the code of a value that is not finite.
_LIMITS = {"int8": (127, -128), "uint8": (254, 255)}


def top_of(x: Array, dtype: DType, rows: tuple[int, ...]) -> Array:
    """ceil(the row's largest finite b / 2**20), clipped so that every code is a normal number."""
    last, _ = _LIMITS[dtype.name]

    def ceiling(b: Array) -> Array:
        return ((b + (2**_DROPPED - 1)) >> _DROPPED).astype(jnp.int16)

    def largest(b: Array) -> Array:
        return b.max(rows, keepdims=True, initial=0)

    # The two agree. A CPU stores all that it reduces, so there that should be narrow.
    top = jax.lax.platform_dependent(
        jnp.where(jnp.isfinite(x), _bits(x), 0),
        cpu=lambda b: largest(ceiling(b)),
        default=lambda b: ceiling(largest(b)),
    )
    return jnp.clip(top, _LOWEST + last - 1, _HIGHEST)


def encode(x: Array, top: Array, dtype: DType, noise: Array, is_wary: Leaf = False) -> Array:
    """min(((b + r) >> 20) - top + L, L), with the sign of x."""
    b, (last, spare) = _bits(x), _LIMITS[dtype.name]
    r, zero = (noise >> (32 - _DROPPED)).astype(jnp.int32), top.astype(jnp.int32) - last
    code = jax.lax.clamp(np.int32(1), ((b + r) >> _DROPPED) - zero, np.int32(last))
    if dtype == np.uint8:
        # A denominator that reached 0 would make a step huge. At code 1 it can only be too small.
        # One that has overflowed gets the row's last code.
        code, is_held = jnp.where(b > 0, code, 0), x >= NEGATIVE_ZERO
    else:
        # Below code 1, it goes to 0 or to 1 without bias. Where its divisor may have no such floor
        # it is wary, and grows by a third at most: a rare leap would be a huge step.
        odds = jnp.maximum(r, jnp.where(is_wary, 3 * 2**_DROPPED // 4, 0).astype(jnp.int32))
        is_kept = abs(x) > _magnitude(zero + 1) * (odds.astype(jnp.float32) * 2.0**-_DROPPED)
        code = jnp.where(is_kept, jnp.where(x < NEGATIVE_ZERO, -code, code), 0)
        is_held = abs(x) < np.inf  # Given the same test as in `top_of`, a GPU would store it.
    return jnp.where(is_held, code, spare).astype(dtype)


def decode(codes: Leaf, top: Leaf) -> Leaf:
    """The inverse of `encode`. NumPy's arrays stay on the host."""
    xp = np if isinstance(codes, np.ndarray) else jnp
    code, (last, spare) = codes.astype(np.int32), _LIMITS[codes.dtype.name]
    x = xp.sign(code).astype(np.float32) * _magnitude(abs(code) + (top.astype(np.int32) - last))
    return xp.where(code == spare, np.float32(np.nan), x)


def _bits(x: Array) -> Array:
    """b, the bits of |x|."""
    return abs(x).view(jnp.int32)


def _magnitude(level: Leaf) -> Leaf:
    return (level << _DROPPED).view(np.float32)
