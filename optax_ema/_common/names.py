"""One model's paths in another layout: renamed, or with its layers in a stack."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from optax_ema._common.trees import format_path, is_under
from optax_ema._common.types import Path, Shape, Unchecked

_Item = TypeVar("_Item")


def split_path(name: str) -> Path:
    return tuple(key for key in name.split("/") if key)


def strip_collection(keys: Path) -> Path:
    """The path below Linen's `params` or `batch_stats`."""
    return tuple(itertools.dropwhile(("params", "batch_stats").__contains__, keys))


def matching_prefixes(keys: Path, prefixes: Mapping[Path, object]) -> list[Path]:
    """Those that the path starts with, the longest first."""
    return [keys[:n] for n in range(len(keys), -1, -1) if keys[:n] in prefixes]


class Rename:
    """The argument `rename`: a dict of prefixes, or a function of the name.

    Either gives a path, None to leave the name out or, if it `may_fuse`, a tuple of paths.
    """

    def __init__(
        self, rename: Unchecked, split: Callable[[str], Path] = split_path, may_fuse: bool = False
    ) -> None:
        self._split, self._may_fuse = split, may_fuse
        self._function = rename if callable(rename) else None
        pairs = {} if rename is None or callable(rename) else rename
        if not (isinstance(pairs, Mapping) and all(isinstance(old, str) for old in pairs)):
            raise TypeError(
                f'rename is {rename!r}. Pass a dict of prefixes, as {{"old/path": "new/path"}}, '
                "or a function of the name."
            )
        self.prefixes = {split(old): self._paths(old, new) for old, new in pairs.items()}

    def applies_to(self, name: str) -> bool:
        return self._function is not None or is_under(self._split(name), self.prefixes)

    def __call__(self, name: str, inner: Mapping[Path, object] | None = None) -> list[Path]:
        """The new paths. The longest prefix counts, and those in `inner` count further on too."""
        if self._function is not None:
            return self._paths(name, self._function(name))
        return self._replaced(self._split(name), self.prefixes, inner or {})

    def _replaced(
        self, keys: Path, first: Mapping[Path, object], inner: Mapping[Path, object]
    ) -> list[Path]:
        if not (keys and first):
            return [keys]
        old, *_ = *(olds := matching_prefixes(keys, first)), keys[:1]
        rests = self._replaced(keys[len(old) :], inner, inner)
        return [new + rest for new in (self.prefixes[old] if olds else [old]) for rest in rests]

    def _paths(self, old: str, new: Unchecked) -> list[Path]:
        names = new if self._may_fuse and isinstance(new, tuple | list) else [new]
        if new is not None and not all(isinstance(name, str) for name in names):
            raise TypeError(
                f"rename gave {new!r} for {old!r}. Give the new path as text, or None to leave "
                "it out."
            )
        return [] if new is None else list(map(self._split, names))


class LayerGroup(NamedTuple, Generic[_Item]):
    """The numbered layers that would make the leaf at `keys`. Each has a number for each stack."""

    keys: Path
    stacks: tuple[Path | None, ...]  # Their paths in `stacked`, if it has them, outermost first.
    split_stacks: tuple[
        Path, ...
    ]  # Further stacks in `stacked`, of which the leaf is itself a layer.
    by_numbers: dict[tuple[int, ...], _Item]

    @property
    def layers(self) -> list[_Item]:
        return [self.by_numbers[numbers] for numbers in sorted(self.by_numbers)]

    @property
    def counts(self) -> Shape:
        return tuple(len(set(each)) for each in zip(*self.by_numbers, strict=True))

    @property
    def is_ragged(self) -> bool:
        return math.prod(self.counts) != len(self.by_numbers)


