"""Which old leaves go into each new per-parameter leaf: by path, renamed, stacked or resized."""

import collections
import fnmatch
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from optax_ema._base import checks, layouts
from optax_ema._base.dtypes import bare, dtype_of, is_float, is_key
from optax_ema._base.trees import show, without_value
from optax_ema._base.types import Path, Unchecked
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
        self.renamed = _renamed(olds, rename)
        self._stacks = layouts.Stacks(stacked)
        self._resized = _resized(news, checks.patterns("resize", resize))
        # The path by which each leaf pairs. One that `rename` drops has none.
        self.keys: dict[StateLeaf, Path] = {}
        for leaf in (*news, *olds):
            if (keys := self.renamed.get(leaf, _split(leaf.path))) is not None:
                self.keys[leaf] = without_value(keys)
        self._check_stacks(
            *({self.keys[x] for x in side if x in self.keys} for side in (news, olds))
        )

    def sources(self, parts: list[ListedState], old_parts: list[ListedState]) -> Sources:
        sources: Sources = {}
        for field in parts[0].kind.fields or ("",):
            news, olds = (
                [
                    x
                    for part in side
                    for x in part.per_parameter
                    if x.field == field and x in self.keys
                ]
                for side in (parts, old_parts)
            )
            for new, source in self._candidates(news, olds):
                if fitted := self._fitted(new, source):
                    sources[new] = fitted
        return sources

    def _candidates(
        self, news: list[StateLeaf], olds: list[StateLeaf]
    ) -> Iterator[tuple[StateLeaf, Source]]:
        by_keys = collections.defaultdict[Path, list[StateLeaf]](list)
        for old in olds:
            by_keys[self.keys[old]].append(old)
        for keys, found in by_keys.items():
            by_keys[keys] = [old for old in found if old in self.renamed] or found

        for new in news:
            found = by_keys.get(self.keys[new], [])
            if len(found) > 1:  # Under optax.flatten, each label has a vector at the same path.
                found = [
                    x for x in found if (x.state.labels, x.path) == (new.state.labels, new.path)
                ]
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
        return layouts.checked_axis(keys, shape, axis, len(layers), _OTHER_LAYERS)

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
        is_comparable = axis is not None and len(shape) == len(other) > max(axis, -axis - 1)
        if is_comparable and new not in self._resized:
            remedy = "To keep the first layers, pass this path in resize."
            layouts.checked_axis(keys, shape, axis or 0, other[axis or 0], remedy)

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

    def _check_stacks(self, news: set[Path], olds: set[Path]) -> None:
        """Each path must lead to a stack and its layers, or to leaves that need no stacking."""
        stacks = self._stacks
        within = {
            layouts.inside_collection(path): (set[Path](), set[Path]()) for path in stacks.axes
        }
        paired = set[Path]()
        for side, (own, others) in enumerate(((news, olds), (olds, news)) if within else ()):
            for keys in own:
                stack, _ = stacks.as_layer(keys) or (keys, None)
                for path in layouts.prefixes_of(layouts.inside_collection(stack), within):
                    within[path][side].add(keys)
                    if stack != keys and stack in others:
                        paired.add(path)
        for path in stacks.axes:
            ours, theirs = within[inner := layouts.inside_collection(path)]
            if inner not in paired and not (ours and theirs and (ours <= theirs or theirs <= ours)):
                raise ValueError(
                    f"stacked has {show(path)}, which is no stack on one side with its layers on "
                    f"the other. The new paths include {_some(ours or news)}, and the old ones "
                    f"{_some(theirs or olds)}. Pass the path up to the layers' numbers, and use "
                    "rename where the two sides differ in it."
                )


def shape_of(leaf: StateLeaf) -> tuple[int, ...]:
    return np.shape(bare(leaf.value))  # A checkpoint may hold a key's bare data.


def are_alike(old: StateLeaf, new: StateLeaf) -> bool:
    """Whether both are real, both complex, or neither."""
    dtypes = dtype_of(old.value), dtype_of(new.value)
    is_complex = {jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes}
    return is_float(old.value) == is_float(new.value) and len(is_complex) == 1


def is_flattened(leaf: StateLeaf) -> bool:
    """Whether it may be the one vector that `optax.flatten` makes of all the parameters."""
    return bool(leaf.field) and not leaf.name and np.ndim(leaf.value) == 1


def _are_placeholders(*leaves: StateLeaf) -> bool:
    return all(leaf.state.kind.is_placeholder(leaf.value) for leaf in leaves)


def _split(name: Path) -> Path:
    return layouts.split("/".join(name))


def _some(paths: Iterable[Path]) -> list[str]:
    return sorted({"/".join(path) for path in paths})[:8]


def _renamed(leaves: list[StateLeaf], rename: Unchecked) -> dict[StateLeaf, Path | None]:
    """The new path of each old leaf that `rename` speaks of."""
    if rename is None:
        return {}
    names = {leaf: _split(leaf.name) for leaf in leaves if leaf.name}
    distinct = list(dict.fromkeys(names.values()))
    targets = (_by_function if callable(rename) else _by_prefixes)(distinct, rename)
    origins = dict[Path, Path]()
    for name, target in targets.items():
        if target is not None and origins.setdefault(target, name) != name:
            raise ValueError(
                f"rename sends both {show(origins[target])} and {show(name)} to {show(target)}. "
                "Keep one."
            )
    return {leaf: targets[name] for leaf, name in names.items() if name in targets}


def _by_function(names: list[Path], rename: Callable[[str], object]) -> dict[Path, Path | None]:
    targets: dict[Path, Path | None] = {}
    for name in names:
        target = rename("/".join(name))
        if not isinstance(target, str | None):
            raise TypeError(
                f"rename gave {target!r} for {show(name)}. Return the new path as text, or None to "
                "drop the leaf."
            )
        targets[name] = None if target is None else layouts.split(target)
    return targets


def _by_prefixes(names: list[Path], rename: Unchecked) -> dict[Path, Path | None]:
    if not isinstance(rename, Mapping) or not all(
        isinstance(text, str) for pair in rename.items() for text in pair
    ):
        raise TypeError(
            f'rename is {rename!r}. Pass a dict of paths, as {{"old/path": "new/path"}}, or a '
            "function of the old path."
        )
    prefixes = {layouts.split(old): layouts.split(new) for old, new in rename.items()}
    if unused := prefixes.keys() - {
        p for name in names for p in layouts.prefixes_of(name, prefixes)
    }:
        raise ValueError(
            f"rename has {_some(unused)}, with which no path in old_state starts. Use a prefix of "
            f"its paths, which include {_some(names)}. A state under optax.flatten has no paths."
        )
    return {name: new for name in names if (new := layouts.renamed(name, prefixes)) is not None}


def _resized(leaves: list[StateLeaf], patterns: tuple[str, ...]) -> set[StateLeaf]:
    @functools.cache
    def matches(name: Path) -> set[str]:
        texts = {"/".join(name), "/".join(layouts.inside_collection(name))}
        return {p for p in patterns if any(fnmatch.fnmatchcase(text, p) for text in texts)}

    named = [leaf for leaf in leaves if patterns and not is_flattened(leaf)]
    if unused := sorted(set(patterns).difference(*(matches(leaf.name) for leaf in named))):
        raise ValueError(
            f"resize has {unused}, which no path in opt_state matches. Pass a pattern for a "
            f'whole path, such as "embed/*". The paths include {_some(x.name for x in named)}.'
        )
    return {leaf for leaf in named if matches(leaf.name)}
