"""Safetensors files, through the safetensors package."""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import BinaryIO

import numpy as np

from optax_ema._io.checkpoints import listing
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.orbax import epath
from optax_ema._io.checkpoints.stored import LazyArray, Part, reporting_read_errors

SUFFIX = ".safetensors"
_INDEX = re.compile(r"\.safetensors\.index(\.[\w-]+)?\.json$")
_SHARD = re.compile(r"-\d+-of-\d+(\.[\w-]+)?\.safetensors$")

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_DTYPES |= {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}


def is_whole(name: str) -> bool:
    """Whether the name is that of a whole model: an index, or a file that is no shard."""
    return bool(_INDEX.search(name)) or (name.endswith(SUFFIX) and not _SHARD.search(name))


def files_of(whole: DiskEntry) -> dict[str, "File"]:
    """A file itself, or the shards of an index, by their names."""
    if not _INDEX.search(whole.name):
        return {whole.name: File(whole.path)}
    shards, files = weight_map(whole), dict[str, File]()
    for name, shard in shards.items():
        if shard not in files:
            with reporting_read_errors(whole.path):
                path = whole.parent.at(shard).path
            files[shard] = File(path)
        if name not in files[shard].tree:
            raise ValueError(
                f"{files[shard].path} lacks {name[:80]!r}, which {whole.name} lists in it. "
                "Restore it from a copy."
            )
    return files


def weight_map(index: DiskEntry) -> dict[str, str]:
    """The shard of each tensor that an index lists. A file that is no index lists none."""
    if not _INDEX.search(index.name):
        return {}
    with reporting_read_errors(index.path):
        shards = index.json["weight_map"]
        if not shards or not all(isinstance(shard, str) for shard in shards.values()):
            raise ValueError("its weight_map does not give a file for each tensor")
    return shards


class File:
    """The package reads and checks the header, and NumPy then reads the bytes that it describes.

    The package's own reader has no float8 for NumPy, and keeps the pages that it has read until it
    is opened anew. Orbax's reads no rows. In small batches, each takes twice as long or more.
    """

    batch, reads_rows = 2**21, True  # A sum is quickest while its arrays stay in the cache.

    def __init__(self, path: epath.Path) -> None:
        self.path, safetensors = path, _package()
        # The package says "no such file" of one that it may not read, and takes a larger header.
        with reporting_read_errors(path), open(path, "rb") as raw:
            length = int.from_bytes(raw.read(8), "little")
            if length < os.path.getsize(path):
                listing.check_size(raw.read(min(length, listing.MOST_BYTES + 1)))
        with reporting_read_errors(path), safetensors.safe_open(os.fspath(path), "numpy") as file:
            self.metadata, self._size = file.metadata(), os.path.getsize(path)
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            headers = {name: (x.get_shape(), x.get_dtype()) for name, x in slices.items()}
        self.tree = {name: self._stored(name, *headers[name]) for name in sorted(headers)}
        # The tensors lie end to end, up to the end of the file.
        starts = np.cumsum([0, *(self.tree[name].nbytes for name in headers)])
        self._starts = dict(zip(headers, (starts + self._size - starts[-1]).tolist(), strict=False))

    def read(self, wanted: Mapping[str, Part]) -> dict[str, np.ndarray]:
        with self._opened() as file:
            return {name: self._array(file, name, part) for name, part in wanted.items()}

    def mapped(self, name: str) -> np.ndarray:
        """A tensor of which only what is used is read, and takes memory only while it lives."""
        leaf = self.tree[name]
        if not leaf.size:
            return np.empty(leaf.shape, leaf.dtype)
        with self._opened() as file:
            return np.asarray(np.memmap(file, leaf.dtype, "r", self._starts[name], leaf.shape))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with reporting_read_errors(self.path), open(self.path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size != self._size:
                raise ValueError("it has changed since it was opened")
            yield file

    def _stored(self, name: str, shape: tuple[int, ...], code: str) -> LazyArray:
        if code not in _DTYPES:
            raise ValueError(
                f"{self.path} holds {name!r} in the dtype {code}, which optax_ema cannot read. Use "
                "the checkpoints from before they were quantised."
            )
        return LazyArray(shape, _DTYPES[code], self, name)

    def _array(self, file: BinaryIO, name: str, rows: Part) -> np.ndarray:
        leaf, start = self.tree[name], self._starts[name]
        shape = leaf.shape
        if isinstance(rows, slice):
            start += rows.start * (leaf.nbytes // shape[0])
            shape = (rows.stop - rows.start, *shape[1:])
        file.seek(start)
        return np.fromfile(file, leaf.dtype, math.prod(shape)).reshape(shape)


def write(
    path: epath.Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str] | None
) -> None:
    # It would write a transposed array's memory as it lies.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    if metadata:  # Such as sshs_model_hash and modelspec.hash_sha256, which were of other values.
        metadata = {key: text for key, text in metadata.items() if "hash" not in key.lower()}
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
