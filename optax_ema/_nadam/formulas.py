"""The equations of NAdam, on arrays.

The source is Dozat, "Incorporating Nesterov Momentum into Adam" (2016), in the form that the
documentation of `torch.optim.NAdam` gives. With the gradient `g`, on step `t` counted from 1:

    q(t) = b1 * (1 - 0.5 * 0.96**(t * momentum_decay))      the momentum, torch's mu_t
    P = P * q(t)                                            the product of the momenta so far
    m = b1 * m + (1 - b1) * g                               the first moment
    v = b2 * v + (1 - b2) * g**2                            the second moment

                   (1 - q(t)) / (1 - P) * g + q(t+1) / (1 - P * q(t+1)) * m
    update = -lr * --------------------------------------------------------
                                  sqrt(v / (1 - b2**t)) + eps

The divisions by 1 - P, 1 - P * q(t+1) and 1 - b2**t are the bias corrections.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optax_ema._common.elementary import exp, expm1
from optax_ema._common.types import Scalar


class Hyperparameters(NamedTuple):
    """NAdam's constants.

    The complements and the logarithm are computed beforehand, which for untraced arguments is in
    Python's float64. In float32, `1 - b2` would lose most of its digits.
    """

    b1: Scalar
    one_minus_b1: Scalar
    b2: Scalar
    one_minus_b2: Scalar
    log_b2: Scalar
    eps: Scalar
    momentum_decay: Scalar


class Coefficients(NamedTuple):
    """The scalars with which one step's update is `(for_g * g + for_m * m) / (sqrt(v) + eps)`.

    Attributes:
        for_g: The factor of the gradient, with the learning rate and the sign in it.
        for_m: The factor of the first moment, likewise.
        eps: The user's `eps`, times sqrt(1 - b2**t).
        effective_count: How many squared gradients `v` holds in effect: 1 + b2 + ... + b2**(t-1).
            It serves only the floor in `update`.
    """

    for_g: Array
    for_m: Array
    eps: Array
    effective_count: Array


def first_moment(m: Array, g: Array, hyper: Hyperparameters) -> Array:
    """Returns b1 * m + (1 - b1) * g."""
    return m + hyper.one_minus_b1 * (g - m)


def second_moment(v: Array, g: Array, hyper: Hyperparameters) -> Array:
    """Returns b2 * v + (1 - b2) * g**2."""
    return hyper.b2 * v + hyper.one_minus_b2 * g * g


def momentum(t: Array, hyper: Hyperparameters) -> tuple[Array, Array]:
    """Returns q(t) = b1 * (1 - 0.5 * 0.96**(t * momentum_decay)), and 1 - q(t)."""
    shortfall = hyper.b1 * 0.5 * exp(math.log(0.96) * t * hyper.momentum_decay)
    return hyper.b1 - shortfall, hyper.one_minus_b1 + shortfall


def coefficients(
    t: Array, mu_product: Array, learning_rate: Array, hyper: Hyperparameters
) -> tuple[Array, Coefficients]:
    """Returns the new product P, and the coefficients of the update on step `t`.

    The update's numerator and denominator are both multiplied by sqrt(1 - b2**t). That takes the
    bias correction out of the root, which saves a division for each element.
    """
    q, one_minus_q = momentum(t, hyper)
    next_q, _ = momentum(t + 1, hyper)
    # Step 1 starts from P = 1 even if the state holds 0, as one that was filled with zeros does.
    mu_product = jnp.where(t == 1, 1, mu_product) * q
    correction = jnp.sqrt(-expm1(t * hyper.log_b2))  # sqrt(1 - b2**t)
    return mu_product, Coefficients(
        for_g=-learning_rate * correction * one_minus_q / (1 - mu_product),
        for_m=-learning_rate * correction * next_q / (1 - mu_product * next_q),
        eps=hyper.eps * correction,
        effective_count=correction**2 / hyper.one_minus_b2,
    )


def update(g: Array, m: Array, v: Array, coefficients: Coefficients) -> Array:
    """Returns (for_g * g + for_m * m) / (sqrt(max(v, floor)) + eps), from the new moments."""
    # XLA flushes a result to 0 if it is below the smallest normal number, as g**2 is for g = 1e-20.
    # With eps = 1e-30, the update would then be huge. So v counts as at least what it may have
    # lost: on each step, up to that number in each of the two terms of `second_moment`.
    smallest_normal = float(jnp.finfo(v.dtype).tiny)
    floor = coefficients.effective_count * (2 * smallest_normal)
    numerator = coefficients.for_g * g + coefficients.for_m * m
    return numerator / (_floored_sqrt(v, floor) + coefficients.eps)


@jax.custom_jvp
def _floored_sqrt(v: Array, floor: Array) -> Array:
    """Returns sqrt(max(v, floor)).

    Its derivative is 0 up to the floor, where that of a plain root could be infinite. A custom
    derivative gives that at no cost to a step that is not differentiated.
    """
    return jnp.sqrt(jnp.where(v < floor, floor, v))


@_floored_sqrt.defjvp
def _floored_sqrt_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    v, floor = primals
    v_tangent, _ = tangents
    is_above_floor = v > floor
    safe_v = jnp.where(is_above_floor, v, 1)
    slope = jnp.where(is_above_floor, 0.5 * jax.lax.rsqrt(safe_v), 0)
    return _floored_sqrt(v, floor), v_tangent * slope
