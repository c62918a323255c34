"""The one walk that finds the states in a tree, however it is wrapped, saved or restored."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Literal, NamedTuple

import jax

from optax_ema._common.trees import Leaves, is_array, is_numeric, path_from_keys
from optax_ema._common.types import Leaf, OptState, Path, PyTree
from optax_ema._state import recognition
from optax_ema._state.classes import Role, StateClass, state_class_of
from optax_ema._state.recognition import OPTIMIZER_KEYS, Place, is_named_tuple


class RouteKey(NamedTuple):
    """A key on the way to a state: a dict's or a `named_chain`'s, a NamedTuple's, and so on."""

    key: str
    sort: Literal["key", "field", "label", "index", "inner"]
    keeps_order: bool  # JAX and Orbax sort the keys of a plain dict.

    @property
    def is_link(self) -> bool:
        return self.sort == "key" and self.keeps_order


@dataclasses.dataclass(eq=False)
class FoundState:
    """A state, as its NamedTuple or as the mapping that a checkpoint makes of it."""

    kind: StateClass
    node: PyTree
    route: tuple[RouteKey, ...] = ()
    inner_fields: Sequence[str] = ()  # The fields that hold states.
    is_optimizer: bool = True  # False for a user's NamedTuple around states, such as a TrainState.

    @functools.cached_property
    def path(self) -> Path:
        return tuple(turn.key for turn in self.route)

    @functools.cached_property
    def names(self) -> Path:
        return self.keys_of("key", "field")

    @property
    def outer_names(self) -> Path:
        """Those before any wrapper, which may tell one optimizer from another."""
        outer = itertools.takewhile(lambda turn: turn.sort != "inner", self.route)
        return tuple(turn.key for turn in outer if turn.sort in ("key", "field"))

    @functools.cached_property
    def labels(self) -> Path:
        return self.keys_of("label")

    @property
    def is_live(self) -> bool:
        return isinstance(self.node, tuple)

    @property
    def marks_absent(self) -> bool:
        """False if leaves may be absent unmarked: outside NNX's `wrt`, or lost in a checkpoint."""
        return self.is_live and is_numeric(self.node[0])

    @functools.cached_property
    def is_power_ema(self) -> bool:
        return bool(jax.tree.leaves([self.field(f) for f in self.kind.with_role(Role.PROFILE)]))

    def keys_of(self, *sorts: str) -> Path:
        return tuple(turn.key for turn in self.route if turn.sort in sorts)

    def is_a(self, kind: type) -> bool:
        """Once restored, it is of any class that has its fields."""
        other = state_class_of(kind)
        return self.kind is other if self.is_live else set(self.kind.fields) == set(other.fields)

    def field(self, name: str) -> PyTree:
        return getattr(self.node, name) if self.is_live else self.node.get(name)

    def scalar(self, name: str) -> Leaf:
        """A field of one array, out of its NNX wrapper."""
        return Leaves(self.field(name))[()]


def states_in(
    tree: OptState, like: Sequence[FoundState] = (), weights_at: Container[Path] = ()
) -> list[FoundState]:
    """Returns every state in a tree, outer ones first.

    Args:
        tree: Any tree, live or restored. `recognition` has the rules for what counts as a state.
        like: The states of a live tree. They show what the dicts of a restored one may be.
        weights_at: The paths at which that live tree has weights and no state.
    """
    start = Place.NEAR_AN_OPTIMIZER if like else Place.ANYWHERE
    return list(_Walk(tree, like, weights_at).states_below(tree, (), start, start))


