"""A pytree as plain data: a JSON entry for each leaf, and a flat dict of arrays for Orbax.

The tree `{"layers": [None, jnp.ones(3)]}` has the entries

    {"path": ["layers", 0], "hole": "none"}
    {"path": ["layers", 1], "shape": [3], "dtype": "float32"}

and one array, under the key "1", which is the index of its entry. A *hole* is a None or an
`optax.MaskedNode`. This is a stored format, which docs/posthoc.md specifies.
"""

import collections
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema._common.dtypes import is_key, key_data_or_leaf
from optax_ema._common.storage import to_device
from optax_ema._common.trees import Leaves, is_absent, is_masked, path_from_keys
from optax_ema._common.types import DType, KeyPath, Leaf, Path, PyTree, Shape
from optax_ema._common.variables import value_of

Entry: TypeAlias = dict[str, Any]

# A manifest that exceeds either of these counts as damaged.
_MAX_PATH_LENGTH = 100
_MAX_LIST_GAPS = 10_000  # Places in lists that no entry has, which `decode` fills with None.


def encode(tree: PyTree) -> tuple[list[Entry], dict[str, Leaf]]:
    """Returns an entry for each leaf and each hole, and the arrays by their entries' indices."""
    entries = []
    arrays = {}
    for index, (keys, node) in enumerate(jax.tree.leaves_with_path(tree, is_leaf=is_absent)):
        entry: Entry = {"path": _json_path(keys)}
        entries.append(entry)
        leaf = value_of(node)  # Unwraps an NNX Variable.
        if is_absent(leaf):
            entry["hole"] = "masked" if is_masked(leaf) else "none"
            continue
        if is_key(leaf):
            entry["key_impl"] = str(jax.random.key_impl(leaf))
        array = key_data_or_leaf(leaf)
        entry["shape"] = list(array.shape)
        entry["dtype"] = array.dtype.name
        if array.size > 0:  # Orbax rejects empty arrays.
            arrays[str(index)] = array
    return entries, arrays


def _json_path(keys: KeyPath) -> list[int | str]:
    """Returns a key path with an integer for each index of a sequence, and text for other keys."""
    names = path_from_keys(keys)
    return [getattr(key, "idx", name) for key, name in zip(keys, names, strict=True)]


def decode(entries: list[Entry], make_leaf: Callable[[str, Entry], Leaf]) -> PyTree:
    """Returns the tree as nested dicts and lists, as Orbax restores one without a template.

    Args:
        entries: Those of `encode`.
        make_leaf: Takes an array's key and its entry, and returns the leaf.
    """
    leaves = []
    for index, entry in enumerate(entries):
        if "hole" not in entry:
            leaf = make_leaf(str(index), entry)
        elif entry["hole"] == "masked":
            leaf = optax.MaskedNode()
        else:
            leaf = None
        leaves.append((entry["path"], leaf))
    return _nest(leaves)


def _nest(leaves: list[tuple[list[Any], Leaf]]) -> PyTree:
    """Builds a tree from (path, leaf) pairs. A node whose keys are all integers is a list."""
    leaves_by_first_key: dict[Any, list[tuple[list[Any], Leaf]]] = {}
    for path, leaf in leaves:
        if not path:  # The path ends here, so this node is the leaf.
            return leaf
        leaves_by_first_key.setdefault(path[0], []).append((path[1:], leaf))
    children = {key: _nest(below) for key, below in leaves_by_first_key.items()}
    if children and all(isinstance(key, int) for key in children):
        return [children.get(index) for index in range(max(children) + 1)]
    return children


def check(entries: list[Entry], checksums: dict[str, int]) -> None:
    """Raises an error for entries that would take long to decode, or would be decoded wrongly."""
    paths = [tuple(entry["path"]) for entry in entries]
    has_duplicates = len(set(paths)) < len(paths)
    if has_duplicates or any(len(path) > _MAX_PATH_LENGTH for path in paths):
        raise ValueError(
            f"a path in its manifest appears twice, or has over {_MAX_PATH_LENGTH} keys"
        )
    _check_list_indices(paths)

    array_keys = set()
    for index, entry in enumerate(entries):
        if "hole" not in entry and 0 not in entry["shape"]:
            array_keys.add(str(index))
    if array_keys != checksums.keys():
        raise ValueError("the checksums in its manifest are not those of its leaves")


def _check_list_indices(paths: list[tuple[Any, ...]]) -> None:
    """Raises an error for a negative index, or for one such as 10**7 that makes a huge list."""
    indices_by_list = collections.defaultdict(set)  # By the hash of the path to the list.
    for path in paths:
        for depth, key in enumerate(path):
            if isinstance(key, int):
                indices_by_list[hash(path[:depth])].add(key)
    num_gaps = sum(max(indices) + 1 - len(indices) for indices in indices_by_list.values())
    has_negative = any(min(indices) < 0 for indices in indices_by_list.values())
    if num_gaps > _MAX_LIST_GAPS or has_negative:
        raise ValueError("a path in its manifest has an index far outside its list")


def stored_shapes(leaves: Leaves) -> dict[Path, Shape]:
    """Returns the shape that each leaf has on disk. Trees can be combined only if these agree."""
    return {path: key_data_or_leaf(leaf).shape for path, leaf in leaves.items()}


def is_sub_byte(dtype: DType) -> bool:
    """Returns whether a dtype is a number of fewer than 8 bits, such as int4."""
    return jax.dtypes.itemsize_bits(dtype) < 8 and dtype != np.bool_


def checksum(array: Leaf) -> int:
    """Returns the wrapping sum of an array's elements, each viewed as an unsigned integer.

    It is the same on any sharding, and in NumPy. For a dtype of fewer than 8 bits it is 0.
    """
    array = to_device(array)  # An offloaded EMA is in the host's memory.
    if jnp.iscomplexobj(array):
        return checksum(array.real) + checksum(array.imag)
    if is_sub_byte(array.dtype):
        return 0
    bits = 8 * array.dtype.itemsize
    unsigned = array.view(f"uint{bits}")
    return int(unsigned.sum(dtype=f"uint{max(bits, 32)}"))
