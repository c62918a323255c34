"""Detecting, from the state alone, an EMA whose place keeps it from following the weights.

`optax.chain` shows no transformation its neighbors, so the order is checked when the EMA is read.
Each of these mistakes has a function here, which returns its message or None:

    lookahead(chain(adam, ema))         The wrapper changes the updates after the EMA has seen them.
    chain(MultiSteps(adam), ema)        The EMA moves on every micro-batch.
    chain(ema, adam)                    The EMA, or `stochastic_rounding`, misses the final updates.
    chain(weight_decay, adam, ema)      Adam takes `add_decoupled_weight_decay` for a gradient.

The state of a chain is a tuple, or an `OrderedDict` for `optax.named_chain`. Its members are called
links. A checkpoint makes a list of the tuple, or a dict with the indices as keys. It loses the
order of a named chain, which is then not checked.
"""

import collections
from typing import NamedTuple

import jax
import numpy as np
import optax

from optax_ema._common.dtypes import is_float, is_key
from optax_ema._common.storage import StoredLeaves
from optax_ema._common.trees import Leaves, format_path, is_numeric, is_under
from optax_ema._common.types import Leaf, OptState, Path, PyTree
from optax_ema._ema import ParamsEmaState
from optax_ema._rounding import StochasticRoundingState
from optax_ema._state.classes import MOMENTS, Role
from optax_ema._state.recognition import OPTIMIZER_KEYS, is_named_tuple, is_sequence
from optax_ema._state.search import leaves_of
from optax_ema._state.walk import FoundState, children
from optax_ema._weight_decay import DecoupledWeightDecayState

# The inner fields of the wrappers that change the updates which their inner chain returns.
_FIELDS_OF_CHANGING_WRAPPERS = {"fast_state", "base_optimizer_state"}
# The transformations that take several calls for one step of the weights, by their state's class.
# Each has its name, and the wrapper that an EMA should go into. It counts only if a field with
# `Role.SCRATCH` or `Role.WEIGHTS` has a leaf for an averaged weight.
_ACCUMULATORS = {
    "MultiStepsState": ("MultiSteps", "MultiSteps"),
    "ApplyEvery": ("apply_every", "MultiSteps"),
    "SAMState": ("sam", "sam"),
}
# The fields of `optax.snapshot` and `optax.monitor`, which only measure the updates.
_MEASUREMENT_FIELDS = {"measurement", "measurements", "measure_states"}


def order_fault(
    opt_state: OptState, states: list[FoundState], parts: list[FoundState]
) -> str | None:
    """Returns the cause and the remedy if the order is wrong for an EMA, and else None.

    Args:
        opt_state: The whole tree.
        states: All the states in it.
        parts: The parts of the EMA that is being read.
    """
    for part in parts:
        fault = _fault_if_inside_changing_wrapper(part)
        if fault:
            return fault

    chains = _Chains(opt_state, states, averaged=leaves_of(parts, "ema_params"))
    faults = [_fault_if_after_accumulator(part, chains) for part in parts]
    # Other EMAs are checked too. One that precedes the optimizer rounds the gradients, which
    # spoils the run that this EMA follows.
    for state in states:
        if _belongs_last(state):
            faults.append(_fault_if_not_last(state, chains))
        elif state.is_a(DecoupledWeightDecayState):
            faults.append(_fault_if_decay_precedes_optimizer(state, chains))

    found = [fault for fault in faults if fault]
    return found[0] if found else None


class _Link(NamedTuple):
    """One member of a chain's state, with all the states at and below it."""

    path: Path
    node: PyTree
    states: list[FoundState]


class _Neighbors(NamedTuple):
    """The links that run before a state, and those that run after it."""

    earlier: list[_Link]
    later: list[_Link]


