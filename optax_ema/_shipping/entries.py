"""The entries of a folder's config and of its index, where the new folder's differ."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from optax_ema._base.types import Unchecked
from optax_ema._checkpoints.orbax import epath
from optax_ema._checkpoints.stored import reading

_DTYPE_KEYS = ("dtype", "torch_dtype")  # Those of transformers 5, and of its earlier versions.


def read_json(file: epath.Path) -> Any:
    with reading(file):
        return json.loads(file.read_bytes())


def _dumped(value: Any) -> bytes:
    text = json.dumps(value, indent=2, ensure_ascii=False, default=lambda x: np.asarray(x).tolist())
    return f"{text}\n".encode()


def config_of(folder: epath.Path, entries: Unchecked, dtype: np.dtype | None) -> bytes | None:
    """The new `config.json`, or None if the old one holds."""
    file = folder / "config.json"
    if not isinstance(entries, Mapping | None):
        raise TypeError(f'config is {entries!r}. Pass a dict of entries, as {{"vocab_size": 100}}.')
    if entries and not file.exists():
        raise ValueError(f"{folder} has no config.json to change. Pass config={{}}, or none.")
    if not (entries or (dtype is not None and file.exists())):
        return None
    config = _updated(read_json(file), entries or {})
    if dtype is not None and "_diffusers_version" not in config:  # diffusers has no such entry.
        config = _with_dtype(
            config if config.keys() & _DTYPE_KEYS else config | {"dtype": None}, dtype
        )
    return _dumped(config)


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


def _with_dtype(config: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    inner = {k: x for k, x in config.items() if isinstance(x, dict) and "model_type" in x}
    new = {key: dtype.name for key in _DTYPE_KEYS if key in config}
    return config | new | {key: _with_dtype(x, dtype) for key, x in inner.items()}


def index_of(file: epath.Path, size: int, new_size: int, more_parameters: int) -> bytes:
    """The index, for tensors of `new_size` bytes in place of `size`."""
    if size == new_size and not more_parameters:
        return file.read_bytes()
    index = read_json(file)
    metadata = index["metadata"] = (index.get("metadata") or {}) | {"total_size": new_size}
    if "total_parameters" in metadata:
        metadata["total_parameters"] += more_parameters
    return _dumped(index)
