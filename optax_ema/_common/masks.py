"""The `mask` argument: checking it, and finding the leaves that it selects.

A mask is None, which selects every leaf, a pytree of bools, or a function from the parameters to
such a pytree. Each of the bools is called a flag. A flag covers the leaf at its own path, or the
whole subtree below it: `{"body": True, "head": False}` selects `body/0/kernel`.
"""

import inspect
from collections.abc import Callable, Collection

import jax
import numpy as np

from optax_ema._common.checks import is_traced
from optax_ema._common.trees import Leaves, ancestors, is_array, is_numeric, is_vector
from optax_ema._common.types import Leaf, Mask, Params, Path, PyTree, Unchecked
from optax_ema._common.variables import is_nnx_state

# optax.inject_hyperparams turns bools into arrays, and takes a function for a schedule.
_STATIC_ARGS_ADVICE = 'Under optax.inject_hyperparams, pass static_args="mask".'
_MASK_FUNCTION_EXAMPLE = (
    "This one selects by path: "
    'mask=lambda params: jax.tree.map_with_path(lambda path, _: "encoder" in str(path), params)'
)


def check_mask(mask: Mask) -> None:
    """Raises an error if `mask` is not a mask at all. This needs no parameters."""
    if isinstance(mask, bool) or is_array(mask):
        raise TypeError(
            f"mask is the bare value {mask!r}. Pass a tree of bools or a function of the "
            f"parameters. {_STATIC_ARGS_ADVICE}"
        )
    if _is_nnx_filter(mask):
        raise TypeError(
            f"mask is {mask!r}, which is not a function of the parameters alone. An NNX filter "
            "belongs in the optimizer's wrt. Pass a tree of bools, or a function that makes one. "
            f"{_MASK_FUNCTION_EXAMPLE}"
        )
    if not _is_function(mask):
        _check_flags_are_bools(Leaves(mask))


def check_mask_fits(mask: Mask, params: Params) -> None:
    """Raises an error if a tree of bools does not fit `params`, so that `init` can fail early.

    A function is not called here. Its result is checked in `update`.
    """
    if not _is_function(mask):
        selected_leaves(mask, params)


def check_not_flattened(params: Params) -> None:
    """Raises an error if `params` is one bare vector, whose parts a mask cannot select."""
    if is_vector(params):
        raise ValueError(
            "The mask is given one bare vector, as inside optax.flatten, so it cannot tell the "
            "parameters apart. Move what takes the mask outside optax.flatten, or leave mask out."
        )


def selected_leaves(mask: Mask, params: Params) -> dict[Path, Leaf]:
    """Returns the leaves of `params` for which the mask is True, by path.

    They are in the tree's order. A set's order would differ between processes, and so would the
    traced program.

    Raises:
        TypeError: If a flag is not a concrete bool.
        ValueError: If a parameter has no flag, or a flag has no parameter.
    """
    leaves = Leaves(params)
    # optax.tree_map_params calls `init` on a placeholder without leaves, which no mask fits.
    if mask is None or not leaves:
        return leaves
    check_not_flattened(params)

    flags = Leaves(mask(params) if _is_function(mask) else mask)
    _check_flags_are_bools(flags)
    flag_paths = _covering_flags(flags, leaves)
    _check_every_leaf_is_covered(leaves, flag_paths)
    _check_every_flag_is_used(flags, leaves, flag_paths)
    return {path: leaves[path] for path, flag_path in flag_paths.items() if flags[flag_path]}


def known_mask_values(mask: Mask, params: Params, asked: Collection[Path]) -> dict[Path, bool]:
    """Returns whether the mask selects each leaf, as far as that can be known inside `update`.

    A weight average applies its mask in `init`. Its `update` uses this only to notice a state that
    was made with another mask, so a mask that does not fit raises no error here.

    Args:
        mask: The weight average's mask.
        params: The parameters that `update` got.
        asked: The paths that the caller most needs to know about.

    Returns:
        A bool for each path whose answer is known. A tree of bools answers for every leaf that it
        covers. None and a function answer only for paths in `asked`, and only with True.
    """
    if mask is None:
        return dict.fromkeys(asked, True)
    if _is_function(mask):
        return _known_values_of_function(mask, params, asked)
    flags = Leaves(mask)
    flag_paths = _covering_flags(flags, Leaves(params))
    return {path: bool(flags[flag_path]) for path, flag_path in flag_paths.items()}


