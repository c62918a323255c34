"""Weighted means of arrays in memory. Each is taken in float64.

A mean in half precision is stochastically rounded, or it would lose the small differences between
fine-tunes of one model. Any other is rounded to nearest, once.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from optax_ema._common.dtypes import is_half
from optax_ema._common.storage import rounded_by_position
from optax_ema._common.types import DType

_BLOCK = 2**16  # The elements that are summed at once, which stay in the cache meanwhile.
_MOST_SPARE = 16

# Where the elements of a part of a leaf lie in the whole leaf, once that is flattened.
Positions: TypeAlias = range | np.ndarray


@np.errstate(invalid="ignore", over="ignore")
def weighted_means(
    reads: Sequence[Callable[[], Sequence[np.ndarray]]],
    weights: np.ndarray,
    dtypes: Sequence[DType],
    positions: Sequence[Positions],
    spare: list[np.ndarray],
) -> tuple[list[list[np.ndarray]], set[int]]:
    """For each array a mean for each row of `weights`, and the indices of any that is not finite.

    Each of `reads` gives like arrays, which may be overwritten, and has a column of `weights`.
    `positions` has those of each array, by which a mean in half precision is rounded.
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
                place = means[index][row].reshape(-1)[part]
                if not _put(place, total, totals[row], positions[index][part]):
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


def _put(place: np.ndarray, total: np.ndarray, weight: float, positions: Positions) -> bool:
    """Writes `total / weight` to `place`, and returns whether that is finite."""
    if is_half(place):
        # The nearest float32 is exact for an element that is equal in all, which then stays.
        mean = np.empty(place.shape, np.float32)
    elif place.itemsize == 1:
        mean = total
    else:
        mean = place
    if math.frexp(weight)[0] == 0.5:  # By a power of 2, a product is as exact, and is quicker.
        np.multiply(total, 1 / weight, out=mean)
    else:
        np.divide(total, weight, out=mean)

    if is_half(place):
        place[:] = rounded_by_position(mean, _as_uint32(positions), place.dtype)
    elif place.itemsize == 1:  # A cast straight from float64 takes ten times as long.
        mean = rounded_to_odd(mean)
        place[:] = mean
    return bool(np.isfinite(mean).all())


def _as_uint32(positions: Positions) -> np.ndarray:
    if isinstance(positions, np.ndarray):
        return positions
    return np.arange(len(positions), dtype=np.uint32) + np.uint32(positions.start % 2**32)


def add_term(total: np.ndarray, array: np.ndarray, weight: float) -> None:
    """s + w * x, in the dtype and the place of `s`."""
    term = array if weight == 1 else np.multiply(array, weight, dtype=total.dtype)
    np.add(total, term, out=total, dtype=total.dtype)


def rounded_to_odd(x: np.ndarray) -> np.ndarray:
    """Float64 as float32, with the last bit set if any is lost. `x` is overwritten.

    To round that to a narrower float gives what rounding `x` to it would (Boldo and Melquiond).
    """
    bits, lost = x.view(np.uint64), np.uint64(2**29 - 1)
    bits |= (bits & lost) + lost
    bits &= ~lost
    return x.astype(np.float32)
