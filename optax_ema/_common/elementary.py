"""Exponentials and logarithms that are accurate on every device.

A TPU's default ones are off by up to thousands of units in the last place. These cost more, and are
meant for scalars. A traced power is as inaccurate as a logarithm, so write `x ** y` as
`exp(y * log1p(x - 1))`.
"""

import jax
import jax.numpy as jnp
from jax import Array

# Older versions of JAX have no `accuracy` argument, and use the device's default.
_ACCURACY = {"accuracy": jax.lax.AccuracyMode.HIGHEST} if hasattr(jax.lax, "AccuracyMode") else {}


def exp(x: Array) -> Array:
    """Returns `e ** x`, at the device's highest accuracy."""
    return jax.lax.exp(x, **_ACCURACY)


def expm1(x: Array) -> Array:
    """Returns `e ** x - 1`, at the device's highest accuracy."""
    return jax.lax.expm1(x, **_ACCURACY)


def log1p(x: Array) -> Array:
    """Returns `log(1 + x)`, by correcting the device's own estimate `y` with the accurate `expm1`.

        r          = exp(y) / (1 + x) - 1
        log(1 + x) = y - log(1 + r)
                   ~ y - (r - r**2 / 2)

    `r` is small, so two terms of the series are enough. The first alone, which is Newton's step,
    would leave `1 - decay` of an EMA warmup 8e-6 off by step 200,000 on a TPU v5e.
    """
    y = jnp.log1p(x)
    r = jax.lax.stop_gradient((expm1(y) - x) / (1 + x))
    # Where `y` is infinite, `r` is NaN, and `y` is left uncorrected.
    correction = jnp.where(abs(r) < 1, r - r * r / 2, 0)
    return y - correction
