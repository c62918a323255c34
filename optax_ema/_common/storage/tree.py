"""A state's leaves by path, where the two arrays of a leaf in 8 bits count as one."""

from collections.abc import Mapping

import jax

from optax_ema._common.sharding.annotations import wrapper_replicated_along
from optax_ema._common.storage import int8
from optax_ema._common.storage.int8 import Coded, is_quantized
from optax_ema._common.trees import Leaves, is_absent
from optax_ema._common.types import Leaf, Path, PyTree
from optax_ema._common.variables import is_wrapper, value_of, wrap_like


class StoredLeaves(Leaves):
    """Each is an array or a `Coded` of bare arrays, and `rebuild` takes either for any of them."""

    @staticmethod
    def ends_at(node: PyTree) -> bool:
        return is_absent(node) or is_quantized(node)

    @staticmethod
    def leaf_in(node: PyTree) -> Leaf:
        if not is_quantized(node):
            return value_of(node)
        return Coded(*map(value_of, jax.tree.leaves(_parts(node))))

    @staticmethod
    def holding(value: Leaf, leaf: PyTree) -> PyTree:
        if not is_quantized(leaf):
            return wrap_like(value, leaf)
        if int8.holds(value):
            return Leaves(leaf).rebuild({("codes",): value.codes, ("top",): value.top})
        return Leaves(_parts(leaf)[0]).map(lambda _: value)

    def rebuild(self, values: Mapping[Path, Leaf]) -> PyTree:
        tree = super().rebuild(values)
        if any(int8.holds(x) and not int8.holds(self[path]) for path, x in values.items()):
            return jax.tree.map(_wrapped_apart, tree, is_leaf=is_wrapper)
        return tree


def _parts(node: PyTree) -> tuple[PyTree, ...]:
    return node if int8.holds(node) else (node["codes"], node["top"])


def _wrapped_apart(node: PyTree) -> PyTree:
    """Flax shards all that is in a Variable or a box alike, so `top` needs one of its own."""
    contents, wrapper = jax.tree.flatten(node, is_leaf=int8.holds)
    if not is_wrapper(node) or list(map(int8.holds, contents)) != [True]:
        return node
    codes, top = (jax.tree.unflatten(wrapper, [array]) for array in contents[0])
    return Coded(codes, wrapper_replicated_along(top, contents[0].rows))
