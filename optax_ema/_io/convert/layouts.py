"""How a tensor lies in a leaf, as far as their shapes show."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from optax_ema._common.sharding.tiles import without_axes
from optax_ema._common.types import Path, Shape
from optax_ema._io.convert.spelling import keys_of


class Layout(NamedTuple):
    axes: tuple[int, ...]  # Those of the leaf along which its layers are stacked.
    order: tuple[int, ...]  # The transposition from the tensor to one layer.
    shape: Shape  # That of one layer, in torch's layout.
    is_in_out: bool = False  # Then the tensor's second axis is its output axis.


@functools.lru_cache(1024)
def fitting(
    leaf: Shape,
    tensor: Shape,
    kind: str,
    counts: Shape,
    given: tuple[int | None, ...],
    is_part: bool,
    slack: int,
) -> list[Layout]:
    """The best layouts of a leaf that stacks `counts` tensors, along the axes that are `given`.

    `kind` may be "kernel" or "bias". The leaf may hold a part of each tensor's outputs, and may
    differ from it in `slack` further axes.
    """
    fits = collections.defaultdict[int, list[Layout]](list)
    for axes in itertools.permutations(range(len(leaf)), len(counts)):
        if all(
            leaf[a] == n and g in (a, None) for a, n, g in zip(axes, counts, given, strict=True)
        ):
            for layout in _layouts(axes, without_axes(leaf, axes), len(tensor), kind):
                free = [int(layout.is_in_out)] * is_part
                fits[differing(*(without_axes(x, free) for x in (layout.shape, tensor)))].append(
                    layout
                )
    return next((fits[misses] for misses in range(slack + 1) if fits[misses]), [])


def differing(a: Shape, b: Shape) -> int:
    return sum(x != y for x, y in zip(a, b, strict=True))


def _layouts(axes: tuple[int, ...], layer: Shape, ndim: int, kind: str) -> Iterator[Layout]:
    shapes = [layer] * (len(layer) == ndim)
    if (kind, ndim, len(layer)) in (("kernel", 2, 3), ("bias", 1, 2)):  # An axis is split in heads.
        shapes = [(*layer[:i], math.prod(layer[i : i + 2]), *layer[i + 2 :]) for i in range(ndim)]
    for shape in shapes:
        if is_kernel := kind == "kernel" and ndim > 1:
            yield Layout(axes, (*range(2, ndim), 1, 0), (shape[-1], shape[-2], *shape[:-2]))
        if not is_kernel or ndim == 2:
            yield Layout(axes, tuple(range(ndim)), shape, is_kernel)


def shown_by_bias(name: str, shapes: Mapping[str, Shape]) -> set[bool]:
    """Whether a matrix is `(in, out)`, if the length of its bias tells."""
    shape, bias = shapes[name], shapes.get(f"{name.removesuffix('weight')}bias")
    if len(shape) != 2 or shape[0] == shape[1]:
        return set()
    return {bool(axis) for axis in (0, 1) if bias == (shape[axis],)}


class Modules:
    """Whether the kernels of each torch module are `(in, out)`, from those whose shapes tell."""

    def __init__(self, known: Mapping[str, set[bool]], is_complete: bool) -> None:
        self._own, self._below = (collections.defaultdict[Path, set[bool]](set) for _ in range(2))
        self._is_complete = is_complete  # If so, `in_out` names those that could be doubted.
        for name, ways in known.items():
            module = keys_of(name)[:-2]
            self._own[module] |= ways
            for length in range(len(module) + 1):
                self._below[module[:length]] |= ways

    def is_in_out(self, name: str) -> bool:
        """For a kernel that fits either way."""
        module = keys_of(name)[:-2]
        if len(own := self._own[module]) == 1:
            return True in own
        around = (self._below[module[:length]] for length in range(len(module), -1, -1))
        if True in next(filter(None, around), ()) and not self._is_complete:
            raise ValueError(
                f"{name!r} fits its kernel both transposed and not, and the other kernels of its "
                "module do not tell which is right. Pass by_name an in_out= that names all the "
                "tensors that are already (in, out). The others are then transposed."
            )
        return False
