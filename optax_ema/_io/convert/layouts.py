"""Stage 3 of pairing: lists the layouts in which a leaf's tensors fit its shape.

The leaf's shape is converted to torch's order in every way that the rules allow, and each result
is compared with the tensor's shape.

3a. The layers of a stack must have one shape, and lie along an axis whose length is their count.
    Eleven tensors fit a leaf of (3, 11, 2) along axis 1, which leaves (3, 2) for each layer. If no
    axis fits, or several do, `stacked` must give the axis.
3b. Attention heads are merged. For a matrix of (6, 4), a kernel `(in, heads, dim)` of (4, 2, 3)
    counts as (4, 6). For a matrix of (4, 6), a kernel `(heads, dim, out)` of (2, 3, 4) counts as
    (6, 4). For a vector of (6,), a bias `(heads, dim)` of (2, 3) counts as (6,), and so does
    one of (6, 1, 1), as Equinox's convolutions have.
3c. A kernel `(*window, in, out)` is `(out, in, *window)` in torch, so a leaf of (3, 3, 4, 5) fits
    a tensor of (5, 4, 3, 3). A matrix may also be `(in, out)` already, so a leaf of (2, 6) fits
    both (6, 2) and (2, 6). Any leaf but a kernel keeps the order of its axes.
3d. The shapes must then be equal, with two exceptions. A part of a fused tensor may differ in its
    output axis: the `q/kernel` of (5, 12) fits a `qkv.weight` of (24, 5). And the caller may allow
    `max_resized_axes` other axes to differ, as for an export with a grown vocabulary. Only the
    layouts with the fewest differences are kept.
3e. A matrix that `in_out` names keeps only its `(in, out)` layouts. Any other loses them if its
    bias shows that it is `(out, in)`.
3f. A kernel of three or more axes need not be a convolution's. If `through` gives exactly the shape
    of the leaf, such as `(heads, in, dim)` for an einsum, it is taken as it is. If a convolution's
    order fits too, as for (4, 8, 4), the leaf's name must say which it is, or else `in_out`.

A square kernel can still have a layout in each orientation. Stage 4 chooses between them.

The errors here also reach users of `save_like`, whose `frozen=` is passed on as `ignore`, and whose
`config=` allows one resized axis.
"""

import collections
import enum
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from optax_ema._common.sharding.tiles import without_axes
from optax_ema._common.stacks import Stacks, check_stack_axes
from optax_ema._common.trees import format_path
from optax_ema._common.types import Path, Shape
from optax_ema._io.convert.calling import ShapeMismatchError
from optax_ema._io.convert.name_matching import TensorGroup
from optax_ema._io.convert.specs import LeafSpec, Orientation, TensorSpec, split_name

_EINSUM_NAME = re.compile("einsum|expert")


class LeafKind(enum.Enum):
    """Which of the rules 3b and 3c apply to a leaf."""

    KERNEL = enum.auto()  # It may be transposed, and may have heads.
    BIAS = enum.auto()  # It may have heads.
    OTHER = enum.auto()  # It has the shape of its tensor.


class TensorLayout(NamedTuple):
    """How a tensor's axes become those of a leaf.

    For eleven `Linear` weights of (2, 3) in a kernel of (11, 3, 2), it is
    `TensorLayout(stack_axes=(0,), permutation=(1, 0), torch_shape=(2, 3), orientation=OUT_IN)`.

    Attributes:
        stack_axes: The leaf's axes along which layers are stacked, the outermost stack first.
        permutation: The argument of `transpose` that puts the tensor's axes in the leaf's order.
        torch_shape: The shape of one layer of the leaf, in torch's order and with heads merged.
            It is the tensor's shape, unless that is fused or resized.
        orientation: Whether the tensor is `(out, in)` or `(in, out)`.
    """

    stack_axes: tuple[int, ...]
    permutation: tuple[int, ...]
    torch_shape: Shape
    orientation: Orientation

    @property
    def output_axis(self) -> int:
        """The tensor's axis of output features, along which a fused tensor is split."""
        return 1 if self.orientation is Orientation.IN_OUT else 0


