"""Weighted sums of arrays in memory, each taken as one array less its gaps to the others.

So float32 is exact enough, and what is equal in all comes back bit for bit.
"""

from collections.abc import Callable, Sequence

import numpy as np

from optax_ema._base.dtypes import working_dtype
from optax_ema._base.types import DType
from optax_ema._math.merging import add_gap

_BLOCK = 2**16  # The elements that are summed at once, which stay in the cache meanwhile.


@np.errstate(invalid="ignore")
def weighted_sums(
    origins: Sequence[np.ndarray],
    others: Sequence[tuple[Callable[[], Sequence[np.ndarray]], list[float]]],
    count: int,
    dtypes: Sequence[DType],
) -> list[list[np.ndarray]]:
    """`count` sums for each of `origins`, which may be overwritten.

    Each of `others` has a function that reads arrays like them, and a coefficient for each sum.
    """
    sums = [
        [_room_for(x, count, d) for _ in range(count)] for x, d in zip(origins, dtypes, strict=True)
    ]
    starts, places = _blocks(origins), [_blocks([own[row] for own in sums]) for row in range(count)]
    gaps = [[np.zeros((), working_dtype(start.dtype))] * count for start in starts]

    def add(arrays: Sequence[np.ndarray], shares: list[float], is_last: bool) -> None:
        for index, block in enumerate(_blocks(arrays)):
            gaps[index] = _add(gaps[index], starts[index], block, shares)
            for row in places if is_last else ():  # The last gaps are used at once, and not kept.
                row[index][:] = _total(gaps[index].pop(0), starts[index], row[index].dtype)

    for turn, (read, shares) in enumerate(others or [(lambda: origins, [0.0] * count)], 1):
        add(read(), shares, is_last=turn >= len(others))
    return sums


def _blocks(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    flat = (x.reshape(-1) for x in arrays)
    return [x[start : start + _BLOCK] for x in flat for start in range(0, x.size, _BLOCK)]


def _room_for(origin: np.ndarray, count: int, dtype: DType) -> np.ndarray:
    """Memory that has been touched is much quicker to write than new memory."""
    in_place = count == 1 and origin.dtype == dtype and origin.flags.carray
    return origin if in_place else np.empty(origin.shape, dtype)


def _add(
    gaps: list[np.ndarray], origin: np.ndarray, array: np.ndarray, shares: list[float]
) -> list[np.ndarray]:
    origin, array = (x.astype(gaps[0].dtype, copy=False) for x in (origin, array))
    if np.isinf(origin).any():  # inf - inf
        origin, array = np.where(origin == array, 0, [origin, array])
    return [add_gap(g, origin, array, c) for g, c in zip(gaps, shares, strict=True)]


def _total(gaps: np.ndarray, origin: np.ndarray, dtype: DType) -> np.ndarray:
    wide = origin.astype(gaps.dtype, copy=False)
    total, is_nan = (wide - gaps).astype(dtype, copy=False), np.isnan(wide)
    if is_nan.any():  # Arithmetic changes a NaN's bits, which may be packed codes.
        total[is_nan] = origin[is_nan]
    return total
