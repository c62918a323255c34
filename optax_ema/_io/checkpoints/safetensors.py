"""Reading and writing safetensors files, and the indices that list the shards of a model."""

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
from optax_ema._io.checkpoints.paths import FilePath
from optax_ema._io.checkpoints.stored import LazyArray, Part, reporting_read_errors

SUFFIX = ".safetensors"
# model.safetensors.index.json, or with a variant, model.safetensors.index.fp16.json
_INDEX_NAME = re.compile(r"\.safetensors\.index(\.[\w-]+)?\.json$")
# model-00001-of-00002.safetensors, or with a variant, model-00001-of-00002.fp16.safetensors
_SHARD_NAME = re.compile(r"-\d+-of-\d+(\.[\w-]+)?\.safetensors$")

# NumPy's name for each dtype code in a header.
_DTYPES = {
    "BOOL": "bool",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}


def names_whole_model(name: str) -> bool:
    """Returns whether a file name is that of an index, or of safetensors that are not a shard."""
    if _INDEX_NAME.search(name):
        return True
    return name.endswith(SUFFIX) and not is_shard(name)


def is_shard(name: str) -> bool:
    """Returns whether a file name is that of one part of a model, which an index lists."""
    return bool(_SHARD_NAME.search(name))


def weight_map(entry: DiskEntry) -> dict[str, str]:
    """Returns the shard's file name for each tensor in an index, or {} if `entry` is no index."""
    if not _INDEX_NAME.search(entry.name):
        return {}
    with reporting_read_errors(entry.path):
        shard_names = entry.json["weight_map"]
        if not shard_names or not all(isinstance(name, str) for name in shard_names.values()):
            raise ValueError("its weight_map does not give a file for each tensor")
    return shard_names


def open_shards(entry: DiskEntry) -> dict[str, "File"]:
    """Opens the shards that an index lists, or a single safetensors file, by their file names."""
    if not _INDEX_NAME.search(entry.name):
        return {entry.name: File(entry.path)}

    shards: dict[str, File] = {}
    for tensor_name, shard_name in weight_map(entry).items():
        if shard_name not in shards:
            with reporting_read_errors(entry.path):
                path = entry.parent.at(shard_name).path
            shards[shard_name] = File(path)
        shard = shards[shard_name]
        if tensor_name not in shard.tree:
            raise ValueError(
                f"{shard.path} lacks {tensor_name[:80]!r}, which {entry.name} lists in it. "
                "Restore it from a copy."
            )
    return shards


class File:
    """The `Store` for one safetensors file.

    The safetensors package reads and checks the header, but NumPy reads the tensors' bytes. The
    package's own reader has no float8 for NumPy, and keeps the pages that it has read in memory
    until the file is reopened. Orbax's reader cannot read a slice of rows. In small batches, both
    take at least twice as long.

    Attributes:
        path: The path of the file.
        metadata: The dict of strings in the header, or None.
        tree: A `LazyArray` for each tensor, sorted by name.
    """

    batch_bytes = 2**21  # A sum of checkpoints is fastest while its arrays stay in the CPU's cache.
    reads_rows = True

    def __init__(self, path: FilePath) -> None:
        self.path = path
        package = _import_package()
        _check_header_size(path)
        with reporting_read_errors(path), package.safe_open(os.fspath(path), "numpy") as file:
            self.metadata = file.metadata()
            self._file_size = os.path.getsize(path)
            shapes_and_codes = {}  # In the order in which the tensors lie in the file.
            for name in file.offset_keys():
                tensor = file.get_slice(name)
                shapes_and_codes[name] = (tensor.get_shape(), tensor.get_dtype())

        self.tree: dict[str, LazyArray] = {}
        for name in sorted(shapes_and_codes):
            shape, dtype_code = shapes_and_codes[name]
            self.tree[name] = self._lazy_array(name, shape, dtype_code)

        # The tensors lie end to end, and the last one ends where the file does.
        self._offsets: dict[str, int] = {}
        offset = self._file_size - sum(leaf.nbytes for leaf in self.tree.values())
        for name in shapes_and_codes:
            self._offsets[name] = offset
            offset += self.tree[name].nbytes

    def read(self, wanted: Mapping[str, Part]) -> dict[str, np.ndarray]:
        """Reads each wanted tensor, or a slice of its rows. A sharding is ignored."""
        with self._open() as file:
            return {name: self._read_tensor(file, name, part) for name, part in wanted.items()}

    def memory_map(self, name: str) -> np.ndarray:
        """Returns a tensor as a read-only memory map.

        Only the parts that are used are read, and their memory is freed with the array.
        """
        leaf = self.tree[name]
        if leaf.size == 0:
            return np.empty(leaf.shape, leaf.dtype)
        with self._open() as file:
            return np.asarray(np.memmap(file, leaf.dtype, "r", self._offsets[name], leaf.shape))

    @contextlib.contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        """Opens the file. Raises an error if its size has changed since the header was read."""
        with reporting_read_errors(self.path), open(self.path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size != self._file_size:
                raise ValueError("it has changed since it was opened")
            yield file

    def _lazy_array(self, name: str, shape: tuple[int, ...], dtype_code: str) -> LazyArray:
        """Returns the `LazyArray` of a tensor. Raises an error for a dtype such as F4."""
        if dtype_code not in _DTYPES:
            raise ValueError(
                f"{self.path} holds {name!r} in the dtype {dtype_code}, which optax_ema cannot "
                "read. Use the checkpoints from before they were quantized."
            )
        return LazyArray(shape, _DTYPES[dtype_code], self, name)

    def _read_tensor(self, file: BinaryIO, name: str, part: Part) -> np.ndarray:
        """Reads the rows of a tensor in `part` if that is a slice, and otherwise all of it."""
        leaf = self.tree[name]
        offset = self._offsets[name]
        shape = leaf.shape
        if isinstance(part, slice):
            bytes_per_row = leaf.nbytes // shape[0]
            offset += part.start * bytes_per_row
            shape = (part.stop - part.start, *shape[1:])
        file.seek(offset)
        return np.fromfile(file, leaf.dtype, math.prod(shape)).reshape(shape)


def write(
    path: FilePath, arrays: Mapping[str, np.ndarray], metadata: dict[str, str] | None
) -> None:
    """Writes named arrays as one safetensors file, with `metadata` less any hashes in it."""
    # The package would write the memory of a transposed array as it lies, in the wrong order.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    if metadata:
        # Hashes such as sshs_model_hash and modelspec.hash_sha256 describe the old values.
        metadata = {key: text for key, text in metadata.items() if "hash" not in key.lower()}

    # The package makes a file that only its owner can read. An empty file shows the usual mode.
    path.touch()
    usual_mode = os.stat(path).st_mode
    _import_package().numpy.save_file(contiguous, os.fspath(path), metadata)
    if os.stat(path).st_mode != usual_mode:
        os.chmod(path, usual_mode)


def _check_header_size(path: FilePath) -> None:
    """Raises an error if the file may not be read, or if its JSON header is too large.

    The package would report a missing permission as "no such file", and accepts larger headers.
    """
    with reporting_read_errors(path), open(path, "rb") as file:
        header_length = int.from_bytes(file.read(8), "little")
        if header_length < os.path.getsize(path):  # The package reports an impossible length.
            header = file.read(min(header_length, listing.MAX_JSON_BYTES + 1))
            listing.check_json_size(header)


def _import_package() -> ModuleType:
    """Imports safetensors on first use, so that users of Orbax alone need not install it."""
    try:
        import safetensors.numpy
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Safetensors files need their package. Run: pip install safetensors", name=error.name
        ) from error
    return safetensors
