"""Models on the average that an `nnx.Optimizer` holds."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import jax
from flax import nnx

from optax_ema import _batch_stats
from optax_ema._base import checks
from optax_ema._base.trees import Leaves, is_array
from optax_ema._base.types import Leaf, Name, Path, PyTree
from optax_ema._base.variables import unwrapped, value_of
from optax_ema._state.read import averaged_leaves, ema_params, refuse_misplaced
from optax_ema._state.search import find_average, leaves_of
from optax_ema._storage import copied
from optax_ema.nnx._lock import locked
from optax_ema.nnx._streams import forked

_Model = TypeVar("_Model", bound=nnx.Module)

# It and its complement are exact in float32. Being near 1, it weighs a shared layer's calls alike.
_MOMENTUM = 1 - 2.0**-10


def ema_model(
    model: _Model, optimizer: nnx.Optimizer, *, name: Name = None, share_frozen: bool = False
) -> _Model:
    """An independent model on the averaged weights, with copies of the other Variables.

    If it has BatchNorm layers, call `recompute_batch_stats` on it before you evaluate. Like a
    `teacher`, it passes no gradient, and has random streams of its own.

    Args:
        model: The live model, which is left as it is.
        optimizer: Its optimizer, with an average in its chain.
        name: As in `ema_params`.
        share_frozen: Makes no copy of the weights that are not averaged, such as the base under
            LoRA. A step that donates the live model then invalidates the result.

    Examples:
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> tx = optax.chain(optax.sgd(1.0), oe.ema(0.5))
        >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> _ = optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
        >>> print(model.bias[...], oe.nnx.ema_model(model, optimizer).bias[...])
        [-1.] [-0.5]
    """
    structure, state = nnx.split(model, graph=_checked(optimizer).graph)
    state = Leaves(state).rebuild(_evaluation_values(model, optimizer, name, share_frozen))
    leaves = Leaves(nnx.merge_state(state, forked(nnx.filter_state(state, nnx.RngState))))
    traced = {path: leaf for path, leaf in leaves.items() if checks.is_traced(leaf)}
    return nnx.merge(structure, leaves.rebuild(jax.lax.stop_gradient(traced)))


def teacher(model: _Model, optimizer: nnx.Optimizer, *, name: Name = None) -> _Model:
    """The averaged model, to train against. Make it inside the step, where it copies no weight.

    It passes no gradient to any Variable, and nothing that it does changes `model`. Its random
    streams are independent of the student's, and new on every step in which the student draws. A
    second teacher made before the student draws has the first one's streams, so for two views call
    one teacher twice.

    Args:
        model: The student. The teacher has its dtypes, its mode, and its values where there is no
            average, as for batch statistics.
        optimizer: Its optimizer, with an average in its chain.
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
    return ema_model(model, optimizer, name=name)


def copy_to(model: nnx.Module, optimizer: nnx.Optimizer, *, name: Name = None) -> None:
    """Overwrites the model's weights with their average. `name` is as in `ema_params`."""
    params = nnx.state(model, _checked(optimizer).wrt, graph=optimizer.graph)
    nnx.update(model, ema_params(optimizer.opt_state, unwrapped(params), name=name))


@contextlib.contextmanager
def average_parameters(
    model: _Model, optimizer: nnx.Optimizer, *, name: Name = None, share_frozen: bool = False
) -> Iterator[_Model]:
    """Swaps the average in for a `with` block. The arguments are those of `ema_model`.

    Afterwards, even after an exception, every Variable is as it was: weights, batch statistics and
    random streams. So are the switches that `model.eval()` sets. Inside the block the optimizer
    can be neither saved nor stepped, since that would lose the live weights. So pass a jitted
    evaluation the model alone. `optimizer.step` can still be read.
    """
    graph = _checked(optimizer).graph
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
        values = _evaluation_values(model, optimizer, name, share_frozen)
        nnx.update(model, Leaves(unwrapped(state)).rebuild(values))
        with locked(optimizer):
            yield model
    finally:
        for variable, value in variables:
            nnx.update(variable, value)
        for module, attribute, value in switches:
            if getattr(module, attribute, value) is not value:
                setattr(module, attribute, value)


def recompute_batch_stats(
    model: _Model,
    batches: Iterable[PyTree],
    forward: Callable[[_Model, PyTree], object] | None = None,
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
    structure, state = nnx.split(model)
    scratch = nnx.merge(structure, copied(state))
    for _, module in nnx.iter_modules(scratch):
        if isinstance(module, nnx.BatchNorm):
            module.momentum, module.use_running_average = _MOMENTUM, False

    def step(stats: PyTree, batch: PyTree) -> PyTree:
        nnx.update(scratch, copied(stats))
        (forward or _call)(scratch, batch)
        return unwrapped(nnx.state(scratch, nnx.BatchStat))

    stats = nnx.state(model, nnx.BatchStat)
    nnx.update(model, _batch_stats.recompute(step, unwrapped(stats), batches))


def _evaluation_values(
    model: nnx.Module, optimizer: nnx.Optimizer, name: Name, share_frozen: bool
) -> dict[Path, Leaf]:
    """A value for each of the model's arrays: its average if it has one, and else a copy."""

    def arrays(*filters: nnx.filterlib.Filter) -> Leaves:
        return Leaves(unwrapped(nnx.state(model, *filters, graph=optimizer.graph)))

    parts = find_average(optimizer.opt_state, name)
    if trained := arrays(optimizer.wrt):
        refuse_misplaced(optimizer.opt_state, parts)
    averaged = averaged_leaves(leaves_of(parts, "ema_params"), trained)
    shared = arrays(nnx.Param) if checks.flag("share_frozen", share_frozen) else {}
    others = {p: x if p in shared else copied(x) for p, x in arrays().items() if p not in averaged}
    return others | averaged


def _call(model: PyTree, batch: PyTree) -> None:
    try:
        model(batch)
    except (AttributeError, TypeError) as error:
        if is_array(batch):
            raise
        raise TypeError(
            f"model(batch) failed on a batch that is a {type(batch).__name__}. Say how to run the "
            "model on it, as with forward=lambda model, batch: model(batch[0])."
        ) from error


def _checked(optimizer: nnx.Optimizer) -> nnx.Optimizer:
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}. Pass the nnx.Optimizer, or read a bare "
            "state with ema_params(opt_state, params)."
        )
    return optimizer
