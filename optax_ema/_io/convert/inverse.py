"""`inverse`, which derives the exporting `convert` from the loading one.

A `by_name` has a `TensorPairing`, which serves both directions. A user's own function is traced
element by element, as `numbering.py` explains with an example.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from optax_ema._common.trees import Leaves, format_path
from optax_ema._common.types import Params, Path, Shape
from optax_ema._io.convert import calling, tensors
from optax_ema._io.convert.by_name import ByName, check_no_unused_tensors
from optax_ema._io.convert.calling import Convert
from optax_ema._io.convert.numbering import ElementNumbering, trace_origins, verify_origins
from optax_ema._io.convert.pairing import TensorPairing
from optax_ema._io.convert.tensors import Arrays, StateDict


def inverse(convert: Convert, weights: StateDict) -> Callable[[Params], Arrays]:
    """Returns the `convert` for the exporters, derived from the one for the loaders.

    Any `by_name` has an inverse. A function of your own may rename, transpose, reshape, split,
    join, stack, permute and cast between floats. Arithmetic, slicing, padding and a tensor used
    twice raise an error. The result maps a pytree of parameters to `{torch name: NumPy array}`,
    without the names that `convert` ignores or whose leaves the pytree lacks.

    Args:
        convert: Maps `{torch name: NumPy array}` to the parameter tree, as `by_name` gives it.
        weights: The torch model's `state_dict()`, on which the result is checked.

    Returns:
        A function to pass to the exporters as `convert`.

    Examples:
        >>> weights = {"fc.weight": np.float32([[1, 2]])}
        >>> back = oe.pytorch.inverse(lambda arrays: {"kernel": arrays["fc.weight"].T}, weights)
        >>> back({"kernel": np.float32([[3], [4]])})
        {'fc.weight': array([[3., 4.]], dtype=float32)}
    """
    with calling.readable_arrays("weights", weights) as arrays:
        if isinstance(convert, ByName):
            pairing = convert.pair(arrays)
            # The `convert` for an optimizer has no batch statistics, and `export_ema` checks them.
            unused = [name for name in pairing.unused if not name.endswith(tensors.STATISTICS)]
            check_no_unused_tensors(unused, pairing.used_shapes, arrays)
            pairing.check_transforms(arrays)
            return ByNameInverse(pairing)
        numbering = ElementNumbering(arrays)
        origins, leaf_shapes = trace_origins(convert, numbering)
    # The runs above have shown that no tensor is missing, which is all that the block is for.
    tensors_of_leaf = verify_origins(convert, arrays, numbering, origins)
    return _TracedInverse(numbering, origins, leaf_shapes, tensors_of_leaf)


@dataclasses.dataclass(frozen=True)
class ByNameInverse:
    """The inverse of a `by_name`, which makes each tensor from its pieces in the pairing."""

    pairing: TensorPairing

    def __call__(self, params: Params) -> Arrays:
        """Returns a new array for each tensor that has a leaf in `params`."""
        leaves = Leaves(params)
        leaf_shapes = {path: struct.shape for path, struct in self.pairing.leaf_structs.items()}
        present = set(_check_present_leaves(leaves, leaf_shapes))
        arrays = {}
        for name in self.pairing.used_shapes:
            if self.pairing.destinations[name] & present:
                # The tensor may be a view of a leaf, so it is copied.
                arrays[name] = np.array(self.pairing.export_tensor(name, leaves), order="C")
        return arrays


@dataclasses.dataclass(eq=False, repr=False)
class _TracedInverse:
    """The inverse of a user's own function, which writes each element back to where it came from.

    Attributes:
        numbering: The numbers of the tensors' elements.
        origins: For each leaf, the number of the element from which each of its own comes.
        leaf_shapes: The shape of each leaf.
        tensors_of_leaf: The tensors from which each leaf is made.
    """

    numbering: ElementNumbering
    origins: dict[Path, np.ndarray]
    leaf_shapes: dict[Path, Shape]
    tensors_of_leaf: dict[Path, set[str]]

    def __call__(self, params: Params) -> Arrays:
        """Returns a new array for each tensor that has a leaf in `params`."""
        leaves = Leaves(params)
        arrays: Arrays = {}
        for path in _check_present_leaves(leaves, self.leaf_shapes):
            values = tensors.to_numpy(leaves[path]).reshape(-1)
            for name, in_tensor, in_leaf in self.numbering.segments(self.origins[path]):
                if name not in arrays:
                    arrays[name] = np.empty(self.numbering.shapes[name], values.dtype)
                arrays[name].reshape(-1)[in_tensor] = values[in_leaf]

        for path in self.origins.keys() - leaves.keys():
            partly_filled = sorted(self.tensors_of_leaf[path] & arrays.keys())
            if partly_filled:
                raise ValueError(
                    f"The tree lacks {format_path(path)}, a part of {partly_filled}. Pass params=."
                )
        return {name: arrays[name] for name in self.numbering.names if name in arrays}


def _check_present_leaves(leaves: Leaves, expected_shapes: dict[Path, Shape]) -> list[Path]:
    """Returns the paths in `expected_shapes` that `leaves` has.

    It raises an error if `leaves` has none of them, or has one with another shape.
    """
    present = [path for path in expected_shapes if path in leaves]
    if expected_shapes and not present:
        example = next(iter(expected_shapes))
        raise ValueError(
            f"The tree has none of the leaves that convert makes, such as {format_path(example)}. "
            "Derive the inverse from a convert for this tree."
        )
    for path in present:
        placeholder = np.broadcast_to(0, expected_shapes[path])
        calling.check_shape(leaves.quoted_name(path), placeholder, leaves[path])
    return present
