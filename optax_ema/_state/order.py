"""Refusing to hand out an average that is not one of the model's weights."""

from collections.abc import Iterator

import jax
import numpy as np
import optax

from optax_ema._base.dtypes import is_float
from optax_ema._base.trees import Leaves, is_under, show
from optax_ema._base.types import OptState, Path, PyTree
from optax_ema._ema import ParamsEmaState
from optax_ema._rounding import StochasticRoundingState
from optax_ema._state.search import leaves_of
from optax_ema._state.walk import FoundState, links_after, states_in
from optax_ema._storage import HeldLeaves


def refuse_misplaced(opt_state: OptState, parts: list[FoundState]) -> None:
    """`parts` are those of the average that is read."""
    averaged = leaves_of(parts, "ema_params")
    if not averaged:
        raise ValueError(
            f"The average at {show(parts[0].path)} holds no leaf, so all that you would read are "
            "live weights. Its mask must be True for the parameters to average."
        )
    if inner := [p.path for p in parts if {"fast_state", "base_optimizer_state"} & set(p.path)]:
        raise ValueError(
            f"The average at {show(inner[0])} lies inside lookahead, schedule_free, mechanize or "
            "the like, which change the updates after it, so it does not follow the model's "
            "weights. Put it last in a chain around that wrapper."
        )
    for state in filter(_is_last_link, states_in(opt_state)):
        for path, link in links_after(opt_state, state.path):
            if any(_changes_updates(link, averaged)):
                name = "The average" if state.is_a(ParamsEmaState) else "stochastic_rounding"
                raise ValueError(
                    f"{name} comes before the optimizer or another transformation, at "
                    f"{show(path)}, so it does not see the weights' final steps. Put it last in "
                    "the chain. If these are not one chain, pass the average's state alone."
                )


def _is_last_link(state: FoundState) -> bool:
    return state.is_a(ParamsEmaState) or state.is_a(StochasticRoundingState)


def _changes_updates(link: PyTree, averaged: Leaves) -> Iterator[bool]:
    """For each state in a later link of a chain, whether it is taken to."""
    if not (found := states_in(link)):
        # A transformation by hand may keep nothing, or a count. More may be a user's parameters.
        yield not any(map(np.ndim, jax.tree.leaves(link)))
    # Optax's ways to freeze are these, and `partition` holds one for each label.
    masks = {state.path for state in found if state.is_a(optax.MaskedState)}
    for state in (state for state in found if state.is_live and not _is_last_link(state)):
        if is_under(state.path, masks):  # Under optax.flatten, the moments have no path.
            yield any(path in averaged or not path for path in _per_parameter(state))
        else:  # A wrapper, such as inject_hyperparams, is judged by the states in it.
            yield bool(_per_parameter(state)) or not state.nesting


def _per_parameter(state: FoundState) -> list[Path]:
    """The paths of the parameters for which it holds floats of its own."""
    return [
        path
        for field in set(state.kind.fields).difference(state.nesting)
        for path, leaf in HeldLeaves(state.field(field)).items()
        if state.kind.is_per_parameter(field, path, leaf) and is_float(leaf)
    ]
