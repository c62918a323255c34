"""Between a leaf as it is held and the numbers that it stands for."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._common.checks import is_traced
from optax_ema._common.dtypes import (
    BFLOAT16,
    as_float32,
    compute_dtype,
    dtype_of,
    is_float,
    is_half,
    is_key,
    is_real_float,
)
from optax_ema._common.sharding.placing import (
    committed_sharding,
    copy_of,
    follow_sharding,
    zeros_like,
)
from optax_ema._common.sharding.tiles import assemble_array, reshard, tiles_of
from optax_ema._common.storage import int8
from optax_ema._common.storage.memory import in_memory_of, is_on_host, to_device
from optax_ema._common.storage.noise import Noise, leaf_noise, needs_noise
from optax_ema._common.storage.rounding import (
    Stream,
    noise_on_host,
    round_on_host,
    round_stochastically,
    round_to_other,
)
from optax_ema._common.trees import Leaves
from optax_ema._common.types import DType, Leaf, PyTree

_BLOCK = 2**15  # The elements that NumPy rounds at once, which stay in the cache meanwhile.
_READING_SEED: Leaf = np.uint32(0)


def read(held: PyTree) -> jax.Array:
    """A leaf's numbers, on the device. Floats are at least float32."""
    held = jax.tree.map(to_device, held)
    if int8.holds(held):
        return int8.decode(held)
    return jnp.asarray(held, compute_dtype(dtype_of(held))) if is_float(held) else held


def write(value: jax.Array, like: Leaf, noise: Noise, stream: Stream) -> jax.Array:
    """`value`, in the dtype and the memory of `like`. Below 32 bits, it has no bias."""
    if not needs_noise(like):
        held = value.astype(dtype_of(like))
    elif like.dtype == BFLOAT16:
        held = round_stochastically(as_float32(value), noise.draw(value.shape, stream))
    else:
        held = round_to_other(as_float32(value), like.dtype, noise.draw(value.shape, stream))
    return in_memory_of(like, held)


def write_moments(
    each: Sequence[tuple[jax.Array, PyTree, Noise, Stream]], is_divided: bool
) -> list[PyTree]:
    """`write` for the moments of one parameter, which are on the device and may be in 8 bits.

    If `is_divided`, the step may divide them by something that is not among them.
    """
    drawn = [(x, like, n.draw(x.shape, s)) for x, like, n, s in each if int8.holds(like)]
    coded = iter(int8.encode(drawn, is_divided))
    return [next(coded) if int8.holds(like) else write(x, like, n, s) for x, like, n, s in each]


@np.errstate(invalid="ignore", over="ignore")
def round_with_generator(
    array: np.ndarray, dtype: DType, bits: np.random.BitGenerator
) -> np.ndarray:
    """`write` on the host, where the noise comes from a seeded generator."""
    flat, result = array.reshape(-1), np.empty(array.size, dtype)
    noise = bits.random_raw(-(-flat.size // 4)).view(np.uint16)[: flat.size]
    for part in (slice(start, start + _BLOCK) for start in range(0, flat.size, _BLOCK)):
        result[part] = round_on_host(flat[part], dtype, noise[part])
    return result.reshape(array.shape)


def zeros_for(held: PyTree) -> Leaf:
    """Zeros on the device, with the shape and the sharding of a leaf."""
    return zeros_like(to_device(dequantized(held)), dtype_of(held))


def copy_tree(tree: PyTree) -> PyTree:
    """A tree that no later donation touches, nor NNX's writing into a restored NumPy array."""

    def copy(leaf: Leaf) -> Leaf:
        return leaf.copy() if isinstance(leaf, np.ndarray) else jnp.copy(to_device(leaf))

    leaves = Leaves(tree)
    return leaves.rebuild(
        {p: copy(x) for p, x in leaves.items() if isinstance(x, jax.Array | np.ndarray)}
    )


def store_like(value: Leaf, leaf: Leaf) -> Leaf:
    """A copy of `value` with the format and the memory of `leaf`, and its sharding if bound.

    A narrower format is reached by rounding to nearest, which happens only once.
    """
    if int8.holds(leaf) and not int8.has_same_format(value, leaf):
        value = int8.nearest(_placed(dequantized(value), leaf.codes, np.float32), leaf)
    if int8.holds(leaf):
        return jax.tree.map(store_like, value, leaf)
    return _placed(dequantized(value), leaf, dtype_of(leaf))


def rounded_like(value: Leaf, leaf: Leaf) -> Leaf:
    """`placed_like` for handing a value out: into half precision, it rounds stochastically.

    Rounding to nearest would lose whatever movement is below half a unit. The noise comes from each
    element's position and value, so it is the same on each call and for two tied weights.
    """
    if isinstance(value, jax.ShapeDtypeStruct) or not is_half(leaf):
        return store_like(value, leaf)
    if dtype_of(value) == leaf.dtype or not is_real_float(value):
        return store_like(value, leaf)
    if not isinstance(value, jax.Array):
        value = _placed(value, leaf, np.float32)
    noise = leaf_noise((), value.shape, _READING_SEED)
    return store_like(_rounded(to_device(value), noise, leaf.dtype), leaf)


@functools.partial(jax.jit, static_argnames="dtype")
def _rounded(value: jax.Array, noise: Noise, dtype: DType) -> jax.Array:
    value = as_float32(value)
    salted = noise._replace(salt=jax.lax.stop_gradient(value).view(jnp.uint32))
    return write(value, jax.ShapeDtypeStruct(value.shape, dtype), salted, Stream.WEIGHT)


@np.errstate(invalid="ignore", over="ignore")
def rounded_by_position(block: np.ndarray, positions: np.ndarray, dtype: DType) -> np.ndarray:
    """The same on the host, for float32 elements at these flat positions of a whole array."""
    return round_on_host(block, dtype, noise_on_host(positions, block))


def dequantized(held: PyTree) -> Leaf:
    """A leaf as one array. Unlike `read`, it leaves an array as it is, and NumPy's on the host."""
    return read(held) if int8.holds(held) else held


def _placed(value: Leaf, leaf: Leaf, dtype: DType) -> Leaf:
    sharding, value = committed_sharding(leaf), to_device(value)
    if is_key(leaf) and not is_key(value):  # A checkpoint may hold a key's bare data.
        impl = jax.random.key_impl(jnp.zeros((), dtype))
        value = jax.random.wrap_key_data(jnp.asarray(value), impl=impl)
    if sharding is not None and is_on_host(leaf):
        sharding = sharding.with_memory_kind("device")
    if isinstance(value, jax.ShapeDtypeStruct):
        copy = copy_of(value, dtype)
    elif is_traced(value) or is_traced(leaf):
        copy = follow_sharding(copy_of(value, dtype), to_device(leaf))
    elif sharding is None:
        copy = copy_of(value, dtype)
    elif isinstance(value, jax.Array):
        copy = jax.device_put(copy_of(reshard(value, sharding), dtype), sharding)
    else:  # Shard by shard, as it may not fit on one device.
        copy = assemble_array(tiles_of(value), np.shape(value), dtype, sharding)
    return in_memory_of(leaf, copy)
