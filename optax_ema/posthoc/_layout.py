"""A tree as plain data: JSON for its structure, and arrays that Orbax accepts for its leaves."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema._precision import is_key
from optax_ema._trees import PyTree, is_hole, is_masked, strings

Entry = dict[str, Any]


def encode(tree: PyTree) -> tuple[list[Entry], dict[str, Any]]:
    """An entry for each leaf or hole, and the arrays under their entries' indices."""
    entries, arrays = [], {}
    for index, (keys, leaf) in enumerate(jax.tree.leaves_with_path(tree, is_leaf=is_hole)):
        path = [getattr(key, "idx", name) for key, name in zip(keys, strings(keys), strict=True)]
        entry: Entry = {"path": path}
        entries.append(entry)
        if is_hole(leaf):
            entry["hole"] = "masked" if is_masked(leaf) else "none"
            continue
        if is_key(leaf):
            entry["key_impl"], leaf = str(jax.random.key_impl(leaf)), jax.random.key_data(leaf)
        entry |= {"shape": list(leaf.shape), "dtype": leaf.dtype.name}
        if leaf.size:  # Orbax refuses empty arrays.
            arrays[str(index)] = leaf
    return entries, arrays


def decode(entries: list[Entry], arrays: dict[str, np.ndarray]) -> PyTree:
    """The tree as nested dicts and lists, the form in which Orbax restores without a template."""

    def leaf(index: int, entry: Entry) -> Any:
        if "hole" in entry:
            return optax.MaskedNode() if entry["hole"] == "masked" else None
        if 0 in entry["shape"]:
            return np.zeros(entry["shape"], entry["dtype"])
        if "key_impl" in entry:
            return jax.random.wrap_key_data(jnp.array(arrays[str(index)]), impl=entry["key_impl"])
        return arrays[str(index)]

    return _nest([(entry["path"], leaf(index, entry)) for index, entry in enumerate(entries)])


def shapes(entries: list[Entry]) -> list[Any]:
    """What must agree between two trees for their arrays to be mixed."""
    return [([key for key in e["path"] if key != "value"], e.get("shape")) for e in entries]


def checksum(array: Any) -> int:
    """The wrapping sum of an array's bits. It is the same on any sharding, and in NumPy."""
    if jnp.iscomplexobj(array):
        return checksum(array.real) + checksum(array.imag)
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
