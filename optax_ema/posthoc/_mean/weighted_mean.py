"""`WeightedMean`: a mean of pytrees on disk, of which only a few arrays are read at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from optax_ema._common.dtypes import compute_dtype
from optax_ema._common.sharding.tiles import empty_array
from optax_ema._common.trees import Leaves
from optax_ema._common.types import DType, Leaf, Path
from optax_ema._io.checkpoints import stored
from optax_ema._io.checkpoints.stored import LazyArray, Part
from optax_ema._io.convert.casts import common_dtype
from optax_ema.posthoc._mean import batches
from optax_ema.posthoc._mean.arithmetic import weighted_means
from optax_ema.posthoc._mean.sources import (
    SourceTree,
    check_not_diverged,
    check_same_codes,
    check_same_leaves,
    is_averaged,
    may_be_quantized,
)


class WeightedMean:
    """One weighted mean of the sources for each row of `weights`. Only `compute` reads arrays.

    Args:
        sources: The pytrees on disk. They must have the same leaves and shapes.
        weights: A matrix of the shape (means, sources). Its rows need not add up to 1.
        latest_index: The source that gives the result its structure, and its leaves that are not
            floats.
        is_reconstruction: Whether the sources are snapshots of an EMA. The mean then has at least
            32 bits, and quantized matrices may differ between the sources.

    Attributes:
        sources: As given.
        latest: The source at `latest_index`.
        coefficients: `weights`, with each row scaled to add up to 1.
        on_progress: Is called after each read of floats, with the fraction that has been read.
    """

    def __init__(
        self,
        sources: Sequence[SourceTree],
        weights: np.ndarray,
        latest_index: int = -1,
        *,
        is_reconstruction: bool = False,
    ) -> None:
        self.sources = sources
        self.latest = sources[latest_index]
        self.coefficients = weights / weights.sum(axis=1, keepdims=True)
        self.on_progress: Callable[[float], object] = lambda fraction: None
        self._latest_index = latest_index
        self._is_reconstruction = is_reconstruction
        for source in sources:
            check_same_leaves(source, self.latest)

        # A source with a weight of 0 in every mean is not summed, so a NaN in it does no harm.
        is_used = [bool(column.any()) for column in weights.T]
        self._used_sources = list(itertools.compress(sources, is_used))
        self._used_weights = weights[:, is_used]
        self._spare_blocks: list[np.ndarray] = []

        source_size = sum(leaf.size for leaf in self.latest.leaves.values() if is_averaged(leaf))
        self._elements_to_read = source_size * len(self._used_sources)
        self._elements_read = 0

    def dtype(self, path: Path) -> DType:
        """Returns the dtype of the mean at `path`, which is the widest among the sources."""
        leaf = self.latest.leaves[path]
        if not is_averaged(leaf):
            return leaf.dtype
        widest = common_dtype(source.leaves[path].dtype for source in self.sources)
        if self._is_reconstruction:
            # A combination of 16-bit snapshots is more precise than any one of them.
            return compute_dtype(widest)
        return widest

    def nested_under(self, key: str) -> "WeightedMean":
        """Returns this mean with the tree of each source wrapped as `{key: tree}`."""
        nested_sources = []
        for source in self.sources:
            nested = Leaves({key: source.leaves.rebuild({})}, open_ended=True)
            nested_sources.append(SourceTree(source.location, nested))
        return WeightedMean(
            nested_sources,
            self.coefficients,
            self._latest_index,
            is_reconstruction=self._is_reconstruction,
        )

    def compute(
        self, dtypes: Mapping[Path, DType], shardings: Mapping[Path, Sharding]
    ) -> Iterator[tuple[Path, list[Leaf]]]:
        """Reads the sources, and yields each leaf's path with its value in each of the means.

        A leaf takes one of three routes:

        1. One that is empty or not a float is copied from the latest source. These come first.
        2. A float array that is larger than a batch is averaged a few rows at a time, if it can be.
        3. Any other is averaged whole, in a batch with as many others as fit.

        Args:
            dtypes: The leaves to compute, each with the dtype that the caller will cast it to. A
                mean is yielded in the wider of that and `self.dtype(path)`, so that it is not
                rounded more coarsely than the caller needs.
            shardings: The leaves that are wanted as sharded JAX arrays. This host averages only its
                own shards of them.
        """
        leaves = {path: self.latest.leaves[path] for path in dtypes}
        copied = {path: leaf for path, leaf in leaves.items() if not is_averaged(leaf)}
        averaged = {path: leaf for path, leaf in leaves.items() if is_averaged(leaf)}

        self._check_quantized_matrices(leaves, shardings)
        yield from self._copy_from_latest(copied, shardings)
        if len(self.coefficients) == 0:  # As in `sweep(directory, [])`.
            return
        for batch in batches.split_into_batches(averaged):
            mean_dtypes = [_wider_dtype(self.dtype(path), dtypes[path]) for path in batch]
            # A leaf that is larger than a batch is alone in its batch.
            if self._should_read_by_rows(batch[0], shardings):
                yield batch[0], self._average_by_rows(batch[0], mean_dtypes[0])
            else:
                yield from self._average_batch(batch, mean_dtypes, shardings)

    def _check_quantized_matrices(
        self, leaves: dict[Path, LazyArray], shardings: Mapping[Path, Sharding]
    ) -> None:
        """Raises an error if a merge has matrices of integers or 8-bit floats that differ."""
        others = [source for source in self._used_sources if source is not self.latest]
        if self._is_reconstruction or not others:
            return
        sources = [*others, self.latest]
        matrices = {}
        for path, leaf in leaves.items():
            if any(may_be_quantized(source.leaves[path]) for source in sources):
                matrices[path] = leaf
        for batch in batches.split_into_batches(matrices):
            check_same_codes(others, self.latest, batch, shardings)

    def _copy_from_latest(
        self, leaves: dict[Path, LazyArray], shardings: Mapping[Path, Sharding]
    ) -> Iterator[tuple[Path, list[Leaf]]]:
        """Yields the latest source's value of each leaf, once for each mean."""
        copies = stored.read(leaves, shardings)
        while copies:
            path, array = copies.popitem()  # Popped, so that the caller can free it.
            yield path, [array] * len(self.coefficients)

    def _should_read_by_rows(self, path: Path, shardings: Mapping[Path, Sharding]) -> bool:
        """Returns whether a leaf is larger than a batch, unsharded, and can be read in slices."""
        leaf = self.latest.leaves[path]
        if batches.working_bytes(leaf) <= leaf.store.batch_bytes or path in shardings:
            return False
        return all(source.leaves[path].store.reads_rows for source in self.sources)

    def _average_by_rows(self, path: Path, dtype: DType) -> list[np.ndarray]:
        """Returns the means of one large leaf, which are filled in a slice of rows at a time."""
        leaf = self.latest.leaves[path]
        means = [empty_array(leaf.shape, dtype) for _ in self.coefficients]
        for rows in batches.split_into_rows(leaf):
            (slice_means,) = self._average_parts([path], [dtype], {path: rows})
            for mean, slice_mean in zip(means, slice_means, strict=True):
                mean[rows] = slice_mean
        return means

    def _average_batch(
        self, batch: list[Path], dtypes: list[DType], shardings: Mapping[Path, Sharding]
    ) -> Iterator[tuple[Path, list[Leaf]]]:
        """Yields the means of each leaf in a batch, as JAX arrays if the leaf is to be sharded."""
        local_means = self._average_parts(batch, dtypes, shardings)
        for path in batch:
            shape = self.latest.leaves[path].shape
            sharding = shardings.get(path)
            # Popped and left unnamed, so that the host's copy is freed once it is on the devices.
            yield path, [batches.from_local(x, shape, sharding) for x in local_means.pop(0)]

    def _average_parts(
        self, paths: list[Path], dtypes: list[DType], parts: Mapping[Path, Part]
    ) -> list[list[np.ndarray]]:
        """Returns, for each of `paths`, the means of the part of that leaf that `parts` selects."""
        readers = []
        for source in self._used_sources:
            readers.append(functools.partial(self._read_with_progress, source, paths, parts))
        positions = []
        for path, dtype in zip(paths, dtypes, strict=True):
            leaf = self.latest.leaves[path]
            positions.append(batches.flat_positions(leaf, parts.get(path), dtype))

        means, not_finite = weighted_means(
            readers, self._used_weights, dtypes, positions, self._spare_blocks
        )

        # An element that is equal in all sources must come back bit for bit. The float64 sum sees
        # to that, unless the element is not finite or the mean is as wide as the sum.
        for index, path in enumerate(paths):
            is_as_wide_as_sum = np.dtype(dtypes[index]).type in (np.float64, np.complex128)
            if index in not_finite or is_as_wide_as_sum:
                self._restore_equal_elements(path, parts, means[index])
        return means

    def _read_with_progress(
        self, source: SourceTree, paths: list[Path], parts: Mapping[Path, Part]
    ) -> list[np.ndarray]:
        arrays = batches.read_local(source.leaves, paths, parts)
        self._elements_read += sum(array.size for array in arrays)
        self.on_progress(self._elements_read / self._elements_to_read)
        return arrays

    def _restore_equal_elements(
        self, path: Path, parts: Mapping[Path, Part], means: list[np.ndarray]
    ) -> None:
        """Reads a leaf again, and writes the elements that are equal in all sources into `means`.

        Raises an error if an element is not finite in only some sources. The -inf of an attention
        mask is in all of them, and the NaN of a run that has diverged is not.
        """
        first_source, *other_sources = self._used_sources
        (first,) = batches.read_local(first_source.leaves, [path], parts)
        is_equal_in_all = np.True_
        for source in other_sources:
            (other,) = batches.read_local(source.leaves, [path], parts)
            dtype = common_dtype([first.dtype, other.dtype, np.float32])
            with np.errstate(invalid="ignore"):  # The cast of a signalling NaN would warn.
                wide_first = first.astype(dtype)
                wide_other = other.astype(dtype)
            is_equal = (wide_first == wide_other) | (np.isnan(wide_first) & np.isnan(wide_other))
            check_not_diverged(source, path, wide_other, is_equal)
            check_not_diverged(first_source, path, wide_first, is_equal)
            is_equal_in_all &= is_equal
        for mean in means:
            np.copyto(mean, first, casting="unsafe", where=is_equal_in_all)


def _wider_dtype(own: DType, wanted: DType) -> DType:
    """Returns a dtype that holds both, or `own` if `wanted` is not a float."""
    if jnp.issubdtype(wanted, jnp.inexact):
        return common_dtype([own, wanted])
    return own
