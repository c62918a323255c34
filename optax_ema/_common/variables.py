"""Flax's wrappers around an array, known by their methods so that Flax need not be imported.

Most are nodes of a tree, with the array as their child. Two are leaves themselves: a `jax.Ref`,
which a Variable with `ref=True` holds, and a Variable with `hijax=True`.
"""

import functools
import sys

import jax

from optax_ema._common.types import Leaf, PyTree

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


def wrap_like(value: Leaf, leaf: Leaf) -> Leaf:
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


def is_nnx_optimizer_variable(node: PyTree) -> bool:
    """Returns whether a node is an `nnx.OptState`, as all the Variables of an optimizer are."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.OptState)


def update_if_nnx_object(tree: PyTree, changed: PyTree) -> PyTree:
    """Returns `changed`, or an NNX object such as an optimizer once it has those values."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None or not isinstance(tree, getattr(nnx, "Pytree", ())):
        return changed
    is_tree_mode = getattr(tree, "graph", None) is False  # As in nnx.Optimizer(..., graph=False).
    state = nnx.state(changed, graph=False if is_tree_mode else None)
    nnx.update(tree, strip_wrappers(state))
    return tree


def strip_wrappers(tree: PyTree) -> PyTree:
    """The tree without NNX's Variables and Linen's boxes, whose metadata would shard a scalar."""

    def content(node: PyTree) -> PyTree:
        if not is_wrapper(node):
            return value_of(node)
        (child,) = jax.tree.leaves(node, is_leaf=lambda inner: inner is not node)
        return value_of(child)

    return jax.tree.map(content, tree, is_leaf=is_wrapper)
