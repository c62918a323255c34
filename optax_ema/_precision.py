"""Which dtype state is kept in, which it is computed in, and how it is rounded between them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

BFLOAT16 = np.dtype(jnp.bfloat16)
_GOLDEN_RATIO = 0x9E3779B9  # its fractional part, in 32 bits


def dtype_of(leaf: Any) -> Any:
    """The dtype that JAX gives a leaf, be it an array, a template or a Python number."""
    dtype = getattr(leaf, "dtype", type(leaf))
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def is_float(leaf: Any) -> bool:
    """True for real and complex floats; False for integers, bools and PRNG keys."""
    return jnp.issubdtype(dtype_of(leaf), jnp.inexact)


def is_key(leaf: Any) -> bool:
    return jnp.issubdtype(dtype_of(leaf), jax.dtypes.prng_key)


def check_state_dtype(state_dtype: Any) -> np.dtype | None:
    if state_dtype is None:
        return None
    if isinstance(state_dtype, jax.Array | np.ndarray):
        raise TypeError(
            f"state_dtype arrived as the array {state_dtype!r}: optax.inject_hyperparams calls a "
            'dtype as a schedule. Pass it static_args="state_dtype", or name the dtype by a string.'
        )
    remedy = 'Pass None, "bfloat16", "float32" or "float64".'
    try:
        dtype = np.dtype(state_dtype)
    except TypeError:
        raise TypeError(f"state_dtype={state_dtype!r} is not a dtype. {remedy}") from None
    if dtype not in (BFLOAT16, np.float32, np.float64):
        raise ValueError(f"state_dtype={dtype} cannot hold the range of the state. {remedy}")
    return dtype


def working_dtype(dtype: Any) -> np.dtype:
    return np.dtype(np.float32 if np.dtype(dtype).itemsize < 4 else dtype)


def storage_dtype(leaf: Any, state_dtype: np.dtype | None) -> Any:
    """The dtype of the state that belongs to a parameter."""
    dtype = dtype_of(leaf)
    if not is_float(leaf):
        return dtype
    if state_dtype is None:
        return working_dtype(dtype)
    if jax.dtypes.canonicalize_dtype(state_dtype) != state_dtype:
        raise ValueError(
            f"state_dtype={state_dtype} needs 64-bit mode. "
            'Call jax.config.update("jax_enable_x64", True), or pass state_dtype=None.'
        )
    if jnp.issubdtype(dtype, jnp.complexfloating):  # There is no complex bfloat16.
        return np.promote_types(working_dtype(state_dtype), np.complex64)
    return state_dtype


def cast(tree: Any, dtype: Any) -> Any:
    """Unlike optax.tree.cast, it takes the Python floats that jax.disable_jit lets through."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def widen(x: jax.Array, dtype: Any) -> jax.Array:
    """Casts `x` up, keeping the rounding to half precision that XLA would skip under `jit`."""
    x = jnp.asarray(x)
    wide = x.astype(dtype)
    if x.dtype.itemsize >= 4:
        return wide
    info = jnp.finfo(x.dtype)
    rounded = jax.lax.reduce_precision(wide, info.nexp, info.nmant)
    if x.dtype == BFLOAT16:
        return rounded
    # reduce_precision flushes subnormals, which in float16 are ordinary weights below 6e-5.
    spacing = float(info.smallest_subnormal)
    subnormal = wide - jax.lax.stop_gradient(wide - jnp.round(wide / spacing) * spacing)
    return jnp.where(abs(wide) < float(info.tiny), subnormal, rounded)


def rounding_seed(count: jax.Array) -> jax.Array:
    """32 well-mixed bits for a step. The multipliers are those of MurmurHash3's finalizer."""
    bits = count.astype(jnp.uint32) + np.uint32(_GOLDEN_RATIO)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    return bits ^ (bits >> 16)


def store(x: jax.Array, dtype: Any, seed: jax.Array) -> jax.Array:
    """Casts a result to the state's dtype; to bfloat16, without bias."""
    return _round_stochastically(x, seed) if dtype == BFLOAT16 else x.astype(dtype)


@jax.custom_jvp
def _round_stochastically(x: jax.Array, seed: jax.Array) -> jax.Array:
    # The seed makes each element's noise uniform and new on every step, which is all that
    # unbiasedness needs. The element's position only spreads equal values apart, so it takes no
    # hash, and being a position in the whole array, it is the same on any sharding.
    noise = seed
    for axis in range(x.ndim):
        stride = np.uint32(math.prod(x.shape[axis + 1 :]) * _GOLDEN_RATIO % 2**32)
        noise = noise + jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis) * stride
    bits = (x.view(jnp.uint32) + (noise >> 16)) & np.uint32(0xFFFF0000)
    # The carry would turn a NaN with a full payload, as GPUs make them, into zero.
    return jnp.where(jnp.isnan(x), x, bits.view(jnp.float32)).astype(BFLOAT16)


@_round_stochastically.defjvp
def _round_stochastically_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _round_stochastically(*primals), tangents[0].astype(BFLOAT16)
