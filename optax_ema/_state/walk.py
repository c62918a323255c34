"""The one walk that finds the states in a tree, however it is wrapped, saved or restored.

The walk goes down from the root, and asks `recognition` whether each node is a state.

- A state is listed. The walk enters only its fields that hold other states, and so never takes a
  moment or an EMA for a state.
- Any other node is a container, and the walk enters all its children. A NamedTuple in which it
  finds states is listed too, before them, as a holder.

On the way it gathers the `Evidence` that doubtful nodes need, which is of two sorts:

- *Inherited* evidence holds for a whole subtree: all that lies under a key such as "opt_state",
  or inside a wrapper.
- The evidence from a node's neighbors in a sequence holds for that node, and passes down only
  through further sequences. In `({"head": {"mu": ..., "nu": ...}}, adam_state)`, the model is
  beside a state, but its "head" is not, and so is not taken for RMSProp's state.

Examples:
    >>> import collections
    >>> Run = collections.namedtuple("Run", "params opt_state")
    >>> params = {"mu": 0.0, "nu": 0.0}
    >>> tx = optax.MultiSteps(optax.chain(oe.nadam(), oe.ema()), 4)
    >>> for state in states_in(Run(params, tx.init(params))):
    ...     print(state.kind.name, state.path, state.is_optimizer)
    Run () False
    MultiStepsState ('opt_state',) True
    NAdamState ('opt_state', 'inner_opt_state', '0') True
    ParamsEmaState ('opt_state', 'inner_opt_state', '1') True
"""

import dataclasses
import functools
import itertools
from collections.abc import Container, Sequence

import jax

from optax_ema._common.trees import Leaves, is_array, is_numeric, path_from_keys
from optax_ema._common.types import Leaf, OptState, Path, PyTree
from optax_ema._state import recognition
from optax_ema._state.classes import Role, StateClass, state_class_of
from optax_ema._state.recognition import OPTIMIZER_KEYS, Evidence, Hints, Recognizer
from optax_ema._state.route import PARTITION_FIELD, KeyKind, Route, path_of, route_to_child


@dataclasses.dataclass(eq=False)
class FoundState:
    """A state or a holder, with its place in the tree.

    Attributes:
        kind: Its class. For a restored state, that is the first class that fits its keys.
        node: The NamedTuple, or the mapping that a checkpoint has made of it.
        route: The keys that lead to it from the root.
        inner_fields: Its fields that hold other states.
        is_optimizer: True for the state of any transformation, and False for a holder.
    """

    kind: StateClass
    node: PyTree
    route: Route = ()
    inner_fields: Sequence[str] = ()
    is_optimizer: bool = True

    @functools.cached_property
    def path(self) -> Path:
        """All the keys of its route, as text."""
        return path_of(self.route)

    @functools.cached_property
    def names(self) -> Path:
        """The names and fields on its route, such as `("opt_state", "actor")`."""
        return self.keys_of(KeyKind.NAME, KeyKind.FIELD)

    @property
    def outer_names(self) -> Path:
        """Its `names` before any INNER key, which may tell an actor's optimizer from a critic's."""
        names = []
        for route_key in self.route:
            if route_key.kind is KeyKind.INNER:
                break
            if route_key.kind in (KeyKind.NAME, KeyKind.FIELD):
                names.append(route_key.key)
        return tuple(names)

    @functools.cached_property
    def labels(self) -> Path:
        """Its label in each `optax.partition` around it, from the outermost."""
        return self.keys_of(KeyKind.LABEL)

    @property
    def is_live(self) -> bool:
        """Whether it is still a NamedTuple, and not a restored mapping."""
        return isinstance(self.node, tuple)

    @property
    def marks_absent(self) -> bool:
        """Whether its trees have a `None` or a `MaskedNode` for each parameter that they omit.

        A checkpoint may lose those marks. An NNX optimizer has none for the parameters outside its
        `wrt`, and is known by its first field, which is a Variable and not a bare array.
        """
        if not self.is_live:
            return False
        is_in_nnx_optimizer = not is_numeric(self.node[0])
        return not is_in_nnx_optimizer

    @functools.cached_property
    def is_power_ema(self) -> bool:
        """Whether it is the state of a power-function EMA. Other EMAs have an empty profile."""
        profiles = [self.field(name) for name in self.kind.with_role(Role.PROFILE)]
        return bool(jax.tree.leaves(profiles))

    def keys_of(self, *kinds: KeyKind) -> Path:
        """Returns the keys on its route that are of one of these `KeyKind`s."""
        return tuple(route_key.key for route_key in self.route if route_key.kind in kinds)

    def is_a(self, cls: type) -> bool:
        """Returns whether it is of a NamedTuple class or, if restored, has that class's fields."""
        other = state_class_of(cls)
        if self.is_live:
            return self.kind is other
        return set(self.kind.fields) == set(other.fields)

    def field(self, name: str) -> PyTree:
        """Returns the value of a field, or None if a restored state lacks it."""
        return getattr(self.node, name) if self.is_live else self.node.get(name)

    def scalar(self, name: str) -> Leaf:
        """Returns the one array in a field such as `count`, without any NNX Variable around it."""
        return Leaves(self.field(name))[()]


