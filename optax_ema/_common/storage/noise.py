"""The noise: the random bits that a leaf is stochastically rounded with.

The bits are a hash of the step count, the leaf's path, and each element's index in the whole array.
So they need no PRNG key, and are the same after a resume and on any sharding.

All arithmetic is in uint32, and wraps around. With G the constant `_GOLDEN_RATIO`, the element at
index (i, j) of a matrix gets

    seed     = hash(step count)                                      in `seed_for`
    position = (i * G**2 + crc32(path)) + (j * G + crc32(path))      in `leaf_noise`
    h        = position + seed + salt                                in `Noise.draw`
    bits     = (h ^ (h >> 16)) * multiplier

`position` has one term, called an offset, for each axis. The salt is optional, and depends on the
data. The multiplier is that of a `Stream`, which tells the arrays of one parameter apart.
"""

import enum
import functools
import math
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ema._common.dtypes import BFLOAT16
from optax_ema._common.types import Leaf, Path, Scalar

_GOLDEN_RATIO = 0x9E3779B9  # Its fractional part, in 32 bits.
# The multipliers of MurmurHash3's finalizer.
_MURMUR_FIRST = np.uint32(0x85EBCA6B)
_MURMUR_SECOND = np.uint32(0xC2B2AE35)

_LONGEST_CONSTANT_AXIS = 2**16


@enum.unique
class Stream(enum.Enum):
    """Which array of a parameter is rounded. Each has its own multiplier, and so its own noise.

    A member's value is a tuple of shifts, and its multiplier is the product of `1 + 2**shift` over
    them. All streams multiply the same word, but rounding uses the upper bits of the product, and
    those of two large odd multiples are nearly independent. The first three members start with the
    same shifts, so that NAdam, which draws all three, shares most of the work.

    A new member needs a multiplier whose draws are correlated neither with another stream's nor
    with its own under another seed. These shifts were chosen for that, and the tests of
    independence in tests/test_rounding.py measure it.
    """

    FIRST_MOMENT = (6, 10, 11, 13)
    SECOND_MOMENT = (6, 10, 11, 13, 14)
    UPDATE = (6, 10, 11, 13, 8)
    WEIGHT = (2, 5, 8, 12)
    AVERAGE = (3, 8, 9, 15)

    def multiply(self, bits: Array) -> Array:
        """Returns `bits` times this stream's multiplier."""
        # An integer product is slow on a TPU. Elsewhere it compiles sooner. The bits are equal.
        return jax.lax.platform_dependent(bits, tpu=self._by_shifts, default=self._by_product)

    def _by_product(self, bits: Array) -> Array:
        multiplier = math.prod(1 + 2**shift for shift in self.value)
        return bits * np.uint32(multiplier % 2**32)

    def _by_shifts(self, bits: Array) -> Array:
        for shift in self.value:
            bits = bits + (bits << shift)
        return bits


class Noise(NamedTuple):
    """What is needed to draw the random bits of one parameter on one step.

    A leaf's kernel gets its offsets as operands, and shares only the scalar seed with other leaves.
    So leaves of one shape share their compiled code, and a GPU's compiler sees no reason to merge
    their kernels.

    Attributes:
        seed: The step's seed, from `seed_for`.
        offsets: A vector for each axis, under the key `(axis,)`. Broadcast and summed, they give
            each element's `position`. A leaf of one element has a scalar under the key `()`. It is
            empty for a parameter of which nothing is rounded, whose noise is never drawn.
        salt: A further uint32 for each element, if any.
    """

    seed: Array
    offsets: dict[tuple[int, ...], Leaf]
    salt: Array | None = None

    def draw(self, shape: tuple[int, ...], stream: Stream) -> Array:
        """Returns a uint32 for each element, uniform if the seed is. Use its upper bits."""
        broadcast_offsets = (
            jax.lax.broadcast_in_dim(offset, shape, axes) for axes, offset in self.offsets.items()
        )
        bits = functools.reduce(jnp.add, broadcast_offsets) + self.seed
        if self.salt is not None:
            # It comes last. Added before the seed, it makes XLA gather a sharded leaf's positions.
            bits += self.salt
        # Without this mixing, the bits for two seeds would differ only by a constant.
        bits = bits ^ (bits >> 16)
        return stream.multiply(bits)

    def salted_with(self, update: Array) -> "Noise":
        """Returns noise that also depends on each element of `update`.

        A state that is initialized again starts its step count again. Without the salt, it would
        repeat its noise.
        """
        update_bits = _bfloat16_bits(update.astype(BFLOAT16))
        # Shifted by 16, these bits would be mixed too little by `draw`.
        return self._replace(salt=update_bits << 8)


