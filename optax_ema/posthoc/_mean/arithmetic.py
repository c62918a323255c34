"""Weighted means of NumPy arrays, summed in float64.

    mean = (w_1 * x_1 + ... + w_n * x_n) / (w_1 + ... + w_n)

A mean in half precision is stochastically rounded, or it would lose the small differences between
fine-tunes of one model. Any other is rounded to nearest, once.

This code is tuned for time and peak memory. `benchmarks/merge.py` measures both.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from optax_ema._common.dtypes import is_half
from optax_ema._common.storage import round_by_position
from optax_ema._common.types import DType

_BLOCK_SIZE = 2**16  # So many elements stay in the CPU's cache while they are summed.
_MAX_SPARE_BLOCKS = 16

# For each element of a part of a leaf, its index in the whole flattened leaf.
Positions: TypeAlias = range | np.ndarray


class _Term(NamedTuple):
    """The arrays that were read from one source, and that source's weight in each mean."""

    arrays: Sequence[np.ndarray]
    weights: list[float]


@np.errstate(invalid="ignore", over="ignore")
def weighted_means(
    readers: Sequence[Callable[[], Sequence[np.ndarray]]],
    weights: np.ndarray,
    dtypes: Sequence[DType],
    positions: Sequence[Positions],
    spare_blocks: list[np.ndarray],
) -> tuple[list[list[np.ndarray]], set[int]]:
    """Reads the same few arrays from each source, and returns their weighted means.

    If the sources are few, all are read first, and each block is then summed in one go. If they are
    many, at most two are in memory at a time, beside the running sums.

    Args:
        readers: For each source, a function that reads its arrays. They may be overwritten.
        weights: A matrix of the shape (means, sources).
        dtypes: For each array, the dtype of its means.
        positions: For each array, the indices that seed the stochastic rounding of its elements.
        spare_blocks: Float64 buffers to reuse, which the caller keeps from call to call. To
            allocate them anew takes a quarter longer.

    Returns:
        The means, as `means[array_index][row]` for each row of `weights`, and the indices of the
        arrays whose means have a NaN or an infinity.
    """
    weight_sums = weights.sum(axis=1).tolist()
    sums = _RunningSums(spare_blocks)
    pending: list[_Term] = []  # Read, but not yet added to `sums`.
    for index, read in enumerate(readers):
        pending.append(_Term(read(), weights[:, index].tolist()))
        # The first source waits for the second, and the last is added as the means are written.
        is_first_or_last = index in (0, len(readers) - 1)
        if not is_first_or_last and not _can_hold_all(len(readers), pending[0].arrays):
            sums.add(pending)
            pending.clear()  # Frees the arrays before the next source is read.

    # A mean may reuse the last source's array. Each block is summed before it is overwritten.
    means = []
    for array, dtype in zip(pending[-1].arrays, dtypes, strict=True):
        means.append(_allocate_means(array, len(weights), dtype))

    not_finite = set()
    for array_index, block in _blocks(pending[0].arrays):
        for row, weight_sum in enumerate(weight_sums):
            total = sums.pop_with_terms(pending, array_index, block, row)
            out = means[array_index][row].reshape(-1)[block]
            is_finite = _write_mean(out, total, weight_sum, positions[array_index][block])
            if not is_finite:
                not_finite.add(array_index)
            sums.recycle(total)
    return means, not_finite


class _RunningSums:
    """The float64 sums of the terms so far, with one buffer for each array, block and mean."""

    def __init__(self, spare_blocks: list[np.ndarray]) -> None:
        self._totals: dict[tuple[int, int, int], np.ndarray] = {}
        self._spare_blocks = spare_blocks

    def add(self, terms: list[_Term]) -> None:
        """Adds the terms to every sum."""
        num_means = len(terms[0].weights)
        for array_index, block in _blocks(terms[0].arrays):
            for row in range(num_means):
                total = self.pop_with_terms(terms, array_index, block, row)
                self._totals[array_index, block.start, row] = total

    def pop_with_terms(
        self, terms: list[_Term], array_index: int, block: slice, row: int
    ) -> np.ndarray:
        """Removes the sum of one block, or starts it, and returns it with the terms added."""
        total = self._totals.pop((array_index, block.start, row), None)
        if total is None:
            first, *terms = terms
            total = self._start(first.arrays[array_index].reshape(-1)[block], first.weights[row])
        for term in terms:
            _add_weighted(total, term.arrays[array_index].reshape(-1)[block], term.weights[row])
        return total

    def recycle(self, total: np.ndarray) -> None:
        """Keeps the buffer of a finished sum for a later one, if it is a full block of reals."""
        is_reusable = total.size == _BLOCK_SIZE and total.dtype.kind == "f"
        if is_reusable and len(self._spare_blocks) < _MAX_SPARE_BLOCKS:
            self._spare_blocks.append(total)

    def _start(self, values: np.ndarray, weight: float) -> np.ndarray:
        """Returns `weight * values`, in a buffer of float64 or complex128."""
        if values.dtype.kind == "c":
            total = np.empty(values.size, np.complex128)
        elif self._spare_blocks and values.size == _BLOCK_SIZE:
            total = self._spare_blocks.pop()
        else:
            total = np.empty(values.size, np.float64)
        total[:] = values
        if weight != 1:
            np.multiply(total, weight, out=total)
        return total


