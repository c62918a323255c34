"""The trees inside a checkpoint, and choosing the weights among them."""

import functools
from collections.abc import Iterator

import jax

from optax_ema._common.names import split_path
from optax_ema._common.storage import is_quantized
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Path, PyTree
from optax_ema._io.checkpoints import finding, models, orbax
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.models import ModelFiles
from optax_ema._state.recognition import OPTIMIZER_KEYS, holds_state, is_surely_state
from optax_ema._state.walk import children

# What Orbax calls an item that its user did not name: before its v1, and in it.
_UNNAMED = ("default", "state", "pytree")


def model_in(checkpoint: DiskEntry, item: str | None) -> ModelFiles | None:
    """The safetensors that `item` chooses, or None in an Orbax checkpoint."""
    if not isinstance(item, str | None):
        raise TypeError(f'item is {item!r}. Pass a path such as "state/params".')
    finding.check_readable(checkpoint)
    return None if checkpoint.is_orbax else models.choose(checkpoint, item)


def whole_tree(checkpoint: DiskEntry) -> PyTree:
    """All of a checkpoint, as a tree of `Stored` leaves."""
    if model := model_in(checkpoint, None):
        return model.tree
    if checkpoint.is_item:
        return orbax.Item(checkpoint.path).tree
    items = _items(checkpoint)
    if len(items) == 1 and (lone := next(iter(items))) in _UNNAMED:
        return orbax.Item(items[lone].path).tree
    trees = {name: orbax.Item(x.path).tree for name, x in items.items() if x.is_item or x.is_denied}
    if not trees:
        raise ValueError(
            f"{checkpoint.path} is damaged: none of its items {list(items)} is a tree. Restore it "
            "from a copy."
        )
    return trees


def weights(checkpoint: DiskEntry, item: str | None, model: ModelFiles | None) -> PyTree:
    """The tree at `item`. `model` is that of `model_in`."""
    tree = _at(checkpoint, item, model)
    if any(map(is_quantized, jax.tree.leaves(tree, is_leaf=is_quantized))):
        raise ValueError(
            f"{checkpoint.path} holds moments in 8 bits at item={item!r}, whose codes are no "
            "numbers. Choose the weights with item (--item). To read the moments, restore them "
            "and call migrate."
        )
    return tree


def variables(checkpoint: DiskEntry, item: str | None, model: ModelFiles | None) -> PyTree:
    """`weights`, with the `batch_stats` that a Linen run keeps beside its `params`."""
    tree, keys = weights(checkpoint, item, model), list(split_path(item or ""))
    if model or keys[-1:] != ["params"]:
        return tree
    statistics = _in_orbax(checkpoint, [*keys[:-1], "batch_stats"])
    return {"params": tree, "batch_stats": statistics} if jax.tree.leaves(statistics) else tree


def _at(checkpoint: DiskEntry, item: str | None, model: ModelFiles | None) -> PyTree:
    keys = list(split_path(item or ""))
    found = _descend(model.tree, model.keys) if model else _in_orbax(checkpoint, keys)
    if item is None and not model and _holds_optimizer(found):
        raise ValueError(
            f"{checkpoint.path} holds an optimizer's state too. Say where the weights are, with "
            f"item (--item): {_listed(found, checkpoint)}."
        )
    if item is not None and not jax.tree.leaves(found):
        known = _listed(model.tree if model else whole_tree(checkpoint), checkpoint)
        raise ValueError(f"{checkpoint.path} has no arrays at item={item!r}. Choose from {known}.")
    return found


def _in_orbax(checkpoint: DiskEntry, keys: list[str]) -> PyTree:
    """If the first key names an item, the others are not opened."""
    named = _items(checkpoint).get(keys[0]) if keys and not checkpoint.is_item else None
    found = _descend(orbax.Item(named.path).tree, keys[1:]) if named and named.is_item else None
    return _descend(whole_tree(checkpoint), keys) if found is None else found


def choices(tree: PyTree, path: Path = ()) -> Iterator[tuple[str, PyTree]]:
    """The largest parts of a checkpoint that could be its weights."""
    for key, child in children(tree):
        if key in OPTIMIZER_KEYS or not jax.tree.leaves(child):
            continue
        if _holds_optimizer(child):
            if not is_surely_state(child):
                yield from choices(child, (*path, key))
        elif children(child):
            yield "/".join((*path, key)), child


def _listed(tree: PyTree, checkpoint: DiskEntry) -> str:
    names = [*models.subfolders(checkpoint), *dict(choices(tree))]
    return ", ".join(map(repr, (names or [key for key, _ in children(tree)])[:12]))


def _items(checkpoint: DiskEntry) -> dict[str, DiskEntry]:
    return {n: x for n, x in checkpoint.entries.items() if x.is_folder and n != "metrics"}


def _descend(tree: PyTree, keys: list[str]) -> PyTree:
    def child(node: PyTree, key: str) -> PyTree:
        below = dict(children(node))
        # A safetensors file has flat names, with the path in them.
        flat = {k.removeprefix(f"{key}/"): x for k, x in below.items() if k.startswith(f"{key}/")}
        return below.get(key, flat or None)

    return functools.reduce(child, keys, tree)


def is_only_named_like_optimizer(params: PyTree) -> bool:
    """Returns whether a live tree of weights would pass for an optimizer's state on disk."""
    return _has_optimizer_key(params) and not holds_state(params)


def _holds_optimizer(tree: PyTree) -> bool:
    return holds_state(tree) or _has_optimizer_key(tree)


def _has_optimizer_key(tree: PyTree) -> bool:
    paths = [spelling.full for spelling in Leaves(tree).leaf_keys.values()]
    return any(OPTIMIZER_KEYS.intersection(path) for path in paths)
