"""Stage 1 of pairing: describes each leaf and each tensor, with the options of `by_name` applied.

The later stages see only these descriptions, and never an array's values.

1a. `rename` gives each tensor its target paths. Most have one: `fc.weight` has `fc/weight`, or
    `head/weight` under `rename={"fc": "head"}`. A fused tensor has several: `qkv.weight` has
    `q/weight`, `k/weight` and `v/weight` under `rename={"qkv": ("q", "k", "v")}`. A tensor that is
    renamed to None has none.
1b. A key of `rename` that starts some tensor's name applies only at the start of names. Any other
    key applies anywhere. With the tensors `h.bias` and `a.h.w1.bias`, and
    `rename={"h": "layers", "w1": "up"}`, the paths are `layers/bias` and `a/h/up/bias`.
1c. `through` may change a tensor's shape. If it pads `embed.weight` from (3, 2) to (5, 2), the
    later stages see (5, 2).
1d. A matrix's bias shows which axis has the outputs. `fc.weight` of (6, 2) is `(out, in)` beside
    an `fc.bias` of (6,), and `(in, out)` beside one of (2,).
1e. `through` transposes a tensor if its last two axes differ, and have changed places afterwards.
"""

import enum
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax

from optax_ema._common import checks
from optax_ema._common.names import Rename, matching_prefixes, split_path
from optax_ema._common.stacks import Stacks
from optax_ema._common.types import Leaf, Path, Shape, Unchecked
from optax_ema._io.convert.tensors import matches_any_glob
from optax_ema._io.convert.through import TensorTransform, Through


class ByNameOptions(NamedTuple):
    """The keyword arguments of `by_name`, after validation."""

    rename: Rename
    in_out: tuple[str, ...]
    stacks: Stacks
    ignore: tuple[str, ...]
    through: Through

    @classmethod
    def from_arguments(
        cls,
        *,
        rename: Unchecked = None,
        in_out: Unchecked = (),
        stacked: Unchecked = None,
        ignore: Unchecked = (),
        through: Unchecked = None,
    ) -> "ByNameOptions":
        """Returns the options for what a user has passed, or raises an error that names one."""
        return cls(
            in_out=checks.glob_patterns("in_out", in_out),
            ignore=checks.glob_patterns("ignore", ignore),
            rename=Rename(rename, split_name, may_split=True),
            stacks=Stacks(stacked),
            through=Through(through),
        )


class Orientation(enum.Enum):
    """The order of a tensor's input and output axes. A Flax kernel is always `(in, out)`."""

    OUT_IN = enum.auto()  # Torch's usual order. Any tensor but a matrix counts as this too.
    IN_OUT = enum.auto()  # A matrix that is already in Flax's order, as in GPT-2's `Conv1D`.

    @property
    def opposite(self) -> "Orientation":
        """The orientation of the transpose."""
        return Orientation.IN_OUT if self is Orientation.OUT_IN else Orientation.OUT_IN


class LeafSpec(NamedTuple):
    """What is known of a leaf before it is paired.

    Attributes:
        name: Its path as text, such as `h/fc/kernel`.
        struct: Its shape, dtype and sharding.
        is_requested: Whether the caller wants it loaded or exported. If the caller asks for only a
            part of the model, the other leaves are paired too, since they show how the requested
            ones are laid out. It is no error if they have no tensor that fits.
        is_optional: Whether it stays as it is if no tensor has its name, as a RoPE table does.
    """

    name: str
    struct: jax.ShapeDtypeStruct
    is_requested: bool = True
    is_optional: bool = False

    @property
    def keys(self) -> Path:
        """The keys of its name. Unlike its path, they are also split at any dot inside a key."""
        return split_name(self.name)


class TensorSpec(NamedTuple):
    """What is known of a tensor before it is paired.

    Attributes:
        target_paths: Its paths after `rename` (rules 1a and 1b).
        transforms: The entries of `through` that apply to it, in order.
        shape: Its shape after those transforms (rule 1c).
        may_be_unused: Whether it needs no leaf, because `ignore` names it or `rename` drops it.
        is_declared_in_out: Whether `in_out` names it.
        orientation_by_bias: The orientation that its bias shows, if any (rule 1d).
        is_transposed_by_through: Whether its shape shows that `through` transposes it (rule 1e).
    """

    target_paths: list[Path]
    transforms: list[TensorTransform]
    shape: Shape
    may_be_unused: bool
    is_declared_in_out: bool
    orientation_by_bias: Orientation | None
    is_transposed_by_through: bool

    @property
    def is_fused(self) -> bool:
        """Whether `rename` splits it among several leaves."""
        return len(self.target_paths) > 1


def split_name(name: str) -> Path:
    """Returns the keys of a name, whether dots or slashes separate them."""
    return split_path(name.replace(".", "/"))


def describe_tensors(structs: Mapping[str, Leaf], options: ByNameOptions) -> dict[str, TensorSpec]:
    """Returns the `TensorSpec` of each tensor, given its shape and dtype."""
    target_paths = _target_paths(structs, options.rename)

    transforms: dict[str, list[TensorTransform]] = {}
    shapes: dict[str, Shape] = {}
    for name, struct in structs.items():
        transforms[name], shapes[name] = options.through.transforms_for(name, struct.shape)

    specs = {}
    for name in structs:
        specs[name] = TensorSpec(
            target_paths=target_paths[name],
            transforms=transforms[name],
            shape=shapes[name],
            may_be_unused=not target_paths[name] or matches_any_glob(name, options.ignore),
            is_declared_in_out=matches_any_glob(name, options.in_out),
            orientation_by_bias=_orientation_by_bias(name, shapes),
            is_transposed_by_through=_is_transpose(shapes[name], structs[name].shape),
        )
    return specs


def _target_paths(names: Collection[str], rename: Rename) -> dict[str, list[Path]]:
    """Returns each tensor's paths after `rename` (rules 1a and 1b)."""
    leading_keys: set[Path] = set()
    for name in names:
        leading_keys.update(matching_prefixes(split_name(name), rename.prefixes))
    inner_keys = rename.prefixes.keys() - leading_keys
    return {name: rename(name, inner=inner_keys) for name in names}


def _is_transpose(shape: Shape, original: Shape) -> bool:
    """Returns whether a shape is another than `original`, by a swap of its last two axes."""
    if shape == original or len(original) < 2:
        return False
    *leading, rows, columns = original
    return shape == (*leading, columns, rows)


def _orientation_by_bias(name: str, shapes: Mapping[str, Shape]) -> Orientation | None:
    """Returns the orientation of a matrix if the length of its bias shows it (rule 1d)."""
    shape = shapes[name]
    if len(shape) != 2 or shape[0] == shape[1]:
        return None
    bias_shape = shapes.get(name.removesuffix("weight") + "bias")
    if bias_shape == (shape[0],):
        return Orientation.OUT_IN
    if bias_shape == (shape[1],):
        return Orientation.IN_OUT
    return None
