"""Plans the count of each schedule, so that it resumes at the step that its parameters reached.

Pairing states is not enough for that. A schedule that moves into `inject_hyperparams` or into
`oe.nadam` keeps its count in another class of state, which does not pair with the old one. So each
such count has two kinds of candidates:

- Its *paired* counts, which `shared_leaves` took from the old state of the same class.
- Its *earlier* counts, of the old schedules under which its parameters trained, whatever their
  class. `schedule_history` finds them.

How it chooses between them depends on what holds the count:

1. A wrapper's step, such as that of `MultiSteps`, sets no learning rate. It keeps its paired count.
   If the wrapper is new, it takes the highest earlier count.
2. An optimizer that reads a schedule at its own count, as NAdam does, may have taken over a
   separate schedule. From `optax.adamw(schedule)` to `oe.nadamw(schedule)`, Adam's count and the
   schedule's become one, so they must agree, unless each leaf has a count of its own.
3. A *separate* schedule, which has a state of its own, keeps its paired count if that is of the
   label which its parameters come from. Otherwise, as when it is new or the labels have changed, it
   takes the earlier counts, which must agree.

Counts that do not agree are an error, unless the user has set the new count to a step other than 0.
"""

import numpy as np

from optax_ema._common.trees import format_path
from optax_ema._migrate.leaves import has_per_leaf_counts, read_count
from optax_ema._migrate.model_changes import ModelChanges
from optax_ema._migrate.plan import Plan, Transfer, old_leaves_of
from optax_ema._migrate.schedule_history import CountedSchedule, ScheduleHistory, schedule_of
from optax_ema._migrate.state_names import labels_overlap
from optax_ema._migrate.state_pairing import StatePairer
from optax_ema._state.classes import Role
from optax_ema._state.inventory import StateLeaf


def replan_schedule_counts(plan: Plan, pairer: StatePairer, changes: ModelChanges) -> Plan:
    """Returns a copy of the plan, with each schedule count and wrapper's step chosen anew."""
    chooser = _CountChooser(plan, ScheduleHistory(plan, pairer, changes))
    revised = dict(plan)
    for state in pairer.new_states:
        for count in state.schedule_counts + state.with_role(Role.STEP):
            old_counts = chooser.choose(count, schedule_of(state, pairer.new_states))
            revised.pop(count, None)
            if old_counts:
                revised[count] = Transfer(old_counts)
    return revised


class _CountChooser:
    """Chooses the old counts for a new one, given the plan of the paired states.

    Each choice is a list of old counts, of which the first gives the value. If it is empty, the new
    count keeps its fresh value.
    """

    def __init__(self, plan: Plan, history: ScheduleHistory) -> None:
        self._plan = plan
        self._history = history
        self._paired_separate_counts = [leaf for leaf in plan if _is_separate_schedule_count(leaf)]

    def choose(self, count: StateLeaf, schedule: CountedSchedule) -> list[StateLeaf]:
        """Returns the old counts for `count`, which is a leaf of `schedule.state`."""
        paired = old_leaves_of([count], self._plan)
        if schedule.parameter_states and not schedule.parameter_leaves:
            return paired  # No parameter has this label, so there is none to follow back.
        if count.role is Role.STEP:
            return self._for_wrapper(schedule, paired)
        if count.state.has_per_parameter_fields:
            return self._for_optimizer(count, schedule, paired)
        return self._for_separate_schedule(count, schedule, paired)

    def _for_wrapper(self, schedule: CountedSchedule, paired: list[StateLeaf]) -> list[StateLeaf]:
        """Returns the old count for a wrapper's step (rule 1)."""
        if paired:
            return paired
        earlier = self._history.earlier_counts(schedule, raise_if_unknown=False)
        if len(earlier) <= 1:  # No count is read, so this works under jit.
            return earlier
        highest = sorted(earlier, key=read_count)[-1]
        return [highest]

    def _for_optimizer(
        self, count: StateLeaf, schedule: CountedSchedule, paired: list[StateLeaf]
    ) -> list[StateLeaf]:
        """Returns the old counts for an optimizer that reads a schedule at its count (rule 2)."""
        earlier = self._history.earlier_counts(schedule, raise_if_unknown=True)
        # An old schedule that is still there, as the second of chain(nadam, scale_by_schedule) may
        # be, has not been taken over.
        still_separate = self._old_counts_still_separate(schedule)
        taken_over = [
            old for old in earlier if _is_separate_schedule_count(old) and old not in still_separate
        ]

        must_agree = paired + taken_over
        if has_per_leaf_counts(count.state):
            # Only schedules read this count. So a schedule that began at step 7 can resume at 2,
            # although the old Adam's count is 9.
            must_agree = [old for old in must_agree if old.is_schedule_count]
        return _agreeing_counts(count, must_agree, also_consumed=paired)

    def _old_counts_still_separate(self, schedule: CountedSchedule) -> set[StateLeaf]:
        """Returns the old counts that are paired with separate new schedules around this one."""
        counts = self._paired_separate_counts
        around = [count for count in counts if labels_overlap(count.state.labels, schedule.label)]
        return set(old_leaves_of(around, self._plan))

    def _for_separate_schedule(
        self, count: StateLeaf, schedule: CountedSchedule, paired: list[StateLeaf]
    ) -> list[StateLeaf]:
        """Returns the old counts for a schedule that has a state of its own (rule 3)."""
        earlier = self._history.earlier_counts(schedule, raise_if_unknown=True)
        if _is_pairing_confirmed(schedule, paired, earlier):
            return paired
        return _agreeing_counts(count, _closest_by_name(count, earlier), also_consumed=[])


