"""Matching the leaves of two trees by their paths.

Paths are tuples of strings, so a tree matches itself in another container: a list for a tuple,
a restored dict for a NamedTuple, bare arrays for NNX Variables.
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

MIGRATE_ADVICE = "carry the state over with optax_ema.migrate(tx.init(params), state)"


def path_from_keys(keys: KeyPath) -> Path:
    return tuple([jax.tree_util.keystr((key,), simple=True) for key in keys])


def strip_value_keys(path: Path) -> Path:
    """A leaf's path, less the trailing `value` of an NNX Variable."""
    # All of them go, or a Variable that is itself named `value` would not match its bare array.
    while path[-1:] == ("value",):
        path = path[:-1]
    return path


def format_path(path: Path) -> str:
    return repr("/".join(path)) if path else "the root"


def ancestors(path: Path) -> list[Path]:
    """Returns the path of each node from the root down to `path`, both included."""
    return [path[:length] for length in range(len(path) + 1)]


def is_under(path: Path, prefixes: Container[Path]) -> bool:
    return any(ancestor in prefixes for ancestor in ancestors(path))


def is_masked(node: PyTree) -> bool:
    return isinstance(node, optax.MaskedNode)


def is_absent(node: PyTree) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def is_array(leaf: Leaf) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_vector(tree: PyTree) -> bool:
    return is_array(tree) and np.ndim(tree) == 1


def is_numeric(leaf: Leaf) -> bool:
    return is_array(leaf) or isinstance(leaf, int | float | complex)


class LeafKeys(NamedTuple):
    """The keys that lead to a leaf: all of them, and those that a user would name it by."""

    full: Path
    name: Path


class Leaves(dict[Path, Leaf]):
    """A tree's leaves by path. `absent` has the places of its `None`s and `MaskedNode`s.

    If `open_ended`, any path that is not a leaf's counts as absent.
    """

    # Where the tree ends, the leaf in such a node, and a node like it that holds another leaf.
    ends_at = staticmethod(is_absent)
    leaf_in = staticmethod(value_of)
    holding = staticmethod(wrap_like)

    def __init__(self, tree: PyTree, *, open_ended: bool = False) -> None:
        nodes, self._structure = jax.tree.flatten(tree, is_leaf=self.ends_at)
        self.leaf_keys = _spellings_of(self._structure)
        if not self.leaf_keys:
            self.leaf_keys.update(_spell(tree, self.ends_at))
        self._nodes = dict(zip(self.leaf_keys, nodes, strict=True))
        self.absent = {path: node for path, node in self._nodes.items() if is_absent(node)}
        present = (item for item in self._nodes.items() if item[0] not in self.absent)
        super().__init__({path: self.leaf_in(node) for path, node in present})
        self.open_ended = open_ended
        self._absent_branches = {self.leaf_keys[path].full for path in self.absent}

    def name(self, path: Path) -> str:
        return "/".join(self.leaf_keys[path].name)

    def quoted_name(self, path: Path) -> str:
        return format_path(self.leaf_keys[path].name)

    def is_left_out(self, path: Path) -> bool:
        """Whether a path that is not a leaf's is absent on purpose."""
        return self.open_ended or path in self.absent or is_under(path, self._absent_branches)

    def rebuild(self, values: Mapping[Path, Leaf]) -> PyTree:
        """The same tree, with `values` in place of the leaves at their paths."""
        nodes = [self.holding(values[p], x) if p in values else x for p, x in self._nodes.items()]
        return jax.tree.unflatten(self._structure, nodes)

    def map(self, function: Callable[[Leaf], Leaf]) -> PyTree:
        return self.rebuild({path: function(leaf) for path, leaf in self.items()})

    def match(
        self, other: "Leaves", name: str, *, optional: bool = False, allow_extra: bool = False
    ) -> dict[Path, Leaf]:
        """The leaves of `other`, the argument called `name`, that belong to this state's.

        Those absent from the state are left out. If `optional`, some may be absent from `other`.
        If `allow_extra`, `other` may have leaves that the state never had.
        """
        remedy = f"Pass a tree like the one that the state was made from, or {MIGRATE_ADVICE}."
        lacking = [p for p in self if p not in other and not (optional and other.is_left_out(p))]
        extra = [path for path in other if path not in self and not self.is_left_out(path)]
        if lacking or (extra and not allow_extra):
            faults = [f"no leaf at {self.quoted_name(path)}" for path in lacking[:5]]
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


@functools.lru_cache(maxsize=64)  # An eager step asks for the same few, many times.
def _spellings_of(structure: jax.tree_util.PyTreeDef) -> dict[Path, LeafKeys]:
    """A dict for the first tree of this structure to fill: its nodes may refuse made-up leaves."""
    return {}


def _spell(tree: PyTree, ends_at: Callable[[PyTree], bool]) -> dict[Path, LeafKeys]:
    key_paths = [keys for keys, _ in jax.tree.leaves_with_path(tree, is_leaf=ends_at)]
    texts = collections.defaultdict[KeyPath, dict[object, str]](dict)  # Of each node's children.
    for keys in key_paths:
        for depth, text in enumerate(path_from_keys(keys)):
            texts[keys[:depth]][keys[depth]] = text
    for children in texts.values():
        uses = collections.Counter(children.values())
        for key, text in children.items():  # The keys 1 and "1" read alike.
            if uses[text] > 1 and not isinstance(raw := getattr(key, "key", text), str):
                children[key] = f"{text} ({type(raw).__name__})"

    def spelling(keys: KeyPath) -> LeafKeys:
        full = tuple(texts[keys[:depth]][key] for depth, key in enumerate(keys))
        # A Variable has one child, and so has the dict that a checkpoint makes of it.
        is_variable = len(full) > 1 and full[-1] == "value" and len(texts[keys[:-1]]) == 1
        return LeafKeys(full, full[:-1] if is_variable else full)

    return {strip_value_keys(each.full): each for each in map(spelling, key_paths)}


def empty_nodes(tree: PyTree) -> dict[Path, PyTree]:
    """Its `None`s and `MaskedNode`s, and the other containers that hold nothing, by path."""

    def is_empty(node: PyTree) -> bool:
        return node is None or (isinstance(node, Mapping | tuple | list) and not node)

    pairs = jax.tree.leaves_with_path(tree, is_leaf=is_empty)
    return {strip_value_keys(path_from_keys(keys)): node for keys, node in pairs if is_empty(node)}


def describe_contents(tree: PyTree) -> str:
    """What a state is made of: its classes or, where it has none, its first paths."""
    classes: dict[str, None] = {}

    def note(node: PyTree) -> bool:
        if hasattr(type(node), "_fields") and not is_absent(node):
            classes[type(node).__name__] = None
        return False

    pairs = jax.tree.leaves_with_path(tree, is_leaf=note)
    paths = dict.fromkeys(format_path(path_from_keys(keys[:3])) for keys, _ in pairs)
    return ", ".join(classes or list(paths)[:12]) or "nothing"
