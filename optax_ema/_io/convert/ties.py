"""Recognising a weight that stands in a state dict under several names."""

import collections
from collections.abc import Hashable, Iterable, Mapping

import numpy as np


def tied_names(
    names: Iterable[str], among: Iterable[str], arrays: Mapping[str, np.ndarray]
) -> dict[str, str]:
    """For each of `names` that is a tied weight in `arrays`, its other name from `among`.

    `arrays` may map a file anew on each access. Only two are held at a time.
    """
    by_memory, by_sample = dict[Hashable, str](), collections.defaultdict(list)
    names = [name for name in names if arrays[name].size]
    for other in (other for other in among if names and other in arrays):
        if (array := arrays[other]).size:
            by_memory.setdefault(_address(array), other)
            by_sample[_sample(array)].append(other)

    def other_name(name: str) -> str | None:
        array = arrays[name]
        shared = by_memory.get(_address(array), name)
        if shared != name and share_memory(array, arrays[shared]):
            return shared
        # A copy of a state dict no longer shares memory. Equal values show a tie, unless constant.
        alike = by_sample.get(_sample(array), ())
        if not alike or np.all(array == array.flat[0]):
            return None
        return next((n for n in alike if n != name and np.array_equal(arrays[n], array)), None)

    return {name: tied for name in names if (tied := other_name(name))}


def share_memory(a: np.ndarray, b: np.ndarray) -> bool:
    return _address(a) == _address(b)


def _address(array: np.ndarray) -> Hashable:
    return array.shape, array.ctypes.data


def _sample(array: np.ndarray) -> Hashable:
    return array.shape, array.flat[:: -(-array.size // 16)].tobytes()
