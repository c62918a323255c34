"""From a `mask` argument to the paths that it selects."""

import contextlib
import inspect
from collections.abc import Collection

import jax
import numpy as np

from optax_ema._common.checks import is_traced
from optax_ema._common.trees import Leaves, ancestors, is_array, is_numeric, is_vector
from optax_ema._common.types import Leaf, Mask, Params, Path, PyTree, Unchecked
from optax_ema._common.variables import is_nnx_state

_STATIC = 'Under optax.inject_hyperparams, pass static_args="mask".'
_EXAMPLE = (
    "This one selects by path: "
    'mask=lambda params: jax.tree.map_with_path(lambda path, _: "encoder" in str(path), params)'
)


def check_mask(mask: Mask) -> None:
    if isinstance(mask, bool) or is_array(mask):
        raise TypeError(
            f"mask is the bare value {mask!r}. Pass a tree of bools or a function of the "
            f"parameters. {_STATIC}"
        )
    if _is_filter(mask):
        raise TypeError(
            f"mask is {mask!r}, which is no function of the parameters alone. An NNX filter "
            "belongs in the optimizer's wrt. Pass a tree of bools, or a function that makes one. "
            f"{_EXAMPLE}"
        )
    if not _is_function(mask):
        _flags(mask)


def check_mask_fits(mask: Mask, params: Params) -> None:
    """Refuses at `init` a tree that `update` would refuse. A function waits for `update`."""
    if not _is_function(mask):
        selected_leaves(mask, params)


def selected_leaves(mask: Mask, params: Params) -> dict[Path, Leaf]:
    """The leaves of `params` for which the mask is True.

    They are in the tree's order. A set's would differ between processes, and so would the program.
    """
    leaves = Leaves(params)
    # optax.tree_map_params calls `init` on a placeholder without leaves, which no mask fits.
    if mask is None or not leaves:
        return leaves
    check_not_flattened(params)
    flags = _flags(mask(params) if _is_function(mask) else mask)
    entries = _entries(flags, leaves)
    for path, leaf in leaves.items():
        if path not in entries and is_numeric(leaf):  # An Equinox model also holds functions.
            raise ValueError(
                f"mask has no entry for the parameter at {leaves.quoted_name(path)}. Give it the "
                "structure of the parameters, or of a prefix of them."
            )

    used = set(entries.values())
    above_absent = set[Path]().union(*map(ancestors, leaves.absent))
    for path in flags:
        if path not in used and path not in above_absent and not leaves.is_left_out(path):
            raise ValueError(
                f"mask has an entry at {flags.quoted_name(path)}, where there is no parameter. Remove it."
            )
    return {path: leaves[path] for path, entry in entries.items() if flags[entry]}


def check_not_flattened(params: Params) -> None:
    if is_vector(params):
        raise ValueError(
            "The mask is given one bare vector, as inside optax.flatten, so it cannot tell the "
            "parameters apart. Move what takes the mask outside optax.flatten, or leave mask out."
        )


def known_mask_values(mask: Mask, params: Params, asked: Collection[Path]) -> dict[Path, bool]:
    """What an average's mask says inside a step. A function speaks only for the paths `asked`."""
    if mask is None:
        return dict.fromkeys(asked, True)
    if _is_function(mask):
        # It was written for `init`, where NNX shows it Variables, and where values can be read.
        with contextlib.suppress(Exception):
            if asked and not is_nnx_state(params):
                return dict.fromkeys(selected_leaves(mask, params).keys() & asked, True)
        return {}
    flags = Leaves(mask)
    return {path: bool(flags[entry]) for path, entry in _entries(flags, Leaves(params)).items()}


def _entries(flags: Leaves, leaves: Leaves) -> dict[Path, Path]:
    """For each leaf, the path of the flag that stands at it or above it."""
    branches = {flags.leaf_keys[path].full: path for path in flags}
    entries = {}
    for path in leaves:
        full = leaves.leaf_keys[path].full
        above = (branches[full[:n]] for n in range(len(full) + 1) if full[:n] in branches)
        if (entry := path if path in flags else next(above, None)) is not None:
            entries[path] = entry
    return entries


def _is_function(mask: Mask) -> bool:
    # An Equinox model full of bools is callable too, but it is a tree.
    is_tree = not jax.tree_util.all_leaves([mask]) and not isinstance(mask, jax.tree_util.Partial)
    return callable(mask) and not is_tree


def _is_filter(mask: Unchecked) -> bool:
    """NNX's filters are tags, Variable types, functions of a path and a leaf, or lists of those."""
    if isinstance(mask, list | tuple):
        return any(map(_is_filter, mask))
    if not _is_function(mask):
        return mask is ... or isinstance(mask, str)
    try:
        with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
            inspect.signature(mask, follow_wrapped=False).bind(None)
    except TypeError:
        return True
    return isinstance(mask, type) and hasattr(mask, "get_metadata")


def _flags(tree: PyTree) -> Leaves:
    flags = Leaves(tree)
    for path, flag in flags.items():
        if is_traced(flag) or np.ndim(flag) or np.asarray(flag).dtype != bool:
            raise TypeError(
                f"mask holds {flag!r} at {flags.quoted_name(path)}. Give each leaf one bool that "
                f"depends on no traced value. {_STATIC}"
            )
    return flags
