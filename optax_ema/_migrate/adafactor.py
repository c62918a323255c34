"""Tells which of Adafactor's two factors is which after a parameter is resized.

Optax names the factors by the sizes of the axes, and not by their places: `v_row` lacks the largest
axis of the parameter, and `v_col` the second largest. If a kernel grows from (512, 768) to
(2048, 768), the factor of length 768 moves from `v_col` to `v_row`, so the two must be swapped.

1. If both trees hold the weights, their shapes show the order of the axes.
2. Otherwise the factors are matched in whichever way leaves more of their sizes unchanged.
3. If that does not decide it, as from (6, 6) to (8, 6) without the weights, it is an error.
"""

import collections
import functools
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from optax_ema._common.trees import format_path
from optax_ema._common.types import Path, Shape
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, StateLeaf

# What Adafactor holds in place of the factors of a parameter that is too small to be factored.
PLACEHOLDER_SHAPE = (1,)

_ShapesByPath: TypeAlias = Mapping[Path, set[Shape]]


class FactorTracker:
    """Follows Adafactor's factors from the old side to the new one."""

    def __init__(self, new: Inventory, old: Inventory) -> None:
        self._new = new
        self._old = old

    def field_after_resize(self, new: StateLeaf, old: StateLeaf) -> str:
        """Returns the field that the factor `old` goes to, given either new factor at its path."""
        if not self._are_swapped(new, old):
            return old.field
        (other_field,) = set(old.state.kind.with_role(Role.FACTOR)) - {old.field}
        return other_field

    def _are_swapped(self, new: StateLeaf, old: StateLeaf) -> bool:
        """Returns whether the two largest axes of the parameter have changed their order."""
        new_factors = _factor_shapes(new)
        old_factors = _factor_shapes(old)
        is_factored = len(new_factors) == 2 and PLACEHOLDER_SHAPE not in new_factors + old_factors
        if not is_factored or len(new_factors[0]) != len(old_factors[0]):
            return False

        new_shape = _parameter_shape(new, self._new_shapes)
        old_shape = _parameter_shape(old, self._old_shapes)
        if new_shape is not None and old_shape is not None:
            return _are_swapped_by_parameter_shapes(new_shape, old_shape, new.name)
        return _are_swapped_by_factor_shapes(new_factors, old_factors, new.name)

    @functools.cached_property
    def _new_shapes(self) -> _ShapesByPath:
        return _shapes_by_path_ending(self._new)

    @functools.cached_property
    def _old_shapes(self) -> _ShapesByPath:
        return _shapes_by_path_ending(self._old)


def _are_swapped_by_parameter_shapes(new_shape: Shape, old_shape: Shape, name: Path) -> bool:
    """Applies rule 1. It is an error if another axis has become one of the two largest."""
    new_largest_axes = np.argsort(new_shape)[-2:].tolist()
    old_largest_axes = np.argsort(old_shape)[-2:].tolist()
    if new_largest_axes == old_largest_axes:
        return False
    if new_largest_axes == old_largest_axes[::-1]:
        return True
    raise _unclear_axes_error(name)


def _are_swapped_by_factor_shapes(
    new_factors: list[Shape], old_factors: list[Shape], name: Path
) -> bool:
    """Applies rule 2. It is an error if as many sizes change with a swap as without one."""
    changes_if_kept = np.not_equal(new_factors, old_factors).sum()
    changes_if_swapped = np.not_equal(new_factors, old_factors[::-1]).sum()
    if changes_if_kept == 0:
        return False
    if changes_if_kept == changes_if_swapped:
        raise _unclear_axes_error(name)
    return bool(changes_if_swapped < changes_if_kept)


def _factor_shapes(factor: StateLeaf) -> list[Shape]:
    """Returns the shapes of all the factors of this factor's parameter, in their fields' order."""
    state = factor.state
    factors = [state.get(field, factor.path) for field in state.kind.with_role(Role.FACTOR)]
    return [np.shape(leaf.value) for leaf in factors if leaf is not None]


def _shapes_by_path_ending(side: Inventory) -> _ShapesByPath:
    """Returns the shapes of a side's leaves, under each ending of their paths.

    Weights may lie deeper in the tree than their moments, as `params/w` does beside `v_row`'s `w`.
    """
    shapes = collections.defaultdict(set)
    for leaf in side.leaves:
        for start in range(len(leaf.path) + 1):
            shapes[leaf.path[start:]].add(np.shape(leaf.value))
    return shapes


def _parameter_shape(factor: StateLeaf, shapes: _ShapesByPath) -> Shape | None:
    """Returns the shape of a factor's parameter, if the tree shows it by the weight or its EMA."""
    parameter_ndim = np.ndim(factor.value) + 1
    candidates = [shape for shape in shapes[factor.path] if len(shape) == parameter_ndim]
    return candidates[0] if len(candidates) == 1 else None


def _unclear_axes_error(name: Path) -> ValueError:
    return ValueError(
        f"Adafactor's state does not show which axis of {format_path(name)} each factor is of. "
        "Change one axis at a time, and pass the weights too, as "
        '{"params": params, "opt_state": opt_state} on both sides.'
    )
