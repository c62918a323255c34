"""Flax's wrappers around an array, known by their methods so that Flax need not be imported.

Most are nodes of a tree, with the array as their child. Two are leaves themselves: a `jax.Ref`,
which a Variable with `ref=True` holds, and a Variable with `hijax=True`.
"""

import functools
from collections.abc import Container

import jax

from optax_ema._base.resharding import whole_along
from optax_ema._base.types import Leaf, PyTree

_REF = getattr(jax, "Ref", ())  # Older versions have none.


@functools.cache  # Asking each leaf takes a tenth of an eager step.
def _may_wrap(kind: type) -> bool:
    return issubclass(kind, (_REF, jax.core.Tracer)) or hasattr(kind, "get_value")


def value_of(leaf: Leaf) -> Leaf:
    if not _may_wrap(leaf.__class__):
        return leaf
    if isinstance(leaf, _REF):
        return leaf[...]
    return leaf.get_value() if hasattr(leaf, "get_value") else leaf


def rewrapped(value: Leaf, leaf: Leaf) -> Leaf:
    """`value`, in a new wrapper like the one that `leaf` is, if it is one."""
    if not _may_wrap(leaf.__class__):
        return value
    if isinstance(leaf, _REF):
        return jax.new_ref(value) if isinstance(value, jax.Array) else value
    if hasattr(leaf, "get_value") and isinstance(value, jax.Array):
        return leaf.var_type(value, **leaf.get_metadata())
    return value


def is_wrapper(node: PyTree) -> bool:
    return hasattr(node, "get_metadata") or hasattr(node, "unbox")


def is_nnx_state(tree: PyTree) -> bool:
    return hasattr(type(tree), "flat_state")


def unsharded_along(wrapper: PyTree, axes: Container[int]) -> PyTree:
    """An NNX Variable or a Linen box, with no annotation that would split these axes."""
    if not hasattr(wrapper, "get_metadata"):
        names = getattr(wrapper, "names", None)
        return wrapper if names is None else wrapper.replace(names=whole_along(names, axes))
    metadata = wrapper.get_metadata()
    keys = metadata.keys() & {"out_sharding", "optimizer_sharding"}
    changed = wrapper.replace(**{key: whole_along(metadata[key], axes) for key in keys})
    return jax.tree.map(value_of, changed)  # `replace` may make a Ref, which `jit` cannot return.


def unwrapped(tree: PyTree) -> PyTree:
    """The tree without NNX's Variables and Linen's boxes, whose metadata would shard a scalar."""

    def content(node: PyTree) -> PyTree:
        if not is_wrapper(node):
            return value_of(node)
        (child,) = jax.tree.leaves(node, is_leaf=lambda inner: inner is not node)
        return value_of(child)

    return jax.tree.map(content, tree, is_leaf=is_wrapper)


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
