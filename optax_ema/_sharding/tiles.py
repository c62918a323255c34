"""Making an array from the shards of others, a block at a time, so that none is ever gathered."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from optax_ema._base.dtypes import saturated
from optax_ema._base.types import DType, Leaf

Index: TypeAlias = tuple[slice, ...]
# Where a block starts and stops, along each axis.
Bounds: TypeAlias = tuple[tuple[int, int], ...]


class Tile(NamedTuple):
    """A piece of an array, and where it lies. `data` may lack an axis on which it has length 1."""

    bounds: Bounds
    data: Leaf

    def in_layer(self, axis: int, layer: int) -> "Tile":
        """The same piece of one layer, as it lies in the stack."""
        return Tile((*self.bounds[:axis], (layer, layer + 1), *self.bounds[axis:]), self.data)


def bounds(index: Index | None, shape: tuple[int, ...]) -> Bounds:
    return tuple(part.indices(size)[:2] for part, size in zip(index or (), shape, strict=True))


def tiles_of(array: Leaf) -> list[Tile]:
    """What this host has of an array, each piece once."""
    if not isinstance(array, jax.Array):
        return [Tile(tuple((0, size) for size in np.shape(array)), array)]
    pieces = {bounds(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    return [Tile(*piece) for piece in pieces.items()]


def block(box: Bounds, tiles: Iterable[Tile], dtype: DType) -> np.ndarray:
    """The block within `box`, which the tiles must cover. A later tile lies over an earlier one."""
    result = np.empty([stop - start for start, stop in box], dtype)
    for own, data in tiles:
        both = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, own, strict=True)]
        if all(start < stop for start, stop in both):
            piece = np.asarray(data).reshape([stop - start for start, stop in own])
            result[_within(box, both)] = saturated(piece[_within(own, both)], dtype)
    return result


def _within(outer: Bounds, inner: Iterable[tuple[int, int]]) -> Index:
    return tuple(slice(a - low, b - low) for (low, _), (a, b) in zip(outer, inner, strict=True))
