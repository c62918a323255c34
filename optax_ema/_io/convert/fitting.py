"""Builds a `TensorPairing` from names and shapes, in six stages.

Take two layers with a fused projection, under `rename={"qk": ("q", "k")}`:

    tensors:  h.0.qk.weight and h.1.qk.weight    (9, 4)
              h.0.out.weight and h.1.out.weight  (4, 4)
              rope.inv_freq                      (3,)
    leaves:   h/q/kernel                         (2, 4, 6)
              h/k/kernel                         (2, 4, 3)
              h/out/kernel                       (2, 4, 4)

1. `specs.py` applies the options to each tensor. `h.0.qk.weight` gets the two target paths
   `h/0/q/weight` and `h/0/k/weight`.
2. `name_matching.py` finds each leaf's tensors. `h/q/kernel` gets the first parts of
   `h.0.qk.weight` and `h.1.qk.weight`. A requested leaf without a tensor is an error.
3. `layouts.py` lists the ways in which those fit the leaf. All three leaves are stacked along axis
   0. `q` and `k` fit only transposed, but the square `out` fits both ways. If a stack does not fit,
   it is tried again without the layers that `ignore` names.
4. `orientation.py` chooses one layout for each leaf. `out` is transposed, as its sibling `qk` is.
5. This module cuts each tensor into pieces, one for each of its leaves. The pieces of a fused
   tensor lie one after another along its output axis, and must add up to it. Rows 0 to 5 of
   `h.1.qk.weight` are layer 1 of `h/q/kernel`, and rows 6 to 8 are layer 1 of `h/k/kernel`.
6. This module lists the tensors that are left over, for the caller to judge. `rope.inv_freq` is a
   buffer, so it is not listed.

Each of the first four modules has its rules in its docstring, numbered as 1a, 1b and so on.
"""

import contextlib
import functools
from collections.abc import Container, Mapping

import jax.numpy as jnp
import numpy as np

from optax_ema._common.messages import short_list
from optax_ema._common.stacks import Stacks
from optax_ema._common.trees import format_path
from optax_ema._common.types import Leaf, Path, Shape
from optax_ema._io.convert.calling import MissingTensorError, ShapeMismatchError
from optax_ema._io.convert.faults import Faults
from optax_ema._io.convert.layouts import (
    TensorLayout,
    candidate_layouts,
    count_differing_axes,
    shape_mismatch,
)
from optax_ema._io.convert.name_matching import TensorGroup, match_names
from optax_ema._io.convert.orientation import LayoutChooser
from optax_ema._io.convert.pairing import Piece, TensorPairing
from optax_ema._io.convert.specs import (
    ByNameOptions,
    LeafSpec,
    Orientation,
    TensorSpec,
    describe_tensors,
)
from optax_ema._io.convert.tensors import EXTRA_STATE

_BUFFER_SUFFIXES = ("inv_freq", "masked_bias", EXTRA_STATE)


