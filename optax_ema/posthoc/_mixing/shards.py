"""A host's own part of a sharded array, as one NumPy array, and back."""

import jax
import numpy as np
from jax.sharding import Sharding

from optax_ema._base.types import Leaf
from optax_ema._checkpoints.stored import Part
from optax_ema._sharding.tiles import bounds


def local_part(array: Leaf, sharding: Part) -> np.ndarray:
    """The array or, if it is to be sharded, a stack of the distinct shards of this host."""
    if not isinstance(sharding, Sharding):
        return np.asarray(array)
    wanted = _local_shards(array.shape, sharding)
    if isinstance(array, np.ndarray):
        return np.stack([array[tuple(slice(*ends) for ends in shard)] for shard in wanted])
    held = {bounds(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    return np.stack([held[shard] for shard in wanted])


def whole(local: np.ndarray, shape: tuple[int, ...], sharding: Sharding | None) -> Leaf:
    if sharding is None:
        return local.reshape(shape)
    stack = local.reshape(-1, *sharding.shard_shape(shape))
    shards = dict(zip(_local_shards(shape, sharding), stack, strict=True))
    return jax.make_array_from_callback(shape, sharding, lambda index: shards[bounds(index, shape)])


def _local_shards(shape: tuple[int, ...], sharding: Sharding) -> list[tuple[tuple[int, int], ...]]:
    indices = sharding.addressable_devices_indices_map(shape).values()
    return sorted({bounds(index, shape) for index in indices})
