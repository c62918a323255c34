"""Which casts between a tensor and a leaf lose nothing but a float's last digits."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np

from optax_ema._common.dtypes import compute_dtype
from optax_ema._common.types import DType


def may_round(dtype: DType) -> bool:
    """True for a float of 16 bits or more. A narrower one holds the codes of a quantised weight."""
    return jnp.issubdtype(dtype, jnp.inexact) and np.dtype(dtype).itemsize > 1


def common_dtype(dtypes: Iterable[DType]) -> np.dtype:
    found = set(dtypes)
    return found.pop() if len(found) == 1 else np.result_type(*map(compute_dtype, found))


def check_not_quantized(name: str, source: DType, target: DType) -> None:
    if source != target and may_round(target) and not may_round(source) and source != np.bool_:
        raise ValueError(
            f"{name!r} is {source} on one side and {target} on the other. The codes of a quantised "
            "weight are not its values. Multiply them by their scale first, or use a model that is "
            "not quantised."
        )


def check_values(name: str, array: np.ndarray, dtype: DType) -> None:
    """A float may be rounded, within its range. Any other dtype must hold the values exactly."""
    is_rounded = may_round(dtype) and (np.dtype(dtype).kind == "c" or array.dtype.kind != "c")
    if array.dtype == dtype or (is_rounded and dtype != np.float16):  # The others saturate.
        return
    with np.errstate(all="ignore"):
        cast = array.real.astype(dtype)
        if is_rounded:
            is_kept = np.array_equal(np.isfinite(cast), np.isfinite(array))
        else:
            is_kept = np.array_equal(cast.astype(array.dtype), array)
    if not is_kept:
        raise ValueError(
            f"{name!r} is to be {np.dtype(dtype)}, which cannot stand for its values in "
            f"{array.dtype}. Use a dtype that is wide enough, and that is quantised only if the "
            "weights are."
        )
