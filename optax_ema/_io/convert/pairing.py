"""The record of where each tensor lies in each leaf, and the copying of values by that record.

Both directions use the same view of a tensor, which has the shape and the axis order of one layer
of a leaf. Loading copies from that view, and exporting copies into it.

The copying is tuned for peak memory. A mapping of tensors may map a file anew on each access, and
give up its pages when the array is dropped. So each tensor is looked up only when it is needed,
and is not kept.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Container, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from optax_ema._common.sharding import tiles
from optax_ema._common.sharding.tiles import Bounds, Layer, Tile
from optax_ema._common.storage import read_layer
from optax_ema._common.trees import format_path
from optax_ema._common.types import DType, Leaf, Path, Shape
from optax_ema._io.convert import casts, through
from optax_ema._io.convert.layouts import TensorLayout
from optax_ema._io.convert.through import ArrayFunction, TensorTransform

Tensors: TypeAlias = Mapping[str, np.ndarray]

# A tensor with more elements than this is exported in batches of rows of about this size.
_BATCH_ELEMENTS = 2**18
_MIN_BATCH_ROWS = 32


class Piece(NamedTuple):
    """A tensor or a part of a fused one, and the leaf or the layer of a leaf that it fills.

    Attributes:
        name: The tensor's name.
        path: The leaf's path.
        layer: Where it lies in the leaf: `{0: 3}` for index 3 along axis 0, or `{}` for no stack.
        layout: How the tensor's axes become the leaf's.
        start: Where it starts along the tensor's output axis. It is 0 unless the tensor is fused.
    """

    name: str
    path: Path
    layer: Layer
    layout: TensorLayout
    start: int


@dataclasses.dataclass(frozen=True)
class TensorPairing:
    """Where each tensor lies in each leaf. `fitting.build_pairing` makes it.

    A tensor is *used* if it belongs to a leaf that the caller has requested.

    Attributes:
        leaf_structs: The shape, dtype and sharding of each leaf.
        used_shapes: The shape of each used tensor, as its leaves give it, so after `through`.
        pieces: The pieces of the used tensors.
        transforms: The entries of `through` for each used tensor that has any.
        destinations: The leaves of each tensor that has any, whether they are requested or not.
        unused: The tensors that are not used, except for buffers and those in `ignored`.
        ignored: The tensors that are not used, and that `ignore` names or `rename` drops.
        assumed_in_out: The matrices that are taken to be `(in, out)` for their own shape alone.
        resized: The used tensors to which their leaves give another shape than they have.
        unmatched_leaves: The leaves for whose name there is no tensor.
    """

    leaf_structs: dict[Path, jax.ShapeDtypeStruct]
    used_shapes: dict[str, Shape]
    pieces: list[Piece]
    transforms: dict[str, list[TensorTransform]]
    destinations: dict[str, set[Path]]
    unused: list[str]
    ignored: set[str]
    assumed_in_out: list[str]
    resized: list[str]
    unmatched_leaves: list[Path]

    @functools.cached_property
    def pieces_by_tensor(self) -> dict[str, list[Piece]]:
        """The pieces of each used tensor, by its name. A fused tensor has several."""
        by_name = collections.defaultdict(list)
        for piece in self.pieces:
            by_name[piece.name].append(piece)
        return dict(by_name)

    @functools.cached_property
    def pieces_by_leaf(self) -> dict[Path, list[Piece]]:
        """The pieces in each leaf, by its path. A stack has one for each layer."""
        by_path = collections.defaultdict(list)
        for piece in self.pieces:
            by_path[piece.path].append(piece)
        return dict(by_path)

    def for_moments(self, trained: Container[str]) -> "TensorPairing":
        """Returns the pairing for an optimizer's moments, which skip any added constant.

        Args:
            trained: The tensors that have moments. It is an error if a transform scales one.
        """
        # Tensors of one shape share a transform, so each is tried out only once.
        effect_of = functools.cache(TensorTransform.effect)
        kept = {}
        for name, transforms in self.transforms.items():
            effects = {transform: effect_of(transform) for transform in transforms}
            kept[name] = through.transforms_for_moments(name, effects, is_trained=name in trained)
        return dataclasses.replace(self, transforms=kept)

    def check_transforms(self, tensors: Tensors) -> None:
        """Raises an error if a pair of functions in `through` does not undo itself on a tensor."""
        for name in self.transforms:
            self._apply_load_transforms(name, tensors[name])

    # Loading.

    def load_leaf(self, path: Path, tensors: Tensors) -> np.ndarray:
        """Returns a whole leaf, in a dtype that loses nothing of its tensors."""
        dtypes = []
        for piece in self.pieces_by_leaf[path]:
            dtype = tensors[piece.name].dtype
            dtypes.append(through.widened(dtype) if self.transforms.get(piece.name) else dtype)
        whole = tiles.whole_bounds(self.leaf_structs[path].shape)
        return self.load_blocks(path, tensors, [whole], casts.common_dtype(dtypes))[whole]

    def load_blocks(
        self, path: Path, tensors: Tensors, block_bounds: list[Bounds], dtype: DType
    ) -> dict[Bounds, np.ndarray]:
        """Returns blocks of a leaf, such as this host's shards. It reads one tensor at a time.

        Args:
            path: The leaf's path.
            tensors: The tensors by name. A layer that lies in none of the blocks is not read.
            block_bounds: Where each block lies in the leaf.
            dtype: The dtype of the blocks.
        """
        # With no tiles to paste, `assemble_block` only allocates.
        blocks = {bounds: tiles.assemble_block(bounds, (), dtype) for bounds in block_bounds}
        for piece in self.pieces_by_leaf[path]:
            overlapping = [b for b in block_bounds if tiles.has_layer(b, piece.layer)]
            if not overlapping:
                continue
            tile = self._read_piece(piece, tensors, dtype)
            for bounds in overlapping:
                tiles.paste(tile, blocks[bounds], bounds)
            del tile  # Frees this tensor before the next is read.
        return blocks

    def _read_piece(self, piece: Piece, tensors: Tensors, dtype: DType) -> Tile:
        """Returns a piece as a tile of its leaf, after checking that it can be cast to `dtype`."""
        tensor = tensors[piece.name]
        casts.check_not_quantized(piece.name, tensor.dtype, self.leaf_structs[piece.path].dtype)
        tensor = self._apply_load_transforms(piece.name, tensor)
        values = self._view_as_layer(piece, tensor)
        casts.check_values(piece.name, values, dtype)
        return tiles.as_layer(Tile(tiles.whole_bounds(values.shape), values), piece.layer)

    def _apply_load_transforms(self, name: str, tensor: np.ndarray) -> np.ndarray:
        """Returns a tensor after `through`, and checks that each transform can be undone."""
        for transform in self.transforms.get(name, ()):
            tensor = transform.load(name, tensor)
        return tensor

    # Exporting.

    def exported_shape(self, name: str) -> Shape:
        """Returns the shape of a used tensor once `through` is undone, as a run on zeros shows."""
        zeros = np.broadcast_to(np.float32(0), self.used_shapes[name])
        for transform in reversed(self.transforms.get(name, ())):
            with np.errstate(all="ignore"):
                zeros = transform.export(zeros)
        return zeros.shape

    def export_tensor(
        self, name: str, leaves: Mapping[Path, Leaf], cast: ArrayFunction = np.asarray
    ) -> np.ndarray:
        """Returns a tensor that is made from its leaves. It may be a view of one of them.

        Args:
            name: The tensor's name.
            leaves: The leaves by path. Only this tensor's are needed.
            cast: Converts values to the dtype of the result. It is called on the whole tensor, or
                on batches of its rows in order, so it may draw random bits as it goes.
        """
        pieces = self.pieces_by_tensor[name]
        for piece in pieces:
            if piece.path not in leaves:
                raise ValueError(
                    f"The tree lacks {format_path(piece.path)}, a part of {name!r}. Pass it too."
                )
        # A Python number has no dtype.
        dtype = casts.common_dtype(getattr(leaves[piece.path], "dtype", float) for piece in pieces)

        if self._can_export_in_batches(name, leaves):
            (piece,) = pieces
            layer_tiles = read_layer(leaves[piece.path], piece.layer)
            return _export_in_batches(layer_tiles, piece.layout, dtype, cast)

        tensor = self._assemble_tensor(name, leaves, dtype)
        for transform in reversed(self.transforms.get(name, ())):
            tensor = transform.export(tensor)
        return cast(tensor)

    def _can_export_in_batches(self, name: str, leaves: Mapping[Path, Leaf]) -> bool:
        """Returns whether a tensor is large, and is just one layer with its axes permuted."""
        pieces = self.pieces_by_tensor[name]
        shape = self.used_shapes[name]
        layer_ndim = np.ndim(leaves[pieces[0].path]) - len(pieces[0].layer)
        has_heads = layer_ndim != len(shape)
        is_fused = len(pieces) > 1
        if is_fused or has_heads or self.transforms.get(name):
            return False
        return math.prod(shape) > _BATCH_ELEMENTS

    def _assemble_tensor(self, name: str, leaves: Mapping[Path, Leaf], dtype: DType) -> np.ndarray:
        """Returns a new tensor with all its pieces copied in, before `through` is undone."""
        tensor = np.empty(self.used_shapes[name], dtype)
        for piece in self.pieces_by_tensor[name]:
            view = self._view_as_layer(piece, tensor)
            for tile in read_layer(leaves[piece.path], piece.layer):
                tiles.paste(tile, view, tiles.whole_bounds(view.shape))
        return tensor

    # Both directions.

    def _view_as_layer(self, piece: Piece, tensor: np.ndarray) -> np.ndarray:
        """Returns a piece of a tensor with the shape and the axis order of one layer of its leaf.

        For the `k` in rows 12 to 17 of a `qkv.weight` of (24, 5), and a kernel of (5, 2, 3), that
        is `tensor[12:18].transpose(1, 0).reshape(5, 2, 3)`. The reshape only splits an axis into
        heads, which makes no copy, so writing to the result writes to the tensor.
        """
        layout = piece.layout
        slices: list[Any] = []
        for axis, size in zip(range(tensor.ndim), layout.torch_shape, strict=True):
            start = piece.start if axis == layout.output_axis else 0
            slices.append(slice(start, start + size))
        layer_shape = tiles.without_axes(self.leaf_structs[piece.path].shape, piece.layer)
        part = tensor[(*slices, ...)]  # With the ellipsis, a scalar gives a view too.
        return part.transpose(layout.permutation).reshape(layer_shape)


def _export_in_batches(
    layer_tiles: list[Tile], layout: TensorLayout, dtype: DType, cast: ArrayFunction
) -> np.ndarray:
    """Returns a large tensor, cast a batch of rows at a time so that it is never whole in `dtype`.

    Args:
        layer_tiles: The tiles that cover one layer of a leaf, in the leaf's axis order.
        layout: How the tensor's axes become the leaf's.
        dtype: The leaf's dtype, which may be wider than that of the result.
        cast: Converts a batch to the dtype of the result.
    """
    result_dtype = cast(np.empty(0, dtype)).dtype
    keeps_axis_order = layout.permutation == tuple(sorted(layout.permutation))
    if len(layer_tiles) == 1 and result_dtype == dtype and keeps_axis_order:
        return layer_tiles[0].data

    row_count, *row_shape = layout.torch_shape
    batch_rows = max(_BATCH_ELEMENTS // math.prod(row_shape), _MIN_BATCH_ROWS)
    result = tiles.empty_array(layout.torch_shape, result_dtype)
    for start in range(0, row_count, batch_rows):
        stop = min(start + batch_rows, row_count)
        batch = np.empty((stop - start, *row_shape), dtype)
        # The tiles are in the leaf's axis order, so the batch and its bounds are permuted to match.
        bounds_in_tensor = ((start, stop), *tiles.whole_bounds(tuple(row_shape)))
        bounds_in_layer = tuple(bounds_in_tensor[axis] for axis in layout.permutation)
        for tile in layer_tiles:
            tiles.paste(tile, batch.transpose(layout.permutation), bounds_in_layer)
        result[start:stop] = cast(batch)
    return result
