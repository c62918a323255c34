"""Matches numbered layers on one side with their stack on the other, as `stacked` asks.

With `stacked={"layers": 0}`, the *stack* `layers/w` of shape (12, 4, 8) matches the 12 *layers*
`layers/0/w`, `layers/1/w` and so on, each of shape (4, 8).

1. The layers must have one shape, and the stack must hold just as many. Anything else is an error.
2. A statistic that spans its whole leaf, such as NovoGrad's scalar `nu`, gains no axis when the
   parameter is stacked. It is no stack of the layers' statistics, so it has no match.
3. Adafactor's factors lack one axis of their parameter, and their shapes do not show which. So they
   match only if the stack's axes come first.
4. Adafactor's placeholders, which stand for the moments that a leaf does not use, are the same in a
   stack and in a layer. They match as plain copies.

`Stacks`, from `_common/stacks.py`, is the parsed argument, and its `axes` maps each stack's path to
its axis. Its `layer_groups` collects numbered leaves into a `LayerGroup` for each stack that they
could make. That has the stack's path (`keys`), the `layers` in order, the entries of `stacked` that
it spans (`stacks`), and the number of layers along each of those (`counts`). `split_stacks` are
the entries whose layer numbers stay in its path. `stacks_by_depth` gives, for each number in a
path, the entry that it counts the layers of, or None.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from optax_ema._common.dtypes import is_key
from optax_ema._common.stacks import LayerGroup, Stacks, check_stack_axes
from optax_ema._common.trees import format_path
from optax_ema._common.types import Path
from optax_ema._migrate.leaves import shape_of
from optax_ema._migrate.plan import Transfer
from optax_ema._state.classes import Role
from optax_ema._state.inventory import StateLeaf


def match_new_stacks(
    stacks: Stacks, new_leaves: Mapping[Path, StateLeaf], old_leaves: Mapping[Path, StateLeaf]
) -> Iterator[tuple[StateLeaf, Transfer]]:
    """Yields each new leaf that is a stack of old layers, with its transfer."""
    for group in stacks.layer_groups(old_leaves.items()):
        stack = new_leaves.get(group.keys)
        if stack is None:
            continue
        if _are_placeholders([stack, *group.layers]):
            yield stack, Transfer(group.layers)
            continue
        axes = _checked_stack_axes(stacks, stack, group)
        if axes:
            yield stack, Transfer(group.layers, stack_axes=axes, layer_counts=group.counts)


def match_old_stacks(
    stacks: Stacks, new_leaves: Mapping[Path, StateLeaf], old_leaves: Mapping[Path, StateLeaf]
) -> Iterator[tuple[StateLeaf, Transfer]]:
    """Yields each new leaf that is a layer of an old stack, with its transfer."""
    for group in stacks.layer_groups(new_leaves.items()):
        stack = old_leaves.get(group.keys)
        if stack is None:
            continue
        if _are_placeholders([stack, *group.layers]):
            for layer in group.layers:
                yield layer, Transfer([stack])
            continue
        axes = _checked_stack_axes(stacks, stack, group)
        if axes:
            for layer, indices in zip(group.layers, np.ndindex(group.counts), strict=True):
                yield layer, Transfer([stack], stack_axes=axes, layer_indices=indices)


def check_same_number_of_layers(stacks: Stacks, path: Path, new: StateLeaf, old: StateLeaf) -> None:
    """Raises an error if the leaves at `path` are both stacks, but of different numbers of layers.

    Otherwise a model that has gained a layer would silently lose the state of all the others.
    """
    if not stacks.axes:
        return
    new_shape = shape_of(new)
    old_shape = shape_of(old)
    if len(new_shape) != len(old_shape):
        return
    # Of nested stacks, some may be split. `layers/3/experts/w` is one layer of "layers", but it is
    # a whole stack of "layers/experts", and so has an axis only for the latter.
    split_stacks = tuple(
        stack for stack in stacks.stacks_by_depth(path).values() if stack is not None
    )
    whole_stacks = tuple(stack for stack in stacks.containing(path) if stack not in split_stacks)
    group = LayerGroup[StateLeaf](
        path, stacks=whole_stacks, split_stacks=split_stacks, by_numbers={}
    )

    axes = [axis for axis in _stack_axes(stacks, new, old, group) if 0 <= axis < len(new_shape)]
    old_counts = tuple(old_shape[axis] for axis in axes)
    remedy = "To keep the first layers, pass this path in resize."
    check_stack_axes(path, new_shape, axes, old_counts, remedy)


def _checked_stack_axes(
    stacks: Stacks, stack: StateLeaf, group: LayerGroup[StateLeaf]
) -> tuple[int, ...]:
    """Returns the axes along which `stack` holds the layers, or () if it is not their stack.

    Raises an error if it should be their stack, but the shapes disagree (rule 1).
    """
    layers = group.layers
    stack_shape = shape_of(stack)
    axes = _stack_axes(stacks, stack, layers[0], group)
    has_gained_the_axes = len(stack_shape) == len(shape_of(layers[0])) + len(axes)
    if not axes or not has_gained_the_axes:  # Rules 3 and 2.
        return ()

    layer_shapes = {shape_of(layer) for layer in layers}
    if len(layer_shapes) > 1 or group.is_ragged:
        raise ValueError(
            f"The {len(layers)} layers of {format_path(group.keys)} have the shapes "
            f"{sorted(layer_shapes)}, and make no whole stack. Use rename to move the odd ones "
            "from under the path in stacked."
        )
    remedy = "To add, remove or freeze layers as well, do that in a migration of its own."
    check_stack_axes(group.keys, stack_shape, axes, group.counts, remedy)
    return axes


def _stack_axes(
    stacks: Stacks, stack: StateLeaf, counterpart: StateLeaf, group: LayerGroup[StateLeaf]
) -> tuple[int, ...]:
    """Returns the axes of a state's leaf that correspond to the parameter's axes in `stacked`.

    Args:
        stacks: The argument `stacked`.
        stack: The stacked leaf.
        counterpart: A leaf that it matches on the other side. It may show that both are PRNG keys,
            of which a checkpoint holds only the data.
        group: Says which entries of `stacked` apply.
    """
    if stack.role is Role.FACTOR and not _stack_axes_come_first(stacks, group):
        return ()
    # L-BFGS's history has an axis of its own in front, and a PRNG key's data have one at the end.
    extra_leading_axes = 1 if stack.role is Role.HISTORY else 0
    extra_trailing_axes = 1 if is_key(stack.value) or is_key(counterpart.value) else 0
    parameter_ndim = len(shape_of(stack)) - extra_leading_axes - extra_trailing_axes
    parameter_axes = stacks.axes_in(group, parameter_ndim)
    return tuple(axis + extra_leading_axes for axis in parameter_axes if axis is not None)


def _stack_axes_come_first(stacks: Stacks, group: LayerGroup[StateLeaf]) -> bool:
    """Returns whether the group's axes in `stacked` come before all the axes of a single layer."""
    nesting_depth = len(stacks.containing(group.keys))
    axes = [stacks.axes[stack] for stack in group.stacks if stack is not None]
    return all(0 <= axis < nesting_depth for axis in axes)


def _are_placeholders(leaves: list[StateLeaf]) -> bool:
    return all(leaf.state.kind.is_placeholder(leaf.value) for leaf in leaves)
