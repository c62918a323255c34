"""Stacks, splits and resizes old arrays, so that they take the shape of a new leaf.

Under `jit` that is done with JAX's operations. Outside it, each shard of the result is put together
in its host's memory, so that no device needs room for a whole stack, and the two meshes may differ.

A *tile*, from `_common/sharding/tiles.py`, is a block of an array together with its bounds.
`assemble_array` pastes tiles into the shards of a new array, later ones over earlier ones, and
ignores whatever lies outside it.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from optax_ema._common.checks import is_traced
from optax_ema._common.dtypes import clip_to_range, dtype_of
from optax_ema._common.sharding.placing import committed_sharding
from optax_ema._common.sharding.tiles import (
    Tile,
    as_layer,
    assemble_array,
    move_to_sharding,
    tiles_of,
    tiles_of_layer,
    with_axes,
    without_axes,
)
from optax_ema._common.storage import to_device
from optax_ema._common.types import Leaf
from optax_ema._migrate.plan import Transfer


def rearrange(arrays: list[Leaf], transfer: Transfer, fresh: Leaf) -> Leaf:
    """Returns an array of the shape of `fresh`, made from old arrays as the transfer says.

    Args:
        arrays: The layers if the transfer makes a stack, and otherwise the one old array.
        transfer: Says how to stack, split or resize them.
        fresh: The new leaf's array, which also gives the values wherever the leaf has grown.
    """
    if any(is_traced(array) for array in (fresh, *arrays)):
        return _rearrange_under_jit(arrays, transfer, fresh)
    return _rearrange_by_shard(arrays, transfer, fresh)


def _rearrange_under_jit(arrays: list[Leaf], transfer: Transfer, fresh: Leaf) -> Leaf:
    """Rearranges traced arrays, or raises an error if any has explicit mesh axes."""
    if any(_has_explicit_axes(array) for array in (fresh, *arrays)):
        raise TypeError(
            "Under jit, arrays on explicit mesh axes cannot be stacked, split or resized. Call "
            "migrate outside jit, where it goes shard by shard."
        )
    dtype = dtype_of(fresh)
    arrays = [clip_to_range(to_device(array), dtype) for array in arrays]

    value = arrays[0]
    if transfer.layer_counts:
        stack = jnp.stack(arrays, dtype=dtype).reshape(transfer.layer_counts + np.shape(value))
        leading_axes = range(len(transfer.stack_axes))
        value = jnp.moveaxis(stack, leading_axes, transfer.stack_axes)
    # The last axis goes first, so that the others keep their numbers.
    for axis, index in sorted(transfer.layer_to_take.items(), reverse=True):
        value = jax.lax.index_in_dim(value, index, axis, keepdims=False)
    if not transfer.is_resized:
        return value

    common_shape = map(min, np.shape(value), np.shape(fresh))
    common_block = tuple(slice(size) for size in common_shape)
    return jnp.asarray(to_device(fresh)).at[common_block].set(value[common_block].astype(dtype))


def _has_explicit_axes(array: Leaf) -> bool:
    return AxisType.Explicit in jax.typeof(array).sharding.mesh.axis_types


def _rearrange_by_shard(arrays: list[Leaf], transfer: Transfer, fresh: Leaf) -> Leaf:
    """Rearranges concrete arrays, by pasting their tiles over those of `fresh`."""
    tiles = tiles_of(fresh) if transfer.has_grown else []
    if transfer.layer_counts:
        tiles += _tiles_of_new_stack(arrays, transfer, fresh)
    else:
        array = _make_addressable(arrays[0], transfer, fresh)
        layer = transfer.layer_to_take
        tiles += tiles_of_layer(array, layer) if layer else tiles_of(array)
    dtype = fresh.dtype if isinstance(fresh, np.ndarray) else dtype_of(fresh)
    return assemble_array(tiles, np.shape(fresh), dtype, committed_sharding(fresh))


def _tiles_of_new_stack(layers: list[Leaf], transfer: Transfer, fresh: Leaf) -> list[Tile]:
    """Returns the tiles of all the layers, each with its bounds within the stack."""
    tiles = []
    for array, indices in zip(layers, np.ndindex(transfer.layer_counts), strict=True):
        place_in_stack = dict(zip(transfer.stack_axes, indices, strict=True))
        layer_tiles = tiles_of(_make_addressable(array, transfer, fresh))
        tiles += [as_layer(tile, place_in_stack) for tile in layer_tiles]
    return tiles


class _Axis(NamedTuple):
    """An axis of the new leaf: its size, and its entry in the leaf's `PartitionSpec`."""

    size: int
    mesh_axes: Any


def _make_addressable(array: Leaf, transfer: Transfer, fresh: Leaf) -> Leaf:
    """Returns an old array so sharded that each host has what its shards of the result need.

    Only an array that is spread over several hosts changes. It is split as `fresh` is, but is whole
    along any axis that is resized or from which a layer is taken.
    """
    if getattr(array, "is_fully_addressable", True) or array.is_fully_replicated:
        return array
    sharding = committed_sharding(fresh)
    if not isinstance(sharding, NamedSharding):
        sharding = NamedSharding(array.sharding.mesh, PartitionSpec())

    # Line the axes of `fresh` up with those of the old array. A spec may omit its trailing Nones.
    padded_spec = itertools.chain(sharding.spec, itertools.repeat(None))
    axes = tuple(map(_Axis, np.shape(fresh), padded_spec))
    if transfer.layer_counts:  # The old array is a layer, and lacks the stack's axes.
        axes = without_axes(axes, transfer.stack_axes)
    else:  # If it is a stack, it has axes that `fresh` lacks.
        unsharded = _Axis(size=0, mesh_axes=None)
        axes = with_axes(axes, dict.fromkeys(transfer.layer_to_take, unsharded))

    spec = []
    for axis, old_size in zip(axes, array.shape, strict=True):
        spec.append(axis.mesh_axes if axis.size == old_size else None)
    return move_to_sharding(to_device(array), NamedSharding(sharding.mesh, PartitionSpec(*spec)))
