"""From the weights of the micro-batches to each one's share of the large batch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._common.checks import is_traced
from optax_ema._common.types import Unchecked
from optax_ema._gradients.devices import AxisNames, as_varying, sum_over, varying_axes


class Shares(NamedTuple):
    """How much each micro-batch of this device counts.

    Attributes:
        values: Each weight over the total on all devices. All are 0 if that total is, and NaN if a
            weight is negative or not finite.
        is_real: Whether each micro-batch is not padding.
        largest: The largest share on any device.
    """

    values: jax.Array
    is_real: jax.Array
    largest: jax.Array


def checked_weights(weights: Unchecked, count: int, axes: AxisNames) -> jax.Array:
    """Returns the user's `weights` for `count` micro-batches, as a vector of floats."""
    if weights is None:
        return jnp.ones(count, float)

    # NumPy keeps the numbers of a list known under `jit`, so that they can be checked.
    is_known = all(_is_readable(leaf) for leaf in jax.tree.leaves(weights))
    vector = np.asarray(weights) if is_known else jnp.asarray(weights)
    if vector.shape != (count,):
        raise ValueError(
            f"weights has shape {vector.shape}, but there are {count} micro-batches. Pass one "
            "number for each, such as its count of tokens: mask.sum(axis=(1, 2))."
        )
    if not jnp.isdtype(vector.dtype, ("bool", "integral", "real floating")):
        raise TypeError(f"weights has dtype {vector.dtype}. Pass real numbers.")

    vector = vector.astype(float)
    if is_known and not _is_valid(vector).all():
        index = np.argmin(_is_valid(vector))
        raise ValueError(
            f"weights[{index}] is {vector[index]}. Pass finite numbers >= 0. A weight of 0 leaves "
            "its micro-batch out."
        )

    other_axes = set(varying_axes(vector)) - set(axes)
    if other_axes:
        needed_axes = (*axes, *sorted(other_axes, key=str))
        raise ValueError(
            "weights differ from device to device, so a mean of each device's mean would be "
            f"wrong. Pass axis_name={needed_axes!r}, which gives the global loss and gradient, and "
            "remove your own pmean or psum of them."
        )
    return jnp.asarray(vector)


def shares_of(weights: jax.Array, axes: AxisNames) -> Shares:
    """Returns the shares of the micro-batches, among those on all the devices along `axes`."""
    # A bad weight becomes 0/0. A constant NaN would trip `jax.debug_nans` in a healthy step too.
    weights += 0 / _is_valid(weights).astype(weights.dtype)
    weights = as_varying(weights, axes)
    total = sum_over(weights.sum(), axes)
    values = weights / jnp.where(total == 0, 1, total)
    largest = jax.lax.stop_gradient(values).max()
    if axes:
        largest = jax.lax.pmax(largest, axes)
    return Shares(values, values != 0, largest)


def _is_valid(weights: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    """Returns whether each weight is finite and >= 0."""
    return (weights >= 0) & (weights < np.inf)


def _is_readable(leaf: Unchecked) -> bool:
    """Returns whether this process knows a leaf's numbers. Another may hold a part of them."""
    if is_traced(leaf):
        return False
    if isinstance(leaf, jax.Array):
        return leaf.is_fully_addressable or leaf.is_fully_replicated
    return True
