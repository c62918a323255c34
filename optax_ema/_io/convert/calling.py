"""Calls a `convert` function, and turns its failures into errors that name a remedy."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np

from optax_ema._common.dtypes import is_key
from optax_ema._common.storage import is_quantized
from optax_ema._common.trees import Leaves, is_numeric, path_from_keys, strip_value_keys
from optax_ema._common.types import Leaf, Path, PyTree
from optax_ema._common.variables import is_nnx_module, is_nnx_state, is_wrapper
from optax_ema._io.convert.tensors import Arrays, StateDict, arrays_and_faults, named_arrays

# For loading, it maps `{torch name: array}` to a pytree. For exporting, it maps the other way.
Convert: TypeAlias = Callable[[Any], Any]

# True while `to_tree` runs a user's function, which may call a `by_name` itself. The arrays may
# then be moments or made-up values, so that `by_name` must neither round them to the model's dtypes
# nor raise an error for unused tensors. The caller of `to_tree` takes care of both.
IS_INSIDE_USER_CONVERT = contextvars.ContextVar("is_inside_user_convert", default=False)


class MissingTensorError(ValueError):
    """`convert` needs a tensor that it was not given."""


class ShapeMismatchError(ValueError):
    """A tensor has the name of a leaf, but another shape."""


@contextlib.contextmanager
def readable_arrays(name: str, state_dict: StateDict | None) -> Iterator[Arrays]:
    """Yields the tensors of a state dict that NumPy can hold, and skips the others.

    The skipped ones matter only if the `with` block raises a `MissingTensorError`. It is then
    replaced by an error that begins with why they could not be read.

    Args:
        name: The name of the user's argument, for error messages.
        state_dict: The state dict, or None for an empty one.
    """
    arrays, faults = arrays_and_faults(name, state_dict)
    try:
        yield arrays
    except MissingTensorError as error:
        if not faults:
            raise
        cause = faults[0]
        if len(faults) > 1:
            cause += f" The same goes for {len(faults) - 1} more."
        raise ValueError(f"In {name}, {cause} Without it: {error}") from None


@contextlib.contextmanager
def blame_name_order(order: str | None) -> Iterator[None]:
    """Rewords a `ShapeMismatchError` in the `with` block to suspect the order of `param_names`.

    Args:
        order: For a checkpoint without names, a description of the order of its tensors. For one
            with names it is None, and errors pass unchanged.
    """
    try:
        yield
    except ShapeMismatchError as error:
        if order is None:
            raise
        raise ValueError(
            f"Check the order of param_names first, which must be that of {order}. In this order "
            f"the shapes do not fit. {error}"
        ) from None


def to_tree(convert: Convert, arrays: Arrays) -> Leaves:
    """Calls a user's loading `convert` on named arrays, and returns the leaves of its result."""
    token = IS_INSIDE_USER_CONVERT.set(True)
    try:
        return Leaves(convert(dict(arrays)))
    except KeyError as error:
        raise MissingTensorError(
            f"convert needs {error}, which the checkpoint lacks. If it is a frozen weight, a tied "
            "one or a buffer, pass weights=model.state_dict()."
        ) from error
    finally:
        IS_INSIDE_USER_CONVERT.reset(token)


def to_named_arrays(convert: Convert, tree: PyTree) -> Arrays:
    """Calls an exporting `convert` on a pytree, and returns its result as NumPy arrays by name."""
    try:
        return named_arrays("The result of convert", convert(tree))
    except KeyError as error:
        raise ValueError(
            f"convert needs {error}, which opt_state lacks. If it is frozen or masked out, pass "
            "params=."
        ) from error


def random_streams(leaves: Leaves) -> set[Path]:
    """Returns the paths of NNX's PRNG keys and their counts, which a torch checkpoint lacks."""
    paths = set()
    for path, leaf in leaves.items():
        if not (is_numeric(leaf) and is_key(leaf)):
            continue
        paths.add(path)
        # NNX keeps `dropout/rngs/count` beside `dropout/rngs/key`.
        count_path = (*path[:-1], "count")
        if path[-1:] == ("key",) and count_path in leaves:
            paths.add(count_path)
    return paths


def weights_in(leaves: Leaves) -> dict[Path, Leaf]:
    """Returns the leaves that a torch checkpoint can have: all numeric ones but random streams."""
    streams = random_streams(leaves)
    weights = {}
    for path, leaf in leaves.items():
        if (is_numeric(leaf) or is_quantized(leaf)) and path not in streams:
            weights[path] = leaf
    return weights


def plain_attributes(leaves: Leaves) -> set[Path]:
    """Returns the paths of the arrays in an NNX model that are no Variables, such as a RoPE table.

    They are not trained, and a torch model usually computes them instead of saving them. A state
    that has no Variable at all, as `nnx.as_pure` gives, does not show which they are.
    """
    tree = leaves.rebuild({})
    if not is_nnx_state(tree) and not is_nnx_module(tree):
        return set()
    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_wrapper)
    plain = [keys for keys, node in nodes if not is_wrapper(node)]
    if len(plain) == len(nodes):
        return set()
    return {strip_value_keys(path_from_keys(keys)) for keys in plain}


def check_shape(what: str, converted: Leaf, expected: Leaf) -> None:
    """Raises an error if `convert` gave the array that `what` describes an unexpected shape."""
    expected_shape = tuple(np.shape(expected))
    if np.shape(converted) != expected_shape:
        raise ShapeMismatchError(
            f"convert gave {what} the shape {np.shape(converted)}, where {expected_shape} is "
            "expected. Check its transposes."
        )
