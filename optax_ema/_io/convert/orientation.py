"""Stage 4 of pairing: decides whether a kernel that fits both ways is `(out, in)` or `(in, out)`.

The shape of a square kernel does not tell, so it follows the other matrices of its module. The
module of `h.0.attn.c_proj.weight` is `h.0.attn`, which holds `c_proj` and its sibling layers.

4a. Evidence comes from the matrices that are not square: from the bias (rule 1d), or else from
    fitting a kernel in only one orientation. An `attn.c_attn.weight` of (2, 6) in a kernel of
    (2, 6) is `(in, out)`. A leaf called `w` that fits untransposed may be an embedding instead,
    so it counts as evidence for both. Its square siblings then get the error of 4d.
4b. If the evidence in the kernel's own module agrees, the kernel follows it. Beside that
    `attn.c_attn.weight`, an `attn.c_proj.weight` of (2, 2) is `(in, out)` too.
4c. Otherwise the kernel is `(out, in)`, as is usual in torch.
4d. Rule 4c is unsafe if the nearest enclosing module with any evidence has an `(in, out)` matrix.
    That is so for a `head.weight` of (2, 2) in the model above. It is then an error, unless the
    user has passed `in_out`, which is taken to name every doubtful matrix that is `(in, out)`.
"""

import collections
from collections.abc import Mapping

from optax_ema._common.trees import ancestors
from optax_ema._common.types import Path
from optax_ema._io.convert.layouts import TensorLayout
from optax_ema._io.convert.name_matching import TensorGroup
from optax_ema._io.convert.specs import LeafSpec, Orientation, TensorSpec, split_name


def choose_layouts(
    candidates: Mapping[Path, list[TensorLayout]],
    groups: Mapping[Path, TensorGroup],
    leaves: Mapping[Path, LeafSpec],
    tensors: Mapping[str, TensorSpec],
    *,
    has_in_out_option: bool,
) -> dict[Path, TensorLayout]:
    """Returns one layout for each leaf in `candidates`.

    Args:
        candidates: The layouts that fit each leaf, from stage 3.
        groups: The tensors of each leaf, from stage 2.
        leaves: The description of each leaf.
        tensors: The description of each tensor.
        has_in_out_option: Whether the user has passed any pattern in `in_out`.
    """
    evidence = _ModuleEvidence(_evidence_by_tensor(candidates, groups, leaves, tensors))
    chosen = {}
    for path, layouts in candidates.items():
        by_orientation = {layout.orientation: layout for layout in layouts}
        if len(by_orientation) == 1 or not leaves[path].is_requested:
            chosen[path] = layouts[0]
            continue
        name = groups[path].layers[0].name
        orientation = evidence.orientation_of(name, has_in_out_option=has_in_out_option)
        chosen[path] = by_orientation[orientation]
    return chosen


def _evidence_by_tensor(
    candidates: Mapping[Path, list[TensorLayout]],
    groups: Mapping[Path, TensorGroup],
    leaves: Mapping[Path, LeafSpec],
    tensors: Mapping[str, TensorSpec],
) -> dict[str, set[Orientation]]:
    """Returns the orientations for which each tensor is evidence, if any (rule 4a)."""
    evidence = {}
    for name, tensor in tensors.items():
        if tensor.orientation_by_bias is not None:
            evidence[name] = {tensor.orientation_by_bias}
    for path, layouts in candidates.items():
        orientations = _evidence_from_fit(layouts, leaves[path])
        if orientations:
            for part in groups[path].layers:
                evidence.setdefault(part.name, orientations)
    return evidence


def _evidence_from_fit(layouts: list[TensorLayout], leaf: LeafSpec) -> set[Orientation]:
    """Returns the orientations for which a leaf's candidate layouts are evidence (rule 4a)."""
    first = layouts[0]
    is_matrix_kernel = first.orientation is Orientation.IN_OUT or first.permutation == (1, 0)
    if not is_matrix_kernel:
        return set()
    rows, columns = first.torch_shape
    fits_both_ways = any(layout.orientation is not first.orientation for layout in layouts)
    if rows == columns or fits_both_ways:
        return set()
    if first.orientation is Orientation.IN_OUT and leaf.keys[-1] == "w":
        return {Orientation.IN_OUT, Orientation.OUT_IN}
    return {first.orientation}


class _ModuleEvidence:
    """The orientations that are seen in each torch module."""

    def __init__(self, evidence_by_tensor: Mapping[str, set[Orientation]]) -> None:
        # In a module's own layers, and at any depth below it.
        self._own: dict[Path, set[Orientation]] = collections.defaultdict(set)
        self._nested: dict[Path, set[Orientation]] = collections.defaultdict(set)
        for name, orientations in evidence_by_tensor.items():
            module = _module_of(name)
            self._own[module] |= orientations
            for enclosing in ancestors(module):
                self._nested[enclosing] |= orientations

    def orientation_of(self, name: str, *, has_in_out_option: bool) -> Orientation:
        """Returns the orientation of a tensor that fits its kernel both ways (rules 4b to 4d)."""
        module = _module_of(name)
        if len(self._own[module]) == 1:
            (orientation,) = self._own[module]
            return orientation
        if Orientation.IN_OUT in self._nearest_evidence(module) and not has_in_out_option:
            raise ValueError(
                f"{name!r} fits its kernel both transposed and not, and the other kernels of its "
                "module do not tell which is right. Pass by_name an in_out= that names all the "
                "tensors that are already (in, out). The others are then transposed."
            )
        return Orientation.OUT_IN

    def _nearest_evidence(self, module: Path) -> set[Orientation]:
        """Returns all the evidence inside the nearest enclosing module that has any."""
        for enclosing in reversed(ancestors(module)):
            if self._nested[enclosing]:
                return self._nested[enclosing]
        return set()


def _module_of(name: str) -> Path:
    """Returns the module that holds a tensor's layer: `("attn",)` for `attn.c_proj.weight`."""
    return split_name(name)[:-2]
