"""Finding a transformation's state in an optimizer's, however wrapped, saved or restored."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import optax

from optax_ema._base.trees import (
    Leaves,
    contents,
    is_absent,
    is_array,
    is_numeric,
    is_under,
    is_vector,
    show,
    strings,
)
from optax_ema._base.types import Leaf, Name, OptState, Path, PyTree
from optax_ema._ema import ParamsEmaState

# A NamedTuple class, such as `ParamsEmaState`.
StateClass: TypeAlias = type[Any]

_FLATTENED_PART = (
    "The state lies under optax.flatten inside optax.masked or optax.partition, which keeps no "
    "record of the leaves in its vector. Move it outside optax.flatten."
)


class Found(NamedTuple):
    """A state, as its NamedTuple or as the mapping that a checkpoint makes of it."""

    path: Path
    kind: StateClass
    node: PyTree

    def field(self, name: str) -> PyTree:
        return self.node.get(name) if isinstance(self.node, Mapping) else getattr(self.node, name)

    def scalar(self, name: str) -> Leaf:
        """A field of one array, out of its NNX wrapper."""
        return Leaves(self.field(name))[()]

    @property
    def marks_absent(self) -> bool:
        """False if leaves may be absent unmarked: outside NNX's `wrt`, or lost in a checkpoint."""
        return isinstance(self.node, tuple) and is_numeric(self.node[0])

    @property
    def is_power(self) -> bool:
        return bool(jax.tree.leaves(self.field("ema_profile")))


def is_state_of(kind: StateClass, node: PyTree) -> bool:
    # The first two fields tell it apart. Later ones may be empty, and so absent.
    restored = isinstance(node, Mapping) and all(name in node for name in kind._fields[:2])
    return restored or isinstance(node, kind)


def find_all(opt_state: OptState, kind: StateClass) -> list[Found]:
    """Every state of the class `kind`."""
    matches = functools.partial(is_state_of, kind)
    pairs = jax.tree.leaves_with_path(opt_state, is_leaf=matches)
    return [Found(strings(keys), kind, node) for keys, node in pairs if matches(node)]


def choose_one(
    everything: list[Found], opt_state: OptState, what: str, name: Name = None
) -> list[Found]:
    """One of the states that were found. Under `optax.partition` it comes in several parts."""
    if not everything:
        raise ValueError(
            f"opt_state holds no {what}. It holds {contents(opt_state)}. Pass the state of a "
            "chain that has one."
        )
    parts = [found for found in everything if name is None or str(name) in found.path]
    if not parts:
        raise ValueError(
            f"name={name!r} leads to no {what}. opt_state holds one at {_places(everything)}. "
            "Pass a key from one of these paths."
        )
    if not all(are_parts_of_one(a.path, b.path) for a, b in itertools.combinations(parts, 2)):
        raise ValueError(
            f"opt_state holds more than one {what}: at {_places(parts)}. Choose by name=, which "
            "is any key on the way (optax.named_chain gives such keys), or pass that part alone."
        )
    return parts


def find_average(opt_state: OptState, name: Name = None) -> list[Found]:
    parts = choose_one(find_all(opt_state, ParamsEmaState), opt_state, "average", name)
    for path in (part.path for part in parts if is_vector(part.field("ema_params"))):
        masks = find_all(opt_state, optax.MaskedState)
        if is_under(path, [found.path for found in masks if isinstance(found.node, tuple)]):
            raise ValueError(_FLATTENED_PART)
    return parts


def find_averages(opt_state: OptState) -> list[Found]:
    """Every average. If there is none, the error lists what is there instead."""
    return find_all(opt_state, ParamsEmaState) or find_average(opt_state)


def merged(parts: list[Found], field: str) -> PyTree:
    """The tree in `field`, with each part's absent leaves filled from the other parts."""
    tree = parts[0].field(field)
    for part in parts[1:]:
        tree = _merge(tree, part.field(field))
    return tree


def leaves_of(parts: list[Found], field: str) -> Leaves:
    return Leaves(merged(parts, field), open_ended=not all(part.marks_absent for part in parts))


def fork(a: Path, b: Path) -> int:
    """The number of keys that two paths start with alike."""
    return next(i for i, (x, y) in enumerate(itertools.zip_longest(a, b)) if x != y)


def are_parts_of_one(a: Path, b: Path) -> bool:
    """Whether two paths fork at the labels of an `optax.partition`."""
    return a[: fork(a, b)][-1:] == ("inner_states",)


def _places(parts: list[Found]) -> str:
    return ", ".join(show(part.path) for part in parts)


def _merge(a: PyTree, b: PyTree) -> PyTree:
    if not jax.tree.leaves(b):
        return b if is_absent(a) and not is_absent(b) else a
    if not jax.tree.leaves(a):
        return b
    if is_array(a) or is_array(b):
        raise ValueError(_FLATTENED_PART)
    if isinstance(a, Mapping):
        return type(a)({key: _merge(a.get(key), b.get(key)) for key in {**a, **b}})  # type: ignore[call-arg]
    return jax.tree.map(_merge, a, b, is_leaf=lambda node: node is not a)
