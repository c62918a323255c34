"""The entries of a folder's config and of its index, where the new folder's differ."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from optax_ema._common.types import Unchecked
from optax_ema._io.checkpoints import models
from optax_ema._io.checkpoints.listing import DiskEntry

_DTYPE_KEYS = ("dtype", "torch_dtype")  # Those of transformers 5, and of its earlier versions.


def _dumped(value: Any) -> bytes:
    text = json.dumps(value, indent=2, ensure_ascii=False, default=lambda x: np.asarray(x).tolist())
    return f"{text}\n".encode()


def configs_of(
    folder: DiskEntry, entries: Unchecked, dtype: np.dtype | None
) -> dict[DiskEntry, bytes]:
    """Each `config.json` that changes: the model's, and those of its transformers as modules."""
    if not isinstance(entries, Mapping | None):
        raise TypeError(f'config is {entries!r}. Pass a dict of entries, as {{"vocab_size": 100}}.')
    if entries and "config.json" not in folder.entries:
        raise ValueError(f"{folder.path} has no config.json to change. Pass config={{}}, or none.")
    configs = {folder: _updated(models.config(folder), entries)} if entries else {}
    for part in (folder, *models.modules(folder)) if dtype is not None else ():
        config = configs.get(part, models.config(part))
        # diffusers has no such entry, and any other module would take it for an argument.
        has_entry = "model_type" in config or (
            part is folder and "modules.json" not in part.entries
        )
        if has_entry and "config.json" in part.entries and "_diffusers_version" not in config:
            stated = config if config.keys() & _DTYPE_KEYS else config | {"dtype": None}
            configs[part] = _with_dtype(stated, dtype)
    return {part.entries["config.json"]: _dumped(config) for part, config in configs.items()}


def _updated(config: dict[str, Any], entries: Mapping[str, Any]) -> dict[str, Any]:
    """An inner config, such as `text_config`, is updated too. Any other entry is replaced."""
    new = config | dict(entries)
    for key, value in entries.items():
        if key.endswith("_config") and isinstance(value, Mapping) and config.get(key):
            new[key] = _updated(config[key], value)
    # The old head's labels would otherwise decide the size of the new one, or name its classes.
    labels = {"num_labels", "id2label", "label2id"}
    stale = labels - entries.keys() if entries.keys() & {"num_labels", "id2label"} else ()
    return {key: value for key, value in new.items() if key not in stale}


def _with_dtype(config: dict[str, Any], dtype: Any) -> dict[str, Any]:
    inner = {k: x for k, x in config.items() if isinstance(x, dict) and "model_type" in x}
    new = {key: dtype.name for key in _DTYPE_KEYS if key in config}
    return config | new | {key: _with_dtype(x, dtype) for key, x in inner.items()}


def index_of(file: DiskEntry, size: int, new_size: int, more_parameters: int) -> bytes:
    """The index, for tensors of `new_size` bytes in place of `size`."""
    if size == new_size and not more_parameters:
        return file.path.read_bytes()
    metadata = (file.json.get("metadata") or {}) | {"total_size": new_size}
    if "total_parameters" in metadata:
        metadata["total_parameters"] += more_parameters
    return _dumped(file.json | {"metadata": metadata})