def build_pairing(
    leaves: Mapping[Path, LeafSpec],
    tensor_structs: Mapping[str, Leaf],
    options: ByNameOptions,
    *,
    max_resized_axes: int,
    remedy: str,
    faults: Faults,
) -> TensorPairing:
    """Returns the record of where each tensor lies in each leaf.

    Args:
        leaves: The description of each leaf.
        tensor_structs: The shape and dtype of each tensor, by its name.
        options: The options of `by_name`.
        max_resized_axes: The number of axes in which a leaf's size may differ from its tensor's.
        remedy: The advice that ends the error for a leaf without a tensor.
        faults: Whether errors are raised. If they are not, the pairing has only what fits.
    """
    # Stage 1.
    tensors = describe_tensors(tensor_structs, options)

    # Stage 2.
    stacks = options.stacks
    choose = functools.partial(_choose_stack, leaves, tensors, stacks, max_resized_axes, faults)
    groups = match_names(leaves, tensors, stacks, choose)
    if faults.are_raised:
        _check_leaves_have_tensors(leaves, groups, tensors, tensor_structs, remedy)
    unmatched_leaves = [path for path in leaves if path not in groups]

    # Stage 3.
    candidates = {}
    for path, group in groups.items():
        leaf = leaves[path]
        with faults.of(_names_in(group)) if leaf.is_requested else contextlib.suppress(ValueError):
            groups[path], candidates[path] = _fit_group(
                leaf, group, tensors, stacks, max_resized_axes
            )

    # Stage 4.
    chooser = LayoutChooser(
        candidates, groups, leaves, tensors, has_in_out_option=bool(options.in_out)
    )
    layouts = {}
    for path in candidates:
        with faults.of(_names_in(groups[path])):
            layouts[path] = chooser.choose(path)

    # Stage 5. A tensor is used if any of its leaves is requested.
    parts_by_tensor = _cut_into_pieces(groups, layouts)
    used_shapes: dict[str, Shape] = {}
    pieces: list[Piece] = []
    assumed_in_out = []
    for name, tensor in tensors.items():
        parts = parts_by_tensor.get(name, {})
        is_requested = any(leaves[piece.path].is_requested for piece in parts.values())
        if not is_requested or name in faults.messages:
            continue
        with faults.of([name]):
            own_pieces, used_shapes[name] = _place_pieces(name, tensor, parts, max_resized_axes)
            pieces.extend(own_pieces)
            if _is_assumed_in_out(tensor, own_pieces[0].layout):
                assumed_in_out.append(name)

    # Stage 6.
    unused = _unused_tensors(tensors, tensor_structs, used_shapes)
    ignored = {name for name in tensors.keys() - used_shapes.keys() if tensors[name].may_be_unused}

    return TensorPairing(
        leaf_structs={path: leaf.struct for path, leaf in leaves.items()},
        used_shapes=used_shapes,
        pieces=pieces,
        transforms={n: tensors[n].transforms for n in used_shapes if tensors[n].transforms},
        destinations={name: _leaf_paths(parts) for name, parts in parts_by_tensor.items()},
        unused=unused,
        ignored=ignored,
        assumed_in_out=assumed_in_out,
        resized=[name for name, shape in used_shapes.items() if shape != tensors[name].shape],
        unmatched_leaves=unmatched_leaves,
    )


def is_buffer(name: str, struct: Leaf) -> bool:
    """Returns whether a tensor is a constant that torch models save and training never changes.

    Those are integers, bools, RoPE's `inv_freq`, GPT-2's masks and a module's extra state.
    """
    # GPT-2 calls its causal mask `attn.bias`. Unlike a real bias, it has four axes.
    is_causal_mask = f".{name}".endswith(".attn.bias") and len(struct.shape) == 4
    if is_causal_mask or name.endswith(_BUFFER_SUFFIXES):
        return True
    return not jnp.issubdtype(struct.dtype, jnp.inexact)


def _check_leaves_have_tensors(
    leaves: Mapping[Path, LeafSpec],
    groups: Mapping[Path, TensorGroup],
    tensors: Mapping[str, TensorSpec],
    tensor_structs: Mapping[str, Leaf],
    remedy: str,
) -> None:
    """Raises an error if a requested leaf has no tensor. It lists the leftovers of both sides."""
    missing = []
    for path, leaf in leaves.items():
        if leaf.is_requested and not leaf.is_optional and path not in groups:
            missing.append(leaf.name)
    if not missing:
        return
    matched: set[str] = set()
    for group in groups.values():
        matched.update(_names_in(group))
    unused = _unused_tensors(tensors, tensor_structs, matched)
    raise MissingTensorError(
        f"Leaves without a tensor: {short_list(missing)}. "
        f"Tensors without a leaf: {short_list(unused)}. {remedy}"
    )


def _choose_stack(
    leaves: Mapping[Path, LeafSpec],
    tensors: Mapping[str, TensorSpec],
    stacks: Stacks,
    max_resized_axes: int,
    faults: Faults,
    path: Path,
    groups: list[TensorGroup],
) -> TensorGroup | None:
    """Returns the one of several stacks of the same name that fits a leaf, or None (rule 2g)."""
    leaf = leaves[path]
    fitting = []
    for group in groups:
        with contextlib.suppress(ValueError):
            candidate_layouts(leaf, group, tensors, stacks, max_resized_axes)
            fitting.append(group)
    if len(fitting) > 1 and leaf.is_requested:
        first, second = (short_list(_names_in(group)[:2]) for group in fitting[:2])
        with faults.of(_names_in(fitting[0])):
            raise ShapeMismatchError(
                f"{format_path(leaf.keys)} may stack {first}, or {second}. Pass by_name the list "
                'that is stacked: stacked={"h": 0} for the outer one of h, or {"h/*": 0} for the '
                "inner one."
            )
    return fitting[0] if len(fitting) == 1 else None


def _names_in(group: TensorGroup) -> list[str]:
    return [part.name for part in group.layers]


