"""Weighted sums of trees on disk, of which only a few arrays are read at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from optax_ema._common.dtypes import compute_dtype
from optax_ema._common.sharding.tiles import (
    Tile,
    assemble_array,
    assemble_block,
    empty_array,
    local_bounds,
    tiles_of,
)
from optax_ema._common.trees import Leaves
from optax_ema._common.types import DType, Leaf, Path
from optax_ema._io.checkpoints.stored import LazyArray, Location, Part, read
from optax_ema._io.convert.casts import common_dtype
from optax_ema.posthoc._mixing.arithmetic import Positions, weighted_means

_SAVE_AGAIN = " If it is the base of the others, load it and save it again with the same class."


class SourceTree(NamedTuple):
    location: Location
    leaves: Leaves


class WeightedMean:
    """A mean of the sources for each row of `weights`.

    What is not a float comes from the source `latest`. Nothing is read until `sums` is called,
    which tells `progress` what share of all has been read.
    """

    def __init__(
        self,
        sources: Sequence[SourceTree],
        weights: np.ndarray,
        latest: int = -1,
        is_fit: bool = False,
    ) -> None:
        self.sources, self.latest = sources, sources[latest]
        self.coefficients, self._is_fit = weights / weights.sum(1, keepdims=True), is_fit
        for source in sources:
            _check_alike(source, self.latest)
        counts = [bool(column.any()) for column in weights.T]
        self._counted, self._weights = list(itertools.compress(sources, counts)), weights[:, counts]
        self._spare: list[np.ndarray] = []
        self.progress: Callable[[float], object] = lambda share: None
        summed = sum(leaf.size for leaf in self.latest.leaves.values() if _is_summed(leaf))
        self._done, self._everything = 0, summed * len(self._counted)

    def dtype(self, path: Path) -> DType:
        """The widest among the sources. A fit is finer than its snapshots of 16 bits."""
        if not _is_summed(leaf := self.latest.leaves[path]):
            return leaf.dtype
        dtype = common_dtype(source.leaves[path].dtype for source in self.sources)
        return compute_dtype(dtype) if self._is_fit else dtype

    def under(self, key: str) -> "WeightedMean":
        """The same, as one part of a larger tree."""
        sources = [
            SourceTree(location, Leaves({key: leaves.rebuild({})}, open_ended=True))
            for location, leaves in self.sources
        ]
        latest = next(index for index, x in enumerate(self.sources) if x is self.latest)
        return WeightedMean(sources, self.coefficients, latest, self._is_fit)

    def sums(
        self, dtypes: Mapping[Path, DType], shardings: Mapping[Path, Sharding]
    ) -> Iterator[tuple[Path, list[Leaf]]]:
        """Leaf by leaf. A mean that is wanted in another dtype than its own comes wide enough."""
        leaves = {path: self.latest.leaves[path] for path in dtypes}
        copies = read({path: x for path, x in leaves.items() if not _is_summed(x)}, shardings)
        codes = {path: x for path, x in leaves.items() if _is_codes(x) and not self._is_fit}
        for group, source in itertools.product(_groups(codes), self._counted):
            self._compare(source, group, copies, shardings)
        while copies:
            path, array = copies.popitem()
            yield path, [array] * len(self.coefficients)

        floats = {path: leaf for path, leaf in leaves.items() if _is_summed(leaf)}
        for group in _groups(floats) if len(self.coefficients) else ():
            wide, first = [_wide_enough(self.dtype(p), dtypes[p]) for p in group], floats[group[0]]
            reads_rows = all(source.leaves[group[0]].store.reads_rows for source in self.sources)
            if _room(first) > first.store.batch and reads_rows and group[0] not in shardings:
                yield group[0], self._by_rows(group[0], *wide)
                continue
            totals = self._totals(group, shardings, wide)
            for path in group:
                yield path, [_whole(x, floats[path], shardings.get(path)) for x in totals.pop(0)]

    def _totals(
        self, group: list[Path], parts: Mapping[Path, Part], dtypes: list[DType]
    ) -> list[list[np.ndarray]]:
        def counted(source: SourceTree) -> list[np.ndarray]:
            arrays = _read(source, group, parts)
            self._done += sum(array.size for array in arrays)
            self.progress(self._done / self._everything)
            return arrays

        reads = [functools.partial(counted, source) for source in self._counted]
        positions = []
        for path, dtype in zip(group, dtypes, strict=True):
            positions.append(_positions(self.latest.leaves[path], parts.get(path), dtype))
        means, not_finite = weighted_means(reads, self._weights, dtypes, positions, self._spare)
        for index, path in enumerate(group):
            # Only a wider sum gives back exactly what is equal in all.
            if index in not_finite or np.dtype(dtypes[index]).type(0).real.itemsize == 8:
                self._keep_equal(path, parts, means[index])
        return means

    def _keep_equal(self, path: Path, parts: Mapping[Path, Part], means: list[np.ndarray]) -> None:
        """Reads a leaf again. What is not finite, as in a mask, must be the same in all."""
        (first,), is_equal = _read(self._counted[0], [path], parts), np.True_
        for source in self._counted[1:]:
            (array,) = _read(source, [path], parts)
            with np.errstate(invalid="ignore"):
                a, b = (
                    x.astype(common_dtype([first.dtype, array.dtype, np.float32]))
                    for x in (first, array)
                )
            is_equal &= (is_same := (a == b) | (np.isnan(a) & np.isnan(b)))
            for x, holder in ((b, source), (a, self._counted[0])):
                if not np.all(is_same | np.isfinite(x)):
                    raise ValueError(
                        f"{holder.location} has NaN or an infinity in {holder.leaves.quoted_name(path)}, "
                        "and others do not, so the run diverged there. Leave that step out."
                    )
        for mean in means:
            np.copyto(mean, first, "unsafe", is_equal)

    def _by_rows(self, path: Path, dtype: DType) -> list[np.ndarray]:
        leaf = self.latest.leaves[path]
        count, wholes = leaf.shape[0], [empty_array(leaf.shape, dtype) for _ in self.coefficients]
        ends = [*range(0, count, max(leaf.store.batch * count // _room(leaf), 1)), count]
        for rows in itertools.starmap(slice, itertools.pairwise(ends)):
            (totals,) = self._totals([path], {path: rows}, [dtype])
            for whole, total in zip(wholes, totals, strict=True):
                whole[rows] = total
        return wholes

    def _compare(
        self,
        source: SourceTree,
        group: list[Path],
        latest: dict[Path, Leaf],
        shardings: Mapping[Path, Sharding],
    ) -> None:
        arrays = [] if source is self.latest else _read(source, group, shardings)
        for path, array in zip(group, arrays, strict=False):
            if not np.array_equal(array, _local(latest[path], shardings.get(path))):
                raise ValueError(
                    f"The integer matrix {source.leaves.quoted_name(path)} in {source.location} is not "
                    "the latest's, and quantised weights have no mean. Merge checkpoints in "
                    "floats and quantise the mean, or leave it out with item (--item)."
                )


def _read(source: SourceTree, group: list[Path], parts: Mapping[Path, Part]) -> list[np.ndarray]:
    """Of a sharded leaf, only this host's part."""
    arrays = read({path: source.leaves[path] for path in group}, parts)
    return [_local(arrays.pop(path), parts.get(path)) for path in group]


