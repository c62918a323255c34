"""NAdam (Dozat, 2016) with the momentum schedule of `torch.optim.NAdam`.

`g` is the gradient, `m` and `v` are its moments, and `t` counts the steps from 1.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optax_ema._common.elementary import exp, expm1
from optax_ema._common.types import Scalar


class Hyperparameters(NamedTuple):
    """With the complements and the logarithm, which are better worked out in Python's float64."""

    b1: Scalar
    one_minus_b1: Scalar
    b2: Scalar
    one_minus_b2: Scalar
    log_b2: Scalar
    eps: Scalar
    momentum_decay: Scalar


class Coefficients(NamedTuple):
    """The scalars of one step, as `step` applies them to each element."""

    of_g: Array
    of_m: Array
    eps: Array
    squares_in_v: Array


def first_moment(m: Array, g: Array, h: Hyperparameters) -> Array:
    """b1 * m + (1 - b1) * g"""
    return m + h.one_minus_b1 * (g - m)


def second_moment(v: Array, g: Array, h: Hyperparameters) -> Array:
    """b2 * v + (1 - b2) * g**2"""
    return h.b2 * v + h.one_minus_b2 * g * g


def momentum(t: Array, h: Hyperparameters) -> tuple[Array, Array]:
    """momentum(t) = b1 * (1 - 0.5 * 0.96**(t * momentum_decay)), and 1 - momentum(t)."""
    shortfall = h.b1 * 0.5 * exp(math.log(0.96) * t * h.momentum_decay)
    return h.b1 - shortfall, h.one_minus_b1 + shortfall


def coefficients(
    t: Array, product: Array, learning_rate: Array, h: Hyperparameters
) -> tuple[Array, Coefficients]:
    """The new product P = P * momentum(t), and the scalars of this update:

           (1 - momentum(t)) / (1 - P) * g + momentum(t+1) / (1 - P * momentum(t+1)) * m
    -lr * -------------------------------------------------------------------------------
                                  sqrt(v / (1 - b2**t)) + eps

    Both sides of the fraction are multiplied by sqrt(1 - b2**t), which takes it out of the root.
    """
    (now, one_minus_now), (following, _) = momentum(t, h), momentum(t + 1, h)
    product = jnp.where(t == 1, 1, product) * now  # A state of zeros is a fresh one too.
    correction = jnp.sqrt(-expm1(t * h.log_b2))
    return product, Coefficients(
        of_g=-learning_rate * correction * one_minus_now / (1 - product),
        of_m=-learning_rate * correction * following / (1 - product * following),
        eps=h.eps * correction,
        squares_in_v=correction**2 / h.one_minus_b2,
    )


def step(g: Array, m: Array, v: Array, c: Coefficients) -> Array:
    """The update of each element: the fraction in `coefficients`."""
    # Each term of v that is below the smallest normal number was flushed to 0, and an even smaller
    # eps would then blow the step up. So v counts as at least what it may have lost.
    floor = c.squares_in_v * (2 * float(jnp.finfo(v.dtype).tiny))
    return (c.of_g * g + c.of_m * m) / (_sqrt(v, floor) + c.eps)


@jax.custom_jvp
def _sqrt(v: Array, floor: Array) -> Array:
    """sqrt(max(v, floor)), whose slope below the floor is 0, at no cost to a plain step."""
    return jnp.sqrt(jnp.where(v < floor, floor, v))


@_sqrt.defjvp
def _sqrt_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (v, floor), dv = primals, tangents[0]
    slope = jnp.where(v > floor, 0.5 * jax.lax.rsqrt(jnp.where(v > floor, v, 1)), 0)
    return _sqrt(v, floor), dv * slope
