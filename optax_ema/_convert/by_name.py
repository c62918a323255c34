"""A ready `convert`, for a Flax model whose names mirror the torch model's."""

import collections
import fnmatch
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._base import checks
from optax_ema._base.messages import some, warn
from optax_ema._base.trees import Leaves, is_array, show
from optax_ema._base.types import Leaf, Params, Path
from optax_ema._convert import calling, tensors
from optax_ema._convert.calling import LackError, MisfitError, random_streams
from optax_ema._convert.tensors import Arrays, StateDict
from optax_ema._names import Rename, Stacks, checked_axis, inside_collection, split

_Name = TypeVar("_Name")
_Shape: TypeAlias = tuple[int, ...]

_TORCH_NAMES = dict.fromkeys(("kernel", "scale", "embedding"), "weight")
_TORCH_NAMES |= {"mean": "running_mean", "var": "running_var"}
_BUFFERS = (*tensors.STATISTICS, "num_batches_tracked", tensors.EXTRA_STATE)
_FROZEN = "If a loader lacks a frozen weight or a buffer, pass it weights=."


def by_name(
    params: Params,
    *,
    rename: Mapping[str, str] | Callable[[str], str | None] | None = None,
    in_out: str | Iterable[str] = (),
    stacked: Mapping[str, int] | None = None,
) -> Callable[[StateDict], Params]:
    """A `convert` from a torch state dict to a tree like `params`, which pairs them by name.

    `a.0.b.weight` pairs with the leaf `kernel`, `scale`, `embedding` or `weight` under `a/0/b`,
    `a/layers/0/b`, `a_0/b` or `a/layers_0/b`, also below Linen's `params` and `batch_stats`.
    `running_mean` and `running_var` pair with `mean` and `var`, and any other name with itself. A
    kernel goes from `(out, in, *window)` to `(*window, in, out)`. A `Linear` also fits the kernels
    `(in, heads, dim)` and `(heads, dim, out)` of attention, and its bias `(heads, dim)`. The result
    holds copies, in the tensors' dtypes.

    A leaf without a tensor is an error, and a tensor without a leaf gets a warning. It sees only
    names and shapes, so compare the two models' outputs once.

    Args:
        params: The Flax parameters or variables, which may be `ShapeDtypeStruct`s.
        rename: Maps prefixes of torch names to prefixes of paths. Or it is a function of the torch
            name, which gives the path, or None to leave the tensor out.
        in_out: Shell patterns for the torch names of 2-D kernels that are already `(in, out)`, such
            as those of GPT-2's `Conv1D`.
        stacked: Maps the path of a stack of layers to the axis that `scan` runs over, as
            `{"model/layers": 0}`. Its leaves are made of the tensors under `model.layers.0`,
            `model.layers.1` and so on. It applies after `rename`.

    Examples:
        >>> params = {"head": {"kernel": jnp.zeros((2, 1))}}
        >>> convert = oe.pytorch.by_name(params, rename={"fc": "head"})
        >>> print(convert({"fc.weight": np.float32([[1, 2]])})["head"]["kernel"].T)
        [[1. 2.]]
    """
    leaves = Leaves(params)
    streams, patterns = random_streams(leaves), checks.patterns("in_out", in_out)
    shapes = {p: np.shape(x) for p, x in leaves.items() if is_array(x) or isinstance(x, float)}
    keys = {path: _split(leaves.name(path)) for path in shapes if path not in streams}
    renamed, stacks = Rename(rename, _split), Stacks(stacked)
    in_stacks = {path: k for path, k in keys.items() if stacks.path_above(k) is not None}
    if unused := stacks.axes.keys() - set(map(stacks.path_above, in_stacks.values())):
        raise ValueError(
            f"stacked has {show(min(unused))}, under which params has no leaf. Pass the path of a "
            f"stack. Those of params include {some(map(leaves.name, keys))}."
        )

    def laid_out(name: str, array: np.ndarray, path: Path, shape: _Shape) -> np.ndarray:
        is_in_out = array.ndim == 2 and any(fnmatch.fnmatchcase(name, p) for p in patterns)
        if keys[path][-1:] == ("kernel",) and array.ndim > 1 and not is_in_out:
            array = array.transpose(*range(2, array.ndim), 1, 0)
        return array.reshape(shape) if _has_heads(keys[path], shape, array.shape) else array

    def convert(state_dict: StateDict) -> Params:
        with calling.readable("state_dict", state_dict) as arrays:
            return converted(arrays)

    def converted(arrays: Arrays) -> Params:
        spelled = {name: new for name in arrays if (new := renamed(name)) is not None}
        alone = _pair(keys, spelled)
        paired = set(alone.values())
        groups = stacks.layers_in((k, name) for name, k in spelled.items() if name not in paired)
        layers = _pair(
            {p: k for p, k in in_stacks.items() if p not in alone}, {k: k for k in groups}
        )
        names = {p: [name] for p, name in alone.items()} | {p: groups[k] for p, k in layers.items()}

        fitting, misfits = {}, []
        for path, own in names.items():
            shape, axis = shapes[path], None
            if path in layers:
                axis = _axis(stacks, keys[path], shape, len(own))
                shape = shape[:axis] + shape[axis + 1 :]
            parts = [laid_out(name, arrays[name], path, shape) for name in own]
            if wrong := [(n, x.shape) for n, x in zip(own, parts, strict=True) if x.shape != shape]:
                misfits.append(
                    "{!r} gives {} for {} {}".format(*wrong[0], leaves.show(path), shape)
                )
            else:
                fitting[path] = parts, axis

        used = set(itertools.chain(*names.values()))
        spare = [name for name in spelled if name not in used and not name.endswith(_BUFFERS)]
        if len(fitting) < len(keys):
            lacking = [leaves.name(path) for path in keys if path not in names]
            raise (MisfitError if misfits else LackError)(
                f"The names or shapes do not mirror. Leaves without a tensor: {some(lacking)}. "
                f"Tensors without a leaf: {some(spare)}. Misfits: {some(misfits)}. Pass rename= "
                "for names, stacked= for scanned layers, and in_out= for kernels that are already "
                f"(in, out). {_FROZEN} For a fused qkv, or any other misfit, write a convert of "
                "your own."
            )
        if spare:
            warn(
                f"These tensors have no leaf, and are left out: {some(spare)}. If that is meant, "
                "as for a tied weight, let a function as rename give None for them."
            )
        whole = ((p, xs[0] if i is None else np.stack(xs, i)) for p, (xs, i) in fitting.items())
        return leaves.rebuild({path: _copy(array) for path, array in whole})

    return convert


