"""Weight decay of a parameter `p`, by the factor `wd`."""

import jax.numpy as jnp
from jax import Array

from optax_ema._base.dtypes import NEGATIVE_ZERO, with_negative_zero


def coupled(gradient: Array, param: Array, weight_decay: Array) -> Array:
    """g + wd * p"""
    return gradient + weight_decay * param


def decoupled(update: Array, param: Array, shrinkage: Array) -> Array:
    """u - lr * wd * p, where `shrinkage` is lr * wd."""
    shrinkage = with_negative_zero(shrinkage)
    # An infinite constant, such as an attention mask, would become inf - inf. With a number in the
    # place of the clip, a CPU fuses other operations, which changes the last bits of other weights.
    return update - shrinkage * jnp.where(jnp.isinf(param), jnp.clip(param, -1, 1), param)


def cautious(update: Array, param: Array, shrinkage: Array) -> Array:
    """`decoupled` where u * p <= 0, and u elsewhere (arXiv 2510.12402)."""
    # By signs, because the product of two small numbers underflows to 0.
    both_positive = (update > NEGATIVE_ZERO) & (param > NEGATIVE_ZERO)
    both_negative = (update < NEGATIVE_ZERO) & (param < NEGATIVE_ZERO)
    moves_away = both_positive | both_negative
    return jnp.where(moves_away, update, decoupled(update, param, shrinkage))
