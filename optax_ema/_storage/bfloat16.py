"""The format of 16 bits."""

import jax
import jax.numpy as jnp

from optax_ema._base.dtypes import BFLOAT16, saturated
from optax_ema._base.types import PyTree
from optax_ema._math.rounding import round_stochastically


def holds(held: PyTree) -> bool:
    return hasattr(held, "dtype") and held.dtype == BFLOAT16


def decode(held: PyTree) -> jax.Array:
    return jnp.asarray(held, jnp.float32)


def encode(value: jax.Array, like: PyTree, noise: jax.Array) -> PyTree:
    return round_stochastically(saturated(value, jnp.float32).astype(jnp.float32), noise)
