"""Puts the EMA into the live model for a `with` block, and locks the optimizer meanwhile."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, NoReturn, TypeVar

import jax
from flax import nnx

from optax_ema._common.trees import Leaves
from optax_ema._common.types import Name
from optax_ema._common.variables import strip_wrappers, value_of
from optax_ema.nnx._ema_model import check_is_optimizer, complete_from_live, read_ema
from optax_ema.nnx._recompute import Forward, recompute_in_place
from optax_ema.nnx._recompute_plan import BatchStats, plan_recompute

_Model = TypeVar("_Model", bound=nnx.Module)


@contextlib.contextmanager
def average_parameters(
    model: _Model,
    optimizer: nnx.Optimizer,
    *,
    name: Name = None,
    share_frozen: bool = False,
    batch_stats: BatchStats = None,
    forward: Forward = None,
) -> Iterator[_Model]:
    """Swaps the EMA into the model for a `with` block. The arguments are those of `ema_model`.

    Afterwards, even after an exception, every Variable is as it was: weights, batch statistics and
    random streams. So are the flags that `model.eval()` sets. Inside the block the optimizer can be
    neither saved nor stepped, since that would lose the live weights. So pass a jitted evaluation
    the model alone. `optimizer.step` can still be read.
    """
    check_is_optimizer(optimizer)
    graph = optimizer.graph
    ema_arrays = read_ema(model, optimizer, name)
    plan = plan_recompute(model, optimizer, ema_arrays.keys(), batch_stats, forward)

    variables = nnx.state(model, nnx.Variable, graph=graph)
    with _restore_flags_on_exit(model, graph), _restore_values_on_exit(variables):
        # By default the block gets copies even of what is not averaged, so it may donate the model.
        arrays = complete_from_live(model, ema_arrays, graph, share_frozen=share_frozen)
        nnx.update(model, Leaves(strip_wrappers(variables)).rebuild(arrays))
        if plan is not None:
            recompute_in_place(model, plan)
        with _lock(optimizer):
            yield model


@contextlib.contextmanager
def _restore_values_on_exit(variables: nnx.State) -> Iterator[None]:
    """Gives each Variable its present value back when the block ends."""
    saved = []
    for _, variable in nnx.to_flat_state(variables):
        # With `ref=True` the raw value is a mutable `jax.Ref`, whose array `value_of` reads.
        saved.append((variable, value_of(variable.get_raw_value())))
    try:
        yield
    finally:
        for variable, value in saved:
            nnx.update(variable, value)


class _Flag(NamedTuple):
    """An attribute that `eval()` or `train()` may set, such as a Dropout's `deterministic`."""

    module: nnx.Module
    attribute: str
    value: bool | None


@contextlib.contextmanager
def _restore_flags_on_exit(model: nnx.Module, graph: bool | None) -> Iterator[None]:
    """Gives each attribute that is a bool or None its present value back when the block ends."""
    saved = []
    for _, module in nnx.iter_modules(model, graph=graph):
        for attribute, value in vars(module).items():
            if value is None or isinstance(value, bool):
                saved.append(_Flag(module, attribute, value))
    try:
        yield
    finally:
        for flag in saved:
            current_value = getattr(flag.module, flag.attribute, flag.value)
            if current_value is not flag.value:
                setattr(flag.module, flag.attribute, flag.value)


class _LockedState:
    """Stands in for an optimizer's state, and raises an error when it is used.

    Whatever saves or steps a state must flatten, index or pickle it, so those three fail.
    """

    def raise_error(self, *_: object) -> NoReturn:
        raise ValueError(
            "Inside average_parameters the model holds the EMA in place of its live weights, so "
            "the optimizer can be neither saved, stepped nor read. Do that outside the block, and "
            "pass a jitted evaluation the model alone."
        )

    __getitem__ = raise_error
    __reduce_ex__ = raise_error


jax.tree_util.register_pytree_node(
    _LockedState, flatten_func=_LockedState.raise_error, unflatten_func=lambda *_: _LockedState()
)


@contextlib.contextmanager
def _lock(optimizer: nnx.Optimizer) -> Iterator[None]:
    """Replaces `optimizer.opt_state`, and the value of each Variable in it, by a `_LockedState`.

    Replacing the attribute is not enough: `nnx.cached_partial`, or an `nnx.state(optimizer)` from
    before the block, reaches the Variables directly.
    """
    opt_state = optimizer.opt_state
    saved = []
    for node in jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, nnx.Variable)):
        # A Variable with `hijax=True` can hold nothing but arrays, so it cannot be locked. It
        # passes `isinstance(node, nnx.Variable)`, but its type is no subclass.
        if issubclass(type(node), nnx.Variable):
            saved.append((node, node.get_raw_value()))
    try:
        # An ordinary assignment would make NNX flatten the value, and so raise the error here.
        vars(optimizer)["opt_state"] = _LockedState()
        for variable, _ in saved:
            variable.set_raw_value(_LockedState())
        yield
    finally:
        vars(optimizer)["opt_state"] = opt_state
        for variable, value in saved:
            variable.set_raw_value(value)
