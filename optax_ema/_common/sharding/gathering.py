"""Bringing one layer of a stack to the host, and no more of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from optax_ema._common.sharding.tiles import Layer, Tile, tiles_of, tiles_of_layer, without_axes
from optax_ema._common.types import Leaf


def gather_to_host(array: jax.Array) -> np.ndarray:
    """If the array lies on several hosts, all of them must ask."""
    if array.is_fully_addressable:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def gather_layer(array: Leaf, layer: Layer) -> list[Tile]:
    """NumPy tiles that cover the layer. All hosts that hold a part of the array must ask."""
    if not isinstance(array, jax.Array) or (
        array.is_fully_addressable and all(d.platform == "cpu" for d in array.devices())
    ):
        return tiles_of_layer(array, layer)  # These are views.
    # JAX keeps the host's copy of an array for as long as the array lives, so this makes a new one.
    shard = array.sharding.shard_shape(array.shape)
    axes = tuple((axis, shard[axis] < array.shape[axis]) for axis in layer)
    cut = gather_to_host(_cut(array, axes, tuple(layer.values())))
    return tiles_of(cut.reshape(without_axes(array.shape, layer)))


@functools.partial(jax.jit, static_argnums=1)
def _cut(x: jax.Array, axes: tuple[tuple[int, bool], ...], indices: tuple[int, ...]) -> jax.Array:
    for (axis, is_sharded), index in zip(axes, indices, strict=True):
        if is_sharded:  # A slice would first gather the whole axis.
            is_wanted = jax.lax.broadcasted_iota(int, x.shape, axis) == index
            x = jnp.where(is_wanted, x, jnp.zeros_like(x)).sum(axis, x.dtype, keepdims=True)
        else:
            x = jax.lax.dynamic_slice_in_dim(x, index, 1, axis)
    return jnp.copy(x)
