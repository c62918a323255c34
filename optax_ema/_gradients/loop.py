"""The loop over the micro-batches.

With the weight w_i of micro-batch i, on whichever device it lies, and its loss l_i:

    share_i  = w_i / sum_j w_j
    loss     = sum_i share_i * l_i
    gradient = sum_i share_i * grad l_i

Each backward pass starts from its share in the place of 1, so the sums need no scaling.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from optax_ema._common.dtypes import NEGATIVE_ZERO, compute_dtype
from optax_ema._common.sharding.placing import zeros_like
from optax_ema._common.storage import ByPath
from optax_ema._common.types import DType, PyTree, Unchecked
from optax_ema._gradients.devices import (
    AxisNames,
    as_varying,
    replicated_axes,
    sum_over,
    varying_axes,
)
from optax_ema._gradients.microbatches import count_microbatches, find_stand_in
from optax_ema._gradients.shares import Shares, checked_weights, shares_of
from optax_ema._gradients.state import changing_part
from optax_ema._gradients.sums import add_gradient, dtype_of_sum

# From the parameters, the state and a micro-batch, to the loss, the aux and the new state.
StatefulLoss: TypeAlias = Callable[[ByPath, ByPath, PyTree], tuple[jax.Array, PyTree, ByPath]]


class Accumulated(NamedTuple):
    """The results of the loop. `aux` is stacked, and `state` has only the leaves that changed."""

    loss: jax.Array
    aux: PyTree
    grads: ByPath
    state: ByPath


def accumulate(
    loss_fn: StatefulLoss,
    params: ByPath,
    state: ByPath,
    microbatches: PyTree,
    weights: Unchecked,
    sum_dtype: DType,
    axes: AxisNames,
) -> Accumulated:
    """Runs the micro-batches in order, and returns the loss and the gradient of the large batch."""
    # 1. Find the shares, and the stand-in for padding.
    count = count_microbatches(microbatches)
    weights = checked_weights(weights, count, axes)
    shares = shares_of(weights, axes)
    stand_in = find_stand_in(microbatches, shares.is_real, axes)

    # 2. Give each device a gradient of its own. For a replicated parameter, JAX would otherwise add
    # up the devices' gradients after each micro-batch, and not once at the end.
    params = {path: jnp.asarray(param) for path, param in params.items()}
    own_params = {path: as_varying(param, axes) for path, param in params.items()}
    sums = {}
    for path, param in own_params.items():
        sums[path] = zeros_like(param, dtype_of_sum(param, count, sum_dtype))
    unit = _unit_of_sums(params, sums, shares)

    # 3. Run the micro-batches.
    carried = changing_part(lambda state: loss_fn(own_params, state, stand_in)[2], state)

    def run_microbatch(carry: tuple[ByPath, ByPath], inputs: PyTree) -> tuple[PyTree, PyTree]:
        sums, carried = carry
        microbatch, share, is_real = inputs
        microbatch = _select(is_real, microbatch, stand_in)

        def share_of_loss(params: ByPath) -> tuple[jax.Array, PyTree]:
            loss, aux, new_state = loss_fn(params, state | carried, microbatch)
            _check_not_averaged_over_devices(loss, weights)
            loss = loss.astype(compute_dtype(loss.dtype))
            new_carried = {path: new_state[path] for path in carried}
            factor = (share / unit).astype(loss.dtype)
            return factor * loss, (share.astype(loss.dtype) * loss, aux, new_carried)

        output, backward, results = jax.vjp(share_of_loss, own_params, has_aux=True)
        sums = add_gradient(backward, jnp.ones_like(output), own_params, sums)

        loss, aux, new_carried = results
        carried = jax.tree.map(functools.partial(_advance, is_real, axes), new_carried, carried)
        zeros = jax.tree.map(jnp.zeros_like, (loss, aux))
        return (sums, carried), _select(is_real, (loss, aux), zeros)

    inputs = (microbatches, shares.values, shares.is_real)
    (sums, carried), (losses, aux) = jax.lax.scan(run_microbatch, (sums, carried), inputs)

    # 4. Add up the devices.
    loss = sum_over(losses.sum(), axes)
    grads = {}
    for path, param in params.items():
        # The backward pass has already added up the gradient of a sharded parameter.
        total = sum_over(sums[path], replicated_axes(param, axes))
        grads[path] = _as_gradient(total, unit, shares, param.dtype)
    return Accumulated(loss, aux, grads, carried)


def _unit_of_sums(params: ByPath, sums: ByPath, shares: Shares) -> jax.Array | int:
    """Returns the share for which a backward pass starts from 1. The sums are in that unit.

    It is 1, except for float16 gradients with a wider sum. Those would underflow if they were
    scaled by a share of 1/1,000, so the largest micro-batch leaves them unscaled.
    """
    for path, param in params.items():
        if param.dtype == jnp.float16 and sums[path].dtype != jnp.float16:
            return jnp.where(shares.largest == 0, 1, shares.largest)
    return 1


def _select(condition: jax.Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """Returns one of two trees, by a scalar bool."""
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def _advance(is_real: jax.Array, axes: AxisNames, new: jax.Array, old: jax.Array) -> jax.Array:
    """Returns a leaf of the state after a micro-batch, which is the old one after padding.

    A replicated leaf must stay the same on all devices, so it advances if any has real data.
    """
    real_devices = sum_over(is_real.astype(jnp.int32), replicated_axes(old, axes))
    return jnp.where(real_devices > 0, new, old)


def _as_gradient(
    total: jax.Array, unit: jax.Array | int, shares: Shares, dtype: DType
) -> jax.Array:
    """Converts a finished sum to a gradient of `dtype`."""
    grad = (total * jnp.asarray(unit, total.dtype)).astype(dtype)
    # If there was nothing but padding, the stand-in was padding too, and may have given NaN.
    return jnp.where(shares.largest == 0, jnp.asarray(NEGATIVE_ZERO, dtype), grad)


def _check_not_averaged_over_devices(loss: jax.Array, weights: jax.Array) -> None:
    """Raises an error if each device has weights of its own, but not a loss of its own."""
    averaged_axes = replicated_axes(loss, varying_axes(weights))
    if averaged_axes:
        raise ValueError(
            f"loss_fn returns the same loss on all devices along {averaged_axes!r}, so the weights "
            "of each device cannot apply. Remove its pmean or psum of the loss, which axis_name "
            "replaces."
        )
