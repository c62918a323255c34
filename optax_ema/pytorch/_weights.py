"""Loading a model's weights from PyTorch's formats, and exporting them as a Hugging Face folder."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from jax.typing import DTypeLike

from optax_ema._common import checks
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Params
from optax_ema._io.checkpoints import stored
from optax_ema._io.convert import calling, tensors
from optax_ema._io.convert.by_name import (
    ByName,
    check_no_unused_tensors,
    convert_or_default,
)
from optax_ema._io.convert.calling import Convert
from optax_ema._io.convert.fitting import is_buffer
from optax_ema._io.convert.probing import destinations
from optax_ema._io.convert.tensors import Arrays, StateDict
from optax_ema._io.huggingface import lora
from optax_ema._io.huggingface.loading import ScaledTensors, with_head_if_needed
from optax_ema._io.huggingface.model_folder import ModelFolder
from optax_ema._io.huggingface.opening import checkpoint_at, open_like, open_source


def load_weights(
    params: Params,
    source: str | os.PathLike[str] | StateDict,
    *,
    convert: Convert | None = None,
    ignore: str | Iterable[str] = (),
    lora_scale: float | None = None,
) -> Params:
    """Returns the values of `source`, with the structure, dtypes and shardings of `params`.

    It reads a tensor at a time, straight into the shards, and each host keeps only its own. Files
    need the `safetensors` package, and nothing needs torch. A leaf without a tensor is an error,
    and so is a tensor without a leaf, as in `by_name`. A head that a tied folder does not store is
    filled from the embedding.

    Args:
        params: The parameters or the variables, or a part of them. They may be
            `ShapeDtypeStruct` objects. NNX's random streams are returned as they are.
        source: A state dict, a `.safetensors` file, or the folder of a transformers model, a
            diffusers component or a PEFT adapter. A trainer's run folder stands for the model at
            its top, or else for its latest checkpoint.
        convert: A `by_name`, which is `by_name(params)` by default. It may also be your own
            function from `{torch name: NumPy array}` to the tree, which gets all tensors at once.
        ignore: Glob patterns for the torch names of tensors that may have no leaf.
        lora_scale: The number by which your model multiplies `a @ b`, which is 1 for `nnx.LoRA`. An
            adapter whose own scale is not 1 needs it. The `b` factors are then rescaled, so that
            both sides add the same matrix.

    Examples:
        >>> shapes = {"fc": {"kernel": jax.ShapeDtypeStruct((2, 1), "float32")}}
        >>> weights = {"fc.weight": np.float16([[1, 2]]), "head.bias": np.zeros(1)}
        >>> oe.pytorch.load_weights(shapes, weights, ignore="head.*")["fc"]["kernel"].T
        Array([[1., 2.]], dtype=float32)
    """
    if isinstance(params, str | os.PathLike):
        raise TypeError(
            f"params is the path {os.fspath(params)!r}. Call load_weights(params, source), with "
            "the model's parameters first."
        )
    leaves = Leaves(params)
    ignore = checks.glob_patterns("ignore", ignore)
    if not calling.weights_in(leaves):
        raise ValueError(
            "params has no array to fill. Pass nnx.state(model), or Linen's variables, and then "
            "the source."
        )
    convert = convert_or_default(convert)
    if isinstance(source, str | os.PathLike):
        return _load_from_path(source, convert, leaves, ignore, lora_scale)
    if lora_scale is not None:
        raise ValueError(
            "lora_scale is given, but a state dict does not hold the adapter's own scale. Pass "
            "the adapter's folder as source."
        )
    if isinstance(convert, ByName):
        return convert.load_state_dict(source, leaves, ignore)
    return _load_with_custom_convert(source, convert, leaves, ignore)


def _load_from_path(
    path: str | os.PathLike[str],
    convert: Convert,
    leaves: Leaves,
    ignore: tuple[str, ...],
    lora_scale: float | None,
) -> Params:
    """Returns the tree of `leaves`, with the values of the model in a folder or a file."""
    stored_folder = open_source(path)
    factors = lora.load_factors(stored_folder, lora_scale)

    def load(folder: ModelFolder) -> Params:
        may_be_unused = (*ignore, *folder.added)
        if isinstance(convert, ByName):
            # It pairs the tensors by their names and shapes, and then reads one at a time.
            arrays = ScaledTensors(folder, factors)
            return convert.load(arrays, folder.lazy_tensors, leaves, may_be_unused)
        state_dict = ScaledTensors(stored.read(folder.lazy_tensors), factors)
        return _load_with_custom_convert(state_dict, convert, leaves, may_be_unused)

    return with_head_if_needed(stored_folder, load)


def _load_with_custom_convert(
    state_dict: StateDict, convert: Convert, leaves: Leaves, ignore: tuple[str, ...]
) -> Params:
    """Returns the tree of `leaves`, with the values that the user's own function computes."""
    with calling.readable_arrays("source", state_dict) as arrays:
        converted = _convert_to_leaf_names(convert, arrays, leaves, ignore)
    # The arrays have their leaves' own names, so a plain `by_name` pairs them. It checks their
    # shapes, and gives them the dtypes and shardings of the leaves.
    return ByName().load(arrays=converted, tensor_structs=converted, leaves=leaves, ignore=())


