"""Which leaves of a state are narrowed, and how the optimizer inside sees the others."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from optax_ema._common import storage
from optax_ema._common.dtypes import is_real_float
from optax_ema._common.trees import is_numeric
from optax_ema._common.types import Leaf, Mask, PyTree, Unchecked
from optax_ema._common.variables import value_of
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, StateLeaf

# Checkpoints hold these classes narrowed and no others, so the list is part of the stored format.
_NARROWED = {
    "MuonState",
    "NAdamLeafState",
    "NAdamState",
    "ScaleByAdamState",
    "ScaleByBeliefState",
    "ScaleByLionState",
    "ScaleByRmsState",
    "ScaleByRmsWithCountState",
    "TraceState",
}
IS_SIGNED = {Role.MOMENT: True, Role.SECOND_MOMENT: False}


class Narrowing(NamedTuple):
    """The options of `low_memory`."""

    format: storage.MomentFormat
    mask: Mask
    fields: Mapping[str, bool]  # Whether each is signed.

    def moments_in(self, inventory: Inventory) -> dict[StateLeaf, bool]:
        """The leaves that `state_dtype` and `mask` are for, and whether each is signed."""
        signs = {leaf: self._sign(leaf) for leaf in inventory.leaves if is_real_float(leaf.value)}
        return {leaf: sign for leaf, sign in signs.items() if sign is not None}

    def _sign(self, leaf: StateLeaf) -> bool | None:
        kind = leaf.state.kind
        if storage.is_quantized(leaf.value):
            return leaf.value.codes.dtype == np.int8
        if kind.is_known and kind.name in _NARROWED and leaf.role in IS_SIGNED:
            return IS_SIGNED[leaf.role]
        return self.fields.get(leaf.field)


def checked_fields(fields: Unchecked) -> dict[str, bool]:
    remedy = 'Map each name to "signed" or "nonnegative", as in {"m": "signed"}.'
    if fields is not None and not isinstance(fields, Mapping):
        raise TypeError(f"fields is {fields!r}, which gives no signs. {remedy}")
    for name, sign in (fields or {}).items():
        if not isinstance(name, str) or sign not in ("signed", "nonnegative"):
            raise ValueError(f"fields has {name!r}: {sign!r}. {remedy}")
    return {name: sign == "signed" for name, sign in (fields or {}).items()}


def widened(tree: PyTree) -> PyTree:
    """Parameters or gradients, with their floats in float32 at least."""

    def wide(leaf: Leaf) -> Leaf:
        return storage.read(leaf) if is_numeric(leaf) and is_real_float(leaf) else leaf

    return jax.tree.map(lambda leaf: wide(value_of(leaf)), tree)
