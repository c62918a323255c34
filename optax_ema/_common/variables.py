"""Flax's wrappers around an array, recognized by their methods so that Flax need not be imported.

There are two kinds, which JAX flattens differently:

- Most are pytree nodes with the array as their only child: an ordinary NNX Variable, or a Linen box
  such as `nn.Partitioned`. Flattening a tree opens them.
- Two are pytree leaves themselves: the `jax.Ref` that a Variable with `ref=True` holds, and a
  Variable with `hijax=True`. Flattening leaves them closed, so `value_of` opens them, and
  `wrap_like` makes new ones.
"""

import functools
import sys

import jax

from optax_ema._common.types import Leaf, PyTree

# Older versions of JAX have no Ref. Nothing is an instance of the empty tuple.
_REF = getattr(jax, "Ref", ())


@functools.cache  # Inspecting each leaf, rather than each class, takes a tenth of an eager step.
def _may_be_wrapper(leaf_class: type) -> bool:
    """Returns False if no instance of the class is a wrapper. A tracer may stand for one."""
    return issubclass(leaf_class, (_REF, jax.core.Tracer)) or hasattr(leaf_class, "get_value")


def value_of(leaf: Leaf) -> Leaf:
    """Returns the array inside a `jax.Ref` or a Variable, and any other leaf as it is."""
    if not _may_be_wrapper(leaf.__class__):
        return leaf
    if isinstance(leaf, _REF):
        return leaf[...]
    if hasattr(leaf, "get_value"):
        return leaf.get_value()
    return leaf


def wrap_like(value: Leaf, leaf: Leaf) -> Leaf:
    """Returns `value` in a new `jax.Ref` or Variable like `leaf`, which undoes `value_of`.

    `value` is returned bare if `leaf` is neither, or if `value` is not a JAX array.
    """
    if not _may_be_wrapper(leaf.__class__):
        return value
    if isinstance(leaf, _REF):
        return jax.new_ref(value) if isinstance(value, jax.Array) else value
    if hasattr(leaf, "get_value") and isinstance(value, jax.Array):
        return leaf.var_type(value, **leaf.get_metadata())
    return value


def is_wrapper(node: PyTree) -> bool:
    """Returns whether a node is an NNX Variable, of either kind, or a Linen box. A Ref is not."""
    return hasattr(node, "get_metadata") or hasattr(node, "unbox")


def strip_wrappers(tree: PyTree) -> PyTree:
    """Returns the tree with each NNX Variable, Linen box and `jax.Ref` replaced by its content.

    That drops a wrapper's sharding metadata, which Flax would otherwise apply even to a scalar.
    """
    return jax.tree.map(_unwrap, tree, is_leaf=is_wrapper)


def _unwrap(node: PyTree) -> PyTree:
    """Returns the content of a wrapper of either kind, and any other leaf as it is."""
    if not is_wrapper(node):
        return value_of(node)
    # Everything but the wrapper itself counts as a leaf, so this opens exactly one level. A
    # hijax Variable has no child and comes back itself, for `value_of` to open.
    (child,) = jax.tree.leaves(node, is_leaf=lambda inner: inner is not node)
    return value_of(child)


def is_nnx_state(tree: PyTree) -> bool:
    """Returns whether a tree is an `nnx.State`."""
    return hasattr(type(tree), "flat_state")


def is_nnx_module(tree: PyTree) -> bool:
    """Returns whether a tree is an `nnx.Module`."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(tree, nnx.Module)


def is_nnx_optimizer_variable(node: PyTree) -> bool:
    """Returns whether a node is an `nnx.OptState`, as all the Variables of an optimizer are."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.OptState)


def update_if_nnx_object(tree: PyTree, changed: PyTree) -> PyTree:
    """Returns the result of changing `tree`, which happens in place if it is an NNX object.

    Args:
        tree: What the user passed: a plain pytree, or an NNX object such as an `nnx.Optimizer`.
        changed: A copy of `tree` that holds the new values.

    Returns:
        For an NNX object, `tree` itself, updated to the new values. Otherwise `changed`.
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx is None or not isinstance(tree, getattr(nnx, "Pytree", ())):
        return changed
    is_tree_mode = getattr(tree, "graph", None) is False  # As in nnx.Optimizer(..., graph=False).
    state = nnx.state(changed, graph=False if is_tree_mode else None)
    nnx.update(tree, strip_wrappers(state))
    return tree
