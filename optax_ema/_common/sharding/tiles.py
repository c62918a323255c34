"""Assembling an array from the shards of others, one shard at a time, so that none is gathered.

The sources are cut into tiles, each of which knows its bounds in the new array. For each shard of
the new array, a NumPy block is allocated, and the tiles that overlap it are pasted in.

For example, to stack two vectors as the rows of a matrix:

    >>> rows = [np.array([1, 2]), np.array([3, 4])]
    >>> tiles = [as_layer(tiles_of(row)[0], {0: index}) for index, row in enumerate(rows)]
    >>> [tile.bounds for tile in tiles]
    [((0, 1), (0, 2)), ((1, 2), (0, 2))]

A device that is to hold the matrix's second column needs only this block:

    >>> assemble_block(((0, 2), (1, 2)), tiles, int).tolist()
    [[2], [4]]
"""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from optax_ema._common.dtypes import clip_to_range, is_key
from optax_ema._common.types import DType, Leaf, Shape

_Item = TypeVar("_Item")
# A rectangular region of an array: where it starts and stops along each axis.
Bounds: TypeAlias = tuple[tuple[int, int], ...]
# One layer of a stack, as `{axis: index}`. `{0: 3}` is `stack[3]`, and `{1: 3}` is `stack[:, 3]`.
Layer: TypeAlias = Mapping[int, int]

# A transposing copy is much faster in strips of this width, which stay in the CPU's cache.
_STRIP_WIDTH = 128


class Tile(NamedTuple):
    """A piece of an array, and where in the array it lies.

    Attributes:
        bounds: The region that the piece covers.
        data: Its values. Their shape may differ from that of `bounds` by axes of length 1.
    """

    bounds: Bounds
    data: Leaf


def tiles_of(array: Leaf) -> list[Tile]:
    """Returns a tile for each distinct shard on this host. A NumPy array is a single tile."""
    if not isinstance(array, jax.Array):
        return [Tile(whole_bounds(np.shape(array)), array)]
    # Replicas have the same bounds, so only one of them is kept.
    shards = {
        _bounds_of(shard.index, array.shape): shard.data for shard in array.addressable_shards
    }
    return [Tile(bounds, data) for bounds, data in shards.items()]


def tiles_of_layer(array: Leaf, layer: Layer) -> list[Tile]:
    """Returns NumPy tiles of this host's part of one layer, without the axes of the stack."""
    tiles = []
    for bounds, data in tiles_of(array):
        if not has_layer(bounds, layer):
            continue
        index: list[int | slice] = []
        for axis, (start, _) in enumerate(bounds):
            index.append(layer[axis] - start if axis in layer else slice(None))
        # The ellipsis makes even a single element a view, rather than a NumPy scalar.
        layer_data = np.asarray(data)[(*index, ...)]
        tiles.append(Tile(without_axes(bounds, layer), layer_data))
    return tiles


def has_layer(bounds: Bounds, layer: Layer) -> bool:
    """Returns whether a region of a stack contains a part of the layer."""
    return all(index in range(*bounds[axis]) for axis, index in layer.items())


def as_layer(tile: Tile, layer: Layer) -> Tile:
    """Converts a tile of one layer to a tile of the stack, by adding the stack's axes."""
    stack_bounds = {axis: (index, index + 1) for axis, index in layer.items()}
    return Tile(with_axes(tile.bounds, stack_bounds), tile.data)


def with_axes(items: Sequence[_Item], new: Mapping[int, _Item]) -> tuple[_Item, ...]:
    """Inserts entries into a shape or bounds: `(8, 4)` with `{1: 12}` gives `(8, 12, 4)`.

    The keys of `new` are positions in the result.
    """
    old_items = iter(items)
    result = []
    for axis in range(len(items) + len(new)):
        result.append(new[axis] if axis in new else next(old_items))
    return tuple(result)


def without_axes(items: Sequence[_Item], axes: Container[int]) -> tuple[_Item, ...]:
    """Removes entries from a shape or bounds: `(8, 12, 4)` without `[1]` gives `(8, 4)`."""
    return tuple(item for axis, item in enumerate(items) if axis not in axes)


def whole_bounds(shape: Shape) -> Bounds:
    """Returns the bounds that cover a whole array."""
    return tuple((0, size) for size in shape)


def local_bounds(shape: Shape, sharding: Sharding | None) -> list[Bounds]:
    """Returns the sorted bounds of this host's distinct shards. No sharding means a single one."""
    if sharding is None:
        return [whole_bounds(shape)]
    indices = sharding.addressable_devices_indices_map(shape).values()
    return sorted({_bounds_of(index, shape) for index in indices})


