"""`migrate`: its stages in order, and its result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from optax_ema._common import checks
from optax_ema._common.types import OptState
from optax_ema._migrate import report, safety_checks, weight_averages
from optax_ema._migrate.filling import fill_state
from optax_ema._migrate.leaf_matching import LeafMatcher
from optax_ema._migrate.model_changes import ModelChanges
from optax_ema._migrate.plan import Plan
from optax_ema._migrate.schedule_counts import replan_schedule_counts
from optax_ema._migrate.shared_leaves import plan_shared_leaves
from optax_ema._migrate.state_pairing import StatePairer
from optax_ema._migrate.weight_copies import plan_weight_copies
from optax_ema._state.inventory import Inventory


class Migration(NamedTuple):
    """The result of `migrate`. A leaf is listed by its field and its path: `"mu/head/kernel"`.

    Where a chain has several states of one kind, the state's name or else its index comes first:
    `"slow/ema_params/head/kernel"`.

    Attributes:
        opt_state: The new state, filled with all of the old one that fits.
        started: The new state's leaves that start afresh: wholly, or where they have grown.
        dropped: The old state's leaves that are left behind: wholly, or where they have shrunk.
    """

    opt_state: OptState
    started: tuple[str, ...]
    dropped: tuple[str, ...]


def migrate(
    opt_state: OptState,
    old_state: OptState,
    *,
    rename: Mapping[str, str | None] | Callable[[str], str | None] | None = None,
    stacked: Mapping[str, int] | None = None,
    resize: str | Iterable[str] = (),
    drop: str | Iterable[str] = (),
    restart_average: bool | None = None,
) -> Migration:
    """Fills a fresh optimizer state with all of an old one that still fits.

    Call it whenever the parameters or the transformation change. It works on any Optax state, and
    on two trees of parameters. States pair by their class, then by any name on the way to them, and
    last by their order. Leaves match by their path and shape, and a leaf without a match keeps its
    fresh value. Schedules resume, and Adam and NAdam take each other's moments. It raises an error
    if weights would be left behind, or if new moments would start under an old count.

    It works under `jit` if you return `opt_state` alone, but raises an error where it would have to
    read a count. Power-function EMAs then pair by name or order instead of by `sigma_rel`. They all
    restart if a pair differs in `sigma_rel` or stride, and `started` does not list them.

    Args:
        opt_state: From the new `tx.init(params)`. The result has its structure, dtypes and
            shardings.
        old_state: Live, or as Orbax or `flax.serialization` restores it without a template.
        rename: Maps old prefixes of parameter paths to new ones, as `{"encoder": "model/encoder"}`.
            Or it is a function that takes the old path and returns the new one. None drops a leaf.
        stacked: Maps the path of a stack of layers to the axis that `scan` runs over, as
            `{"model/layers": 0}`. Its leaves match those under `model/layers/0` or
            `model/layers_0`, and so on. Either side may be the stack. It applies after `rename`.
            Stacks may nest, as `{"layers": 0, "layers/experts": 1}`, and a path may be a glob
            pattern.
        resize: Glob patterns for new paths. If such a leaf's shape has changed, it keeps the
            leading block that both shapes have, such as the old rows of a grown vocabulary.
        drop: Glob patterns for the old paths of weights that may be left behind. One that fits is
            still transferred.
        restart_average: What to do if a weight average has new leaves or rows. True restarts that
            average as a whole, as a new head needs. False lets them join it, which is right for
            weights that were only frozen. None raises an error if it is more than 100 steps old.

    Returns:
        The filled state, with the lists of the leaves that were started and dropped.

    Examples:
        >>> tx = oe.nadam(per_leaf_count=True)
        >>> old = tx.init({"body": 0.0, "head": 0.0})
        >>> state, started, dropped = oe.migrate(tx.init({"body": 0.0, "adapter": 0.0}), old)
        >>> started
        ('leaf_count/adapter', 'leaf_mu_product/adapter', 'mu/adapter', 'nu/adapter')
    """
    # 1. List both sides, and check the arguments against them.
    new = Inventory(opt_state)
    safety_checks.check_has_values("opt_state", new)
    old = Inventory(old_state, like=new)
    safety_checks.check_has_values("old_state", old)
    pairer = StatePairer(new, old)
    changes = ModelChanges(new, old, rename=rename, stacked=stacked, resize=resize, drop=drop)

    # 2. Plan which old leaves give each new leaf its value.
    plan = _plan_paired_states(pairer, LeafMatcher(new, old, changes))
    plan = replan_schedule_counts(plan, pairer, changes)
    if not plan and not changes.drops_everything and (new.leaves or old.leaves):
        raise safety_checks.nothing_fits_error(opt_state, old_state)

    # 3. Take the weight averages that restart out of the plan.
    if restart_average is not None and checks.boolean("restart_average", restart_average):
        plan = weight_averages.restart_those_with_new_values(plan, pairer)
    plan = weight_averages.restart_power_emas_together(plan, pairer)

    # 4. Check that the run can resume from the plan.
    safety_checks.check_flattened_not_reordered(plan, changes)
    safety_checks.check_no_weights_lost(plan, new, old, changes)
    safety_checks.check_no_fresh_moments_under_old_count(plan, new)
    if restart_average is None:
        weight_averages.check_no_new_values_in_old_average(plan, pairer, changes)

    # 5. Make the arrays. A copy of the weights that starts from the migrated ones is still fresh,
    # so the report does not see that part of the plan.
    state = fill_state(new, plan | plan_weight_copies(plan, new))
    return Migration(state, report.list_started(new, plan), report.list_dropped(old, plan))


def _plan_paired_states(pairer: StatePairer, matcher: LeafMatcher) -> Plan:
    """Returns the plan that fills each new state from the old states that it pairs with.

    Per-parameter leaves come first, because the shared leaves follow them: a count is taken from
    whichever old state gave the moments.
    """
    plan: Plan = {}
    for new_group, old_group in pairer.pair_states_with_parameters():
        plan |= matcher.plan_per_parameter_leaves(new_group, old_group)
        for state in new_group:
            plan |= plan_shared_leaves(state, old_group, plan)
    for new_group, old_group in pairer.pair_states_without_parameters(plan):
        for state in new_group:
            plan |= plan_shared_leaves(state, old_group, plan)
    return plan
