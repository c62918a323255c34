"""A model's weights, in and out. Files need the posthoc extra, unlike the rest of the package."""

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
    """A tree with the structure, dtypes and shardings of `params`, and the values of `source`.

    It reads a tensor at a time, straight into the shards, and each host keeps only its own. Files
    need the `posthoc` extra, and nothing needs torch. A leaf without a tensor is an error, and so
    is a tensor without a leaf, as in `by_name`.

    Args:
        params: The parameters or the variables, or a part of them. They may be
            `ShapeDtypeStruct`s. NNX's random streams are returned as they are.
        source: A folder such as `like` may be in `save_like`, a `.safetensors` file, or a state
            dict.
        convert: A `by_name`, which is `by_name(params)` by default. It may also be your own
            function from `{torch name: NumPy array}` to the tree, which gets all tensors at once.
        ignore: Shell patterns for the torch names of tensors that may have no leaf.

    Examples:
        >>> shapes = {"fc": {"kernel": jax.ShapeDtypeStruct((2, 1), "float32")}}
        >>> weights = {"fc.weight": np.float16([[1, 2]]), "head.bias": np.zeros(1)}
        >>> oe.pytorch.load_weights(shapes, weights, ignore="head.*")["fc"]["kernel"].T
        Array([[1., 2.]], dtype=float32)
    """
    leaves, ignore = Leaves(params), checks.glob_patterns("ignore", ignore)
    if not calling.weights_in(leaves):
        raise ValueError(
            "params has no array to fill. Pass nnx.state(model), or Linen's variables."
        )
    convert = convert_or_default(convert)
    if isinstance(source, str | os.PathLike):
        from optax_ema._io.checkpoints.stored import read
        from optax_ema._io.huggingface.model_folder import open_model_folder

        like = open_model_folder(source, argument="source")
        if isinstance(convert, ByName):
            return convert.load(like, like.lazy_tensors, leaves, ignore)
        source = read(like.lazy_tensors)
    if isinstance(convert, ByName):
        return convert.load_state_dict(source, leaves, ignore)
    with calling.readable_arrays("source", source) as arrays:
        made = _converted(convert, arrays, leaves, ignore)
    return by_name(None).load(made, made, leaves, ())


def _converted(convert: Convert, arrays: Arrays, leaves: Leaves, ignore: tuple[str, ...]) -> Arrays:
    """What a user's own function makes, under the leaves' own names, if that loses no tensor."""
    run = functools.partial(calling.to_tree, convert)
    made, (sent, _) = run(arrays), destinations(run, arrays, arrays)
    used = [name for name, paths in sent.items() if not paths.isdisjoint(leaves)]
    left = arrays.keys() - {*used, *(name for name in arrays if tensors.matches(name, ignore))}
    check_no_unused_tensors(
        [n for n in arrays if n in left and not is_buffer(n, arrays[n])], used, arrays
    )
    return {
        leaves.name(p): tensors.to_numpy(x)
        for p, x in calling.weights_in(made).items()
        if p in leaves
    }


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
    configs, tokenizer, chat templates and model code. Weights that are wider than their tensor are
    rounded without bias, in the same way on each call. It is written a shard at a time, and whole
    or not at all. It needs the `posthoc` extra, but not torch.

    A leaf without a tensor is an error, and so is a new NaN or infinity. A tensor without a leaf is
    an error too, unless it is a buffer or frozen, which are copied, or is tied to one that has a
    leaf. If `params` lie on several hosts, every process calls it, and the first writes.

    Args:
        directory: A local folder that does not exist yet.
        params: The parameters, such as those that `ema_params` gives, with any batch statistics.
        like: The folder of a transformers model, a diffusers component or a PEFT adapter, with
            safetensors. A trainer's run folder stands for its latest checkpoint.
        convert: As in `load_weights`. Your own function must have an `inverse`, and then needs
            several times the model's memory.
        frozen: Shell patterns for the torch names of tensors that are copied if they have no leaf.
        dtype: The dtype of all float tensors, which the config then states.
        config: Entries for `config.json`. With it, one axis of a tensor may differ from that in
            `like`, as for a new head or a grown vocabulary.
    """
    from optax_ema._io.checkpoints import output
    from optax_ema._io.huggingface.export import ExportRequest, export_model
    from optax_ema._io.huggingface.model_folder import open_model_folder

    out = output.check_destination(directory, is_like=True)
    export_model(
        ExportRequest(out, open_model_folder(like), convert, frozen, dtype, config), params
    )
