"""Deciding whether a node of a tree is an optimizer's state or a piece of the model.

Common names cannot decide that. Models have layers such as `StateSpaceParams(...)`, and such as
`{"mu": ..., "nu": ...}`, which is also how centered RMSProp's state is restored. Only the fields of
our own classes, such as `ema_count`, are unusual enough.

First, `class_of` gives the node a class. A NamedTuple has its own. A mapping has the class whose
fields match its keys. A node without a class is never a state.

Second, some nodes are states wherever they are (`is_surely_state`):

    ScaleByRmsState(nu=...)                  live, and of Optax's classes or ours
    MyAdam(count=0, mu=...)                  live, with `count`, a usual moment and an integer
    {"ema_count": 0, "ema_decay": ...}       restored from one of our classes
    {"count": 0, "mu": ..., "nu": ...}       restored from Optax's, with an integer among 2+ keys
    {"inner_state": <one of these>}          restored from a wrapper of Optax's, around a state

Third, any other node with a class is a state only if the tree around it gives enough `Evidence`
(`Recognizer.is_optimizer_state`). Here `Heavy` is a user's optimizer state, and the last row is a
NamedTuple that the optimizer's moments show to be a part of the model:

                                    NONE   NEAR_AN_OPTIMIZER   BESIDE_A_STATE   INSIDE_A_WRAPPER
    {"mu": ..., "nu": ...}          no     yes                 yes              yes
    Heavy(t=0, velocity=...)        no     yes                 yes              yes
    Heavy(velocity=...)             no     no                  yes              yes
    Run(params, <a state>)          no     no                  no               yes
    a class of the parameters       no     no                  no               yes
"""

import collections
import enum
import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ema._common.dtypes import dtype_of
from optax_ema._common.storage import is_quantized
from optax_ema._common.trees import is_absent, is_numeric
from optax_ema._common.types import Path, PyTree
from optax_ema._ema import ParamsEmaState
from optax_ema._nadam import NAdamLeafState, NAdamState
from optax_ema._rounding import StochasticRoundingState
from optax_ema._state.classes import MOMENTS, LowMemoryState, Role, StateClass, state_class_of
from optax_ema._weight_decay import DecoupledWeightDecayState

# The keys under which trainers usually keep an optimizer's state.
OPTIMIZER_KEYS = {"opt_state", "optimizer", "optimizer_state"}

_OUR_CLASSES = [
    state_class_of(ParamsEmaState),
    state_class_of(NAdamState),
    state_class_of(NAdamLeafState),
    state_class_of(DecoupledWeightDecayState),
    state_class_of(StochasticRoundingState),
    state_class_of(LowMemoryState),
]


class Evidence(enum.IntEnum):
    """How strongly the tree around a node suggests that it is a state, from weak to strong."""

    # {"head": node}
    NONE = enum.auto()
    # {"opt_state": node}, or in a sequence beside the state of a chain: (node, (adam_state, ...))
    NEAR_AN_OPTIMIZER = enum.auto()
    # In a sequence right beside a state: (node, adam_state)
    BESIDE_A_STATE = enum.auto()
    # In a field in which a wrapper keeps what it wraps: MaskedState(inner_state=node)
    INSIDE_A_WRAPPER = enum.auto()


class Hints(NamedTuple):
    """What the new tree of a migration shows about the old one, which may have lost its classes.

    If the new tree has a `Heavy(t, velocity)`, then `{"t": ..., "velocity": ...}` in the old one
    was restored from that class. Outside `migrate` there are no hints.

    Attributes:
        classes: The classes of the new tree's states and holders.
        holder_classes: The classes of its holders alone.
        inner_fields: Each pair of a class and a field in which the new tree holds other states.
        weight_subtrees: The paths at which it has weights and no state.
    """

    classes: Sequence[StateClass] = ()
    holder_classes: Container[StateClass] = ()
    inner_fields: Container[tuple[StateClass, str]] = ()
    weight_subtrees: Container[Path] = ()


