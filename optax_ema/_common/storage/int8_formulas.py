"""The 8-bit format of a moment. Checkpoints hold this format, so it must not change.

Let b be the bits of the float32 |x|, read as an integer. Dropping its last 20 bits leaves the
exponent and 3 bits of mantissa: an integer called the *level*. Levels rise with |x|, and 8 of them
make a factor of 2. Each row of a matrix stores one level, its *row scale*, as an int16. Each
element stores an 8-bit *code*, which is L at the row scale, and 1 less for each level below it:

    row_scale = ceil(the row's largest finite b / 2**20), clipped to [L + 7, 2039]
    code      = min(((b + r) >> 20) - row_scale + L, L), with the sign of x

Here r is a random integer below 2**20, which rounds x stochastically between two levels. To read a
code, take the float32 whose level is `|code| + row_scale - L`, and give it the code's sign.

    moment        codes   L     code for NaN   range of a row
    signed        int8    127   -128           a factor of about 2**16
    nonnegative   uint8   254   255            a factor of about 2**32

Code 0 is 0. `quantize` says what happens to a value below that of code 1.

For example, 1.0 has the biased exponent 127, and so the level 127 * 8 = 1016. This signed row has
the row scale 1020:

    x        1.5    1.3            -1.0   0.25   0   inf
    level    1020   1018 or 1019   1016   1000
    code     127    125 or 126     -123   107    0   -128
    reads    1.5    1.25 or 1.375  -1.0   0.25   0   NaN

1.3 lies 0.4 of the way from 1.25 to 1.375, so it gets code 126 with probability 0.4.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ema._common.dtypes import NEGATIVE_ZERO
from optax_ema._common.types import DType, Leaf

_DROPPED_BITS = 20
# The levels of the smallest and the largest normal float32.
_LOWEST_LEVEL = 8
_HIGHEST_LEVEL = 2039


class _SpecialCodes(NamedTuple):
    """The two codes that depend on the dtype."""

    largest: int  # L in the formulas.
    nan: int


_SPECIAL_CODES = {
    "int8": _SpecialCodes(largest=127, nan=-128),
    "uint8": _SpecialCodes(largest=254, nan=255),
}


def row_scale_of(x: Array, dtype: DType, row_axes: tuple[int, ...]) -> Array:
    """Returns the scale of each row of the float32 array `x`, for codes of `dtype`.

    Values that are not finite are ignored. The result has length 1 along `row_axes`.
    """

    def ceil_to_level(b: Array) -> Array:
        return ((b + (2**_DROPPED_BITS - 1)) >> _DROPPED_BITS).astype(jnp.int16)

    def row_max(b: Array) -> Array:
        return b.max(row_axes, keepdims=True, initial=0)

    finite_bits = jnp.where(jnp.isfinite(x), _magnitude_bits(x), 0)
    # Both orders give the same result. A CPU stores the whole input of a reduction, so there that
    # input should be the int16 levels, and not the int32 bits.
    row_scale = jax.lax.platform_dependent(
        finite_bits,
        cpu=lambda b: row_max(ceil_to_level(b)),
        default=lambda b: ceil_to_level(row_max(b)),
    )
    # Within these bounds, every code from 1 to L stands for a normal float32.
    lowest_scale = _LOWEST_LEVEL + _SPECIAL_CODES[dtype.name].largest - 1
    return jnp.clip(row_scale, lowest_scale, _HIGHEST_LEVEL)


def quantize(
    x: Array, row_scale: Array, dtype: DType, random_bits: Array, *, cap_round_up: Leaf = False
) -> Array:
    """Returns the codes of the float32 array `x`, rounded stochastically.

    Args:
        x: The values.
        row_scale: The scales of their rows, from `row_scale_of`.
        dtype: int8 for a signed moment, or uint8 for a nonnegative one.
        random_bits: A uniform uint32 for each element.
        cap_round_up: A bool, or one for each element. Where it is True, a signed value below code 1
            is rounded up to at most 4/3 of itself. See `_is_stored_as_nonzero`.
    """
    special = _SPECIAL_CODES[dtype.name]
    b = _magnitude_bits(x)
    r = (random_bits >> (32 - _DROPPED_BITS)).astype(jnp.int32)
    base_level = _base_level(row_scale, special)
    level = (b + r) >> _DROPPED_BITS
    # This lifts every smaller value to code 1. The branches below choose those that get code 0.
    code = jax.lax.clamp(np.int32(1), level - base_level, np.int32(special.largest))

    if dtype == np.uint8:
        # Only an exact 0 gets code 0. This moment is a denominator: rounded down to 0 it would make
        # a step huge, whereas lifted to code 1 it can only make the step too short.
        code = jnp.where(b > 0, code, 0)
        # A moment that has overflowed to +inf passes this test, and keeps the row's largest code.
        is_representable = x >= NEGATIVE_ZERO
    else:
        is_nonzero = _is_stored_as_nonzero(x, base_level, r, cap_round_up)
        code = jnp.where(x < NEGATIVE_ZERO, -code, code)
        code = jnp.where(is_nonzero, code, 0)
        # With `isfinite`, a GPU would store the mask in order to share it with `row_scale_of`.
        is_representable = abs(x) < np.inf
    return jnp.where(is_representable, code, special.nan).astype(dtype)


def _is_stored_as_nonzero(x: Array, base_level: Array, r: Array, cap_round_up: Leaf) -> Array:
    """Returns where a signed value gets a code other than 0.

    Let s be the value of code 1. The test is |x| > s * u, with u uniform in [0, 1). So a value of
    at least s always passes, and a smaller one is rounded stochastically to 0 or s.

    That may, rarely, lift a tiny value by a huge factor. Where `cap_round_up` is True, u is at
    least 3/4, so a value below 3/4 of s always goes to 0, and none grows by more than a third.
    """
    lowest_r = jnp.where(cap_round_up, 3 * 2**_DROPPED_BITS // 4, 0).astype(jnp.int32)
    r = jnp.maximum(r, lowest_r)
    magnitude = abs(x)
    s = _value_of_level(base_level + 1)
    u = r.astype(jnp.float32) * 2.0**-_DROPPED_BITS
    return magnitude > s * u


def dequantize(codes: Leaf, row_scale: Leaf) -> Leaf:
    """Returns the float32 values that the codes stand for. NumPy arrays give a NumPy array."""
    xp = np if isinstance(codes, np.ndarray) else jnp
    special = _SPECIAL_CODES[codes.dtype.name]
    code = codes.astype(np.int32)
    # The sign of code 0 is 0, which makes its value 0.
    x = xp.sign(code).astype(np.float32) * _magnitude_of_code(code, row_scale, special)
    return xp.where(code == special.nan, np.float32(np.nan), x)


def _magnitude_of_code(code: Leaf, row_scale: Leaf, special: _SpecialCodes) -> Leaf:
    """Returns the float32 whose level is `|code| + row_scale - L`."""
    level = abs(code) + _base_level(row_scale, special)
    return _value_of_level(level)


def _base_level(row_scale: Leaf, special: _SpecialCodes) -> Leaf:
    """Returns `row_scale - L`, to which a code's magnitude is added to give its level."""
    return row_scale.astype(np.int32) - special.largest


def _magnitude_bits(x: Array) -> Array:
    """Returns b, the bits of |x| as an int32."""
    return abs(x).view(jnp.int32)


def _value_of_level(level: Leaf) -> Leaf:
    """Returns the float32 that has this level, and zeros in its dropped bits."""
    return (level << _DROPPED_BITS).view(np.float32)
