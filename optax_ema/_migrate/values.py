"""The arrays of the migrated state, each what its fresh one is and where that lies."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from optax_ema._common.checks import is_traced
from optax_ema._common.dtypes import cast, clip_to_range, dtype_of, is_float, key_data_or_leaf
from optax_ema._common.sharding.placing import committed_sharding
from optax_ema._common.sharding.tiles import (
    as_layer,
    assemble_array,
    reshard,
    tiles_of,
    tiles_of_layer,
    with_axes,
    without_axes,
)
from optax_ema._common.storage import dequantized, is_quantized, read, store_like, to_device
from optax_ema._common.types import Leaf, OptState, PyTree
from optax_ema._migrate.matching import Source, Sources
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, StateLeaf


def filled(new: Inventory, sources: Sources) -> OptState:
    carried = {leaf.state for leaf in sources if leaf.role is Role.COUNTER}
    numbers = functools.lru_cache(1)(_numbers)  # A stack serves each of its layers in turn.

    def value(leaf: StateLeaf) -> Leaf:
        if leaf in sources:
            return _carried(leaf, sources[leaf], numbers)
        is_newly_debiased = leaf.role is Role.DEBIAS_WEIGHT and leaf.state in carried
        return np.ones(np.shape(leaf.value), np.float32) if is_newly_debiased else leaf.value

    in_turn = sorted(
        new.leaves, key=lambda x: sources[x].leaves[0].tree_path if x in sources else ()
    )
    values = {leaf: _like(value(leaf), leaf.value) for leaf in in_turn}
    values |= _restarted_if_changed(sources, values)
    return new.tree.rebuild({leaf.tree_path: value for leaf, value in values.items()})


def _carried(new: StateLeaf, source: Source, numbers: Callable[[StateLeaf, bool], Leaf]) -> Leaf:
    olds = source.leaves if source.axes else source.leaves[:1]
    if olds[0].role is Role.COUNTER and is_float(new.value):
        return olds[0].value == 0  # NAdam's product of momenta, which Adam's steps have no part in.
    adds_residual = new.role is Role.AVERAGE and not new.state.leaf_with_role(
        Role.RESIDUAL, new.path
    )
    if not (source.axes or source.has_grown or source.has_shrunk):
        return numbers(olds[0], True) if adds_residual else olds[0].value
    arrays, fresh = (
        [numbers(old, adds_residual) for old in olds],
        key_data_or_leaf(dequantized(new.value)),
    )
    is_in_jit = any(map(is_traced, (fresh, *arrays)))
    return (_rearranged if is_in_jit else _rearranged_by_shard)(arrays, source, fresh)


def _numbers(leaf: StateLeaf, with_residual: bool) -> Leaf:
    residual = with_residual and leaf.state.leaf_with_role(Role.RESIDUAL, leaf.path)
    if not residual or not is_float(leaf.value):
        return key_data_or_leaf(dequantized(leaf.value))
    value = read(leaf.value)
    return value + jnp.where(jnp.isfinite(value), read(residual.value), 0)


def _rearranged(arrays: list[Leaf], source: Source, fresh: Leaf) -> Leaf:
    if any(AxisType.Explicit in jax.typeof(x).sharding.mesh.axis_types for x in (fresh, *arrays)):
        raise TypeError(
            "Under jit, arrays on explicit mesh axes cannot be stacked, split or resized. Call "
            "migrate outside jit, where it goes shard by shard."
        )
    value, *_ = arrays = [clip_to_range(to_device(x), dtype_of(fresh)) for x in arrays]
    if source.counts:
        stack = jnp.stack(arrays, dtype=dtype_of(fresh)).reshape(source.counts + np.shape(value))
        value = jnp.moveaxis(stack, range(len(source.axes)), source.axes)
    for axis, index in sorted(source.layer.items(), reverse=True):
        value = jax.lax.index_in_dim(value, index, axis, keepdims=False)
    if not (source.has_grown or source.has_shrunk):
        return value
    corner = tuple(map(slice, map(min, np.shape(value), np.shape(fresh))))
    return jnp.asarray(to_device(fresh)).at[corner].set(value[corner].astype(dtype_of(fresh)))


def _rearranged_by_shard(arrays: list[Leaf], source: Source, fresh: Leaf) -> Leaf:
    """Each shard is put together on its host, whatever the two meshes are."""
    tiles = tiles_of(fresh) if source.has_grown else []
    for array, numbers in zip(arrays, np.ndindex(source.counts), strict=True):
        array, place = (
            _within_reach(array, source, fresh),
            dict(zip(source.axes, numbers, strict=False)),
        )
        own = tiles_of_layer(array, source.layer) if source.layer else tiles_of(array)
        tiles += [as_layer(tile, place) for tile in own]
    dtype = fresh.dtype if isinstance(fresh, np.ndarray) else dtype_of(fresh)
    return assemble_array(tiles, np.shape(fresh), dtype, committed_sharding(fresh))


def _within_reach(array: Leaf, source: Source, fresh: Leaf) -> Leaf:
    """On several hosts: split as `fresh` is, and whole along the axes that change."""
    if getattr(array, "is_fully_addressable", True) or array.is_fully_replicated:
        return array
    sharding = committed_sharding(fresh)
    if not isinstance(sharding, NamedSharding):
        sharding = NamedSharding(array.sharding.mesh, PartitionSpec())
    axes = tuple(zip(np.shape(fresh), (*sharding.spec, *[None] * np.ndim(fresh)), strict=False))
    if source.counts:
        axes = without_axes(axes, source.axes)
    axes = with_axes(axes, dict.fromkeys(source.layer, (0, None)))
    spec = (
        name if size == own else None for (size, name), own in zip(axes, array.shape, strict=True)
    )
    return reshard(to_device(array), NamedSharding(sharding.mesh, PartitionSpec(*spec)))


def _restarted_if_changed(sources: Sources, values: dict[StateLeaf, Leaf]) -> dict[StateLeaf, Leaf]:
    """Under `jit`, only the running program sees if power averages have kept their profiles."""
    pairs = [(x.value, sources[x].leaves[0].value) for x in sources if x.role is Role.PROFILE]
    if not any(map(is_traced, jax.tree.leaves(pairs))):
        return {}
    kept = jnp.stack([jnp.equal(*cast(pair, jnp.float32)) for pair in pairs]).all()
    return {
        leaf: store_like(jnp.where(kept, read(value), read(leaf.value)), leaf.value)
        for leaf, value in values.items()
        if leaf.state.is_power_ema
    }


def _like(value: Leaf, fresh: Leaf) -> Leaf:
    """A copy of `value` that is what `fresh` is, and lies where it lies."""
    if is_quantized(fresh):
        return jax.tree.map(_like, store_like(_freed(value, fresh.codes), fresh), fresh)
    value = key_data_or_leaf(dequantized(value))
    if is_traced(value) or is_traced(fresh):
        return store_like(value, fresh)
    if isinstance(fresh, np.ndarray):
        return np.array(clip_to_range(value, fresh.dtype), fresh.dtype)
    if not isinstance(fresh, jax.Array):
        return type(fresh)(value)
    return store_like(_freed(value, fresh), fresh)


def _freed(value: PyTree, fresh: Leaf) -> PyTree:
    """A fresh leaf that is free to follow others must stay so."""
    if is_traced(fresh) or committed_sharding(fresh) is not None:
        return value
    return jax.tree.map(lambda x: x if committed_sharding(x) is None else np.asarray(x), value)
