"""The interface by which `update_ema` and `primal_averaging` vary what an average moves toward.

A rule rides in the state for the length of one call. A wrapper may drop an extra argument, but it
has to pass the state on, and as a part of a tree the rule gets through `jit` too.
"""

import collections
from collections.abc import Callable
from typing import Any, Protocol

import jax
import optax

from optax_ema._base.types import OptState, Params, Updates
from optax_ema._ema import ParamsEmaState
from optax_ema._ema.moving import Moved, Pace, TowardUpdated
from optax_ema._storage import ByPath

_FIELDS = ParamsEmaState._fields


class Rule(Protocol):
    """How one call moves the leaves. It is a tree of numbers."""

    def move(self, held: ByPath, params: ByPath, updates: ByPath, pace: Pace) -> Moved: ...


class _RuledState(collections.namedtuple("_RuledState", [*_FIELDS, "rule"]), ParamsEmaState):  # type: ignore[misc]
    """To a wrapper, it is an average's state like any other."""


def rule_of(state: OptState) -> Rule:
    return getattr(state, "rule", TowardUpdated())


def update_by(
    rule: Rule, tx: Any, updates: Updates, state: OptState, params: Params, **extra_args: Any
) -> tuple[Updates, OptState]:
    """`tx.update`, with every average in it under `rule`."""
    ruled = _each_average(lambda fields: _RuledState(*fields, rule), state)  # type: ignore[call-arg]
    updates, new = optax.with_extra_args_support(tx).update(updates, ruled, params, **extra_args)
    if isinstance(state, _RuledState):  # It goes back to its caller as it came.
        return updates, new
    return updates, _each_average(ParamsEmaState._make, new)


def _each_average(remake: Callable[[tuple[Any, ...]], OptState], state: OptState) -> OptState:
    def is_average(node: OptState) -> bool:
        return isinstance(node, ParamsEmaState)

    return jax.tree.map(
        lambda x: remake(x[: len(_FIELDS)]) if is_average(x) else x, state, is_leaf=is_average
    )
