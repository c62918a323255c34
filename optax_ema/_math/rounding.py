"""Rounding to bfloat16 without bias, and without a PRNG key."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ema._base.dtypes import BFLOAT16, saturated
from optax_ema._base.types import DType

_GOLDEN_RATIO = 0x9E3779B9  # Its fractional part, in 32 bits.


class Stream(enum.Enum):
    """The arrays of one leaf round independently, because each has shifts of its own.

    These were chosen for leaving the least correlation between the noise of two seeds.
    """

    FIRST_MOMENT = (6, 10, 11, 13)
    SECOND_MOMENT = (4, 7, 11, 16)
    WEIGHT = (2, 5, 8, 12)
    AVERAGE = (3, 8, 9, 15)


def seed_for(count: Array) -> Array:
    """32 well-mixed bits for a step. The multipliers are those of MurmurHash3's finalizer."""
    bits = count.astype(jnp.uint32) + np.uint32(_GOLDEN_RATIO)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    return bits ^ (bits >> 16)


def noise(shape: tuple[int, ...], seed: Array, stream: Stream) -> Array:
    """For each element, a number that is uniform on [0, 2**16) if the seed is uniform.

    It depends on the element's position in the whole array, so it is the same on any sharding.
    An integer product is slow on a TPU, so only the indices along each axis are multiplied.
    """
    bits = jnp.zeros((), jnp.uint32)
    for axis, size in enumerate(shape):
        # No stride depends on a size, so that axes of one length share their offsets.
        stride = np.uint32(_GOLDEN_RATIO ** (len(shape) - axis) % 2**32)
        offsets = jax.lax.iota(jnp.uint32, size) * stride
        bits = bits + jax.lax.broadcast_in_dim(offsets, shape, (axis,))
    bits = bits + seed
    # Without this mixing, two seeds would give the same numbers but for a constant.
    bits = bits ^ (bits >> 16)
    for shift in stream.value:
        bits = bits + (bits << shift)
    return bits >> 16


@jax.custom_jvp
def round_stochastically(x: Array, noise: Array) -> Array:
    """One of the bfloat16 neighbours `lo <= x <= hi`: `hi` with the odds (x - lo) / (hi - lo)."""
    # A bfloat16 is the upper half of a float32, into which noise in the lower half may carry.
    bits = x.view(jnp.uint32)
    # The carry would make the largest floats infinite, and a NaN with a full payload zero.
    bits = jnp.where(abs(x) < float(jnp.finfo(BFLOAT16).max), bits + noise, bits)
    return (bits & np.uint32(0xFFFF0000)).view(jnp.float32).astype(BFLOAT16)


@round_stochastically.defjvp
def _slope_of_one(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return round_stochastically(*primals), tangents[0].astype(BFLOAT16)


def round_to(x: Array, dtype: DType, seed: Array, stream: Stream) -> Array:
    """`x` in another dtype: bfloat16 is rounded stochastically, and the others to nearest."""
    if dtype == BFLOAT16:
        x = saturated(x, jnp.float32).astype(jnp.float32)
        return round_stochastically(x, noise(x.shape, seed, stream))
    return x.astype(dtype)


def rounded_update(param: Array, update: Array, seed: Array) -> Array:
    """round(p + u) - p, for a float32 `p` that bfloat16 can hold."""
    return round_to(param + update, BFLOAT16, seed, Stream.WEIGHT).astype(param.dtype) - param
