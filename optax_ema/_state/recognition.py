"""Which nodes of a tree are optimizer states, and which are weights.

A class's name or a key's name never decides that alone: `StateSpaceParams` and `{"mu", "nu"}` are
both found in models.

- Our classes and Optax's are states wherever they stand.
- So is anything with the fields of one of ours. The same holds for the fields of one of Optax's, or
  for a `count` beside a usual moment such as `mu`, provided that an integer counter is among them.
- Any other NamedTuple, and a dict that merely has a state's keys, is a state only where the tree
  around it says so. `Place` lists the evidence.
"""

import collections
import enum
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import optax

from optax_ema._common.dtypes import dtype_of
from optax_ema._common.storage import is_quantized
from optax_ema._common.trees import is_absent, is_numeric
from optax_ema._common.types import PyTree
from optax_ema._ema import ParamsEmaState
from optax_ema._nadam import NAdamLeafState, NAdamState
from optax_ema._rounding import StochasticRoundingState
from optax_ema._state.classes import MOMENTS, LowMemoryState, Role, StateClass, state_class_of
from optax_ema._weight_decay import DecoupledWeightDecayState

OPTIMIZER_KEYS = {"opt_state", "optimizer", "optimizer_state"}
_OURS = [
    state_class_of(kind)
    for kind in (
        ParamsEmaState,
        NAdamState,
        NAdamLeafState,
        DecoupledWeightDecayState,
        StochasticRoundingState,
        LowMemoryState,
    )
]


class Place(enum.IntEnum):
    """What the tree around a node says about it, from the weakest evidence to the strongest."""

    ANYWHERE = enum.auto()
    # Under a key such as "opt_state", or in a sequence beside a chain's state. A dict that has a
    # state's keys is one here, and so is an unknown NamedTuple that has an integer counter.
    NEAR_AN_OPTIMIZER = enum.auto()
    # In a sequence right beside a state. An unknown NamedTuple is one too, unless it is a class
    # that the moments show the parameters to have, or holds states itself.
    BESIDE_A_STATE = enum.auto()
    # In the field in which a wrapper keeps the state of what it wraps.
    INSIDE_A_WRAPPER = enum.auto()


def is_named_tuple(node: PyTree) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def is_sequence(node: PyTree) -> bool:
    """Returns whether a node may be the state of a chain, live or restored."""
    if isinstance(node, Mapping):
        is_numbered = all(str(key).isdecimal() for key in node)
        return is_numbered or isinstance(node, collections.OrderedDict)
    return isinstance(node, tuple | list) and not is_named_tuple(node)


def place_in_sequence(members: Iterable[PyTree]) -> Place:
    """Returns what the members of a sequence say about each other."""
    place = Place.ANYWHERE
    for member in members:
        if is_surely_state(member):
            return Place.BESIDE_A_STATE
        if is_sequence(member) and holds_state(member):
            place = Place.NEAR_AN_OPTIMIZER
    return place


def class_of(node: PyTree, others: Sequence[StateClass] = ()) -> StateClass | None:
    """Returns a NamedTuple's own class, or the class that a dict can have been restored from.

    That is the first of `others` that fits, or else one of ours or of Optax's.
    """
    if is_absent(node) or is_quantized(node):
        return None
    if is_named_tuple(node):
        return state_class_of(node.__class__)
    if not isinstance(node, Mapping) or not node:
        return None
    if isinstance(node, collections.OrderedDict):  # A named_chain has any keys.
        candidates = _OURS
    else:
        candidates = [*others, *_OURS, *_optax_classes()]
    keys = set(node)
    candidates = [kind for kind in candidates if not keys.isdisjoint(kind.fields)]
    exact = (kind for kind in candidates if keys == set(kind.fields))
    close = (kind for kind in candidates if _is_close(kind, keys))
    return next(itertools.chain(exact, close), None)


def is_surely_state(node: PyTree) -> bool:
    """Returns whether a node is an optimizer's state wherever it stands."""
    kind = class_of(node)
    if kind is None:
        return False
    if is_named_tuple(node):
        has_moments = "count" in kind.fields and bool(kind.with_role(*MOMENTS))
        return kind.is_state or (has_moments and has_counter(node))
    if kind in _OURS:
        return True
    wrapped = [node.get(field) for field in kind.with_role(Role.INNER)]
    return (len(node) > 1 and has_counter(node)) or holds_state(wrapped)


def holds_state(tree: PyTree) -> bool:
    return any(map(is_surely_state, jax.tree.leaves(tree, is_leaf=is_surely_state)))


def has_counter(node: PyTree) -> bool:
    """Returns whether a field of a NamedTuple or of a dict is one array of integers."""
    for field in node.values() if isinstance(node, Mapping) else node:
        leaves = jax.tree.leaves(field)
        if len(leaves) == 1 and _is_integer(leaves[0]):
            return True
    return False


def parameter_classes(tree: PyTree) -> set[type]:
    """Returns the classes of the NamedTuples inside the moments and EMAs of a live tree."""
    classes = set()

    def note_class(node: PyTree) -> bool:
        if is_named_tuple(node):
            classes.add(type(node))
        return False

    def look_inside(node: PyTree) -> bool:
        kind = class_of(node) if is_named_tuple(node) else None
        if kind and kind.is_known:
            for field in kind.with_role(*MOMENTS, Role.AVERAGE):
                jax.tree.leaves(getattr(node, field), is_leaf=note_class)
        return False

    jax.tree.leaves(tree, is_leaf=look_inside)
    return classes


def _is_integer(leaf: PyTree) -> bool:
    return is_numeric(leaf) and jnp.issubdtype(dtype_of(leaf), jnp.integer)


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
    named_tuples = [x for x in exported if isinstance(x, type) and hasattr(x, "_fields")]
    return [kind for kind in map(state_class_of, named_tuples) if kind.is_state]
