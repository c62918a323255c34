"""Giving an array another sharding without ever holding it whole.

Within one process, `jax.device_put` gathers an array on the host whenever its shards change shape.
"""

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from optax_ema._base.dtypes import is_key

Index = tuple[slice, ...]


def resharded(array: jax.Array, sharding: Sharding) -> jax.Array:
    old = array.sharding
    whole = old.is_fully_replicated or old.is_equivalent_to(sharding, array.ndim)
    if whole or is_key(array) or not array.is_fully_addressable:
        return jax.device_put(array, sharding)
    if _devices(old) == _devices(sharding):
        return jax.jit(_same, out_shardings=sharding)(array)
    shards = [
        jax.device_put(_block(array, index), device)
        for device, index in sharding.addressable_devices_indices_map(array.shape).items()
    ]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def bounds(index: Index | None, shape: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    """Where a shard starts and stops, along each axis."""
    return tuple(part.indices(size)[:2] for part, size in zip(index or (), shape, strict=True))


def _same(array: jax.Array) -> jax.Array:
    return array


def _devices(sharding: Sharding) -> object:
    return list(sharding.mesh.devices.flat) if isinstance(sharding, NamedSharding) else sharding


def _block(array: jax.Array, index: Index | None) -> np.ndarray:
    """`array[index]`, put together from the shards that overlap it."""
    start, stop = np.transpose(bounds(index, array.shape))
    block = np.empty(stop - start, array.dtype)
    for shard in array.addressable_shards:
        first, last = np.transpose(bounds(shard.index, array.shape))
        low, high = np.maximum(start, first), np.minimum(stop, last)
        if shard.replica_id == 0 and np.all(low < high):
            piece = np.asarray(shard.data)[tuple(map(slice, low - first, high - first))]
            block[tuple(map(slice, low - start, high - start))] = piece
    return block
