"""Listing the states in any optimizer's state, live or restored, and the leaves of each."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping

import jax
import numpy as np
import optax

from optax_ema._base.trees import Leaves, is_absent, is_numeric, strings, without_value
from optax_ema._base.types import Leaf, OptState, Path, PyTree
from optax_ema._ema import ParamsEmaState
from optax_ema._nadam import NAdamLeafState, NAdamState
from optax_ema._rounding import StochasticRoundingState
from optax_ema._state.search import StateClass, is_state_of
from optax_ema._weight_decay import DecoupledWeightDecayState

_OURS = (
    ParamsEmaState,
    NAdamState,
    NAdamLeafState,
    DecoupledWeightDecayState,
    StochasticRoundingState,
)
# Fields that hold the parameters' structure even if that is a lone scalar, and trees that do not.
_PER_PARAMETER = {"mu", "nu", "trace", "ema_params", "ema_residual"}
_NOT_PER_PARAMETER = {"hyperparams", "hyperparams_states", "skip_state", "ema_profile"}
_NOT_PER_PARAMETER |= {"leaf_count", "leaf_mu_product"}  # These follow their leaf's moments.


@dataclasses.dataclass(eq=False)
class State:
    """One transformation's state or, with no `kind`, the leaves that lie outside all states."""

    path: Path
    kind: StateClass | None
    is_live: bool
    names: Path  # The keys of `named_chain`s and other dicts on the way to it.
    labels: Path  # The labels of the `partition`s on the way to it.
    is_in_order: bool = True  # False under a plain dict, whose keys JAX and Orbax sort.
    entries: dict[tuple[str, Path], "Entry"] = dataclasses.field(default_factory=dict)

    def get(self, field: str, path: Path = ()) -> "Entry | None":
        return self.entries.get((field, path))

    @property
    def fields(self) -> tuple[str, ...]:
        return self.kind._fields if self.kind else ()

    @functools.cached_property
    def per_parameter(self) -> list["Entry"]:
        return [entry for entry in self.entries.values() if entry.is_per_parameter]


@dataclasses.dataclass(eq=False)
class Entry:
    """A leaf of a state."""

    state: State
    field: str
    path: Path  # Within the field.
    name: Path  # The same, as a user would write it.
    place: Path  # Within the whole tree.
    value: Leaf

    @property
    def is_per_parameter(self) -> bool:
        is_tree = bool(self.name or np.ndim(self.value)) or not self.field
        return self.field in _PER_PARAMETER or (is_tree and self.field not in _NOT_PER_PARAMETER)

    def __str__(self) -> str:
        return "/".join((self.field, *self.name) if self.field else self.name)


class Inventory:
    """The states in a tree. One that is restored as dicts is read with the help of `like`."""

    states: list[State]
    is_plain: bool

    def __init__(self, tree: OptState, like: "Inventory | None" = None) -> None:
        self.leaves = Leaves(tree)
        known = [state.kind for state in like.states if state.kind] if like else []
        self._classes: list[StateClass] = list(dict.fromkeys([*known, *_OURS, *_optax_classes()]))
        self._nesting: set[tuple[StateClass, str]] = set(like._nesting) if like else set()
        self.states = [] if like and like.is_plain else list(self._walk(tree, (), (), (), True))
        # Parameters may be NamedTuples too, or have a key such as `trace`.
        self.is_plain = not any(map(_is_surely_a_state, self.states))
        if self.is_plain and not like:
            self.states = []
        self.states.append(State((), None, True, (), ()))
        self._list_entries()

    def _walk(
        self, node: PyTree, path: Path, names: Path, labels: Path, is_in_order: bool
    ) -> Iterator[State]:
        kind = self._class_of(node)
        if kind:
            yield State(path, kind, isinstance(node, tuple), names, labels, is_in_order)
        for key, child in children(node):
            below = (*path, key)
            if kind:
                if self._holds_states(kind, key, child):
                    yield from self._walk(child, below, names, labels, is_in_order)
            elif path[-1:] == ("inner_states",):
                yield from self._walk(child, below, names, (*labels, key), is_in_order)
            elif key.isdecimal():
                yield from self._walk(child, below, names, labels, is_in_order)
            else:
                keeps_order = isinstance(node, collections.OrderedDict)
                yield from self._walk(child, below, (*names, key), labels, keeps_order)

    def _class_of(self, node: PyTree) -> StateClass | None:
        if _is_named_tuple(node):
            return type(node)
        if not isinstance(node, Mapping) or isinstance(node, collections.OrderedDict) or not node:
            return None
        exact = (kind for kind in self._classes if set(node) == set(kind._fields))
        # nnx.state leaves out the fields that hold no array.
        partial = (kind for kind in self._classes if _is_without_empty_fields(kind, node))
        return next(exact, None) or next(partial, None)

    def _holds_states(self, kind: StateClass, field: str, child: PyTree) -> bool:
        if field in _PER_PARAMETER | _NOT_PER_PARAMETER:
            return False
        if "state" in field or any(map(_is_live_state, jax.tree.leaves(child, _is_live_state))):
            self._nesting.add((kind, field))
        return (kind, field) in self._nesting

    def _list_entries(self) -> None:
        *states, outside = self.states
        by_path = {state.path: state for state in states}
        for place, value in self.leaves.items():
            if not is_numeric(value):  # An Equinox model also holds functions.
                continue
            full, name = self.leaves.spellings[place]
            depth = next((n for n in reversed(range(len(full))) if full[:n] in by_path), None)
            state, field = (outside, "") if depth is None else (by_path[full[:depth]], full[depth])
            start = 0 if depth is None else depth + 1
            path = without_value(full[start:])
            state.entries[field, path] = Entry(state, field, path, name[start:], place, value)


def children(node: PyTree) -> list[tuple[str, PyTree]]:
    if isinstance(node, Mapping):
        keyed = [(str(key), child) for key, child in node.items()]
        # A checkpoint may have made a dict of a chain, in which "10" comes before "2".
        was_a_chain = all(key.isdecimal() for key, _ in keyed)
        return sorted(keyed, key=lambda child: int(child[0])) if was_a_chain else keyed
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda inner: inner is not node)
    return [(strings(keys)[0], child) for keys, child in pairs if keys]


def _is_named_tuple(node: PyTree) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields") and not is_absent(node)


def _is_live_state(node: PyTree) -> bool:
    return _is_named_tuple(node) and _is_state_class(type(node))


def _is_state_class(kind: type) -> bool:
    return "State" in kind.__name__


def _is_surely_a_state(state: State) -> bool:
    return bool(state.kind and _is_state_class(state.kind)) and (
        state.is_live or len(state.fields) > 1
    )


def _is_without_empty_fields(kind: StateClass, node: Mapping[str, PyTree]) -> bool:
    if len(node) < 2 or not set(node) < set(kind._fields):
        return False
    if kind in _OURS:
        return is_state_of(kind, node)
    return all("state" in field for field in kind._fields if field not in node)


@functools.cache
def _optax_classes() -> list[StateClass]:
    exported = [*vars(optax).values(), *vars(optax.contrib).values()]
    return [
        x for x in exported if isinstance(x, type) and hasattr(x, "_fields") and _is_state_class(x)
    ]
