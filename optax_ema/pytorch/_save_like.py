"""`save_like`, which needs the posthoc extra, unlike the rest of optax_ema.pytorch."""

import os

from optax_ema._base.types import Params
from optax_ema._convert.calling import Convert


def save_like(
    directory: str | os.PathLike[str],
    params: Params,
    *,
    like: str | os.PathLike[str],
    convert: Convert | None = None,
) -> None:
    """Writes `params` as a new folder that loads wherever `like` loads.

    The folder has the names, shapes and dtypes of the tensors of `like`, its shards and metadata,
    and copies of its config, tokenizer, chat template and model code. It is written whole or not at
    all. It needs the `posthoc` extra, but not torch.

    A leaf without a tensor is an error. A tensor without a leaf is copied, with a warning. If
    `params` are sharded over several hosts, every process calls it, and the first writes.

    Args:
        directory: A local folder that does not exist yet.
        params: The parameters, such as those that `ema_params` gives.
        like: The folder of a transformers model, a diffusers component or a PEFT adapter, with
            safetensors. A trainer's run folder stands for its latest checkpoint.
        convert: The loaders' function from `{torch name: NumPy array}` to a tree like `params`,
            which must have an `inverse`. With None, `params` has the tensors' own names, or else
            `by_name(params)` is used.
    """
    from optax_ema._checkpoints import output
    from optax_ema._shipping.like import Like
    from optax_ema._shipping.weights import write

    write(output.check(directory, is_like=True), params, Like(like), convert)