def states_in(tree: OptState, hints: Hints | None = None) -> list[FoundState]:
    """Returns every state and holder in a tree, each before those that it holds.

    Args:
        tree: Any tree, live or restored.
        hints: If `tree` is the old tree of a migration, the result of `hints_from` for the new one.
    """
    if hints is None:
        hints = Hints()
    # If the new tree has states, they are expected anywhere in the old one, except among weights.
    evidence = Evidence.NEAR_AN_OPTIMIZER if hints.classes else Evidence.NONE
    return _Walk(tree, hints).visit(tree, (), evidence, inherited=evidence)


def hints_from(states: Sequence[FoundState], weight_subtrees: Container[Path]) -> Hints:
    """Returns the hints that a tree gives, from its states and the paths of its weights."""
    is_optimizer = {state.kind: state.is_optimizer for state in states}
    holder_classes = {kind for kind in is_optimizer if not is_optimizer[kind]}
    inner_fields = set[tuple[StateClass, str]]()
    for state in states:
        inner_fields.update((state.kind, field) for field in state.inner_fields)
    return Hints(list(is_optimizer), holder_classes, inner_fields, weight_subtrees)


class _Walk:
    """One call of `states_in`."""

    def __init__(self, tree: OptState, hints: Hints) -> None:
        self._hints = hints
        self._recognizer = Recognizer(tree, hints)

    def visit(
        self, node: PyTree, route: Route, evidence: Evidence, inherited: Evidence
    ) -> list[FoundState]:
        """Returns the states and holders at and below a node.

        Args:
            node: The node.
            route: The route to it.
            evidence: All the evidence that this node is a state.
            inherited: The share of that evidence which also holds for everything below it.
        """
        if path_of(route) in self._hints.weight_subtrees:
            evidence = Evidence.NONE
            inherited = Evidence.NONE

        kind = recognition.class_of(node, self._hints.classes)
        if kind is not None and self._recognizer.is_optimizer_state(node, kind, evidence):
            return self._visit_state(node, kind, route)

        may_be_holder = recognition.is_named_tuple(node) or kind in self._hints.holder_classes
        if kind is not None and may_be_holder:
            return self._visit_holder(node, kind, route, inherited)
        return self._visit_container(node, route, evidence, inherited)

    def _visit_state(self, node: PyTree, kind: StateClass, route: Route) -> list[FoundState]:
        """Returns a state, followed by the states that it wraps."""
        inside = Evidence.INSIDE_A_WRAPPER
        inner_fields = []
        wrapped = []
        for field, child in children(node):
            if self._recognizer.is_inner_field(node, kind, field, child):
                inner_fields.append(field)
                child_route = route_to_child(route, node, kind, field)
                wrapped += self.visit(child, child_route, inside, inherited=inside)
        return [FoundState(kind, node, route, inner_fields), *wrapped]

    def _visit_holder(
        self, node: PyTree, kind: StateClass, route: Route, inherited: Evidence
    ) -> list[FoundState]:
        """Returns a holder followed by its states, or nothing for a NamedTuple of weights."""
        states_by_field = {}
        for field, child in children(node):
            child_route = route_to_child(route, node, kind, field)
            evidence = _inherited_under(field, inherited)
            states_by_field[field] = self.visit(child, child_route, evidence, inherited=evidence)

        inner_fields = [field for field, states in states_by_field.items() if states]
        if not inner_fields and kind not in self._hints.holder_classes:
            return []
        holder = FoundState(kind, node, route, inner_fields, is_optimizer=False)
        return [holder, *itertools.chain.from_iterable(states_by_field.values())]

    def _visit_container(
        self, node: PyTree, route: Route, evidence: Evidence, inherited: Evidence
    ) -> list[FoundState]:
        """Returns the states below any other node, such as a dict or the tuple of a chain."""
        members = children(node)
        from_neighbors = Evidence.NONE
        if members and recognition.is_sequence(node):
            among_members = recognition.evidence_among(child for _, child in members)
            from_neighbors = max(evidence, among_members)

        states_by_key = {}
        for key, child in members:
            child_route = route_to_child(route, node, None, key)
            child_inherited = _inherited_under(key, inherited)
            child_evidence = max(from_neighbors, child_inherited)
            states_by_key[key] = self.visit(child, child_route, child_evidence, child_inherited)
        return list(itertools.chain.from_iterable(states_by_key.values()))