class Recognizer:
    """Makes the decisions that depend on more than the node: on the whole tree, or on hints."""

    def __init__(self, tree: PyTree, hints: Hints) -> None:
        self._tree = tree
        self._hints = hints

    def is_optimizer_state(self, node: PyTree, kind: StateClass, evidence: Evidence) -> bool:
        """Returns whether a node of class `kind` is a state, by the table at the module's top."""
        if kind in self._hints.holder_classes:
            return False
        if is_surely_state(node) or evidence is Evidence.INSIDE_A_WRAPPER:
            return True
        if evidence is Evidence.NONE:
            return False
        if not is_named_tuple(node) or kind in self._hints.classes:
            return True  # It has the keys of a state, or the class of one in the new tree.
        return self._is_unknown_optimizer(node, evidence)

    def is_inner_field(self, node: PyTree, kind: StateClass, field: str, value: PyTree) -> bool:
        """Returns whether `field` of the state `node`, which holds `value`, is for other states."""
        role = kind.roles.get(field)
        if role is Role.INNER:
            return True
        if role is None:
            is_named_so = "state" in field  # Such as SAM's `opt_state` and `adv_state`.
            if is_named_so or (kind, field) in self._hints.inner_fields:
                return True
        elif kind.is_known and is_named_tuple(node):
            return False
        # The field has no role, or a guessed one: the class is unknown, or the node is a mapping.
        # A user's {"count": 3, "ema": <an EMA's state>} has the keys of `optax.EmaState`, but its
        # "ema" is not a moment.
        return holds_state(value)

    def _is_unknown_optimizer(self, node: PyTree, evidence: Evidence) -> bool:
        """Returns whether a NamedTuple of an unknown class, near or beside a state, is one too."""
        # In (StateSpaceParams(...), adam_state), Adam's moments show that the first is the model.
        if type(node) in self._parameter_classes:
            return False
        if holds_state(node):
            return False  # It is a holder.
        return evidence is Evidence.BESIDE_A_STATE or _has_integer_field(node)

    @functools.cached_property
    def _parameter_classes(self) -> set[type]:
        """The NamedTuple classes inside the tree's live moments and EMAs, which mirror a model."""
        classes = set[type]()
        for node in _named_tuples_in(self._tree):
            kind = class_of(node)
            if kind is None or not kind.is_known:
                continue
            for field in kind.with_role(*MOMENTS, Role.AVERAGE):
                layers = _named_tuples_in(getattr(node, field))
                classes.update(type(layer) for layer in layers)
        return classes


def class_of(node: PyTree, preferred: Sequence[StateClass] = ()) -> StateClass | None:
    """Returns a NamedTuple's own class, or the class that a mapping may have been restored from.

    Args:
        node: Any node of a tree. The result is None if it has no such class.
        preferred: Classes to try for a mapping before ours and Optax's.
    """
    if is_absent(node) or is_quantized(node):  # These may be NamedTuples, but stand for one leaf.
        return None
    if is_named_tuple(node):
        return state_class_of(node.__class__)
    if not isinstance(node, Mapping) or not node:
        return None
    if isinstance(node, collections.OrderedDict):
        # It may be the state of a named_chain, which has any keys, such as "trace".
        return _class_with_keys(set(node), _OUR_CLASSES)
    return _class_with_keys(set(node), [*preferred, *_OUR_CLASSES, *_optax_classes()])


def is_surely_state(node: PyTree) -> bool:
    """Returns whether a node is an optimizer's state, whatever the tree around it is."""
    kind = class_of(node)
    if kind is None:
        return False
    if is_named_tuple(node):
        return _is_surely_live_state(node, kind)
    return _is_surely_restored_state(node, kind)


def holds_state(tree: PyTree) -> bool:
    """Returns whether any node of a tree, its root included, is surely a state."""
    nodes = jax.tree.leaves(tree, is_leaf=is_surely_state)
    return any(is_surely_state(node) for node in nodes)


def evidence_among(members: Iterable[PyTree]) -> Evidence:
    """Returns the evidence that the members of a sequence give about each other."""
    evidence = Evidence.NONE
    for member in members:
        if is_surely_state(member):
            return Evidence.BESIDE_A_STATE
        if is_sequence(member) and holds_state(member):
            evidence = Evidence.NEAR_AN_OPTIMIZER
    return evidence