def candidate_layouts(
    leaf: LeafSpec,
    group: TensorGroup,
    tensors: Mapping[str, TensorSpec],
    stacks: Stacks,
    max_resized_axes: int,
) -> list[TensorLayout]:
    """Returns the layouts in which the tensors in `group` fit `leaf`.

    There is at least one, and all have the same `stack_axes`. Otherwise it raises a `ValueError`.
    """
    keys = leaf.keys
    leaf_shape = leaf.struct.shape
    names = [part.name for part in group.layers]
    _check_layers_form_a_stack(keys, names, tensors, is_ragged=group.is_ragged)

    # The layers have one shape, so the first stands for all.
    name = names[0]
    tensor = tensors[name]
    kind = leaf_kind(keys, name)
    given_axes = stacks.axes_in(group, len(leaf_shape))  # None for a stack that `stacked` lacks.
    check_stack_axes(
        keys, leaf_shape, given_axes, group.counts, "Name further layers in ignore= or frozen=."
    )

    fitting_layouts = functools.partial(
        _closest_layouts,
        leaf_shape,
        tensor.shape,
        group.counts,
        given_axes,
        is_fused=tensor.is_fused,
    )
    if kind is LeafKind.KERNEL and len(tensor.shape) > 2:
        fits_as_it_is = fitting_layouts(kind=LeafKind.OTHER, max_resized_axes=0)
        fits_convolution = bool(fitting_layouts(kind=kind, max_resized_axes=0))
        if fits_as_it_is and _is_taken_as_it_is(keys, name, tensor, fits_convolution):
            kind = LeafKind.OTHER
    layouts = fitting_layouts(kind=kind, max_resized_axes=max_resized_axes)
    layouts = _keep_known_orientation(layouts, tensor, kind)

    if len({layout.stack_axes for layout in layouts}) == 1:
        return layouts
    if not group.counts:
        raise shape_mismatch(name, tensor, f"{format_path(keys)}, of {leaf_shape}")
    raise _stack_mismatch(leaf, group, tensor, given_axes, layouts)


def shape_mismatch(name: str, tensor: TensorSpec, target: str) -> ShapeMismatchError:
    """Returns the error for a tensor that does not fit the leaves that `target` describes."""
    after_through = " after through" if tensor.transforms else ""
    return ShapeMismatchError(
        f"{name!r} has the shape {tensor.shape}{after_through}, which does not fit {target}. For "
        "another layout, pass by_name a through=. For a new head or a grown vocabulary, load "
        "without that leaf, ignore= its tensor, and pass save_like a config=."
    )


def _stack_mismatch(
    leaf: LeafSpec,
    group: TensorGroup,
    tensor: TensorSpec,
    given_axes: tuple[int | None, ...],
    layouts: list[TensorLayout],
) -> ShapeMismatchError:
    """Returns the error for layers that fit a leaf along several of its axes, or along none."""
    name = group.layers[0].name
    shape = leaf.struct.shape
    leaf_name = format_path(leaf.keys)
    if layouts:
        ways = len({layout.stack_axes for layout in layouts})
        return ShapeMismatchError(
            f"{leaf_name} has the shape {shape}, in which {len(group.layers)} tensors like "
            f"{name!r}, of {tensor.shape}, can be stacked in {ways} ways. Pass by_name the stack's "
            "path and its axis in stacked=."
        )
    axes = next(_possible_stack_axes(shape, group.counts, given_axes), None)
    layers_with_room = math.prod(shape) / max(math.prod(tensor.shape), 1)
    is_other_count = layers_with_room in shape and layers_with_room != len(group.layers)
    if axes is not None and not is_other_count:  # It is the layers' shape that is wrong.
        layer_shape = without_axes(shape, axes)
        return shape_mismatch(name, tensor, f"{leaf_name}, whose layers are {layer_shape}")
    return ShapeMismatchError(
        f"{leaf_name} has the shape {shape}, with no axis for the {len(group.layers)} tensors like "
        f"{name!r}. If the model has fewer layers, name the others in ignore= or frozen=."
    )


def _is_taken_as_it_is(
    leaf_keys: Path, name: str, tensor: TensorSpec, fits_convolution: bool
) -> bool:
    """Returns whether a tensor with the very shape of its kernel is no convolution (rule 3f)."""
    if not fits_convolution:
        return bool(tensor.transforms) or tensor.is_declared_in_out

    leaf_name = "/".join(leaf_keys).lower()
    is_named_einsum = len(tensor.shape) == 3 and bool(_EINSUM_NAME.search(leaf_name))
    may_be_einsum = is_named_einsum or bool(tensor.transforms)
    if "conv" in leaf_name or not may_be_einsum:
        return False
    if tensor.is_declared_in_out or (is_named_einsum and tensor.transforms):
        return True
    raise ShapeMismatchError(
        f"{name!r} fits {format_path(leaf_keys)} both as it is and as a convolution, whose axes "
        "are reordered. Let by_name's through= give it the order of the leaf, and name it in "
        "in_out=, so that it is taken as it is."
    )


def count_differing_axes(shape: Shape, other: Shape) -> int:
    """Returns the number of axes in which two shapes of the same rank differ."""
    return len([a for a, b in zip(shape, other, strict=True) if a != b])


def _check_layers_form_a_stack(
    leaf_keys: Path, names: list[str], tensors: Mapping[str, TensorSpec], *, is_ragged: bool
) -> None:
    """Raises an error if the layers differ in shape, or if a nested stack has gaps (rule 3a)."""
    shape = tensors[names[0]].shape
    differing = [name for name in names if tensors[name].shape != shape]
    if differing:
        fault = f"{differing[0]!r} has {tensors[differing[0]].shape}"
    elif is_ragged:
        fault = "some are missing"
    else:
        return
    raise ShapeMismatchError(
        f"The layers of {format_path(leaf_keys)} make no stack: {names[0]!r} has the shape "
        f"{shape}, and {fault}. Use rename= to move the odd ones to leaves of their own."
    )


