"""The arithmetic of one leaf's weighted sums."""

import functools

import jax
import numpy as np

from optax_ema._base.dtypes import working_dtype
from optax_ema._base.placement import host_device
from optax_ema._base.types import DType

_BLOCK = 2**16  # The elements that are summed at once, which stay in the cache meanwhile.


class LeafSum:
    """Several sums, each as `origin - sum(coefficient * (origin - array))`.

    So float32 is exact enough, and what is equal in all arrays comes back bit for bit.
    """

    def __init__(self, origin: np.ndarray, count: int) -> None:
        self._origin, self._dtype = origin.reshape(-1), working_dtype(origin.dtype)
        self._gaps = [np.zeros(origin.size, self._dtype) for _ in range(count)]
        size = _BLOCK * (4 if origin.itemsize == 1 else 1)
        self._blocks = [slice(start, start + size) for start in range(0, origin.size, size)]

    @np.errstate(invalid="ignore")
    def add(self, array: np.ndarray, coefficients: np.ndarray) -> None:
        array = array.reshape(-1)
        for block in self._blocks:
            origin, other = (_cast(x[block], self._dtype) for x in (self._origin, array))
            gap = origin - other
            if np.isnan(gap).any():  # inf - inf
                gap[origin == other] = 0
            for gaps, coefficient in zip(self._gaps, coefficients.tolist(), strict=True):
                gaps[block] += coefficient * gap

    @np.errstate(invalid="ignore")
    def totals(self, dtype: DType) -> list[np.ndarray]:
        totals = [x if x.dtype == dtype else np.empty(x.size, dtype) for x in self._gaps]
        for block in self._blocks:
            origin = _cast(self._origin[block], self._dtype)
            is_nan = np.isnan(origin)
            for total, gaps in zip(totals, self._gaps, strict=True):
                total[block] = _cast(origin - gaps[block], dtype)
                if is_nan.any():  # Arithmetic changes a NaN's bits, which may be packed codes.
                    total[block][is_nan] = self._origin[block][is_nan]
        return totals


def _cast(block: np.ndarray, dtype: DType) -> np.ndarray:
    """XLA casts float8 many times faster than NumPy does, to the same values."""
    names = {block.dtype.name, np.dtype(dtype).name}
    if block.size < 2**12 or names not in (
        {"float32", "float8_e4m3fn"},
        {"float32", "float8_e5m2"},
    ):
        return block.astype(dtype, copy=False)
    padded = np.zeros(1 << (block.size - 1).bit_length(), block.dtype)  # Few sizes are compiled.
    padded[: block.size] = block
    with jax.default_device(host_device()):
        return np.asarray(_compiled_cast(padded, np.dtype(dtype)))[: block.size]


@functools.partial(jax.jit, static_argnums=1)
def _compiled_cast(block: jax.Array, dtype: DType) -> jax.Array:
    return block.astype(dtype)
