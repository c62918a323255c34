"""Adafactor's two factors, which are named by the sizes of their axes and not by their places."""

from collections.abc import Iterable

import numpy as np

from optax_ema._base.trees import show
from optax_ema._base.types import Shape
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, StateLeaf


def are_swapped(new: StateLeaf, old: StateLeaf, sides: Iterable[Inventory]) -> bool:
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
            f"Adafactor's state does not show which axis of {show(new.name)} each factor is of. "
            "Change one axis at a time, and pass the weights too, as "
            '{"params": params, "opt_state": opt_state} on both sides.'
        )
    return bool(crossed < straight)


def _factors(leaf: StateLeaf) -> list[Shape]:
    return [np.shape(x.value) for x in leaf.state.with_role(Role.FACTOR) if x.path == leaf.path]


def _parameter_shape(factor: StateLeaf, side: Inventory) -> Shape:
    """That of the weight or of its average, if the tree holds either."""
    named = (x for x in side.leaves if x.path[len(x.path) - len(factor.path) :] == factor.path)
    shapes = {np.shape(x.value) for x in named if np.ndim(x.value) == np.ndim(factor.value) + 1}
    return shapes.pop() if len(shapes) == 1 else ()
