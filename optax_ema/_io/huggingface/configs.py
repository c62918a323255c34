"""The JSON entries that differ in the new folder: those of its configs, and those of an index."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from optax_ema._common.types import Unchecked
from optax_ema._io.checkpoints import models
from optax_ema._io.checkpoints.listing import DiskEntry

_Config: TypeAlias = dict[str, Any]

_DTYPE_KEYS = ("dtype", "torch_dtype")  # The key in transformers 5, and in earlier versions.
_LABEL_KEYS = ("num_labels", "id2label", "label2id", "label_names", "label_descriptions")
_GENERATION_CONFIG = "generation_config.json"
EMA_STEP_ENTRY = "optimization_step"  # The `EMAModel` of diffusers saves its count in the config.


@dataclasses.dataclass
class ShardSizes:
    """The size of one shard's tensors, in the old folder and in the new one."""

    old_bytes: int = 0
    new_bytes: int = 0
    added_parameters: int = 0


def checked_entries(folder: DiskEntry, entries: Unchecked) -> _Config:
    """Returns the user's `config` as a dict, or raises an error if the folder cannot take it."""
    if not isinstance(entries, Mapping | None):
        raise TypeError(
            f"config is a {type(entries).__name__}. Pass a dict of the entries that change, as "
            '{"vocab_size": 100}, or the to_dict() of a config of transformers.'
        )
    # An empty dict changes no file, and is how a user allows a resized tensor without a config.
    if entries and "config.json" not in folder.entries:
        raise ValueError(
            f"{folder.path} has no config.json to change. Pass config={{}}, or none. For an "
            "adapter with other settings, let PEFT save an untrained one, and pass it as like."
        )

    entries = dict(entries or {})
    if isinstance(entries.get("id2label"), list | tuple):
        entries["id2label"] = dict(enumerate(entries["id2label"]))
    if "vocab_size" in entries and models.config(folder).get("text_config"):
        # A model of text and images reads the size from its inner config.
        inner_entries = entries.get("text_config") or {}
        entries["text_config"] = {"vocab_size": entries["vocab_size"], **inner_entries}
    if EMA_STEP_ENTRY in models.config(folder) and EMA_STEP_ENTRY not in entries:
        raise ValueError(
            f"like (--like) is an EMA of diffusers, whose {EMA_STEP_ENTRY} would resume the warmup "
            f'of another run. Pass config={{"{EMA_STEP_ENTRY}": count}} with the count of your '
            "EMA, or export like the plain model, such as unet."
        )
    return entries


def changed_configs(
    folder: DiskEntry, entries: Mapping[str, Any], dtype: np.dtype | None
) -> dict[DiskEntry, bytes]:
    """Returns the new contents of each config that changes, by its file in `folder`.

    Args:
        folder: The existing model's folder.
        entries: Entries for the config at the top. Those that generation_config.json has too are
            changed there as well, since it would override them.
        dtype: The new dtype of the weights, or None. It is recorded in the config of each
            transformers model, at the top or in a module.
    """
    changed: dict[DiskEntry, _Config] = {}  # By the folder that the config is in.
    if entries:
        changed[folder] = _with_entries(models.config(folder), entries)
    if dtype is not None:
        for part in (folder, *models.modules(folder)):
            config = changed[part] if part in changed else models.config(part)
            if _records_dtype(part, config, is_top=part is folder):
                changed[part] = _with_dtype(config, dtype)
    contents = {part.entries["config.json"]: _to_json(config) for part, config in changed.items()}

    generation_config = models.config(folder, _GENERATION_CONFIG) if entries else {}
    text_entries = {**(entries.get("text_config") or {}), **entries}
    in_both = {key: value for key, value in text_entries.items() if key in generation_config}
    if in_both:
        contents[folder.entries[_GENERATION_CONFIG]] = _to_json(generation_config | in_both)
    return contents


