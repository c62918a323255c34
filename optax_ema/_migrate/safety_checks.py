"""Errors for a migration after which the run would resume wrongly, with nothing to show it.

Each function gives the change that it guards against. The check on weight averages is in
`weight_averages`, and an error about an unclear choice is raised where that choice is made.
"""

import glob

import jax

from optax_ema._common.messages import short_list
from optax_ema._common.trees import describe_contents, format_path
from optax_ema._common.types import OptState
from optax_ema._migrate.leaves import has_per_leaf_counts, is_flattened, planned_step_count
from optax_ema._migrate.model_changes import ModelChanges
from optax_ema._migrate.plan import Plan, is_any_transferred, old_leaves_of
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory


def check_has_values(argument: str, side: Inventory) -> None:
    """Raises an error if the argument of this name is a template, as `jax.eval_shape` makes."""
    for leaf in side.leaves:
        first_array = jax.tree.leaves(leaf.value)[0]  # A quantized leaf has two.
        if isinstance(first_array, jax.ShapeDtypeStruct):
            raise TypeError(
                f"{argument} has no values, only {leaf.value!r} at {str(leaf)!r}. Call migrate "
                "on the result of tx.init(params) for real parameters."
            )


def nothing_fits_error(opt_state: OptState, old_state: OptState) -> ValueError:
    """Returns the error for an empty plan, as when all paths have changed without `rename`."""
    return ValueError(
        f"Nothing in old_state fits opt_state. The old one holds {describe_contents(old_state)}, "
        f"and the new one {describe_contents(opt_state)}. If paths have changed, pass rename= or "
        "stacked=, and if shapes have, resize=. To start afresh, use opt_state as it is."
    )


def check_flattened_not_reordered(plan: Plan, changes: ModelChanges) -> None:
    """Raises an error if a state under `optax.flatten` is transferred while parameters move.

    Renaming `a` to `c` puts it after `b`. The vector keeps its length and so still fits, but each
    parameter would get the other's moments.
    """
    vectors = [leaf for leaf in plan if leaf.is_per_parameter and is_flattened(leaf)]
    if not vectors:
        return
    if changes.may_reorder or any(transfer.stack_axes for transfer in plan.values()):
        raise ValueError(
            f"The state at {format_path(vectors[0].tree_path)} is one vector, as optax.flatten "
            "makes, in which rename and stacked cannot move the leaves. Leave it out of "
            "old_state, so that it starts afresh."
        )


def check_no_weights_lost(
    plan: Plan, new: Inventory, old: Inventory, changes: ModelChanges
) -> None:
    """Raises an error if a trained weight is left behind without the user's consent.

    An embedding that has grown without `resize` would otherwise go back to its random values.
    """
    if not new.weights:  # Only the optimizer's state is being taken out of a whole checkpoint.
        return
    accounted_for = set(old_leaves_of(new.leaves, plan)) | changes.may_be_lost
    lost = [str(leaf) for leaf in old.weights if leaf not in accounted_for]
    if lost:
        raise ValueError(
            f"These weights of old_state would be lost: {short_list(map(repr, lost))}. If their "
            "shapes have changed, pass resize=, and if their paths have, rename= or stacked=. To "
            f"leave them behind, name them, as in drop={glob.escape(lost[0])!r}."
        )


def check_no_fresh_moments_under_old_count(plan: Plan, new: Inventory) -> None:
    """Raises an error if a second moment would start at zero in a state whose count resumes.

    Bias correction depends on the count. A new head under Adam's old count would get almost none,
    and its first steps would be several times too large.
    """
    for state in new.states:
        second_moments = state.with_role(Role.SECOND_MOMENT, Role.FACTOR)
        fresh = [leaf for leaf in second_moments if leaf not in plan and leaf.has_floats]
        if not fresh or has_per_leaf_counts(state):
            continue
        steps = planned_step_count(state, plan)
        if steps == 0:
            continue
        if is_any_transferred(state.per_parameter, plan):
            remedy = "give the new parameters a label of their own in optax.partition"
        else:  # The count is an old schedule's, as after a change from SGD to NAdam.
            remedy = "start the schedule again, by leaving the old optimizer out of old_state"
        raise ValueError(
            f"The moments of {format_path(fresh[0].name)} would start at zero under a count of "
            f"{steps}, which gives them no bias correction, so their first steps would overshoot. "
            f"Use optax_ema.nadam with per_leaf_count=True, or {remedy}."
        )
