"""The kinds of leaves, and casts between their dtypes."""

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._common.types import DType, Leaf, PyTree

BFLOAT16 = np.dtype(jnp.bfloat16)

# The zero to use beside a whole leaf in a step, as in `x > 0` or `where(c, x, 0)`. The gradients of
# a scanned model start from arrays of +0.0. XLA would merge ours with those, and then keep a whole
# tree of zeros in memory until the optimizer has run. -0.0 compares the same, and is not merged.
NEGATIVE_ZERO = -0.0


def with_negative_zero(scalar: Leaf) -> jax.Array:
    """Returns an option such as a weight decay, with `NEGATIVE_ZERO` in the place of 0."""
    return jnp.where(scalar == 0, NEGATIVE_ZERO, scalar)


def dtype_of(leaf: Leaf) -> DType:
    """The dtype that JAX gives a leaf, be it an array, a template or a Python number."""
    dtype = getattr(leaf, "dtype", type(leaf))
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def is_float(leaf: Leaf) -> bool:
    """True for real and complex floats; False for integers, bools and PRNG keys."""
    return jnp.issubdtype(dtype_of(leaf), jnp.inexact)


def is_real_float(leaf: Leaf) -> bool:
    return jnp.issubdtype(dtype_of(leaf), jnp.floating)


def is_half(leaf: Leaf) -> bool:
    """True for an array of bfloat16 or float16."""
    return getattr(leaf, "dtype", None) in (BFLOAT16, np.dtype(np.float16))


def is_key(leaf: Leaf) -> bool:
    return jnp.issubdtype(dtype_of(leaf), jax.dtypes.prng_key)


def key_data_or_leaf(leaf: Leaf) -> Leaf:
    """A PRNG key's data, which is what a checkpoint holds. Any other leaf stays as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def compute_dtype(dtype: DType) -> np.dtype:
    return np.dtype(np.float32 if np.dtype(dtype).itemsize < 4 else dtype)


def cast(tree: PyTree, dtype: DType) -> PyTree:
    """Unlike optax.tree.cast, it takes the Python floats that jax.disable_jit lets through."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def clip_to_range(x: Leaf, dtype: DType) -> Leaf:
    """`x`, with no finite value that a cast to bfloat16 or float32 would make infinite.

    Attention masks hold the lowest float32, which is just beyond the lowest bfloat16.
    """
    is_wider = dtype in (BFLOAT16, np.float32) and dtype_of(x) in (np.float32, np.float64)
    if not is_wider or dtype_of(x) == dtype:
        return x
    xp, largest = jnp if isinstance(x, jax.Array) else np, float(jnp.finfo(dtype).max)
    return xp.where(xp.isfinite(x), xp.clip(x, -largest, largest), x)


def as_float32(value: jax.Array) -> jax.Array:
    return clip_to_range(value, jnp.float32).astype(jnp.float32)


def upcast(x: jax.Array, dtype: DType) -> jax.Array:
    """Casts `x` up, keeping the rounding to its narrow dtype that XLA would skip under `jit`."""
    x = jnp.asarray(x)
    wide = clip_to_range(x, dtype).astype(dtype)  # Float64 weights may have a narrower state.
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
