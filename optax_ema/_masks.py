"""From a `mask` argument to the paths that it selects."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from optax_ema._checks import is_traced
from optax_ema._trees import (
    Leaves,
    Path,
    PyTree,
    is_array,
    is_numeric,
    is_under,
    path_of,
    show,
    strings,
)

Mask: TypeAlias = PyTree | Callable[[PyTree], PyTree] | None

_STATIC = 'Under optax.inject_hyperparams, pass static_args="mask".'


def check_mask(mask: Mask) -> None:
    if isinstance(mask, bool) or is_array(mask):
        raise TypeError(
            f"mask is the bare value {mask!r}. Pass a tree of bools or a function of the "
            f"parameters. {_STATIC}"
        )
    if not _is_function(mask):
        _flags(mask)


def check_fit(mask: Mask, params: PyTree) -> None:
    """Refuses at `init` a tree that `update` would refuse. A function waits for `update`."""
    if not _is_function(mask):
        selected(mask, params)


def selected(mask: Mask, params: PyTree) -> frozenset[Path]:
    """The paths of the leaves of `params` for which the mask is True."""
    leaves = Leaves(params)
    # optax.tree_map_params calls `init` on a placeholder without leaves, which no mask fits.
    if mask is None or not leaves:
        return frozenset(leaves)
    flags = _flags(mask(params) if _is_function(mask) else mask)
    of_leaf = {path_of(keys): keys for keys in flags}
    of_branch = {strings(keys): keys for keys in flags}

    chosen = {}
    for keys, leaf in jax.tree.leaves_with_path(params):
        path, full = path_of(keys), strings(keys)
        branches = (full[:length] for length in range(len(full) + 1))
        entry = of_leaf.get(path, next((of_branch[b] for b in branches if b in of_branch), None))
        if entry is not None:
            chosen[path] = entry
        elif is_numeric(leaf):  # An Equinox model also holds functions.
            raise ValueError(
                f"mask has no entry for the parameter at {show(path)}. Give it the structure of "
                "the parameters, or of a prefix of them. No mask works inside optax.flatten."
            )

    used = set(chosen.values())
    around_holes = {hole[:length] for hole in leaves.holes for length in range(len(hole) + 1)}
    for path, keys in of_leaf.items():
        if keys not in used and path not in around_holes and not is_under(path, leaves.holes):
            raise ValueError(
                f"mask has an entry at {show(path)}, where there is no parameter. Remove it."
            )
    return frozenset(path for path, entry in chosen.items() if flags[entry])


def _is_function(mask: Mask) -> bool:
    # An Equinox model full of bools is callable too, but it is a tree.
    is_tree = not jax.tree_util.all_leaves([mask]) and not isinstance(mask, jax.tree_util.Partial)
    return callable(mask) and not is_tree


def _flags(tree: PyTree) -> dict[tuple[Any, ...], bool]:
    pairs = jax.tree.leaves_with_path(tree)
    for keys, flag in pairs:
        if is_traced(flag) or np.ndim(flag) or np.asarray(flag).dtype != bool:
            raise TypeError(
                f"mask holds {flag!r} at {show(path_of(keys))}. Give each leaf one bool that "
                f"depends on no traced value. {_STATIC}"
            )
    return {keys: bool(flag) for keys, flag in pairs}
