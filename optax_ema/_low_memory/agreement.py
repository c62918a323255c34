"""Whether an optimizer, its state and a step's arguments are what `low_memory` can take."""

import warnings
from collections.abc import Collection, Container, Mapping

import numpy as np

from optax_ema import _storage as storage
from optax_ema._base import disagreement
from optax_ema._base.dtypes import BFLOAT16, dtype_of, is_real
from optax_ema._base.trees import Leaves, is_vector, show
from optax_ema._base.types import Leaf, Path
from optax_ema._low_memory.moments import IS_SIGNED, Narrowing
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, StateLeaf

_AFTER = (
    "which would see float32 weights. Put it after: "
    "optax.chain(low_memory(optimizer), stochastic_rounding(), ema())"
)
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
        if state.kind.family == "NAdam" and BFLOAT16 in {x.value.dtype for x in state.moments}:
            raise ValueError(
                "The nadam inside low_memory has a state_dtype of its own, so its moments would be "
                "rounded twice. Leave that out, and give it to low_memory alone."
            )


def check_fields(inventory: Inventory, fields: Mapping[str, bool]) -> None:
    states = [state for state in inventory.states if state.path]
    names = {field for s in states for field in s.kind.fields if field not in s.nesting}
    if unknown := sorted(fields.keys() - names):
        raise ValueError(
            f"fields names {unknown}, but no NamedTuple in tx's state has such a field of arrays. "
            f"Choose from {sorted(names)}."
        )


def check_maskable(moments: Collection[StateLeaf], params: Container[Path]) -> None:
    if leaf := next((leaf for leaf in moments if leaf.path not in params), None):
        raise ValueError(
            f"The moment at {show(leaf.place[1:])} belongs to no one parameter, as under "
            "optax.flatten, so mask cannot choose it. Leave mask out."
        )


def warn_of_no_saving(inventory: Inventory, params: Collection[Leaf]) -> None:
    """For a state with no moment to narrow, if it holds something as large."""
    shapes = {*map(np.shape, params), (sum(map(np.size, params)),)}
    for leaf in (x for x in inventory.leaves if x.is_per_parameter and is_real(x.value)):
        kind = leaf.state.kind
        is_moment = leaf.role in (*IS_SIGNED, None) and not kind.with_role(Role.FACTOR)
        if is_moment and np.shape(leaf.value) in shapes:
            remedy = (
                'Rounding spoils them, so do not name them in fields. Pass state_dtype="float32".'
                if kind.name in _HARMED
                else 'To narrow them, name each in fields, as "signed" or "nonnegative".'
            )
            warnings.warn(
                f"low_memory saves no memory: it does not narrow the arrays of {kind.name}, such "
                f"as {show(leaf.place[1:])}. {remedy}",
                stacklevel=2,
            )
            return


def warn_of_other_formats(moments: Collection[StateLeaf], narrowing: Narrowing) -> None:
    for leaf in moments:
        may_be_masked = narrowing.mask is not None and not storage.is_rounded(leaf.value)
        if not may_be_masked and not narrowing.format.may_have_made(leaf.value):
            name = "in 8 bits" if storage.is_coded(leaf.value) else dtype_of(leaf.value)
            disagreement.warn(
                f"The state is {name} at {show(leaf.place[1:])}, and stays so, but low_memory has "
                f"state_dtype={narrowing.format.dtype}."
            )
            return


def check_fit(moments: Collection[StateLeaf], grads: Leaves, params: Leaves) -> None:
    """Names the leaf at which a step has failed or broadcast, if the cause is a misfit."""
    for state, field in dict.fromkeys((leaf.state, leaf.field) for leaf in moments):
        if not is_vector(tree := state.field(field)):  # As optax.flatten makes.
            stored = storage.HeldLeaves(tree)
            stored.match(grads, "updates", optional=True)
            stored.match(params, "params", optional=True)
