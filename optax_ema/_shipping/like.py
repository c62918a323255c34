"""A Hugging Face folder as the form of a new one: the same files, with other values."""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax.numpy as jnp
import numpy as np

from optax_ema._base.dtypes import saturated
from optax_ema._base.messages import some, warn
from optax_ema._checkpoints import finding, models, orbax, output, safetensors, steps
from optax_ema._checkpoints.orbax import epath
from optax_ema._checkpoints.stored import Location, Stored, read

# A config, a tokenizer, a chat template or a model's code.
_DESCRIBES = re.compile(r".*\.(json|txt|jinja|py|model|tiktoken|spm|vocab|codes)|.*\.model\.v\d+")
_DOES_NOT = re.compile(
    r".*\.index\.(.+\.)?json|trainer_state\.json|.*_results?\.(json|txt)|zero_to_fp32\.py"
)
# Further chat templates, and the modules of sentence-transformers, such as 1_Pooling.
_SUBFOLDERS = re.compile(r"additional_chat_templates|\d+_[A-Z]\w+")


class Like:
    """`tensors` are those of all its shards, by name."""

    def __init__(self, location: Location, item: str | None = None) -> None:
        path = _checkpoint(location)
        models.warn_of_others([path], item)
        self.path = models.choose(path, item).file
        self._shards = safetensors.files_of(self.path)
        self.tensors = {n: x for file in self._shards.values() for n, x in file.tree.items()}

    def write(
        self,
        out: epath.Path,
        shapes: Mapping[str, tuple[int, ...]],
        values: Callable[[list[str]], Iterable[tuple[str, np.ndarray]]],
    ) -> None:
        """Writes one shard at a time. `values` gives those of its tensors that `shapes` lists."""
        self._check(shapes)
        with output.drafted(out) as draft:
            for file in self._other_files():
                with output.writing(out):
                    shutil.copyfile(file, _made(draft / file.relative_to(self.path.parent)))
            for name, shard in self._shards.items():
                given = values([key for key in shard.tree if key in shapes])
                arrays = {key: _cast(array, shard.tree[key]) for key, array in given}
                arrays |= read({key: x for key, x in shard.tree.items() if key not in shapes})
                with output.writing(out):
                    safetensors.write(_made(draft / name), arrays, shard.metadata)
                del arrays

    def _check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        if not shapes:
            raise ValueError(f"There is no array to write in the place of those in {self.path}.")
        for name, shape in shapes.items():
            if shape != self.tensors[name].shape:
                raise ValueError(
                    f"{name!r} has the shape {shape}, but {self.tensors[name].shape} in "
                    f"{self.path}. Pass a like (--like) of the same model."
                )
        if copied := [name for name in self.tensors if name not in shapes]:
            warn(
                f"These tensors have no leaf, so they are copied from {self.path}: {some(copied)}. "
                "That is right for frozen weights and constant buffers, and for nothing else."
            )

    def _other_files(self) -> Iterator[epath.Path]:
        if self.path.name not in self._shards:
            yield self.path  # The index holds as it is, since no name, shape or dtype changes.
        # With this, transformers would look for an adapter's weights beside a model's.
        foreign = "adapter_config.json" if self.path.name.startswith("model") else None
        for entry in models.entries(self.path.parent):
            for file in models.entries(entry) if _SUBFOLDERS.fullmatch(entry.name) else [entry]:
                describes = _DESCRIBES.fullmatch(file.name) and not _DOES_NOT.fullmatch(file.name)
                if describes and file.name != foreign and not file.is_dir():
                    yield file


def _checkpoint(location: Location) -> epath.Path:
    remedy = (
        "As like (--like), pass the folder of a transformers model, a diffusers component or a "
        "PEFT adapter, with safetensors. For a model on the hub, huggingface_hub.snapshot_download "
        "gives one."
    )
    given = orbax.existing(location, remedy)
    is_run = any(path.is_dir() and steps.is_trainers(path) for path in models.entries(given))
    if models.at_top(given) and not is_run:
        return given
    try:
        latest = finding.find(given)[-1].path
    except ValueError as error:
        raise ValueError(f"{str(error).removesuffix(finding.KINDS).rstrip()} {remedy}") from None
    if orbax.is_step(latest):
        raise ValueError(f"{latest} is an Orbax checkpoint. {remedy}")
    return latest


def _made(file: epath.Path) -> epath.Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def _cast(array: np.ndarray, tensor: Stored) -> np.ndarray:
    """A float of 16 bits or more may be rounded. Any other dtype must hold the values exactly."""
    if array.dtype == tensor.dtype:
        return array
    may_round = jnp.issubdtype(tensor.dtype, jnp.floating) and tensor.dtype.itemsize > 1
    with np.errstate(all="ignore"):
        cast = saturated(array, tensor.dtype).astype(tensor.dtype)
        if may_round and jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize > 1:
            is_kept = np.array_equal(np.isfinite(cast), np.isfinite(array))
        else:  # The codes of a quantised weight are no approximation of the weight.
            is_kept = not may_round and np.array_equal(cast.astype(array.dtype), array)
    if not is_kept:
        raise ValueError(
            f"{tensor.key!r} is {tensor.dtype} in {tensor.store.path}, which cannot stand for its "
            f"values in {array.dtype}. Pass a like (--like) whose dtype is wide enough, and that "
            "is quantised only if the weights are."
        )
    return cast
