"""Matching the leaves of two trees by their paths.

Paths are tuples of strings, so a tree matches itself in another container: a list for a tuple,
a restored dict for a NamedTuple, bare arrays for NNX Variables.
"""

import functools
from collections.abc import Container, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
import optax

Path: TypeAlias = tuple[str, ...]
PyTree: TypeAlias = Any


def strings(keys: tuple[Any, ...]) -> Path:
    return tuple([jax.tree_util.keystr((key,), simple=True) for key in keys])


def path_of(keys: tuple[Any, ...]) -> Path:
    """A leaf's path, less the trailing `value` of an NNX Variable."""
    path = strings(keys)
    # All of them go, or a Variable that is itself named `value` would not match its bare array.
    while path[-1:] == ("value",):
        path = path[:-1]
    return path


def show(path: Path) -> str:
    return repr("/".join(path)) if path else "the root"


def is_under(path: Path, prefixes: Container[Path]) -> bool:
    return any(path[:length] in prefixes for length in range(len(path) + 1))


def is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def is_hole(node: Any) -> bool:
    return node is None or is_masked(node)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_vector(tree: PyTree) -> bool:
    return is_array(tree) and np.ndim(tree) == 1


def is_numeric(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, int | float | complex)


class Leaves(dict[Path, Any]):
    """A tree's leaves by path. `holes` has the places of its `None`s and `MaskedNode`s.

    If `open_ended`, the root is among them, which makes a hole of every path that is not a leaf's.
    """

    def __init__(self, tree: PyTree, *, open_ended: bool = False) -> None:
        nodes, self._structure = jax.tree.flatten(tree, is_leaf=is_hole)
        self._nodes = dict(zip(_paths(self._structure), nodes, strict=True))
        super().__init__((path, node) for path, node in self._nodes.items() if not is_hole(node))
        self.holes = {path: node for path, node in self._nodes.items() if is_hole(node)}
        if open_ended:
            self.holes.setdefault((), None)

    def rebuild(self, values: Mapping[Path, Any]) -> PyTree:
        """The same tree, with `values` in place of the leaves at their paths."""
        return jax.tree.unflatten(self._structure, [values.get(*x) for x in self._nodes.items()])

    def match(self, other: "Leaves", name: str, *, optional: bool = False) -> dict[Path, Any]:
        """The leaves of `other`, the argument called `name`, that belong to this state's.

        What lies in the state's holes is left out. If `optional`, `other` may have holes too.
        """
        remedy = "Pass a tree like the one that the state was made from."
        lacking = [path for path in self if path not in other]
        lacking = [path for path in lacking if not (optional and is_under(path, other.holes))]
        extra = [path for path in other if path not in self and not is_under(path, self.holes)]
        if lacking or extra:
            faults = [f"no leaf at {show(path)}" for path in lacking[:5]]
            faults += [f"an unexpected leaf at {show(path)}" for path in extra[:5]]
            raise ValueError(f"{name} has {', '.join(faults)}. {remedy}")
        matched = {path: other[path] for path in self if path in other}
        for path, leaf in matched.items():
            if np.shape(leaf) != np.shape(self[path]):
                raise ValueError(
                    f"{name} has shape {np.shape(leaf)} at {show(path)}, where "
                    f"{np.shape(self[path])} is expected. {remedy}"
                )
        return matched


@functools.lru_cache(maxsize=64)  # An eager step asks for the same few, many times.
def _paths(structure: Any) -> tuple[Path, ...]:
    skeleton = jax.tree.unflatten(structure, range(structure.num_leaves))
    return tuple(path_of(keys) for keys, _ in jax.tree.leaves_with_path(skeleton))


def check_numeric(leaves: Mapping[Path, Any]) -> None:
    for path, leaf in leaves.items():
        if not is_numeric(leaf):
            raise TypeError(
                f"params holds {leaf!r} at {show(path)}, which is not an array. Pass the arrays "
                "alone, as nnx.state(model) or eqx.filter(model, eqx.is_array) gives them."
            )
