"""The tensors of a Hugging Face folder, as a model's source or as the form of a new folder."""

from collections.abc import Iterator, Mapping

import numpy as np

from optax_ema._io.checkpoints import finding, listing, models, safetensors, steps
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.models import ModelFiles
from optax_ema._io.checkpoints.stored import LazyArray, Location
from optax_ema._io.convert.tensors import clean_names


class ModelFolder(Mapping[str, np.ndarray]):
    """Each tensor by its clean name, mapped from its file for as long as it is held."""

    def __init__(self, model: ModelFiles) -> None:
        self.model, self.folder = model, model.folder
        # The tensors of each file, by their clean names, and the files of each index.
        self.shards: dict[safetensors.File, dict[str, LazyArray]] = {}
        self.indices: dict[DiskEntry, list[safetensors.File]] = {}
        self._files: dict[str, safetensors.File] = {}
        for prefix, files in model.shards.items():
            for file in files.values():
                names = (prefix + name for name in clean_names(file.tree))
                own = self.shards[file] = dict(zip(names, file.tree.values(), strict=True))
                self._files |= {n: file for n, x in own.items() if model.tree[prefix + x.key] is x}
            if safetensors.weight_map(model.files[prefix]):
                self.indices[model.files[prefix]] = list(files.values())
        self.lazy_tensors = {name: self.shards[file][name] for name, file in self._files.items()}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._files[name].mapped(self.lazy_tensors[name].key)

    def __contains__(self, name: object) -> bool:
        return name in self.lazy_tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.lazy_tensors)

    def __len__(self) -> int:
        return len(self.lazy_tensors)


def open_model_folder(location: Location, argument: str = "like (--like)") -> ModelFolder:
    return model_folder_in(checkpoint_at(location, argument), None, argument)


def model_folder_in(
    checkpoint: DiskEntry, item: str | None, argument: str = "like (--like)"
) -> ModelFolder:
    if not finding.is_readable(checkpoint):
        raise ValueError(f"{checkpoint.path} holds no safetensors. {_remedy(argument)}")
    return ModelFolder(models.choose(checkpoint, item))


def checkpoint_at(location: Location, argument: str = "like (--like)") -> DiskEntry:
    """A model's folder, or the latest checkpoint of a run."""
    given = listing.open_entry(location, _remedy(argument))
    models.refuse_bucket(given)
    is_run = any(steps.is_trainers(name) and x.is_folder for name, x in given.entries.items())
    if models.has_weights(given) and not is_run:
        return given
    latest = finding.find_series(given).checkpoints[-1].entry
    if latest.is_orbax or not (latest.is_folder or finding.is_readable(latest)):
        kind = "an Orbax checkpoint" if latest.is_orbax else "no folder"
        raise ValueError(f"{latest.path} is {kind}. {_remedy(argument)}")
    return latest


def _remedy(argument: str) -> str:
    return (
        f"As {argument}, pass the folder of a transformers model, a diffusers component or a PEFT "
        "adapter, with safetensors. For one on the hub, call huggingface_hub.snapshot_download."
    )
