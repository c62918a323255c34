"""One model's paths in another layout: renamed, or with its layers in a stack."""

import collections
import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from optax_ema._base.trees import is_under, show
from optax_ema._base.types import Path, Unchecked

_Item = TypeVar("_Item")


def split(name: str) -> Path:
    return tuple(key for key in name.split("/") if key)


def inside_collection(keys: Path) -> Path:
    """The path below Linen's `params` or `batch_stats`."""
    return tuple(itertools.dropwhile(("params", "batch_stats").__contains__, keys))


def prefixes_of(keys: Path, prefixes: Mapping[Path, object]) -> list[Path]:
    """Those that the path starts with, the longest first."""
    return [keys[:n] for n in range(len(keys), -1, -1) if keys[:n] in prefixes]


class Rename:
    """The argument `rename`: a dict of prefixes, or a function of the name."""

    def __init__(self, rename: Unchecked, split: Callable[[str], Path] = split) -> None:
        self._split, self._function = split, rename if callable(rename) else None
        pairs = {} if rename is None or callable(rename) else rename
        is_dict = isinstance(pairs, Mapping)
        if not (is_dict and all(isinstance(text, str) for text in (*pairs, *pairs.values()))):
            raise TypeError(
                f'rename is {rename!r}. Pass a dict of prefixes, as {{"old/path": "new/path"}}, '
                "or a function of the name."
            )
        self.prefixes = {split(old): split(new) for old, new in pairs.items()}

    def speaks_of(self, name: str) -> bool:
        return self._function is not None or is_under(self._split(name), self.prefixes)

    def __call__(self, name: str) -> Path | None:
        """The new path, or None to leave it out. Of several prefixes, the longest counts."""
        if self._function is None:
            keys = self._split(name)
            olds = prefixes_of(keys, self.prefixes)
            return self.prefixes[olds[0]] + keys[len(olds[0]) :] if olds else keys
        if not isinstance(new := self._function(name), str | None):
            raise TypeError(
                f"rename gave {new!r} for {name!r}. Return the new path as text, or None to leave "
                "it out."
            )
        return None if new is None else self._split(new)


class Stacks:
    """The argument `stacked`: the paths of the stacks of layers, and the axis of each."""

    def __init__(self, stacked: Unchecked) -> None:
        stacked = {} if stacked is None else stacked
        if not isinstance(stacked, Mapping) or not all(map(_is_path_and_axis, stacked.items())):
            raise TypeError(
                f"stacked is {stacked!r}. Pass a dict from the path of each stack to the axis that "
                'scan runs over, as {"model/layers": 0}.'
            )
        self.axes = {split(name): int(axis) for name, axis in stacked.items()}
        # An optimizer's leaves lie in no collection, and go by `params`, which sorts last.
        self._paths = {inside_collection(path): path for path in sorted(self.axes)}
        for inner in self._paths:
            if outer := prefixes_of(inner, self._paths)[1:]:
                raise ValueError(
                    f"stacked has {show(inner)} inside {show(outer[0])}, and a leaf can be "
                    "stacked only once at a time. Pass one of them."
                )

    def path_above(self, keys: Path) -> Path | None:
        """The stack that a leaf lies in, if any."""
        within = (self._paths[p] for p in prefixes_of(inside_collection(keys), self._paths))
        return next(itertools.chain(prefixes_of(keys, self.axes), within), None)

    def as_layer(self, keys: Path) -> tuple[Path, int] | None:
        """For `layers/3/w` or `layers_3/w`, the stack's leaf `layers/w` and the number 3."""
        for depth, key in enumerate(keys if self.axes else ()):
            stem, _, number = key.rpartition("_")
            stack = keys[:depth] + split(stem)
            if number.isdecimal() and inside_collection(stack) in self._paths:
                return stack + keys[depth + 1 :], int(number)
        return None

    def layers_in(self, items: Iterable[tuple[Path, _Item]]) -> dict[Path, list[_Item]]:
        """For each leaf that a stack would have, its layers in the order of their numbers."""
        layers = collections.defaultdict[Path, list[tuple[int, _Item]]](list)
        for keys, item in items:
            if layer := self.as_layer(keys):
                layers[layer[0]].append((layer[1], item))
        return {
            keys: [item for _, item in sorted(each, key=lambda pair: pair[0])]
            for keys, each in layers.items()
        }

    def axis(self, keys: Path) -> int:
        return self.axes[self.path_above(keys) or ()]


def checked_axis(keys: Path, shape: tuple[int, ...], axis: int, layers: int, remedy: str) -> int:
    """The axis, counted from the front, along which a leaf holds that many layers."""
    if len(shape) == 1:  # A scalar of each layer, or its random stream, has no other.
        axis = 0
    if not -len(shape) <= axis < len(shape):
        raise ValueError(
            f"stacked gives {show(keys)} the axis {axis}, but its shape is {shape}. Pass the axis "
            "that scan runs over."
        )
    if shape[axis] != layers:
        raise ValueError(
            f"{show(keys)} has the shape {shape}, so {shape[axis]} layers along axis {axis}, but "
            f"the other side has {layers}. Check the axis in stacked. {remedy}"
        )
    return axis % len(shape)


def _is_path_and_axis(item: tuple[Unchecked, Unchecked]) -> bool:
    name, axis = item
    return (
        isinstance(name, str) and isinstance(axis, numbers.Integral) and not isinstance(axis, bool)
    )
