"""Rounding without bias, and without a PRNG key."""

import enum
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ema._common.dtypes import BFLOAT16, clip_to_range
from optax_ema._common.types import DType, Leaf, Scalar

_GOLDEN_RATIO = 0x9E3779B9  # Its fractional part, in 32 bits.


class Stream(enum.Enum):
    """The arrays of one leaf round independently, because each has shifts of its own.

    These leave little correlation between two seeds. NAdam's three share most of their work.
    """

    FIRST_MOMENT = (6, 10, 11, 13)
    SECOND_MOMENT = (6, 10, 11, 13, 14)
    UPDATE = (6, 10, 11, 13, 8)
    WEIGHT = (2, 5, 8, 12)
    AVERAGE = (3, 8, 9, 15)

    def times_factor(self, bits: Array) -> Array:
        return functools.reduce(lambda x, shift: x + (x << shift), self.value, bits)


@jax.jit
def seed_for(count: Array, setting: Scalar = 0.0) -> Array:
    """32 well-mixed bits for a step. The multipliers are those of MurmurHash3's finalizer.

    A `setting`, such as a decay, tells two transformations of one kind apart. Only its first
    digits count, because two programs may not agree on its last.
    """
    digits = jnp.asarray(setting, BFLOAT16).view(jnp.uint16).astype(jnp.uint32)
    bits = count.astype(jnp.uint32) + (digits + 1) * np.uint32(_GOLDEN_RATIO)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    return bits ^ (bits >> 16)


def salt_of(update: Array) -> Array:
    """The update's bits as a bfloat16, shifted by 8. By 16, they would be mixed too little."""
    return update.astype(BFLOAT16).view(jnp.uint16).astype(jnp.uint32) << 8


def centered_uniform(seed: Array) -> Array:
    """A number that is uniform in (-0.5, 0.5) if the seed is uniform."""
    return ((seed >> 9).astype(jnp.float32) + 0.5) * 2.0**-23 - 0.5


def offsets(indices: Leaf, depth: int, fingerprint: int) -> Leaf:
    """i * golden**depth + fingerprint, for the indices along the axis `depth` from the end."""
    return indices * np.uint32(_GOLDEN_RATIO**depth % 2**32) + np.uint32(fingerprint)


def noise(positions: Array, seed: Array, stream: Stream, salt: Array | None = None) -> Array:
    """For each sum of `offsets`, a uint32 that is uniform if the seed is. Use its upper bits."""
    bits = positions + seed
    if salt is not None:  # Added before the seed, it makes XLA gather the positions.
        bits += salt
    # Without this mixing, two seeds would give the same numbers but for a constant.
    bits = bits ^ (bits >> 16)
    # An integer product is slow on a TPU. Elsewhere it compiles sooner, and gives the same bits.
    factor = np.uint32(math.prod(1 + 2**shift for shift in stream.value) % 2**32)
    return jax.lax.platform_dependent(bits, tpu=stream.times_factor, default=lambda x: x * factor)


def noise_on_host(positions: np.ndarray, x: np.ndarray) -> np.ndarray:
    """16 bits for each float32 in `x`, from its own bits and its position, which is a uint32."""
    bits = positions * np.uint32(_GOLDEN_RATIO)
    bits += x.view(np.uint32)
    bits ^= bits >> 16
    bits *= np.uint32(0x85EBCA6B)
    return bits >> 16


@jax.custom_jvp
def round_stochastically(x: Array, noise: Array) -> Array:
    """One of the bfloat16 neighbours `lo <= x <= hi`: `hi` with the odds (x - lo) / (hi - lo)."""
    # A bfloat16 is the upper half of a float32, into which noise in the lower half may carry.
    bits = x.view(jnp.uint32)
    # The carry would make the largest floats infinite, and a NaN with a full payload zero.
    bits = jnp.where(abs(x) < float(jnp.finfo(BFLOAT16).max), bits + (noise >> 16), bits)
    return (bits & np.uint32(0xFFFF0000)).view(jnp.float32).astype(BFLOAT16)


@round_stochastically.defjvp
def _slope_of_one(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return round_stochastically(*primals), tangents[0].astype(BFLOAT16)


def round_to_other(x: Array, dtype: DType, noise: Array) -> Array:
    """The same for a float with fewer bits of exponent, such as float16."""
    info, fixed = jnp.finfo(dtype), jax.lax.stop_gradient(x)
    power = (fixed.view(jnp.uint32) & np.uint32(0x7F800000)).view(jnp.float32)
    spacing = jnp.maximum(power, float(info.tiny)) * float(info.eps)
    low = jnp.floor(fixed / spacing) * spacing
    rises = fixed - low > spacing * ((noise >> 8).astype(jnp.float32) * 2.0**-24)
    rounded = jnp.where(rises, low + spacing, low) - (fixed - x)  # A sum would lose -0.0's sign.
    return jnp.where(abs(x) < float(info.max), rounded, x).astype(dtype)


def round_on_host(x: np.ndarray, dtype: DType, noise: np.ndarray) -> np.ndarray:
    """The same in NumPy, from any float to any other, with 16 bits of noise."""
    largest = float(jnp.finfo(dtype).max)
    is_ordinary = x.dtype == np.float32 and -largest < x.min() <= x.max() < largest
    if is_ordinary and dtype == BFLOAT16:
        return ((x.view(np.uint32) + noise) >> 16).astype(np.uint16).view(BFLOAT16)
    if is_ordinary and dtype == np.float16:
        # Scaled by the difference of the exponents' biases, bits 13 to 27 are those of a float16.
        magnitude = (abs(x) * np.float32(2.0**-112)).view(np.uint32)
        sign = (x.view(np.uint32) >> 16) & 0x8000
        return (sign | ((magnitude + (noise >> 3)) >> 13)).astype(np.uint16).view(np.float16)
    near = clip_to_range(x, dtype).astype(dtype)
    far = np.nextafter(near, np.copysign(np.inf, x - near.astype(x.dtype)).astype(dtype))
    gap, spacing = (abs(each.astype(np.float64) - near.astype(np.float64)) for each in (x, far))
    return np.where(gap > spacing * (noise + 0.5) * 2.0**-16, far, near)
