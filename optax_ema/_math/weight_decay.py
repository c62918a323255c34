"""Weight decay of a parameter `p`, by the factor `wd`."""

import jax.numpy as jnp
from jax import Array


def coupled(gradient: Array, param: Array, weight_decay: Array) -> Array:
    """g + wd * p"""
    return gradient + weight_decay * param


def decoupled(update: Array, param: Array, shrinkage: Array) -> Array:
    """u - lr * wd * p, where `shrinkage` is lr * wd."""
    # An infinite constant, such as an attention mask, would become inf - inf. With a number in the
    # place of the clip, a CPU fuses other operations, which changes the last bits of other weights.
    return update - shrinkage * jnp.where(jnp.isinf(param), jnp.clip(param, -1, 1), param)


def cautious(update: Array, param: Array, shrinkage: Array) -> Array:
    """`decoupled` where u * p <= 0, and u elsewhere (arXiv 2510.12402)."""
    # By signs, because the product of two small numbers underflows to 0.
    moves_away = ((update > 0) & (param > 0)) | ((update < 0) & (param < 0))
    return jnp.where(moves_away, update, decoupled(update, param, shrinkage))
