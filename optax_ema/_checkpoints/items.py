"""The trees inside a checkpoint, and choosing the weights among them."""

import functools
from collections.abc import Iterator

import jax

from optax_ema._base.trees import Leaves
from optax_ema._base.types import Path, PyTree
from optax_ema._checkpoints import models, orbax, safetensors
from optax_ema._checkpoints.orbax import epath
from optax_ema._names import split
from optax_ema._state.walk import children, is_plain, states_in
from optax_ema._storage import is_coded

# What Orbax calls an item that its user did not name: before its v1, and in it.
_UNNAMED = ("default", "state", "pytree")
_OPTIMIZER_KEYS = {"opt_state", "optimizer", "optimizer_state"}


def whole(path: epath.Path) -> PyTree:
    """All of a checkpoint, as a tree of `Stored` leaves."""
    if not orbax.is_step(path):
        return safetensors.tree_of(models.choose(path).file)
    if orbax.is_item(path):
        return orbax.Item(path).tree
    items = _items(path)
    if len(items) == 1 and (lone := next(iter(items))) in _UNNAMED:
        return orbax.Item(items[lone]).tree
    trees = {name: orbax.Item(item).tree for name, item in items.items() if orbax.is_item(item)}
    if not trees:
        raise ValueError(
            f"{path} is damaged: none of its items {list(items)} is a tree. Restore it from a copy."
        )
    return trees


def weights(path: epath.Path, item: str | None) -> PyTree:
    """The tree at `item`."""
    tree = _at(path, item)
    if any(map(is_coded, jax.tree.leaves(tree, is_leaf=is_coded))):
        raise ValueError(
            f"{path} holds moments in 8 bits at item={item!r}, whose codes are no numbers. Choose "
            "the weights with item (--item). To read the moments, restore them and call migrate."
        )
    return tree


def _at(path: epath.Path, item: str | None) -> PyTree:
    if not isinstance(item, str | None):
        raise TypeError(f'item is {item!r}. Pass a path such as "state/params".')
    if not orbax.is_step(path):
        model = models.choose(path, item)
        tree, keys = safetensors.tree_of(model.file), model.keys
    else:
        keys = list(split(item or ""))
        named = _items(path).get(keys[0]) if keys and not orbax.is_item(path) else None
        is_named = named is not None and orbax.is_item(named)  # The others are then not opened.
        if is_named and (found := _descend(orbax.Item(named).tree, keys[1:])) is not None:
            return found
        tree = whole(path)
        if item is None and _holds_optimizer(tree):
            raise ValueError(
                f"{path} holds an optimizer's state too. Say where the weights are, with item "
                f"(--item): {_listed(tree, path)}."
            )
    found = _descend(tree, keys)
    if item is not None and not jax.tree.leaves(found):
        raise ValueError(
            f"{path} has no arrays at item={item!r}. Choose from {_listed(tree, path)}."
        )
    return found


def choices(tree: PyTree, path: Path = ()) -> Iterator[tuple[str, PyTree]]:
    """The largest parts of a checkpoint that could be its weights."""
    for key, child in children(tree):
        if key in _OPTIMIZER_KEYS or not jax.tree.leaves(child):
            continue
        if _holds_optimizer(child):
            states = states_in(child)
            if is_plain(states) or states[0].path:  # It is no state itself.
                yield from choices(child, (*path, key))
        elif children(child):
            yield "/".join((*path, key)), child


def _listed(tree: PyTree, path: epath.Path) -> str:
    names = [*models.subfolders(path), *dict(choices(tree))] or [key for key, _ in children(tree)]
    return ", ".join(map(repr, names[:12]))


def _items(path: epath.Path) -> dict[str, epath.Path]:
    return {
        item.name: item
        for item in sorted(path.iterdir())
        if item.is_dir() and item.name != "metrics"
    }


def _descend(tree: PyTree, keys: list[str]) -> PyTree:
    def child(node: PyTree, key: str) -> PyTree:
        below = dict(children(node))
        # A safetensors file has flat names, with the path in them.
        flat = {k.removeprefix(f"{key}/"): x for k, x in below.items() if k.startswith(f"{key}/")}
        return below.get(key, flat or None)

    return functools.reduce(child, keys, tree)


def _holds_optimizer(tree: PyTree) -> bool:
    keys = {key for spelling in Leaves(tree).spellings.values() for key in spelling.full}
    return not is_plain(states_in(tree)) or bool(keys & _OPTIMIZER_KEYS)
