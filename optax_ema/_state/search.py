"""Choosing one transformation's state among those that the walk finds, and joining its parts.

1. The candidates are all the states of the wanted class.
2. A `name` keeps those that have it as any key of their path, or as their whole path.
3. What remains must be one state, or states under different labels of an `optax.partition`. The
   latter are the parts of one EMA, each with a `MaskedNode` for the other labels' parameters.
4. `merge_parts` fills each part's gaps from the others.

Take two EMAs under each of two labels:

    both = optax.named_chain(("fast", ema(0.9)), ("slow", ema(0.999)))
    tx = optax.partition({"x": both, "y": both}, {"a": "x", "b": "y"})

Of these four states, `name="fast"` keeps two parts, which merge into `{"a": a, "b": b}`:

    inner_states/x/inner_state/fast     ema_params={"a": a, "b": MaskedNode()}
    inner_states/y/inner_state/fast     ema_params={"a": MaskedNode(), "b": b}

`name="x"` is an error, and so is no name, since two states under one label are two EMAs.
"""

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
_FLATTENED_INSIDE_A_MASK = (
    "The state lies under optax.flatten inside optax.masked or optax.partition, which keeps no "
    "record of the leaves in its vector. Move it outside optax.flatten."
)


def find_all(opt_state: OptState, *classes: type) -> list[FoundState]:
    """Returns every state in a tree that is of one of these NamedTuple classes."""
    found = []
    for state in states_in(opt_state):
        if any(state.is_a(cls) for cls in classes):
            found.append(state)
    return found


def find_ema(opt_state: OptState, name: Name = None) -> list[FoundState]:
    """Returns the parts of the one EMA that `name` chooses. Outside a partition there is one part.

    It raises an error if there is no such EMA, or more than one.
    """
    candidates = find_all(opt_state, ParamsEmaState)
    remedy = _PASS_A_CHAIN
    if not candidates and find_all(opt_state, optax.EmaState):
        remedy = OPTAX_EMA_ADVICE  # The user has taken `optax.ema` for an EMA of the weights.
    parts = choose_one(candidates, opt_state, "EMA", name, remedy)
    _check_not_flattened_inside_a_mask(opt_state, parts)
    return parts


def find_all_emas(opt_state: OptState) -> list[FoundState]:
    """Returns the state of every EMA in a tree, and raises an error if there is none."""
    states = find_all(opt_state, ParamsEmaState)
    if not states:
        return find_ema(opt_state)  # It raises the error that lists what the tree holds instead.
    return states


def choose_one(
    candidates: list[FoundState],
    opt_state: OptState,
    what: str,
    name: Name = None,
    remedy: str = _PASS_A_CHAIN,
) -> list[FoundState]:
    """Returns the parts of one transformation's state, or raises an error if there is not just one.

    Args:
        candidates: The states to choose among.
        opt_state: The tree in which they were found, which an error may describe.
        what: What the errors call the transformation, such as "NAdam".
        name: A key of the wanted state's path, or the whole path. None keeps all candidates.
        remedy: The end of the error for when there are no candidates.
    """
    if not candidates:
        raise ValueError(
            f"opt_state holds no {what}. It holds {describe_contents(opt_state)}. {remedy}"
        )

    parts = [state for state in candidates if _matches_name(state, name)]
    if not parts:
        raise ValueError(
            f"name={name!r} leads to no {what}. opt_state holds one at "
            f"{_format_paths(candidates)}. Pass a key from one of these paths."
        )

    pairs = itertools.combinations(parts, 2)
    if not all(are_in_one_partition(a, b) for a, b in pairs):
        raise ValueError(
            f"opt_state holds more than one {what}: at {_format_paths(parts)}. Choose by name=, "
            "which is any key on the way (optax.named_chain gives such keys), or pass that part "
            "alone."
        )
    return parts


def merge_parts(parts: list[FoundState], field: str) -> PyTree:
    """Returns the tree in `field`, with each part's absent leaves filled from the other parts."""
    tree = parts[0].field(field)
    for part in parts[1:]:
        tree = _merge(tree, part.field(field))
    return tree


def leaves_of(parts: list[FoundState], field: str) -> Leaves:
    """Returns the leaves in `field` of all the parts, by the paths of their parameters."""
    tree = merge_parts(parts, field)
    all_mark_absent = all(part.marks_absent for part in parts)
    return StoredLeaves(tree, open_ended=not all_mark_absent)


def _matches_name(state: FoundState, name: Name) -> bool:
    """Returns whether `name` is None, a key of a state's path, or its whole path."""
    if name is None:
        return True
    text = str(name)  # An index in a chain may be given as an int.
    return text in state.path or text == "/".join(state.path)


def _format_paths(states: list[FoundState]) -> str:
    return ", ".join(format_path(state.path) for state in states)


def _check_not_flattened_inside_a_mask(opt_state: OptState, parts: list[FoundState]) -> None:
    """Raises an error for a live `masked(flatten(ema()))`, whose vector has unknown leaves."""
    for part in parts:
        if not is_vector(part.field("ema_params")):
            continue
        masks = find_all(opt_state, optax.MaskedState)
        # A restored {"inner_state": ...} may have been another wrapper's state.
        mask_paths = [mask.path for mask in masks if mask.is_live]
        if is_under(part.path, mask_paths):
            raise ValueError(_FLATTENED_INSIDE_A_MASK)


def _merge(first: PyTree, second: PyTree) -> PyTree:
    """Returns one tree with the leaves of two, each of which lacks those that the other has."""
    if not jax.tree.leaves(second):
        # An empty container, such as a layer without parameters, is kept in place of a gap.
        if is_absent(first) and not is_absent(second):
            return second
        return first
    if not jax.tree.leaves(first):
        return second

    # Two labels never share a parameter, so both have a leaf here only if each has a flat vector.
    if any(is_array(tree) or is_quantized(tree) for tree in (first, second)):
        raise ValueError(_FLATTENED_INSIDE_A_MASK)

    if isinstance(first, Mapping):
        # The keys may differ, since a checkpoint or NNX may drop those of absent leaves.
        all_keys = {**first, **second}.keys()
        merged = {key: _merge(first.get(key), second.get(key)) for key in all_keys}
        return type(first)(merged)  # type: ignore[call-arg]
    # This `is_leaf` stops at the direct children, so they are merged pair by pair.
    return jax.tree.map(_merge, first, second, is_leaf=lambda node: node is not first)
