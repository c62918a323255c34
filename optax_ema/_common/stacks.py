"""The `stacked` argument, which relates numbered layers to one array that stacks them.

A model that runs its layers with `scan` holds each of their weights as one array, with an axis for
the layers. `stacked` maps the path of each such stack to that axis. With `{"layers": 0}`, the 12
leaves `layers/0/w` to `layers/11/w` of shape (8,) correspond to one leaf `layers/w` of (12, 8).

1. A layer's number is a key of its own, as in `layers/3/w`, or a suffix, as in Linen's
   `layers_3/w`. Removing it gives the path of the stacked leaf.
2. A number belongs to a stack if the path up to it is listed in `stacked`. In `layers/3/mlp/0/w`
   the 3 does. The 0 is "unlisted", and stays in the stacked path, `layers/mlp/0/w`.
3. A stack takes only one number from a path. If each layer is itself a list, as in `layers/3/1`,
   the 1 is unlisted.
4. Linen's collections, `params` and `batch_stats`, are optional: "layers" also applies to
   `params/layers`, and the reverse. An exact match wins, so each collection may have its own axis.
   A path may be a glob pattern: "layers/*/experts" lists the experts inside each numbered layer.
   Of several patterns that match, the first counts.

Nested stacks
-------------
Stacks nest, as experts do inside scanned layers: `{"layers": 0, "layers/experts": 1}`.

5. The inner stack's path is written without the outer stack's number.
6. The axes are those of the leaf in which all stacks are stacked. A stack that stays split into
   its layers has no axis in the leaf, so the axes after it move down by one. With 12 layers of 4
   experts, the leaves `layers/3/experts/2/w` of shape (8,) can be stacked in three ways:

       stacked leaf         shape        stacked over, on axis    stays split
       layers/experts/w     (12, 4, 8)   layers 0, experts 1
       layers/experts/2/w   (12, 8)      layers 0                 experts
       layers/3/experts/w   (4, 8)       experts 0                layers

   Each leaf in the first column is described by one `LayerGroup`.
7. If each layer holds a scalar or a PRNG key, the stacked leaf has no other axes than those of its
   stacks. Only their order counts then: even with `{"layers": 1}`, 12 scalars stack on axis 0.
"""

import fnmatch
import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from optax_ema._common.names import split_path, strip_collection
from optax_ema._common.trees import ancestors, format_path
from optax_ema._common.types import Path, Shape, Unchecked

# Whatever a caller keeps for each path, such as a state's leaf or a tensor's name.
_Item = TypeVar("_Item")


class LayerGroup(NamedTuple, Generic[_Item]):
    """The separate layers that together correspond to one stacked leaf.

    Attributes:
        keys: The path of the stacked leaf, such as `layers/3/experts/w`.
        stacks: The stacks that the leaf is stacked over, outermost first: `layers/experts` in that
            example. Each is a key of `Stacks.axes`, or None for an unlisted number.
        split_stacks: The listed stacks that stay split, so that `keys` still has their numbers:
            `layers` in that example.
        by_numbers: The item of each layer, under its numbers, one for each of `stacks`. In that
            example, `(2,)` maps to the item of `layers/3/experts/2/w`.
    """

    keys: Path
    stacks: tuple[Path | None, ...]
    split_stacks: tuple[Path, ...]
    by_numbers: dict[tuple[int, ...], _Item]

    @property
    def layers(self) -> list[_Item]:
        """The items in the order of their numbers, in which the innermost stack varies fastest."""
        return [self.by_numbers[layer_numbers] for layer_numbers in sorted(self.by_numbers)]

    @property
    def counts(self) -> Shape:
        """The number of layers in each of `stacks`: (12, 4) for 12 layers of 4 experts."""
        numbers_per_stack = zip(*self.by_numbers, strict=True)
        return tuple(len(set(stack_numbers)) for stack_numbers in numbers_per_stack)

    @property
    def is_ragged(self) -> bool:
        """Whether a combination of numbers is missing, as when one layer has fewer experts."""
        return math.prod(self.counts) != len(self.by_numbers)