class Stacks:
    """The argument `stacked`: the paths of the stacks of layers, and the axis of each.

    The path of an inner stack has no number of an outer one, and its axis is that of a leaf in
    which both are stacked.
    """

    def __init__(self, stacked: Unchecked) -> None:
        stacked = {} if stacked is None else stacked
        if not isinstance(stacked, Mapping) or not all(map(_is_path_and_axis, stacked.items())):
            raise TypeError(
                f"stacked is {stacked!r}. Pass a dict from the path of each stack to the axis that "
                'scan runs over, as {"model/layers": 0}.'
            )
        self.axes = {split_path(name): int(axis) for name, axis in stacked.items()}
        # An optimizer's leaves lie in no collection, and go by `params`, which sorts last.
        self._paths = {strip_collection(path): path for path in sorted(self.axes)}

    def numbered(self, keys: Path) -> dict[int, Path | None]:
        """Where a path has a number, as `layers/3` or `layers_3`, and the stack that it is of."""
        found, plain = dict[int, Path | None](), Path()
        for depth, key in enumerate(keys):
            stem, _, number = key.rpartition("_")
            if number.isdecimal():
                stack = self._listed(plain + split_path(stem))
                found[depth] = None if stack in found.values() else stack
            plain += (key,) if found.get(depth) is None else split_path(stem)
        return found

    def stacked_path(self, keys: Path) -> Path:
        """The path that a leaf has, or would have, in its stack."""
        return _without(keys, [d for d, s in self.numbered(keys).items() if s is not None])

    def containing(self, keys: Path) -> tuple[Path, ...]:
        """The stacks that a leaf lies in, as a whole or as a layer."""
        plain = self.stacked_path(keys)
        stacks = (self._listed(plain[:length]) for length in range(len(plain) + 1))
        return tuple(dict.fromkeys(stack for stack in stacks if stack is not None))

    def layer_groups(
        self, items: Iterable[tuple[Path, _Item]], unlisted: bool = False
    ) -> list[LayerGroup[_Item]]:
        """Each way to stack the items. If `unlisted`, any number in a path may count layers."""
        runs: dict[tuple[Path, tuple[int, ...]], LayerGroup[_Item]] = {}
        for keys, item in items if self.axes or unlisted else ():
            found = {d: s for d, s in self.numbered(keys).items() if unlisted or s is not None}
            for depths in _subsets(list(found)):
                apart = tuple(s for d, s in found.items() if d not in depths and s is not None)
                run = LayerGroup[_Item](
                    _without(keys, depths), tuple(map(found.get, depths)), apart, {}
                )
                numbers = tuple(int(keys[depth].rpartition("_")[2]) for depth in depths)
                places = tuple(len(_without(keys[: d + 1], depths)) for d in depths)
                runs.setdefault((run.keys, places), run).by_numbers[numbers] = item
        return list(runs.values())

    def axes_in(self, run: LayerGroup[_Item], ndim: int) -> tuple[int | None, ...]:
        """The axis of each of a run's stacks in its leaf, counted from the front."""
        whole = {s: self.axes[s] for s in (*run.stacks, *run.split_stacks) if s is not None}
        whole = {s: axis + (ndim + len(run.split_stacks)) * (axis < 0) for s, axis in whole.items()}
        # A scalar of each layer, or its random stream, has no axes but those of the stacks.
        if ndim + len(run.split_stacks) == len(whole):
            whole = {s: sorted(whole.values()).index(axis) for s, axis in whole.items()}
        return tuple(
            None
            if s is None
            else whole[s] - sum(whole[other] < whole[s] for other in run.split_stacks)
            for s in run.stacks
        )

    def _listed(self, path: Path) -> Path | None:
        return path if path in self.axes else self._paths.get(strip_collection(path))


def check_stack_axes(
    keys: Path, shape: Shape, axes: Sequence[int | None], counts: Shape, remedy: str
) -> None:
    """The leaf must hold that many layers along each axis that is given."""
    for axis, layers in ((a, n) for a, n in zip(axes, counts, strict=True) if a is not None):
        if not 0 <= axis < len(shape) or axes.count(axis) > 1:
            raise ValueError(
                f"stacked gives {format_path(keys)} the axis {axis}, but its shape is {shape}. Pass the "
                "axis that scan runs over, and another for each stack that it lies in."
            )
        if shape[axis] != layers:
            raise ValueError(
                f"{format_path(keys)} has the shape {shape}, so {shape[axis]} layers along axis {axis}, "
                f"but the other side has {layers}. Check the axis in stacked. {remedy}"
            )


def _without(keys: Path, depths: Sequence[int]) -> Path:
    """The path less its numbers at those depths."""
    stems = (key.rpartition("_")[0] if depth in depths else key for depth, key in enumerate(keys))
    return tuple(filter(None, stems))


def _subsets(items: list[int]) -> Iterator[tuple[int, ...]]:
    for size in range(1, len(items) + 1):
        yield from itertools.combinations(items, size)


def _is_path_and_axis(item: tuple[Unchecked, Unchecked]) -> bool:
    name, axis = item
    return (
        isinstance(name, str) and isinstance(axis, numbers.Integral) and not isinstance(axis, bool)
    )
