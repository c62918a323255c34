"""Loading a model's weights from PyTorch's formats, and exporting them as a Hugging Face folder.

Reading and writing files needs the `posthoc` extra, unlike the rest of `optax_ema.pytorch`. So the
modules for files are imported inside the functions that use them.
"""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from jax.typing import DTypeLike

from optax_ema._common import checks
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Params
from optax_ema._io.convert import calling, tensors
from optax_ema._io.convert.by_name import (
    ByName,
    by_name,
    check_no_unused_tensors,
    convert_or_default,
)
from optax_ema._io.convert.calling import Convert
from optax_ema._io.convert.fitting import is_buffer
from optax_ema._io.convert.probing import destinations
from optax_ema._io.convert.tensors import Arrays, StateDict


def load_weights(
    params: Params,
    source: str | os.PathLike[str] | StateDict,
    *,
    convert: Convert | None = None,
    ignore: str | Iterable[str] = (),
) -> Params:
    """Returns the values of `source`, with the structure, dtypes and shardings of `params`.

    It reads a tensor at a time, straight into the shards, and each host keeps only its own. Files
    need the `posthoc` extra, and nothing needs torch. A leaf without a tensor is an error, and so
    is a tensor without a leaf, as in `by_name`.

    Args:
        params: The parameters or the variables, or a part of them. They may be
            `ShapeDtypeStruct`s. NNX's random streams are returned as they are.
        source: A state dict, a `.safetensors` file, or the folder of a transformers model, a
            diffusers component or a PEFT adapter. A trainer's run folder stands for its latest
            checkpoint.
        convert: A `by_name`, which is `by_name(params)` by default. It may also be your own
            function from `{torch name: NumPy array}` to the tree, which gets all tensors at once.
        ignore: Glob patterns for the torch names of tensors that may have no leaf.

    Examples:
        >>> shapes = {"fc": {"kernel": jax.ShapeDtypeStruct((2, 1), "float32")}}
        >>> weights = {"fc.weight": np.float16([[1, 2]]), "head.bias": np.zeros(1)}
        >>> oe.pytorch.load_weights(shapes, weights, ignore="head.*")["fc"]["kernel"].T
        Array([[1., 2.]], dtype=float32)
    """
    leaves = Leaves(params)
    ignore = checks.glob_patterns("ignore", ignore)
    if not calling.weights_in(leaves):
        raise ValueError(
            "params has no array to fill. Pass nnx.state(model), or Linen's variables."
        )
    convert = convert_or_default(convert)
    if isinstance(source, str | os.PathLike):
        return _load_from_path(source, convert, leaves, ignore)
    if isinstance(convert, ByName):
        return convert.load_state_dict(source, leaves, ignore)
    return _load_with_custom_convert(source, convert, leaves, ignore)


def _load_from_path(
    path: str | os.PathLike[str], convert: Convert, leaves: Leaves, ignore: tuple[str, ...]
) -> Params:
    """Returns the tree of `leaves`, with the values of the model in a folder or a file."""
    from optax_ema._io.checkpoints import stored
    from optax_ema._io.huggingface.opening import open_source

    folder = open_source(path)
    if isinstance(convert, ByName):
        # It pairs the tensors by their names and shapes, and then reads one at a time.
        return convert.load(folder, folder.lazy_tensors, leaves, ignore)
    state_dict = stored.read(folder.lazy_tensors)
    return _load_with_custom_convert(state_dict, convert, leaves, ignore)


def _load_with_custom_convert(
    state_dict: StateDict, convert: Convert, leaves: Leaves, ignore: tuple[str, ...]
) -> Params:
    """Returns the tree of `leaves`, with the values that the user's own function computes."""
    with calling.readable_arrays("source", state_dict) as arrays:
        converted = _convert_to_leaf_names(convert, arrays, leaves, ignore)
    # The arrays have their leaves' own names, so a plain `by_name` pairs them. It checks their
    # shapes, and gives them the dtypes and shardings of the leaves.
    return by_name(None).load(arrays=converted, tensor_structs=converted, leaves=leaves, ignore=())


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
) -> None:
    """Writes `params` as a new folder that loads wherever `like` loads.

    The folder has the names, shapes, dtypes and shards of the tensors of `like`, and copies of its
    configs, tokenizer, chat templates and model code. Weights of a higher precision than their
    tensor are stochastically rounded, in the same way on each call. The folder is written a shard
    at a time, and whole or not at all. This needs the `posthoc` extra, but not torch.

    A leaf without a tensor is an error, and so is a new NaN or infinity. A tensor without a leaf is
    copied if it is a buffer or frozen, gets the new value if it is tied to a tensor that has a
    leaf, and is otherwise an error. If `params` lie on several hosts, call this in every process.
    The first one writes.

    Args:
        directory: A local folder that does not exist yet.
        params: The parameters, such as those that `ema_params` gives, with any batch statistics.
        like: The folder of a transformers model, a diffusers component or a PEFT adapter, with
            safetensors. A trainer's run folder stands for its latest checkpoint.
        convert: As in `load_weights`. Your own function must have an `inverse`, and then needs
            several times the model's memory.
        frozen: Glob patterns for the torch names of tensors that are copied if they have no leaf.
        dtype: The dtype of all float tensors, which the config then states.
        config: Entries for `config.json`. With it, one axis of a tensor may differ from that in
            `like`, as for a new head or a grown vocabulary.
    """
    from optax_ema._io.checkpoints import output
    from optax_ema._io.huggingface.export import ExportRequest, export_model
    from optax_ema._io.huggingface.opening import checkpoint_at, open_like

    out = output.check_destination(directory, is_model_folder=True)
    like_folder = open_like(checkpoint_at(like))
    request = ExportRequest(out, like_folder, convert, frozen, dtype, config)
    export_model(request, params)
