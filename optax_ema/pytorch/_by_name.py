"""A ready `convert`, for a Flax model whose names mirror the torch model's."""

import collections
import fnmatch
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._base import checks
from optax_ema._base.trees import Leaves, is_array
from optax_ema._base.types import Leaf, Params, Path
from optax_ema.pytorch import _tensors
from optax_ema.pytorch._convert import random_streams
from optax_ema.pytorch._tensors import StateDict, some

_TORCH_NAMES = dict.fromkeys(("kernel", "scale", "embedding"), "weight")
_TORCH_NAMES |= {"mean": "running_mean", "var": "running_var"}
_BUFFERS = (*_tensors.STATISTICS, "num_batches_tracked")


def by_name(
    params: Params,
    *,
    rename: Mapping[str, str] | Callable[[str], str | None] | None = None,
    in_out: str | Iterable[str] = (),
) -> Callable[[StateDict], Params]:
    """A `convert` from a torch state dict to a tree like `params`, which pairs them by name.

    `a.0.b.weight` pairs with the leaf `kernel`, `scale`, `embedding` or `weight` under `a/0/b`,
    `a/layers/0/b`, `a_0/b` or `a/layers_0/b`, also below Linen's `params` and `batch_stats`.
    `running_mean` and `running_var` pair with `mean` and `var`, and any other name with itself. A
    kernel goes from `(out, in, *window)` to `(*window, in, out)`. The result holds copies, in the
    tensors' dtypes.

    A leaf without a tensor is an error, and a tensor without a leaf gets a warning. It sees only
    names and shapes, so compare the two models' outputs once.

    Args:
        params: The Flax parameters or variables, which may be `ShapeDtypeStruct`s.
        rename: Maps prefixes of torch names to prefixes of paths. Or it is a function of the torch
            name, which gives the path, or None to leave the tensor out.
        in_out: Shell patterns for the torch names of 2-D kernels that are already `(in, out)`, such
            as those of GPT-2's `Conv1D`.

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
    renamed = _renamer(rename)

    def convert(state_dict: StateDict) -> Params:
        arrays = _tensors.named_arrays("state_dict", state_dict)
        spelled = {name: _split(new) for name in arrays if (new := renamed(name)) is not None}
        names = _pair(keys, spelled)
        values, misfits = {}, []
        for path, name in names.items():
            array = arrays[name]
            is_in_out = array.ndim == 2 and any(fnmatch.fnmatchcase(name, p) for p in patterns)
            if keys[path][-1:] == ("kernel",) and array.ndim > 1 and not is_in_out:
                array = array.transpose(*range(2, array.ndim), 1, 0)
            if array.shape == shapes[path]:
                values[path] = array
            else:
                misfits.append(
                    f"{name!r} gives {array.shape} for {leaves.show(path)} {shapes[path]}"
                )

        used = set(names.values())
        spare = [name for name in spelled if name not in used and not name.endswith(_BUFFERS)]
        if len(values) < len(keys):
            lacking = [leaves.name(path) for path in keys if path not in names]
            raise ValueError(
                f"The names or shapes do not mirror. Leaves without a tensor: {some(lacking)}. "
                f"Tensors without a leaf: {some(spare)}. Misfits: {some(misfits)}. "
                "Pass rename= for names, and in_out= for kernels that are already (in, out). If a "
                "loader lacks a frozen weight or a buffer, pass it weights=."
            )
        if spare:
            warnings.warn(
                f"These tensors have no leaf, and are left out: {some(spare)}. If that is meant, "
                "as for a tied weight, let a function as rename give None for them.",
                stacklevel=2,
            )
        return leaves.rebuild({path: _copy(array) for path, array in values.items()})

    return convert


def _split(name: str) -> Path:
    return tuple(key for key in re.split("[./]", name) if key)


def _renamer(rename: object) -> Callable[[str], str | None]:
    if callable(rename):
        return rename
    if not isinstance(rename, Mapping | None):
        raise TypeError(
            f"rename is {rename!r}. Pass a dict of prefixes, or a function of the name."
        )
    prefixes = {_split(old): _split(new) for old, new in (rename or {}).items()}

    def renamed(name: str) -> str:
        keys = _split(name)
        length = next((n for n in range(len(keys), -1, -1) if keys[:n] in prefixes), None)
        return name if length is None else "/".join(prefixes[keys[:length]] + keys[length:])

    return renamed


def _pair(leaves: Mapping[Path, Path], tensors: Mapping[str, Path]) -> dict[Path, str]:
    """Each leaf's tensor. The closest spelling wins, and one that is ambiguous pairs nothing."""

    def in_torch(keys: Path) -> Path:
        return (*keys[:-1], *(_TORCH_NAMES.get(key, key) for key in keys[-1:]))

    def inside_collection(keys: Path) -> Path:
        return keys[1:] if keys[:1] in (("params",), ("batch_stats",)) else keys

    names: dict[Path, str] = {}
    for index_form, trim, last_key in itertools.product(
        (_as_is, _plain_indices), (_as_is, inside_collection), (_as_is, in_torch)
    ):
        used = set(names.values())
        sides = collections.defaultdict[Path, tuple[list[Path], list[str]]](lambda: ([], []))
        for path in leaves.keys() - names.keys():
            sides[index_form(last_key(trim(leaves[path])))][0].append(path)
        for name in tensors.keys() - used:
            sides[index_form(tensors[name])][1].append(name)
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
