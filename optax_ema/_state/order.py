"""Checks that an EMA stands where it follows the model's weights, as far as its state shows.

`optax.chain` shows no transformation its neighbours, so the order is checked when the EMA is read.
The state of a chain is a tuple, or an ordered dict for `optax.named_chain`. A checkpoint makes a
list of the tuple, or a dict with the indices as keys. It loses the order of a named chain.

These orders are errors:

- the EMA lies inside a wrapper that changes the updates after it, such as `optax.lookahead`;
- a transformation that changes the updates follows an EMA or `stochastic_rounding`;
- the EMA follows `optax.MultiSteps` or the like, and so moves on every micro-batch;
- `add_decoupled_weight_decay` comes before the optimizer, which takes the decay for a gradient.
"""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax

from optax_ema._common.dtypes import is_float, is_key
from optax_ema._common.storage import StoredLeaves
from optax_ema._common.trees import Leaves, format_path, is_numeric, is_under
from optax_ema._common.types import OptState, Path, PyTree
from optax_ema._ema import ParamsEmaState
from optax_ema._rounding import StochasticRoundingState
from optax_ema._state.classes import MOMENTS, Role
from optax_ema._state.recognition import OPTIMIZER_KEYS, is_named_tuple, is_sequence
from optax_ema._state.search import leaves_of
from optax_ema._state.walk import FoundState, children
from optax_ema._weight_decay import DecoupledWeightDecayState

# The states of transformations that take several calls for one step of the weights.
_ACCUMULATORS = {"MultiStepsState": "MultiSteps", "ApplyEvery": "apply_every", "SAMState": "sam"}
# The fields of `optax.snapshot` and `optax.monitor`, which only measure the updates.
_MEASUREMENTS = {"measurement", "measurements", "measure_states"}


class _Link(NamedTuple):
    """One member of a chain's state, with the states in it."""

    path: Path
    node: PyTree
    states: list[FoundState]


def order_fault(
    opt_state: OptState, states: list[FoundState], parts: list[FoundState]
) -> str | None:
    """Returns the cause and the remedy if the order is wrong for the EMA with these `parts`.

    `states` are all those in `opt_state`.
    """
    for part in parts:
        if {"fast_state", "base_optimizer_state"} & set(part.path):
            return (
                f"The average at {format_path(part.path)} lies inside lookahead, schedule_free, mechanize "
                "or the like, which change the updates after it, so it does not follow the "
                "model's weights. Put it last in a chain around that wrapper."
            )
    chains = _Chains(opt_state, states, leaves_of(parts, "ema_params"))
    faults = [_fault_before(part, chains) for part in parts]
    for state in states:
        if _belongs_last(state):
            faults.append(_fault_after(state, chains))
        elif state.is_a(DecoupledWeightDecayState):
            faults.append(_fault_of_weight_decay(state, chains))
    return next(filter(None, faults), None)


class _Chains:
    """The chains in a tree, and the leaves of the EMA that is being read from it."""

    def __init__(self, tree: OptState, states: list[FoundState], averaged: Leaves) -> None:
        self.tree = tree
        self.averaged = averaged
        self.states = states

    def neighbours(self, state: FoundState) -> tuple[list[_Link], list[_Link]]:
        """Returns the links before a state and those after it, in all the chains around it."""
        earlier, later = list[_Link](), list[_Link]()
        for links, index in self._around(state):
            if any(map(self._holds_weights, links)):
                # A user's own tuple, such as (params, opt_state, step). The only chain that looks
                # like it has a hand-written optimizer, so a state that follows is still judged.
                later += [link for link in links[index + 1 :] if link.states]
            else:
                earlier += links[:index]
                later += links[index + 1 :]
        return earlier, later

    def covers(self, state: FoundState, *roles: Role) -> bool:
        """Returns whether a state has a leaf with one of these roles for an averaged weight."""
        paths = _parameter_paths(state, state.kind.with_role(*roles))
        return self.overlaps(paths)

    def overlaps(self, paths: list[Path]) -> bool:
        """Returns whether any of these parameters is averaged."""
        is_flattened = () in paths or () in self.averaged  # Its one vector has no path.
        return bool(paths) and (is_flattened or not self.averaged.keys().isdisjoint(paths))

    def _around(self, state: FoundState) -> list[tuple[list[_Link], int]]:
        """Returns the links of each chain around a state, and the index of the one it lies in."""
        wrappers = {other.path for other in self.states if other.is_optimizer}
        chains, node = list[tuple[list[_Link], int]](), self.tree
        for depth, key in enumerate(state.path):
            above, members = state.path[:depth], dict(children(node))
            if key in OPTIMIZER_KEYS and above not in wrappers and not _is_live_chain(node):
                chains.clear()  # A tuple of TrainStates is no chain.
            elif _is_live_chain(node) or (not state.is_live and is_sequence(node)):
                links = [self._link((*above, name), member) for name, member in members.items()]
                chains.append((links, list(members).index(key)))
            node = members[key]
        return chains

    def _link(self, path: Path, node: PyTree) -> _Link:
        states = [state for state in self.states if is_under(state.path, {path})]
        return _Link(path, node, states)

    def _holds_weights(self, link: _Link) -> bool:
        """Returns whether a link is the averaged model, or a plain tree with arrays of floats."""
        if link.states:
            return False
        leaves = Leaves(link.node)
        floats = [leaf for leaf in leaves.values() if is_numeric(leaf) and is_float(leaf)]
        if floats and self.averaged.keys() <= leaves.keys():
            return True
        return not is_named_tuple(link.node) and any(map(np.ndim, floats))


