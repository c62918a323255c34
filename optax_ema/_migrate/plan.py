"""The plan of a migration, which says for each new leaf which old leaves give its value."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from optax_ema._common.sharding.tiles import Layer
from optax_ema._common.types import Shape
from optax_ema._state.inventory import StateLeaf


class Transfer(NamedTuple):
    """How one new leaf is made from old ones. It takes one of three forms.

    - A copy, `Transfer([old, ...])`. The first leaf gives the value. Any others are merged into it,
      as the equal counts of two labels are, and are listed so that they do not count as dropped.
    - A stack of 12 old layers on axis 0, `Transfer(layers, stack_axes=(0,), layer_counts=(12,))`.
    - Layer 3 of an old stack, `Transfer([stack], stack_axes=(0,), layer_indices=(3,))`.

    In each form the result may also be resized, to the shape of the new leaf.

    Attributes:
        old_leaves: The old leaves. Layers are in the order of their numbers.
        stack_axes: The axes along which the stack holds its layers. Nested stacks have several.
        layer_counts: If the new leaf is the stack, the number of layers along each of those axes.
        layer_indices: If the old leaf is the stack, the new leaf's index along each of those axes.
        has_grown: Whether the new leaf is longer along some axis, so that part of it stays fresh.
        has_shrunk: Whether it is shorter along some axis, so that part of the old value is lost.
    """

    old_leaves: list[StateLeaf]
    stack_axes: tuple[int, ...] = ()
    layer_counts: Shape = ()
    layer_indices: tuple[int, ...] = ()
    has_grown: bool = False
    has_shrunk: bool = False

    @property
    def is_resized(self) -> bool:
        """Whether the leaf has grown or shrunk."""
        return self.has_grown or self.has_shrunk

    @property
    def layer_to_take(self) -> Layer:
        """The index to take along each axis of an old stack. It is empty in the other two forms."""
        if not self.layer_indices:
            return {}
        return dict(zip(self.stack_axes, self.layer_indices, strict=True))


# The keys are new leaves. One that is not in the plan keeps its fresh value.
Plan: TypeAlias = dict[StateLeaf, Transfer]


def old_leaves_of(new_leaves: Iterable[StateLeaf], plan: Plan) -> list[StateLeaf]:
    """Returns the old leaves that the plan transfers into these new ones."""
    old_leaves = []
    for leaf in new_leaves:
        if leaf in plan:
            old_leaves += plan[leaf].old_leaves
    return old_leaves


def is_any_transferred(new_leaves: Iterable[StateLeaf], plan: Plan) -> bool:
    """Returns whether the plan gives an old value to at least one of these leaves."""
    return any(leaf in plan for leaf in new_leaves)
