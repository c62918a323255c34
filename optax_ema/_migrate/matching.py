"""Which old leaves go into each new per-parameter leaf: by path, renamed, stacked or resized."""

import collections
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from optax_ema._base.dtypes import bare, dtype_of, is_float, is_key
from optax_ema._base.trees import show, without_value
from optax_ema._base.types import Path, Unchecked
from optax_ema._migrate import arguments
from optax_ema._names import Stacks, checked_axis
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, ListedState, StateLeaf

_OTHER_LAYERS = "To add, remove or freeze layers as well, do that in a migration of its own."


class Source(NamedTuple):
    """The old leaves that a new one stands for.

    With no `axis`, the first gives its value. With one, the new leaf is their stack along it or,
    given a `layer`, that layer of their only one.
    """

    leaves: list[StateLeaf]
    axis: int | None = None
    layer: int | None = None
    has_grown: bool = False
    has_shrunk: bool = False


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
    ) -> None:
        news, olds = ([x for x in side.leaves if x.is_per_parameter] for side in (new, old))
        self.renamed = arguments.renamed(olds, rename)
        self._resized = arguments.resized(news, resize)
        self._stacks = Stacks(stacked)
        # The path by which each leaf pairs. One that `rename` drops has none.
        paths = {x: self.renamed.get(x, arguments.split_keys(x.path)) for x in (*news, *olds)}
        self.keys = {leaf: without_value(path) for leaf, path in paths.items() if path is not None}
        sides = ({self.keys[x] for x in side if x in self.keys} for side in (news, olds))
        arguments.check_stacks(self._stacks, *sides)

    def sources(self, parts: list[ListedState], old_parts: list[ListedState]) -> Sources:
        by_field = collections.defaultdict[str, tuple[_Listed, _Listed]](lambda: ([], []))
        for side, states in enumerate((parts, old_parts)):
            for leaf in (x for state in states for x in state.per_parameter if x in self.keys):
                by_field[leaf.field][side].append(leaf)
        pairs = (pair for sides in by_field.values() for pair in self._candidates(*sides))
        return {new: fitted for new, source in pairs if (fitted := self._fitted(new, source))}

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
        for keys, layers in self._stacks.layers_in(olds.items()).items():
            if (stack := news.get(keys)) and _are_placeholders(stack, *layers):
                yield stack, Source(layers)
            elif stack and (axis := self._axis(stack, layers)) is not None:
                yield stack, Source(layers, axis)
        for keys, layers in self._stacks.layers_in(news.items()).items():
            if (stack := olds.get(keys)) and _are_placeholders(stack, *layers):
                yield from ((new, Source([stack])) for new in layers)
            elif stack and (axis := self._axis(stack, layers)) is not None:
                yield from ((new, Source([stack], axis, i)) for i, new in enumerate(layers))

    def _axis(self, stack: StateLeaf, layers: list[StateLeaf]) -> int | None:
        """None for a statistic that spans its leaf, and so is no stack of the layers' own."""
        keys, shape = self.keys[stack], shape_of(stack)
        axis = self._given_axis(stack, layers[0])
        if axis is None or len(shape) != len(shape_of(layers[0])) + 1:
            return None
        if len(shapes := set(map(shape_of, layers))) > 1:
            raise ValueError(
                f"The layers of {show(keys)} have the shapes {sorted(shapes)}, so they make no "
                "stack. Use rename to move the odd ones from under the path in stacked."
            )
        return checked_axis(keys, shape, axis, len(layers), _OTHER_LAYERS)

    def _given_axis(self, stack: StateLeaf, other: StateLeaf) -> int | None:
        if is_key(stack.value) or is_key(other.value):
            return 0
        axis = self._stacks.axis(self.keys[stack])
        if stack.role is Role.FACTOR and axis:  # Its shape does not show which axis it has lost.
            return None
        return axis + (stack.role is Role.HISTORY and axis >= 0)

    def _check_depth(self, new: StateLeaf, old: StateLeaf) -> None:
        """Where both sides are stacked, only `resize` may change the number of layers."""
        keys = self.keys[new]
        if self._stacks.path_above(keys) is None or self._stacks.as_layer(keys):
            return
        shape, other, axis = shape_of(new), shape_of(old), self._given_axis(new, old)
        if axis is None or new in self._resized:
            return
        if len(shape) == len(other) and -len(shape) <= axis < len(shape):
            remedy = "To keep the first layers, pass this path in resize."
            checked_axis(keys, shape, axis, other[axis], remedy)

    def _fitted(self, new: StateLeaf, source: Source) -> Source | None:
        if not all(are_alike(old, new) for old in source.leaves):
            return None
        shape, wanted = list(shape_of(source.leaves[0])), list(shape_of(new))
        if source.axis is not None and source.layer is None:
            shape.insert(source.axis, len(source.leaves))
        elif source.axis is not None:
            del shape[source.axis]
        if shape == wanted:
            return source
        if new not in self._resized or len(shape) != len(wanted):
            return None
        growth = np.subtract(wanted, shape)
        return source._replace(has_grown=any(growth > 0), has_shrunk=any(growth < 0))


def shape_of(leaf: StateLeaf) -> tuple[int, ...]:
    return np.shape(bare(leaf.value))  # A checkpoint may hold a key's bare data.


def are_alike(old: StateLeaf, new: StateLeaf) -> bool:
    """Whether both are real, both complex, or neither."""
    dtypes = dtype_of(old.value), dtype_of(new.value)
    is_complex = {jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes}
    return is_float(old.value) == is_float(new.value) and len(is_complex) == 1


def _are_placeholders(*leaves: StateLeaf) -> bool:
    return all(leaf.state.kind.is_placeholder(leaf.value) for leaf in leaves)
