"""Paths, and `Leaves`, which pairs the leaves of two pytrees by their paths.

`jax.tree.map` needs trees of exactly the same structure. But an optimizer's state, the parameters
and the gradients often differ in their containers: a list for a tuple, a restored dict for a
NamedTuple, bare arrays for NNX Variables. A path is a tuple of plain strings, so it is the same in
all of those.
"""

import collections
import functools
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

import jax
import numpy as np
import optax

from optax_ema._common.types import KeyPath, Leaf, Path, PyTree
from optax_ema._common.variables import value_of, wrap_like

MIGRATE_ADVICE = "transfer the state with optax_ema.migrate(tx.init(params), state)"


def path_from_keys(keys: KeyPath) -> Path:
    """Converts JAX's keys to strings: `(DictKey("a"), SequenceKey(0))` to `("a", "0")`."""
    return tuple([jax.tree_util.keystr((key,), simple=True) for key in keys])


def strip_value_keys(path: Path) -> Path:
    """Returns the path without its trailing "value" keys, of which an NNX Variable adds one.

    All of them are removed. Otherwise a Variable that is itself named "value", at
    `attention/value/value`, would not match its bare array at `attention/value`.
    """
    while path[-1:] == ("value",):
        path = path[:-1]
    return path


def format_path(path: Path) -> str:
    """Returns a path as messages show it: `'layers/0/kernel'` with the quotes, or `the root`."""
    return repr("/".join(path)) if path else "the root"


def ancestors(path: Path) -> list[Path]:
    """Returns the path of each node from the root down to `path`, both included."""
    return [path[:length] for length in range(len(path) + 1)]


def is_under(path: Path, prefixes: Container[Path]) -> bool:
    """Returns whether `path` equals or starts with one of `prefixes`."""
    return any(ancestor in prefixes for ancestor in ancestors(path))


def is_masked(node: PyTree) -> bool:
    """Returns whether a node is the placeholder that Optax puts where a mask excludes a leaf."""
    return isinstance(node, optax.MaskedNode)


def is_absent(node: PyTree) -> bool:
    """Returns whether a node marks a leaf as left out, as `None` and `optax.MaskedNode` do."""
    return node is None or isinstance(node, optax.MaskedNode)


