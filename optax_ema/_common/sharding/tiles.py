"""Making an array from the shards of others, a block at a time, so that none is ever gathered."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from optax_ema._common.dtypes import clip_to_range, is_key
from optax_ema._common.types import DType, Leaf, Shape

_Item = TypeVar("_Item")
# Where a block starts and stops, along each axis.
Bounds: TypeAlias = tuple[tuple[int, int], ...]
# One layer of a stack: its index along each of the stack's axes.
Layer: TypeAlias = Mapping[int, int]

_STRIP = 128  # A transposed copy is much quicker in strips this wide, which stay in the cache.


class Tile(NamedTuple):
    """A piece of an array, and where it lies. `data` may have or lack axes of length 1."""

    bounds: Bounds
    data: Leaf


def tiles_of(array: Leaf) -> list[Tile]:
    """What this host has of an array, each piece once."""
    if not isinstance(array, jax.Array):
        return [Tile(local_bounds(np.shape(array), None)[0], array)]
    pieces = {_bounds(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    return [Tile(*piece) for piece in pieces.items()]


def tiles_of_layer(array: Leaf, layer: Layer) -> list[Tile]:
    """The same for one layer of it."""
    tiles = []
    for box, data in tiles_of(array):
        if has_layer(box, layer):
            index = (layer[a] - box[a][0] if a in layer else slice(None) for a in range(len(box)))
            tiles.append(Tile(without_axes(box, layer), np.asarray(data)[(*index, ...)]))
    return tiles


def has_layer(box: Bounds, layer: Layer) -> bool:
    return all(index in range(*box[axis]) for axis, index in layer.items())


def as_layer(tile: Tile, layer: Layer) -> Tile:
    """The tile of an array, once that is a layer of a stack."""
    places = {axis: (index, index + 1) for axis, index in layer.items()}
    return Tile(with_axes(tile.bounds, places), tile.data)


def with_axes(items: Sequence[_Item], new: Mapping[int, _Item]) -> tuple[_Item, ...]:
    rest = iter(items)
    return tuple(new[a] if a in new else next(rest) for a in range(len(items) + len(new)))


def without_axes(items: Sequence[_Item], axes: Container[int]) -> tuple[_Item, ...]:
    return tuple(item for axis, item in enumerate(items) if axis not in axes)


def local_bounds(shape: Shape, sharding: Sharding | None) -> list[Bounds]:
    """Those of this host's distinct shards."""
    if sharding is None:
        return [tuple((0, size) for size in shape)]
    indices = sharding.addressable_devices_indices_map(shape).values()
    return sorted({_bounds(index, shape) for index in indices})


def empty_array(shape: Shape, dtype: DType) -> np.ndarray:
    """np.empty asks for huge pages, which a virtual machine can be several times slower to give."""
    return np.ndarray(shape, dtype, bytearray(math.prod(shape) * np.dtype(dtype).itemsize))


def assemble_block(box: Bounds, tiles: Iterable[Tile], dtype: DType) -> np.ndarray:
    """The block within `box`, which the tiles must cover. A later tile lies over an earlier one."""
    result = np.empty([stop - start for start, stop in box], dtype)
    for tile in tiles:
        paste(tile, result, box)
    return result


def paste(tile: Tile, result: np.ndarray, box: Bounds) -> None:
    """Copies as much of the tile as lies within `box` into the block of that box."""
    both = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, tile.bounds, strict=True)]
    if any(start >= stop for start, stop in both):
        return
    whole = np.asarray(tile.data).reshape([stop - start for start, stop in tile.bounds])
    source, target = (
        whole[_within(tile.bounds, both)].squeeze(),
        result[_within(box, both)].squeeze(),
    )
    if target.size < _STRIP**2 or (axis := np.argmin(target.strides)) == np.argmin(source.strides):
        target[...] = clip_to_range(source, result.dtype)
        return
    for start in range(0, target.shape[axis], _STRIP):
        strip = (slice(None),) * axis + (slice(start, start + _STRIP),)
        target[strip] = clip_to_range(source[strip], result.dtype)


def distribute_blocks(
    blocks: dict[Bounds, np.ndarray], shape: Shape, sharding: Sharding
) -> jax.Array:
    """The array of the blocks at `local_bounds`. Each is given up as soon as a device has it."""
    indices = sharding.addressable_devices_indices_map(shape)
    boxes = {device: _bounds(index, shape) for device, index in indices.items()}
    shards = {}
    while blocks:
        box, data = blocks.popitem()
        for device in (device for device, own in boxes.items() if own == box):
            shards[device] = jax.device_put(data, device).block_until_ready()
    return jax.make_array_from_single_device_arrays(shape, sharding, [shards[d] for d in boxes])


def assemble_array(
    tiles: Sequence[Tile], shape: Shape, dtype: DType, sharding: Sharding | None
) -> Leaf:
    """The array that the tiles cover, of which this host makes only its own shards."""
    if sharding is None:
        return assemble_block(local_bounds(shape, None)[0], tiles, dtype)
    return jax.make_array_from_callback(
        shape, sharding, lambda index: assemble_block(_bounds(index, shape), tiles, dtype)
    )


def reshard(array: jax.Array, sharding: Sharding) -> jax.Array:
    """Unlike `jax.device_put`, it never gathers the array on the host to change its shards."""
    old = array.sharding
    whole = old.is_fully_replicated or old.is_equivalent_to(sharding, array.ndim)
    if whole or is_key(array) or not array.is_fully_addressable:
        return jax.device_put(array, sharding)
    if _devices(old) == _devices(sharding):
        return jax.jit(_same, out_shardings=sharding)(array)
    return assemble_array(tiles_of(array), array.shape, array.dtype, sharding)


def _bounds(index: tuple[slice, ...] | None, shape: Shape) -> Bounds:
    return tuple(part.indices(size)[:2] for part, size in zip(index or (), shape, strict=True))


def _within(outer: Bounds, inner: Iterable[tuple[int, int]]) -> tuple[Any, ...]:
    pairs = zip(outer, inner, strict=True)
    # With the ellipsis, that of a scalar is a view too.
    return (*(slice(a - low, b - low) for (low, _), (a, b) in pairs), ...)


def _same(array: jax.Array) -> jax.Array:
    return array


def _devices(sharding: Sharding) -> object:
    return list(sharding.mesh.devices.flat) if isinstance(sharding, NamedSharding) else sharding