def _fit_group(
    leaf: LeafSpec,
    group: TensorGroup,
    tensors: Mapping[str, TensorSpec],
    stacks: Stacks,
    max_resized_axes: int,
) -> tuple[TensorGroup, list[TensorLayout]]:
    """Returns the tensors that a leaf takes from `group`, and the layouts in which they fit.

    It takes them all if they fit. Otherwise it drops those that may be unused: of `h.0.bias` to
    `h.3.bias`, a stack of two layers takes the last two under `ignore="h.[01].*"`.
    """
    try:
        return group, candidate_layouts(leaf, group, tensors, stacks, max_resized_axes)
    except ValueError:
        required = {
            numbers: part
            for numbers, part in group.by_numbers.items()
            if not tensors[part.name].may_be_unused
        }
        if not required:
            raise
    shorter = group._replace(by_numbers=required)
    return shorter, candidate_layouts(leaf, shorter, tensors, stacks, max_resized_axes)


def _cut_into_pieces(
    groups: Mapping[Path, TensorGroup], layouts: Mapping[Path, TensorLayout]
) -> dict[str, dict[int, Piece]]:
    """Returns each tensor's pieces, by `TensorPart.position`.

    They all start at 0, until `_place_pieces` lines up those of a fused tensor.
    """
    parts_by_tensor: dict[str, dict[int, Piece]] = {}
    for path, layout in layouts.items():
        group = groups[path]
        # Only the order of the layers counts, so `h.2` and `h.3` alone get the indices 0 and 1.
        for part, indices in zip(group.layers, np.ndindex(group.counts), strict=True):
            layer = dict(zip(layout.stack_axes, indices, strict=True))
            piece = Piece(part.name, path, layer, layout, start=0)
            parts_by_tensor.setdefault(part.name, {})[part.position] = piece
    return parts_by_tensor


def _place_pieces(
    name: str, tensor: TensorSpec, parts: Mapping[int, Piece], max_resized_axes: int
) -> tuple[list[Piece], Shape]:
    """Returns a tensor's pieces, each with its `start`, and the shape that they add up to."""
    if not tensor.is_fused:
        return [parts[0]], parts[0].layout.torch_shape

    _check_all_parts_have_leaves(name, tensor, parts)
    output_axis = parts[0].layout.output_axis
    pieces = []
    total = 0
    for position in sorted(parts):
        piece = parts[position]
        pieces.append(piece._replace(start=total))
        total += piece.layout.torch_shape[output_axis]

    # Each piece implies a shape for the whole: its own, with the total along the output axis.
    implied_shapes = set()
    for piece in pieces:
        own = piece.layout.torch_shape
        implied_shapes.add((*own[:output_axis], total, *own[output_axis + 1 :]))
    shape = min(implied_shapes)
    if len(implied_shapes) > 1 or count_differing_axes(shape, tensor.shape) > max_resized_axes:
        raise shape_mismatch(name, tensor, f"its parts, which add up to {shape}")
    return pieces, shape


def _check_all_parts_have_leaves(name: str, tensor: TensorSpec, parts: Container[int]) -> None:
    """Raises an error if a part of a fused tensor has no leaf, which would give its size."""
    for position, keys in enumerate(tensor.target_paths):
        if position not in parts:
            raise MissingTensorError(
                f"rename splits {name!r} by the sizes of its leaves, but there is none for "
                f"{format_path(keys)}. Make by_name from all the parameters."
            )


def _is_assumed_in_out(tensor: TensorSpec, layout: TensorLayout) -> bool:
    """Returns whether nothing but its own non-square shape says that a matrix is `(in, out)`."""
    if layout.orientation is not Orientation.IN_OUT:
        return False
    rows, columns = tensor.shape
    is_confirmed = tensor.orientation_by_bias is not None or tensor.is_declared_in_out
    return rows != columns and not is_confirmed


def _unused_tensors(
    tensors: Mapping[str, TensorSpec], tensor_structs: Mapping[str, Leaf], used: Container[str]
) -> list[str]:
    """Returns the tensors that are not in `used`, except for buffers and ignored tensors."""
    unused = []
    for name, tensor in tensors.items():
        if name in used or tensor.may_be_unused or is_buffer(name, tensor_structs[name]):
            continue
        unused.append(name)
    return unused


def _leaf_paths(parts: Mapping[int, Piece]) -> set[Path]:
    return {piece.path for piece in parts.values()}