class _Chains:
    """The chains in a tree, as they bear on the EMA that is being read from it.

    Args:
        tree: The whole tree.
        states: All the states in it.
        averaged: The leaves of the EMA.
    """

    def __init__(self, tree: OptState, states: list[FoundState], averaged: Leaves) -> None:
        self._tree = tree
        self._states = states
        self._averaged = averaged

    def neighbors(self, state: FoundState) -> _Neighbors:
        """Returns the links before and after a state, in all the chains around it.

        The outermost chain comes first. For the EMA in `chain(a, chain(b, ema, c), d)`, they are
        `a, b` and `d, c`.
        """
        earlier: list[_Link] = []
        later: list[_Link] = []
        for links, index in self._chains_around(state):
            before = links[:index]
            after = links[index + 1 :]
            if any(self._holds_weights(link) for link in links):
                # This is most likely a user's tuple, such as (params, opt_state, step), whose order
                # means nothing. But it may be chain(ema, my_sgd, adam), if the state of my_sgd is
                # a bare tree of floats. To catch that, a later link still counts if it has a state.
                later += [link for link in after if link.states]
            else:
                earlier += before
                later += after
        return _Neighbors(earlier, later)

    def acts_on_averaged_weights(self, state: FoundState, *roles: Role) -> bool:
        """Returns whether a state has a leaf with one of these roles for an averaged weight."""
        paths = _parameter_paths(state, state.kind.with_role(*roles))
        return self.is_any_averaged(paths)

    def is_any_averaged(self, paths: list[Path]) -> bool:
        """Returns whether the EMA has any of the parameters at these paths."""
        if not paths:
            return False
        if () in paths or () in self._averaged:
            return True  # The one vector of `optax.flatten` has no path, and may hold any of them.
        return not self._averaged.keys().isdisjoint(paths)

    def _chains_around(self, state: FoundState) -> list[tuple[list[_Link], int]]:
        """Returns, outermost first, each enclosing chain's links and the index of the state's."""
        optimizer_paths = {other.path for other in self._states if other.is_optimizer}
        chains: list[tuple[list[_Link], int]] = []
        node = self._tree
        for depth, key in enumerate(state.path):
            node_path = state.path[:depth]
            members = dict(children(node))

            # SAM's state has a field "opt_state" too, and a named_chain may have such a key.
            is_inside_optimizer = node_path in optimizer_paths or _is_live_chain(node)
            if key in OPTIMIZER_KEYS and not is_inside_optimizer:
                # The optimizer starts here. What lay above, as a tuple of TrainStates, is no chain.
                chains.clear()
            elif _is_live_chain(node) or (not state.is_live and is_sequence(node)):
                links = [self._link((*node_path, name), member) for name, member in members.items()]
                chains.append((links, list(members).index(key)))
            node = members[key]
        return chains

    def _link(self, path: Path, node: PyTree) -> _Link:
        """Returns the node at `path` as a link, with its states."""
        return _Link(path, node, _states_under(path, self._states))

    def _holds_weights(self, link: _Link) -> bool:
        """Returns whether a link is the averaged model, or a plain tree with arrays of floats."""
        if link.states:
            return False
        leaves = Leaves(link.node)
        floats = [leaf for leaf in leaves.values() if is_numeric(leaf) and is_float(leaf)]
        has_every_averaged_path = self._averaged.keys() <= leaves.keys()
        if floats and has_every_averaged_path:
            return True
        return not is_named_tuple(link.node) and any(np.ndim(leaf) > 0 for leaf in floats)


def _fault_if_inside_changing_wrapper(ema: FoundState) -> str | None:
    """Returns a message if an EMA is inside a wrapper that changes the updates after it."""
    if _FIELDS_OF_CHANGING_WRAPPERS.isdisjoint(ema.path):
        return None
    return (
        f"The EMA at {format_path(ema.path)} lies inside lookahead, schedule_free, mechanize or "
        "the like, which change the updates after it, so it does not follow the model's weights. "
        "Put it last in a chain around that wrapper."
    )


def _fault_if_after_accumulator(ema: FoundState, chains: _Chains) -> str | None:
    """Returns a message if an EMA follows a transformation that takes several calls a step."""
    for state in _acting_states(chains.neighbors(ema).earlier):
        if state.kind.name not in _ACCUMULATORS:
            continue
        # In its opaque mode, sam takes a whole step on each call, and keeps no copy of the weights.
        if chains.acts_on_averaged_weights(state, Role.SCRATCH, Role.WEIGHTS):
            accumulator, wrapper = _ACCUMULATORS[state.kind.name]
            return (
                f"The EMA comes after {accumulator}, at {format_path(state.path)}, so it moves on "
                f"every call and not once for each step. Put it inside {wrapper}, after the "
                "optimizer."
            )
    return None


def _fault_if_not_last(state: FoundState, chains: _Chains) -> str | None:
    """Returns a message if the updates change after an EMA or `stochastic_rounding`."""
    for link in chains.neighbors(state).later:
        if _changes_updates(link, chains):
            subject = "The EMA" if state.is_a(ParamsEmaState) else "stochastic_rounding"
            return (
                f"{subject} comes before the optimizer or another transformation, at "
                f"{format_path(link.path)}, so it does not see the weights' final steps. Put it "
                "last in the chain."
            )
    return None


