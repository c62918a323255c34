"""The pytrees that enter a mean, and the checks that they agree where they must."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from optax_ema._common.trees import Leaves
from optax_ema._common.types import Path
from optax_ema._io.checkpoints.stored import LazyArray, Location
from optax_ema.posthoc._mean import batches


class SourceTree(NamedTuple):
    """A pytree on disk.

    Attributes:
        location: Its file or folder.
        leaves: Its `LazyArray`s, by path.
    """

    location: Location
    leaves: Leaves


def is_averaged(leaf: LazyArray) -> bool:
    """Returns whether a leaf holds floats. Any other is copied from the latest source."""
    return jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.size > 0


def may_be_quantized(leaf: LazyArray) -> bool:
    """Returns whether a leaf is a matrix of integers or 8-bit floats, and is no PRNG key."""
    is_integer = jnp.issubdtype(leaf.dtype, jnp.integer)
    is_float8 = leaf.dtype.itemsize == 1 and jnp.issubdtype(leaf.dtype, jnp.floating)
    return (is_integer or is_float8) and leaf.ndim > 1 and leaf.size > 0 and not leaf.may_be_key


def check_same_leaves(source: SourceTree, latest: SourceTree) -> None:
    """Raises an error if two sources differ in their paths, their shapes or where floats are."""
    for path in latest.leaves | source.leaves:
        actual = _describe_leaf(source.leaves, path)
        expected = _describe_leaf(latest.leaves, path)
        if actual == expected:
            continue

        holder = source if path in source.leaves else latest
        name = holder.leaves.quoted_name(path)
        message = (
            f"{source.location} has other leaves or shapes than the latest: at {name} it has "
            f"{actual}, not {expected}. Leave out what comes from another model."
        )
        # A model class of transformers may add a prefix to the dotted names. A fine-tune of the
        # hub's gpt2 has `transformer.wte.weight` where its base has `wte.weight`.
        is_in_both = path in source.leaves and path in latest.leaves
        if not is_in_both and "." in name:
            message += (
                " If it is the base of the others, load it and save it again with the same class."
            )
        raise ValueError(message)


def _describe_leaf(leaves: Leaves, path: Path) -> str:
    """Returns, in words, all about a leaf that must be the same in each source."""
    if path not in leaves:
        return "nothing"
    leaf = leaves[path]
    if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        kind = "complex numbers"
    elif jnp.issubdtype(leaf.dtype, jnp.floating):
        kind = "floats"
    else:
        kind = "other values"
    return f"{kind} of shape {leaf.shape}"


def check_same_codes(
    others: Sequence[SourceTree],
    latest: SourceTree,
    paths: list[Path],
    shardings: Mapping[Path, Sharding],
) -> None:
    """Reads the quantized matrices at `paths`, and raises an error if one is not the latest's.

    A weight is its codes times a scale. The mean of the codes times the mean of the scales is the
    mean of the weights only if the codes are all the same.
    """
    expected_arrays = batches.read_local(latest.leaves, paths, shardings)
    for source in others:
        arrays = batches.read_local(source.leaves, paths, shardings)
        for path, array, expected in zip(paths, arrays, expected_arrays, strict=True):
            are_both_nan = (array != array) & (expected != expected)
            if np.all((array == expected) | are_both_nan):
                continue
            name = source.leaves.quoted_name(path)
            raise ValueError(
                f"The {array.dtype} matrix {name} in {source.location} is not the latest's, and "
                "quantized weights have no mean. Merge checkpoints of 16 bits or more and quantize "
                "the mean, or leave it out with item (--item)."
            )


def check_not_diverged(
    source: SourceTree, path: Path, array: np.ndarray, is_equal: np.ndarray
) -> None:
    """Raises an error if `array` has a NaN or an infinity that another source does not have.

    Args:
        source: The source that `array` was read from.
        path: The path of its leaf.
        array: The values of that leaf.
        is_equal: For each element, whether the other source has the same value.
    """
    if not np.all(is_equal | np.isfinite(array)):
        name = source.leaves.quoted_name(path)
        raise ValueError(
            f"{source.location} has NaN or an infinity in {name}, and others do not, so the run "
            "diverged there. Leave that step out."
        )
