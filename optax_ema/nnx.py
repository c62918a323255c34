"""For Flax NNX: evaluating on the average that an `nnx.Optimizer` holds."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from flax import nnx

from optax_ema import _batch_stats, _placement, _readout

__all__ = ["average_parameters", "copy_to", "ema_model", "recompute_batch_stats"]

_Model = TypeVar("_Model", bound=nnx.Module)

# It and its complement are exact in float32. Being near 1, it weighs a shared layer's calls alike.
_MOMENTUM = 1 - 2.0**-10


def ema_model(model: _Model, optimizer: nnx.Optimizer, *, name: Any = None) -> _Model:
    """An independent model on the averaged weights, with copies of the other Variables.

    If it has BatchNorm layers, call `recompute_batch_stats` on it before you evaluate.

    Args:
        model: The live model, which is left as it is.
        optimizer: Its optimizer, with an average in its chain.
        name: As in `ema_params`.

    Examples:
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> tx = optax.chain(optax.sgd(1.0), oe.ema(0.5))
        >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> _ = optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
        >>> print(model.bias[...], oe.nnx.ema_model(model, optimizer).bias[...])
        [-1.] [-0.5]
    """
    averaged = _independent(model)
    copy_to(averaged, optimizer, name=name)
    return averaged


def copy_to(model: nnx.Module, optimizer: nnx.Optimizer, *, name: Any = None) -> None:
    """Overwrites the model's weights with their average. The arguments are those of `ema_model`."""
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}. Pass the nnx.Optimizer, or read a bare "
            "state with ema_params(opt_state, params)."
        )
    params = nnx.state(model, optimizer.wrt)
    nnx.update(model, _readout.ema_params(optimizer.opt_state, params, name=name))


@contextlib.contextmanager
def average_parameters(
    model: _Model, optimizer: nnx.Optimizer, *, name: Any = None
) -> Iterator[_Model]:
    """Swaps the average in for a `with` block. The arguments are those of `ema_model`.

    Afterwards, even after an exception, every Variable is as it was: weights, batch statistics and
    random streams. So are the switches that `model.eval()` sets. A checkpoint saved inside the
    block holds the averaged weights in place of the live ones.
    """
    variables = [(v, v.get_raw_value()) for _, v in nnx.to_flat_state(_variables(model))]
    switches = [
        (module, attribute, value)
        for _, module in nnx.iter_modules(model)
        for attribute, value in vars(module).items()
        if value is None or isinstance(value, bool)
    ]
    try:
        # The block gets copies, so that it may donate them.
        nnx.update(model, _placement.copied(_variables(model)))
        copy_to(model, optimizer, name=name)
        yield model
    finally:
        for variable, value in variables:
            variable.set_raw_value(value)
        for module, attribute, value in switches:
            if getattr(module, attribute, value) is not value:
                setattr(module, attribute, value)


def recompute_batch_stats(
    model: _Model, batches: Iterable[Any], forward: Callable[[_Model, Any], Any] | None = None
) -> None:
    """Recomputes BatchNorm's statistics for the model's weights, in place, as torch's `update_bn`.

    The live statistics belong to the live weights, and can ruin the averaged ones. The new ones are
    the plain mean over the batches, whatever each layer's momentum. Nothing else changes: not the
    momenta, the mode or the random streams. Dropout runs in the mode that it is in.

    Args:
        model: Usually the result of `ema_model`.
        batches: Any iterable, read once. The first batch is run twice more.
        forward: `forward(model, batch)` runs the model that it is given; by default,
            `model(batch)`. Wrap it in `nnx.jit` for speed.

    Examples:
        >>> model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        >>> oe.nnx.recompute_batch_stats(model, jnp.array([[[0.0], [2.0]], [[4.0], [8.0]]]))
        >>> print(model.mean[...], model.var[...])
        [3.5] [2.5]
    """
    scratch = _independent(model)
    for _, module in nnx.iter_modules(scratch):
        if isinstance(module, nnx.BatchNorm):
            module.momentum, module.use_running_average = _MOMENTUM, False

    def step(stats: Any, batch: Any) -> Any:
        nnx.update(scratch, _placement.copied(stats))
        (forward or operator.call)(scratch, batch)
        return nnx.state(scratch, nnx.BatchStat)

    nnx.update(model, _batch_stats.recompute(step, nnx.state(model, nnx.BatchStat), batches))


def _variables(model: nnx.Module) -> Any:
    return nnx.state(model, nnx.Variable)


def _independent(model: _Model) -> _Model:
    graph, state = nnx.split(model)
    return nnx.merge(graph, _placement.copied(state))