def leaf_kind(leaf_keys: Path, tensor_name: str) -> LeafKind:
    """Returns the kind of a leaf, which its last key shows."""
    last_key = leaf_keys[-1] if leaf_keys else ""
    if last_key in ("bias", "b"):
        return LeafKind.BIAS
    if last_key in ("kernel", "w"):
        # A tensor that has the leaf's own name, such as `fc.kernel`, has the leaf's layout too.
        has_same_name = split_name(tensor_name)[-1:] == (last_key,)
        return LeafKind.OTHER if has_same_name else LeafKind.KERNEL
    return LeafKind.OTHER


@functools.lru_cache(1024)  # The layers of a model repeat the same few shapes.
def _closest_layouts(
    leaf_shape: Shape,
    tensor_shape: Shape,
    layer_counts: Shape,
    given_axes: tuple[int | None, ...],
    *,
    kind: LeafKind,
    is_fused: bool,
    max_resized_axes: int,
) -> list[TensorLayout]:
    """Returns the layouts that differ from `tensor_shape` in the fewest axes (rules 3a to 3d).

    The list is empty if all differ in more than `max_resized_axes`. It is cached, so the caller
    must not change it.
    """
    by_differences = collections.defaultdict(list)
    for stack_axes in _possible_stack_axes(leaf_shape, layer_counts, given_axes):
        layer_shape = without_axes(leaf_shape, stack_axes)
        for layout in _layouts_of_layer(layer_shape, len(tensor_shape), kind, stack_axes):
            free_axes = [layout.output_axis] if is_fused else []
            differences = count_differing_axes(
                without_axes(layout.torch_shape, free_axes), without_axes(tensor_shape, free_axes)
            )
            if differences <= max_resized_axes:
                by_differences[differences].append(layout)
    return by_differences[min(by_differences)] if by_differences else []


def _possible_stack_axes(
    leaf_shape: Shape, layer_counts: Shape, given_axes: tuple[int | None, ...]
) -> Iterator[tuple[int, ...]]:
    """Yields each way to give every stack an axis of the leaf (rule 3a).

    A leaf that is no stack has no `layer_counts`, and its only way is `()`.
    """
    for axes in itertools.permutations(range(len(leaf_shape)), len(layer_counts)):
        lengths = tuple(leaf_shape[axis] for axis in axes)
        is_as_given = all(
            given in (axis, None) for axis, given in zip(axes, given_axes, strict=True)
        )
        if lengths == layer_counts and is_as_given:
            yield axes


def _layouts_of_layer(
    layer_shape: Shape, tensor_ndim: int, kind: LeafKind, stack_axes: tuple[int, ...]
) -> Iterator[TensorLayout]:
    """Yields each way to make one layer of a leaf from a tensor of that rank (rule 3c)."""
    same_order = tuple(range(tensor_ndim))
    for shape in _shapes_with_heads_merged(layer_shape, tensor_ndim, kind):
        if kind is not LeafKind.KERNEL or tensor_ndim < 2:
            yield TensorLayout(stack_axes, same_order, shape, Orientation.OUT_IN)
            continue
        *window, inputs, outputs = shape
        permutation = (*range(2, tensor_ndim), 1, 0)
        yield TensorLayout(stack_axes, permutation, (outputs, inputs, *window), Orientation.OUT_IN)
        if tensor_ndim == 2:
            yield TensorLayout(stack_axes, same_order, shape, Orientation.IN_OUT)


def _shapes_with_heads_merged(layer_shape: Shape, tensor_ndim: int, kind: LeafKind) -> list[Shape]:
    """Returns the shapes of the tensor's rank that a layer may count as (rule 3b)."""
    if len(layer_shape) == tensor_ndim:
        return [layer_shape]
    if kind is LeafKind.KERNEL and tensor_ndim == 2 and len(layer_shape) == 3:
        first, middle, last = layer_shape
        return [(first * middle, last), (first, middle * last)]
    long_axes = [size for size in layer_shape if size != 1]
    has_heads_or_padding = len(layer_shape) == 2 or (len(layer_shape) > 2 and len(long_axes) <= 1)
    if kind is LeafKind.BIAS and tensor_ndim == 1 and has_heads_or_padding:
        return [(math.prod(layer_shape),)]
    return []


def _keep_known_orientation(
    layouts: list[TensorLayout], tensor: TensorSpec, kind: LeafKind
) -> list[TensorLayout]:
    """Returns the layouts that `in_out` and the tensor's bias allow (rule 3e)."""
    if kind is LeafKind.KERNEL and len(tensor.shape) == 2 and tensor.is_declared_in_out:
        return [layout for layout in layouts if layout.orientation is Orientation.IN_OUT]
    if tensor.orientation_by_bias is Orientation.OUT_IN:
        return [layout for layout in layouts if layout.orientation is Orientation.OUT_IN]
    return layouts
