"""Which old leaves go into each new per-parameter leaf: by path, renamed, stacked or resized."""

import collections
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from optax_ema._common import checks
from optax_ema._common.dtypes import dtype_of, is_float, is_key, key_data_or_leaf
from optax_ema._common.names import LayerGroup, Rename, Stacks, check_stack_axes
from optax_ema._common.sharding.tiles import Layer, with_axes, without_axes
from optax_ema._common.trees import format_path, strip_value_keys
from optax_ema._common.types import Path, Shape, Unchecked
from optax_ema._migrate import arguments, factors
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, ListedState, StateLeaf

_OTHER_LAYERS = "To add, remove or freeze layers as well, do that in a migration of its own."


class Source(NamedTuple):
    """The old leaves that a new one stands for.

    With no `axes`, the first gives its value. With them, the new leaf is their stack, of `counts`
    layers along each axis. Or, given its `numbers`, it is that layer of their only one.
    """

    leaves: list[StateLeaf]
    axes: tuple[int, ...] = ()
    counts: Shape = ()
    numbers: tuple[int, ...] = ()
    has_grown: bool = False
    has_shrunk: bool = False

    @property
    def layer(self) -> Layer:
        return dict(zip(self.axes, self.numbers, strict=False))


Sources: TypeAlias = dict[StateLeaf, Source]
_Listed: TypeAlias = list[StateLeaf]
_ByKeys: TypeAlias = dict[Path, StateLeaf]