def empty_array(shape: Shape, dtype: DType) -> np.ndarray:
    """Returns a NumPy array to fill, without asking the system for huge pages.

    `np.empty` asks for them, and a virtual machine can be several times slower to provide those.
    Merging and exporting use this for a whole tensor that they fill a few rows at a time.
    """
    buffer = bytearray(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.ndarray(shape, dtype, buffer)


def assemble_block(bounds: Bounds, tiles: Iterable[Tile], dtype: DType) -> np.ndarray:
    """Returns the region `bounds` of the array that the tiles make up.

    A later tile overwrites an earlier one. Whatever no tile covers is left uninitialized.
    """
    block = np.empty(_shape_of(bounds), dtype)
    for tile in tiles:
        paste(tile, block, bounds)
    return block


def paste(tile: Tile, block: np.ndarray, bounds: Bounds) -> None:
    """Copies the part of a tile that overlaps a block into the block, in the block's dtype.

    A finite value that is too large for that dtype is clipped to its range.

    Args:
        tile: The source.
        block: The destination, which is changed in place.
        bounds: The region that `block` covers, in the same array as `tile.bounds`.
    """
    overlap = _intersect(bounds, tile.bounds)
    if any(start >= stop for start, stop in overlap):
        return
    tile_data = np.asarray(tile.data).reshape(_shape_of(tile.bounds))
    # Axes of length 1 are dropped, since their strides say nothing about the order in memory.
    source = tile_data[_index_within(tile.bounds, overlap)].squeeze()
    target = block[_index_within(bounds, overlap)].squeeze()
    _copy_into(target, source)


def _copy_into(target: np.ndarray, source: np.ndarray) -> None:
    """Does `target[...] = source`, in strips if that is a large copy that transposes."""
    is_small = target.size < _STRIP_WIDTH**2
    if is_small or _fastest_axis(target) == _fastest_axis(source):
        target[...] = clip_to_range(source, target.dtype)
        return
    axis = _fastest_axis(target)
    earlier_axes = (slice(None),) * axis
    for start in range(0, target.shape[axis], _STRIP_WIDTH):
        strip = (*earlier_axes, slice(start, start + _STRIP_WIDTH))
        target[strip] = clip_to_range(source[strip], target.dtype)


def distribute_blocks(
    blocks: dict[Bounds, np.ndarray], shape: Shape, sharding: Sharding
) -> jax.Array:
    """Returns the sharded array that the blocks make up, and empties `blocks`.

    `blocks` must have a block for each of `local_bounds(shape, sharding)`. Each is removed as it is
    sent to its devices, so that the host's memory is freed along the way.
    """
    indices = sharding.addressable_devices_indices_map(shape)
    device_bounds = {device: _bounds_of(index, shape) for device, index in indices.items()}
    shards = {}
    while blocks:
        bounds, block = blocks.popitem()
        devices = [device for device in device_bounds if device_bounds[device] == bounds]
        for device in devices:
            shards[device] = jax.device_put(block, device).block_until_ready()
    ordered_shards = [shards[device] for device in device_bounds]
    return jax.make_array_from_single_device_arrays(shape, sharding, ordered_shards)


def assemble_array(
    tiles: Sequence[Tile], shape: Shape, dtype: DType, sharding: Sharding | None
) -> Leaf:
    """Returns the array that the tiles make up, of which this host builds only its own shards.

    Without a sharding, the result is a NumPy array.
    """
    if sharding is None:
        return assemble_block(whole_bounds(shape), tiles, dtype)

    def make_shard(index: tuple[slice, ...] | None) -> np.ndarray:
        return assemble_block(_bounds_of(index, shape), tiles, dtype)

    return jax.make_array_from_callback(shape, sharding, make_shard)


def move_to_sharding(array: jax.Array, sharding: Sharding) -> jax.Array:
    """Returns `array` with another sharding.

    `jax.device_put` may gather an array on the host to change its shards. So it is used only where
    there is nothing to gather, and for PRNG keys and arrays on several hosts.
    """
    current = array.sharding
    needs_no_gather = current.is_fully_replicated or current.is_equivalent_to(sharding, array.ndim)
    if needs_no_gather or is_key(array) or not array.is_fully_addressable:
        return jax.device_put(array, sharding)
    if _have_same_devices(current, sharding):  # XLA can exchange the shards between them.
        return jax.jit(_identity, out_shardings=sharding)(array)
    return assemble_array(tiles_of(array), array.shape, array.dtype, sharding)


def _have_same_devices(first: Sharding, second: Sharding) -> bool:
    """Returns whether two shardings are known to use the same devices, in the same order."""
    if isinstance(first, NamedSharding) and isinstance(second, NamedSharding):
        return list(first.mesh.devices.flat) == list(second.mesh.devices.flat)
    return first == second


def _identity(array: jax.Array) -> jax.Array:
    return array


def _fastest_axis(array: np.ndarray) -> int:
    """Returns the axis with the smallest stride, along which elements are closest in memory."""
    return int(np.argmin(array.strides))


def _shape_of(bounds: Bounds) -> Shape:
    return tuple(stop - start for start, stop in bounds)


def _bounds_of(index: tuple[slice, ...] | None, shape: Shape) -> Bounds:
    """Converts the slices by which JAX locates a shard, such as `slice(None)`, to bounds.

    JAX's type for them allows None, which is taken as the empty index of a scalar.
    """
    bounds = []
    for axis_slice, size in zip(index or (), shape, strict=True):
        start, stop, _ = axis_slice.indices(size)
        bounds.append((start, stop))
    return tuple(bounds)


def _intersect(first: Bounds, second: Bounds) -> Bounds:
    """Returns the region that two share. If there is none, some axis has `start >= stop`."""
    overlap = []
    for (first_start, first_stop), (second_start, second_stop) in zip(first, second, strict=True):
        overlap.append((max(first_start, second_start), min(first_stop, second_stop)))
    return tuple(overlap)


def _index_within(outer: Bounds, inner: Bounds) -> tuple[Any, ...]:
    """Returns the index that selects the region `inner` from an array that covers `outer`."""
    slices = []
    for (origin, _), (start, stop) in zip(outer, inner, strict=True):
        slices.append(slice(start - origin, stop - origin))
    # The ellipsis makes the result a view even for an array without axes.
    return (*slices, ...)
