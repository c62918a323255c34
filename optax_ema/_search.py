"""Finding a transformation's state in an optimizer's, however wrapped, saved or restored."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import optax

from optax_ema._ema import ParamsEmaState
from optax_ema._trees import (
    Leaves,
    Path,
    PyTree,
    is_array,
    is_hole,
    is_numeric,
    is_under,
    is_vector,
    show,
    strings,
)

_FLATTENED_PART = (
    "The state lies under optax.flatten inside optax.masked or optax.partition, which keeps no "
    "record of the leaves in its vector. Move it outside optax.flatten."
)


class Found(NamedTuple):
    """A state, as its NamedTuple or as the mapping that a checkpoint makes of it."""

    path: Path
    node: Any

    def field(self, name: str) -> PyTree:
        return self.node.get(name) if isinstance(self.node, Mapping) else getattr(self.node, name)

    def scalar(self, name: str) -> Any:
        """A field of one array, out of its NNX wrapper."""
        return jax.tree.leaves(self.field(name))[0]

    @property
    def marks_holes(self) -> bool:
        """False if leaves may be absent unmarked: outside NNX's `wrt`, or lost in a checkpoint."""
        return isinstance(self.node, tuple) and is_numeric(self.node[0])


def find_all(opt_state: PyTree, kind: Any) -> list[Found]:
    """Every state of the NamedTuple class `kind`."""

    def matches(node: Any) -> bool:
        # The first two fields tell it apart. Later ones may be empty, and so absent.
        restored = isinstance(node, Mapping) and all(name in node for name in kind._fields[:2])
        return restored or isinstance(node, kind)

    pairs = jax.tree.leaves_with_path(opt_state, is_leaf=matches)
    return [Found(strings(keys), node) for keys, node in pairs if matches(node)]


def find_one(opt_state: PyTree, kind: Any, what: str, name: Any = None) -> list[Found]:
    """One state of the class `kind`. Under `optax.partition` it comes in several parts."""
    everything = find_all(opt_state, kind)
    if not everything:
        raise ValueError(
            f"opt_state holds no {what}. It holds {contents(opt_state)}. Pass the state of a "
            f"chain with optax_ema's {what} in it."
        )
    parts = [found for found in everything if name is None or str(name) in found.path]
    if not parts:
        raise ValueError(
            f"name={name!r} leads to no {what}. opt_state holds one at {_places(everything)}. "
            "Pass a key from one of these paths."
        )
    if not all(_are_parts_of_one(a.path, b.path) for a, b in itertools.combinations(parts, 2)):
        raise ValueError(
            f"opt_state holds more than one {what}: at {_places(parts)}. Choose by name=, which "
            "is any key on the way (optax.named_chain gives such keys), or pass that part alone."
        )
    return parts


def find_average(opt_state: PyTree, name: Any = None) -> list[Found]:
    parts = find_one(opt_state, ParamsEmaState, "average", name)
    for path in (part.path for part in parts if is_vector(part.field("ema_params"))):
        masks = find_all(opt_state, optax.MaskedState)
        if is_under(path, [found.path for found in masks if isinstance(found.node, tuple)]):
            raise ValueError(_FLATTENED_PART)
    return parts


def merged(parts: list[Found], field: str) -> PyTree:
    """The tree in `field`, with each part's holes filled from the other parts."""
    tree = parts[0].field(field)
    for part in parts[1:]:
        tree = _merge(tree, part.field(field))
    return tree


def leaves_of(parts: list[Found], field: str) -> Leaves:
    return Leaves(merged(parts, field), open_ended=not all(part.marks_holes for part in parts))


def rewrite(
    opt_state: PyTree, parts: list[Found], fields: Callable[[Found], Mapping[str, PyTree]]
) -> PyTree:
    """A copy of `opt_state` in which each part has the given fields replaced."""
    by_path = {part.path: part for part in parts}

    def replace(keys: tuple[Any, ...], node: Any) -> Any:
        part = by_path.get(strings(keys))
        if part is None:
            return node
        if isinstance(node, tuple):
            return node._replace(**fields(part))  # type: ignore[attr-defined]
        return type(node)({**node, **{k: v for k, v in fields(part).items() if k in node}})

    def is_part(keys: tuple[Any, ...], node: Any) -> bool:
        return strings(keys) in by_path

    return jax.tree.map_with_path(replace, opt_state, is_leaf=is_part, is_leaf_takes_path=True)


def contents(opt_state: PyTree) -> str:
    """What a state is made of: its classes or, where it has none, its first paths."""
    classes: dict[str, None] = {}

    def note(node: Any) -> bool:
        if hasattr(type(node), "_fields") and not is_hole(node):
            classes[type(node).__name__] = None
        return False

    pairs = jax.tree.leaves_with_path(opt_state, is_leaf=note)
    paths = dict.fromkeys(show(strings(keys[:3])) for keys, _ in pairs)
    return ", ".join(classes or list(paths)[:12]) or "nothing"


def _are_parts_of_one(a: Path, b: Path) -> bool:
    """Whether two paths fork at the labels of an `optax.partition`."""
    fork = next(index for index in itertools.count() if a[index] != b[index])
    return a[:fork][-1:] == ("inner_states",)


def _places(parts: list[Found]) -> str:
    return ", ".join(show(part.path) for part in parts)


def _merge(a: PyTree, b: PyTree) -> PyTree:
    if not jax.tree.leaves(b):
        return b if is_hole(a) and not is_hole(b) else a
    if not jax.tree.leaves(a):
        return b
    if is_array(a) or is_array(b):
        raise ValueError(_FLATTENED_PART)
    if isinstance(a, Mapping):
        return type(a)({key: _merge(a.get(key), b.get(key)) for key in {**a, **b}})  # type: ignore[call-arg]
    return jax.tree.map(_merge, a, b, is_leaf=lambda node: node is not a)