def _is_separate_schedule_count(leaf: StateLeaf) -> bool:
    """Returns whether a leaf is a schedule count in a state that has no per-parameter fields."""
    return leaf.is_schedule_count and not leaf.state.has_per_parameter_fields


def _is_pairing_confirmed(
    schedule: CountedSchedule, paired: list[StateLeaf], earlier: list[StateLeaf]
) -> bool:
    """Returns whether the paired counts cover the label of every earlier count.

    If they do, they are right even where another schedule of that label is at another step. They do
    not if the schedule has gained parameters from a label whose count it is not paired with.
    """
    if schedule.label:
        # A label may have kept its name and be given wholly other parameters.
        paired = [old for old in paired if old in earlier]
    if not paired:
        return False
    paired_labels = [old.state.labels for old in paired]
    for old in earlier:
        if not any(labels_overlap(old.state.labels, label) for label in paired_labels):
            return False
    return True


def _closest_by_name(new: StateLeaf, old_counts: list[StateLeaf]) -> list[StateLeaf]:
    """Returns the old counts that have the most names in common with `new` on the way to them."""
    new_names = set(new.state.names)
    in_common = {old: len(new_names.intersection(old.state.names)) for old in old_counts}
    most = max(in_common.values(), default=0)
    return [old for old in old_counts if in_common[old] == most]


def _agreeing_counts(
    new: StateLeaf, old_counts: list[StateLeaf], *, also_consumed: list[StateLeaf]
) -> list[StateLeaf]:
    """Returns those of `old_counts` that have the shape of `new`, followed by `also_consumed`.

    If they differ, only the user can choose the step. So it returns nothing if the user has set
    `new`, which then keeps its value, and raises an error otherwise.

    Args:
        new: The new count.
        old_counts: The counts that must be equal.
        also_consumed: Counts that need not be. They give the value if there is no other, and in any
            case are not reported as dropped.
    """
    distinct = dict.fromkeys(old_counts)
    fitting = [old for old in distinct if np.shape(old.value) == np.shape(new.value)]
    if len(fitting) <= 1:  # No count is read, so this works under jit.
        return fitting + also_consumed
    by_step = {read_count(old): old for old in fitting}
    if len(by_step) == 1:
        return fitting + also_consumed

    is_set_by_user = read_count(new) != 0
    if is_set_by_user:
        return []
    examples = [f"{step} at {format_path(old.tree_path)}" for step, old in by_step.items()]
    raise ValueError(
        f"The count at {format_path(new.tree_path)} could resume from several old ones: "
        f"{examples[0]} and {examples[1]}. Keep a label for each, or first set this count in "
        "opt_state to the step that you mean."
    )