def _known_values_of_function(
    mask: Mask, params: Params, asked: Collection[Path]
) -> dict[Path, bool]:
    """Returns True for each path in `asked` that a mask function selects, if it can be called.

    The function was written for `init`, and may not work in `update`. It may read the parameters'
    values, which are traced here, or their NNX Variables, which NNX shows only to `init`.
    """
    if not asked or is_nnx_state(params):
        return {}
    try:
        selected = selected_leaves(mask, params)
    except Exception:
        return {}
    return dict.fromkeys(selected.keys() & asked, True)


def _covering_flags(flags: Leaves, leaves: Leaves) -> dict[Path, Path]:
    """Maps the path of each leaf to the path of the flag at or above it, if there is one."""
    # A flag at `attention/value` has the path `attention`, but does not cover `attention/query`.
    # So ancestors are compared by their full keys.
    flag_at_full_keys = {flags.leaf_keys[path].full: path for path in flags}
    flag_paths = {}
    for path in leaves:
        if path in flags:
            flag_paths[path] = path
            continue
        for ancestor in ancestors(leaves.leaf_keys[path].full):
            if ancestor in flag_at_full_keys:
                flag_paths[path] = flag_at_full_keys[ancestor]
                break
    return flag_paths


def _check_flags_are_bools(flags: Leaves) -> None:
    """Raises an error unless each flag is a single bool that is not traced."""
    for path, flag in flags.items():
        if is_traced(flag) or np.ndim(flag) > 0 or np.asarray(flag).dtype != bool:
            raise TypeError(
                f"mask holds {flag!r} at {flags.quoted_name(path)}. Give each leaf one bool that "
                f"depends on no traced value. {_STATIC_ARGS_ADVICE}"
            )


def _check_every_leaf_is_covered(leaves: Leaves, flag_paths: dict[Path, Path]) -> None:
    """Raises an error if a numeric leaf has no flag. An Equinox model's functions need none."""
    for path, leaf in leaves.items():
        if path not in flag_paths and is_numeric(leaf):
            raise ValueError(
                f"mask has no entry for the parameter at {leaves.quoted_name(path)}. Give it the "
                "structure of the parameters, or of a prefix of them."
            )


def _check_every_flag_is_used(flags: Leaves, leaves: Leaves, flag_paths: dict[Path, Path]) -> None:
    """Raises an error if a flag covers no leaf, as one with a misspelled key does.

    A flag may lie at, above or below an absent leaf. An outer `optax.masked` replaces some
    parameters by `MaskedNode`s, while the inner mask is still written for all of them.
    """
    used = set(flag_paths.values())
    at_or_above_absent: set[Path] = set()
    for path in leaves.absent:
        at_or_above_absent.update(ancestors(path))

    for path in flags:
        if path in used or path in at_or_above_absent or leaves.is_left_out(path):
            continue
        raise ValueError(
            f"mask has an entry at {flags.quoted_name(path)}, where there is no parameter. "
            "Remove it."
        )


def _is_function(mask: Mask) -> bool:
    """Returns whether a mask is a function to call on the parameters, rather than a tree."""
    # An Equinox model full of bools is callable, but is meant as a tree. A `Partial` is also both
    # callable and a pytree, but is meant as a function.
    is_pytree_node = not jax.tree_util.all_leaves([mask])
    is_tree = is_pytree_node and not isinstance(mask, jax.tree_util.Partial)
    return callable(mask) and not is_tree


def _is_nnx_filter(mask: Unchecked) -> bool:
    """Returns whether `mask` looks like an NNX filter, which is easy to mistake for a mask.

    A filter is `...`, a string tag, a Variable type such as `nnx.Param`, a function of a path and a
    leaf, or a list or tuple of those.
    """
    if isinstance(mask, list | tuple):
        return any(_is_nnx_filter(item) for item in mask)
    if not _is_function(mask):
        return mask is ... or isinstance(mask, str)
    if not _accepts_one_argument(mask):
        return True
    return isinstance(mask, type) and hasattr(mask, "get_metadata")  # A Variable type.


def _accepts_one_argument(function: Callable[..., PyTree]) -> bool:
    """Returns False if the function's signature rules out a call with one positional argument."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(None)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        return True
    return True
