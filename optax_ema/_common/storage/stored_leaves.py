"""A state's leaves by path, where the two arrays of a quantized leaf count as one.

In a Flax state, each array may sit in a *wrapper*: an NNX Variable or a Linen box, which also
carries its sharding annotation. The leaves listed here are bare, and `rebuild` wraps them again.
"""

from collections.abc import Mapping

import jax

from optax_ema._common.sharding.annotations import wrapper_replicated_along
from optax_ema._common.storage.int8 import Coded, is_quantized
from optax_ema._common.trees import Leaves, is_absent
from optax_ema._common.types import Leaf, Path, PyTree
from optax_ema._common.variables import is_wrapper, value_of, wrap_like


class StoredLeaves(Leaves):
    """`Leaves` for a tree that may have quantized leaves. Each value is an array or a `Coded`.

    Plain `Leaves` would list `codes` and `top` as two arrays of ordinary numbers. The static
    methods override the hooks by which `Leaves` takes a tree apart and puts it together again.
    """

    @staticmethod
    def is_leaf_node(node: PyTree) -> bool:
        """Returns whether flattening stops at this node."""
        return is_absent(node) or is_quantized(node)

    @staticmethod
    def unwrap(node: PyTree) -> Leaf:
        """Returns the array in a node, or a `Coded` of bare arrays if the node is quantized."""
        if not is_quantized(node):
            return value_of(node)
        arrays = [value_of(leaf) for leaf in jax.tree.leaves(_as_coded(node))]
        return Coded(*arrays)

    @staticmethod
    def rewrap(value: Leaf, node: PyTree) -> PyTree:
        """Returns a node like `node`, with the same wrappers, that holds `value` instead."""
        if not is_quantized(node):
            return wrap_like(value, node)
        if isinstance(value, Coded):
            return Leaves(node).rebuild({("codes",): value.codes, ("top",): value.top})
        # An array in the place of a `Coded` has the shape of the codes, so it gets their wrapper.
        wrapped_codes = _as_coded(node).codes
        return Leaves(wrapped_codes).map(lambda _: value)

    def rebuild(self, values: Mapping[Path, Leaf]) -> PyTree:
        """Returns the tree with these leaves replaced. A `Coded` and an array may swap places."""
        tree = super().rebuild(values)
        for path, value in values.items():
            is_newly_quantized = isinstance(value, Coded) and not isinstance(self[path], Coded)
            if is_newly_quantized:
                return jax.tree.map(_wrap_arrays_separately, tree, is_leaf=is_wrapper)
        return tree


def _as_coded(node: PyTree) -> Coded:
    """Returns a quantized node, which may be a restored mapping, as a `Coded` with its wrappers."""
    return node if isinstance(node, Coded) else Coded(node["codes"], node["top"])


def _wrap_arrays_separately(node: PyTree) -> PyTree:
    """Turns `Wrapper(Coded(codes, top))` into `Coded(Wrapper(codes), Wrapper(top))`.

    Flax shards everything in one wrapper alike. The row scales have length 1 along the row and
    cannot be split there, so they need an annotation of their own. Other nodes pass through.
    """
    if not is_wrapper(node):
        return node
    contents, wrapper = jax.tree.flatten(node, is_leaf=lambda child: isinstance(child, Coded))
    if len(contents) != 1 or not isinstance(contents[0], Coded):
        return node

    quantized = contents[0]
    codes = jax.tree.unflatten(wrapper, [quantized.codes])
    row_scale = jax.tree.unflatten(wrapper, [quantized.top])
    return Coded(codes, wrapper_replicated_along(row_scale, quantized.row_axes))
