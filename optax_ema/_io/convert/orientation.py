"""Stage 4 of pairing: decides whether a square matrix is transposed, since its shape does not tell.

It follows the other matrices of its module. The module of `h.0.attn.c_proj.weight` is `h.0.attn`,
which holds `c_proj` and its sibling layers. Here `(out, in)` stands for "is transposed into its
kernel", and `(in, out)` for "is not".

4a. Evidence comes from the matrices that are not square, by the way in which each fits its kernel.
    An `attn.c_attn.weight` of (2, 6) is `(in, out)` for a kernel of (2, 6), and `(out, in)` for one
    of (6, 2), which the Flax GPT-2 of transformers has. A leaf called `w` that fits untransposed
    may be an embedding instead, so it counts as evidence for both, unless a bias confirms it.
    A matrix without a kernel goes by its bias (rule 1d), unless a bias has misled for another.
4b. If the evidence in the kernel's own module agrees, the kernel follows it. Beside that
    `attn.c_attn.weight`, an `attn.c_proj.weight` of (2, 2) is treated in the same way. If `through`
    transposes the sibling and not the square one, the evidence is of the sibling as it is stored.
4c. Otherwise the kernel is `(out, in)`, as is usual in torch.
4d. Rule 4c is unsafe if the nearest enclosing module with any evidence has an `(in, out)` matrix.
    That is so for a `head.weight` of (2, 2) in PyTorch's GPT-2. It is then an error, unless the
    user has passed `in_out`, which is taken to name every doubtful matrix that is `(in, out)`.
4e. A leaf that is no kernel is never transposed, so `through` must do it. An oblong one shows that
    need by its shape, and a square one does not. So a square one without `through` or `in_out` is
    an error in two cases. One is that `through` transposes a leaf in its module or of its name, as
    for `experts.gate_up_proj` beside `experts.down_proj`. The other is that a `weight` is renamed
    to a leaf whose name shows no layout, such as `mlp/up_proj`. Embeddings are exempt.
"""

import collections
import functools
import re
from collections.abc import Hashable, Mapping

from optax_ema._common.trees import ancestors, format_path
from optax_ema._common.types import Path
from optax_ema._io.convert.layouts import LeafKind, TensorLayout, leaf_kind
from optax_ema._io.convert.name_matching import TensorGroup
from optax_ema._io.convert.specs import LeafSpec, Orientation, TensorSpec, split_name

_EMBEDDING_NAME = re.compile(r"emb|table|\bw[tp]e\b", re.IGNORECASE)


class LayoutChooser:
    """Chooses among the layouts that fit a leaf, by the evidence of all the others.

    Args:
        candidates: The layouts that fit each leaf, from stage 3.
        groups: The tensors of each leaf, from stage 2.
        leaves: The description of each leaf.
        tensors: The description of each tensor.
        has_in_out_option: Whether the user has passed any pattern in `in_out`.
    """

    def __init__(
        self,
        candidates: Mapping[Path, list[TensorLayout]],
        groups: Mapping[Path, TensorGroup],
        leaves: Mapping[Path, LeafSpec],
        tensors: Mapping[str, TensorSpec],
        *,
        has_in_out_option: bool,
    ) -> None:
        self._candidates = candidates
        self._groups = groups
        self._leaves = leaves
        self._tensors = tensors
        self._has_in_out_option = has_in_out_option

    def choose(self, path: Path) -> TensorLayout:
        """Returns the layout of a leaf in `candidates`, or raises an error if that is unclear."""
        layouts = self._candidates[path]
        if not self._leaves[path].is_requested:
            return layouts[0]
        name = self._groups[path].layers[0].name
        by_orientation = {layout.orientation: layout for layout in layouts}
        if len(by_orientation) == 1:
            self._check_needs_no_through(path, name, layouts[0])
            return layouts[0]

        has_through = bool(self._tensors[name].transforms)
        evidence = self._evidence_after_through if has_through else self._evidence_as_stored
        orientation = evidence.orientation_of(name, has_in_out_option=self._has_in_out_option)
        return by_orientation[orientation]

    @functools.cached_property
    def _evidence_after_through(self) -> "_ModuleEvidence":
        return _ModuleEvidence(self._evidence_by_tensor)

    @functools.cached_property
    def _evidence_as_stored(self) -> "_ModuleEvidence":
        evidence = dict(self._evidence_by_tensor)
        for name, orientations in self._evidence_by_tensor.items():
            if self._tensors[name].is_transposed_by_through:
                evidence[name] = {orientation.opposite for orientation in orientations}
        return _ModuleEvidence(evidence)

    @functools.cached_property
    def _evidence_by_tensor(self) -> dict[str, set[Orientation]]:
        """The orientations for which each tensor is evidence, if any (rule 4a)."""
        by_fit = {}
        for path, layouts in self._candidates.items():
            orientations = _evidence_from_fit(layouts, self._leaves[path])
            if orientations:
                for part in self._groups[path].layers:
                    by_fit[part.name] = orientations

        by_bias = {}
        for name, tensor in self._tensors.items():
            if tensor.orientation_by_bias is not None:
                by_bias[name] = {tensor.orientation_by_bias}

        with_both = by_fit.keys() & by_bias.keys()
        has_bias_misled = any(by_bias[name].isdisjoint(by_fit[name]) for name in with_both)
        return by_fit if has_bias_misled else by_fit | by_bias

    def _check_needs_no_through(self, path: Path, name: str, layout: TensorLayout) -> None:
        """Raises an error if a square leaf that is no kernel may need transposing (rule 4e)."""
        shape = layout.torch_shape
        tensor = self._tensors[name]
        is_square = len(shape) > 1 and shape[-1] == shape[-2] > 1
        if not is_square or tensor.transforms or tensor.is_declared_in_out:
            return
        keys = self._leaves[path].keys
        is_embedding = _EMBEDDING_NAME.search(" ".join([*keys[-2:], *split_name(name)[-2:]]))
        if leaf_kind(keys, name) is not LeafKind.OTHER or is_embedding:
            return

        is_linear = len(shape) == 2 and split_name(name)[-1:] == ("weight",)
        is_renamed_linear = is_linear and keys[-1:] not in [("weight",), ("scale",)]
        has_transposed_peer = not self._transposed_peers.isdisjoint(self._peer_groups(path))
        if is_renamed_linear or has_transposed_peer:
            raise ValueError(
                f"{name!r} is square, so its shape does not show whether {format_path(keys)} holds "
                "its transpose. If it does, pass by_name a through= that swaps the last two axes. "
                "If it does not, name it in in_out=."
            )

    @functools.cached_property
    def _transposed_peers(self) -> set[Hashable]:
        """The peer groups that have a leaf whose tensor `through` transposes."""
        peer_groups: set[Hashable] = set()
        for path in self._candidates:
            name = self._groups[path].layers[0].name
            if self._tensors[name].is_transposed_by_through:
                peer_groups.update(self._peer_groups(path))
        return peer_groups

    def _peer_groups(self, path: Path) -> list[Hashable]:
        """Returns what a leaf shares with its peers: the rank, and the module or the last key."""
        name = self._groups[path].layers[0].name
        rank = len(self._tensors[name].shape)
        return [("module", rank, _module_of(name)), ("key", rank, self._leaves[path].keys[-1:])]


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
