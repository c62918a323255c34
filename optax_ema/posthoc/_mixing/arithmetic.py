"""Weighted means of arrays in memory. Each is taken in float64, and is rounded once."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from optax_ema._base.types import DType
from optax_ema._math.merging import add_term, rounded_to_odd

_BLOCK = 2**16  # The elements that are summed at once, which stay in the cache meanwhile.
_MOST_SPARE = 16


@np.errstate(invalid="ignore", over="ignore")
def weighted_means(
    reads: Sequence[Callable[[], Sequence[np.ndarray]]],
    weights: np.ndarray,
    dtypes: Sequence[DType],
    spare: list[np.ndarray],
) -> tuple[list[list[np.ndarray]], set[int]]:
    """For each array a mean for each row of `weights`, and the indices of any that is not finite.

    Each of `reads` gives like arrays, which may be overwritten, and has a column of `weights`.
    `spare` keeps a few blocks for the next call. To get their memory anew takes a quarter longer.
    """
    sums: dict[tuple[int, ...], np.ndarray] = {}
    waiting, means, not_finite, totals = [], [], set(), weights.sum(1).tolist()
    for turn, read in enumerate(reads):
        waiting.append((read(), weights[:, turn].tolist()))
        if is_last := turn == len(reads) - 1:
            means = [_room(x, len(weights), d) for x, d in zip(waiting[-1][0], dtypes, strict=True)]
        elif turn == 0 or _are_few(len(reads), waiting[0][0]):
            continue
        for index, start in _blocks(waiting[0][0]):
            part = slice(start, start + _BLOCK)
            for row in range(len(weights)):
                terms = [(arrays[index].reshape(-1)[part], w[row]) for arrays, w in waiting]
                if (total := sums.pop((index, start, row), None)) is None:
                    total = _first(*terms.pop(0), spare)
                while terms:  # A view that stayed would keep its array while the next are read.
                    add_term(total, *terms.pop(0))
                if not is_last:
                    sums[index, start, row] = total
                    continue
                if not _put(means[index][row].reshape(-1)[part], total, totals[row]):
                    not_finite.add(index)
                if total.size == _BLOCK and total.dtype.kind == "f" and len(spare) < _MOST_SPARE:
                    spare.append(total)
        waiting.clear()
    return means, not_finite


def _first(array: np.ndarray, weight: float, spare: list[np.ndarray]) -> np.ndarray:
    dtype = np.complex128 if array.dtype.kind == "c" else np.float64
    fits = spare and array.size == _BLOCK and dtype is np.float64
    total = spare.pop() if fits else np.empty(array.size, dtype)
    total[:] = array
    return total if weight == 1 else np.multiply(total, weight, out=total)


def _are_few(count: int, arrays: Sequence[np.ndarray]) -> bool:
    """Whether that many take no more room than two of them and their sums in float64."""
    return (count - 2) * sum(x.nbytes for x in arrays) <= 8 * sum(x.size for x in arrays)


def _blocks(arrays: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    return [(i, start) for i, x in enumerate(arrays) for start in range(0, x.size, _BLOCK)]


def _room(array: np.ndarray, count: int, dtype: DType) -> list[np.ndarray]:
    """Memory that has been touched is much quicker to write than new memory."""
    in_place = count == 1 and array.dtype == dtype and array.flags.carray
    return [array] if in_place else [np.empty(array.shape, dtype) for _ in range(count)]


def _put(place: np.ndarray, total: np.ndarray, weight: float) -> bool:
    """Returns whether the mean is finite."""
    is_narrow = place.itemsize < 4
    if math.frexp(weight)[0] == 0.5:  # By a power of 2, a product is as exact, and is quicker.
        np.multiply(total, 1 / weight, out=total if is_narrow else place)
    else:
        np.divide(total, weight, out=total if is_narrow else place)
    if is_narrow:  # A cast straight from float64 takes ten times as long.
        place[:] = total = rounded_to_odd(total)
    return bool(np.isfinite(total if is_narrow else place).all())
