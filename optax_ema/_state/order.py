"""Warnings for those who read an average that is not one of the model's weights."""

import collections
import functools
import warnings

import jax
import numpy as np

from optax_ema._base.dtypes import is_float
from optax_ema._base.trees import Leaves, show
from optax_ema._base.types import OptState
from optax_ema._ema import ParamsEmaState
from optax_ema._rounding import StochasticRoundingState
from optax_ema._state.inventory import Entry, Inventory
from optax_ema._state.search import Found, leaves_of


def warn_if_misplaced(opt_state: OptState, parts: list[Found]) -> None:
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
    for links in _chains(opt_state):
        for index, link in enumerate(links):
            is_average = any(link is part.node for part in parts)
            goes_late = is_average or isinstance(link, StochasticRoundingState)
            if goes_late and _has_moments_of(links[index + 1 :], averaged):
                warn(
                    f"{'The average' if is_average else 'stochastic_rounding'} comes before the "
                    "optimizer in its chain, so it takes gradients for updates. Put it after the "
                    "optimizer. If these are not one chain, pass the average's state alone."
                )


def _chains(opt_state: OptState) -> list[list[OptState]]:
    """The states in each tuple and OrderedDict. A restored dict's order would mean nothing."""
    chains = []

    def note(node: OptState) -> bool:
        if type(node) in (tuple, collections.OrderedDict):
            chains.append(list(node if isinstance(node, tuple) else node.values()))
        return isinstance(node, ParamsEmaState)

    jax.tree.leaves(opt_state, is_leaf=note)
    return chains


def _has_moments_of(links: list[OptState], averaged: Leaves) -> bool:
    def fits(entry: Entry) -> bool:
        if entry.path not in averaged:
            return averaged.leaves_out(entry.path)
        is_placeholder = (entry.field, np.shape(entry.value)) == ("v", (1,))  # Adafactor's.
        return is_placeholder or np.shape(entry.value) == np.shape(averaged[entry.path])

    fields = collections.defaultdict[object, list[Entry]](list)
    for state in Inventory([x for x in links if not isinstance(x, ParamsEmaState)]).states:
        if state.kind not in (None, ParamsEmaState):
            for entry in (entry for entry in state.per_parameter if is_float(entry.value)):
                fields[state, entry.field].append(entry)
    return any(
        all(map(fits, entries)) and any(entry.path in averaged for entry in entries)
        for entries in fields.values()
    )
