"""Recognising a weight that stands in a state dict under several names."""

import collections
from collections.abc import Hashable, Iterable

import numpy as np

from optax_ema._convert.tensors import Arrays


def tied_names(names: Iterable[str], among: Iterable[str], arrays: Arrays) -> dict[str, str]:
    """For each of `names` that is a tied weight in `arrays`, its other name from `among`."""
    by_memory, by_sample = dict[Hashable, str](), collections.defaultdict(list)
    for other in (other for other in among if other in arrays and arrays[other].size):
        by_memory.setdefault(_address(arrays[other]), other)
        by_sample[_sample(arrays[other])].append(other)

    def other_name(name: str) -> str | None:
        array = arrays[name]
        if (shared := by_memory.get(_address(array), name)) != name:
            return shared
        # A copy of a state dict no longer shares memory. Equal values show a tie, unless constant.
        alike = by_sample.get(_sample(array), ())
        if not alike or np.all(array == array.flat[0]):
            return None
        return next((n for n in alike if n != name and np.array_equal(arrays[n], array)), None)

    return {name: tied for name in names if arrays[name].size and (tied := other_name(name))}


def share_memory(a: np.ndarray, b: np.ndarray) -> bool:
    return _address(a) == _address(b)


def _address(array: np.ndarray) -> Hashable:
    return array.shape, array.ctypes.data


def _sample(array: np.ndarray) -> Hashable:
    return array.shape, array.flat[:: -(-array.size // 16)].tobytes()