def _axis(stacks: Stacks, keys: Path, shape: _Shape, layers: int) -> int:
    try:
        return checked_axis(keys, shape, stacks.axis(keys), layers, _FROZEN)
    except ValueError as error:
        raise LackError(*error.args) from None


def _has_heads(keys: Path, shape: _Shape, flat: _Shape) -> bool:
    """Whether the leaf is a Linear's kernel or bias, with one axis split into heads."""
    if (keys[-1:], len(flat), len(shape)) not in ((("kernel",), 2, 3), (("bias",), 1, 2)):
        return False
    return flat in ((*shape[:i], math.prod(shape[i : i + 2]), *shape[i + 2 :]) for i in (0, 1))


def _split(name: str) -> Path:
    return split(name.replace(".", "/"))


def _pair(leaves: Mapping[Path, Path], tensors: Mapping[_Name, Path]) -> dict[Path, _Name]:
    """Each leaf's tensor. The closest spelling wins, and one that is ambiguous pairs nothing."""

    def in_torch(keys: Path) -> Path:
        return (*keys[:-1], *(_TORCH_NAMES.get(key, key) for key in keys[-1:]))

    names: dict[Path, _Name] = {}
    for index_form, trim, last_key in itertools.product(
        (_as_is, _plain_indices), (_as_is, inside_collection), (_as_is, in_torch)
    ):
        used = set(names.values())
        sides = collections.defaultdict[Path, tuple[list[Path], list[_Name]]](lambda: ([], []))
        for path in leaves.keys() - names.keys():
            sides[index_form(last_key(trim(leaves[path])))][0].append(path)
        for name in tensors.keys() - used if sides else ():
            if (keys := index_form(tensors[name])) in sides:
                sides[keys][1].append(name)
        names |= {a[0]: b[0] for a, b in sides.values() if len(a) == len(b) == 1}
    return {path: names[path] for path in leaves if path in names}


def _as_is(keys: Path) -> Path:
    return keys


def _plain_indices(keys: Path) -> Path:
    """`a/0`, for that and for `a/layers/0`, `a_0` and `a/layers_0`."""
    path = re.sub(r"_(?=\d+(/|$|_\d))", "/", "/".join(keys))
    return _split(re.sub(r"(^|/)(layers/)+(?=\d+(/|$))", "/", path))


def _copy(array: np.ndarray) -> Leaf:
    # Outside 64-bit mode, a JAX array would not keep a 64-bit dtype.
    is_kept = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    # JAX reads its input later, when the owner may have changed it.
    return jnp.array(array).block_until_ready() if is_kept else array.copy()
