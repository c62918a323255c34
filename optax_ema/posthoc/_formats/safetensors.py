"""Safetensors files, through the safetensors package."""

import json
import os
import pathlib
import re
from collections.abc import Mapping
from types import ModuleType

import jax
import numpy as np

from optax_ema._base.placement import host_device
from optax_ema.posthoc._formats.orbax import epath, ocp
from optax_ema.posthoc._formats.stored import BATCH, Least, Part, Stored, reading

SUFFIX = ".safetensors"
_INDEX = re.compile(r"\.safetensors\.index(\.[\w-]+)?\.json$")
_SHARD = re.compile(r"-\d+-of-\d+(\.[\w-]+)?\.safetensors$")

# The package gives NumPy no float8, except as the bytes of a whole file. Orbax reads two kinds.
_DTYPES: dict[str, tuple[str, Least]] = {
    "F8_E4M3": ("float8_e4m3fn", "array"),
    "F8_E5M2": ("float8_e5m2", "array"),
    "F8_E8M0": ("float8_e8m0fnu", "store"),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", "store"),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", "store"),
    "BOOL": ("bool", "rows"),
    "BF16": ("bfloat16", "rows"),
    "C64": ("complex64", "rows"),
}
_DTYPES |= {
    f"{kind[0].upper()}{bits}": (f"{kind}{bits}", "rows")
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}


def is_whole(path: epath.Path) -> bool:
    """Whether the name is that of a whole model: an index, or a file that is no shard."""
    is_single = path.suffix == SUFFIX and not _SHARD.search(path.name)
    return is_single or bool(_INDEX.search(path.name))


def tree_of(path: epath.Path) -> dict[str, Stored]:
    files = files_of(path)
    if not _INDEX.search(path.name):
        return files[path.name].tree
    return {name: files[shard].tree[name] for name, shard in _weight_map(path).items()}


def files_of(path: epath.Path) -> dict[str, "File"]:
    """A file itself, or the shards of an index, by their names."""
    if not _INDEX.search(path.name):
        return {path.name: File(path)}
    shards = _weight_map(path)
    files = {shard: File(path.parent / shard) for shard in dict.fromkeys(shards.values())}
    for name, shard in shards.items():
        if name not in files[shard].tree:
            raise ValueError(
                f"{files[shard].path} lacks {name!r}, which {path.name} lists in it. "
                "Restore it from a copy."
            )
    return files


def _weight_map(index: epath.Path) -> dict[str, str]:
    with reading(index):
        shards = dict(json.loads(index.read_bytes())["weight_map"])
        paths = set(map(pathlib.PurePath, set(shards.values())))
    for path in paths:
        if path.anchor or ".." in path.parts:
            raise ValueError(
                f"{index} names the file {str(path)!r}, which leads outside its folder. Put the "
                "shards beside the index, and list them by their names alone."
            )
    return shards


class File:
    def __init__(self, path: epath.Path) -> None:
        self.path, self.tree, safetensors = path, dict[str, Stored](), _package()
        with reading(path), safetensors.safe_open(os.fspath(path), "numpy") as file:
            self.metadata = file.metadata()
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            headers = {name: (x.get_shape(), x.get_dtype()) for name, x in slices.items()}
        for name, (shape, code) in headers.items():
            if code not in _DTYPES:
                raise ValueError(
                    f"{path} holds {name!r} in the dtype {code}, which optax_ema cannot read. Use "
                    "the checkpoints from before they were quantised."
                )
            dtype, least = _DTYPES[code]
            self.tree[name] = Stored(shape, dtype, self, name, least)

    def batch(self, total: int) -> int:
        # A read costs little, and a sum needs several times its batch.
        return min(BATCH, max(total // 16, 2**20))

    def read(self, wanted: Mapping[str, Part]) -> dict[str, np.ndarray]:
        def names(least: Least) -> list[str]:
            return [name for name in wanted if self.tree[name].least == least]

        def rows(name: str) -> np.ndarray:
            is_slice = isinstance(wanted[name], slice)
            return file.get_slice(name)[wanted[name]] if is_slice else file.get_tensor(name)

        with reading(self.path):
            # Opened anew each time, so that the pages that were read do not stay in memory.
            with _package().safe_open(os.fspath(self.path), "numpy") as file:
                arrays = {name: rows(name) for name in names("rows")}
            return arrays | self._through_orbax(names("array")) | self._from_bytes(names("store"))

    def _through_orbax(self, names: list[str]) -> dict[str, np.ndarray]:
        if not names:
            return {}
        context = ocp.v1.Context()
        context.checkpoint_layout = ocp.v1.options.CheckpointLayout.SAFETENSORS
        context.multiprocessing.primary_host = jax.process_index()
        context.multiprocessing.active_processes = {jax.process_index()}
        host = jax.sharding.NamedSharding(jax.sharding.Mesh([host_device()], "host"), jax.P())
        leaves = {name: self.tree[name] for name in names}
        like = {n: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=host) for n, x in leaves.items()}
        with context:
            return jax.device_get(ocp.v1.load(self.path, like))

    def _from_bytes(self, names: list[str]) -> dict[str, np.ndarray]:
        raw = dict(_package().deserialize(self.path.read_bytes())) if names else {}
        return {
            name: np.frombuffer(raw[name]["data"], self.tree[name].dtype).reshape(
                raw[name]["shape"]
            )
            for name in names
        }


def write(
    path: epath.Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str] | None
) -> None:
    # It would write a transposed array's memory as it lies.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    path.touch()
    usual_mode = os.stat(path).st_mode
    _package().numpy.save_file(contiguous, os.fspath(path), metadata)
    if os.stat(path).st_mode != usual_mode:  # It makes a file that only its owner can read.
        os.chmod(path, usual_mode)


def _package() -> ModuleType:
    try:  # On first use, so that those who have only Orbax checkpoints need not install it.
        import safetensors.numpy
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Safetensors files need their package. Run: pip install safetensors", name=error.name
        ) from error
    return safetensors
