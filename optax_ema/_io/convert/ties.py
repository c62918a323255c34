"""Recognizes a tied weight, which a state dict lists under several names."""

import collections
import math
from collections.abc import Hashable, Iterable, Mapping

import numpy as np

_SAMPLE_SIZE = 16
_BLOCK_SIZE = 2**18


def tied_names(
    names: Iterable[str], among: Iterable[str], arrays: Mapping[str, np.ndarray]
) -> dict[str, str]:
    """Returns the other name of each of `names` that is tied to a tensor in `among`.

    An example is `{"lm_head.weight": "embed.weight"}`. Two tensors are tied if they share memory.
    In a copy of a state dict they no longer do, so equal values count too, unless they are
    constant, as two fresh biases of zeros are. A frozen copy is equal too, so the result shows that
    a tensor may be skipped, but not that it may be overwritten.

    Args:
        names: The tensors that may be tied. All must be in `arrays`.
        among: The tensors that they may be tied to. Those that `arrays` lacks are skipped.
        arrays: The tensors by name. It may map a file anew on each access, so only two are held at
            a time.
    """
    nonempty_names = [name for name in names if arrays[name].size]
    if not nonempty_names:
        return {}
    index = _TensorIndex(among, arrays)
    ties = {}
    for name in nonempty_names:
        other = index.find_tie(name)
        if other:
            ties[name] = other
    return ties


def are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    """Returns whether two arrays are equal. It reads no further than the first difference."""
    if a.shape != b.shape:
        return False
    flat_a = a.reshape(-1)
    flat_b = b.reshape(-1)
    for start in range(0, a.size, _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        if not np.array_equal(flat_a[block], flat_b[block]):
            return False
    return True


def share_memory(a: np.ndarray, b: np.ndarray) -> bool:
    """Returns whether two arrays have the same shape and start at the same address."""
    return _shape_and_address(a) == _shape_and_address(b)


class _TensorIndex:
    """Tensors' names by address and by a sample of values, so that few are compared in full."""

    def __init__(self, names: Iterable[str], arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = arrays
        self._by_address: dict[Hashable, str] = {}
        self._by_sample: dict[Hashable, list[str]] = collections.defaultdict(list)
        for name in names:
            if name not in arrays:
                continue
            array = arrays[name]
            if array.size:
                self._by_address.setdefault(_shape_and_address(array), name)
                self._by_sample[_shape_and_sample(array)].append(name)

    def find_tie(self, name: str) -> str | None:
        """Returns the first other tensor in the index that `name` is tied to, if there is one."""
        array = self._arrays[name]
        other = self._by_address.get(_shape_and_address(array))
        # A file's mapping may reuse the address of a dropped one, so compare while both are alive.
        if other is not None and other != name and share_memory(array, self._arrays[other]):
            return other

        similar = self._by_sample.get(_shape_and_sample(array), [])
        if not similar or np.all(array == array.flat[0]):
            return None
        for other in similar:
            if other != name and are_equal(self._arrays[other], array):
                return other
        return None


def _shape_and_address(array: np.ndarray) -> Hashable:
    return array.shape, array.ctypes.data


def _shape_and_sample(array: np.ndarray) -> Hashable:
    """Returns an array's shape, and the bytes of a few evenly spaced elements."""
    stride = math.ceil(array.size / _SAMPLE_SIZE)
    return array.shape, array.flat[::stride].tobytes()
