"""Decides where a model on the averaged weights gets its batch statistics from.

The live statistics were measured with the live weights, and may not fit the averaged ones. So the
user must choose, by the `batch_stats` argument:

    "live"     Keeps the live statistics.
    batches    Recomputes them. Frozen layers beside trained ones stay in their own mode.
    None       Keeps them if all their layers are frozen, and raises an error otherwise.

Nothing here changes a model. `_recompute.recompute_in_place` carries the plan out.
"""

from collections.abc import Container, Iterable
from typing import Literal, TypeAlias

from flax import nnx

from optax_ema._batch_stats import is_running_statistic
from optax_ema._common.trees import Leaves, ancestors, format_path
from optax_ema._common.types import Path, PyTree
from optax_ema._state.inventory import Inventory, ListedState
from optax_ema.nnx._recompute import Forward, RecomputePlan

BatchStats: TypeAlias = Iterable[PyTree] | Literal["live"] | None


def plan_recompute(
    model: nnx.Module,
    optimizer: nnx.Optimizer,
    averaged_paths: Container[Path],
    batch_stats: BatchStats,
    forward: Forward,
) -> RecomputePlan | None:
    """Returns how to recompute the batch statistics, or None to keep the live ones.

    Args:
        model: The live model.
        optimizer: Its optimizer, which shows what is frozen.
        averaged_paths: The paths of the model's arrays that the EMA holds.
        batch_stats: As in `ema_model`.
        forward: As in `ema_model`.
    """
    asks_for_live = isinstance(batch_stats, str) and batch_stats == "live"
    batches = None if asks_for_live else _checked_batches(batch_stats)
    if forward is not None and batches is None:
        raise ValueError("forward has no batches to run on. Pass them as batch_stats.")
    if asks_for_live:
        return None

    layers = _layers_with_live_statistics(model, optimizer.graph, averaged_paths)
    frozen_layers = _frozen_among(layers, model, optimizer, averaged_paths)
    trained_layers = [layer for layer in layers if layer not in frozen_layers]

    if batches is None:
        if trained_layers:
            raise ValueError(
                f"The batch statistics at {format_path(trained_layers[0])} belong to the live "
                "weights, and can ruin the averaged ones. Pass some training batches as "
                'batch_stats=, to recompute them. batch_stats="live" keeps them, which is right '
                "if they are frozen."
            )
        return None
    if not trained_layers:
        # The batches can only be meant for the frozen layers, so none of those is spared.
        return RecomputePlan(batches, forward, frozen_layers=())
    return RecomputePlan(batches, forward, frozen_layers)


def _checked_batches(batch_stats: object) -> Iterable[PyTree] | None:
    """Returns `batch_stats` if it is None or an iterable of batches, and else raises an error."""
    if batch_stats is None:
        return None
    # A string such as "frozen" and a dict such as {"mean": ...} are iterable, but hold no batches.
    if isinstance(batch_stats, str | dict) or not isinstance(batch_stats, Iterable):
        raise TypeError(
            f"batch_stats is this {type(batch_stats).__name__}: {batch_stats!r:.40}. Pass an "
            'iterable of training batches, or "live".'
        )
    return batch_stats


def _layers_with_live_statistics(
    model: nnx.Module, graph: bool | None, averaged_paths: Container[Path]
) -> list[Path]:
    """Returns the paths of the layers with a running mean or variance that the EMA lacks."""
    layers = []
    for path in Leaves(nnx.state(model, nnx.BatchStat, graph=graph)):
        if is_running_statistic(path) and path not in averaged_paths:
            layers.append(_layer_of(path))
    return list(dict.fromkeys(layers))  # Each layer once, in order.


def _frozen_among(
    layers: list[Path], model: nnx.Module, optimizer: nnx.Optimizer, averaged_paths: Container[Path]
) -> set[Path]:
    """Returns those of the layers that have parameters of their own, none of which is trained."""
    if not layers:
        return set()
    parameters = Leaves(nnx.state(model, nnx.Param, graph=optimizer.graph))
    trained_parameters = _trained_parameters(model, optimizer, averaged_paths)
    layers_with_parameters = {_layer_of(path) for path in parameters}
    layers_with_trained_parameters = {_layer_of(path) for path in trained_parameters}
    return (layers_with_parameters - layers_with_trained_parameters).intersection(layers)


def _trained_parameters(
    model: nnx.Module, optimizer: nnx.Optimizer, averaged_paths: Container[Path]
) -> set[Path]:
    """Returns the paths of the parameters that the optimizer trains.

    A parameter is frozen either by being outside the optimizer's `wrt`, or by a label, as in
    `optax.partition({"train": optax.adam(...), "freeze": optax.set_to_zero()}, labels)`. The state
    does not list the parameters under "freeze", so they are inferred from what it lacks for them:
    moments or, under an optimizer that has none, an EMA. So a parameter that plain SGD trains and
    that is not averaged passes for frozen, if some label freezes others. And beside plain SGD, a
    frozen one that is averaged passes for trained.
    """
    in_wrt = set(Leaves(nnx.state(model, optimizer.wrt, graph=optimizer.graph)))
    optax_states = Inventory(optimizer.opt_state).states  # One for each transformation.
    if not any(_is_freezing_label(state) for state in optax_states):
        return in_wrt

    with_moments = set[Path]()
    for state in optax_states:
        with_moments.update(moment.path for moment in state.moments)
    if () in with_moments:
        # Under `optax.flatten` a moment is one vector, whose empty path names no parameter.
        return in_wrt
    if with_moments and not _trains_without_moments(optax_states):
        return with_moments
    # Plain SGD has no moments, so there only the EMA shows what is trained.
    return with_moments | {path for path in in_wrt if path in averaged_paths}


def _trains_without_moments(optax_states: list[ListedState]) -> bool:
    """Returns whether some label neither has moments nor freezes, as with plain SGD."""
    explained = set[Path]()
    for state in optax_states:
        if state.moments or _is_freezing_label(state):
            explained.update(ancestors(state.labels))  # The label, and those around it, down to ().
    return any(state.labels not in explained for state in optax_states)


def _is_freezing_label(state: ListedState) -> bool:
    """Returns whether this is the state of `optax.set_to_zero()` under a label.

    `optax.partition` stores that as `MaskedState(inner_state=EmptyState())`. Any other masked
    transformation without a state looks the same. `optax.sgd` does not: it is a chain, whose states
    lie at `inner_state/0` and `inner_state/1`.
    """
    is_directly_in_wrapper = state.path[-1:] == ("inner_state",)
    return is_directly_in_wrapper and not state.kind.fields


def _layer_of(path: Path) -> Path:
    """Returns the path of the layer that owns a Variable: `("norm",)` for `("norm", "mean")`."""
    return path[:-1]
