"""Builds a second model on the EMA that an `nnx.Optimizer` holds."""

from __future__ import annotations

from typing import TypeVar

import jax
from flax import nnx

from optax_ema._common import checks
from optax_ema._common.storage import copy_tree
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Leaf, Name, Path
from optax_ema._common.variables import strip_wrappers
from optax_ema._state.read import averaged_leaves, check_readable, fresh_paths
from optax_ema._state.search import find_ema, leaves_of
from optax_ema.nnx._ema import EMA
from optax_ema.nnx._random_streams import fork_streams
from optax_ema.nnx._recompute import Forward, recompute_in_place
from optax_ema.nnx._recompute_plan import BatchStats, plan_recompute

_Model = TypeVar("_Model", bound=nnx.Module)


def ema_model(
    model: _Model,
    optimizer: nnx.Optimizer,
    *,
    name: Name = None,
    share_frozen: bool = False,
    batch_stats: BatchStats = None,
    forward: Forward = None,
) -> _Model:
    """Returns an independent model on the averaged weights, with copies of the other Variables.

    It is in the mode that `model` is in, training or evaluation. Like a `teacher`, it passes no
    gradient, and has random streams of its own.

    Args:
        model: The live model, which is left as it is.
        optimizer: Its optimizer, with an EMA in its chain.
        name: As in `ema_params`.
        share_frozen: Makes no copy of the weights that are not averaged, such as the base under
            LoRA. A step that donates the live model then invalidates the result.
        batch_stats: Training batches to recompute BatchNorm's statistics from, or `"live"` to keep
            the live model's. A model with BatchNorm needs one of the two, unless the parameters of
            those layers are frozen.
        forward: As in `recompute_batch_stats`.

    Returns:
        A new model of the same class, which does not follow later steps.

    Examples:
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> tx = optax.chain(optax.sgd(1.0), oe.ema(0.5))
        >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> _ = optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
        >>> print(model.bias[...], oe.nnx.ema_model(model, optimizer).bias[...])
        [-1.] [-0.5]
    """
    check_is_optimizer(optimizer)
    ema_arrays = read_ema(model, optimizer, name)
    plan = plan_recompute(model, optimizer, ema_arrays.keys(), batch_stats, forward)
    averaged_model = _build_model(model, ema_arrays, optimizer.graph, share_frozen=share_frozen)
    if plan is not None:
        recompute_in_place(averaged_model, plan)
    return averaged_model


def teacher(model: _Model, optimizer: nnx.Optimizer | EMA, *, name: Name = None) -> _Model:
    """Returns the averaged model, to train against.

    Call it inside the jitted step, where the compiler removes its copies of the weights.

    It passes no gradient to any Variable, and nothing that it does changes `model`. Its random
    streams are independent of the student's, and new on every step in which the student draws. A
    second teacher made before the student draws has the first one's streams, so for two views call
    one teacher twice.

    Args:
        model: The student. The teacher has its dtypes, its mode, and its values where there is no
            EMA, as for batch statistics.
        optimizer: Its optimizer, with an EMA in its chain, or an `EMA` object of it.
        name: As in `ema_params`.

    Returns:
        A model of the same class, to call within the current step.

    Examples:
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, oe.ema(), wrt=nnx.Param)
        >>> def loss(model, x):
        ...     target = 1 + oe.nnx.teacher(model, optimizer)(x)
        ...     return jnp.sum((model(x) - target) ** 2) / 2
        >>> print(nnx.grad(loss)(model, jnp.zeros(1))["bias"][...])
        [-1.]
    """
    if not isinstance(optimizer, EMA):
        check_is_optimizer(optimizer)
    ema_arrays = read_ema(model, optimizer, name)
    return _build_model(model, ema_arrays, optimizer.graph, share_frozen=False)


