"""`accumulated_value_and_grad`: what it takes from the user, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._common import checks
from optax_ema._common.dtypes import is_float, is_real_float
from optax_ema._common.storage import ByPath
from optax_ema._common.trees import Leaves, is_array, is_numeric
from optax_ema._common.types import DType, Params, PyTree, Unchecked
from optax_ema._common.variables import is_nnx_module
from optax_ema._gradients.devices import AxisNames, as_axis_names
from optax_ema._gradients.loop import Accumulated, accumulate
from optax_ema._gradients.sums import checked_sum_dtype

# Flax's fp8 layers keep their scales in this collection, and get their new values as "gradients".
FP8_COLLECTION = "_overwrite_with_gradient"
FP8_ERROR = (
    f"The parameters include {FP8_COLLECTION!r}, the scales of fp8 layers. Their gradients are "
    "their new values, and a sum of those means nothing. Take a step for each batch with "
    "jax.value_and_grad, or use layers without fp8."
)


def accumulated_value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    sum_dtype: DType = None,
    axis_name: Hashable = None,
) -> Callable[..., tuple[Any, Params]]:
    """Like `jax.value_and_grad`, for a large batch that runs as several micro-batches.

    The result is the weighted mean of the micro-batches' losses, and its gradient. Each layer of a
    scanned model adds its gradient to the sum in place, so the step holds one tree of gradients.
    There is no state, so the optimizer and the EMA step once for each large batch. It needs JAX
    0.10 or later.

    Args:
        loss_fn: `loss_fn(params, microbatch, *args)` returns the mean loss of one micro-batch.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        sum_dtype: The dtype in which to add up the gradients. None means their own, except that it
            is float32 for float16, and for more than 16 micro-batches in bfloat16.
        axis_name: The axis of `shard_map` or `pmap` over which the examples are split, or several.
            The loss and the gradient are then those of all the devices' micro-batches.

    Returns:
        A function `(params, microbatches, *args, weights=None)`, which returns `(loss, grads)`, or
        `((loss, aux), grads)` with `aux` stacked. Every leaf of `microbatches` has a leading axis
        of micro-batches. `weights` has a number for each, which is what its loss is the mean over,
        such as its count of tokens. None means equal weights. A micro-batch of weight 0 counts for
        nothing, even if its loss is 0/0, and its `aux` is zeros. A negative weight is an error, or
        gives NaN if it is traced. The loss is at least float32. The gradients have the parameters'
        dtypes, and are None for a leaf that is not a float, as in Equinox.

    Examples:
        >>> def loss_fn(w, microbatch):
        ...     x, mask = microbatch
        ...     return (w * x * mask).sum() / mask.sum()
        >>> x = jnp.array([[1.0, 2.0, 3.0], [10.0, 0.0, 0.0]])
        >>> mask = jnp.array([[1.0, 1.0, 1.0], [1.0, 0.0, 0.0]])
        >>> value_and_grad = oe.accumulated_value_and_grad(loss_fn)
        >>> loss, grad = value_and_grad(0.5, (x, mask), weights=mask.sum(axis=1))
        >>> print(loss, grad)  # The mean of the four examples is 4.
        2.0 4.0
    """
    options = checked_options(loss_fn, has_aux, sum_dtype, axis_name)

    def value_and_grad(
        params: Params, microbatches: PyTree, *args: Any, weights: Unchecked = None
    ) -> tuple[Any, Params]:
        if is_nnx_module(params):
            raise TypeError(
                "params is an NNX model, whose random streams and batch statistics would not "
                "advance here. Use optax_ema.nnx.accumulated_value_and_grad."
            )
        leaves = Leaves(params)

        def stateless_loss(trained: ByPath, state: ByPath, microbatch: PyTree) -> PyTree:
            output = loss_fn(leaves.rebuild(trained), microbatch, *args)
            loss, aux = loss_and_aux(output, options.has_aux)
            return loss, aux, state

        trained = differentiable(leaves)
        result = accumulate(
            stateless_loss, trained, {}, microbatches, weights, options.sum_dtype, options.axes
        )
        return as_value_and_grad(result, leaves, options.has_aux)

    return value_and_grad


class AccumulationOptions(NamedTuple):
    """The checked options of `accumulated_value_and_grad`. `axes` holds its `axis_name`."""

    has_aux: bool
    sum_dtype: np.dtype | None
    axes: AxisNames


def checked_options(
    loss_fn: Unchecked, has_aux: Unchecked, sum_dtype: Unchecked, axis_name: Unchecked
) -> AccumulationOptions:
    """Checks the arguments of `accumulated_value_and_grad`, and the version of JAX."""
    if jax.__version_info__ < (0, 10):
        raise ImportError(
            f"accumulated_value_and_grad needs JAX 0.10 or later, and this is {jax.__version__}. "
            "Upgrade JAX, or accumulate with optax.MultiSteps."
        )
    if not callable(loss_fn):
        raise TypeError(
            f"loss_fn is a {type(loss_fn).__name__}. Pass a function, and then call the result: "
            "accumulated_value_and_grad(loss_fn)(params, microbatches)."
        )
    return AccumulationOptions(
        checks.boolean("has_aux", has_aux), checked_sum_dtype(sum_dtype), as_axis_names(axis_name)
    )


def differentiable(params: Leaves) -> ByPath:
    """Returns the leaves that get a gradient, and raises an error if there is none.

    A tree of floats alone is one that `jax.grad` takes, and all its leaves get one. Any other is
    like an Equinox model, where only arrays do: its Python floats are settings, as a dropout rate.
    """
    if any(FP8_COLLECTION in path for path in params):
        raise ValueError(FP8_ERROR)

    floats = {path: leaf for path, leaf in params.items() if is_numeric(leaf) and is_float(leaf)}
    if len(floats) < len(params):
        floats = {path: leaf for path, leaf in floats.items() if is_array(leaf)}
    if not floats:
        raise ValueError(
            "There is no array of floats to take the gradient of. Pass the parameters first and "
            "the micro-batches second. In NNX, pass a wrt that selects some of the model's."
        )
    return floats


def loss_and_aux(output: Unchecked, has_aux: bool) -> tuple[jax.Array, PyTree]:
    """Splits what `loss_fn` returned, and checks that the loss is one float."""
    is_pair = isinstance(output, tuple | list) and len(output) == 2
    if has_aux and not is_pair:
        raise TypeError("has_aux=True, but loss_fn did not return a pair. Return (loss, aux).")
    loss, aux = output if has_aux else (output, None)

    if not is_numeric(loss):
        raise TypeError(
            f"loss_fn returned a {type(loss).__name__} as its loss. Return a scalar, or return "
            "(loss, aux) and pass has_aux=True."
        )
    loss = jnp.asarray(loss)
    if loss.shape != () or not is_real_float(loss):
        raise TypeError(
            f"loss_fn returned a loss of dtype {loss.dtype} and shape {loss.shape}. Return one "
            "float, the mean over the micro-batch."
        )
    return loss, aux


def as_value_and_grad(result: Accumulated, params: Leaves, has_aux: bool) -> tuple[Any, Params]:
    """Returns the loop's results in the form that `jax.value_and_grad` gives."""
    grads = params.rebuild({path: result.grads.get(path) for path in params})
    if has_aux:
        return (result.loss, result.aux), grads
    return result.loss, grads
