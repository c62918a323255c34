"""Rounding to bfloat16 without bias, and without a PRNG key."""

import enum
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ema._base.dtypes import BFLOAT16
from optax_ema._base.types import DType

_GOLDEN_RATIO = 0x9E3779B9  # Its fractional part, in 32 bits.


class Stream(enum.Enum):
    """The arrays of one leaf round independently, because each has an odd multiplier of its own."""

    FIRST_MOMENT = 0x85EBCA6B
    SECOND_MOMENT = 0xC2B2AE35
    WEIGHT = 0x27D4EB2F
    AVERAGE = 0x846CA68B


def seed_for(count: Array) -> Array:
    """32 well-mixed bits for a step. The multipliers are those of MurmurHash3's finalizer."""
    bits = count.astype(jnp.uint32) + np.uint32(_GOLDEN_RATIO)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    return bits ^ (bits >> 16)


def leaf_seed(seed: Array, fingerprint: Array) -> Array:
    """seed + f, for a leaf whose `fingerprint` is `[f, f - 1]`."""
    # XLA would build a plain constant into the kernel, and so compile one kernel for each leaf.
    # What is looked up stays an argument, and leaves of one shape share theirs.
    index = seed & 1
    return seed + jax.lax.dynamic_index_in_dim(fingerprint, index, keepdims=False) + index


def noise(shape: tuple[int, ...], seed: Array, stream: Stream) -> Array:
    """For each element, a number that is uniform on [0, 2**16) if the seed is uniform.

    It depends on the element's position in the whole array, so it is the same on any sharding.
    """
    bits = jnp.zeros((), jnp.uint32)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) * _GOLDEN_RATIO % 2**32)
        bits = bits + jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    bits = bits + seed
    # Without this round of mixing, two seeds would give the same numbers but for a constant.
    return ((bits ^ (bits >> 16)) * np.uint32(stream.value)) >> 16


@jax.custom_jvp
def round_stochastically(x: Array, noise: Array) -> Array:
    """One of the bfloat16 neighbours `lo <= x <= hi`: `hi` with the odds (x - lo) / (hi - lo)."""
    # A bfloat16 is the upper half of a float32, into which noise in the lower half may carry.
    bits = (x.view(jnp.uint32) + noise) & np.uint32(0xFFFF0000)
    # The carry would turn a NaN with a full payload, as GPUs make them, into zero.
    return jnp.where(jnp.isnan(x), x, bits.view(jnp.float32)).astype(BFLOAT16)


@round_stochastically.defjvp
def _slope_of_one(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return round_stochastically(*primals), tangents[0].astype(BFLOAT16)


def round_to(x: Array, dtype: DType, seed: Array, stream: Stream) -> Array:
    """`x` in another dtype: bfloat16 is rounded stochastically, and the others to nearest."""
    if dtype == BFLOAT16:
        return round_stochastically(x.astype(jnp.float32), noise(x.shape, seed, stream))
    return x.astype(dtype)


def rounded_update(param: Array, update: Array, seed: Array) -> Array:
    """round(p + u) - p, for a float32 `p` that bfloat16 can hold."""
    return round_to(param + update, BFLOAT16, seed, Stream.WEIGHT).astype(param.dtype) - param