def _add_weighted(total: np.ndarray, values: np.ndarray, weight: float) -> None:
    """Computes `total += weight * values`, in the dtype of `total`."""
    if weight != 1:
        values = np.multiply(values, weight, dtype=total.dtype)
    np.add(total, values, out=total, dtype=total.dtype)


def _can_hold_all(num_sources: int, arrays: Sequence[np.ndarray]) -> bool:
    """Returns whether all sources take no more memory than two of them and the running sums.

    That is true of up to 4 sources in float32, and of up to 6 in bfloat16. It counts the sums of
    one mean, so with several it errs toward running sums.
    """
    source_bytes = sum(array.nbytes for array in arrays)
    running_sum_bytes = 8 * sum(array.size for array in arrays)
    return (num_sources - 2) * source_bytes <= running_sum_bytes


def _blocks(arrays: Sequence[np.ndarray]) -> list[tuple[int, slice]]:
    """Returns each block as the index of its array, and its slice of that array once flattened."""
    blocks = []
    for array_index, array in enumerate(arrays):
        for start in range(0, array.size, _BLOCK_SIZE):
            blocks.append((array_index, slice(start, start + _BLOCK_SIZE)))
    return blocks


def _allocate_means(array: np.ndarray, num_means: int, dtype: DType) -> list[np.ndarray]:
    """Returns an output array for each mean. A single mean overwrites `array`, if it can."""
    if num_means == 1 and array.dtype == dtype and array.flags.carray:
        return [array]  # Memory that has been touched is much quicker to write than new memory.
    return [np.empty(array.shape, dtype) for _ in range(num_means)]


def _write_mean(
    out: np.ndarray, total: np.ndarray, weight_sum: float, positions: Positions
) -> bool:
    """Rounds `total / weight_sum` into `out`, and returns whether it is finite.

    `total` may be overwritten.
    """
    if is_half(out):
        # For an element that is equal in all sources, the nearest float32 is that very value, which
        # stochastic rounding leaves as it is.
        mean = _divide(total, weight_sum, out=np.empty(out.shape, np.float32))
        out[:] = round_by_position(mean, _as_uint32(positions), out.dtype)
    elif out.itemsize == 1:
        # A cast to float8 straight from float64 takes ten times as long as one from float32.
        mean = _round_to_odd(_divide(total, weight_sum, out=total))
        out[:] = mean
    else:
        mean = _divide(total, weight_sum, out=out)
    return bool(np.isfinite(mean).all())


def _divide(total: np.ndarray, divisor: float, *, out: np.ndarray) -> np.ndarray:
    """Writes `total / divisor` to `out`, and returns `out`."""
    mantissa, _ = math.frexp(divisor)
    if mantissa == 0.5:  # The reciprocal of a power of 2 is exact, and a product is quicker.
        return np.multiply(total, 1 / divisor, out=out)
    return np.divide(total, divisor, out=out)


def _as_uint32(positions: Positions) -> np.ndarray:
    """Returns the positions as an array, modulo 2**32."""
    if isinstance(positions, np.ndarray):
        return positions
    return np.arange(len(positions), dtype=np.uint32) + np.uint32(positions.start % 2**32)


def _round_to_odd(values: np.ndarray) -> np.ndarray:
    """Truncates float64 to float32, and sets the last bit if any was lost. It overwrites `values`.

    Rounding the result to a narrower float gives what rounding `values` to it would (Boldo and
    Melquiond). With the nearest float32, a value just past a tie would become the tie itself.
    """
    bits = values.view(np.uint64)
    low_bits = np.uint64(2**29 - 1)  # The mantissa of float64 has 29 bits more than float32's.
    # If any low bit is set, this sum carries into the last bit that is kept.
    bits |= (bits & low_bits) + low_bits
    bits &= ~low_bits
    return values.astype(np.float32)
