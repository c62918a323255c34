"""Computing the tensors of a new folder from the leaves, a shard at a time."""

import collections
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from optax_ema._common.types import DType, Leaf, Path
from optax_ema._io.convert.pairing import TensorPairing
from optax_ema._io.convert.through import widened
from optax_ema._io.huggingface import rounding
from optax_ema._io.huggingface.model_folder import ModelFolder

# Gives the (path, value) of some leaves, in any order. It is told the dtype of the tensor that each
# leaf is for. It may be a generator that reads or computes each value only when it is asked for it.
Fetch: TypeAlias = Callable[[dict[Path, DType]], Iterable[tuple[Path, Leaf]]]

_ELEMENTS_PER_CHECK = 2**18


class TensorValues:
    """Computes the new value of each tensor of `like`, and holds a leaf only while it is needed.

    A tensor is made from its own leaves, or from those of the tensor that it is tied to. A tensor
    with neither is copied from `like`.

    One leaf may serve several tensors, in several shards, as a stack of layers does. Such a leaf is
    fetched once, and held until its last tensor is done.
    """

    def __init__(
        self,
        pairing: TensorPairing,
        ties: dict[str, str],
        like: ModelFolder,
        dtype: np.dtype | None,
        fetch: Fetch,
        load_factors: Mapping[str, float],
    ) -> None:
        """Plans the work, without fetching any leaf.

        Args:
            pairing: Says which leaves make each tensor.
            ties: For each tensor that follows another, the tensor whose value it gets.
            like: The existing folder.
            dtype: The dtype of all float tensors, or None to keep those of `like`.
            fetch: Gives the values of the leaves.
            load_factors: The numbers by which some tensors are divided, as those of an adapter are.
        """
        self._pairing = pairing
        self._like = like
        self._fetch = fetch
        self._load_factors = load_factors
        self._dtypes = {
            name: rounding.target_dtype(tensor.dtype, dtype)
            for name, tensor in like.lazy_tensors.items()
        }
        self._ties = ties
        self._held_leaves: dict[Path, Leaf] = {}
        self._remaining_uses: collections.Counter[Path] = collections.Counter()
        for name in like:
            self._remaining_uses.update(set(self._leaf_paths(name)))

    def compute(self, names: list[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the (name, value) of each tensor of one shard."""
        # The largest come first, while the finished part of the shard still takes little memory.
        names = sorted(names, key=lambda name: -self._like.lazy_tensors[name].size)
        incoming = iter(self._fetch(self._leaves_to_fetch(names)))
        for name in names:
            paths = set(self._leaf_paths(name))
            self._receive(incoming, until=paths)
            yield name, self._tensor(name)
            self._release(paths)

    def _leaf_paths(self, name: str) -> list[Path]:
        """Returns the paths of the leaves that make a tensor. A copied tensor has none."""
        source = self._ties.get(name, name)
        pieces = self._pairing.pieces_by_tensor.get(source, ())
        return [piece.path for piece in pieces]

    def _leaves_to_fetch(self, names: list[str]) -> dict[Path, DType]:
        """Returns the leaves that these tensors need and that are not held, with their dtypes."""
        dtypes = {}
        for name in names:
            for path in self._leaf_paths(name):
                if path not in self._held_leaves:
                    dtypes[path] = self._dtypes[name]
        return dtypes

    def _receive(self, incoming: Iterator[tuple[Path, Leaf]], until: set[Path]) -> None:
        """Takes leaves from `incoming` until all those in `until` are held.

        Any other that arrives first is held for its own tensor. If a leaf never arrives,
        `TensorPairing.export_tensor` reports it.
        """
        if until <= self._held_leaves.keys():
            return
        for path, leaf in incoming:
            self._held_leaves[path] = leaf
            if until <= self._held_leaves.keys():
                return

    def _release(self, paths: set[Path]) -> None:
        """Counts one use of each leaf, and drops those that no further tensor needs."""
        for path in paths:
            self._remaining_uses[path] -= 1
            if self._remaining_uses[path] <= 0:
                self._held_leaves.pop(path, None)

    def _tensor(self, name: str) -> np.ndarray:
        """Returns the new value of one tensor, from the leaves that are held."""
        source = self._ties.get(name, name)
        # The noise depends only on the source's name. So each export rounds in the same way, and
        # tied tensors stay equal.
        seed = zlib.crc32(source.encode())
        cast = functools.partial(
            rounding.cast, name, dtype=self._dtypes[name], bits=np.random.PCG64(seed)
        )
        if source not in self._pairing.used_shapes:
            # np.array makes a copy, because the memory map would keep its file open.
            return cast(np.array(self._like[source]))
        if name in self._load_factors:
            unscaled = self._pairing.export_tensor(source, self._held_leaves)
            tensor = cast(unscaled.astype(widened(unscaled.dtype)) / self._load_factors[name])
        else:
            tensor = self._pairing.export_tensor(source, self._held_leaves, cast)
        self._check_no_new_nan(name, tensor)
        return tensor

    def _check_no_new_nan(self, name: str, tensor: np.ndarray) -> None:
        """Raises an error if a tensor has a NaN or an infinity where `like` has a finite value.

        One that `like` has too is valid, as the -inf in an attention mask is.
        """
        if _is_all_finite(tensor):
            return
        old = self._like[name]
        if old.shape != tensor.shape or np.any(np.isfinite(old) & ~np.isfinite(tensor)):
            raise ValueError(
                f"{name!r} would hold NaN or an infinity where like has none, so the run has "
                "diverged. Export the weights of an earlier step."
            )


def unrounded_value(
    pairing: TensorPairing, like: ModelFolder, fetch: Fetch, name: str
) -> np.ndarray:
    """Returns one tensor as its leaves give it, or its old value if it has none."""
    if name not in pairing.used_shapes:
        return like[name]
    wanted = {piece.path: np.dtype(np.float32) for piece in pairing.pieces_by_tensor[name]}
    return pairing.export_tensor(name, dict(fetch(wanted)))


def _is_all_finite(array: np.ndarray) -> bool:
    """Returns whether all elements are finite. It checks in blocks, to need little memory."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, _ELEMENTS_PER_CHECK):
        block = flat[start : start + _ELEMENTS_PER_CHECK]
        if not np.isfinite(block).all():
            return False
    return True
