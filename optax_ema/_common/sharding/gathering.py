"""Copying an array to the host, or one layer of a stack without the other layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from optax_ema._common.sharding.placing import sharded_like
from optax_ema._common.sharding.tiles import Layer, Tile, tiles_of, tiles_of_layer, without_axes
from optax_ema._common.types import Leaf


def gather_to_host(array: jax.Array) -> np.ndarray:
    """Returns the whole array in NumPy. If it lies on several hosts, all of them must call this."""
    if array.is_fully_addressable:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def gather_layer(array: Leaf, layer: Layer) -> list[Tile]:
    """Returns NumPy tiles that cover one layer of a stack. An empty `layer` means the whole array.

    Every host that holds a part of the array must call this.
    """
    if _is_in_local_cpu_memory(array):
        return tiles_of_layer(array, layer)  # These are views, so nothing is copied.

    shard_shape = array.sharding.shard_shape(array.shape)
    layer_axes = tuple((axis, shard_shape[axis] < array.shape[axis]) for axis in layer)
    indices = tuple(layer.values())
    on_host = gather_to_host(_cut_layer(array, layer_axes, indices))
    layer_shape = without_axes(array.shape, layer)
    return tiles_of(on_host.reshape(layer_shape))


def _is_in_local_cpu_memory(array: Leaf) -> bool:
    """Returns whether NumPy can read all of the array without a transfer."""
    if not isinstance(array, jax.Array):
        return True
    if not array.is_fully_addressable:
        return False
    return all(device.platform == "cpu" for device in array.devices())


@functools.partial(jax.jit, static_argnums=1)
def _cut_layer(
    array: jax.Array, layer_axes: tuple[tuple[int, bool], ...], indices: tuple[int, ...]
) -> jax.Array:
    """Cuts one layer out of a stack on the devices. The layer axes remain, with a length of 1.

    Args:
        array: The stack.
        layer_axes: Each axis along which layers are stacked, paired with whether it is sharded.
        indices: The layer's index along each of those axes.
    """
    for (axis, is_sharded), index in zip(layer_axes, indices, strict=True):
        if is_sharded:
            # A slice would first gather the whole axis, so the other layers are zeroed and summed.
            indices_along_axis = jax.lax.broadcasted_iota(int, array.shape, axis)
            is_wanted = sharded_like(indices_along_axis, array) == index
            array = jnp.where(is_wanted, array, jnp.zeros_like(array))
            array = array.sum(axis, array.dtype, keepdims=True)
        else:
            array = jax.lax.dynamic_slice_in_dim(array, index, 1, axis)
    # JAX keeps the host's copy of an array for as long as the array lives. So the result must be a
    # new, short-lived array, even if there was nothing to cut.
    return jnp.copy(array)
