"""Plans the leaves that belong to a state as a whole, such as its count.

1. Shared leaves come from the old states that gave the state its per-parameter leaves. If none gave
   any, they stay fresh too, so a label that was frozen in the old run starts at a count of 0.
2. Options, such as the constants under `inject_hyperparams`, keep their new values.
3. With `per_leaf_count=True`, NAdam keeps `count` and `mu_product` for each parameter, as
   `leaf_count` and `leaf_mu_product`. These are not matched by path but follow the moments, so the
   option can be switched on or off, and Adam can become NAdam.
4. If several old counts go into one new count, as when two labels are merged, they must be equal,
   because bias correction depends on them. A count that corrects no bias takes the highest.

Afterwards, `schedule_counts` revises the choice for the counts that schedules read.
"""

import collections

import jax.numpy as jnp
import numpy as np

from optax_ema._common.dtypes import dtype_of, is_float
from optax_ema._common.trees import format_path
from optax_ema._migrate.leaves import (
    has_per_leaf_counts,
    have_compatible_dtypes,
    is_nadam,
    read_count,
    read_count_array,
    shape_of,
)
from optax_ema._migrate.plan import Plan, Transfer, old_leaves_of
from optax_ema._migrate.state_pairing import StateGroup
from optax_ema._state.classes import COUNTERS, SHARED_FIELD_OF, Role
from optax_ema._state.inventory import ListedState, StateLeaf


def plan_shared_leaves(state: ListedState, old_group: StateGroup, plan: Plan) -> Plan:
    """Returns the transfers for a new state's shared leaves, and for NAdam's per-leaf scalars.

    Args:
        state: The new state.
        old_group: The old states that its group is paired with.
        plan: Has the state's per-parameter leaves already.
    """
    donors = _donor_states(state, old_group, plan)
    if not donors:
        return {}

    candidates = _scalars_that_follow_moments(state, plan)
    for leaf in state.leaves.values():
        if leaf.is_per_parameter or leaf.role in (Role.PER_LEAF_SCALAR, Role.OPTION):
            continue
        candidates[leaf] = _same_leaf_in(donors, leaf) + candidates.get(leaf, [])

    transfers = {}
    for leaf, old_leaves in candidates.items():
        if old_leaves:
            transfers[leaf] = _merge(leaf, old_leaves)
    return transfers


def _donor_states(state: ListedState, old_group: StateGroup, plan: Plan) -> list[ListedState]:
    """Returns the old states that give the shared leaves (rule 1), with the same label's first."""
    donors = old_group
    if state.per_parameter:
        old_leaves = old_leaves_of(state.per_parameter, plan)
        donors = list(dict.fromkeys(leaf.state for leaf in old_leaves))
    same_label = [donor for donor in donors if donor.labels == state.labels]
    other_labels = [donor for donor in donors if donor.labels != state.labels]
    return same_label + other_labels


def _same_leaf_in(donors: list[ListedState], new: StateLeaf) -> list[StateLeaf]:
    """Returns each donor's leaf at the same field and path as `new`, where it fits."""
    old_leaves = []
    for donor in donors:
        old = donor.get(new.field, new.path)
        if old is None or old.role is Role.OPTION:
            continue
        if have_compatible_dtypes(old, new) and shape_of(old) == shape_of(new):
            old_leaves.append(old)
    return old_leaves


def _scalars_that_follow_moments(
    state: ListedState, plan: Plan
) -> dict[StateLeaf, list[StateLeaf]]:
    """Returns the old counts and products that come with the transferred moments (rule 3).

    The keys are the new leaves that they go into. A shared leaf that goes into the same shared leaf
    is left out, because rule 1 covers it.
    """
    if state.kind.family != "Adam":
        return {}
    moments = [leaf for leaf in state.per_parameter if leaf.role is Role.MOMENT and leaf in plan]
    candidates = collections.defaultdict(list)
    for per_leaf_field, shared_field in SHARED_FIELD_OF.items():
        for moment in moments:
            new = _new_scalar_for(moment, per_leaf_field, shared_field)
            if new is None:
                continue
            for old_moment in plan[moment].old_leaves:
                old = _old_scalar_for(old_moment, per_leaf_field, shared_field)
                if old is None:
                    continue
                is_shared_on_both_sides = old.field == shared_field and new.field == shared_field
                if not is_shared_on_both_sides:
                    candidates[new].append(old)
    return {new: list(dict.fromkeys(old_leaves)) for new, old_leaves in candidates.items()}


def _new_scalar_for(moment: StateLeaf, per_leaf_field: str, shared_field: str) -> StateLeaf | None:
    """Returns the count or the product that a new moment is stepped with, its own or shared."""
    own = moment.state.get(per_leaf_field, moment.path)
    if own is not None:
        return own
    if not is_float(moment.value):
        # An integer leaf does not train, so its own count need not agree with the others.
        return None
    return moment.state.get(shared_field)


def _old_scalar_for(moment: StateLeaf, per_leaf_field: str, shared_field: str) -> StateLeaf | None:
    """Returns the count or the product that an old moment was stepped with.

    Adam has no `mu_product`, so its count stands in, and `filling` makes a product from that.
    """
    state = moment.state
    return state.get(per_leaf_field, moment.path) or state.get(shared_field) or state.get("count")


def _merge(new: StateLeaf, old_leaves: list[StateLeaf]) -> Transfer:
    """Returns the transfer of one or more old leaves into one new leaf (rule 4)."""
    if len(old_leaves) == 1 or not _is_count(new):
        return Transfer(old_leaves)
    if _corrects_no_bias(new):
        return Transfer(sorted(old_leaves, key=read_count, reverse=True))
    _check_counts_equal(new, old_leaves)
    return Transfer(old_leaves)


def _is_count(leaf: StateLeaf) -> bool:
    """Returns whether a leaf is an integer scalar, or a counter to which `vmap` has given axes."""
    has_role_of_count = leaf.role in COUNTERS or leaf.role is Role.PER_LEAF_SCALAR
    if not has_role_of_count and np.ndim(leaf.value) > 0:
        return False
    return jnp.issubdtype(dtype_of(leaf.value), jnp.integer)


def _corrects_no_bias(count: StateLeaf) -> bool:
    """Returns whether a count is a wrapper's, or the shared one beside per-leaf counts."""
    if count.role is Role.STEP:
        return True
    return count.role is Role.COUNTER and has_per_leaf_counts(count.state)


def _check_counts_equal(new: StateLeaf, old_leaves: list[StateLeaf]) -> None:
    """Raises an error if the old counts that go into `new` differ."""
    by_count = {str(read_count_array(old).tolist()): old for old in old_leaves}
    if len(by_count) == 1:
        return
    listed = ", ".join(f"{n} at {format_path(old.tree_path)}" for n, old in by_count.items())
    if new.role is Role.PER_LEAF_SCALAR:
        raise ValueError(
            f"The stack {format_path(new.name)} has one count, but its layers have several: "
            f"{listed}. Keep the layers that started late in a stack of their own, or start the "
            "stack afresh."
        )
    remedy = "Keep those parameters under separate labels of optax.partition"
    if is_nadam(new.state):
        remedy += ", or use per_leaf_count=True"
    raise ValueError(
        f"opt_state has one {new.field} where old_state has several: {listed}. {remedy}. Layers "
        "that go into one stack need equal counts."
    )