def is_array(leaf: Leaf) -> bool:
    """Returns whether a leaf is a JAX or NumPy array, a NumPy scalar or a `ShapeDtypeStruct`."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_vector(tree: PyTree) -> bool:
    """Returns whether a tree is one bare array with one axis, as inside `optax.flatten`."""
    return is_array(tree) and np.ndim(tree) == 1


def is_numeric(leaf: Leaf) -> bool:
    """Returns whether a leaf is an array or a Python number."""
    return is_array(leaf) or isinstance(leaf, int | float | complex)


class LeafKeys(NamedTuple):
    """Two longer forms of a leaf's path. They differ from it only in trailing "value" keys.

    The path has none of those, so that it is the same with and without a Variable:

        the leaf                          full               name         path
        a Variable named "kernel"         attn/kernel/value  attn/kernel  attn/kernel
        a Variable named "value"          attn/value/value   attn/value   attn
        an array "value", beside others   attn/value         attn/value   attn

    Attributes:
        full: Every key that leads to the leaf.
        name: The keys by which a user knows the leaf, without the one that a Variable adds.
    """

    full: Path
    name: Path


class Leaves(dict[Path, Leaf]):
    """A pytree as a dict from path to leaf, which can be turned back into the pytree.

    Most of the package works in three steps: flatten each tree into a `Leaves`, pair the leaves
    with `match`, and `rebuild` a tree from the results. The dict is in JAX's order of flattening,
    and holds bare values, without Flax's wrappers.

    Examples:
        A state for which a mask has excluded the head:

        >>> state = Leaves({"body": [1.0, 2.0], "head": optax.MaskedNode()})
        >>> state
        {('body', '0'): 1.0, ('body', '1'): 2.0}
        >>> state.absent
        {('head',): MaskedNode()}

        The gradients match it, although they have a head, and a tuple for its list:

        >>> grads = state.match(Leaves({"body": (10.0, 20.0), "head": 30.0}), "updates")
        >>> state.rebuild({path: state[path] + grad for path, grad in grads.items()})
        {'body': [11.0, 22.0], 'head': MaskedNode()}

    Attributes:
        absent: The tree's `None`s and `MaskedNode`s, by path. They are not in the dict itself.
        leaf_keys: The `LeafKeys` of each path, absent or not. All `Leaves` of one structure share
            this dict, so do not change it.
        open_ended: Whether the tree may lack leaves without marking them as absent, as a state
            lacks those outside NNX's `wrt`. Every path that it lacks then counts as left out.
    """

    # A subclass overrides these three to treat a whole node as one leaf, as `storage` does with the
    # two arrays of a quantized leaf.
    is_leaf_node = staticmethod(is_absent)  # (node): whether flattening stops at this node.
    unwrap = staticmethod(value_of)  # (node): the leaf to put into the dict for this node.
    rewrap = staticmethod(wrap_like)  # (value, node): a node like this one that holds `value`.

    def __init__(self, tree: PyTree, *, open_ended: bool = False) -> None:
        """Flattens `tree`. An eager step does this several times, so it must stay fast."""
        super().__init__()
        self.open_ended = open_ended
        nodes, self._structure = jax.tree.flatten(tree, is_leaf=self.is_leaf_node)

        self.leaf_keys = _leaf_keys_cache(self._structure)
        if not self.leaf_keys:  # This is the first tree of its structure.
            self.leaf_keys.update(_compute_leaf_keys(tree, self.is_leaf_node))

        self._nodes = dict(zip(self.leaf_keys, nodes, strict=True))
        self.absent: dict[Path, PyTree] = {}
        for path, node in self._nodes.items():
            if is_absent(node):
                self.absent[path] = node
            else:
                self[path] = self.unwrap(node)
        # A `None` at `attention/value` has the path `attention`, but it stands only for the
        # subtree at its full keys, and not for `attention/query`.
        self._absent_subtrees = {self.leaf_keys[path].full for path in self.absent}

    def name(self, path: Path) -> str:
        """Returns the name by which a user knows a leaf, such as `layers/0/kernel`."""
        return "/".join(self.leaf_keys[path].name)

    def quoted_name(self, path: Path) -> str:
        """Returns a leaf's name as messages show it: in quotes, or as `the root`."""
        return format_path(self.leaf_keys[path].name)

    def is_left_out(self, path: Path) -> bool:
        """Returns whether a path that has no leaf in this tree lacks it on purpose.

        It does if the tree is open-ended, or has a `None` or a `MaskedNode` at or above the path.
        So `{"head": None}` leaves out `head/kernel`.
        """
        return self.open_ended or path in self.absent or is_under(path, self._absent_subtrees)

    def rebuild(self, values: Mapping[Path, Leaf]) -> PyTree:
        """Returns the original tree, with `values` in place of the leaves at their paths.

        Each value gets the wrapper of the leaf that it replaces. The other leaves stay as they
        were when the tree was flattened: changes to this dict have no effect on the result.
        """
        nodes = []
        for path, node in self._nodes.items():
            if path in values:
                nodes.append(self.rewrap(values[path], node))
            else:
                nodes.append(node)
        return jax.tree.unflatten(self._structure, nodes)

    def map(self, function: Callable[[Leaf], Leaf]) -> PyTree:
        """Returns the original tree, with `function` applied to each leaf."""
        return self.rebuild({path: function(leaf) for path, leaf in self.items()})

    def match(
        self, other: "Leaves", name: str, *, optional: bool = False, allow_extra: bool = False
    ) -> dict[Path, Leaf]:
        """Returns the leaves of `other` at the paths of this tree, which is usually a state.

        Leaves of `other` that this tree leaves out on purpose are skipped.

        Args:
            other: The tree to take the leaves from, such as the updates or the parameters.
            name: The name of the argument that `other` came from, for error messages.
            optional: Whether `other` may leave out some of this tree's leaves on purpose, as a
                gradient of `None` does. The result then lacks those paths.
            allow_extra: Whether `other` may have leaves that this tree never had.

        Raises:
            ValueError: If `other` lacks a leaf, has an extra one, or has one of another shape.
        """
        missing = [path for path in self if path not in other]
        if optional:
            missing = [path for path in missing if not other.is_left_out(path)]
        extra = [path for path in other if path not in self and not self.is_left_out(path)]

        remedy = f"Pass a tree like the one that the state was made from, or {MIGRATE_ADVICE}."
        if missing or (extra and not allow_extra):
            faults = [f"no leaf at {self.quoted_name(path)}" for path in missing[:5]]
            faults += [f"an unexpected leaf at {other.quoted_name(path)}" for path in extra[:5]]
            raise ValueError(f"{name} has {', '.join(faults)}. {remedy}")

        matched = {path: other[path] for path in self if path in other}
        for path, leaf in matched.items():
            if np.shape(leaf) != np.shape(self[path]):
                raise ValueError(
                    f"{name} has shape {np.shape(leaf)} at {other.quoted_name(path)}, where "
                    f"{np.shape(self[path])} is expected. {remedy}"
                )
        return matched


