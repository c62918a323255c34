"""Calling the user's `convert`, and checking what it gives."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from optax_ema._common.dtypes import is_key
from optax_ema._common.storage import is_quantized
from optax_ema._common.trees import Leaves, is_numeric
from optax_ema._common.types import Leaf, Path, PyTree
from optax_ema._io.convert.tensors import Arrays, StateDict, arrays_and_faults, named_arrays

# From names to a tree for the loaders, and from a tree to names for the exporters.
Convert: TypeAlias = Callable[[Any], Any]
# While a user's function runs on moments or on made-up arrays, a `by_name` inside it must neither
# round them to the model's dtypes nor judge what is left over. The caller sees to both.
IS_NESTED = contextvars.ContextVar("is_nested", default=False)


class MissingTensorError(ValueError):
    """`convert` needs a tensor that it was not given."""


class ShapeMismatchError(ValueError):
    """A tensor has the name of a leaf, but another shape."""


@contextlib.contextmanager
def readable_arrays(name: str, state_dict: StateDict | None) -> Iterator[Arrays]:
    """The tensors that NumPy can hold. The others matter only if one turns out to be lacking."""
    arrays, faults = arrays_and_faults(name, state_dict)
    try:
        yield arrays
    except MissingTensorError as error:
        if not faults:
            raise
        others = f" The same goes for {len(faults) - 1} more." * (len(faults) > 1)
        raise ValueError(f"In {name}, {faults[0]}{others} Without it: {error}") from None


@contextlib.contextmanager
def blame_name_order(order: str | None) -> Iterator[None]:
    """Where a checkpoint has only the `order` of its tensors, a misfit is first blamed on that."""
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
    token = IS_NESTED.set(True)
    try:
        return Leaves(convert(dict(arrays)))
    except KeyError as error:
        raise MissingTensorError(
            f"convert needs {error}, which the checkpoint lacks. If it is a frozen weight, a tied "
            "one or a buffer, pass weights=model.state_dict()."
        ) from error
    finally:
        IS_NESTED.reset(token)


def to_names(convert: Convert, tree: PyTree) -> Arrays:
    try:
        return named_arrays("The result of convert", convert(tree))
    except KeyError as error:
        raise ValueError(
            f"convert needs {error}, which opt_state lacks. If it is frozen or masked out, pass "
            "params=."
        ) from error


def random_streams(leaves: Leaves) -> set[Path]:
    """NNX's keys and their counts, of which a torch checkpoint knows nothing."""
    keys = {path for path, leaf in leaves.items() if is_numeric(leaf) and is_key(leaf)}
    return keys | {(*path[:-1], "count") for path in keys if path[-1:] == ("key",)} & leaves.keys()


def weights_in(leaves: Leaves) -> dict[Path, Leaf]:
    """The leaves that a torch checkpoint can have."""
    streams = random_streams(leaves)
    return {
        p: x for p, x in leaves.items() if (is_numeric(x) or is_quantized(x)) and p not in streams
    }


def check_shape(what: str, converted: Leaf, expected: Leaf) -> None:
    if np.shape(converted) != tuple(np.shape(expected)):
        raise ShapeMismatchError(
            f"convert gave {what} the shape {np.shape(converted)}, where "
            f"{tuple(np.shape(expected))} is expected. Check its transposes."
        )
