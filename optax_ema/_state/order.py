"""Warnings for those who read an average that is not one of the model's weights."""

import functools
import warnings
from collections.abc import Iterator

import numpy as np

from optax_ema._base.dtypes import is_float
from optax_ema._base.trees import Leaves, is_numeric, show
from optax_ema._base.types import Leaf, OptState, Path
from optax_ema._ema import ParamsEmaState
from optax_ema._rounding import StochasticRoundingState
from optax_ema._state.classes import MOMENTS
from optax_ema._state.search import leaves_of
from optax_ema._state.walk import FoundState, states_in
from optax_ema._storage import HeldLeaves, is_coded


def warn_if_misplaced(opt_state: OptState, parts: list[FoundState]) -> None:
    averaged, warn = leaves_of(parts, "ema_params"), functools.partial(warnings.warn, stacklevel=3)
    if not averaged:
        warn(
            f"The average at {show(parts[0].path)} holds no leaf, so all that you read are live "
            "weights. Its mask must be True for the parameters to average."
        )
    if inner := [p.path for p in parts if {"fast_state", "base_optimizer_state"} & set(p.path)]:
        warn(
            f"The average at {show(inner[0])} lies inside lookahead, schedule_free, mechanize or "
            "the like, which change the updates after it, so it does not follow the model's "
            "weights. Put it last in a chain around that wrapper."
        )
    states, paths = states_in(opt_state), {part.path for part in parts}
    for index, link in enumerate(states):
        is_average = link.path in paths
        if link.is_link and (is_average or link.is_a(StochasticRoundingState)):
            chain = link.path[:-1]
            later = (s for s in states[index + 1 :] if s.path[: len(chain)] == chain)
            if any(any(_moments_that_fit(state, averaged)) for state in later):
                warn(
                    f"{'The average' if is_average else 'stochastic_rounding'} comes before the "
                    "optimizer in its chain, so it takes gradients for updates. Put it after the "
                    "optimizer. If these are not one chain, pass the average's state alone."
                )


def _moments_that_fit(state: FoundState, averaged: Leaves) -> Iterator[str]:
    """The fields that hold something for the same parameters as the average does."""
    kind = state.kind

    def fits(path: Path, leaf: Leaf) -> bool:
        if path not in averaged:
            return averaged.leaves_out(path)
        return kind.is_placeholder(leaf) or np.shape(leaf) == np.shape(averaged[path])

    if state.is_a(ParamsEmaState) or not (kind.is_state or kind.with_role(*MOMENTS)):
        return
    for field in (field for field in kind.fields if field not in state.nesting):
        held = HeldLeaves(state.field(field))
        floats = {p: x for p, x in held.items() if is_coded(x) or (is_numeric(x) and is_float(x))}
        own = {p: x for p, x in floats.items() if kind.is_per_parameter(field, p, x)}
        if all(map(fits, own, own.values())) and own.keys() & averaged.keys():
            yield field