def _wide_enough(own: DType, wanted: DType) -> DType:
    is_float = jnp.issubdtype(wanted, jnp.inexact)
    return common_dtype([own, wanted]) if is_float else own


def _local(array: Leaf, sharding: Part) -> np.ndarray:
    """The array or, if it is to be sharded, a stack of the distinct shards of this host."""
    if not isinstance(sharding, Sharding):
        return np.asarray(array)
    boxes, tiles = local_bounds(array.shape, sharding), tiles_of(array)
    return np.stack([assemble_block(box, tiles, array.dtype) for box in boxes])


def _positions(leaf: LazyArray, part: Part, dtype: DType) -> Positions:
    """Returns where the elements that `_read` gives lie in the whole leaf.

    So a mean is rounded the same way on any sharding, and on each host that has a copy of a shard.
    """
    if part is None or np.dtype(dtype).itemsize != 2:  # Only half precision needs them.
        return range(leaf.size)
    if isinstance(part, slice):
        row_size = leaf.size // leaf.shape[0]
        return range(part.start * row_size, part.stop * row_size)
    shards = []
    for box in local_bounds(leaf.shape, part):
        flat = np.zeros((), np.uint32)
        for (start, stop), size in zip(box, leaf.shape, strict=True):
            flat = np.add.outer(flat * np.uint32(size), np.arange(start, stop, dtype=np.uint32))
        shards.append(flat.reshape(-1))
    return np.concatenate(shards)


def _whole(local: np.ndarray, leaf: LazyArray, sharding: Sharding | None) -> Leaf:
    if sharding is None:
        return local
    tiles = list(map(Tile, local_bounds(leaf.shape, sharding), local))
    return assemble_array(tiles, leaf.shape, local.dtype, sharding)


def _is_summed(leaf: LazyArray) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.size > 0


def _is_codes(leaf: LazyArray) -> bool:
    """Whether it could be a quantised weight."""
    is_matrix = jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.ndim > 1 and leaf.size > 0
    return is_matrix and not leaf.may_be_key


def _check_alike(source: SourceTree, latest: SourceTree) -> None:
    def describe(leaves: Leaves, path: Path) -> str:
        if path not in leaves:
            return "nothing"
        kind = "floats" if jnp.issubdtype(leaves[path].dtype, jnp.inexact) else "other values"
        return f"{kind} of shape {leaves[path].shape}"

    for path in latest.leaves | source.leaves:
        own, expected = (describe(each.leaves, path) for each in (source, latest))
        if own != expected:
            leaf = (source.leaves if path in source.leaves else latest.leaves).quoted_name(path)
            # A class of transformers may add a prefix, as the hub's gpt2 gets `transformer.`.
            advice = _SAVE_AGAIN if "nothing" in (own, expected) and "." in leaf else ""
            raise ValueError(
                f"{source.location} has other leaves or shapes than the latest: at {leaf} it has "
                f"{own}, not {expected}. Leave out what comes from another model.{advice}"
            )


def _room(leaf: LazyArray) -> int:
    """The bytes that count against a batch. A narrow leaf's sum takes as many as a float32's."""
    return leaf.size * max(leaf.dtype.itemsize, 4)


def _groups(leaves: dict[Path, LazyArray]) -> list[list[Path]]:
    """The largest leaves come first, while the result still takes little room."""
    groups, size = list[list[Path]](), 0
    for path in sorted(leaves, key=lambda path: (-_room(leaves[path]), path)):
        size += _room(leaves[path])
        if not groups or size > leaves[path].store.batch:
            groups.append([])
            size = _room(leaves[path])
        groups[-1].append(path)
    return groups