def _check_totals(index: DiskEntry) -> None:
    """Raises an error if `updated_index` could not change an index's totals."""
    metadata = index.json.get("metadata") or {}
    total = metadata.get("total_parameters", 0)
    if not isinstance(total, int):
        raise ValueError(
            f"{index.path} has a total_parameters of {json.dumps(total)[:20]}, which cannot be "
            "updated. Remove that entry, or set it to the number of parameters."
        )


def updated_index(
    index: DiskEntry, shard_sizes: Sequence[ShardSizes], added_tensors: Mapping[str, str]
) -> bytes:
    """Returns the contents of an index, with its totals updated for the new sizes of its shards.

    Args:
        index: The old index.
        shard_sizes: The sizes of the shards that it lists.
        added_tensors: The shard's file name for each tensor that the index lacks.
    """
    old_bytes = sum(sizes.old_bytes for sizes in shard_sizes)
    new_bytes = sum(sizes.new_bytes for sizes in shard_sizes)
    added_parameters = sum(sizes.added_parameters for sizes in shard_sizes)
    if new_bytes == old_bytes and added_parameters == 0:
        return index.path.read_bytes()

    _check_totals(index)
    old_metadata = index.json.get("metadata") or {}
    metadata = old_metadata | {"total_size": new_bytes}
    if "total_parameters" in metadata:
        metadata["total_parameters"] += added_parameters
    weight_map = index.json["weight_map"] | added_tensors
    return _to_json(index.json | {"metadata": metadata, "weight_map": weight_map})


def _with_entries(config: _Config, entries: Mapping[str, Any]) -> _Config:
    """Returns a config with `entries` set in it.

    An inner config, such as `text_config`, is updated entry by entry. Any other value is replaced.
    """
    updated = config | dict(entries)
    for key, value in entries.items():
        is_inner_config = key.endswith("_config") and isinstance(value, Mapping)
        if is_inner_config and config.get(key):
            updated[key] = _with_entries(config[key], value)

    # The old head's labels would otherwise decide the size of the new one, or name its classes.
    if entries.keys() & {"num_labels", "id2label", "num_classes"}:
        for key in _LABEL_KEYS:
            if key not in entries:
                updated.pop(key, None)
    has_one_label = entries.get("num_labels") == 1 or len(entries.get("id2label") or ()) == 1
    if has_one_label and updated.get("problem_type") == "single_label_classification":
        del updated["problem_type"]  # transformers rejects it for one label, and infers another.
    return updated


def _records_dtype(folder: DiskEntry, config: _Config, *, is_top: bool) -> bool:
    """Returns whether the config in `folder` is a transformers model's, and so takes a dtype.

    diffusers has no such entry. A sentence-transformers module such as Pooling would take it for an
    argument of its constructor.
    """
    if "config.json" not in folder.entries or "_diffusers_version" in config:
        return False
    if "model_type" in config:
        return True
    is_sentence_model = "modules.json" in folder.entries
    return is_top and not is_sentence_model


def _with_dtype(config: _Config, dtype: np.dtype) -> _Config:
    """Returns a config that states `dtype`. The entry is added if the config has none."""
    updated = _replace_dtypes(config, dtype)
    if not any(key in config for key in _DTYPE_KEYS):
        updated["dtype"] = dtype.name
    return updated


def _replace_dtypes(config: _Config, dtype: np.dtype) -> _Config:
    """Returns a config with each existing dtype entry replaced, in its inner configs too.

    Only a config with a `model_type` has a dtype of a model. One such as `quantization_config`
    may have a key of that name for something else.
    """
    updated: _Config = {}
    for key, value in config.items():
        if isinstance(value, dict) and "model_type" in value:
            updated[key] = _replace_dtypes(value, dtype)
        elif key in _DTYPE_KEYS:
            updated[key] = dtype.name
        else:
            updated[key] = value
    return updated


def _to_json(value: Any) -> bytes:
    """Returns the contents of a JSON file. NumPy's and JAX's values become numbers and lists."""
    text = json.dumps(
        value, indent=2, ensure_ascii=False, default=lambda array: np.asarray(array).tolist()
    )
    return f"{text}\n".encode()