@jax.jit
def seed_for(count: Array, setting: Scalar = 0.0) -> Array:
    """Returns a well-mixed uint32 for a step, by MurmurHash3's finalizer.

    Args:
        count: The step count.
        setting: A number that tells two transformations of one kind apart, such as the decays of
            two EMAs in a chain. It is rounded to bfloat16, because two compiled programs may
            disagree on its last digits.
    """
    setting_bits = _bfloat16_bits(jnp.asarray(setting, BFLOAT16))
    bits = count.astype(jnp.uint32) + (setting_bits + 1) * np.uint32(_GOLDEN_RATIO)
    bits = (bits ^ (bits >> 16)) * _MURMUR_FIRST
    bits = (bits ^ (bits >> 13)) * _MURMUR_SECOND
    return bits ^ (bits >> 16)


def centered_uniform(seed: Array) -> Array:
    """Returns a float32 that is uniform in (-0.5, 0.5) if the seed is uniform."""
    upper_23_bits = (seed >> 9).astype(jnp.float32)
    return (upper_23_bits + 0.5) * 2.0**-23 - 0.5


def leaf_noise(path: Path, shape: tuple[int, ...], seed: Array) -> Noise:
    """Returns the `Noise` of the parameter with this path and shape, for a step's seed."""
    # Unlike `hash`, this is the same in every process, and for a leaf in any kind of container.
    path_hash = zlib.crc32("/".join(path).encode())

    offsets: dict[tuple[int, ...], Leaf] = {}
    for axis, size in enumerate(shape):
        if size != 1:  # A vector of one element would be compiled into the kernel, as a scalar is.
            offsets[(axis,)] = _axis_offsets(size, len(shape) - axis, path_hash)
    if not offsets:
        offsets[()] = np.uint32(path_hash)
    return Noise(seed, offsets)


def _axis_offsets(size: int, power: int, path_hash: int) -> Leaf:
    """Returns `i * G**power + path_hash` for each index i of an axis, as a constant if it can."""
    # A symbolic size has no constant, and a very long constant would swell the program.
    if isinstance(size, int) and size <= _LONGEST_CONSTANT_AXIS:
        return _constant_offsets(size, power, path_hash)
    return _offsets_at(jax.lax.iota(jnp.uint32, size), power, path_hash)


@functools.lru_cache(4096)  # The transformations of a chain then share one array for each axis.
def _constant_offsets(size: int, power: int, path_hash: int) -> np.ndarray:
    return _offsets_at(np.arange(size, dtype=np.uint32), power, path_hash)


def _offsets_at(indices: Leaf, power: int, path_hash: int) -> Leaf:
    return indices * np.uint32(_GOLDEN_RATIO**power % 2**32) + np.uint32(path_hash)


def _bfloat16_bits(x: Array) -> Array:
    """Returns the 16 bits of each bfloat16 in `x`, as a uint32."""
    return x.view(jnp.uint16).astype(jnp.uint32)


def numpy_noise(positions: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Returns 16 random bits for each float32 in `x`, from its own bits and its uint32 position.

    It serves rounding in NumPy, where there is no step. The bits are not those of `Noise.draw`.
    """
    bits = positions * np.uint32(_GOLDEN_RATIO)
    bits += x.view(np.uint32)
    bits ^= bits >> 16
    bits *= _MURMUR_FIRST
    return bits >> 16
