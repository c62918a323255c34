"""The trees inside one checkpoint, and choosing the weights among them with `item`.

All trees here have `LazyArray`s as leaves. An Orbax checkpoint gives nested dicts and lists, and
safetensors give one flat dict.

From `_state`, `children(node)` lists the (key, child) pairs of a node, `is_surely_state(node)`
recognizes an optimizer's state by its fields, and `holds_state(tree)` looks for one at any depth.
`OPTIMIZER_KEYS` are the keys that trainers keep it under, such as "opt_state".
"""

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

# What Orbax calls an item that has no name: "default", or one of the others in its v1 API.
_DEFAULT_ITEM_NAMES = ("default", "state", "pytree")
_MAX_SUGGESTIONS = 12


def model_in(checkpoint: DiskEntry, item: str | None) -> ModelFiles | None:
    """Returns the safetensors files that `item` selects, or None for an Orbax checkpoint."""
    if not isinstance(item, str | None):
        raise TypeError(f'item is {item!r}. Pass a path such as "state/params".')
    finding.check_readable(checkpoint)
    if checkpoint.is_orbax:
        return None
    return models.choose(checkpoint, item)


def whole_tree(checkpoint: DiskEntry) -> PyTree:
    """Returns everything in a checkpoint as one tree.

    The items of an Orbax checkpoint become the keys of a dict, unless there is only a default one.
    """
    model = model_in(checkpoint, item=None)
    if model is not None:
        return model.tree
    if checkpoint.is_item:
        return orbax.Item(checkpoint.path).tree

    item_folders = _item_folders(checkpoint)
    if len(item_folders) == 1:
        (only_folder,) = item_folders.values()
        if only_folder.name in _DEFAULT_ITEM_NAMES:
            return orbax.Item(only_folder.path).tree

    trees = {}
    for name, folder in item_folders.items():
        # Items such as JSON are skipped. A forbidden folder is opened, so that it is reported.
        if folder.is_item or folder.is_denied:
            trees[name] = orbax.Item(folder.path).tree
    if not trees:
        raise ValueError(
            f"{checkpoint.path} is damaged: none of its items {list(item_folders)} is a tree. "
            "Restore it from a copy."
        )
    return trees


def weights(checkpoint: DiskEntry, item: str | None, model: ModelFiles | None) -> PyTree:
    """Returns the tree at `item`. Raises an error if that cannot be taken as weights.

    Args:
        checkpoint: The checkpoint.
        item: The path to the weights. None takes the whole checkpoint, unless that holds an
            optimizer's state. "" takes it without that check.
        model: The result of `model_in(checkpoint, item)`.
    """
    if model is None:
        tree = _orbax_subtree(checkpoint, list(split_path(item or "")))
    else:
        tree = _subtree(model.tree, model.item_keys)

    if item is None and model is None and _holds_optimizer(tree):
        raise ValueError(
            f"{checkpoint.path} holds an optimizer's state too. Say where the weights are, with "
            f"item (--item): {_suggest_items(tree, checkpoint)}."
        )
    if item is not None and not jax.tree.leaves(tree):
        everything = whole_tree(checkpoint) if model is None else model.tree
        raise ValueError(
            f"{checkpoint.path} has no arrays at item={item!r}. Choose from "
            f"{_suggest_items(everything, checkpoint)}."
        )
    nodes = jax.tree.leaves(tree, is_leaf=is_quantized)
    if any(is_quantized(node) for node in nodes):
        raise ValueError(
            f"{checkpoint.path} holds moments in 8 bits at item={item!r}, whose codes are not "
            "the moments' values. Choose the weights with item (--item). To read the moments, "
            "restore them and call migrate."
        )
    return tree


