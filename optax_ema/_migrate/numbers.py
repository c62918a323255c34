"""Where a state's counters and other shared numbers come from: the states that gave its leaves."""

import jax.numpy as jnp
import numpy as np

from optax_ema._common.checks import is_traced
from optax_ema._common.dtypes import dtype_of, is_float
from optax_ema._common.trees import format_path
from optax_ema._migrate.matching import Source, Sources, are_alike, shape_of
from optax_ema._state.classes import COUNTERS, SHARED_FORM, Role
from optax_ema._state.inventory import ListedState, StateLeaf


def shared_sources(state: ListedState, old_parts: list[ListedState], sources: Sources) -> Sources:
    """`sources` has those of the state's per-parameter leaves. If it has none, all stays fresh."""
    carried = {leaf: sources[leaf].leaves for leaf in state.per_parameter if leaf in sources}
    if state.per_parameter and not carried:
        return {}
    donors = (
        list(dict.fromkeys(old.state for olds in carried.values() for old in olds)) or old_parts
    )
    donors = sorted(donors, key=lambda donor: donor.labels != state.labels)
    found = _leafwise(state, carried)
    for (field, path), new in state.leaves.items():
        if not new.is_per_parameter and new.role not in (Role.PER_LEAF_SCALAR, Role.OPTION):
            olds = [x for donor in donors if (x := donor.get(field, path)) and _fits(x, new)]
            found[new] = olds + found.get(new, [])
    return {new: Source(_agreeing(new, olds)) for new, olds in found.items() if olds}


def count_of(leaf: StateLeaf) -> int:
    """Under `vmap` or `pmap`, the largest."""
    if is_traced(leaf.value):
        raise TypeError(
            f"This migration depends on the count at {format_path(leaf.tree_path)}, whose value jit hides. "
            "Call migrate outside jit."
        )
    return int(np.max(np.asarray(leaf.value)))


def _fits(old: StateLeaf, new: StateLeaf) -> bool:
    return old.role is not Role.OPTION and are_alike(old, new) and shape_of(old) == shape_of(new)


def _leafwise(
    state: ListedState, carried: dict[StateLeaf, list[StateLeaf]]
) -> dict[StateLeaf, list[StateLeaf]]:
    """Each carried moment brings its count and its product, if either side keeps them by leaf."""
    found: dict[StateLeaf, list[StateLeaf]] = {}
    moments = [
        (new, old) for new, olds in carried.items() if new.role is Role.MOMENT for old in olds
    ]
    for own, shared in SHARED_FORM.items() if state.kind.family == "Adam" else ():
        for new, old in moments:
            # Adam has no product, so its count stands in for one.
            source = old.state.get(own, old.path) or old.state.get(shared) or old.state.get("count")
            target = state.get(own, new.path) or (is_float(new.value) and state.get(shared))
            if source and target and {source.field, target.field} != {shared}:
                found.setdefault(target, []).append(source)
    return {new: list(dict.fromkeys(olds)) for new, olds in found.items()}


def _agreeing(new: StateLeaf, olds: list[StateLeaf]) -> list[StateLeaf]:
    """The old leaves, led by the one that gives the value. Unequal counts do not make one."""
    is_count = new.role in {*COUNTERS, Role.PER_LEAF_SCALAR} or not np.ndim(new.value)
    if len(olds) < 2 or not is_count or not jnp.issubdtype(dtype_of(new.value), jnp.integer):
        return olds
    latest_first = sorted(olds, key=lambda old: -count_of(old))
    is_by_leaf = new.role is Role.COUNTER and new.state.kind.with_role(Role.PER_LEAF_SCALAR)
    if is_by_leaf or new.role is Role.STEP:  # It corrects no bias.
        return latest_first
    counts = {str(np.asarray(old.value).tolist()): old for old in olds}
    if len(counts) == 1:
        return olds
    listed = ", ".join(f"{count} at {format_path(old.tree_path)}" for count, old in counts.items())
    if new.role is Role.PER_LEAF_SCALAR:
        raise ValueError(
            f"The stack {format_path(new.name)} has one count, but its layers have several: {listed}. "
            "Keep the layers that started late in a stack of their own, or start the stack afresh."
        )
    remedy = ", or use per_leaf_count=True" * new.state.kind.name.startswith("NAdam")
    raise ValueError(
        f"opt_state has one {new.field} where old_state has several: {listed}. Keep those "
        f"parameters under separate labels of optax.partition{remedy}. Layers that go into one "
        "stack need equal counts."
    )