class Matching:
    def __init__(
        self,
        new: Inventory,
        old: Inventory,
        rename: Unchecked,
        stacked: Unchecked,
        resize: Unchecked,
        drop: Unchecked,
    ) -> None:
        self._rename, self._stacks = Rename(rename), Stacks(stacked)
        news, olds = ([x for x in side.leaves if x.is_per_parameter] for side in (new, old))
        self.renamed = arguments.renamed(olds, self._rename)
        self._resized = arguments.resized(news, resize)
        # The path by which each leaf pairs. One that `rename` drops has none.
        paths = {x: self.renamed.get(x, arguments.split_keys(x.path)) for x in (*news, *olds)}
        self.keys = {
            leaf: strip_value_keys(path) for leaf, path in paths.items() if path is not None
        }
        sides = ({self.keys[x] for x in side if x in self.keys} for side in (news, olds))
        arguments.check_stacks(self._stacks, *sides)

        # A function may mean to move leaves of which a flattened state has no paths to show it.
        moves = [path != arguments.split_keys(x.name) for x, path in self.renamed.items()]
        self.may_reorder = any(moves) or (callable(rename) and not moves)
        resized = {self.keys[leaf] for leaf in self._resized}
        # The old leaves that may be left behind, and those of which a part may be.
        named = (arguments.matched(olds, pattern) for pattern in checks.glob_patterns("drop", drop))
        self.droppable = {x for x in olds if x not in self.keys}.union(*named)
        self.excused = self.droppable | {x for x in olds if self.keys.get(x) in resized}
        is_odd = any(x.role in (Role.FACTOR, Role.HISTORY) for x in (*news, *olds))
        self._sides = list(map(factors.shapes_in, (new, old))) if is_odd and resized else []
        self._has_same_shapes = not (is_odd or resized or self._stacks.axes)

    def moved(self, path: Path) -> list[Path]:
        """An old path after `rename`, unless that drops it."""
        return self._rename("/".join(path)) if path else [path]

    def parameters(self, leaves: Iterable[StateLeaf]) -> set[Hashable]:
        """What tells the parameters of these leaves from others, on either side."""
        kept = {leaf: self.keys[leaf] for leaf in leaves if leaf in self.keys}
        if self._has_same_shapes:
            return {(keys, shape_of(leaf)) for leaf, keys in kept.items()}
        return set(map(self._stacks.stacked_path, kept.values()))

    def sources(self, parts: list[ListedState], old_parts: list[ListedState]) -> Sources:
        by_field = collections.defaultdict[str, tuple[_Listed, _Listed]](lambda: ([], []))
        resized = {self.keys[x]: x for s in parts for x in s.moments if self._is_resized_factor(x)}
        for side, states in enumerate((parts, old_parts)):
            for leaf in (x for state in states for x in state.per_parameter if x in self.keys):
                field, new = leaf.field, side and resized.get(self.keys[leaf])
                if new and leaf.role is Role.FACTOR and factors.are_swapped(new, leaf, self._sides):
                    (field,) = set(leaf.state.kind.with_role(Role.FACTOR)) - {field}
                by_field[field][side].append(leaf)
        pairs = (pair for sides in by_field.values() for pair in self._candidates(*sides))
        return {new: fitted for new, source in pairs if (fitted := self._fitted(new, source))}

    def _is_resized_factor(self, leaf: StateLeaf) -> bool:
        return leaf.role is Role.FACTOR and leaf in self._resized

    def _candidates(self, news: _Listed, olds: _Listed) -> Iterator[tuple[StateLeaf, Source]]:
        by_keys = collections.defaultdict[Path, list[StateLeaf]](list)
        for old in olds:
            by_keys[self.keys[old]].append(old)
        for keys, found in by_keys.items():
            by_keys[keys] = [old for old in found if old in self.renamed] or found

        for new in news:
            found = by_keys.get(self.keys[new], [])
            if len(found) > 1:  # Under optax.flatten, each label has a vector at the same path.
                found = [x for x in found if x.state.labels == new.state.labels]
                found = [x for x in found if x.path == new.path]
            if len(found) == 1:
                self._check_depth(new, found[0])
                yield new, Source(found)

        # A layer that has its own path on both sides is no part of the stack.
        taken = {self.keys[new] for new in news} & by_keys.keys()
        yield from self._through_stacks(
            {self.keys[new]: new for new in news if self.keys[new] not in taken},
            {keys: found[0] for keys, found in by_keys.items() if keys not in taken},
        )

    def _through_stacks(self, news: _ByKeys, olds: _ByKeys) -> Iterator[tuple[StateLeaf, Source]]:
        for run in self._stacks.layer_groups(olds.items()):
            if (stack := news.get(run.keys)) and _are_placeholders(stack, *run.layers):
                yield stack, Source(run.layers)
            elif stack and (axes := self._axes(stack, run)):
                yield stack, Source(run.layers, axes, run.counts)
        for run in self._stacks.layer_groups(news.items()):
            if (stack := olds.get(run.keys)) and _are_placeholders(stack, *run.layers):
                yield from ((new, Source([stack])) for new in run.layers)
            elif stack and (axes := self._axes(stack, run)):
                for new, numbers in zip(run.layers, np.ndindex(run.counts), strict=True):
                    yield new, Source([stack], axes, numbers=numbers)

    def _axes(self, stack: StateLeaf, run: LayerGroup[StateLeaf]) -> tuple[int, ...]:
        """There are none for a statistic that spans its leaf, and so is no stack of the layers'."""
        shape, first = shape_of(stack), run.layers[0]
        axes = self._given_axes(stack, first, run)
        if not axes or len(shape) != len(shape_of(first)) + len(axes):
            return ()
        if len(shapes := set(map(shape_of, run.layers))) > 1 or run.is_ragged:
            raise ValueError(
                f"The {len(run.layers)} layers of {format_path(run.keys)} have the shapes "
                f"{sorted(shapes)}, and make no whole stack. Use rename to move the odd ones from "
                "under the path in stacked."
            )
        check_stack_axes(run.keys, shape, axes, run.counts, _OTHER_LAYERS)
        return axes

    def _given_axes(
        self, stack: StateLeaf, other: StateLeaf, run: LayerGroup[StateLeaf]
    ) -> tuple[int, ...]:
        # A history has a further axis in front, and a key's data have one at the end.
        shift, is_keys = stack.role is Role.HISTORY, is_key(stack.value) or is_key(other.value)
        given = self._stacks.axes_in(run, len(shape_of(stack)) - shift - is_keys)
        axes = tuple(axis + shift for axis in given if axis is not None)
        # A factor's shape does not show which axis it has lost, unless the stacks come first.
        is_first = all(
            0 <= self._stacks.axes[s] < len(self._stacks.containing(run.keys))
            for s in run.stacks
            if s is not None
        )
        return () if stack.role is Role.FACTOR and not is_first else axes

    def _check_depth(self, new: StateLeaf, old: StateLeaf) -> None:
        """Where both sides are stacked, only `resize` may change the number of layers."""
        keys, shape, other = self.keys[new], shape_of(new), shape_of(old)
        if not self._stacks.axes or new in self._resized or len(shape) != len(other):
            return
        apart = tuple(s for s in self._stacks.numbered(keys).values() if s is not None)
        run = LayerGroup[StateLeaf](
            keys, tuple(s for s in self._stacks.containing(keys) if s not in apart), apart, {}
        )
        axes = [axis for axis in self._given_axes(new, old, run) if 0 <= axis < len(shape)]
        remedy = "To keep the first layers, pass this path in resize."
        check_stack_axes(keys, shape, axes, tuple(other[axis] for axis in axes), remedy)

    def _fitted(self, new: StateLeaf, source: Source) -> Source | None:
        if not all(are_alike(old, new) for old in source.leaves):
            return None
        layers = dict(zip(source.axes, source.counts, strict=False))
        shape = with_axes(without_axes(shape_of(source.leaves[0]), source.layer), layers)
        wanted = shape_of(new)
        if shape == wanted:
            return source
        if new not in self._resized or len(shape) != len(wanted):
            return None
        if new.role is Role.FACTOR and (source.axes or (1,) in (shape, wanted)):
            return None  # It may be of another axis, or a placeholder.
        growth = np.subtract(wanted, shape)
        return source._replace(has_grown=any(growth > 0), has_shrunk=any(growth < 0))


def shape_of(leaf: StateLeaf) -> Shape:
    return np.shape(key_data_or_leaf(leaf.value))  # A checkpoint may hold a key's bare data.


def are_alike(old: StateLeaf, new: StateLeaf) -> bool:
    """Whether both are real, both complex, or neither."""
    dtypes = dtype_of(old.value), dtype_of(new.value)
    is_complex = {jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes}
    is_nadam = {leaf.state.kind.name.startswith("NAdam") for leaf in (old, new)}
    if True in is_complex and len(is_nadam) > 1:  # Adam has one second moment for both parts.
        return False
    return is_float(old.value) == is_float(new.value) and len(is_complex) == 1


def _are_placeholders(*leaves: StateLeaf) -> bool:
    return all(leaf.state.kind.is_placeholder(leaf.value) for leaf in leaves)