def is_named_tuple(node: PyTree) -> bool:
    """Returns whether a node is an instance of a NamedTuple class."""
    return isinstance(node, tuple) and hasattr(node, "_fields")


def is_sequence(node: PyTree) -> bool:
    """Returns whether a node has the form of a chain's state, live or restored.

    That is a plain tuple, a list, an `OrderedDict`, or a mapping such as `{"0": ..., "1": ...}`.
    """
    if isinstance(node, Mapping):
        is_numbered = all(str(key).isdecimal() for key in node)
        return is_numbered or isinstance(node, collections.OrderedDict)
    return isinstance(node, tuple | list) and not is_named_tuple(node)


def _is_surely_live_state(node: PyTree, kind: StateClass) -> bool:
    """Returns whether a NamedTuple is a state of ours or of Optax's, or is built like Adam's."""
    if kind.is_library_state:
        return True
    has_moments = bool(kind.with_role(*MOMENTS))
    return "count" in kind.fields and has_moments and _has_integer_field(node)


def _is_surely_restored_state(node: PyTree, kind: StateClass) -> bool:
    """Returns whether a mapping with the keys of `kind` can hardly have them by chance."""
    if kind in _OUR_CLASSES:
        return True
    if len(node) > 1 and _has_integer_field(node):
        return True
    wrapped = [node.get(field) for field in kind.with_role(Role.INNER)]
    return holds_state(wrapped)


def _has_integer_field(node: PyTree) -> bool:
    """Returns whether a field of a NamedTuple or a mapping is one integer leaf, as a counter is."""
    values = node.values() if isinstance(node, Mapping) else node
    for value in values:
        leaves = jax.tree.leaves(value)  # An NNX Variable has its array as a child.
        if len(leaves) == 1 and _is_integer(leaves[0]):
            return True
    return False


def _is_integer(leaf: PyTree) -> bool:
    return is_numeric(leaf) and jnp.issubdtype(dtype_of(leaf), jnp.integer)


def _class_with_keys(keys: set[str], candidates: Sequence[StateClass]) -> StateClass | None:
    """Returns the first class whose fields are these keys, or else the first that nearly fits."""
    overlapping = [kind for kind in candidates if not keys.isdisjoint(kind.fields)]
    for kind in overlapping:
        if keys == set(kind.fields):
            return kind
    for kind in overlapping:
        if _nearly_fits(kind, keys):
            return kind
    return None


def _nearly_fits(kind: StateClass, keys: set[str]) -> bool:
    """Returns whether a mapping may be of this class, although its keys differ from the fields.

    `nnx.state` leaves out the fields that hold no array, such as an `ema_weight` of None, or the
    empty `skip_state` of `MultiStepsState`.
    """
    if len(keys) < 2 or len(kind.fields) < 2:
        return False
    if kind in _OUR_CLASSES:
        # Their first two fields identify them, even among keys that a user has added.
        return keys.issuperset(kind.fields[:2])
    missing_fields = set(kind.fields) - keys
    return keys.issubset(kind.fields) and all("state" in field for field in missing_fields)


def _named_tuples_in(tree: PyTree) -> list[PyTree]:
    """Returns every NamedTuple in a tree, including those inside other NamedTuples."""
    found = []

    def visit(node: PyTree) -> bool:
        if is_named_tuple(node):
            found.append(node)
        return False

    jax.tree.leaves(tree, is_leaf=visit)  # JAX calls `is_leaf` on every node.
    return found


@functools.cache
def _optax_classes() -> list[StateClass]:
    """Returns the classes of the states that `optax` and `optax.contrib` export."""
    exported = [*vars(optax).values(), *vars(optax.contrib).values()]
    named_tuples = [x for x in exported if isinstance(x, type) and hasattr(x, "_fields")]
    kinds = [state_class_of(cls) for cls in named_tuples]
    return [kind for kind in kinds if kind.is_library_state]