def _fault_before(ema: FoundState, chains: _Chains) -> str | None:
    earlier, _ = chains.neighbours(ema)
    for state in _states_of(earlier):
        wrapper = _ACCUMULATORS.get(state.kind.name)
        # In its opaque mode, sam takes a whole step on each call, and keeps no weights.
        if wrapper and chains.covers(state, Role.SCRATCH, Role.WEIGHTS):
            outer = "sam" if wrapper == "sam" else "MultiSteps"
            return (
                f"The average comes after {wrapper}, at {format_path(state.path)}, so it moves on every "
                f"call and not once for each step. Put it inside {outer}, after the optimizer."
            )
    return None


def _fault_after(state: FoundState, chains: _Chains) -> str | None:
    _, later = chains.neighbours(state)
    for link in later:
        if _changes_updates(link, chains):
            name = "The average" if state.is_a(ParamsEmaState) else "stochastic_rounding"
            return (
                f"{name} comes before the optimizer or another transformation, at "
                f"{format_path(link.path)}, so it does not see the weights' final steps. Put it last in "
                "the chain."
            )
    return None


def _fault_of_weight_decay(decay: FoundState, chains: _Chains) -> str | None:
    earlier, later = chains.neighbours(decay)
    if any(chains.covers(state, *MOMENTS) for state in _states_of(earlier)):
        return None  # It follows the optimizer, and what comes later only smooths the updates.
    for state in _states_of(later):
        if chains.covers(state, *MOMENTS):
            return (
                f"add_decoupled_weight_decay comes before the optimizer at {format_path(state.path)}, "
                "which takes the decay for a gradient, so the weights grow. Put it after the "
                "optimizer, and before the average."
            )
    return None


def _changes_updates(link: _Link, chains: _Chains) -> bool:
    """Returns whether a link that follows an EMA is taken to change its weights' updates."""
    if _only_measures(link.node):
        return False
    if not link.states:
        # A hand-written transformation may keep nothing, a count, or a NamedTuple of its own.
        leaves = jax.tree.leaves(link.node)
        is_data = any(np.ndim(leaf) or (is_numeric(leaf) and is_key(leaf)) for leaf in leaves)
        return is_named_tuple(link.node) or not is_data

    # Optax freezes by these, and `partition` holds one for each label.
    masks = {state.path for state in link.states if state.is_a(optax.MaskedState)}
    for state in _states_of([link]):
        if _belongs_last(state):
            continue
        own_fields = [field for field in state.kind.fields if field not in state.inner_fields]
        paths = _parameter_paths(state, own_fields)
        if is_under(state.path, masks):
            changes = chains.overlaps(paths)
        else:  # A wrapper, such as inject_hyperparams, is judged by the states in it.
            inner = [other for other in link.states if is_under(other.path, {state.path})]
            changes = bool(paths) or inner == [state]
        if changes:
            return True
    return False


def _states_of(links: list[_Link]) -> Iterator[FoundState]:
    """Yields the states in these links, but for those that only measure."""
    for link in links:
        measuring = {state.path for state in link.states if _only_measures(state.node)}
        for state in link.states:
            if not is_under(state.path, measuring):
                yield state


def _parameter_paths(state: FoundState, fields: list[str]) -> list[Path]:
    """Returns the paths of the parameters for which these fields of a state hold floats."""
    paths = []
    for field in fields:
        for path, leaf in StoredLeaves(state.field(field)).items():
            if state.kind.is_per_parameter(field, path, leaf) and is_float(leaf):
                paths.append(path)
    return paths


def _only_measures(node: PyTree) -> bool:
    fields = {key for key, _ in children(node)}
    return bool(fields) and fields <= _MEASUREMENTS


def _belongs_last(state: FoundState) -> bool:
    return state.is_a(ParamsEmaState) or state.is_a(StochasticRoundingState)


def _is_live_chain(node: PyTree) -> bool:
    return type(node) in (tuple, collections.OrderedDict)