def _convert_to_leaf_names(
    convert: Convert, arrays: Arrays, leaves: Leaves, ignore: tuple[str, ...]
) -> Arrays:
    """Calls the user's function, and returns its value for each of `leaves`, by the leaf's name."""
    converted = calling.to_tree(convert, arrays)
    _check_loses_no_tensor(convert, arrays, leaves, ignore)
    named_arrays = {}
    for path, value in calling.weights_in(converted).items():
        if path in leaves:
            named_arrays[leaves.name(path)] = tensors.to_numpy(value)
    return named_arrays


def _check_loses_no_tensor(
    convert: Convert, arrays: Arrays, leaves: Leaves, ignore: tuple[str, ...]
) -> None:
    """Raises an error if a tensor reaches no leaf, unless it is ignored, a buffer or tied."""
    # `destinations` runs the function on marked arrays, to see which leaves each tensor ends up in.
    run_convert = functools.partial(calling.to_tree, convert)
    paths_of_tensor, _ = destinations(run_convert, inputs=arrays, traced=arrays.keys())

    used = []
    unused = []
    for name, paths in paths_of_tensor.items():
        if not paths.isdisjoint(leaves):
            used.append(name)
        elif not tensors.matches_any_glob(name, ignore) and not is_buffer(name, arrays[name]):
            unused.append(name)
    check_no_unused_tensors(unused, used, arrays)


def save_like(
    directory: str | os.PathLike[str],
    params: Params,
    *,
    like: str | os.PathLike[str],
    convert: Convert | None = None,
    frozen: str | Iterable[str] = (),
    dtype: DTypeLike | None = None,
    config: Mapping[str, Any] | None = None,
    tied: Mapping[str, str] | None = None,
    lora_scale: float | None = None,
) -> None:
    """Writes `params` as a new folder that loads wherever `like` loads.

    The folder has the names, shapes, dtypes and shards of the tensors of `like`, and copies of its
    configs, tokenizer, chat templates and model code. Weights of a higher precision than their
    tensor are stochastically rounded, in the same way on each call. The folder is written a shard
    at a time, and whole or not at all. It needs `safetensors` and `tqdm`, but not torch.

    A leaf without a tensor is an error, and so is a new NaN or infinity. A tensor without a leaf is
    copied if it is a buffer or frozen, gets the new value if it is tied to a tensor that has a
    leaf, and is otherwise an error. A model's own head that has moved away from its embedding is
    written untied, if `like` is a decoder-only model, and is an error otherwise. If `params` lie on
    several hosts, call this in every process. The first one writes.

    Args:
        directory: A local folder that does not exist yet, or is empty.
        params: The parameters, such as those that `ema_params` gives, with any batch statistics.
        like: The folder of a transformers model, a diffusers component or a PEFT adapter, with
            safetensors. A trainer's run folder stands for the model at its top, or else for its
            latest checkpoint.
        convert: As in `load_weights`. Your own function must have an `inverse`, and then needs
            several times the model's memory.
        frozen: Glob patterns for the torch names of tensors that are copied if they have no leaf.
            A tied head stays tied, unless its exact name is among them.
        dtype: The dtype of all float tensors, which the config then states.
        config: Entries for `config.json`. With it, one axis of a tensor may differ from that in
            `like`, as for a new head or a grown vocabulary. An entry must then have the new size.
        tied: Maps the torch name of a tensor without a leaf to the name whose new value it gets.
            Both may be modules. A tied head, and an alias in a model of transformers, need no
            entry.
        lora_scale: As in `load_weights`.
    """
    # Imported here, because loading needs nothing of the writer.
    from optax_ema._io.checkpoints import output
    from optax_ema._io.huggingface.export import ExportRequest, export_model

    if not isinstance(directory, str | os.PathLike):
        raise TypeError(
            f"directory is a {type(directory).__name__}. Call save_like(directory, params, "
            "like=...), with the path of the new folder first."
        )
    out = output.check_destination(directory, is_model_folder=True)
    like_folder = open_like(checkpoint_at(like))
    request = ExportRequest(out, like_folder, convert, frozen, dtype, config, tied, lora_scale)
    export_model(request, params)