def variables(checkpoint: DiskEntry, item: str | None, model: ModelFiles | None) -> PyTree:
    """Returns `weights(...)`, with the `batch_stats` that a Linen run keeps beside its `params`.

    For item="state/params" in an Orbax checkpoint that also has "state/batch_stats", the result is
    `{"params": ..., "batch_stats": ...}`. Without such statistics it is the weights alone.
    """
    tree = weights(checkpoint, item, model)
    keys = list(split_path(item or ""))
    if model is not None or not keys or keys[-1] != "params":
        return tree
    batch_stats = _orbax_subtree(checkpoint, [*keys[:-1], "batch_stats"])
    if not jax.tree.leaves(batch_stats):
        return tree
    return {"params": tree, "batch_stats": batch_stats}


def choices(tree: PyTree, path: Path = ()) -> Iterator[tuple[str, PyTree]]:
    """Yields the largest subtrees that could be the weights, each with the `item` that selects it.

    For `{"state": {"params": {...}, "opt_state": {...}, "step": 5}}`, that is "state/params" alone.

    Args:
        tree: A checkpoint's tree, or a node in it.
        path: The keys that lead to that node.
    """
    for key, child in children(tree):
        if key in OPTIMIZER_KEYS or not jax.tree.leaves(child):
            continue
        child_path = (*path, key)
        if _holds_optimizer(child):
            # A train state holds both the weights and the optimizer's state, so look inside it.
            if not is_surely_state(child):
                yield from choices(child, child_path)
        elif children(child):  # A single array, such as the step, is not offered.
            yield "/".join(child_path), child


def is_only_named_like_optimizer(params: PyTree) -> bool:
    """Returns whether live weights have a key such as "optimizer", but hold no optimizer's state.

    On disk, such weights would be mistaken for a checkpoint with an optimizer's state.
    """
    return _has_optimizer_key(params) and not holds_state(params)


def _holds_optimizer(tree: PyTree) -> bool:
    """Returns whether a tree holds an optimizer's state, judging by its fields or by its key."""
    return holds_state(tree) or _has_optimizer_key(tree)


def _has_optimizer_key(tree: PyTree) -> bool:
    """Returns whether the path of any leaf has one of `OPTIMIZER_KEYS` in it."""
    paths = [keys.full for keys in Leaves(tree).leaf_keys.values()]
    return any(OPTIMIZER_KEYS.intersection(path) for path in paths)


def _suggest_items(tree: PyTree, checkpoint: DiskEntry) -> str:
    """Returns some values for `item`, as text for an error message."""
    names = list(models.subfolders(checkpoint))
    names += dict(choices(tree)).keys()
    if not names:
        names = [key for key, _ in children(tree)]
    return ", ".join(repr(name) for name in names[:_MAX_SUGGESTIONS])


def _item_folders(checkpoint: DiskEntry) -> dict[str, DiskEntry]:
    """Returns the folders of an Orbax checkpoint's items, less the metrics that Orbax adds."""
    entries = checkpoint.entries.items()
    return {name: entry for name, entry in entries if entry.is_folder and name != "metrics"}


def _orbax_subtree(checkpoint: DiskEntry, keys: list[str]) -> PyTree:
    """Returns the subtree of an Orbax checkpoint at `keys`, or None if there is none."""
    # If the first key names an item, the other items need not be opened.
    if keys and not checkpoint.is_item:
        folder = _item_folders(checkpoint).get(keys[0])
        if folder is not None and folder.is_item:
            found = _subtree(orbax.Item(folder.path).tree, keys[1:])
            if found is not None:
                return found
    # The first key may also lie inside a default item, even one of the same name, such as "state".
    return _subtree(whole_tree(checkpoint), keys)


def _subtree(tree: PyTree, keys: list[str]) -> PyTree:
    """Returns the subtree at `keys`, or None if there is none."""
    for key in keys:
        tree = _child(tree, key)
    return tree


def _child(node: PyTree, key: str) -> PyTree:
    """Returns the child of a node at `key`, or None if there is none.

    Safetensors have flat names with the path in them. There, the child of `{"params/w": w}` at
    "params" is `{"w": w}`.
    """
    by_key = dict(children(node))
    if key in by_key:
        return by_key[key]
    prefix = f"{key}/"
    under_prefix = {}
    for name, child in by_key.items():
        if name.startswith(prefix):
            under_prefix[name.removeprefix(prefix)] = child
    return under_prefix or None