def copy_to(
    model: nnx.Module,
    optimizer: nnx.Optimizer,
    *,
    name: Name = None,
    batch_stats: BatchStats = None,
    forward: Forward = None,
) -> None:
    """Overwrites the model's weights with their EMA. The arguments are as in `ema_model`."""
    averaged_model = ema_model(
        model, optimizer, name=name, share_frozen=True, batch_stats=batch_stats, forward=forward
    )
    trained_or_statistic = nnx.Any(optimizer.wrt, nnx.BatchStat)
    # The averaged model's streams are forks, and the live model must keep its own.
    to_overwrite = nnx.All(trained_or_statistic, nnx.Not(nnx.RngState))
    new_state = nnx.state(averaged_model, to_overwrite, graph=optimizer.graph)
    nnx.update(model, strip_wrappers(new_state))


def check_is_optimizer(optimizer: object) -> None:
    """Raises an error unless the argument is an `nnx.Optimizer`."""
    if isinstance(optimizer, EMA):
        raise TypeError("optimizer is an EMA. For a model on its weights, call its apply_to.")
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}. Pass the nnx.Optimizer, or read a bare "
            "state with ema_params(opt_state, params)."
        )


def read_ema(model: nnx.Module, owner: nnx.Optimizer | EMA, name: Name) -> dict[Path, Leaf]:
    """Returns copies of the EMA's arrays by their paths in the model, in the model's dtypes.

    Outside `jit`, an optimizer that has taken no step yet gives copies of the live weights.
    """
    if isinstance(owner, EMA):
        opt_state = owner.average
        tracked = owner.filter
    else:
        opt_state = owner.opt_state
        tracked = owner.wrt
    parts = find_ema(opt_state, name)
    live_arrays = _arrays_by_path(model, tracked, owner.graph)
    if live_arrays:  # Otherwise an EMA that holds no leaf is no mistake.
        check_readable(opt_state, parts)
    stored_arrays = leaves_of(parts, "ema_params")
    return averaged_leaves(stored_arrays, live_arrays, fresh_paths(parts))


def complete_from_live(
    model: nnx.Module, ema_arrays: dict[Path, Leaf], graph: bool | None, *, share_frozen: bool
) -> dict[Path, Leaf]:
    """Returns an array for every path of the model: the EMA's, or else a copy of the live one.

    With `share_frozen`, an `nnx.Param` that the EMA lacks is the live array itself. Batch
    statistics and random streams are always copied.
    """
    shared_paths = set[Path]()
    if checks.boolean("share_frozen", share_frozen):
        shared_paths.update(_arrays_by_path(model, nnx.Param, graph))

    all_live_arrays = _arrays_by_path(model, only=..., graph=graph)  # `...` selects everything.
    not_averaged = {}
    for path, live_array in all_live_arrays.items():
        if path not in ema_arrays:
            not_averaged[path] = live_array if path in shared_paths else copy_tree(live_array)
    return not_averaged | ema_arrays


def _build_model(
    model: _Model, ema_arrays: dict[Path, Leaf], graph: bool | None, *, share_frozen: bool
) -> _Model:
    """Returns a new model on `ema_arrays`, with its own random streams, that passes no gradient."""
    graphdef, live_state = nnx.split(model, graph=graph)
    arrays = complete_from_live(model, ema_arrays, graph, share_frozen=share_frozen)
    state = Leaves(live_state).rebuild(arrays)

    own_streams = fork_streams(nnx.filter_state(state, nnx.RngState))
    state = nnx.merge_state(state, own_streams)
    return nnx.merge(graphdef, _stop_gradient(state))


def _stop_gradient(state: nnx.State) -> nnx.State:
    """Stops the gradient of the traced arrays. Concrete ones have none, and stay as they are."""
    leaves = Leaves(state)
    traced = {path: leaf for path, leaf in leaves.items() if checks.is_traced(leaf)}
    return leaves.rebuild(jax.lax.stop_gradient(traced))


def _arrays_by_path(model: nnx.Module, only: nnx.filterlib.Filter, graph: bool | None) -> Leaves:
    """Returns the bare arrays of the Variables that the filter `only` selects."""
    return Leaves(strip_wrappers(nnx.state(model, only, graph=graph)))
