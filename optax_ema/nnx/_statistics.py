"""Batch statistics that fit the averaged weights."""

from collections.abc import Callable, Container, Iterable
from typing import Any, Literal, TypeAlias, TypeVar

from flax import nnx

from optax_ema import _batch_stats
from optax_ema._common.storage import copy_tree
from optax_ema._common.trees import Leaves, format_path, is_array
from optax_ema._common.types import Path, PyTree
from optax_ema._common.variables import strip_wrappers
from optax_ema._state.inventory import Inventory

_Model = TypeVar("_Model", bound=nnx.Module)
BatchStats: TypeAlias = Iterable[PyTree] | Literal["live"] | None
Forward: TypeAlias = Callable[[Any, PyTree], object] | None

# It and its complement are exact in float32. Being near 1, it weighs a shared layer's calls alike.
_MOMENTUM = 1 - 2.0**-10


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
        model: Any model. `ema_model` does this itself, if it is given `batch_stats`.
        batches: Any iterable, read once. The first batch is run twice more.
        forward: `forward(model, batch)` runs the model that it is given; by default,
            `model(batch)`. Wrap it in `nnx.jit` for speed.

    Examples:
        >>> model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        >>> oe.nnx.recompute_batch_stats(model, jnp.array([[[0.0], [2.0]], [[4.0], [8.0]]]))
        >>> print(model.mean[...], model.var[...])
        [3.5] [2.5]
    """
    _recompute(model, batches, forward, frozen=())


class StatisticsSource:
    """Where a model on the averaged weights gets its batch statistics from.

    Making one checks the `batch_stats` and `forward` arguments against the model, and changes
    nothing. `averaged` has the paths of the Variables that the EMA holds.
    """

    def __init__(
        self,
        model: nnx.Module,
        optimizer: nnx.Optimizer,
        averaged: Container[Path],
        batch_stats: BatchStats,
        forward: Forward,
    ) -> None:
        is_live = isinstance(batch_stats, str) and batch_stats == "live"
        has_batches = isinstance(batch_stats, Iterable) and not isinstance(batch_stats, str | dict)
        if not (is_live or has_batches or batch_stats is None):
            raise TypeError(
                f"batch_stats is this {type(batch_stats).__name__}: {batch_stats!r:.40}. Pass an "
                'iterable of training batches, or "live".'
            )
        if forward is not None and not has_batches:
            raise ValueError("forward has no batches to run on. Pass them as batch_stats.")
        self._batches: Any = batch_stats if has_batches else None
        self._forward = forward
        self._frozen = set[Path]()
        if is_live:
            return

        layers = _layers_with_live_statistics(model, optimizer.graph, averaged)
        frozen = _frozen_layers(layers, model, optimizer, averaged)
        trained = [layer for layer in layers if layer not in frozen]
        if trained and batch_stats is None:
            raise ValueError(
                f"The batch statistics at {format_path(trained[0])} belong to the live weights, and can "
                "ruin the averaged ones. Pass some training batches as batch_stats=, to recompute "
                'them. batch_stats="live" keeps them, which is right if they are frozen.'
            )
        if trained:  # Otherwise the batches can only be meant for the frozen layers.
            self._frozen = frozen

    def apply(self, model: nnx.Module) -> None:
        """Recomputes the statistics of a model that holds the averaged weights, if asked to."""
        if self._batches is not None:
            _recompute(model, self._batches, self._forward, self._frozen)


def _layers_with_live_statistics(
    model: nnx.Module, graph: bool | None, averaged: Container[Path]
) -> list[Path]:
    statistics = Leaves(nnx.state(model, nnx.BatchStat, graph=graph))
    live = [path for path in statistics if _batch_stats.is_running(path) and path not in averaged]
    return list(dict.fromkeys(path[:-1] for path in live))


def _frozen_layers(
    layers: list[Path], model: nnx.Module, optimizer: nnx.Optimizer, averaged: Container[Path]
) -> set[Path]:
    """Returns those of the layers that have parameters of their own, none of which is trained."""
    if not layers:
        return set()
    params = Leaves(nnx.state(model, nnx.Param, graph=optimizer.graph))
    trained = _trained_parameters(model, optimizer, averaged)
    with_params = {path[:-1] for path in params}
    with_trained_params = {path[:-1] for path in trained}
    return (with_params - with_trained_params).intersection(layers)


def _trained_parameters(
    model: nnx.Module, optimizer: nnx.Optimizer, averaged: Container[Path]
) -> set[Path]:
    """Returns the paths in the optimizer's `wrt`, less those that its state shows to be frozen."""
    paths = set(Leaves(nnx.state(model, optimizer.wrt, graph=optimizer.graph)))
    states = Inventory(optimizer.opt_state).states
    # A label of `optax.set_to_zero` leaves a mask around a state that has no fields.
    if not any(state.path[-1:] == ("inner_state",) and not state.kind.fields for state in states):
        return paths
    with_moments = set[Path]()
    for state in states:
        with_moments.update(leaf.path for leaf in state.moments)
    if () in with_moments:  # Under optax.flatten, the moments do not show their parameters.
        return paths
    # Plain SGD has no moments, so there only the EMA shows what is trained.
    return with_moments or {path for path in paths if path in averaged}


def _recompute(
    model: nnx.Module, batches: Iterable[PyTree], forward: Forward, frozen: Container[Path]
) -> None:
    """The `frozen` layers keep their mode, so those that use their running averages keep them."""
    structure, state = nnx.split(model)
    scratch = nnx.merge(structure, copy_tree(state))
    for path, module in nnx.iter_modules(scratch):
        if isinstance(module, nnx.BatchNorm):
            module.momentum = _MOMENTUM
            if tuple(map(str, path)) not in frozen:
                module.use_running_average = False

    def step(stats: PyTree, batch: PyTree) -> PyTree:
        nnx.update(scratch, copy_tree(stats))
        (forward or _call)(scratch, batch)
        return strip_wrappers(nnx.state(scratch, nnx.BatchStat))

    stats = nnx.state(model, nnx.BatchStat)
    nnx.update(model, _batch_stats.recompute(step, strip_wrappers(stats), batches))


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