def _fault_if_decay_precedes_optimizer(decay: FoundState, chains: _Chains) -> str | None:
    """Returns a message if decoupled weight decay precedes the first state that has moments."""
    earlier, later = chains.neighbors(decay)
    for state in _acting_states(earlier):
        if chains.acts_on_averaged_weights(state, *MOMENTS):
            # It follows the optimizer. Later moments, as in chain(adam, decay, optax.ema(0.9)),
            # only smooth the updates.
            return None

    for state in _acting_states(later):
        if chains.acts_on_averaged_weights(state, *MOMENTS):
            return (
                "add_decoupled_weight_decay comes before the optimizer at "
                f"{format_path(state.path)}, which takes the decay for a gradient, so the weights "
                "grow. Put it after the optimizer, and before the EMA."
            )
    return None


def _changes_updates(link: _Link, chains: _Chains) -> bool:
    """Returns whether a link that follows an EMA is taken to change its weights' updates."""
    if _only_measures(link.node):
        return False
    if not link.states:
        return _may_be_hand_written_state(link.node)
    return any(_state_changes_updates(state, link, chains) for state in _acting_states([link]))


def _may_be_hand_written_state(node: PyTree) -> bool:
    """Returns whether a link without known states may belong to a transformation all the same.

    A hand-written one may keep nothing, a count, or a NamedTuple of its own. A plain tree with
    arrays or PRNG keys, as in `(opt_state, key)`, is taken for the user's data.
    """
    has_data = any(_is_data(leaf) for leaf in jax.tree.leaves(node))
    return is_named_tuple(node) or not has_data


def _is_data(leaf: Leaf) -> bool:
    """Returns whether a leaf is an array with at least one axis, or a PRNG key."""
    return np.ndim(leaf) > 0 or (is_numeric(leaf) and is_key(leaf))


def _state_changes_updates(state: FoundState, link: _Link, chains: _Chains) -> bool:
    """Returns whether one of a link's states is taken to change the averaged weights' updates."""
    if _belongs_last(state):
        return False
    own_fields = [field for field in state.kind.fields if field not in state.inner_fields]
    paths = _parameter_paths(state, own_fields)

    # Optax freezes weights by `masked`, and `partition` has one for each label. A masked
    # state may follow an EMA, unless it keeps something for an averaged weight. So `masked(scale)`
    # passes too, since its state is the same as that of `masked(set_to_zero)`.
    mask_paths = {other.path for other in link.states if other.is_a(optax.MaskedState)}
    if is_under(state.path, mask_paths):
        return chains.is_any_averaged(paths)

    # A wrapper that keeps nothing for the parameters, such as inject_hyperparams, is judged by the
    # states in it. Any other state changes the updates, even the empty one of `optax.scale`.
    is_wrapper = _states_under(state.path, link.states) != [state]
    return bool(paths) or not is_wrapper


def _acting_states(links: list[_Link]) -> list[FoundState]:
    """Returns the states in these links, except those of `optax.snapshot` and `optax.monitor`."""
    acting = []
    for link in links:
        measuring_paths = {state.path for state in link.states if _only_measures(state.node)}
        acting += [state for state in link.states if not is_under(state.path, measuring_paths)]
    return acting


def _states_under(path: Path, states: list[FoundState]) -> list[FoundState]:
    """Returns the states that lie at or below a path."""
    return [state for state in states if is_under(state.path, {path})]


def _parameter_paths(state: FoundState, fields: list[str]) -> list[Path]:
    """Returns the paths of the parameters for which these fields of a state hold floats."""
    paths = []
    for field in fields:
        for path, leaf in StoredLeaves(state.field(field)).items():
            if state.kind.is_per_parameter(field, path, leaf) and is_float(leaf):
                paths.append(path)
    return paths


def _only_measures(node: PyTree) -> bool:
    """Returns whether a node is the state of `optax.snapshot` or `optax.monitor`."""
    fields = {key for key, _ in children(node)}
    return bool(fields) and fields <= _MEASUREMENT_FIELDS


def _belongs_last(state: FoundState) -> bool:
    """Returns whether a state's transformation must see the final updates."""
    return state.is_a(ParamsEmaState) or state.is_a(StochasticRoundingState)


def _is_live_chain(node: PyTree) -> bool:
    """Returns whether a node has the very type that `chain` or `named_chain` gives its state."""
    return type(node) in (tuple, collections.OrderedDict)
