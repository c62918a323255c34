"""Giving an array another sharding, inside a program or outside."""

from collections.abc import Container

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec, Sharding

from optax_ema._base.checks import is_traced
from optax_ema._base.dtypes import is_key
from optax_ema._base.types import Leaf, PyTree, Unchecked
from optax_ema._base.variables import value_of
from optax_ema._sharding.tiles import block, bounds, tiles_of

_CAN_RESHARD = hasattr(jax.sharding, "reshard")


def sharded_like(value: Leaf, leaf: Leaf) -> Leaf:
    """`value`, split over the explicit mesh axes as `leaf` is. Only those are known under `jit`."""
    own, wanted = jax.typeof(value).sharding, jax.typeof(leaf).sharding
    if (
        not _CAN_RESHARD
        or AxisType.Explicit not in wanted.mesh.axis_types
        or own.spec == wanted.spec
    ):
        return value
    mesh = wanted.mesh if is_traced(leaf) else leaf.sharding.mesh
    return jax.sharding.reshard(value, NamedSharding(mesh, wanted.spec))


def whole_along(sharding: Unchecked, axes: Container[int]) -> Unchecked:
    """A sharding, a `PartitionSpec` or a tuple of names, which no longer splits these axes."""
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, whole_along(sharding.spec, axes))
    if not isinstance(sharding, PartitionSpec | tuple | list):
        return sharding
    names = tuple(None if axis in axes else name for axis, name in enumerate(sharding))
    return PartitionSpec(*names) if isinstance(sharding, PartitionSpec) else names


def tied_to(value: Leaf, leaf: Leaf) -> Leaf:
    """`value`, seemingly computed from the traced `leaf`, whose automatic sharding then reaches it.

    XLA drops the choice once it has sharded the program. JAX's `shard_alike` is no substitute: it
    mixes up leaves of one shape, makes a program depend on earlier ones, and is gone in JAX 0.12.2.
    """
    return jnp.where(False, leaf if is_key(leaf) else leaf.astype(value.dtype), value)


def following(value: Leaf, leaf: Leaf) -> Leaf:
    """`value`, sharded as `leaf` is, as far as a traced program can see to that."""
    own, mesh = (jax.typeof(x).sharding.mesh for x in (value, leaf))
    if mesh.empty or AxisType.Manual in mesh.axis_types or not (own.empty or own == mesh):
        return value
    is_explicit = AxisType.Explicit in mesh.axis_types
    if is_traced(leaf) and (_CAN_RESHARD or not is_explicit):
        return tied_to(sharded_like(value, leaf), leaf)
    if own.empty:  # The program may run on other devices than those of `leaf`.
        return value
    if is_explicit:
        return sharded_like(value, leaf)
    return jax.lax.with_sharding_constraint(value, leaf.sharding)


def resharded(array: jax.Array, sharding: Sharding) -> jax.Array:
    """Unlike `jax.device_put`, it never gathers the array on the host to change its shards."""
    old = array.sharding
    whole = old.is_fully_replicated or old.is_equivalent_to(sharding, array.ndim)
    if whole or is_key(array) or not array.is_fully_addressable:
        return jax.device_put(array, sharding)
    if _devices(old) == _devices(sharding):
        return jax.jit(_same, out_shardings=sharding)(array)
    tiles = tiles_of(array)
    shards = [
        jax.device_put(block(bounds(index, array.shape), tiles, array.dtype), device)
        for device, index in sharding.addressable_devices_indices_map(array.shape).items()
    ]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def _same(array: jax.Array) -> jax.Array:
    return array


def _devices(sharding: Sharding) -> object:
    return list(sharding.mesh.devices.flat) if isinstance(sharding, NamedSharding) else sharding


def unsharded_along(wrapper: PyTree, axes: Container[int]) -> PyTree:
    """An NNX Variable or a Linen box, with no annotation that would split these axes."""
    if not hasattr(wrapper, "get_metadata"):
        names = getattr(wrapper, "names", None)
        return wrapper if names is None else wrapper.replace(names=whole_along(names, axes))
    metadata = wrapper.get_metadata()
    keys = metadata.keys() & {"out_sharding", "optimizer_sharding"}
    changed = wrapper.replace(**{key: whole_along(metadata[key], axes) for key in keys})
    return jax.tree.map(value_of, changed)  # `replace` may make a Ref, which `jit` cannot return.