def _inherited_under(key: str, inherited: Evidence) -> Evidence:
    """Returns the evidence that the subtree under `key` inherits, given that of its parent."""
    if key in OPTIMIZER_KEYS:
        return max(inherited, Evidence.NEAR_AN_OPTIMIZER)
    return inherited


def children(node: PyTree) -> list[tuple[str, PyTree]]:
    """Returns the key and the value of each direct child of a pytree node. A leaf has none."""
    if is_array(node):
        return []
    one_level = jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node)
    pairs = [(path_from_keys(keys)[0], child) for keys, child in one_level if keys]
    if all(key.isdecimal() for key, _ in pairs):
        # A checkpoint may have made a dict of a chain, in which "10" sorts before "2".
        return sorted(pairs, key=lambda pair: int(pair[0]))
    return pairs


def common_prefix_length(a: Path, b: Path) -> int:
    """Returns the number of leading keys that two paths share. The paths must differ."""
    key_pairs = itertools.zip_longest(a, b)
    return next(depth for depth, (in_a, in_b) in enumerate(key_pairs) if in_a != in_b)


def are_in_one_partition(a: FoundState, b: FoundState) -> bool:
    """Returns whether two states lie under different labels of one `optax.partition`."""
    shared = a.path[: common_prefix_length(a.path, b.path)]
    return shared[-1:] == (PARTITION_FIELD,)


def are_in_one_chain(a: FoundState, b: FoundState) -> bool:
    """Returns whether two states belong to one optimizer, by the node at which their routes fork.

    They do if that is a chain or a partition, or if one wraps the other. They do not if it is a
    user's dict or NamedTuple, as in `{"actor": ..., "critic": ...}`.
    """
    depth = common_prefix_length(a.path, b.path)
    if depth in (len(a.path), len(b.path)):  # One wraps the other.
        return True

    fork = a.route[depth]
    if fork.kind is KeyKind.NAME and not a.is_live:
        # A checkpoint makes a plain dict of a named_chain, so only its place can tell.
        return _leads_into_an_optimizer(a.route[:depth])
    return fork.keeps_order and fork.kind is not KeyKind.FIELD


def _leads_into_an_optimizer(route: Route) -> bool:
    """Returns whether a route passes through a wrapper or the key "opt_state"."""
    return any(each.kind is KeyKind.INNER or each.key == "opt_state" for each in route)