class Stacks:
    """The checked `stacked` argument. The rules that it follows are in the module's docstring.

    A stack is identified by its path as the user listed it. A depth is an index into a path.

    Attributes:
        axes: Maps each stack to the axis that `scan` runs over, which may be negative.

    Examples:
        >>> stacks = Stacks({"layers": -1})
        >>> (group,) = stacks.layer_groups([(("layers_1", "w"), "B"), (("layers_0", "w"), "A")])
        >>> group.keys, group.layers, stacks.axes_in(group, ndim=3)
        (('layers', 'w'), ['A', 'B'], (2,))
    """

    def __init__(self, stacked: Unchecked) -> None:
        """Checks and parses what the user passed: None, or a dict from path to axis."""
        if stacked is None:
            stacked = {}
        if not _maps_names_to_axes(stacked):
            raise TypeError(
                f"stacked is {stacked!r}. Pass a dict from the path of each stack to the axis that "
                'scan runs over, as {"model/layers": 0}.'
            )
        self.axes = {split_path(name): int(axis) for name, axis in stacked.items()}
        # If both `batch_stats/layers` and `params/layers` are listed, an optimizer's `layers/w`
        # belongs to `params/layers`. That wins here because it sorts last.
        self._without_collection = {strip_collection(path): path for path in sorted(self.axes)}
        self._patterns = [path for path in self.axes if set("".join(path)) & set("*?[")]

    def stacks_by_depth(self, keys: Path) -> dict[int, Path | None]:
        """Maps the depth of each number in a path to its stack, or to None if it is unlisted.

        With the stack `layers`, the path `layers/3/mlp/0/w` gives `{1: ("layers",), 3: None}`.
        """
        stack_at_depth: dict[int, Path | None] = {}
        prefix: Path = ()  # The keys so far, without the numbers that belong to stacks (rule 5).
        for depth, key in enumerate(keys):
            stem, digits = _split_number(key)
            if not digits:
                prefix += (key,)
                continue

            prefix_up_to_number = prefix + split_path(stem)  # A bare number has no stem to add.
            stack = self._stack_at(prefix_up_to_number)
            if stack is None or stack in stack_at_depth.values():  # Rules 2 and 3.
                stack_at_depth[depth] = None
                prefix += (key,)
            else:
                stack_at_depth[depth] = stack
                prefix = prefix_up_to_number
        return stack_at_depth

    def stacked_path(self, keys: Path) -> Path:
        """Returns a leaf's path once all listed stacks are stacked: `layers/w` for `layers/3/w`."""
        return _remove_numbers(keys, list(self._listed_numbers(keys)))

    def containing(self, keys: Path) -> tuple[Path, ...]:
        """Returns the stacks that a leaf lies in, outermost first, whether it is stacked or not."""
        stacks = []
        for prefix in ancestors(self.stacked_path(keys)):
            stack = self._stack_at(prefix)
            if stack is not None and stack not in stacks:
                stacks.append(stack)
        return tuple(stacks)

    def layer_groups(
        self, items: Iterable[tuple[Path, _Item]], unlisted: bool = False
    ) -> list[LayerGroup[_Item]]:
        """Returns a `LayerGroup` for each stacked leaf that some of the items could make.

        An item in nested stacks is in several groups, one for each choice of the stacks to stack
        over (rule 6). The caller keeps the groups whose `keys` exist in the other layout.

        Args:
            items: Pairs of a leaf's path and whatever the caller wants back in the groups.
            unlisted: Whether numbers that belong to no listed stack may be stacked over too.
                `by_name` asks for that, and finds their axes from the shapes.
        """
        if not self.axes and not unlisted:
            return []

        groups: dict[tuple[Path, tuple[int, ...]], LayerGroup[_Item]] = {}
        for keys, item in items:
            stack_at_depth = self.stacks_by_depth(keys) if unlisted else self._listed_numbers(keys)
            for depths in _nonempty_subsets(list(stack_at_depth)):
                # `a/0/b/w` and `a/b/0/w` both stack to `a/b/w`, but are not layers of one stack.
                # So a group is also identified by where its numbers were.
                group_id = (_remove_numbers(keys, depths), _number_positions(keys, depths))
                if group_id not in groups:
                    groups[group_id] = _empty_group(keys, stack_at_depth, depths)
                groups[group_id].by_numbers[_numbers_at(keys, depths)] = item
        return list(groups.values())

    def axes_in(self, group: LayerGroup[_Item], ndim: int) -> tuple[int | None, ...]:
        """Returns the axis of each of `group.stacks` in the stacked leaf, which has `ndim` axes.

        The axes are counted from the front. That of an unlisted number is unknown, and so None.
        In the example of rule 6, `layers/3/experts/w` gives `(0,)`: axis 1, less the split stack's.
        """
        full_axes = self._fully_stacked_axes(group, ndim + len(group.split_stacks))
        split_axes = [full_axes[stack] for stack in group.split_stacks]

        axes: list[int | None] = []
        for stack in group.stacks:
            if stack is None:
                axes.append(None)
                continue
            # The leaf lacks the axes of the stacks that stay split (rule 6).
            missing_before = [axis for axis in split_axes if axis < full_axes[stack]]
            axes.append(full_axes[stack] - len(missing_before))
        return tuple(axes)

    def _fully_stacked_axes(self, group: LayerGroup[_Item], full_ndim: int) -> dict[Path, int]:
        """Returns each listed stack's axis, in the fully stacked leaf of `full_ndim` axes."""
        axes = {}
        for stack in group.stacks + group.split_stacks:
            if stack is not None:
                axis = self.axes[stack]
                axes[stack] = axis + full_ndim if axis < 0 else axis

        if len(axes) == full_ndim:  # Each layer holds a scalar, so only the order counts (rule 7).
            in_order = sorted(axes.values())
            return {stack: in_order.index(axis) for stack, axis in axes.items()}
        return axes

    def _listed_numbers(self, keys: Path) -> Mapping[int, Path]:
        """Maps the depth of each number in a path to its stack, and skips unlisted numbers."""
        return {
            depth: stack for depth, stack in self.stacks_by_depth(keys).items() if stack is not None
        }

    def _stack_at(self, path: Path) -> Path | None:
        """Returns the stack that is listed at `path`, if need be in another collection (rule 4)."""
        if path in self.axes:
            return path
        bare_path = strip_collection(path)
        if bare_path in self._without_collection:
            return self._without_collection[bare_path]
        for pattern in self._patterns:
            if fnmatch.fnmatchcase("/".join(bare_path), "/".join(strip_collection(pattern))):
                return pattern
        return None