class _Walk:
    """One call of `states_in`."""

    def __init__(
        self, tree: OptState, like: Sequence[FoundState], weights_at: Container[Path]
    ) -> None:
        self._tree = tree
        self._weights_at = weights_at
        self._like = {state.kind: state.is_optimizer for state in like}
        self._nesting = set[tuple[StateClass, str]]()
        for state in like:
            self._nesting.update((state.kind, field) for field in state.inner_fields)

    def states_below(
        self, node: PyTree, route: tuple[RouteKey, ...], place: Place, region: Place
    ) -> Iterator[FoundState]:
        """Yields the states at and below a node. `region` holds for all of them, `place` for it."""
        if tuple(turn.key for turn in route) in self._weights_at:
            place = region = Place.ANYWHERE
        kind = recognition.class_of(node, list(self._like))
        if kind and self._is_optimizer(node, kind, place):
            yield from self._optimizer_state(node, kind, route)
            return

        # A NamedTuple that holds states is listed too, and so is the dict that it was saved as.
        is_holder = self._like.get(kind) is False if kind else False
        kind = kind if is_named_tuple(node) or is_holder else None
        below = children(node)
        is_sequence = bool(below) and recognition.is_sequence(node)
        if is_sequence:
            place = max(place, recognition.place_in_sequence(child for _, child in below))
        found: dict[str, list[FoundState]] = {}
        for key, child in below:
            inner = max(region, Place.NEAR_AN_OPTIMIZER) if key in OPTIMIZER_KEYS else region
            child_route = (*route, _turn(key, node, kind, route))
            child_place = max(place, inner) if is_sequence else inner
            found[key] = list(self.states_below(child, child_route, child_place, inner))
        nesting = [key for key, states in found.items() if states]
        if kind and (nesting or is_holder):
            yield FoundState(kind, node, route, nesting, is_optimizer=False)
        yield from itertools.chain.from_iterable(found.values())

    def _is_optimizer(self, node: PyTree, kind: StateClass, place: Place) -> bool:
        if self._like.get(kind) is False:
            return False
        if recognition.is_surely_state(node) or place is Place.INSIDE_A_WRAPPER:
            return True
        if place is Place.ANYWHERE:
            return False
        if not is_named_tuple(node) or kind in self._like:
            return True
        if type(node) in self._parameter_classes or recognition.holds_state(node):
            return False
        return place is Place.BESIDE_A_STATE or recognition.has_counter(node)

    def _optimizer_state(
        self, node: PyTree, kind: StateClass, route: tuple[RouteKey, ...]
    ) -> Iterator[FoundState]:
        """Yields a state, and then those that it wraps."""
        state = FoundState(kind, node, route)
        wrapped = [(key, child) for key, child in children(node) if self._wraps(state, key, child)]
        state.inner_fields = [key for key, _ in wrapped]
        yield state
        inside = Place.INSIDE_A_WRAPPER
        for key, child in wrapped:
            child_route = (*route, _turn(key, node, kind, route))
            yield from self.states_below(child, child_route, inside, inside)

    def _wraps(self, state: FoundState, field: str, child: PyTree) -> bool:
        """Returns whether a field of a state holds other states."""
        role = state.kind.roles.get(field)
        if role is Role.INNER:
            return True
        if role is None and ("state" in field or (state.kind, field) in self._nesting):
            return True
        if role is not None and state.is_live and state.kind.is_known:
            return False
        # A user's dict may merely have a state's keys, such as "count" and "ema".
        return recognition.holds_state(child)

    @functools.cached_property
    def _parameter_classes(self) -> set[type]:
        return recognition.parameter_classes(self._tree)


def children(node: PyTree) -> list[tuple[str, PyTree]]:
    if is_array(node):
        return []
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda inner: inner is not node)
    keyed = [(path_from_keys(keys)[0], child) for keys, child in pairs if keys]
    # A checkpoint may have made a dict of a chain, in which "10" comes before "2".
    was_a_chain = all(key.isdecimal() for key, _ in keyed)
    return sorted(keyed, key=lambda child: int(child[0])) if was_a_chain else keyed


def common_prefix_length(a: Path, b: Path) -> int:
    """The number of keys that two different paths start with alike."""
    return next(i for i, (x, y) in enumerate(itertools.zip_longest(a, b)) if x != y)


def are_in_one_partition(a: FoundState, b: FoundState) -> bool:
    """Whether their ways fork at the labels of an `optax.partition`."""
    return a.path[: common_prefix_length(a.path, b.path)][-1:] == ("inner_states",)


def are_in_one_chain(a: FoundState, b: FoundState) -> bool:
    """False for two optimizers in a dict or a NamedTuple, such as a policy's and its critic's."""
    depth = common_prefix_length(a.path, b.path)
    if depth in (len(a.path), len(b.path)):  # One wraps the other.
        return True
    turn = a.route[depth]
    if a.is_live or turn.sort != "key":
        return turn.keeps_order and turn.sort != "field"
    # In these places, a checkpoint's dict was a named_chain.
    return any(t.sort == "inner" or t.key == "opt_state" for t in a.route[:depth])


def _turn(key: str, node: PyTree, kind: StateClass | None, route: tuple[RouteKey, ...]) -> RouteKey:
    is_ordered = isinstance(node, tuple | collections.OrderedDict)
    if kind:
        return RouteKey(key, "inner" if kind.roles.get(key) is Role.INNER else "field", is_ordered)
    if route and route[-1].key == "inner_states":
        return RouteKey(key, "label", True)
    return RouteKey(key, "index", True) if key.isdecimal() else RouteKey(key, "key", is_ordered)
