"""Whether an optimizer, its state and a step's arguments are what `low_memory` can take."""

from collections.abc import Collection, Container, Mapping

import numpy as np

from optax_ema._common import storage
from optax_ema._common.dtypes import dtype_of, is_half, is_real_float
from optax_ema._common.messages import warn, with_migrate_advice
from optax_ema._common.trees import Leaves, format_path, is_vector
from optax_ema._common.types import Leaf, Path
from optax_ema._low_memory.moments import IS_SIGNED, Narrowing
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, StateLeaf

_AFTER = "which would see float32 weights. Put it after: optax.chain(low_memory(optimizer), ema())"
_MISPLACED = {
    "ParamsEmaState": f"an average, {_AFTER}",
    "StochasticRoundingState": f"stochastic_rounding, {_AFTER}",
    "LowMemoryState": "another low_memory. Keep only one of the two",
}
# Rounding makes centred RMSProp's nu - mu**2 negative, and AMSGrad's maximum ratchets on the noise.
_HARMED = {"ScaleByAmsgradState", "ScaleByRStdDevState", "ScaleByRStdDevWithCountState"}


def check_nesting(inventory: Inventory) -> None:
    for state in (state for state in inventory.states if state.path and state.kind.is_known):
        if fault := _MISPLACED.get(state.kind.name):
            raise ValueError(f"The tx inside low_memory holds {fault}.")


def check_unrounded(moments: Collection[StateLeaf], wide: Leaves) -> None:
    """`wide` is the state as the optimizer inside has made it."""
    if leaf := next((leaf for leaf in moments if is_half(wide[leaf.tree_path])), None):
        raise ValueError(
            f"The optimizer inside low_memory rounds {format_path(leaf.tree_path[1:])} to "
            f"{wide[leaf.tree_path].dtype} itself, which stalls it or rounds it twice. Leave out its "
            "mu_dtype, accumulator_dtype or state_dtype, and give it to low_memory alone."
        )


def check_unharmed(inventory: Inventory, params: Mapping[Path, Leaf]) -> None:
    """Refuses the optimizers in which the noise of rounding does not average out."""
    halves = {path for path, param in params.items() if is_half(param)}
    for leaf in inventory.leaves:
        name = leaf.state.kind.name
        if name == "ScaleByBeliefState" and storage.is_quantized(leaf.value):
            raise ValueError(
                "AdaBelief would take the noise of 8 bits for that of the gradients, and shorten "
                'its steps. Pass low_memory "bfloat16", and migrate a stored state to that.'
            )
        # Under optax.flatten, one leaf with no path stands for all the parameters.
        is_of_half = leaf.path in halves or (bool(halves) and not leaf.path)
        if name == "ScheduleFreeState" and leaf.role is Role.AVERAGE and is_of_half:
            raise ValueError(
                "Schedule-Free keeps its average in the weights, where the noise of half precision "
                "never fades. Keep the weights in float32, or use primal_averaging(presets.swa())."
            )


def check_fields(inventory: Inventory, fields: Mapping[str, bool]) -> None:
    states = [state for state in inventory.states if state.path]
    names = {field for s in states for field in s.kind.fields if field not in s.inner_fields}
    if unknown := sorted(fields.keys() - names):
        raise ValueError(
            f"fields names {unknown}, but no NamedTuple in tx's state has such a field of arrays. "
            f"Choose from {sorted(names)}."
        )


def check_maskable(moments: Collection[StateLeaf], params: Container[Path]) -> None:
    if leaf := next((leaf for leaf in moments if leaf.path not in params), None):
        raise ValueError(
            f"The moment at {format_path(leaf.tree_path[1:])} belongs to no one parameter, as under "
            "optax.flatten, so mask cannot choose it. Leave mask out."
        )


def warn_of_no_saving(inventory: Inventory, params: Collection[Leaf]) -> None:
    """For a state with no moment to narrow, if it holds something as large."""
    shapes = {*map(np.shape, params), (sum(map(np.size, params)),)}
    for leaf in (x for x in inventory.leaves if x.is_per_parameter and is_real_float(x.value)):
        kind = leaf.state.kind
        is_moment = leaf.role in (*IS_SIGNED, None) and not kind.with_role(Role.FACTOR)
        if is_moment and np.shape(leaf.value) in shapes:
            remedy = (
                'Rounding spoils them, so do not name them in fields. Pass state_dtype="float32".'
                if kind.name in _HARMED
                else 'To narrow them, name each in fields, as "signed" or "nonnegative".'
            )
            warn(
                f"low_memory saves no memory: it does not narrow the arrays of {kind.name}, such "
                f"as {format_path(leaf.tree_path[1:])}. {remedy}"
            )
            return


def warn_of_other_formats(moments: Collection[StateLeaf], narrowing: Narrowing) -> None:
    for leaf in moments:
        may_be_masked = narrowing.mask is not None and not storage.is_low_precision(leaf.value)
        if not may_be_masked and not narrowing.format.may_have_made(leaf.value):
            name = "in 8 bits" if storage.is_quantized(leaf.value) else dtype_of(leaf.value)
            asked = f"low_memory has state_dtype={narrowing.format.dtype}"
            fault = f"The state is {name} at {format_path(leaf.tree_path[1:])}, and stays so, but {asked}."
            warn(with_migrate_advice(fault))
            return


def check_fit(moments: Collection[StateLeaf], grads: Leaves, params: Leaves) -> None:
    """Names the leaf at which a step has failed or broadcast, if the cause is a misfit."""
    for state, field in dict.fromkeys((leaf.state, leaf.field) for leaf in moments):
        if not is_vector(tree := state.field(field)):  # As optax.flatten makes.
            stored = storage.StoredLeaves(tree)
            stored.match(grads, "updates", optional=True)
            stored.match(params, "params", optional=True)
