"""Which states are compatible, so that one may be filled from the other.

1. Live states are compatible if they have one class, or if their classes are of one *family*. The
   states of `optax.adam` and `oe.nadam` are a family, so those two take each other's moments.
2. A restored state has lost its class. So if any state is restored, the fields stand in for the
   class, and a dict with `count`, `mu` and `nu` passes for a state of Adam's family.
3. That guess is not made if a live state outside any family has the same fields, as AdaBelief's has
   Adam's. All the states with those fields are then compatible with each other, and with no others.
4. Power-function EMAs must also have the same *profile*, which is their `sigma_rel` and stride. So
   two of them may change places in a chain. Under `jit` a profile cannot be read, and `filling`
   compares the profiles when the program runs.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from optax_ema._common.checks import is_traced
from optax_ema._state.classes import Role
from optax_ema._state.inventory import ListedState


class CompatibilityKey(NamedTuple):
    """Two states are compatible if their keys are equal."""

    class_key: Hashable
    is_power_ema: bool
    profile: tuple[bytes, ...]


def compatibility_keys(states: list[ListedState]) -> dict[ListedState, CompatibilityKey]:
    """Returns the key of each state. `states` has those of both sides."""
    class_keys = _class_keys(states)
    profiles = _readable_profiles(states)
    return {
        state: CompatibilityKey(class_keys[state], state.is_power_ema, profiles.get(state, ()))
        for state in states
    }


def family_or_fields(state: ListedState) -> Hashable:
    """Returns what is known of a state's class whether the state is live or restored."""
    return state.kind.family or _fields(state)


def _class_keys(states: list[ListedState]) -> dict[ListedState, Hashable]:
    """Returns what stands for each state's class, by rules 1 to 3."""
    if all(state.is_live for state in states):
        return {state: state.kind.family or (state.kind.name, _fields(state)) for state in states}

    ambiguous = {_fields(state) for state in states if state.is_live and not state.kind.family}
    keys: dict[ListedState, Hashable] = {}
    for state in states:
        fields = _fields(state)
        keys[state] = fields if fields in ambiguous else family_or_fields(state)
    return keys


def _readable_profiles(states: list[ListedState]) -> dict[ListedState, tuple[bytes, ...]]:
    """Returns the profile of each power-function EMA, or nothing if `jit` hides any of them."""
    profiles = {}
    for state in states:
        if not state.is_power_ema:
            continue
        options = sorted(state.with_role(Role.PROFILE), key=str)
        if any(is_traced(option.value) for option in options):
            return {}
        profiles[state] = tuple(np.float32(option.value).tobytes() for option in options)
    return profiles


def _fields(state: ListedState) -> frozenset[str]:
    return frozenset(state.kind.fields)
