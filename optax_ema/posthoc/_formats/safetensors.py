"""Safetensors files, through the safetensors package."""

import json
import os
import re
from collections.abc import Mapping
from types import ModuleType

import numpy as np
from jax.sharding import Sharding

from optax_ema.posthoc._formats.orbax import epath
from optax_ema.posthoc._formats.stored import Stored, reading

SUFFIX, _INDEX = ".safetensors", ".safetensors.index.json"
# What Hugging Face's libraries call a model's weights, in the order of preference.
_STEMS = ("model", "diffusion_pytorch_model", "adapter_model")
_FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", **_FLOAT8}
_DTYPES |= {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}


def weights_in(path: epath.Path) -> epath.Path | None:
    """The file, or the index of shards, with the weights of a checkpoint at `path`."""
    if not path.is_dir():
        return path if path.name.endswith((SUFFIX, _INDEX)) else None
    files = (path / f"{stem}{suffix}" for stem in _STEMS for suffix in (_INDEX, SUFFIX))
    return next((file for file in files if file.exists()), None)


def is_shard(path: epath.Path) -> bool:
    return bool(re.search(r"-\d+-of-\d+\.safetensors$", path.name))


def tree_of(path: epath.Path) -> dict[str, Stored]:
    if not path.name.endswith(_INDEX):
        return File(path).tree
    with reading(path):
        shards = dict(json.loads(path.read_text())["weight_map"])
    files = {shard: File(path.parent / shard) for shard in dict.fromkeys(shards.values())}
    for name, shard in shards.items():
        if name not in files[shard].tree:
            raise ValueError(
                f"{files[shard].path} lacks {name!r}, which {path.name} lists in it. "
                "Restore it from a copy."
            )
    return {name: files[shard].tree[name] for name, shard in shards.items()}


class File:
    def __init__(self, path: epath.Path) -> None:
        self.path, self.tree, safetensors = path, {}, _package()
        with reading(path), safetensors.safe_open(os.fspath(path), "numpy") as file:
            self.metadata = file.metadata()
            for name in file.keys():  # noqa: SIM118  # It is no dict.
                header = file.get_slice(name)
                code = header.get_dtype()
                self.tree[name] = Stored(
                    header.get_shape(), _DTYPES[code], self, name, code in _FLOAT8
                )

    def read(self, wanted: Mapping[str, Sharding | None]) -> dict[str, np.ndarray]:
        with reading(self.path):
            # The package gives NumPy no float8, except as the bytes of every array in the file.
            if any(self.tree[name].reads_whole_store for name in wanted):
                return {
                    name: np.frombuffer(raw["data"], self.tree[name].dtype).reshape(raw["shape"])
                    for name, raw in _package().deserialize(self.path.read_bytes())
                    if name in wanted
                }
            # Opened anew each time, so that the pages that were read do not stay in memory.
            with _package().safe_open(os.fspath(self.path), "numpy") as file:
                return {name: file.get_tensor(name) for name in wanted}


def write(
    path: epath.Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str] | None
) -> None:
    # It would write a transposed array's memory as it lies.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    _package().numpy.save_file(contiguous, os.fspath(path), metadata)


def _package() -> ModuleType:
    try:  # On first use, so that those who have only Orbax checkpoints need not install it.
        import safetensors.numpy
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Safetensors files need their package. Run: pip install safetensors", name=error.name
        ) from error
    return safetensors
