"""Checks that a cast between a tensor and a leaf loses nothing but a float's last digits."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np

from optax_ema._common.dtypes import compute_dtype
from optax_ema._common.types import DType


def common_dtype(dtypes: Iterable[DType]) -> np.dtype:
    """Returns the dtype that all of `dtypes` are, or else a common one of at least 32 bits."""
    distinct = set(dtypes)
    if len(distinct) == 1:
        return distinct.pop()
    return np.result_type(*map(compute_dtype, distinct))


def check_not_quantized(name: str, source: DType, target: DType) -> None:
    """Raises an error for a cast from integers or 8-bit floats to floats of 16 bits or more.

    Such a source holds the codes of a quantized weight, which mean nothing without their scale.
    """
    if source == target or not _is_unquantized_float(target):
        return
    if not _is_unquantized_float(source) and source != np.bool_:
        raise ValueError(
            f"{name!r} is {source} on one side and {target} on the other. The codes of a quantized "
            "weight are not its values. Multiply them by their scale first, or use a model that is "
            "not quantized."
        )


def check_values(name: str, array: np.ndarray, dtype: DType) -> None:
    """Raises an error if `dtype` cannot hold the values of `array`.

    A float of 16 bits or more may round them, but must not overflow, as float16 does for 1e6. Any
    other dtype must hold them exactly, which int32 does not for 0.5, nor float32 for 1j.
    """
    drops_imaginary_part = array.dtype.kind == "c" and np.dtype(dtype).kind != "c"
    may_round = _is_unquantized_float(dtype) and not drops_imaginary_part
    if array.dtype == dtype:
        return
    if may_round and dtype != np.float16:
        return  # Our casts to the other floats first clip to their range, by `clip_to_range`.

    with np.errstate(all="ignore"):
        cast = array.real.astype(dtype)
        if may_round:
            is_kept = np.array_equal(np.isfinite(cast), np.isfinite(array))
        else:
            is_kept = np.array_equal(cast.astype(array.dtype), array)
    if not is_kept:
        raise ValueError(
            f"{name!r} is to be {np.dtype(dtype)}, which cannot stand for its values in "
            f"{array.dtype}. Use a dtype that is wide enough, and that is quantized only if the "
            "weights are."
        )


def _is_unquantized_float(dtype: DType) -> bool:
    """Returns whether `dtype` is a real or complex float of 16 bits or more."""
    return jnp.issubdtype(dtype, jnp.inexact) and np.dtype(dtype).itemsize > 1
