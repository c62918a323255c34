"""Pairs each new state with the old states that it is filled from.

1. Only compatible states pair (see `compatibility`), but they may stand anywhere. Adam's state
   still pairs after the optimizer is wrapped in `MultiSteps`.
2. What pairs is a *group*: one state, or the compatible states under the labels of one partition,
   which share the parameters between them. So an Adam that is split into the labels "body" and
   "head" pairs as a whole with the old Adam, and each label finds its own leaves there.
3. Several compatible groups pair by any name on the way to them. So each optimizer in
   `{"policy": ..., "critic": ...}` gets its own state, in whichever order they stand.
4. Groups that names do not settle pair by their order, as the EMAs of `chain(ema(), ema())` do. If
   the order cannot be trusted, that is an error.
5. A state without per-parameter leaves, such as that of `apply_if_finite`, has nothing that shows
   which label's it was. It pairs label by label, and follows the parameters of its label.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from optax_ema._common.trees import ancestors, format_path
from optax_ema._common.types import Path
from optax_ema._migrate.compatibility import CompatibilityKey, compatibility_keys
from optax_ema._migrate.plan import Plan, old_leaves_of
from optax_ema._migrate.state_names import OptimizerNames, labels_overlap, states_within_label
from optax_ema._state.inventory import Inventory, ListedState
from optax_ema._state.walk import are_in_one_partition, common_prefix_length

# One state, or one for each label of a partition. The first gives the group its names and place.
StateGroup: TypeAlias = list[ListedState]
# A new group and its old one.
GroupPair: TypeAlias = tuple[StateGroup, StateGroup]


class StatePairer:
    """Pairs the groups of states of two sides.

    Attributes:
        new_states: The new states that have leaves of their own.
        old_states: The old states that have leaves of their own.
        old_labels: Every label of the old side under which there is a state, even an empty one.
        names: Tells the states of different optimizers apart.
    """

    def __init__(self, new: Inventory, old: Inventory) -> None:
        self.new_states = [state for state in new.states if state.leaves]
        self.old_states = [state for state in old.states if state.leaves]
        self.old_labels: set[Path] = set()
        for state in old.states:
            self.old_labels.update(ancestors(state.labels))
        self.names = OptimizerNames(new, old)
        self._compatibility_keys = compatibility_keys([*new.states, *old.states])

    def pair_states_with_parameters(self) -> Iterator[GroupPair]:
        """Yields the pairs among the states that have per-parameter leaves."""
        for new_states, old_states in self._compatible_states(with_parameters=True):
            yield from self._pair_groups(_into_groups(new_states), _into_groups(old_states))

    def pair_states_without_parameters(self, plan: Plan) -> Iterator[GroupPair]:
        """Yields the pairs among the states that have only shared leaves (rule 5).

        Args:
            plan: Has the per-parameter leaves already, and so shows where each label's came from.
        """
        for new_states, old_states in self._compatible_states(with_parameters=False):
            new_labels = list(dict.fromkeys(state.labels for state in new_states))
            for label in new_labels:
                states = [state for state in new_states if state.labels == label]
                candidates = self._old_states_for_label(label, new_labels, old_states, plan)
                try:
                    yield from self._pair_groups(_into_groups(states), _into_groups(candidates))
                except ValueError:
                    # A state that is only a schedule count needs no pair, because `schedule_counts`
                    # finds its count. So a second schedule may be added without naming the two.
                    if not _has_only_schedule_counts(states[0]):
                        raise

    def _compatible_states(
        self, *, with_parameters: bool
    ) -> Iterator[tuple[list[ListedState], list[ListedState]]]:
        """Yields each set of compatible new states, with the old states that are compatible too."""

        def by_key(states: list[ListedState]) -> dict[CompatibilityKey, list[ListedState]]:
            found = collections.defaultdict(list)
            for state in states:
                if bool(state.per_parameter) == with_parameters:
                    found[self._compatibility_keys[state]].append(state)
            return found

        old_by_key = by_key(self.old_states)
        for key, new_states in by_key(self.new_states).items():
            yield new_states, old_by_key.get(key, [])

    def _old_states_for_label(
        self, label: Path, new_labels: list[Path], old_states: list[ListedState], plan: Plan
    ) -> list[ListedState]:
        """Returns those of `old_states` with which the new states under `label` may pair."""
        # The parameters have changed their label, as when "x" and "y" have swapped theirs.
        previous_label = self._previous_label(label, plan)
        under_previous_label = [state for state in old_states if state.labels == previous_label]
        if under_previous_label:
            return under_previous_label

        under_same_label = [state for state in old_states if state.labels == label]
        if under_same_label:
            return under_same_label

        # One optimizer has been split into labels, or several labels have been merged into one.
        unclaimed = [state for state in old_states if state.labels not in new_labels]
        return [state for state in unclaimed if labels_overlap(state.labels, label)]

    def _previous_label(self, label: Path, plan: Plan) -> Path | None:
        """Returns the old label of a new label's leaves, or None unless there is exactly one."""
        previous_labels = set()
        for state in states_within_label(label, self.new_states):
            # An optimizer such as Muon has labels of its own below the user's. They are cut off.
            # If the old optimizer was another, this may cut too much, and the label is not found.
            inner_depth = len(state.labels) - len(label)
            for old_leaf in old_leaves_of(state.per_parameter, plan):
                old_label = old_leaf.state.labels
                previous_labels.add(old_label[: len(old_label) - inner_depth])
        return previous_labels.pop() if len(previous_labels) == 1 else None

    def _pair_groups(self, new: list[StateGroup], old: list[StateGroup]) -> Iterator[GroupPair]:
        """Yields the pairs among compatible groups: first by name, and the rest by order.

        A name settles something if it picks out equally many groups on both sides, but not all of
        them. The groups that it picks out are then paired among themselves, in the same way.
        """
        names_of = {group[0]: _name_depths(group[0]) for group in (*new, *old)}
        new_left = new
        old_left = old
        for name in _outermost_first(names_of[group[0]] for group in new):
            new_named = [group for group in new_left if name in names_of[group[0]]]
            old_named = [group for group in old_left if name in names_of[group[0]]]
            picks_out_all = len(new_named) + len(old_named) == len(new) + len(old)
            if new_named and len(new_named) == len(old_named) and not picks_out_all:
                yield from self._pair_groups(new_named, old_named)
                new_left = [group for group in new_left if group not in new_named]
                old_left = [group for group in old_left if group not in old_named]

        if not new_left or not old_left:
            return
        # From {"a", "b"} to {"a", "c"}, names have paired "a", so "c" is taken to be new. From
        # {"b"} to {"c"} they have paired nothing, so "c" is taken to be "b" under another name.
        names_paired_some = len(new_left) < len(new)
        if names_paired_some and _each_has_an_unshared_name([*new_left, *old_left]):
            return
        yield from self._pair_by_order(new_left, old_left)

    def _pair_by_order(self, new: list[StateGroup], old: list[StateGroup]) -> list[GroupPair]:
        """Pairs the first with the first and so on, or raises an error if that may be wrong."""
        if len(new) != len(old):
            raise _unclear_pairing_error(new, old)
        pairs = list(zip(new, old, strict=True))
        for new_group, old_group in pairs:
            new_state = new_group[0]
            old_state = old_group[0]
            if self.names.have_swapped_places(new_state, old_state):
                if len(pairs) == 1:  # The only old state is clearly another optimizer's.
                    return []
                raise _unclear_pairing_error(new, old)
            # Only moments are tied to an optimizer. An EMA may move from "ema_state" into the chain
            # under "opt_state".
            if new_state.moments and self.names.are_of_different_optimizers(new_state, old_state):
                raise _unclear_pairing_error(new, old)
        if not (_has_meaningful_order(new) and _has_meaningful_order(old)):
            raise _unclear_pairing_error(new, old)
        return pairs


