"""Finds the old schedules under which the parameters of a new schedule were trained.

A schedule's state is only a count, which does not say whose learning rate it sets. Its parameters
are taken to be those of the nearest moments in its chain: in `optax.adamw(schedule)`, those of the
`ScaleByAdamState` beside it. They are then followed back to the old side:

1. By the moments that are transferred. If a parameter moves from the label "x" to "z" with its
   moments, the schedule of "z" resumes from that of "x".
2. If that finds nothing, by the parameters' paths. From Adam to Lion no moment is transferred, but
   the parameters are the same.
3. In addition, by overlapping labels, where either schedule does not show its parameters. Plain SGD
   has no moments, so only its label connects it with the optimizer before or after it.
4. A label that is new and has no moments shows nothing at all. If an optimizer around it has kept
   its moments, as in `chain(scale_by_adam(), partition(schedules))`, its parameters have trained.
   Otherwise nothing tells whether they have, and that is an error unless the old counts are 0.

Rules 2 to 4 skip the schedules of other optimizers, so a policy does not take its critic's step.
"""

from collections.abc import Iterable
from typing import NamedTuple

from optax_ema._common.trees import format_path
from optax_ema._common.types import Path
from optax_ema._migrate.leaves import read_count
from optax_ema._migrate.model_changes import ModelChanges
from optax_ema._migrate.plan import Plan, is_any_transferred, old_leaves_of
from optax_ema._migrate.state_names import labels_overlap, states_within_label
from optax_ema._migrate.state_pairing import StatePairer
from optax_ema._state.classes import MOMENTS
from optax_ema._state.inventory import ListedState, StateLeaf
from optax_ema._state.walk import are_in_one_chain, common_prefix_length


class CountedSchedule(NamedTuple):
    """A state that counts steps, with the states that show which parameters it counts them for.

    Attributes:
        state: Holds the count. It is a schedule's, NAdam's, or a wrapper's such as `MultiSteps`.
        parameter_states: Have a leaf for each of those parameters. For plain SGD there are none.
    """

    state: ListedState
    parameter_states: list[ListedState]

    @property
    def label(self) -> Path:
        """The label under which the count lies."""
        return self.state.labels

    @property
    def parameter_leaves(self) -> list[StateLeaf]:
        """The per-parameter leaves of `parameter_states`."""
        return _per_parameter_leaves(self.parameter_states)

    @property
    def shows_all_parameters(self) -> bool:
        """Whether some state under the schedule's very label shows its parameters.

        States in a nested partition may show only some, since another label there may have SGD.
        """
        return any(state.labels == self.label for state in self.parameter_states)

    @property
    def optimizer_state(self) -> ListedState:
        """The first of `parameter_states`, or the schedule's own state if there are none."""
        return self.parameter_states[0] if self.parameter_states else self.state


def schedule_of(state: ListedState, all_states: list[ListedState]) -> CountedSchedule:
    """Returns a state that counts steps, with the nearest states that have per-parameter fields.

    Only those in its own chain and within its label count, and those with moments are preferred.
    """
    if state.has_per_parameter_fields:  # NAdam holds both the count and the moments.
        return CountedSchedule(state, [state])

    candidates = []
    for other in states_within_label(state.labels, all_states):
        if other.is_optimizer and other.has_per_parameter_fields and are_in_one_chain(other, state):
            candidates.append(other)
    with_moments = [other for other in candidates if other.kind.with_role(*MOMENTS)]
    candidates = with_moments or candidates

    closeness = {other: common_prefix_length(other.path, state.path) for other in candidates}
    closest = max(closeness.values(), default=0)
    return CountedSchedule(state, [other for other in candidates if closeness[other] == closest])


