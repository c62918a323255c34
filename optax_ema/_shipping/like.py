"""The tensors of a Hugging Face folder, as a model's source or as the form of a new folder."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from optax_ema._checkpoints import finding, models, orbax, safetensors, steps
from optax_ema._checkpoints.orbax import epath
from optax_ema._checkpoints.stored import Location, Stored
from optax_ema._convert.tensors import clean_all

MODULE = re.compile(r"\d+_[A-Z]\w+")  # The subfolders of sentence-transformers, such as 2_Dense.


class Like(Mapping[str, np.ndarray]):
    """Each tensor by its clean name, mapped from its file for as long as it is held."""

    def __init__(
        self, location: Location, item: str | None = None, argument: str = "like (--like)"
    ) -> None:
        self.path = models.choose(_checkpoint(location, argument), item).file
        self.folder = self.path.parent
        modules = (p for p in models.entries(self.folder) if MODULE.fullmatch(p.name))
        further = {f"{p.name}.": top[0] for p in modules if (top := models.at_top(p))}
        # The tensors of each file, by their clean names, and the files of each index.
        self.shards: dict[safetensors.File, dict[str, Stored]] = {}
        self.indices: dict[epath.Path, list[safetensors.File]] = {}
        self._files: dict[str, safetensors.File] = {}
        for prefix, path in ({"": self.path} | further).items():
            files, listed = safetensors.files_of(path), safetensors.weight_map(path)
            for shard, file in files.items():
                names = (prefix + name for name in clean_all(file.tree))
                own = self.shards[file] = dict(zip(names, file.tree.values(), strict=True))
                self._files |= {
                    n: file for n, x in own.items() if listed.get(x.key, shard) == shard
                }
            if listed:
                self.indices[path] = list(files.values())
        self.forms = {name: self.shards[file][name] for name, file in self._files.items()}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._files[name].mapped(self.forms[name].key)

    def __contains__(self, name: object) -> bool:
        return name in self.forms

    def __iter__(self) -> Iterator[str]:
        return iter(self.forms)

    def __len__(self) -> int:
        return len(self.forms)


def _checkpoint(location: Location, argument: str) -> epath.Path:
    remedy = (
        f"As {argument}, pass the folder of a transformers model, a diffusers component or a "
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
