"""Copying values into a state or out of it, from outside a step.

Each result has a buffer of its own, so it survives when a later step donates the original.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from optax_ema._common.checks import is_traced
from optax_ema._common.dtypes import as_float32, dtype_of, is_half, is_key, is_real_float
from optax_ema._common.sharding.placing import (
    committed_sharding,
    copy_of,
    follow_sharding,
    zeros_like,
)
from optax_ema._common.sharding.tiles import assemble_array, move_to_sharding, tiles_of
from optax_ema._common.storage import int8
from optax_ema._common.storage.int8 import Coded
from optax_ema._common.storage.noise import Noise, Stream, leaf_noise
from optax_ema._common.storage.offloading import in_memory_of, is_on_host, to_device
from optax_ema._common.storage.read_write import dequantized, write
from optax_ema._common.trees import Leaves
from optax_ema._common.types import DType, Leaf, Path, PyTree

_FIXED_SEED: Leaf = np.uint32(0)


def zeros_for(stored: PyTree) -> Leaf:
    """Returns zeros on the device, with the shape, dtype and sharding of a stored leaf's values."""
    values = to_device(dequantized(stored))
    return zeros_like(values, dtype_of(stored))


def copy_tree(tree: PyTree) -> PyTree:
    """Returns the tree with a copy of each array. An offloaded array is copied to the device."""
    leaves = Leaves(tree)
    copies: dict[Path, Leaf] = {}
    for path, leaf in leaves.items():
        if isinstance(leaf, np.ndarray):  # NNX writes into a restored NumPy array in place.
            copies[path] = leaf.copy()
        elif isinstance(leaf, jax.Array):
            copies[path] = jnp.copy(to_device(leaf))
    return leaves.rebuild(copies)


def store_like(value: Leaf, like: Leaf) -> Leaf:
    """Returns a copy of `value` that can take the place of `like` in a state.

    The copy has the format and the memory of `like`, and its sharding if `like` is committed to
    one. Either argument may be quantized. It rounds to nearest, which does no harm here: unlike a
    step's rounding, it happens only once.
    """
    if not isinstance(like, Coded):
        return _copy_placed_like(dequantized(value), like, dtype_of(like))

    if not int8.has_same_format(value, like):
        value = _copy_placed_like(dequantized(value), like.codes, np.float32)
        value = int8.quantize_to_nearest(value, like)
    return jax.tree.map(store_like, value, like)  # Places the codes and the row scales.


def rounded_like(value: Leaf, like: Leaf) -> Leaf:
    """Returns `store_like(value, like)`, but rounds stochastically into bfloat16 or float16.

    It is for values that a user reads, such as a float32 EMA in the dtype of bfloat16 weights. A
    fine-tune moves most of that EMA by less than half the gap between two bfloat16 numbers, and
    rounding to nearest would drop the movement.
    """
    if isinstance(value, jax.ShapeDtypeStruct) or not is_half(like):
        return store_like(value, like)
    if dtype_of(value) == like.dtype or not is_real_float(value):
        return store_like(value, like)

    if not isinstance(value, jax.Array):
        value = _copy_placed_like(value, like, np.float32)
    # With no path and no step in the noise, two calls agree, and so do two tied weights.
    noise = leaf_noise((), value.shape, _FIXED_SEED)
    rounded = _round_salted_with_value(to_device(value), noise, like.dtype)
    return store_like(rounded, like)


@functools.partial(jax.jit, static_argnames="dtype")
def _round_salted_with_value(value: jax.Array, noise: Noise, dtype: DType) -> jax.Array:
    """Rounds `value` stochastically to `dtype`, with each element's own bits mixed into `noise`."""
    value = as_float32(value)
    own_bits = jax.lax.stop_gradient(value).view(jnp.uint32)
    like = jax.ShapeDtypeStruct(value.shape, dtype)
    return write(value, like, noise._replace(salt=own_bits), Stream.WEIGHT)


def _copy_placed_like(value: Leaf, like: Leaf, dtype: DType) -> Leaf:
    """Returns a copy of the array `value` in `dtype`, with the sharding and memory of `like`."""
    sharding = committed_sharding(like)
    if sharding is not None and is_on_host(like):
        sharding = sharding.with_memory_kind("device")  # The copy is offloaded last.

    value = to_device(value)
    if is_key(like) and not is_key(value):  # A checkpoint may hold a PRNG key's bare data.
        implementation = jax.random.key_impl(jnp.zeros((), dtype))
        value = jax.random.wrap_key_data(jnp.asarray(value), impl=implementation)

    if isinstance(value, jax.ShapeDtypeStruct):
        copy = copy_of(value, dtype)
    elif is_traced(value) or is_traced(like):
        copy = follow_sharding(copy_of(value, dtype), to_device(like))
    elif sharding is None:
        copy = copy_of(value, dtype)
    else:
        copy = _copy_with_sharding(value, dtype, sharding)
    return in_memory_of(like, copy)


def _copy_with_sharding(value: Leaf, dtype: DType, sharding: Sharding) -> jax.Array:
    """Returns a copy of an array that is not traced, in `dtype` and with `sharding`."""
    if isinstance(value, jax.Array):
        copy = copy_of(move_to_sharding(value, sharding), dtype)
        return jax.device_put(copy, sharding)
    # A NumPy array is sent shard by shard, since it may not fit on one device.
    return assemble_array(tiles_of(value), np.shape(value), dtype, sharding)
