"""A tree as plain data: JSON for its structure, and arrays that Orbax accepts for its leaves."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema._common.dtypes import is_key, key_data_or_leaf
from optax_ema._common.storage import to_device
from optax_ema._common.trees import Leaves, is_absent, is_masked, path_from_keys
from optax_ema._common.types import DType, Leaf, Path, PyTree
from optax_ema._common.variables import value_of

Entry = dict[str, Any]

# Of a path, and of the places in lists that no leaf has. Beyond these, a manifest is damaged.
_MOST_KEYS, _MOST_GAPS = 100, 10_000


def encode(tree: PyTree) -> tuple[list[Entry], dict[str, Leaf]]:
    """An entry for each leaf, absent or not, and the arrays under their entries' indices."""
    entries, arrays = [], {}
    for index, (keys, leaf) in enumerate(jax.tree.leaves_with_path(tree, is_leaf=is_absent)):
        path = [
            getattr(key, "idx", name) for key, name in zip(keys, path_from_keys(keys), strict=True)
        ]
        entry: Entry = {"path": path}
        entries.append(entry)
        leaf = value_of(leaf)
        if is_absent(leaf):
            entry["hole"] = "masked" if is_masked(leaf) else "none"
            continue
        if is_key(leaf):
            entry["key_impl"] = str(jax.random.key_impl(leaf))
        leaf = key_data_or_leaf(leaf)
        entry |= {"shape": list(leaf.shape), "dtype": leaf.dtype.name}
        if leaf.size:  # Orbax refuses empty arrays.
            arrays[str(index)] = leaf
    return entries, arrays


def check(entries: list[Entry], checksums: dict[str, int]) -> None:
    """Refuses what would take long to decode, or would be decoded wrongly."""
    paths = [tuple(entry["path"]) for entry in entries]
    if len(set(paths)) < len(paths) or any(len(path) > _MOST_KEYS for path in paths):
        raise ValueError(f"a path in its manifest stands twice, or has over {_MOST_KEYS} keys")
    lists = collections.defaultdict(set)
    for path in paths:
        for depth in (depth for depth, key in enumerate(path) if isinstance(key, int)):
            lists[hash(path[:depth])].add(path[depth])
    gaps = sum(max(indices) + 1 - len(indices) for indices in lists.values())
    if gaps > _MOST_GAPS or any(min(indices) < 0 for indices in lists.values()):
        raise ValueError("a path in its manifest has an index far outside its list")
    arrays = {str(i) for i, x in enumerate(entries) if "hole" not in x and 0 not in x["shape"]}
    if arrays != checksums.keys():
        raise ValueError("the checksums in its manifest are not those of its leaves")


def decode(entries: list[Entry], make: Callable[[str, Entry], Leaf]) -> PyTree:
    """The tree as nested dicts and lists, the form in which Orbax restores without a template."""

    def leaf(index: int, entry: Entry) -> Leaf:
        if "hole" in entry:
            return optax.MaskedNode() if entry["hole"] == "masked" else None
        return make(str(index), entry)

    return _nest([(entry["path"], leaf(index, entry)) for index, entry in enumerate(entries)])


def shapes(leaves: Leaves) -> dict[Path, tuple[int, ...]]:
    """What must agree between two trees for their arrays to be mixed."""
    return {path: key_data_or_leaf(leaf).shape for path, leaf in leaves.items()}


def is_packed(dtype: DType) -> bool:
    return jax.dtypes.itemsize_bits(dtype) < 8 and dtype != np.bool_


def checksum(array: Leaf) -> int:
    """The wrapping sum of an array's bits. It is the same on any sharding, and in NumPy."""
    array = to_device(array)
    if jnp.iscomplexobj(array):
        return checksum(array.real) + checksum(array.imag)
    if is_packed(array.dtype):
        return 0
    bits = 8 * array.dtype.itemsize
    return int(array.view(f"uint{bits}").sum(dtype=f"uint{max(bits, 32)}"))


def _nest(items: list[tuple[list[Any], Any]]) -> PyTree:
    children: dict[Any, list[Any]] = {}
    for path, leaf in items:
        if not path:
            return leaf
        children.setdefault(path[0], []).append((path[1:], leaf))
    nested = {key: _nest(child) for key, child in children.items()}
    if nested and all(isinstance(key, int) for key in nested):
        return [nested.get(index) for index in range(max(nested) + 1)]
    return nested
