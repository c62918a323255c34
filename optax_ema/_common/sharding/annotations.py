"""The shardings that Flax notes beside an array, in an NNX Variable or a Linen box."""

from collections.abc import Container

import jax
from jax.sharding import NamedSharding, PartitionSpec

from optax_ema._common.types import PyTree, Unchecked
from optax_ema._common.variables import value_of


def replicated_along(sharding: Unchecked, axes: Container[int]) -> Unchecked:
    """A sharding, a `PartitionSpec` or a tuple of names, which no longer splits these axes."""
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, replicated_along(sharding.spec, axes))
    if not isinstance(sharding, PartitionSpec | tuple | list):
        return sharding
    names = tuple(None if axis in axes else name for axis, name in enumerate(sharding))
    return PartitionSpec(*names) if isinstance(sharding, PartitionSpec) else names


def wrapper_replicated_along(wrapper: PyTree, axes: Container[int]) -> PyTree:
    """An NNX Variable or a Linen box, with no annotation that would split these axes."""
    if not hasattr(wrapper, "get_metadata"):
        names = getattr(wrapper, "names", None)
        return wrapper if names is None else wrapper.replace(names=replicated_along(names, axes))
    metadata = wrapper.get_metadata()
    keys = metadata.keys() & {"out_sharding", "optimizer_sharding"}
    changed = wrapper.replace(**{key: replicated_along(metadata[key], axes) for key in keys})
    return jax.tree.map(value_of, changed)  # `replace` may make a Ref, which `jit` cannot return.


def sharded_for_optimizer(tree: PyTree) -> PyTree:
    """The tree as `nnx.Optimizer` would shard it, in Variables that it will not place anew."""

    def is_annotated(node: PyTree) -> bool:
        metadata = node.get_metadata() if hasattr(node, "get_metadata") else {}
        return "out_sharding" in metadata or "optimizer_sharding" in metadata

    def remade(node: PyTree) -> PyTree:
        if not is_annotated(node):
            return node
        value, metadata = value_of(node.get_raw_value()), node.get_metadata()
        if "optimizer_sharding" in metadata:  # A new Variable shards its value.
            sharding = {"out_sharding": metadata["optimizer_sharding"]}
            value = value_of(node.var_type(value, **metadata | sharding).get_raw_value())
        return node.var_type(value, **metadata | {"eager_sharding": False})

    return jax.tree.map(remade, tree, is_leaf=is_annotated)
