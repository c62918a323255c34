"""Which dtype a state is kept in, and which it is computed in."""

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._base.types import DType, Leaf, PyTree, Unchecked

BFLOAT16 = np.dtype(jnp.bfloat16)


def dtype_of(leaf: Leaf) -> DType:
    """The dtype that JAX gives a leaf, be it an array, a template or a Python number."""
    dtype = getattr(leaf, "dtype", type(leaf))
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def is_float(leaf: Leaf) -> bool:
    """True for real and complex floats; False for integers, bools and PRNG keys."""
    return jnp.issubdtype(dtype_of(leaf), jnp.inexact)


def is_key(leaf: Leaf) -> bool:
    return jnp.issubdtype(dtype_of(leaf), jax.dtypes.prng_key)


def bare(leaf: Leaf) -> Leaf:
    """A PRNG key's data, which is what a checkpoint holds. Any other leaf stays as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def check_state_dtype(state_dtype: Unchecked) -> np.dtype | None:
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


def working_dtype(dtype: DType) -> np.dtype:
    return np.dtype(np.float32 if np.dtype(dtype).itemsize < 4 else dtype)


def storage_dtype(leaf: Leaf, state_dtype: np.dtype | None) -> DType:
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


def cast(tree: PyTree, dtype: DType) -> PyTree:
    """Unlike optax.tree.cast, it takes the Python floats that jax.disable_jit lets through."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def saturated(x: Leaf, dtype: DType) -> Leaf:
    """`x`, with no finite value that a cast to bfloat16 or float32 would make infinite.

    Attention masks hold the lowest float32, which is just beyond the lowest bfloat16.
    """
    if dtype not in (BFLOAT16, np.float32) or dtype_of(x) not in (np.float32, np.float64):
        return x
    if dtype_of(x) == dtype:
        return x
    xp, largest = jnp if isinstance(x, jax.Array) else np, float(jnp.finfo(dtype).max)
    return xp.where(xp.isfinite(x), xp.clip(x, -largest, largest), x)


def widen(x: jax.Array, dtype: DType) -> jax.Array:
    """Casts `x` up, keeping the rounding to its narrow dtype that XLA would skip under `jit`."""
    x = jnp.asarray(x)
    wide = saturated(x, dtype).astype(dtype)  # Float64 weights may have a narrower state.
    if x.dtype.itemsize >= 4:
        return wide
    info = jnp.finfo(x.dtype)
    # A float8's range is not the one that IEEE would give its exponent, so that is left wide.
    rounded = jax.lax.reduce_precision(wide, info.nexp if x.dtype.itemsize == 2 else 8, info.nmant)
    if x.dtype == BFLOAT16:
        return rounded
    # reduce_precision flushes subnormals, which in float16 are ordinary weights below 6e-5.
    spacing = float(info.smallest_subnormal)
    subnormal = wide - jax.lax.stop_gradient(wide - jnp.round(wide / spacing) * spacing)
    return jnp.where(abs(wide) < float(info.tiny), subnormal, rounded)
