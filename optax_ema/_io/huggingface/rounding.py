"""The dtype that each tensor is written in, and stochastic rounding to it."""

import numpy as np

from optax_ema._common.storage import round_with_generator
from optax_ema._common.types import DType, Unchecked
from optax_ema._io.convert import casts

# Float8 is not among these, because it holds the codes of quantized weights and not their values.
_WEIGHT_DTYPES = ("bfloat16", "float16", "float32", "float64")


def checked_dtype(dtype: Unchecked) -> np.dtype | None:
    """Returns the user's `dtype` as NumPy's. It may be a name, or of NumPy, JAX or torch."""
    if dtype is None:
        return None
    # A scalar type such as jnp.float32 has a `__name__`. A string or a dtype prints as its name.
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in _WEIGHT_DTYPES:
        raise ValueError(f"dtype is {dtype!r}. Pass one of {', '.join(_WEIGHT_DTYPES)}.")
    return np.dtype(name)


def target_dtype(own: DType, asked: np.dtype | None) -> DType:
    """Returns the dtype to write a tensor in: the one that was `asked` for, or else its `own`.

    Integers and the codes of quantized weights always keep their own.
    """
    if asked is not None and _is_weight_dtype(own):
        return asked
    return own


def cast(name: str, array: np.ndarray, dtype: DType, bits: np.random.BitGenerator) -> np.ndarray:
    """Returns `array` in `dtype`, stochastically rounded if that is a float of lower precision.

    Raises an error if `dtype` cannot stand for the values, as when they overflow.

    Args:
        name: The tensor's name, for error messages.
        array: The values.
        dtype: The dtype of the result.
        bits: The source of the rounding noise.
    """
    casts.check_not_quantized(name, array.dtype, dtype)
    casts.check_values(name, array, dtype)
    # Equal sizes count too, since neither of float16 and bfloat16 holds all values of the other.
    may_lose_digits = array.dtype != dtype and array.itemsize >= dtype.itemsize
    if may_lose_digits and _is_weight_dtype(array.dtype) and _is_weight_dtype(dtype):
        return round_with_generator(array, dtype, bits)
    if dtype.kind != "c":
        array = array.real  # `check_values` has shown that no imaginary part is lost.
    return array.astype(dtype, copy=False)


def _is_weight_dtype(dtype: DType) -> bool:
    return dtype.name in _WEIGHT_DTYPES
