"""Weighted sums of trees on disk, of which only a few arrays are read at a time."""

import collections
import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from optax_ema._base.dtypes import working_dtype
from optax_ema._base.messages import some, warn
from optax_ema._base.trees import Leaves
from optax_ema._base.types import DType, Leaf, Path
from optax_ema._checkpoints.stored import Location, Part, Stored, read
from optax_ema.posthoc._mixing import shards
from optax_ema.posthoc._mixing.arithmetic import weighted_sums

# Called with how many trees' worth has been read, and with their number.
Progress: TypeAlias = Callable[[float, int], None]


class Source(NamedTuple):
    location: Location
    leaves: Leaves


def no_progress(done: float, total: int) -> None:
    """For callers that show none."""


class Mix:
    """A sum of the sources for each row of `coefficients`, which adds up to 1.

    What is not a float comes from the source `latest`.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        coefficients: np.ndarray,
        latest: int = -1,
        progress: Progress = no_progress,
    ) -> None:
        latest %= len(sources)
        self.sources, self.coefficients, self.latest = sources, coefficients, sources[latest]
        for source in sources:
            _check_alike(source, self.latest)
        counted = [index for index in range(len(sources)) if coefficients[:, index].any()]
        self._origin = latest if latest in counted or not counted else counted[-1]
        self._others = [index for index in counted if index != self._origin]
        self._progress, self._has_warned, self._done = progress, False, 0
        summed = sum(leaf.nbytes for leaf in self.latest.leaves.values() if _is_summed(leaf))
        self._everything = summed * (1 + len(self._others))

    def sums(
        self, paths: Iterable[Path], shardings: Mapping[Path, Sharding], widened: Container[Path]
    ) -> Iterator[tuple[Path, list[Leaf]]]:
        """Leaf by leaf. Those in `widened` keep the dtype that their sums were taken in."""
        leaves = {path: self.latest.leaves[path] for path in paths}
        copies = read({path: x for path, x in leaves.items() if not _is_summed(x)}, shardings)
        self._compare({path: x for path, x in leaves.items() if _is_codes(x)}, copies, shardings)
        while copies:
            path, array = copies.popitem()
            yield path, [array] * len(self.coefficients)

        floats = {path: leaf for path, leaf in leaves.items() if _is_summed(leaf)}
        # The leaves of a group are summed together, so they must agree in every dtype.
        batch, alike = _batch(floats), collections.defaultdict[tuple, dict[Path, Stored]](dict)
        for path, leaf in floats.items():
            dtype = working_dtype(leaf.dtype) if path in widened else leaf.dtype
            alike[dtype, *(source.leaves[path].dtype for source in self.sources)][path] = leaf
        for (dtype, *_), members in alike.items():
            for group in _groups(members, batch):
                yield from self._of_group(group, shardings, dtype, batch)

    def _of_group(
        self, group: list[Path], shardings: Mapping[Path, Sharding], dtype: DType, batch: int
    ) -> Iterator[tuple[Path, list[Leaf]]]:
        leaves, first = self.latest.leaves, group[0]
        reads_rows = all(source.leaves[first].store.reads_rows for source in self.sources)
        if leaves[first].nbytes > batch and reads_rows and first not in shardings:
            yield first, self._by_rows(first, batch, dtype)
            return
        totals = self._totals(group, shardings, dtype)
        for path in group:
            shape, sharding = leaves[path].shape, shardings.get(path)
            yield path, [shards.whole(total, shape, sharding) for total in totals.pop(0)]

    def _totals(
        self, group: list[Path], parts: Mapping[Path, Part], dtype: DType
    ) -> list[list[np.ndarray]]:
        others = [
            (functools.partial(self._read, i, group, parts), self.coefficients[:, i].tolist())
            for i in self._others
        ]
        origins = self._read(self._origin, group, parts)
        return weighted_sums(origins, others, len(self.coefficients), dtype)

    def _by_rows(self, path: Path, batch: int, dtype: DType) -> list[np.ndarray]:
        leaf = self.latest.leaves[path]
        count, size = leaf.shape[0], leaf.size * np.dtype(dtype).itemsize
        # np.empty asks for huge pages, which a virtual machine can be several times slower to give.
        wholes = [np.ndarray(leaf.shape, dtype, bytearray(size)) for _ in self.coefficients]
        ends = [*range(0, count, max(batch * count // leaf.nbytes, 1)), count]
        for rows in itertools.starmap(slice, itertools.pairwise(ends)):
            (totals,) = self._totals([path], {path: rows}, dtype)
            for whole, total in zip(wholes, totals, strict=True):
                whole[rows] = total.reshape(-1, *leaf.shape[1:])
        return wholes

    def _read(self, index: int, group: list[Path], parts: Mapping[Path, Part]) -> list[np.ndarray]:
        """Of a sharded leaf, only this host's part."""
        arrays = read({path: self.sources[index].leaves[path] for path in group}, parts)
        if _is_summed(leaf := self.latest.leaves[group[0]]):
            self._done += leaf.dtype.itemsize * sum(array.size for array in arrays.values())
            self._progress(len(self.sources) * self._done / self._everything, len(self.sources))
        return [shards.local_part(arrays.pop(path), parts.get(path)) for path in group]

    def _compare(
        self,
        codes: dict[Path, Stored],
        latest: dict[Path, Leaf],
        shardings: Mapping[Path, Sharding],
    ) -> None:
        if self._has_warned:
            return
        earlier = [i for i in (self._origin, *self._others) if self.sources[i] is not self.latest]
        differing = {
            path
            for group, index in itertools.product(_groups(codes, _batch(codes)), earlier)
            for path, array in zip(group, self._read(index, group, shardings), strict=True)
            if not np.array_equal(array, shards.local_part(latest[path], shardings.get(path)))
        }
        if differing:
            self._has_warned = True
            warn(
                "Integer matrices differ between the checkpoints, and are taken from the latest: "
                f"{some(map(self.latest.leaves.show, sorted(differing)))}. If they are quantised "
                "weights, the result is no mean. Use checkpoints in floats, and quantise the mean."
            )


def _is_summed(leaf: Stored) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.size > 0


def _is_codes(leaf: Stored) -> bool:
    """Whether it could be a quantised weight. Stacked PRNG keys look much the same on disk."""
    is_matrix = jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.ndim > 1 and leaf.size > 0
    return is_matrix and not (leaf.dtype == np.uint32 and leaf.shape[-1] <= 4)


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


def _batch(leaves: dict[Path, Stored]) -> int:
    return max((leaf.store.batch for leaf in leaves.values()), default=0)


def _groups(leaves: dict[Path, Stored], batch: int) -> list[list[Path]]:
    """The largest leaves come first, while the result still takes little room."""
    groups, size = list[list[Path]](), batch
    for path in sorted(leaves, key=lambda path: (-leaves[path].nbytes, path)):
        if size + leaves[path].nbytes > batch:
            groups.append([])
            size = 0
        groups[-1].append(path)
        size += leaves[path].nbytes
    return groups
