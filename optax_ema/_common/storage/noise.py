"""The random bits that a leaf is rounded with.

They come from the step, the leaf's path and each element's position in the whole array. So they
need no key, and are the same after a resume and on any sharding.
"""

import functools
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._common.dtypes import BFLOAT16, is_float
from optax_ema._common.storage import int8, rounding
from optax_ema._common.trees import is_array
from optax_ema._common.types import Leaf, Path, PyTree

_LONGEST_CONSTANT = 2**16


class Noise(NamedTuple):
    """The step's seed, which is all that the leaves share, and a vector for each axis of one.

    The vectors are constants, which a kernel gets as operands. So leaves of one shape share their
    compiled code, and a GPU's compiler sees no reason to merge their kernels.
    """

    seed: jax.Array
    offsets: dict[tuple[int, ...], Leaf]  # By the axes that they lie along.
    salt: jax.Array | None = None  # One for each element.

    def draw(self, shape: tuple[int, ...], stream: rounding.Stream) -> jax.Array:
        spread = (jax.lax.broadcast_in_dim(x, shape, axes) for axes, x in self.offsets.items())
        return rounding.noise(functools.reduce(jnp.add, spread), self.seed, stream, self.salt)

    def salted_with(self, update: jax.Array) -> "Noise":
        """With this, a state that is made afresh does not repeat its noise."""
        return self._replace(salt=rounding.salt_of(update))


def is_low_precision(held: PyTree) -> bool:
    """True for the two narrow formats of a state: bfloat16, and 8 bits."""
    return int8.holds(held) or (hasattr(held, "dtype") and held.dtype == BFLOAT16)


def needs_noise(held: PyTree) -> bool:
    """True for a narrow format, and for float16 and float8, which weights and updates may be."""
    return is_low_precision(held) or (is_array(held) and held.dtype.itemsize < 4 and is_float(held))


def noise_for(path: Path, arrays: PyTree, seed: jax.Array) -> Noise:
    """The noise for the arrays of one parameter. It is empty if none of them is rounded."""
    rounded = list(filter(needs_noise, jax.tree.leaves(arrays, is_leaf=is_low_precision)))
    return leaf_noise(path, jax.tree.leaves(rounded)[0].shape, seed) if rounded else Noise(seed, {})


def leaf_noise(path: Path, shape: tuple[int, ...], seed: jax.Array) -> Noise:
    own = zlib.crc32("/".join(path).encode())  # The same in any container and process.

    def along(axis: int, size: int) -> Leaf:
        # A symbolic size has no constant, and a very long one would swell the program.
        if isinstance(size, int) and size <= _LONGEST_CONSTANT:
            return _constant(size, len(shape) - axis, own)
        return rounding.offsets(jax.lax.iota(jnp.uint32, size), len(shape) - axis, own)

    # A vector of one element would be compiled into the kernel, as a scalar is.
    offsets: PyTree = {(axis,): along(axis, size) for axis, size in enumerate(shape) if size != 1}
    return Noise(seed, offsets or {(): np.uint32(own)})


@functools.lru_cache(4096)  # So that the transformations of a chain pass one array, and not three.
def _constant(size: int, depth: int, own: int) -> np.ndarray:
    return rounding.offsets(np.arange(size, dtype=np.uint32), depth, own)
