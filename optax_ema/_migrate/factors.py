"""Adafactor's two factors, which are named by the sizes of their axes and not by their places."""

import collections
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from optax_ema._common.trees import format_path
from optax_ema._common.types import Path, Shape
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, StateLeaf

Shapes: TypeAlias = Mapping[Path, set[Shape]]


def shapes_in(side: Inventory) -> Shapes:
    """By each ending of their paths, since weights may lie deeper in the tree than moments."""
    found = collections.defaultdict[Path, set[Shape]](set)
    for leaf in side.leaves:
        for start in range(len(leaf.path) + 1):
            found[leaf.path[start:]].add(np.shape(leaf.value))
    return found


def are_swapped(new: StateLeaf, old: StateLeaf, sides: Iterable[Shapes]) -> bool:
    """Whether a resized leaf's two largest axes have changed their order. Each is a factor."""
    ours, theirs = _factors(new), _factors(old)
    if len(ours) != 2 or (1,) in (*ours, *theirs) or len(ours[0]) != len(theirs[0]):
        return False
    # `straight` and `crossed` count what would have changed, without a swap and with one.
    shapes = list(map(_parameter_shape, (new, old), sides))
    if all(shapes):
        ours, theirs = (np.argsort(shape)[-2:].tolist() for shape in shapes)
    straight, crossed = (np.not_equal(ours, each).sum() for each in (theirs, theirs[::-1]))
    if straight and (straight == crossed or (all(shapes) and crossed)):
        raise ValueError(
            f"Adafactor's state does not show which axis of {format_path(new.name)} each factor is of. "
            "Change one axis at a time, and pass the weights too, as "
            '{"params": params, "opt_state": opt_state} on both sides.'
        )
    return bool(crossed < straight)


def _factors(leaf: StateLeaf) -> list[Shape]:
    both = (leaf.state.get(field, leaf.path) for field in leaf.state.kind.with_role(Role.FACTOR))
    return [np.shape(factor.value) for factor in both if factor]


def _parameter_shape(factor: StateLeaf, side: Shapes) -> Shape:
    """That of the weight or of its average, if the tree holds either."""
    shapes = [shape for shape in side[factor.path] if len(shape) == np.ndim(factor.value) + 1]
    return shapes[0] if len(shapes) == 1 else ()
