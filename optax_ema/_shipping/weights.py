"""Writing parameters as a Hugging Face folder, in the names and layouts of its tensors."""

import warnings

import jax
import numpy as np
from jax.experimental import multihost_utils

from optax_ema._base.messages import some
from optax_ema._base.trees import Leaves
from optax_ema._base.types import Params, Path
from optax_ema._checkpoints.orbax import epath
from optax_ema._checkpoints.stored import read
from optax_ema._convert import calling, tensors
from optax_ema._convert.by_name import by_name
from optax_ema._convert.calling import Convert, LackError, MisfitError
from optax_ema._convert.inverse import inverse
from optax_ema._shipping.like import Like

_IN_PYTHON = (
    "If the layers are scanned, the kernels are Conv1D's or the names differ, call "
    "oe.pytorch.save_like(out, params, like=like, convert=oe.pytorch.by_name(params, stacked=..., "
    "in_out=..., rename=...))."
)


def write(out: epath.Path, params: Params, like: Like, convert: Convert | None = None) -> None:
    params = jax.tree.map(lambda x: tensors.to_numpy(x) if tensors.is_tensor(x) else x, params)
    leaves = Leaves(params)
    if convert is None and (paths := own_names(leaves, like)) is not None:
        arrays = {name: tensors.to_numpy(leaves[path]) for name, path in paths.items()}
    else:
        converted = inverse(fitting(params, like, convert), read(like.tensors))(params)
        arrays = {_spelled(like)[name]: array for name, array in converted.items()}

    is_shared = not all(getattr(x, "is_fully_addressable", True) for x in leaves.values())
    if is_shared:  # All have seen that `out` is free before the first one makes it.
        multihost_utils.sync_global_devices("optax_ema: model gathered")
    try:
        if not is_shared or jax.process_index() == 0:
            shapes = {name: array.shape for name, array in arrays.items()}
            like.write(out, shapes, lambda names: ((name, arrays[name]) for name in names))
    finally:
        if is_shared:
            multihost_utils.sync_global_devices("optax_ema: model written")


def own_names(leaves: Leaves, like: Like) -> dict[str, Path] | None:
    """Each tensor's leaf, if all leaves have a tensor's name, with `.` or `/` between the keys."""
    spelled, paths = _spelled(like), calling.weights_in(leaves)
    for separator in "/.":
        names = {tensors.clean(leaves.name(path).replace("/", separator)): path for path in paths}
        if names.keys() <= spelled.keys() and len(names) == len(paths):
            return {spelled[name]: path for name, path in names.items()}
    return None


def fitting(params: Params, like: Like, convert: Convert | None = None) -> Convert:
    """`convert` or its default, once a run on the shapes alone has shown that it makes `params`."""
    chosen, leaves = by_name(params) if convert is None else convert, Leaves(params)
    zeros = {
        name: np.broadcast_to(np.zeros((), like.tensors[own].dtype), like.tensors[own].shape)
        for name, own in _spelled(like).items()
    }
    try:
        with warnings.catch_warnings(action="ignore"):  # Like.write names the spare tensors.
            made = Leaves(chosen(zeros))
    except KeyError as error:
        raise ValueError(
            f"convert needs {error}, which {like.path} lacks. It has {some(zeros)}."
        ) from error
    except (LackError, MisfitError) as error:
        remedy = f" {_IN_PYTHON}" * (convert is None)
        raise ValueError(f"The weights do not fit {like.path}. {error}{remedy}") from None
    if lacking := [leaves.show(path) for path in calling.weights_in(leaves) if path not in made]:
        raise ValueError(
            f"convert makes no leaf at {some(lacking)} from {like.path}, so those would be lost. "
            "Pass a convert that makes all of params, or leave them out, as for a tied weight."
        )
    return chosen


def _spelled(like: Like) -> dict[str, str]:
    """The tensors' names, under the clean ones that a `convert` knows them by."""
    return dict(zip(tensors.clean_all(like.tensors), like.tensors, strict=True))
