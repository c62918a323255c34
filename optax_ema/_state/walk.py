"""The one walk that finds the states in a tree, however it is wrapped, saved or restored."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import optax

from optax_ema._base.trees import Leaves, is_absent, is_array, is_numeric, strings
from optax_ema._base.types import Leaf, OptState, Path, PyTree
from optax_ema._ema import ParamsEmaState
from optax_ema._nadam import NAdamLeafState, NAdamState
from optax_ema._rounding import StochasticRoundingState
from optax_ema._state.classes import LowMemoryState, Role, StateClass, described
from optax_ema._storage import is_coded
from optax_ema._weight_decay import DecoupledWeightDecayState

OPTIMIZER_KEYS = {"opt_state", "optimizer", "optimizer_state"}
_OURS = [
    described(kind)
    for kind in (
        ParamsEmaState,
        NAdamState,
        NAdamLeafState,
        DecoupledWeightDecayState,
        StochasticRoundingState,
        LowMemoryState,
    )
]


class Turn(NamedTuple):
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
    route: tuple[Turn, ...] = ()
    nesting: Sequence[str] = ()  # The fields that hold states.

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
    def is_power(self) -> bool:
        return bool(jax.tree.leaves([self.field(f) for f in self.kind.with_role(Role.PROFILE)]))

    def keys_of(self, *sorts: str) -> Path:
        return tuple(turn.key for turn in self.route if turn.sort in sorts)

    def is_a(self, kind: type) -> bool:
        """Once restored, it is of any class that has its fields."""
        other = described(kind)
        return self.kind is other if self.is_live else set(self.kind.fields) == set(other.fields)

    def field(self, name: str) -> PyTree:
        return getattr(self.node, name) if self.is_live else self.node.get(name)

    def scalar(self, name: str) -> Leaf:
        """A field of one array, out of its NNX wrapper."""
        return Leaves(self.field(name))[()]


def states_in(tree: OptState, like: Sequence[FoundState] = ()) -> list[FoundState]:
    """Every state, outer ones first. `like` shows what the dicts of a restored tree may be."""
    classes = list(dict.fromkeys([*(state.kind for state in like), *_OURS, *_optax_classes()]))
    nested = {(state.kind, field) for state in like for field in state.nesting}

    def holds_states(kind: StateClass, field: str, child: PyTree, is_live: bool) -> bool:
        role = kind.roles.get(field)
        if role is Role.INNER or (not role and ("state" in field or (kind, field) in nested)):
            return True
        # A user's dict may merely have a state's keys, such as "count" and "ema".
        is_data = role and is_live and kind.is_known
        return not is_data and any(map(_is_sure, jax.tree.leaves(child, _is_sure)))

    def walk(node: PyTree, route: tuple[Turn, ...]) -> Iterator[FoundState]:
        below, kind = children(node), class_of(node, classes)
        if kind:
            is_live = isinstance(node, tuple)
            below = [(key, x) for key, x in below if holds_states(kind, key, x, is_live)]
            yield FoundState(kind, node, route, [key for key, _ in below])
        for key, child in below:
            yield from walk(child, (*route, _turn(key, node, kind, route)))

    return list(walk(tree, ()))


def links_after(tree: OptState, path: Path) -> Iterator[tuple[Path, PyTree]]:
    """What follows the node at `path` in each live chain around it. A checkpoint has none."""
    for depth, key in enumerate(path):
        below = children(tree)
        index = [other for other, _ in below].index(key)
        if type(tree) in (tuple, collections.OrderedDict):
            yield from (((*path[:depth], other), link) for other, link in below[index + 1 :])
        tree = below[index][1]


def children(node: PyTree) -> list[tuple[str, PyTree]]:
    if is_array(node):
        return []
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda inner: inner is not node)
    keyed = [(strings(keys)[0], child) for keys, child in pairs if keys]
    # A checkpoint may have made a dict of a chain, in which "10" comes before "2".
    was_a_chain = all(key.isdecimal() for key, _ in keyed)
    return sorted(keyed, key=lambda child: int(child[0])) if was_a_chain else keyed


def class_of(node: PyTree, classes: Sequence[StateClass]) -> StateClass | None:
    """A NamedTuple's own class, or the first of `classes` that a dict can have been."""
    if is_absent(node) or is_coded(node):
        return None
    if isinstance(node, tuple):
        return described(type(node)) if hasattr(node, "_fields") else None
    if not isinstance(node, Mapping) or not node:
        return None
    keys, first = set(node), next(iter(node))
    may_be_optax = not isinstance(node, collections.OrderedDict)  # A named_chain has any keys.
    classes = [k for k in classes if k in _OURS or (may_be_optax and first in k.fields)]
    exact = (kind for kind in classes if keys == set(kind.fields))
    return next(itertools.chain(exact, (k for k in classes if _is_close(k, keys))), None)


def is_plain(states: Sequence[FoundState]) -> bool:
    """Whether the tree may hold parameters alone: NamedTuples, or dicts with a key like `trace`."""
    return not any(s.kind.is_state and (s.is_live or len(s.kind.fields) > 1) for s in states)


def fork(a: Path, b: Path) -> int:
    """The number of keys that two different paths start with alike."""
    return next(i for i, (x, y) in enumerate(itertools.zip_longest(a, b)) if x != y)


def are_parts_of_one(a: FoundState, b: FoundState) -> bool:
    """Whether their ways fork at the labels of an `optax.partition`."""
    return a.path[: fork(a.path, b.path)][-1:] == ("inner_states",)


def are_in_one_chain(a: FoundState, b: FoundState) -> bool:
    """False for two optimizers in a dict or a NamedTuple, such as a policy's and its critic's."""
    depth = fork(a.path, b.path)
    if depth in (len(a.path), len(b.path)):  # One wraps the other.
        return True
    turn = a.route[depth]
    if a.is_live or turn.sort != "key":
        return turn.keeps_order and turn.sort != "field"
    # In these places, a checkpoint's dict was a named_chain.
    return any(t.sort == "inner" or t.key == "opt_state" for t in a.route[:depth])


def _turn(key: str, node: PyTree, kind: StateClass | None, route: tuple[Turn, ...]) -> Turn:
    is_ordered = isinstance(node, tuple | collections.OrderedDict)
    if kind:
        return Turn(key, "inner" if kind.roles.get(key) is Role.INNER else "field", is_ordered)
    if route and route[-1].key == "inner_states":
        return Turn(key, "label", True)
    return Turn(key, "index", True) if key.isdecimal() else Turn(key, "key", is_ordered)


def _is_sure(node: PyTree) -> bool:
    """Whether it is a state wherever it stands."""
    kind = class_of(node, _OURS)
    return kind is not None and kind.is_state


def _is_close(kind: StateClass, keys: set[str]) -> bool:
    """nnx.state leaves out the fields that hold no array."""
    if len(keys) < 2 or len(kind.fields) < 2:
        return False
    if kind in _OURS:  # Their first two fields tell them apart, also beside a user's own keys.
        return keys.issuperset(kind.fields[:2])
    lacking = set(kind.fields) - keys
    return keys.issubset(kind.fields) and all("state" in field for field in lacking)


@functools.cache
def _optax_classes() -> list[StateClass]:
    exported = [*vars(optax).values(), *vars(optax.contrib).values()]
    named_tuples = (x for x in exported if isinstance(x, type) and hasattr(x, "_fields"))
    return [described(kind) for kind in named_tuples if "State" in kind.__name__]
