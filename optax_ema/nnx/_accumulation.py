"""`accumulated_value_and_grad` for an NNX model, whose state advances with each micro-batch.

The loop is in `optax_ema._gradients`. This module turns the model into arrays for it, and back.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import jax
from flax import nnx

from optax_ema._common.storage import ByPath
from optax_ema._common.trees import Leaves, ancestors, is_numeric, strip_value_keys
from optax_ema._common.types import DType, Path, PyTree, Unchecked
from optax_ema._common.variables import strip_wrappers
from optax_ema._gradients import accumulation
from optax_ema._gradients.loop import accumulate


def accumulated_value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    wrt: nnx.filterlib.Filter = nnx.Param,
    sum_dtype: DType = None,
    axis_name: Hashable = None,
) -> Callable[..., tuple[Any, nnx.State]]:
    """Like `nnx.value_and_grad`, for a large batch that runs as several micro-batches.

    It is `optax_ema.accumulated_value_and_grad` for a model. Random streams and batch statistics
    advance from one micro-batch to the next, and end in the model, as in a Python loop. So do those
    of the further arguments, such as an `nnx.Rngs`. A micro-batch of weight 0 advances nothing.

    Args:
        loss_fn: `loss_fn(model, microbatch, *args)` returns the mean loss of one micro-batch.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        wrt: The Variables to take the gradient of, as in `nnx.Optimizer`. All micro-batches see the
            same values of them, and the model keeps those, even if a layer assigns to them.
        sum_dtype: As in `optax_ema.accumulated_value_and_grad`.
        axis_name: As in `optax_ema.accumulated_value_and_grad`.

    Returns:
        A function `(model, microbatches, *args, weights=None)`, which returns `(loss, grads)`, or
        `((loss, aux), grads)` with `aux` stacked. `grads` is like `nnx.state(model, wrt)`.

    Examples:
        >>> model = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
        >>> value_and_grad = oe.nnx.accumulated_value_and_grad(lambda model, x: model(x).mean())
        >>> loss, grads = value_and_grad(model, jnp.array([[[2.0]], [[6.0]]]), weights=[3, 1])
        >>> print(grads["kernel"][...])
        [[3.]]
    """
    options = accumulation.checked_options(loss_fn, has_aux, sum_dtype, axis_name)

    def value_and_grad(
        model: nnx.Module, microbatches: PyTree, *args: Any, weights: Unchecked = None
    ) -> tuple[Any, nnx.State]:
        # The model and the arguments are one graph, since they may share Variables. The loop works
        # on a copy whose Variables hold plain arrays.
        objects = (model, args)
        copies = nnx.with_vars(objects, hijax=False, ref=False)
        params = _trained_leaves(copies[0], wrt)
        trained = accumulation.differentiable(params)

        graphdef, all_state = nnx.split(copies, graph=True)
        leaves = Leaves(all_state)
        state = _state_leaves(all_state)
        for path in trained:
            del state[_in_model(path)]

        def stateful_loss(trained: ByPath, state: ByPath, microbatch: PyTree) -> PyTree:
            values = state | {_in_model(path): param for path, param in trained.items()}
            model, args = nnx.merge(graphdef, leaves.rebuild(values), copy=True)
            output = loss_fn(model, microbatch, *args)
            loss, aux = accumulation.loss_and_aux(output, options.has_aux)

            new_leaves = Leaves(nnx.state((model, args), graph=True))
            _check_same_variables(leaves, new_leaves)
            return loss, aux, {path: new_leaves[path] for path in state}

        result = accumulate(
            stateful_loss, trained, state, microbatches, weights, options.sum_dtype, options.axes
        )
        _write_back(objects, leaves, result.state)
        return accumulation.as_value_and_grad(result, params, options.has_aux)

    return value_and_grad


def _trained_leaves(model: nnx.Module, wrt: nnx.filterlib.Filter) -> Leaves:
    """Returns the leaves of the model that `wrt` selects."""
    variables = nnx.state(model, wrt, graph=True)
    for _, variable in nnx.to_flat_state(variables):
        # `nnx.bridge` makes a type of Variable for each of Linen's collections.
        if type(variable).__name__ == accumulation.FP8_COLLECTION:
            raise ValueError(accumulation.FP8_ERROR)
    return Leaves(variables)


def _in_model(path: Path) -> Path:
    """Converts a path in the model to one in `(model, args)`."""
    return ("0", *path)


def _state_leaves(all_state: nnx.State) -> ByPath:
    """Returns the leaves that a loss may change. A NumPy array outside a Variable is a constant."""

    def may_change(keys: object, node: PyTree) -> bool:
        return isinstance(node, nnx.Variable | jax.Array)

    leaves = Leaves(nnx.filter_state(all_state, may_change))
    return {path: leaf for path, leaf in leaves.items() if is_numeric(leaf)}


def _check_same_variables(before: Leaves, after: Leaves) -> None:
    """Raises an error if the loss has added a Variable, as `sow` does, or has removed one."""
    differing = sorted(before.keys() ^ after.keys())
    if differing:
        name = "/".join(differing[0][1:])
        raise ValueError(
            f"loss_fn adds or removes the Variable {name!r}, but each micro-batch must see the "
            "same ones. If it is sown, take it out inside loss_fn with nnx.pop(model, "
            "nnx.Intermediate), and return it as aux. Pop any earlier ones before this call."
        )


def _write_back(objects: PyTree, leaves: Leaves, changed: ByPath) -> None:
    """Writes new values into the Variables that have changed, and touches no other."""
    changed_nodes = {ancestor for path in changed for ancestor in ancestors(path)}

    def has_changed(keys: tuple[object, ...], node: PyTree) -> bool:
        return strip_value_keys(tuple(map(str, keys))) in changed_nodes

    new_state = nnx.filter_state(leaves.rebuild(changed), has_changed)
    nnx.update(objects, strip_wrappers(new_state))
