"""Tests of a leaf's dtype, and casts that are safe in low precision."""

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._common.types import DType, Leaf, PyTree

BFLOAT16 = np.dtype(jnp.bfloat16)

# Use this zero wherever a step broadcasts one to a leaf's shape, as in `x > 0` or `where(c, x, 0)`.
# The gradients of a scanned model start from arrays of +0.0. XLA would merge our arrays of +0.0
# with those, and then keep a whole tree of zeros in memory until the optimizer has run. -0.0
# compares equal to +0.0, but is not merged with it.
NEGATIVE_ZERO = -0.0


def with_negative_zero(scalar: Leaf) -> jax.Array:
    """Returns an option such as a weight decay, with `NEGATIVE_ZERO` in the place of 0."""
    return jnp.where(scalar == 0, NEGATIVE_ZERO, scalar)


def dtype_of(leaf: Leaf) -> DType:
    """Returns the dtype that JAX gives an array, a `ShapeDtypeStruct` or a Python number."""
    dtype = getattr(leaf, "dtype", type(leaf))
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def is_float(leaf: Leaf) -> bool:
    """Returns True for real and complex floats, and False for integers, bools and PRNG keys."""
    return jnp.issubdtype(dtype_of(leaf), jnp.inexact)


def is_real_float(leaf: Leaf) -> bool:
    """Returns whether a leaf is a float that is not complex."""
    return jnp.issubdtype(dtype_of(leaf), jnp.floating)


def is_half(leaf: Leaf) -> bool:
    """Returns whether a leaf is an array of bfloat16 or float16."""
    return getattr(leaf, "dtype", None) in (BFLOAT16, np.dtype(np.float16))


def is_key(leaf: Leaf) -> bool:
    """Returns whether a leaf is a typed PRNG key, as `jax.random.key` makes."""
    return jnp.issubdtype(dtype_of(leaf), jax.dtypes.prng_key)


def key_data_or_leaf(leaf: Leaf) -> Leaf:
    """Returns a PRNG key's raw data, which is what a checkpoint holds, or any other leaf as is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def compute_dtype(dtype: DType) -> np.dtype:
    """Returns the dtype to compute in: float32 for one under 32 bits, and otherwise `dtype`."""
    if np.dtype(dtype).itemsize < 4:
        return np.dtype(np.float32)
    return np.dtype(dtype)


def cast(tree: PyTree, dtype: DType) -> PyTree:
    """Casts every leaf to `dtype`.

    Unlike `optax.tree.cast`, it accepts the Python floats that `jax.disable_jit` lets through.
    """
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def clip_to_range(leaf: Leaf, dtype: DType) -> Leaf:
    """Clips the finite values of `leaf`, so that a later cast to `dtype` makes none infinite.

    For example, attention masks hold the lowest float32, which is just beyond the lowest bfloat16.
    Only casts from float32 or float64 down to bfloat16 or float32 are covered. For any other,
    `leaf` is returned as it is. A NumPy array stays a NumPy array.
    """
    if dtype not in (BFLOAT16, np.float32):
        return leaf
    leaf_dtype = dtype_of(leaf)
    if leaf_dtype not in (np.float32, np.float64) or leaf_dtype == dtype:
        return leaf
    xp = jnp if isinstance(leaf, jax.Array) else np
    largest = float(jnp.finfo(dtype).max)
    return xp.where(xp.isfinite(leaf), xp.clip(leaf, -largest, largest), leaf)


def as_float32(value: jax.Array) -> jax.Array:
    """Casts to float32, in which the finite values of a float64 array stay finite."""
    return clip_to_range(value, jnp.float32).astype(jnp.float32)


def upcast(array: jax.Array, dtype: DType) -> jax.Array:
    """Casts an array of floats to a state's `dtype`, keeping the rounding of `array.dtype`.

    Under `jit`, XLA may skip the rounding in a round trip such as float32 to bfloat16 to float32.
    An EMA would then see other weights than those that the model stores. So a low-precision array
    is rounded to its own precision again after the cast, by operations that XLA keeps.
    """
    array = jnp.asarray(array)
    # The cast may also go down, since float64 weights may have a float32 state.
    wide = clip_to_range(array, dtype).astype(dtype)
    if array.dtype.itemsize >= 4:
        return wide

    info = jnp.finfo(array.dtype)
    # reduce_precision derives the range from the exponent's bits as IEEE does. A float8 has another
    # range, so it keeps the 8 bits of float32.
    exponent_bits = info.nexp if array.dtype.itemsize == 2 else 8
    rounded = jax.lax.reduce_precision(wide, exponent_bits, info.nmant)
    if array.dtype == BFLOAT16:
        return rounded

    # reduce_precision flushes subnormals to zero, but in float16 those are ordinary weights below
    # 6e-5. Subnormals are evenly spaced, so they are rounded to a multiple of the smallest.
    subnormal = _round_to_multiple(wide, float(info.smallest_subnormal))
    return jnp.where(abs(wide) < float(info.tiny), subnormal, rounded)


def _round_to_multiple(array: jax.Array, spacing: float) -> jax.Array:
    """Rounds to the nearest multiple of `spacing`, with the gradient of the identity."""
    error = jax.lax.stop_gradient(array - jnp.round(array / spacing) * spacing)
    return array - error
