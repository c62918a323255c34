"""Reading the tensors of a Hugging Face model, one at a time."""

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from optax_ema._io.checkpoints import models, safetensors
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.models import ModelFiles
from optax_ema._io.checkpoints.stored import LazyArray
from optax_ema._io.convert.tensors import clean_names


class ModelFolder(Mapping[str, np.ndarray]):
    """The tensors of a model, by clean name. Those of a module have its prefix, such as "2_Dense.".

    Each access maps the tensor from its file anew, so it takes memory only while it is held.

    Attributes:
        model: The files that hold the weights.
        folder: The folder that they are in.
        lazy_tensors: The shape and dtype of each tensor, for which no data is read.
        shards: The tensors in each safetensors file, by clean name.
        indices: The safetensors files that each index lists.
        added: The tensors that `with_aliases` has added, each with the stored one that it reads.
    """

    def __init__(self, model: ModelFiles) -> None:
        self.model = model
        self.folder = model.folder
        self.lazy_tensors: dict[str, LazyArray] = {}
        self.shards: dict[safetensors.File, dict[str, LazyArray]] = {}
        self.indices: dict[DiskEntry, list[safetensors.File]] = {}
        self.added: dict[str, str] = {}
        self._shard_of: dict[str, safetensors.File] = {}

        # There is one prefix for the top of the folder, and one for each module with weights.
        for prefix, shards in model.shards.items():
            for shard in shards.values():
                self._add_shard(shard, prefix)
            file_or_index = model.files[prefix]
            is_index = bool(safetensors.weight_map(file_or_index))
            if is_index:
                self.indices[file_or_index] = list(shards.values())

    def _add_shard(self, shard: safetensors.File, prefix: str) -> None:
        """Records the tensors of one file, with `prefix` before their clean names."""
        names = [prefix + name for name in clean_names(shard.tree)]
        self.shards[shard] = dict(zip(names, shard.tree.values(), strict=True))
        for name, tensor in self.shards[shard].items():
            # If two shards hold the same tensor, `model.tree` has the index's choice.
            if self.model.tree[prefix + tensor.key] is tensor:
                self.lazy_tensors[name] = tensor
                self._shard_of[name] = shard

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The entries of the folder's config.json, if it has one."""
        return models.config(self.folder)

    def with_aliases(self, sources: Mapping[str, str]) -> "ModelFolder":
        """Returns this model with further names for some of its tensors, each in that one's shard.

        A tied folder stores no head, and thus gets one.
        """
        result = copy.copy(self)
        result.added = self.added | dict(sources)
        result.lazy_tensors = dict(self.lazy_tensors)
        result.shards = {shard: dict(tensors) for shard, tensors in self.shards.items()}
        result._shard_of = dict(self._shard_of)
        for alias, source in sources.items():
            shard = self._shard_of[source]
            result.lazy_tensors[alias] = self.lazy_tensors[source]
            result.shards[shard][alias] = self.lazy_tensors[source]
            result._shard_of[alias] = shard
        return result

    def __getitem__(self, name: str) -> np.ndarray:
        return self._shard_of[name].memory_map(self.lazy_tensors[name].key)

    def __contains__(self, name: object) -> bool:
        return name in self.lazy_tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.lazy_tensors)

    def __len__(self) -> int:
        return len(self.lazy_tensors)
