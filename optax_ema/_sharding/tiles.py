"""Making an array from the shards of others, a block at a time, so that none is ever gathered."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from optax_ema._base.dtypes import is_key, saturated
from optax_ema._base.types import DType, Leaf

# Where a block starts and stops, along each axis.
Bounds: TypeAlias = tuple[tuple[int, int], ...]


class Tile(NamedTuple):
    """A piece of an array, and where it lies. `data` may have or lack axes of length 1."""

    bounds: Bounds
    data: Leaf


def tiles_of(array: Leaf) -> list[Tile]:
    """What this host has of an array, each piece once."""
    if not isinstance(array, jax.Array):
        return [Tile(tuple((0, size) for size in np.shape(array)), array)]
    pieces = {_bounds(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    return [Tile(*piece) for piece in pieces.items()]


def local_bounds(shape: tuple[int, ...], sharding: Sharding) -> list[Bounds]:
    """Those of this host's distinct shards."""
    indices = sharding.addressable_devices_indices_map(shape).values()
    return sorted({_bounds(index, shape) for index in indices})


def block(box: Bounds, tiles: Iterable[Tile], dtype: DType) -> np.ndarray:
    """The block within `box`, which the tiles must cover. A later tile lies over an earlier one."""
    result = np.empty([stop - start for start, stop in box], dtype)
    for own, data in tiles:
        both = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, own, strict=True)]
        if all(start < stop for start, stop in both):
            piece = np.asarray(data).reshape([stop - start for start, stop in own])
            result[_within(box, both)] = saturated(piece[_within(own, both)], dtype)
    return result


def assembled(
    tiles: Sequence[Tile], shape: tuple[int, ...], dtype: DType, sharding: Sharding | None
) -> Leaf:
    """The array that the tiles cover, of which this host makes only its own shards."""
    if sharding is None:
        return block(tuple((0, size) for size in shape), tiles, dtype)
    return jax.make_array_from_callback(
        shape, sharding, lambda index: block(_bounds(index, shape), tiles, dtype)
    )


def resharded(array: jax.Array, sharding: Sharding) -> jax.Array:
    """Unlike `jax.device_put`, it never gathers the array on the host to change its shards."""
    old = array.sharding
    whole = old.is_fully_replicated or old.is_equivalent_to(sharding, array.ndim)
    if whole or is_key(array) or not array.is_fully_addressable:
        return jax.device_put(array, sharding)
    if _devices(old) == _devices(sharding):
        return jax.jit(_same, out_shardings=sharding)(array)
    return assembled(tiles_of(array), array.shape, array.dtype, sharding)


def _bounds(index: tuple[slice, ...] | None, shape: tuple[int, ...]) -> Bounds:
    return tuple(part.indices(size)[:2] for part, size in zip(index or (), shape, strict=True))


def _within(outer: Bounds, inner: Iterable[tuple[int, int]]) -> tuple[slice, ...]:
    return tuple(slice(a - low, b - low) for (low, _), (a, b) in zip(outer, inner, strict=True))


def _same(array: jax.Array) -> jax.Array:
    return array


def _devices(sharding: Sharding) -> object:
    return list(sharding.mesh.devices.flat) if isinstance(sharding, NamedSharding) else sharding
