"""What an EMA moves toward, and how a caller chooses another target for one call.

There are three targets:

    TowardUpdated    `params + updates`, which is the default
    TowardParams     `params` themselves, for `update_ema`
    TowardIterate    the optimizer's iterate, for `primal_averaging`; it is in primal.py

`update_toward` hands a target to the EMAs inside any transformation, in a seventh field that their
states have during that call. An extra argument would not do, since a user's wrapper may drop it.
A wrapper has to pass the state on, and as a part of that pytree the target also gets through `jit`.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import optax

from optax_ema._common import storage
from optax_ema._common.storage import ByPath
from optax_ema._common.types import OptState, Params, Updates
from optax_ema._ema import ParamsEmaState
from optax_ema._ema.leaf import StepSize, apply_update, move_leaf
from optax_ema._rounding import rounded_updates


class StepScalars(NamedTuple):
    """What all leaves share in one call.

    Attributes:
        count: The number of calls before this one.
        step_size: How far the leaves move.
        seed: The seed for rounding a bfloat16 EMA.
        is_due: Whether this call moves the leaves at all. It is None if there is no stride.
    """

    count: jax.Array  # type: ignore[assignment]  # It hides tuple.count.
    step_size: StepSize
    seed: jax.Array
    is_due: jax.Array | None


class Target(Protocol):
    """A way to move an EMA's leaves. It is a pytree, so it can be an argument of `jit`."""

    def move(
        self, leaves: ByPath, params: ByPath, updates: ByPath, scalars: StepScalars
    ) -> tuple[ByPath, ByPath]:
        """Returns the new `EmaLeaf` for each of `leaves`, and those updates that it has changed."""


class TowardUpdated(NamedTuple):
    """Moves toward the weights that the updates will give, once those are rounded."""

    @jax.jit
    def move(
        self, leaves: ByPath, params: ByPath, updates: ByPath, scalars: StepScalars
    ) -> tuple[ByPath, ByPath]:
        # These stand outside a stride's branch, so that XLA can share them with the caller.
        rounded = rounded_updates(params, updates, scalars.count)
        final_updates = updates | rounded
        new_params = {path: apply_update(params[path], final_updates.get(path)) for path in leaves}

        move = functools.partial(move_leaf, step_size=scalars.step_size)
        moved = storage.update_leaves(move, leaves, scalars.seed, new_params, scalars.is_due)
        return moved, rounded


class TowardParams(NamedTuple):
    """Moves toward `params` themselves, and ignores the updates."""

    def move(
        self, leaves: ByPath, params: ByPath, updates: ByPath, scalars: StepScalars
    ) -> tuple[ByPath, ByPath]:
        return TowardUpdated().move(leaves, params, {}, scalars)


_FieldsAndTarget = collections.namedtuple("_FieldsAndTarget", [*ParamsEmaState._fields, "target"])  # type: ignore[misc]


class _StateWithTarget(_FieldsAndTarget, ParamsEmaState):  # type: ignore[misc]
    """An EMA's state with a seventh field. To a wrapper, it is still a `ParamsEmaState`."""


def target_of(state: OptState) -> Target:
    """Returns the target that `update_toward` has put into an EMA's state, or else the default."""
    return getattr(state, "target", TowardUpdated())


def update_toward(
    target: Target, tx: Any, updates: Updates, state: OptState, params: Params, **extra_args: Any
) -> tuple[Updates, OptState]:
    """Calls `tx.update`, with every EMA in `tx` moving toward `target`."""

    def add_target(ema_state: ParamsEmaState) -> ParamsEmaState:
        return _StateWithTarget(*_without_target(ema_state), target)  # type: ignore[call-arg]

    state_with_target = map_ema_states(add_target, state)
    tx = optax.with_extra_args_support(tx)
    updates, new_state = tx.update(updates, state_with_target, params, **extra_args)
    if isinstance(state, _StateWithTarget):
        # `primal_averaging`, whose state is always a bare EMA's, is being called inside
        # `update_ema`. That outer call added the field, and will remove it. Until then the state
        # must keep its structure, as for a `lax.cond` in a wrapper between the two.
        return updates, new_state
    return updates, map_ema_states(_without_target, new_state)


def _without_target(ema_state: ParamsEmaState) -> ParamsEmaState:
    return ParamsEmaState._make(ema_state[: len(ParamsEmaState._fields)])


def map_ema_states(function: Callable[[Any], OptState], state: OptState) -> OptState:
    """Returns `state` with `function` applied to each `ParamsEmaState` in it."""

    def is_ema_state(node: OptState) -> bool:
        return isinstance(node, ParamsEmaState)

    def apply(node: OptState) -> OptState:
        return function(node) if is_ema_state(node) else node

    return jax.tree.map(apply, state, is_leaf=is_ema_state)
