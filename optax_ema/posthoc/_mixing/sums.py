"""Weighted sums of trees on disk, of which only a few arrays are read at a time."""

import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from optax_ema._base.dtypes import working_dtype
from optax_ema._base.messages import some, warn
from optax_ema._base.trees import Leaves
from optax_ema._base.types import DType, Leaf, Path
from optax_ema._checkpoints.stored import Location, Part, Stored, read
from optax_ema._sharding.tiles import Tile, assembled, block, empty, local_bounds, tiles_of
from optax_ema.posthoc._mixing.arithmetic import weighted_sums


class Source(NamedTuple):
    location: Location
    leaves: Leaves


class Mix:
    """A sum of the sources for each row of `coefficients`, which adds up to 1.

    What is not a float comes from the source `latest`. Nothing is read until `sums` is called,
    which tells `progress` what share of all has been read.
    """

    def __init__(
        self, sources: Sequence[Source], coefficients: np.ndarray, latest: int = -1
    ) -> None:
        latest %= len(sources)
        self.sources, self.coefficients, self.latest = sources, coefficients, sources[latest]
        for source in sources:
            _check_alike(source, self.latest)
        counted = [index for index in range(len(sources)) if coefficients[:, index].any()]
        self._origin = latest if latest in counted or not counted else counted[-1]
        self._others = [index for index in counted if index != self._origin]
        self.progress: Callable[[float], object] = lambda share: None
        self._has_warned, self._done = False, 0
        summed = sum(leaf.size for leaf in self.latest.leaves.values() if _is_summed(leaf))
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
        batch = _batch(floats)
        for group in _groups(floats, batch):
            dtypes = [
                working_dtype(floats[p].dtype) if p in widened else floats[p].dtype for p in group
            ]
            first = group[0]
            reads_rows = all(source.leaves[first].store.reads_rows for source in self.sources)
            if floats[first].nbytes > batch and reads_rows and first not in shardings:
                yield first, self._by_rows(first, batch, *dtypes)
                continue
            totals = self._totals(group, shardings, dtypes)
            for path in group:
                yield path, [_whole(x, floats[path], shardings.get(path)) for x in totals.pop(0)]

    def _totals(
        self, group: list[Path], parts: Mapping[Path, Part], dtypes: list[DType]
    ) -> list[list[np.ndarray]]:
        others = [
            (functools.partial(self._read, i, group, parts), self.coefficients[:, i].tolist())
            for i in self._others
        ]
        origins = self._read(self._origin, group, parts)
        return weighted_sums(origins, others, len(self.coefficients), dtypes)

    def _by_rows(self, path: Path, batch: int, dtype: DType) -> list[np.ndarray]:
        leaf = self.latest.leaves[path]
        count, wholes = leaf.shape[0], [empty(leaf.shape, dtype) for _ in self.coefficients]
        ends = [*range(0, count, max(batch * count // leaf.nbytes, 1)), count]
        for rows in itertools.starmap(slice, itertools.pairwise(ends)):
            (totals,) = self._totals([path], {path: rows}, [dtype])
            for whole, total in zip(wholes, totals, strict=True):
                whole[rows] = total
        return wholes

    def _read(self, index: int, group: list[Path], parts: Mapping[Path, Part]) -> list[np.ndarray]:
        """Of a sharded leaf, only this host's part."""
        arrays = read({path: self.sources[index].leaves[path] for path in group}, parts)
        if _is_summed(self.latest.leaves[group[0]]):
            self._done += sum(array.size for array in arrays.values())
            self.progress(self._done / self._everything)
        return [_local(arrays.pop(path), parts.get(path)) for path in group]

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
            if not np.array_equal(array, _local(latest[path], shardings.get(path)))
        }
        if differing:
            self._has_warned = True
            warn(
                "Integer matrices differ between the checkpoints, and are taken from the latest: "
                f"{some(map(self.latest.leaves.show, sorted(differing)))}. If they are quantised "
                "weights, the result is no mean. Use checkpoints in floats, and quantise the mean."
            )


def _local(array: Leaf, sharding: Part) -> np.ndarray:
    """The array or, if it is to be sharded, a stack of the distinct shards of this host."""
    if not isinstance(sharding, Sharding):
        return np.asarray(array)
    boxes, tiles = local_bounds(array.shape, sharding), tiles_of(array)
    return np.stack([block(box, tiles, array.dtype) for box in boxes])


def _whole(local: np.ndarray, leaf: Stored, sharding: Sharding | None) -> Leaf:
    if sharding is None:
        return local
    tiles = list(map(Tile, local_bounds(leaf.shape, sharding), local))
    return assembled(tiles, leaf.shape, local.dtype, sharding)


def _is_summed(leaf: Stored) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.size > 0


def _is_codes(leaf: Stored) -> bool:
    """Whether it could be a quantised weight."""
    is_matrix = jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.ndim > 1 and leaf.size > 0
    return is_matrix and not leaf.may_be_key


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
