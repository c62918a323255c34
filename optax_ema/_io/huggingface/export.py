"""Exporting parameters as a new folder: the checks, and the pairing of leaves with tensors."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from optax_ema._common import checks
from optax_ema._common.messages import short_list
from optax_ema._common.trees import Leaves
from optax_ema._common.types import DType, Leaf, Params, Path, Shape, Unchecked
from optax_ema._io.checkpoints import stored
from optax_ema._io.checkpoints.hosts import Hosts
from optax_ema._io.checkpoints.paths import FilePath
from optax_ema._io.convert import calling, tensors
from optax_ema._io.convert.by_name import ByName, convert_or_default
from optax_ema._io.convert.calling import Convert
from optax_ema._io.convert.inverse import inverse
from optax_ema._io.convert.pairing import TensorPairing
from optax_ema._io.convert.ties import tied_names
from optax_ema._io.huggingface import aliases, configs, lora, rounding, sizes, ties, writer
from optax_ema._io.huggingface.loading import with_head_if_needed
from optax_ema._io.huggingface.model_folder import ModelFolder
from optax_ema._io.huggingface.stale import check_no_stale_tensors
from optax_ema._io.huggingface.values import Fetch, TensorValues, unrounded_value

_RENAME_ADVICE = (
    "Pair them with by_name's rename= (--rename), as its describe(like) shows. A new layer needs a "
    "like that has it."
)
_STATE_DICT_ADVICE = (
    "Is like of the same model? transformers renames some tensors as it loads them. For the names "
    "of state_dict(), pass a like from save_pretrained(..., save_original_format=False)."
)


class ExportRequest(NamedTuple):
    """The arguments of `save_like`, except for the parameters. `export_model` checks them.

    Attributes:
        out: The path of the new folder.
        like: The existing folder, whose form the new one takes.
        convert: A `by_name`, or the user's own function from named tensors to the pytree. By
            default, the tensors and the leaves pair by name.
        frozen: Glob patterns for the tensors that are copied from `like` if they have no leaf.
        dtype: The dtype of all float tensors, or None to keep those of `like`.
        config: Entries for config.json. If it is given, one axis of a tensor may change its size.
        tied: The name that each alias is tied to.
        lora_scale: The number by which the JAX model multiplies an adapter's `a @ b`.
    """

    out: FilePath
    like: ModelFolder
    convert: Convert | None = None
    frozen: Unchecked = ()
    dtype: Unchecked = None
    config: Unchecked = None
    tied: Unchecked = None
    lora_scale: Unchecked = None


def export_model(request: ExportRequest, params: Params, fetch: Fetch | None = None) -> list[str]:
    """Writes `params` as a new folder in the form of `request.like`.

    Args:
        request: Where and how to write.
        params: A pytree of arrays, or a torch state dict. With `fetch`, shapes are enough.
        fetch: Gives the values of the leaves in place of `params`, so that each leaf is in memory
            only while it is needed. The command uses it for weights that are still on disk.

    Returns:
        The names of the files and subfolders of `like` that are left out of the new folder.
    """
    frozen = checks.glob_patterns("frozen", request.frozen)
    dtype = rounding.checked_dtype(request.dtype)
    entries = configs.checked_entries(request.like.folder, request.config)
    load_factors = lora.load_factors(request.like, request.lora_scale)

    leaves = Leaves(jax.tree.map(_torch_to_numpy, params))
    has_all_leaves = all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves.values())
    hosts = Hosts(is_alone=has_all_leaves)
    if fetch is None:
        _check_has_values(leaves)

    pair = functools.partial(_pair, request, leaves, frozen)
    leaves, pairing = with_head_if_needed(request.like, pair)
    fetch = fetch or functools.partial(_fetch_from_memory, leaves)

    with_heads = ties.with_possible_heads(request.like, pairing, frozen, entries)
    named_ties = ties.named_ties(request.tied, with_heads)
    new_value = functools.partial(unrounded_value, pairing, with_heads, fetch)
    sources, is_untied = ties.find_ties(
        pairing, with_heads, named=named_ties, frozen=frozen, entries=entries, new_value=new_value
    )
    check_no_stale_tensors(pairing, with_heads, following=sources)

    like = with_heads if is_untied else request.like
    new_shapes = _changed_shapes(pairing, sources, like)
    sizes.check_sizes(like, new_shapes, entries)
    if is_untied:
        entries[aliases.TIE_ENTRY] = False
    new_configs = configs.changed_configs(like.folder, entries, dtype)

    sources = ties.with_ties_by_identity(sources, pairing, leaves)
    values = TensorValues(pairing, sources, like, dtype, fetch, load_factors)
    return writer.write(request.out, like, values.compute, new_configs, hosts)


def _torch_to_numpy(leaf: Leaf) -> Leaf:
    """Returns a torch tensor as a NumPy array, and any other leaf as it is."""
    return tensors.to_numpy(leaf) if tensors.is_tensor(leaf) else leaf


def _fetch_from_memory(leaves: Leaves, wanted: dict[Path, DType]) -> Iterator[tuple[Path, Leaf]]:
    """Yields the wanted leaves. It is the `Fetch` for parameters that already have values."""
    for path in wanted:
        if path in leaves:
            yield path, leaves[path]


def _check_has_values(leaves: Leaves) -> None:
    """Raises an error if any leaf is only a `ShapeDtypeStruct`."""
    paths = [path for path, leaf in leaves.items() if isinstance(leaf, jax.ShapeDtypeStruct)]
    if paths:
        names = short_list(leaves.quoted_name(path) for path in paths)
        raise TypeError(f"params has only the shapes of {names}. Pass real arrays.")


def _apply_inverse(convert: Convert, leaves: Leaves, like: ModelFolder) -> tensors.Arrays:
    """Returns the leaves as named tensors, through the inverse of the user's own `convert`.

    Such a function takes all the tensors at once, so all of `like` is read into memory.
    """
    old_tensors = stored.read(like.lazy_tensors)
    _check_makes_every_leaf(convert, old_tensors, leaves)
    tree_to_tensors = inverse(convert, old_tensors)
    return tree_to_tensors(leaves.rebuild({}))


def _check_makes_every_leaf(convert: Convert, old_tensors: tensors.Arrays, leaves: Leaves) -> None:
    """Raises an error unless `convert` runs on the tensors of `like`, and makes all of `leaves`."""
    try:
        converted = calling.to_tree(convert, old_tensors)
    except calling.MissingTensorError as error:
        # The advice in that message, from "If" on, is for loading an optimizer's state.
        cause = str(error).partition(". If")[0]
        raise calling.MissingTensorError(
            f"{cause}. Pass a convert for the tensors of like: {short_list(old_tensors)}."
        ) from None

    required = calling.weights_in(leaves).keys() - calling.plain_attributes(leaves)
    missing = [path for path in leaves if path in required and path not in converted]
    if missing:
        names = short_list(leaves.quoted_name(path) for path in missing)
        raise ValueError(
            f"convert makes no leaf at {names}, so those would be lost. Pass a convert that makes "
            "all of params."
        )


def _without_duplicate_names(leaves: Leaves, like: ModelFolder) -> Leaves:
    """Drops each leaf that `like` lacks and that is only another name for a leaf that it has.

    A torch state dict has a tied weight under all its names, such as "embed.weight" and
    "lm_head.weight". A folder may have only the first, and the second would then have no tensor.
    """
    arrays = {}
    for path, leaf in leaves.items():
        if isinstance(leaf, np.ndarray):
            arrays[leaves.name(path)] = leaf
    names_in_like = {name for name in arrays if tensors.clean_name(name) in like}
    other_names = arrays.keys() - names_in_like

    duplicates = tied_names(other_names, names_in_like, arrays) if names_in_like else {}
    removed = {path: None for path in leaves if leaves.name(path) in duplicates}
    return Leaves(leaves.rebuild(removed))


def _pair(
    request: ExportRequest, leaves: Leaves, frozen: tuple[str, ...], like: ModelFolder
) -> tuple[Leaves, TensorPairing]:
    """Returns the leaves to write, paired with the tensors of `like`. Each must have one."""
    convert = convert_or_default(request.convert)
    if not isinstance(convert, ByName):
        # The inverse of the user's function gives a state dict, which then pairs by name.
        leaves = Leaves(_apply_inverse(convert, leaves, like))
        convert = ByName()
    leaves = _without_duplicate_names(leaves, like)

    is_state_dict = any("." in leaves.name(path) for path in leaves)
    pairing = convert.pair(
        like.lazy_tensors,
        leaves,
        ignore=(*frozen, *like.added),
        may_resize=request.config is not None,
        remedy=_STATE_DICT_ADVICE if is_state_dict else _RENAME_ADVICE,
    )
    if not pairing.pieces:
        raise ValueError("params has no array to write. Pass the model's parameters.")
    # `by_name(through=...)` takes a function for loading and one for exporting. This checks, on the
    # old tensors, that the second undoes the first.
    pairing.check_transforms(like)
    return leaves, pairing


def _changed_shapes(
    pairing: TensorPairing, sources: dict[str, str], like: ModelFolder
) -> dict[str, Shape]:
    """Returns the new shape of each tensor whose shape changes, with those that follow one."""
    resized = {name: pairing.exported_shape(name) for name in pairing.resized}
    shapes = {}
    for name, tensor in like.lazy_tensors.items():
        shape = resized.get(sources.get(name, name), tensor.shape)
        if shape != tensor.shape:
            shapes[name] = shape
    return shapes
