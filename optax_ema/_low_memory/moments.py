"""The options of `low_memory`, and which leaves of the inner optimizer's state are moments."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from optax_ema._common import storage
from optax_ema._common.dtypes import is_real_float
from optax_ema._common.types import Mask, Unchecked
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, StateLeaf

# The state classes whose moments are found without `fields`. By default, checkpoints hold only
# their moments in low precision, so an old one would not fit the state of a longer list. Each
# class also needs a row in `_state/classes.py`, which gives its fields their roles.
_SUPPORTED_CLASSES = {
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
# The roles that make a field of such a class a moment, and whether that moment is signed.
IS_SIGNED_BY_ROLE = {Role.MOMENT: True, Role.SECOND_MOMENT: False}

# A state's moments. Each maps to True if it is signed, and to False if it is nonnegative.
Moments: TypeAlias = dict[StateLeaf, bool]


class LowMemoryOptions(NamedTuple):
    """The checked arguments of `low_memory`.

    Attributes:
        format: The `state_dtype`.
        mask: The parameters whose moments get that format, or None for all of them.
        fields: The further fields that the user has named as moments, and whether each is signed.
    """

    format: storage.MomentFormat
    mask: Mask
    fields: Mapping[str, bool]


def parse_fields(fields: Unchecked) -> dict[str, bool]:
    """Checks the argument `fields`, and returns whether each field that it names is signed."""
    if fields is None:
        return {}
    remedy = 'Map each name to "signed" or "nonnegative", as in {"m": "signed"}.'
    if not isinstance(fields, Mapping):
        raise TypeError(f"fields is {fields!r}, which gives no signs. {remedy}")

    is_signed = {}
    for name, sign in fields.items():
        if not isinstance(name, str) or sign not in ("signed", "nonnegative"):
            raise ValueError(f"fields has {name!r}: {sign!r}. {remedy}")
        is_signed[name] = sign == "signed"
    return is_signed


def find_moments(inventory: Inventory, fields: Mapping[str, bool]) -> Moments:
    """Returns the moments of a state, including those that `mask` keeps in float32.

    Args:
        inventory: The leaves of a `LowMemoryState`.
        fields: The further fields that the user has named as moments, and whether each is signed.
    """
    moments: Moments = {}
    for leaf in inventory.leaves:
        if not is_real_float(leaf.value):  # A `Coded` counts as float32.
            continue
        if storage.is_quantized(leaf.value):
            # It has to be read and written as a moment, even if `fields` does not name it.
            moments[leaf] = leaf.value.codes.dtype == np.int8  # Nonnegative codes are uint8.
        elif _is_in_supported_class(leaf) and leaf.role in IS_SIGNED_BY_ROLE:
            moments[leaf] = IS_SIGNED_BY_ROLE[leaf.role]
        elif leaf.field in fields:
            moments[leaf] = fields[leaf.field]
    return moments


def _is_in_supported_class(leaf: StateLeaf) -> bool:
    kind = leaf.state.kind
    # `is_known` rules out a user's own class that has the name of one of Optax's.
    return kind.is_known and kind.name in _SUPPORTED_CLASSES
