"""The text of `by_name(...).describe`, with a line for each tensor.

h.0.qk.weight (9, 4) -> h/q/kernel[0] (4, 6): rows 0 to 5, transposed; h/k/kernel[0] (4, 3): ...
h.0.norm.weight (4,) -> h/norm/scale[0] (4,): through '*norm.weight'
rope.inv_freq (3,) has no leaf. It is a buffer.
The leaf head/kernel (4, 2) has no tensor.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from optax_ema._common.sharding.tiles import without_axes
from optax_ema._common.types import Leaf, Path
from optax_ema._io.convert.fitting import is_buffer
from optax_ema._io.convert.pairing import Piece, TensorPairing, Tensors
from optax_ema._io.convert.specs import LeafSpec, TensorSpec
from optax_ema._io.convert.ties import tied_names


class PairingReport(NamedTuple):
    """A pairing, with what is needed to put it into words.

    Attributes:
        pairing: The tensors that fit.
        faults: Why each of the others that have a leaf does not.
        leaves: The description of each leaf.
        tensors: The description of each tensor.
    """

    pairing: TensorPairing
    faults: Mapping[str, str]
    leaves: Mapping[Path, LeafSpec]
    tensors: Mapping[str, TensorSpec]

    def text(self, arrays: Tensors, structs: Mapping[str, Leaf], notes: Mapping[str, str]) -> str:
        """Returns the lines. The arguments are those of `ByName.report`."""
        ties = tied_names(self.pairing.unused, self.pairing.used_shapes, arrays)
        lines = []
        for name in _layers_in_order(list(structs)):
            if name in self.faults:
                outcome = f"does not load: {self.faults[name]}"
            elif name in self.pairing.used_shapes:
                pieces = self.pairing.pieces_by_tensor[name]
                texts = [self._piece_text(piece, notes.get(name)) for piece in pieces]
                outcome = f"-> {'; '.join(texts)}"
            else:
                outcome = f"has no leaf. {self._why_unused(name, structs[name], ties)}"
            lines.append(f"{name} {tuple(structs[name].shape)} {outcome}")

        for path in self.pairing.unmatched_leaves:
            leaf = self.leaves[path]
            line = f"The leaf {leaf.name} {leaf.struct.shape} has no tensor."
            if leaf.is_optional:
                line += " It is no Variable, and stays as it is."
            lines.append(line)
        return "\n".join(lines)

    def _piece_text(self, piece: Piece, note: str | None) -> str:
        """Returns a piece's place in its leaf, and the steps that take it there, in their order."""
        leaf = self.leaves[piece.path]
        tensor = self.tensors[piece.name]
        layout = piece.layout
        layer_shape = without_axes(leaf.struct.shape, piece.layer)

        steps = [note] if note else []
        steps += [f"through {transform.pattern!r}" for transform in tensor.transforms]
        if tensor.is_fused:
            last = piece.start + layout.torch_shape[layout.output_axis] - 1
            unit = "columns" if layout.output_axis == 1 else "rows"
            steps.append(f"{unit} {piece.start} to {last}")
        if layout.permutation == (1, 0):
            steps.append("transposed")
        elif list(layout.permutation) != sorted(layout.permutation):
            steps.append(f"transposed to the axes {layout.permutation}, as a convolution")
        if len(layer_shape) != len(layout.torch_shape):
            steps.append("reshaped")
        return f"{leaf.name}{_index_text(piece)} {layer_shape}: {', '.join(steps) or 'as it is'}"

    def _why_unused(self, name: str, struct: Leaf, ties: Mapping[str, str]) -> str:
        """Returns why a tensor needs no leaf, or else the path at which one was looked for."""
        tensor = self.tensors[name]
        if tensor.may_be_unused:
            return "It is ignored."
        if is_buffer(name, struct):
            return "It is a buffer."
        if name in ties:
            return f"It equals {ties[name]}, and is skipped."
        paths = " and ".join("/".join(keys) for keys in tensor.target_paths)
        return f"Its path is {paths}."


def _index_text(piece: Piece) -> str:
    """Returns the index of a piece's layer in its leaf, such as `[:, 3]`, or "" for no stack."""
    if not piece.layer:
        return ""
    indices = [str(piece.layer.get(axis, ":")) for axis in range(max(piece.layer) + 1)]
    return f"[{', '.join(indices)}]"


def _layers_in_order(names: list[str]) -> list[str]:
    """Returns the names with `h.2` before `h.10`, if they are sorted as text, as a file's are."""
    if names != sorted(names):
        return names
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name))
