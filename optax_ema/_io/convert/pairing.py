"""The record of where each tensor lies in each leaf, which serves both directions."""

import collections
import dataclasses
import functools
import math
from collections.abc import Container, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from optax_ema._common.sharding import tiles
from optax_ema._common.sharding.gathering import gather_layer
from optax_ema._common.sharding.tiles import Bounds, Layer, Tile
from optax_ema._common.trees import format_path
from optax_ema._common.types import DType, Leaf, Path, Shape
from optax_ema._io.convert import casts, through
from optax_ema._io.convert.layouts import Layout
from optax_ema._io.convert.through import Function, TensorTransform

Tensors: TypeAlias = Mapping[str, np.ndarray]

_SLAB = 2**18  # Elements.


class Piece(NamedTuple):
    """A tensor, or a part of a fused one, as a leaf or as one layer of it."""

    name: str
    path: Path
    layer: Layer
    layout: Layout
    start: int  # Along the tensor's output axis.


@dataclasses.dataclass(frozen=True)
class TensorPairing:
    leaves: dict[Path, Leaf]  # The shapes and dtypes of the leaves.
    shapes: dict[str, Shape]  # Those of the tensors of the wanted leaves, after `through`.
    pieces: list[Piece]
    passages: dict[str, list[TensorTransform]]
    sent: dict[str, set[Path]]  # Each tensor's leaves, wanted or not.
    unused: list[str]  # The tensors without a leaf, but for buffers and the excused.
    ignored: set[str]  # By `ignore` or by `rename`.
    guessed: list[str]  # The tensors that are taken as `(in, out)` for their own shape alone.

    @functools.cached_property
    def pieces_of(self) -> dict[Path | str, list[Piece]]:
        """By the path of their leaf, and by the name of their tensor."""
        found = collections.defaultdict[Path | str, list[Piece]](list)
        for piece in self.pieces:
            found[piece.path].append(piece)
            found[piece.name].append(piece)
        return dict(found)

    def for_moments(self, trained: Container[str]) -> "TensorPairing":
        effect = functools.cache(TensorTransform.effect)
        passages = {
            name: through.for_moments(name, {p: effect(p) for p in each}, name in trained)
            for name, each in self.passages.items()
        }
        return dataclasses.replace(self, passages=passages)

    def inward(self, name: str, tensor: np.ndarray) -> np.ndarray:
        """The tensor after `through`, which is checked on it."""
        for passage in self.passages.get(name, ()):
            tensor = passage.inward(name, tensor)
        return tensor

    def check_transforms(self, tensors: Tensors) -> None:
        for name in self.passages:
            self.inward(name, tensors[name])

    def blocks(
        self, path: Path, tensors: Tensors, boxes: list[Bounds], dtype: DType
    ) -> dict[Bounds, np.ndarray]:
        """The blocks of a leaf within the boxes. It asks for one tensor at a time."""
        blocks = {box: tiles.assemble_block(box, (), dtype) for box in boxes}
        for piece in self.pieces_of[path]:
            if wanted := [box for box in boxes if tiles.has_layer(box, piece.layer)]:
                x = tensors[piece.name]
                casts.check_not_quantized(piece.name, x.dtype, self.leaves[path].dtype)
                x = self._view(piece, self.inward(piece.name, x))
                casts.check_values(piece.name, x, dtype)
                for box in wanted:
                    tiles.paste(tiles.as_layer(tiles.tiles_of(x)[0], piece.layer), blocks[box], box)
        return blocks

    def leaf(self, path: Path, tensors: Tensors) -> np.ndarray:
        """A whole leaf, in a dtype that loses nothing of its tensors."""
        names = (piece.name for piece in self.pieces_of[path])
        dtype = casts.common_dtype(self._dtype(name, tensors[name].dtype) for name in names)
        boxes = tiles.local_bounds(self.leaves[path].shape, None)
        return self.blocks(path, tensors, boxes, dtype)[boxes[0]]

    def tensor(
        self, name: str, leaves: Mapping[Path, Leaf], cast: Function = np.asarray
    ) -> np.ndarray:
        """A tensor from its leaves, which may be a view of one. `cast` gets its rows in order."""
        pieces, shape = self.pieces_of[name], self.shapes[name]
        if lacking := [piece.path for piece in pieces if piece.path not in leaves]:
            raise ValueError(
                f"The tree lacks {format_path(lacking[0])}, a part of {name!r}. Pass it too."
            )
        (_, path, layer, layout, _), *others = pieces
        dtype = casts.common_dtype(getattr(leaves[piece.path], "dtype", float) for piece in pieces)
        has_heads = np.ndim(leaves[path]) - len(layer) != len(shape)
        if others or has_heads or self.passages.get(name) or math.prod(shape) <= _SLAB:
            result = np.empty(shape, dtype)
            for piece in pieces:
                view = self._view(piece, result)
                for tile in gather_layer(leaves[piece.path], piece.layer):
                    tiles.paste(tile, view, *tiles.local_bounds(view.shape, None))
            for passage in reversed(self.passages.get(name, ())):
                result = passage.outward(result)
            return cast(result)
        return _by_rows(gather_layer(leaves[path], layer), layout, dtype, cast)

    def _dtype(self, name: str, dtype: DType) -> DType:
        return through.widened(dtype) if self.passages.get(name) else dtype

    def _view(self, piece: Piece, tensor: Leaf) -> np.ndarray:
        """The piece of a tensor, in the layout of its leaf. Splitting an axis makes no copy."""
        starts = (piece.start * (axis == piece.layout.is_in_out) for axis in range(tensor.ndim))
        index = (slice(a, a + n) for a, n in zip(starts, piece.layout.shape, strict=True))
        shape = tiles.without_axes(self.leaves[piece.path].shape, piece.layer)
        return tensor[(*index, ...)].transpose(piece.layout.order).reshape(shape)


def _by_rows(own: list[Tile], layout: Layout, dtype: DType, cast: Function) -> np.ndarray:
    """A large tensor is cast as it is put together, so it is never whole in the wider dtype."""
    (count, *rest), new = layout.shape, cast(np.empty(0, dtype)).dtype
    if len(own) == 1 and new == dtype and layout.order == tuple(sorted(layout.order)):
        return own[0].data
    result, step = tiles.empty_array(layout.shape, new), max(_SLAB // math.prod(rest), 32)
    for start in range(0, count, step):
        rows = np.empty((min(step, count - start), *rest), dtype)
        box = ((start, start + len(rows)), *((0, size) for size in rest))
        for tile in own:
            tiles.paste(tile, rows.transpose(layout.order), tuple(box[a] for a in layout.order))
        result[start : start + step] = cast(rows)
    return result