@functools.lru_cache(maxsize=64)  # An eager step flattens the same few structures many times.
def _leaf_keys_cache(structure: jax.tree_util.PyTreeDef) -> dict[Path, LeafKeys]:
    """Returns the one `leaf_keys` dict of a structure. It starts empty, and the caller fills it.

    It cannot be filled here. That would take a tree, and building one from `structure` would take
    dummy leaves, which a user's custom node may reject.
    """
    return {}


def _compute_leaf_keys(tree: PyTree, is_leaf: Callable[[PyTree], bool]) -> dict[Path, LeafKeys]:
    """Returns the path and the `LeafKeys` of each leaf, in JAX's order of flattening."""
    key_paths = [keys for keys, _ in jax.tree.leaves_with_path(tree, is_leaf=is_leaf)]
    child_names = _child_names(key_paths)

    leaf_keys = {}
    for keys in key_paths:
        full = tuple(child_names[keys[:depth]][key] for depth, key in enumerate(keys))
        # "value" is the only child of a Variable, and of the dict that a checkpoint makes of one.
        # With siblings, as in {"query": ..., "value": ...}, it is a name that the user chose.
        # At the root, as in {"value": ...}, it stays too, or the leaf would have no name at all.
        ends_in_value = len(full) > 1 and full[-1] == "value"
        is_in_variable = ends_in_value and len(child_names[keys[:-1]]) == 1
        name = full[:-1] if is_in_variable else full
        leaf_keys[strip_value_keys(full)] = LeafKeys(full, name)
    return leaf_keys


def _child_names(key_paths: list[KeyPath]) -> dict[KeyPath, dict[object, str]]:
    """Returns, for each inner node of a tree, the string that stands for each child's key."""
    child_names: dict[KeyPath, dict[object, str]] = collections.defaultdict(dict)
    for keys in key_paths:
        for depth, name in enumerate(path_from_keys(keys)):
            parent = keys[:depth]
            child_names[parent][keys[depth]] = name
    return {parent: _disambiguate(names) for parent, names in child_names.items()}


def _disambiguate(names: dict[object, str]) -> dict[object, str]:
    """Makes the names of siblings distinct: the keys `1` and `"1"` become "1 (int)" and "1"."""
    uses = collections.Counter(names.values())
    distinct = {}
    for key, name in names.items():
        dict_key = getattr(key, "key", name)  # The user's own key, inside JAX's DictKey.
        if uses[name] > 1 and not isinstance(dict_key, str):
            distinct[key] = f"{name} ({type(dict_key).__name__})"
        else:
            distinct[key] = name
    return distinct


def empty_nodes(tree: PyTree) -> dict[Path, PyTree]:
    """Returns a tree's `None`s, `MaskedNode`s and empty dicts, lists and tuples, by path."""

    def is_empty(node: PyTree) -> bool:
        return node is None or (isinstance(node, Mapping | tuple | list) and not node)

    found = {}
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=is_empty):
        if is_empty(node):
            path = strip_value_keys(path_from_keys(keys))
            found[path] = node
    return found


def describe_contents(tree: PyTree) -> str:
    """Returns a summary of a state for an error message, such as `ScaleByAdamState, EmptyState`.

    It lists the NamedTuple classes in the tree. A tree without any, such as a restored dict, is
    described by the beginnings of its first paths.
    """
    class_names = []

    def record_class(node: PyTree) -> bool:
        if hasattr(type(node), "_fields") and not is_absent(node):
            class_names.append(type(node).__name__)
        return False

    # JAX calls `is_leaf` on every node, so it serves to visit the inner ones.
    keyed_leaves = jax.tree.leaves_with_path(tree, is_leaf=record_class)
    if class_names:
        return ", ".join(dict.fromkeys(class_names))

    prefixes = [format_path(path_from_keys(keys[:3])) for keys, _ in keyed_leaves]
    distinct_prefixes = list(dict.fromkeys(prefixes))
    return ", ".join(distinct_prefixes[:12]) or "nothing"
