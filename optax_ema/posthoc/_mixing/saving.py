"""Writing a sum of trees on disk: as Orbax, as a safetensors file or as a Hugging Face folder."""

from collections.abc import Iterator

import numpy as np

from optax_ema._base.trees import Leaves
from optax_ema._base.types import Params, Path
from optax_ema._checkpoints import output, safetensors, stored
from optax_ema._checkpoints.orbax import epath
from optax_ema._shipping import weights
from optax_ema._shipping.like import Like
from optax_ema.posthoc._mixing.loading import load
from optax_ema.posthoc._mixing.sums import Mix


def save(
    mix: Mix, out: epath.Path, like: Like | None, params: Params = None, *, widened: bool = False
) -> list[str]:
    """Returns what a user should know of the result. The last arguments are those of `load`."""
    if like and params is None:
        outline = stored.outline(mix.latest.leaves)
        if (names := weights.own_names(Leaves(outline), like)) is not None:
            _save_by_shards(mix, out, like, names)
            return []
        weights.fitting(outline, like)  # So a misfit is known before the sums are taken.
    (tree,) = load(mix, params, widened=widened)
    if like:
        weights.write(out, tree, like)
        return []
    store = next((leaf.store for leaf in mix.latest.leaves.values()), None)
    source, notes = store if isinstance(store, safetensors.File) else None, []
    if left_out := output.write(out, tree, source.metadata if source else None):
        notes.append(f"Masked-out or empty leaves, written as None or not at all: {left_out}")
    if source and out.suffix != safetensors.SUFFIX:
        notes.append(
            "Safetensors went in, and the result is an Orbax checkpoint. For a folder that "
            "from_pretrained loads, pass --like with the folder of the model or of the run."
        )
    return notes


def _save_by_shards(mix: Mix, out: epath.Path, like: Like, paths: dict[str, Path]) -> None:
    """Takes each shard's sums when it is written, so that the whole mean is never in memory."""
    leaves, names = mix.latest.leaves, {path: name for name, path in paths.items()}
    # A sum is rounded only once, to the dtype that it is written in.
    widened = {p for p, name in names.items() if leaves[p].dtype != like.tensors[name].dtype}

    def values(wanted: list[str]) -> Iterator[tuple[str, np.ndarray]]:
        for path, (total,) in mix.sums([paths[name] for name in wanted], {}, widened):
            yield names[path], total

    like.write(out, {name: leaves[path].shape for name, path in paths.items()}, values)
