"""The dtype that a weight is written in, and how it gets there."""

import numpy as np

from optax_ema._common.storage import round_with_generator
from optax_ema._common.types import DType, Unchecked
from optax_ema._io.convert import casts

_DTYPES = ("bfloat16", "float16", "float32", "float64")


def checked_dtype(dtype: Unchecked) -> np.dtype | None:
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if dtype is not None and name not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}. Pass one of {', '.join(_DTYPES)}.")
    return None if dtype is None else np.dtype(name)


def target_dtype(own: DType, asked: np.dtype | None) -> DType:
    """Integers and the codes of quantised weights keep their dtype."""
    return asked if asked is not None and _is_weight(own) else own


def cast(name: str, array: np.ndarray, dtype: DType, bits: np.random.BitGenerator) -> np.ndarray:
    """Into a narrower float, it rounds without bias."""
    casts.check_not_quantized(name, array.dtype, dtype)
    casts.check_values(name, array, dtype)
    is_wider = array.dtype != dtype and array.itemsize >= dtype.itemsize
    if is_wider and _is_weight(array.dtype) and _is_weight(dtype):
        return round_with_generator(array, dtype, bits)
    return (array if dtype.kind == "c" else array.real).astype(dtype, copy=False)


def _is_weight(dtype: DType) -> bool:
    return dtype.name in _DTYPES