def check_stack_axes(
    keys: Path, shape: Shape, axes: Sequence[int | None], counts: Shape, remedy: str
) -> None:
    """Raises an error unless a stacked leaf has the expected number of layers on each stack's axis.

    Args:
        keys: The leaf's path.
        shape: The leaf's shape.
        axes: The axis of each stack, as `Stacks.axes_in` returns them. A None is skipped.
        counts: The number of layers that each stack has in the other layout.
        remedy: A sentence that ends the message if a number of layers differs.
    """
    for axis, count in zip(axes, counts, strict=True):
        if axis is None:
            continue
        if not 0 <= axis < len(shape) or axes.count(axis) > 1:
            raise ValueError(
                f"stacked gives {format_path(keys)} the axis {axis}, but its shape is {shape}. "
                "Pass the axis that scan runs over, and another for each stack that it lies in."
            )
        if shape[axis] != count:
            raise ValueError(
                f"{format_path(keys)} has the shape {shape}, so {shape[axis]} layers along axis "
                f"{axis}, but the other side has {count}. Check the axis in stacked. {remedy}"
            )


def _maps_names_to_axes(stacked: Unchecked) -> bool:
    """Returns whether `stacked` maps strings to integers. A bool does not count as one."""
    if not isinstance(stacked, Mapping):
        return False
    for name, axis in stacked.items():
        is_integer = isinstance(axis, numbers.Integral) and not isinstance(axis, bool)
        if not (isinstance(name, str) and is_integer):
            return False
    return True


def _empty_group(
    keys: Path, stack_at_depth: Mapping[int, Path | None], depths: Sequence[int]
) -> LayerGroup[_Item]:
    """Returns the group, without layers yet, that stacks a path over its numbers at `depths`."""
    split_stacks = []
    for depth, stack in stack_at_depth.items():
        if depth not in depths and stack is not None:
            split_stacks.append(stack)
    return LayerGroup(
        keys=_remove_numbers(keys, depths),
        stacks=tuple(stack_at_depth[depth] for depth in depths),
        split_stacks=tuple(split_stacks),
        by_numbers={},
    )


def _split_number(key: str) -> tuple[str, str]:
    """Returns a key's stem and digits: "layers_3" has both, "3" no stem, and "w" no digits."""
    stem, _, suffix = key.rpartition("_")  # Without an underscore, the whole key is the suffix.
    return (stem, suffix) if suffix.isdecimal() else (key, "")


def _numbers_at(keys: Path, depths: Sequence[int]) -> tuple[int, ...]:
    """Returns the numbers that the keys at `depths` end in."""
    split_keys = [_split_number(keys[depth]) for depth in depths]
    return tuple(int(digits) for _, digits in split_keys)


def _remove_numbers(keys: Path, depths: Sequence[int]) -> Path:
    """Removes the numbers at `depths`: both `layers/3/w` and `layers_3/w` become `layers/w`."""
    remaining = []
    for depth, key in enumerate(keys):
        if depth in depths:
            key, _ = _split_number(key)
        if key:
            remaining.append(key)
    return tuple(remaining)


def _number_positions(keys: Path, depths: Sequence[int]) -> tuple[int, ...]:
    """Returns, for each number at `depths`, how many keys of the stacked path come before it.

    That is 1 for both `layers/3/w` and `layers_3/w`, although their depths differ.
    """
    return tuple(len(_remove_numbers(keys[: depth + 1], depths)) for depth in depths)


def _nonempty_subsets(depths: list[int]) -> Iterator[tuple[int, ...]]:
    """Yields the subsets, smallest first: `[1, 3]` gives `(1,)`, `(3,)` and `(1, 3)`."""
    for size in range(1, len(depths) + 1):
        yield from itertools.combinations(depths, size)
