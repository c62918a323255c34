"""Choosing one transformation's state among all that the walk finds, and joining its parts."""

import itertools
from collections.abc import Mapping

import jax
import optax

from optax_ema._common.messages import OPTAX_EMA_ADVICE
from optax_ema._common.storage import StoredLeaves, is_quantized
from optax_ema._common.trees import (
    Leaves,
    describe_contents,
    format_path,
    is_absent,
    is_array,
    is_under,
    is_vector,
)
from optax_ema._common.types import Name, OptState, PyTree
from optax_ema._ema import ParamsEmaState
from optax_ema._state.walk import FoundState, are_in_one_partition, states_in

_PASS_A_CHAIN = "Pass the state of a chain that has one."
_FLATTENED_PART = (
    "The state lies under optax.flatten inside optax.masked or optax.partition, which keeps no "
    "record of the leaves in its vector. Move it outside optax.flatten."
)


def find_all(opt_state: OptState, *kinds: type) -> list[FoundState]:
    """Every state of these classes."""
    return [state for state in states_in(opt_state) if any(map(state.is_a, kinds))]


def choose_one(
    everything: list[FoundState],
    opt_state: OptState,
    what: str,
    name: Name = None,
    remedy: str = _PASS_A_CHAIN,
) -> list[FoundState]:
    """One of the states that were found. Under `optax.partition` it comes in several parts.

    `remedy` ends the error if none was found.
    """
    if not everything:
        raise ValueError(
            f"opt_state holds no {what}. It holds {describe_contents(opt_state)}. {remedy}"
        )
    parts = [found for found in everything if name is None or _leads_to(str(name), found)]
    if not parts:
        raise ValueError(
            f"name={name!r} leads to no {what}. opt_state holds one at {_places(everything)}. "
            "Pass a key from one of these paths."
        )
    if not all(are_in_one_partition(a, b) for a, b in itertools.combinations(parts, 2)):
        raise ValueError(
            f"opt_state holds more than one {what}: at {_places(parts)}. Choose by name=, which "
            "is any key on the way (optax.named_chain gives such keys), or pass that part alone."
        )
    return parts


def find_ema(opt_state: OptState, name: Name = None) -> list[FoundState]:
    averages = find_all(opt_state, ParamsEmaState)
    has_only_optax_ema = not averages and find_all(opt_state, optax.EmaState)
    remedy = OPTAX_EMA_ADVICE if has_only_optax_ema else _PASS_A_CHAIN
    parts = choose_one(averages, opt_state, "average", name, remedy)
    for path in (part.path for part in parts if is_vector(part.field("ema_params"))):
        masks = find_all(opt_state, optax.MaskedState)
        if is_under(path, [found.path for found in masks if found.is_live]):
            raise ValueError(_FLATTENED_PART)
    return parts


def find_all_emas(opt_state: OptState) -> list[FoundState]:
    """Every average. If there is none, the error lists what is there instead."""
    return find_all(opt_state, ParamsEmaState) or find_ema(opt_state)


def merge_parts(parts: list[FoundState], field: str) -> PyTree:
    """The tree in `field`, with each part's absent leaves filled from the other parts."""
    tree = parts[0].field(field)
    for part in parts[1:]:
        tree = _merge(tree, part.field(field))
    return tree


def leaves_of(parts: list[FoundState], field: str) -> Leaves:
    return StoredLeaves(
        merge_parts(parts, field), open_ended=not all(p.marks_absent for p in parts)
    )


def _leads_to(name: str, state: FoundState) -> bool:
    return name in state.path or name == "/".join(state.path)


def _places(parts: list[FoundState]) -> str:
    return ", ".join(format_path(part.path) for part in parts)


def _merge(a: PyTree, b: PyTree) -> PyTree:
    if not jax.tree.leaves(b):
        return b if is_absent(a) and not is_absent(b) else a
    if not jax.tree.leaves(a):
        return b
    if any(is_array(x) or is_quantized(x) for x in (a, b)):
        raise ValueError(_FLATTENED_PART)
    if isinstance(a, Mapping):
        return type(a)({key: _merge(a.get(key), b.get(key)) for key in {**a, **b}})  # type: ignore[call-arg]
    return jax.tree.map(_merge, a, b, is_leaf=lambda node: node is not a)