def _into_groups(states: list[ListedState]) -> list[StateGroup]:
    """Returns compatible states in groups, each with at most one state from each label (rule 2)."""
    groups: list[StateGroup] = []
    for state in states:
        joinable = [group for group in groups if _can_join(state, group)]
        same_names = [group for group in joinable if group[0].names == state.names]
        if same_names:  # Each label may have a "slow" and a "fast" EMA, in any order.
            same_names[0].append(state)
        elif joinable:
            joinable[0].append(state)
        else:
            groups.append([state])
    return groups


def _can_join(state: ListedState, group: StateGroup) -> bool:
    """Returns whether the state and each member lie under different labels of one partition."""
    return all(are_in_one_partition(state, member) for member in group)


def _name_depths(state: ListedState) -> dict[Path, int]:
    """Returns the names that a state may pair by, each with the depth at which it starts.

    These are the single names on the way to it and, to tell `x/y` from `y/x`, the tails of that
    way. Tails serve better than the whole way, because one side may lie deeper than the other. For
    `a/b/c` the result has `a` and `a/b/c` at depth 0, `b` and `b/c` at 1, and `c` at 2.
    """
    depths: dict[Path, int] = {}
    for depth, name in enumerate(state.names):
        depths[(name,)] = depth
        depths[state.names[depth:]] = depth
    return depths


def _outermost_first(name_depths: Iterable[dict[Path, int]]) -> list[Path]:
    """Returns each of the names once, sorted by depth and then by length."""
    ranked = []
    for depths in name_depths:
        ranked += [(depth, len(name), name) for name, depth in depths.items()]
    return list(dict.fromkeys(name for _, _, name in sorted(ranked)))


def _each_has_an_unshared_name(groups: list[StateGroup]) -> bool:
    """Returns whether every group has some name beside those that all of them share."""
    names = [set(group[0].names) for group in groups]
    shared_by_all = set.intersection(*names)
    return all(own - shared_by_all for own in names)


def _has_meaningful_order(groups: list[StateGroup]) -> bool:
    """Returns whether the groups stand in the user's order. JAX and Orbax sort a dict's keys."""
    for earlier, later in itertools.pairwise(groups):
        fork = common_prefix_length(earlier[0].path, later[0].path)
        if not later[0].route[fork].keeps_order:
            return False
    return True


def _has_only_schedule_counts(state: ListedState) -> bool:
    return len(state.schedule_counts) == len(state.leaves)


def _unclear_pairing_error(new: list[StateGroup], old: list[StateGroup]) -> ValueError:
    """Returns the error for groups that neither names nor order can pair."""
    new_paths = ", ".join(format_path(group[0].path) for group in new)
    old_paths = ", ".join(format_path(group[0].path) for group in old)
    return ValueError(
        f"opt_state has states of one kind at {new_paths}, and old_state at {old_paths}, so it is "
        "not clear which belong together. Build the new chain with optax.named_chain, and name "
        'the old states by its keys: migrate(new, {"opt": old[0], "slow": old[1]}).'
    )
