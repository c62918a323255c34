"""Decides what becomes of a weight average, such as an EMA, that has new leaves or new rows.

An average has one count, which sets its decay. A head that joins a uniform mean after 100,000 steps
counts as having had its initial value for all of them, and stays near that value for long.

1. With `restart_average=True`, such an average restarts as a whole, under all its labels.
2. With `restart_average=None`, it is an error if the average is more than 100 steps old.
3. A leaf that the average had only masked out joins it without that error.
4. Whatever the argument is, if one power-function EMA starts afresh, all of them do. Their
   snapshots can be mixed only if they count from the same step.
"""

from optax_ema._common.trees import empty_nodes, format_path, is_masked, is_under
from optax_ema._common.types import Path, Shape
from optax_ema._migrate.leaves import planned_step_count, shape_of
from optax_ema._migrate.model_changes import ModelChanges
from optax_ema._migrate.plan import Plan, is_any_transferred
from optax_ema._migrate.state_pairing import StateGroup, StatePairer
from optax_ema._state.classes import Role
from optax_ema._state.inventory import ListedState, StateLeaf

# An average's state does not show its stride, so only its age can tell that it is slow to move.
_MAX_STEPS_TO_JOIN = 100


def restart_those_with_new_values(plan: Plan, pairer: StatePairer) -> Plan:
    """Returns the plan without the averages that have new leaves or rows (rule 1)."""
    restarted = set()
    for new_group, _ in pairer.pair_states_with_parameters():
        if _leaves_with_new_values(new_group, plan):
            restarted.update(new_group)
    return _without_states(plan, restarted)


def restart_power_emas_together(plan: Plan, pairer: StatePairer) -> Plan:
    """Returns the plan without any power-function EMA, if one of them starts afresh (rule 4)."""
    power_emas = {state for state in pairer.new_states if state.is_power_ema}
    non_empty = [state for state in power_emas if state.per_parameter]
    if all(is_any_transferred(state.per_parameter, plan) for state in non_empty):
        return plan
    return _without_states(plan, power_emas)


def check_no_new_values_in_old_average(
    plan: Plan, pairer: StatePairer, changes: ModelChanges
) -> None:
    """Raises an error if a new leaf or new rows would join an old average (rules 2 and 3)."""
    for new_group, old_group in pairer.pair_states_with_parameters():
        joining = _leaves_with_new_values(new_group, plan)
        if not joining:
            continue
        masked_paths = _masked_paths(old_group, changes)
        # NNX keeps no record of a mask. But a parameter that has trained was there all along.
        trained = _trained_parameters(plan, changes)
        for leaf in joining:
            path = changes.paths[leaf]
            was_masked = is_under(path, masked_paths) or (path, shape_of(leaf)) in trained
            has_new_rows = leaf in plan and plan[leaf].has_grown
            if has_new_rows or not was_masked:
                _check_is_young(leaf, plan)


def _check_is_young(leaf: StateLeaf, plan: Plan) -> None:
    """Raises an error if the average that holds this leaf is too old for it to join."""
    steps = planned_step_count(leaf.state, plan)
    if steps > _MAX_STEPS_TO_JOIN:
        raise ValueError(
            f"The new values of {format_path(leaf.name)} would join a weight average of {steps} "
            "steps, and stay near their initial values for long. Pass restart_average=True to "
            "restart that average, as a new head needs, or False to let them join, as is right "
            "for weights that were only frozen."
        )


def _leaves_with_new_values(group: StateGroup, plan: Plan) -> list[StateLeaf]:
    """Returns the averaged leaves of a group that are new or have new rows."""
    leaves = []
    for state in group:
        for leaf in state.with_role(Role.AVERAGE):
            if leaf.has_floats and (leaf not in plan or plan[leaf].has_grown):
                leaves.append(leaf)
    return leaves


def _masked_paths(old_group: StateGroup, changes: ModelChanges) -> set[Path]:
    """Returns the paths, after `rename`, at which the old average has masked a subtree out."""
    masked_paths = set()
    for state in old_group:
        for field in state.kind.with_role(Role.AVERAGE):
            for path, node in empty_nodes(state.field(field)).items():
                new_paths = changes.rename_path(path)
                # A checkpoint does not tell a `MaskedNode` from a None, which is no parameter.
                if is_masked(node) or not state.is_live:
                    masked_paths.update(new_paths)
    return masked_paths


def _trained_parameters(plan: Plan, changes: ModelChanges) -> set[tuple[Path, Shape]]:
    """Returns the path and shape of each parameter for which some state keeps a whole old leaf."""
    trained = set()
    for leaf, transfer in plan.items():
        if leaf.is_per_parameter and leaf.state.is_optimizer and not transfer.has_grown:
            trained.add((changes.paths[leaf], shape_of(leaf)))
    return trained


def _without_states(plan: Plan, states: set[ListedState]) -> Plan:
    """Returns the plan without the leaves of these states, which therefore start afresh."""
    return {leaf: transfer for leaf, transfer in plan.items() if leaf.state not in states}
