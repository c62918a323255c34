"""Weighted sums of arrays in memory, each taken as one array less its gaps to the others.

So float32 is exact enough, and what is equal in all comes back bit for bit.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._base.dtypes import working_dtype
from optax_ema._base.types import DType
from optax_ema._math.merging import add_gap
from optax_ema._sharding.placing import host_device

_BLOCK = 2**16  # The elements that are summed at once, which stay in the cache meanwhile.
_XLA_BLOCK = 2**20
# Which array, and which of its elements.
_Piece: TypeAlias = tuple[int, slice]
_Reader: TypeAlias = Callable[[], Sequence[np.ndarray]]


@np.errstate(invalid="ignore")
def weighted_sums(
    origins: Sequence[np.ndarray],
    others: Sequence[tuple[_Reader, list[float]]],
    count: int,
    dtype: DType,
) -> list[list[np.ndarray]]:
    """`count` flat sums for each of `origins`, which have one dtype and may be overwritten.

    Each of `others` has a function that reads arrays like them, and a coefficient for each sum.
    """
    origins, by_xla = [x.reshape(-1) for x in origins], _suits_xla(origins)
    gather, add, total = (_packed, _xla_add, _xla_total) if by_xla else (_alone, _add, _total)
    blocks = _blocks(origins, _XLA_BLOCK if by_xla else _BLOCK, packed=by_xla)
    starts = [gather(origins, block) for block in blocks]
    gaps = [[np.zeros((), working_dtype(origins[0].dtype))] * count for _ in blocks]

    def added(read: _Reader, shares: list[float]) -> Iterator[list[Any]]:
        arrays = [x.reshape(-1) for x in read()]
        for block, start, own in zip(blocks, starts, gaps, strict=True):
            yield add(own, start, gather(arrays, block), shares)

    results = [[_room_for(x, count, dtype) for _ in range(count)] for x in origins]
    with jax.default_device(host_device()) if by_xla else contextlib.nullcontext():
        for read, shares in others[:-1]:
            for index, own in enumerate(added(read, shares)):
                gaps[index] = own
        # The last gaps are used as they are made, and never stored.
        last = added(*others[-1]) if others else gaps
        for block, start, own in zip(blocks, starts, last, strict=True):
            for row in range(count):
                rest = np.asarray(total(own[row], start, np.dtype(dtype)))
                rest = rest.view(np.uint8)  # NumPy copies bytes much faster than narrow floats.
                for index, span in block:
                    place = results[index][row][span].view(np.uint8)
                    place[:], rest = rest[: place.size], rest[place.size :]
    return results


def _blocks(arrays: Sequence[np.ndarray], size: int, packed: bool) -> list[list[_Piece]]:
    """Of at most `size` elements each. If `packed`, an array starts where the last one ends."""
    blocks, room = list[list[_Piece]](), 0
    for index, array in enumerate(arrays):
        start, room = 0, room * packed
        while start < array.size:
            if not room:
                blocks.append([])
                room = size
            stop = min(start + room, array.size)
            blocks[-1].append((index, slice(start, stop)))
            start, room = stop, room - (stop - start)
    return blocks


def _room_for(origin: np.ndarray, count: int, dtype: DType) -> np.ndarray:
    """Memory that has been touched is much quicker to write than new memory."""
    in_place = count == 1 and origin.dtype == dtype and origin.flags.writeable
    return origin if in_place else np.empty(origin.size, dtype)


def _alone(arrays: Sequence[np.ndarray], block: list[_Piece]) -> np.ndarray:
    ((index, span),) = block
    return arrays[index][span]


def _add(gaps: list[Any], origin: Any, array: Any, shares: list[float]) -> list[Any]:
    origin, array = (x.astype(gaps[0].dtype, copy=False) for x in (origin, array))
    if np.isinf(origin).any():  # inf - inf
        origin, array = np.where(origin == array, 0, [origin, array])
    return [add_gap(g, origin, array, c) for g, c in zip(gaps, shares, strict=True)]


def _total(gaps: Any, origin: Any, dtype: DType) -> Any:
    wide = origin.astype(gaps.dtype, copy=False)
    total, is_nan = (wide - gaps).astype(dtype, copy=False), np.isnan(wide)
    if is_nan.any():  # Arithmetic changes a NaN's bits, which may be packed codes.
        total[is_nan] = origin[is_nan]
    return total


def _suits_xla(origins: Sequence[np.ndarray]) -> bool:
    """Much float8, all finite. NumPy's casts of it take ten times as long as the reading."""
    if (dtype := origins[0].dtype) not in (jnp.float8_e4m3fn, jnp.float8_e5m2):
        return False
    largest = np.array(jnp.finfo(dtype).max).view(np.uint8)
    is_finite = all((x.reshape(-1).view(np.uint8) & 0x7F).max() <= largest for x in origins)
    return is_finite and sum(x.size for x in origins) >= _XLA_BLOCK // 16


def _packed(arrays: Sequence[np.ndarray], block: list[_Piece]) -> np.ndarray:
    """Padded, so that only one size is compiled."""
    pieces = [arrays[index][span] for index, span in block]
    padding = np.zeros(_XLA_BLOCK - sum(piece.size for piece in pieces), pieces[0].dtype)
    return np.concatenate([x.view(np.uint8) for x in (*pieces, padding)]).view(padding.dtype)


@jax.jit
def _xla_add(gaps: list[Any], origin: Any, array: Any, shares: list[float]) -> list[Any]:
    origin, array = (x.astype(jnp.float32) for x in (origin, array))
    return [add_gap(g, origin, array, c) for g, c in zip(gaps, shares, strict=True)]


@functools.partial(jax.jit, static_argnums=2)
def _xla_total(gaps: Any, origin: Any, dtype: DType) -> Any:
    return (origin.astype(jnp.float32) - gaps).astype(dtype)
