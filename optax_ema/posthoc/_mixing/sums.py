"""Weighted sums of trees on disk, in memory that does not grow with their number."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from optax_ema._base.dtypes import working_dtype
from optax_ema._base.tiles import bounds
from optax_ema._base.trees import Leaves
from optax_ema._base.types import Leaf, Path
from optax_ema.posthoc._formats.stored import Location, Stored, read

# Called with how many trees' worth has been read, and with their number.
Progress: TypeAlias = Callable[[float, int], None]

# The bytes that are read at once. With more, the threads that Orbax reads on keep much of it.
_GROUP = 2**25
_BLOCK = 2**16  # The elements that are summed at once, which stay in the cache meanwhile.


class Source(NamedTuple):
    location: Location
    leaves: Leaves


def no_progress(done: float, total: int) -> None:
    """For callers that show none."""


def weighted_sums(
    sources: Sequence[Source],
    coefficients: np.ndarray,
    latest: int,
    shardings: dict[Path, Sharding],
    widened: bool,
    progress: Progress,
) -> Iterator[tuple[Path, list[Leaf]]]:
    """Leaf by leaf, a sum for each row of `coefficients`. Each row adds up to 1.

    A sum is taken as one tree plus the others' differences from it. So float32 is exact enough, and
    a leaf that is equal in all comes back bit for bit. What is not a float comes from `latest`. If
    `widened`, sums keep the dtype that they were taken in.
    """
    leaves = sources[latest].leaves
    for source in sources:
        _check_alike(source, sources[latest])
    others = {path: leaf for path, leaf in leaves.items() if not _is_summed(leaf)}
    for path, array in read(others, shardings).items():
        yield path, [array] * len(coefficients)

    counted = [index for index in range(len(sources)) if coefficients[:, index].any()]
    origin = latest if latest in counted or not counted else counted[-1]
    order = [origin, *(index for index in counted if index != origin)]
    floats = {path: leaf for path, leaf in leaves.items() if _is_summed(leaf)}
    done, everything = 0, len(order) * sum(leaf.nbytes for leaf in floats.values())
    for group in _groups(floats):
        sums: dict[Path, _Sum] = {}
        for index in order:
            arrays = read({path: sources[index].leaves[path] for path in group}, shardings)
            for path in group:
                local = _local_part(arrays.pop(path), shardings.get(path))
                if index == origin:
                    sums[path] = _Sum(local, len(coefficients))
                else:
                    sums[path].add(local, coefficients[:, index])
                del local
            done += sum(floats[path].nbytes for path in group)
            progress(len(sources) * done / max(everything, 1), len(sources))
        for path in group:
            dtype = working_dtype(floats[path].dtype) if widened else floats[path].dtype
            totals = [total.astype(dtype, copy=False) for total in sums.pop(path).totals()]
            yield path, [_whole(total, floats[path].shape, shardings.get(path)) for total in totals]


class _Sum:
    """One leaf's sums, each as `origin - sum(coefficient * (origin - array))`."""

    def __init__(self, origin: np.ndarray, count: int) -> None:
        self._origin, self._dtype = origin.reshape(-1), working_dtype(origin.dtype)
        self._gaps = [np.zeros(origin.size, self._dtype) for _ in range(count)]
        self._blocks = [slice(start, start + _BLOCK) for start in range(0, origin.size, _BLOCK)]
        self._is_finite = all(np.isfinite(self._origin[block]).all() for block in self._blocks)

    def add(self, array: np.ndarray, coefficients: np.ndarray) -> None:
        array = array.reshape(-1)
        with np.errstate(invalid="ignore"):
            for block in self._blocks:
                gap = np.subtract(self._origin[block], array[block], dtype=self._dtype)
                if not self._is_finite:  # inf - inf
                    gap[self._origin[block] == array[block]] = 0
                for gaps, coefficient in zip(self._gaps, coefficients.tolist(), strict=True):
                    gaps[block] += coefficient * gap

    def totals(self) -> list[np.ndarray]:
        with np.errstate(invalid="ignore"):
            return [np.subtract(self._origin, x, out=x, dtype=self._dtype) for x in self._gaps]


def _is_summed(leaf: Stored) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.size > 0


def _check_alike(source: Source, latest: Source) -> None:
    def describe(leaves: Leaves, path: Path) -> str:
        if path not in leaves:
            return "nothing"
        kind = "floats" if jnp.issubdtype(leaves[path].dtype, jnp.inexact) else "other values"
        return f"{kind} of shape {leaves[path].shape}"

    for path in latest.leaves | source.leaves:
        own, expected = (describe(each.leaves, path) for each in (source, latest))
        if own != expected:
            leaf = (source.leaves if path in source.leaves else latest.leaves).show(path)
            raise ValueError(
                f"{source.location} has other leaves or shapes than {latest.location}: at {leaf} "
                f"it has {own}, not {expected}. Leave out what comes from another model."
            )


def _groups(leaves: dict[Path, Stored]) -> list[list[Path]]:
    """The largest leaves come first, while the result still takes little room."""
    groups, size = list[list[Path]](), _GROUP
    by_store = collections.defaultdict(list)
    for path in sorted(leaves, key=lambda path: (-leaves[path].nbytes, path)):
        if leaves[path].reads_whole_store:
            by_store[leaves[path].store].append(path)
            continue
        if size + leaves[path].nbytes > _GROUP:
            groups.append([])
            size = 0
        groups[-1].append(path)
        size += leaves[path].nbytes
    return [*by_store.values(), *groups]


def _local_shards(shape: tuple[int, ...], sharding: Sharding) -> list[tuple[tuple[int, int], ...]]:
    indices = sharding.addressable_devices_indices_map(shape).values()
    return sorted({bounds(index, shape) for index in indices})


def _local_part(array: Leaf, sharding: Sharding | None) -> np.ndarray:
    """The array or, if it is to be sharded, a stack of the distinct shards of this host."""
    if sharding is None:
        return np.asarray(array)
    wanted = _local_shards(array.shape, sharding)
    if isinstance(array, np.ndarray):
        return np.stack([array[tuple(slice(*ends) for ends in shard)] for shard in wanted])
    held = {bounds(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    return np.stack([held[shard] for shard in wanted])


def _whole(local: np.ndarray, shape: tuple[int, ...], sharding: Sharding | None) -> Leaf:
    if sharding is None:
        return local.reshape(shape)
    stack = local.reshape(-1, *sharding.shard_shape(shape))
    shards = dict(zip(_local_shards(shape, sharding), stack, strict=True))
    return jax.make_array_from_callback(shape, sharding, lambda index: shards[bounds(index, shape)])
