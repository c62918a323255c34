"""Reading the tensors of a Hugging Face model, one at a time."""

from collections.abc import Iterator, Mapping

import numpy as np

from optax_ema._io.checkpoints import safetensors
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
    """

    def __init__(self, model: ModelFiles) -> None:
        self.model = model
        self.folder = model.folder
        self.lazy_tensors: dict[str, LazyArray] = {}
        self.shards: dict[safetensors.File, dict[str, LazyArray]] = {}
        self.indices: dict[DiskEntry, list[safetensors.File]] = {}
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

    def __getitem__(self, name: str) -> np.ndarray:
        return self._shard_of[name].memory_map(self.lazy_tensors[name].key)

    def __contains__(self, name: object) -> bool:
        return name in self.lazy_tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.lazy_tensors)

    def __len__(self) -> int:
        return len(self.lazy_tensors)
