"""Models on the average that an `nnx.Optimizer` holds."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import jax
from flax import nnx

from optax_ema._common import checks
from optax_ema._common.storage import copy_tree
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Leaf, Name, Path
from optax_ema._common.variables import strip_wrappers, value_of
from optax_ema._state.read import averaged_leaves, check_readable, fresh_paths
from optax_ema._state.search import find_ema, leaves_of
from optax_ema.nnx._ema import EMA
from optax_ema.nnx._lock import locked
from optax_ema.nnx._statistics import BatchStats, Forward, StatisticsSource
from optax_ema.nnx._streams import forked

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
    """An independent model on the averaged weights, with copies of the other Variables.

    Like a `teacher`, it passes no gradient, and has random streams of its own.

    Args:
        model: The live model, which is left as it is.
        optimizer: Its optimizer, with an average in its chain.
        name: As in `ema_params`.
        share_frozen: Makes no copy of the weights that are not averaged, such as the base under
            LoRA. A step that donates the live model then invalidates the result.
        batch_stats: Training batches to recompute BatchNorm's statistics from, or `"live"` to keep
            the live model's. A model with BatchNorm needs one of the two, unless the parameters of
            those layers are frozen.
        forward: As in `recompute_batch_stats`.

    Examples:
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> tx = optax.chain(optax.sgd(1.0), oe.ema(0.5))
        >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> _ = optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
        >>> print(model.bias[...], oe.nnx.ema_model(model, optimizer).bias[...])
        [-1.] [-0.5]
    """
    averaged = _averaged_values(model, _checked(optimizer), name)
    statistics = StatisticsSource(model, optimizer, averaged, batch_stats, forward)
    result = _second_model(model, averaged, optimizer.graph, share_frozen)
    statistics.apply(result)
    return result


def teacher(model: _Model, optimizer: nnx.Optimizer | EMA, *, name: Name = None) -> _Model:
    """The averaged model, to train against. Make it inside the step, where it copies no weight.

    It passes no gradient to any Variable, and nothing that it does changes `model`. Its random
    streams are independent of the student's, and new on every step in which the student draws. A
    second teacher made before the student draws has the first one's streams, so for two views call
    one teacher twice.

    Args:
        model: The student. The teacher has its dtypes, its mode, and its values where there is no
            average, as for batch statistics.
        optimizer: Its optimizer, with an average in its chain, or an `EMA` of it.
        name: As in `ema_params`.

    Examples:
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, oe.ema(), wrt=nnx.Param)
        >>> def loss(model, x):
        ...     target = 1 + oe.nnx.teacher(model, optimizer)(x)
        ...     return jnp.sum((model(x) - target) ** 2) / 2
        >>> print(nnx.grad(loss)(model, jnp.zeros(1))["bias"][...])
        [-1.]
    """
    holder = optimizer if isinstance(optimizer, EMA) else _checked(optimizer)
    averaged = _averaged_values(model, holder, name)
    return _second_model(model, averaged, holder.graph, share_frozen=False)


def copy_to(
    model: nnx.Module,
    optimizer: nnx.Optimizer,
    *,
    name: Name = None,
    batch_stats: BatchStats = None,
    forward: Forward = None,
) -> None:
    """Overwrites the model's weights with their average. The arguments are as in `ema_model`."""
    averaged = ema_model(
        model, optimizer, name=name, share_frozen=True, batch_stats=batch_stats, forward=forward
    )
    overwritten = nnx.Any(optimizer.wrt, nnx.BatchStat)
    without_streams = nnx.All(overwritten, nnx.Not(nnx.RngState))
    nnx.update(model, strip_wrappers(nnx.state(averaged, without_streams, graph=optimizer.graph)))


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
    """Swaps the average in for a `with` block. The arguments are those of `ema_model`.

    Afterwards, even after an exception, every Variable is as it was: weights, batch statistics and
    random streams. So are the switches that `model.eval()` sets. Inside the block the optimizer
    can be neither saved nor stepped, since that would lose the live weights. So pass a jitted
    evaluation the model alone. `optimizer.step` can still be read.
    """
    graph = _checked(optimizer).graph
    averaged = _averaged_values(model, optimizer, name)
    statistics = StatisticsSource(model, optimizer, averaged, batch_stats, forward)
    state = nnx.state(model, nnx.Variable, graph=graph)
    variables = [(v, value_of(v.get_raw_value())) for _, v in nnx.to_flat_state(state)]
    switches = [
        (module, attribute, value)
        for _, module in nnx.iter_modules(model, graph=graph)
        for attribute, value in vars(module).items()
        if value is None or isinstance(value, bool)
    ]
    try:
        # The block gets copies, so that it may donate them.
        values = _other_values(model, averaged, graph, share_frozen) | averaged
        nnx.update(model, Leaves(strip_wrappers(state)).rebuild(values))
        statistics.apply(model)
        with locked(optimizer):
            yield model
    finally:
        for variable, value in variables:
            nnx.update(variable, value)
        for module, attribute, value in switches:
            if getattr(module, attribute, value) is not value:
                setattr(module, attribute, value)


def _averaged_values(
    model: nnx.Module, holder: nnx.Optimizer | EMA, name: Name
) -> dict[Path, Leaf]:
    """Returns the EMA's values by their paths in the model, in the model's dtypes."""
    if isinstance(holder, EMA):
        state, tracked = holder.average, holder.filter
    else:
        state, tracked = holder.opt_state, holder.wrt
    parts = find_ema(state, name)
    live = _arrays(model, tracked, holder.graph)
    if live:
        check_readable(state, parts)
    return averaged_leaves(leaves_of(parts, "ema_params"), live, fresh_paths(parts))


def _other_values(
    model: nnx.Module, averaged: dict[Path, Leaf], graph: bool | None, share_frozen: bool
) -> dict[Path, Leaf]:
    """Returns a copy of each of the model's arrays that is not averaged."""
    shared = (
        _arrays(model, nnx.Param, graph) if checks.boolean("share_frozen", share_frozen) else {}
    )
    values = {}
    for path, array in _arrays(model, ..., graph).items():
        if path not in averaged:
            values[path] = array if path in shared else copy_tree(array)
    return values


def _second_model(
    model: _Model, averaged: dict[Path, Leaf], graph: bool | None, share_frozen: bool
) -> _Model:
    """Returns a model with these values, which has its own random streams and no gradient."""
    structure, state = nnx.split(model, graph=graph)
    state = Leaves(state).rebuild(_other_values(model, averaged, graph, share_frozen) | averaged)
    leaves = Leaves(nnx.merge_state(state, forked(nnx.filter_state(state, nnx.RngState))))
    traced = {path: leaf for path, leaf in leaves.items() if checks.is_traced(leaf)}
    return nnx.merge(structure, leaves.rebuild(jax.lax.stop_gradient(traced)))


def _arrays(model: nnx.Module, only: nnx.filterlib.Filter, graph: bool | None) -> Leaves:
    return Leaves(strip_wrappers(nnx.state(model, only, graph=graph)))


def _checked(optimizer: nnx.Optimizer) -> nnx.Optimizer:
    if isinstance(optimizer, EMA):
        raise TypeError("optimizer is an EMA. For a model on its weights, call its apply_to.")
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}. Pass the nnx.Optimizer, or read a bare "
            "state with ema_params(opt_state, params)."
        )
    return optimizer
