"""The shardings that Flax records beside an array, and applies to it by itself.

A Linen box has them in `names`. An NNX Variable has them in its metadata: `out_sharding` for its
own value, and `optimizer_sharding` for the optimizer's state of that value.
"""

from collections.abc import Container

import jax
from jax.sharding import NamedSharding, PartitionSpec

from optax_ema._common.types import PyTree, Unchecked
from optax_ema._common.variables import value_of

_NNX_SHARDING_KEYS = ("out_sharding", "optimizer_sharding")


def replicated_along(sharding: Unchecked, axes: Container[int]) -> Unchecked:
    """Returns a sharding that does not split the array's `axes`, and is otherwise the same.

    `sharding` is a `NamedSharding`, a `PartitionSpec`, or a tuple or list of mesh axis names. So
    `("data", "model")` becomes `("data", None)` for `axes=[1]`. Anything else is returned as it is.
    """
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, replicated_along(sharding.spec, axes))
    if not isinstance(sharding, PartitionSpec | tuple | list):
        return sharding
    names = tuple(None if axis in axes else name for axis, name in enumerate(sharding))
    return PartitionSpec(*names) if isinstance(sharding, PartitionSpec) else names


def wrapper_replicated_along(wrapper: PyTree, axes: Container[int]) -> PyTree:
    """Returns an NNX Variable or a Linen box like `wrapper`, whose annotations split no `axes`."""
    if hasattr(wrapper, "get_metadata"):
        return _variable_replicated_along(wrapper, axes)
    names = getattr(wrapper, "names", None)
    if names is None:
        return wrapper
    return wrapper.replace(names=replicated_along(names, axes))


def _variable_replicated_along(variable: PyTree, axes: Container[int]) -> PyTree:
    """Returns a copy of an NNX Variable whose annotations split no `axes`."""
    metadata = variable.get_metadata()
    keys = [key for key in _NNX_SHARDING_KEYS if key in metadata]
    annotations = {key: replicated_along(metadata[key], axes) for key in keys}
    changed = variable.replace(**annotations)
    # `replace` may put the value into a `jax.Ref`, which a jitted function cannot return. This
    # keeps the Variable, and reads any Ref inside it.
    return jax.tree.map(value_of, changed)


def sharded_for_optimizer(tree: PyTree) -> PyTree:
    """Returns the parameters, sharded as `nnx.Optimizer` would shard a state made from them.

    The Variables in the result tell NNX not to shard them again. That matters for a state that is
    offloaded to the host, which NNX's sharding would bring back to the device.
    """
    return jax.tree.map(_shard_for_optimizer, tree, is_leaf=_is_annotated_variable)


def _is_annotated_variable(node: PyTree) -> bool:
    """Returns whether a node is an NNX Variable with a sharding in its metadata."""
    if not hasattr(node, "get_metadata"):
        return False
    metadata = node.get_metadata()
    return any(key in metadata for key in _NNX_SHARDING_KEYS)


def _shard_for_optimizer(node: PyTree) -> PyTree:
    """Applies a Variable's `optimizer_sharding`, if it has one, and turns eager sharding off."""
    if not _is_annotated_variable(node):
        return node
    value = value_of(node.get_raw_value())
    metadata = node.get_metadata()
    if "optimizer_sharding" in metadata:
        # A new Variable shards its value by `out_sharding`, so a temporary one does the work. If
        # the user has turned eager sharding off, it does nothing.
        optimizer_metadata = metadata | {"out_sharding": metadata["optimizer_sharding"]}
        value = value_of(node.var_type(value, **optimizer_metadata).get_raw_value())
    final_metadata = metadata | {"eager_sharding": False}
    return node.var_type(value, **final_metadata)
