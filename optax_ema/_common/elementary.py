"""Exponentials and logarithms that keep their digits on every device.

A TPU's defaults are up to thousands of units in the last place off. These cost more, and are for
scalars. A traced power is as coarse as a logarithm, so write it as `exp(y * log1p(x - 1))`.
"""

import jax
import jax.numpy as jnp
from jax import Array

# An older JAX cannot be asked, and keeps the device's default.
_ACCURATELY = {"accuracy": jax.lax.AccuracyMode.HIGHEST} if hasattr(jax.lax, "AccuracyMode") else {}


def exp(x: Array) -> Array:
    return jax.lax.exp(x, **_ACCURATELY)


def expm1(x: Array) -> Array:
    return jax.lax.expm1(x, **_ACCURATELY)


def log1p(x: Array) -> Array:
    """y - log(1 + r), where y is the device's own log(1 + x) and r = exp(y) / (1 + x) - 1.

    `r` is small, so two terms of the series do. The first alone, which is Newton's step, would
    leave a warmup's rate 8e-6 off by step 200,000 on a v5e.
    """
    y = jnp.log1p(x)
    r = jax.lax.stop_gradient((expm1(y) - x) / (1 + x))
    return y - jnp.where(abs(r) < 1, r - r * r / 2, 0)  # An infinite `y` stays.