class ScheduleHistory:
    """Follows the parameters of new schedules back to the old schedules."""

    def __init__(self, plan: Plan, pairer: StatePairer, changes: ModelChanges) -> None:
        self._plan = plan
        self._pairer = pairer
        self._changes = changes
        old_states = pairer.old_states
        self._old_schedules = [
            schedule_of(state, old_states) for state in old_states if state.schedule_counts
        ]

    def earlier_counts(self, new: CountedSchedule, *, raise_if_unknown: bool) -> list[StateLeaf]:
        """Returns the counts of the old schedules under which the parameters of `new` trained.

        The list is empty if they are new or had no schedule. It may have a count more than once.

        Args:
            new: The new schedule.
            raise_if_unknown: Whether rule 4 raises its error, or else finds nothing.
        """
        same_optimizer = [old for old in self._old_schedules if not self._are_unrelated(new, old)]
        possible = self._possible_under_sgd(new, same_optimizer)  # For rules 3 and 4.

        earlier = self._by_transferred_moments(new) or self._by_paths(new, same_optimizer)
        earlier += [old for old in possible if labels_overlap(old.label, new.label)]
        is_new_label = new.label not in self._pairer.old_labels
        if earlier or new.parameter_states or not is_new_label:
            return _counts_of(earlier)

        # Rule 4: a new label without moments.
        if self._has_transferred_moments_around(new.label):
            return _counts_of(possible)
        if raise_if_unknown and any(read_count(count) != 0 for count in _counts_of(possible)):
            raise ValueError(
                f"The new label {format_path(new.label)} has a schedule but no moments, so it is "
                "not clear whether its parameters have trained. Put a state under that label in "
                "old_state's inner_states: that of the label they come from, or the fresh one."
            )
        return []

    def _are_unrelated(self, new: CountedSchedule, old: CountedSchedule) -> bool:
        """Returns whether names put both the counts and their moments in different optimizers."""
        differ = self._pairer.names.are_of_different_optimizers
        return differ(new.state, old.state) and differ(new.optimizer_state, old.optimizer_state)

    def _by_transferred_moments(self, new: CountedSchedule) -> list[CountedSchedule]:
        """Returns the old schedules whose moments are transferred to those of `new` (rule 1)."""
        donors = {leaf.state for leaf in old_leaves_of(new.parameter_leaves, self._plan)}
        return [old for old in self._old_schedules if donors.intersection(old.parameter_states)]

    def _by_paths(
        self, new: CountedSchedule, candidates: list[CountedSchedule]
    ) -> list[CountedSchedule]:
        """Returns the candidates that show some of the same parameters as `new` (rule 2)."""
        ids = self._changes.parameter_ids
        new_parameters = ids(new.parameter_leaves)
        return [old for old in candidates if new_parameters & ids(old.parameter_leaves)]

    def _possible_under_sgd(
        self, new: CountedSchedule, candidates: list[CountedSchedule]
    ) -> list[CountedSchedule]:
        """Returns the candidates that may share parameters with `new`, although no moments show it.

        That happens in two ways. The old schedule was plain SGD's, so it may have had any
        parameter. Or the new one is, so it may have any that no other new label accounts for.
        Labels are not compared here: rule 3 does that, and rule 4 does not.
        """
        possible = [old for old in candidates if not old.shows_all_parameters]
        if new.shows_all_parameters:
            return possible

        # The new schedule may have any old parameter that has not turned up under another label.
        ids = self._changes.parameter_ids
        new_states = self._pairer.new_states
        elsewhere = [state for state in new_states if not labels_overlap(state.labels, new.label)]
        accounted_for = ids(_per_parameter_leaves(elsewhere))
        return possible + [old for old in candidates if ids(old.parameter_leaves) - accounted_for]

    def _has_transferred_moments_around(self, label: Path) -> bool:
        """Returns whether a new state whose label overlaps with this one gets old moments."""
        around = [state for state in self._pairer.new_states if labels_overlap(state.labels, label)]
        return any(is_any_transferred(state.moments, self._plan) for state in around)


def _per_parameter_leaves(states: Iterable[ListedState]) -> list[StateLeaf]:
    """Returns the per-parameter leaves of optimizer states, which excludes the model's weights."""
    leaves = []
    for state in states:
        if state.is_optimizer:
            leaves += state.per_parameter
    return leaves


def _counts_of(schedules: Iterable[CountedSchedule]) -> list[StateLeaf]:
    counts = []
    for schedule in schedules:
        counts += schedule.state.schedule_counts
    return counts
