"""Recomputes a model's batch statistics for the weights that it holds.

The arithmetic is in `optax_ema._batch_stats`, which Linen shares. This module runs the NNX model.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from flax import nnx

from optax_ema import _batch_stats
from optax_ema._common.storage import copy_tree
from optax_ema._common.trees import is_array
from optax_ema._common.types import Path, PyTree
from optax_ema._common.variables import strip_wrappers

_Model = TypeVar("_Model", bound=nnx.Module)

# `forward(model, batch)` runs a model on a batch. None stands for `model(batch)`.
Forward: TypeAlias = Callable[[Any, PyTree], object] | None

# Every BatchNorm gets this momentum during the recomputation. Both it and `1 - momentum` are exact
# in float32. It is near 1, so that a layer that is called twice in a pass weighs both calls alike.
# `_batch_stats.recompute` still measures the momentum, for such layers and for Linen's.
_MOMENTUM = 1 - 2.0**-10


class RecomputePlan(NamedTuple):
    """How to recompute a model's batch statistics.

    Attributes:
        batches: The training batches, which are read once.
        forward: Runs the model on a batch.
        frozen_layers: The paths of the BatchNorm layers that stay in their own mode. If that is
            `use_running_average=True`, they keep their statistics. All others run in training mode.
    """

    batches: Iterable[PyTree]
    forward: Forward
    frozen_layers: Container[Path]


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
    recompute_in_place(model, RecomputePlan(batches, forward, frozen_layers=()))


def recompute_in_place(model: nnx.Module, plan: RecomputePlan) -> None:
    """Runs a copy of `model` on the plan's batches, and writes only the new statistics back."""
    scratch_model = _copy_in_training_mode(model, plan.frozen_layers)
    forward = plan.forward or _default_forward

    def update_stats(stats: PyTree, batch: PyTree) -> PyTree:
        nnx.update(scratch_model, copy_tree(stats))
        forward(scratch_model, batch)
        return strip_wrappers(nnx.state(scratch_model, nnx.BatchStat))

    old_stats = strip_wrappers(nnx.state(model, nnx.BatchStat))
    new_stats = _batch_stats.recompute(update_stats, old_stats, plan.batches)
    nnx.update(model, new_stats)


def _copy_in_training_mode(model: nnx.Module, frozen_layers: Container[Path]) -> nnx.Module:
    """Returns a copy of `model` with its BatchNorms in training mode. Frozen ones keep theirs."""
    graphdef, state = nnx.split(model)
    copied = nnx.merge(graphdef, copy_tree(state))
    for keys, module in nnx.iter_modules(copied):
        if not isinstance(module, nnx.BatchNorm):
            continue
        module.momentum = _MOMENTUM
        path = tuple(str(key) for key in keys)
        if path not in frozen_layers:
            module.use_running_average = False
    return copied


def _default_forward(model: PyTree, batch: PyTree) -> None:
    """Calls `model(batch)`. If that fails on a batch such as `(x, labels)`, suggests `forward=`."""
    try:
        model(batch)
    except (AttributeError, TypeError) as error:
        if is_array(batch):
            raise
        raise TypeError(
            f"model(batch) failed on a batch that is a {type(batch).__name__}. Say how to run the "
            "model on it, as with forward=lambda model, batch: model(batch[0])."
        ) from error
