"""Reading a source a little at a time: some leaves, some rows, or this host's shards.

The arithmetic works on *local* arrays, which are NumPy's. For a leaf that is to be sharded, the
local array is a stack of this host's distinct shards. For any other, it is just what was read.
"""

from collections.abc import Mapping

import numpy as np
from jax.sharding import Sharding

from optax_ema._common.sharding.tiles import (
    Bounds,
    Tile,
    assemble_array,
    assemble_block,
    local_bounds,
    tiles_of,
)
from optax_ema._common.trees import Leaves
from optax_ema._common.types import DType, Leaf, Path, Shape
from optax_ema._io.checkpoints import stored
from optax_ema._io.checkpoints.stored import LazyArray, Part
from optax_ema.posthoc._mean.arithmetic import Positions


def working_bytes(leaf: LazyArray) -> int:
    """Returns the bytes that a leaf counts for in a batch.

    A low-precision leaf counts as float32, because its sum takes as much memory.
    """
    return leaf.size * max(leaf.dtype.itemsize, 4)


def split_into_batches(leaves: dict[Path, LazyArray]) -> list[list[Path]]:
    """Groups the paths into batches of at most `store.batch_bytes` bytes, or of one larger leaf.

    The largest leaves come first, while the result still takes little memory.
    """
    largest_first = sorted(leaves, key=lambda path: (-working_bytes(leaves[path]), path))
    batches: list[list[Path]] = []
    batch_bytes = 0
    for path in largest_first:
        leaf = leaves[path]
        leaf_bytes = working_bytes(leaf)
        if not batches or batch_bytes + leaf_bytes > leaf.store.batch_bytes:
            batches.append([])
            batch_bytes = 0
        batches[-1].append(path)
        batch_bytes += leaf_bytes
    return batches


def split_into_rows(leaf: LazyArray) -> list[slice]:
    """Splits a leaf's first axis into slices of at most `store.batch_bytes`, or of one row."""
    num_rows = leaf.shape[0]
    rows_per_batch = max(leaf.store.batch_bytes * num_rows // working_bytes(leaf), 1)
    starts = range(0, num_rows, rows_per_batch)
    return [slice(start, min(start + rows_per_batch, num_rows)) for start in starts]


def read_local(leaves: Leaves, paths: list[Path], parts: Mapping[Path, Part]) -> list[np.ndarray]:
    """Reads the leaves at `paths` as local arrays. One that `parts` lacks is read whole."""
    arrays = stored.read({path: leaves[path] for path in paths}, parts)
    # Popped, so that each sharded array is freed once its shards are stacked.
    return [to_local(arrays.pop(path), parts.get(path)) for path in paths]


def to_local(array: Leaf, part: Part) -> np.ndarray:
    """Returns the local array for an array that was read with `part`."""
    if not isinstance(part, Sharding):
        return np.asarray(array)
    shard_bounds = local_bounds(array.shape, part)
    tiles = tiles_of(array)  # The pieces that this host has, which may be the whole array.
    return np.stack([assemble_block(bounds, tiles, array.dtype) for bounds in shard_bounds])


def from_local(local: np.ndarray, shape: Shape, sharding: Sharding | None) -> Leaf:
    """Returns the sharded JAX array for a stack of shards, or else the local array as it is."""
    if sharding is None:
        return local
    shard_bounds = local_bounds(shape, sharding)
    tiles = [Tile(bounds, shard) for bounds, shard in zip(shard_bounds, local, strict=True)]
    return assemble_array(tiles, shape, local.dtype, sharding)


def flat_positions(leaf: LazyArray, part: Part, mean_dtype: DType) -> Positions:
    """Returns, for each element of a local array, its index in the whole flattened leaf.

    Stochastic rounding takes its noise from these indices. So a mean is rounded the same way by
    rows, on any sharding, and on each host that has a copy of a shard. Only a mean in half
    precision uses them, and any other gets a placeholder that costs nothing.
    """
    is_half_precision = np.dtype(mean_dtype).itemsize == 2
    if part is None or not is_half_precision:
        return range(leaf.size)
    if isinstance(part, slice):
        row_size = leaf.size // leaf.shape[0]
        return range(part.start * row_size, part.stop * row_size)
    shard_bounds = local_bounds(leaf.shape, part)
    return np.concatenate([_shard_positions(bounds, leaf.shape) for bounds in shard_bounds])


def _shard_positions(bounds: Bounds, shape: Shape) -> np.ndarray:
    """Returns the row-major indices of a shard, which has a (start, stop) on each axis.

    In the shape (2, 4), the bounds ((0, 2), (2, 4)) give [2, 3, 6, 7].
    """
    positions = np.zeros((), np.uint32)
    for (start, stop), axis_size in zip(bounds, shape, strict=True):
        indices = np.arange(start, stop, dtype=np.uint32)
        positions = np.add.outer(positions * np.uint32(axis_size), indices)
    return positions.reshape(-1)
