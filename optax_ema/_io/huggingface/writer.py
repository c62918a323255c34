"""Writing a new folder in the form of another, a shard at a time, and whole or not at all.

If the parameters are sharded over several hosts, all of them run this code, because gathering a
tensor needs them all. Only the first one writes.
"""

import contextlib
import shutil
from collections.abc import Callable, Container, Iterator
from typing import Any, TypeAlias

import numpy as np

from optax_ema._io.checkpoints import output, safetensors
from optax_ema._io.checkpoints.hosts import Hosts
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.paths import FilePath
from optax_ema._io.checkpoints.stored import LazyArray
from optax_ema._io.huggingface import configs, files
from optax_ema._io.huggingface.model_folder import ModelFolder

# Takes the names of one shard's tensors, and yields the (name, new value) of each, in any order.
ComputeTensors: TypeAlias = Callable[[list[str]], Iterator[tuple[str, np.ndarray]]]

_BAR_FORMAT = "writing {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def write(
    out: FilePath,
    like: ModelFolder,
    tensors: ComputeTensors,
    new_configs: dict[DiskEntry, bytes],
    hosts: Hosts,
    base: DiskEntry | None = None,
) -> list[str]:
    """Writes the folder `out`, with the shards and the other files of `like`, and new tensors.

    Args:
        out: The path of the new folder.
        like: The existing folder.
        tensors: Computes the tensors of one shard. All hosts call it, in the same order.
        new_configs: The contents of the configs that change, by their file in `like`.
        hosts: The processes that take part.
        base: A folder that supplies the files that `like` lacks, such as a tokenizer.

    Returns:
        The names of the files and subfolders of `like` that are left out.
    """
    copies = files.files_to_copy(like, base)
    with contextlib.ExitStack() as cleanup, _progress_bar(like, hosts) as bar:
        draft = _DraftFolder(out, like.folder, hosts, cleanup)
        for relative_path, source in copies.items():
            draft.copy(like.folder.path / relative_path, source.path)

        sizes = {}
        for shard, old_tensors in like.shards.items():
            arrays, sizes[shard] = _collect_shard(old_tensors, like.added, tensors, hosts, bar)
            draft.write_shard(shard, arrays)
            del arrays  # Only one shard is in memory at a time.

        # A changed config replaces the copy that was made above.
        contents = dict(new_configs)
        for index, shards in like.indices.items():
            shard_sizes = [sizes[shard] for shard in shards]
            contents[index] = configs.updated_index(index, shard_sizes, _added_to(index, like))
        for file, content in contents.items():
            draft.write_bytes(file.path, content)
        draft.commit()
    return files.names_left_out(like, copies)


def _added_to(index: DiskEntry, like: ModelFolder) -> dict[str, str]:
    """Returns the shard's file name for each tensor that is added to an index."""
    added = {}
    for shard in like.indices[index]:
        for name in like.added.keys() & like.shards[shard].keys():
            added[name] = shard.path.relative_to(index.parent.path).as_posix()
    return added


def _progress_bar(like: ModelFolder, hosts: Hosts) -> Any:
    """Returns a tqdm bar that counts parameters. It shows only on the writer, in a terminal."""
    from tqdm import tqdm  # Imported here, because only writing needs it.

    total = sum(tensor.size for tensor in like.lazy_tensors.values())
    disable = None if hosts.is_writer else True  # For tqdm, None means "unless in a terminal".
    return tqdm(total=total, disable=disable, leave=False, bar_format=_BAR_FORMAT)


def _collect_shard(
    old_tensors: dict[str, LazyArray],
    added: Container[str],
    compute: ComputeTensors,
    hosts: Hosts,
    bar: Any,
) -> tuple[dict[str, np.ndarray], configs.ShardSizes]:
    """Computes one shard. Returns its tensors by their names in the file, and their sizes.

    Only the writer keeps the tensors. The other hosts return an empty dict. The tensors in
    `added` were not in the old shard.
    """
    arrays = {}
    sizes = configs.ShardSizes()
    for name, array in compute(list(old_tensors)):
        old = old_tensors[name]
        sizes.new_bytes += array.nbytes
        sizes.added_parameters += array.size
        if name not in added:
            sizes.old_bytes += old.nbytes
            sizes.added_parameters -= old.size
        if hosts.is_writer:
            arrays[name if name in added else old.key] = array
        bar.update(old.size)
        del array  # The other hosts free it before the next one is gathered.
    return arrays, sizes


class _DraftFolder:
    """The hidden folder that the writer fills, and that `commit` renames to `out`.

    Every host calls each method, and only the writer acts. A file is identified by the path that
    it has, or would have, in the old folder.
    """

    _path: FilePath  # Only the writer has it.

    def __init__(
        self, out: FilePath, old_folder: DiskEntry, hosts: Hosts, cleanup: contextlib.ExitStack
    ) -> None:
        """Creates the folder. If an error unwinds `cleanup`, that removes it again."""
        self._out = out
        self._old_folder = old_folder
        self._hosts = hosts
        self._cleanup = cleanup
        hosts.run_on_writer(self._create)

    def copy(self, old_path: FilePath, source: FilePath) -> None:
        """Copies the contents of `source`, so that a link becomes a file."""
        self._write(old_path, lambda path: shutil.copyfile(source, path))

    def write_shard(self, old_shard: safetensors.File, arrays: dict[str, np.ndarray]) -> None:
        """Writes a safetensors file with the name and the metadata of `old_shard`."""
        metadata = old_shard.metadata
        self._write(old_shard.path, lambda path: safetensors.write(path, arrays, metadata))

    def write_bytes(self, old_path: FilePath, content: bytes) -> None:
        """Writes a file with the given content."""
        self._write(old_path, lambda path: path.write_bytes(content))

    def commit(self) -> None:
        """Renames the folder to `out`, by leaving `output.writing_draft` without an error."""
        self._hosts.run_on_writer(self._cleanup.close)

    def _create(self) -> None:
        self._path = self._cleanup.enter_context(output.writing_draft(self._out))

    def _write(self, old_path: FilePath, write_file: Callable[[FilePath], object]) -> None:
        """Has the writer call `write_file` with the path in the draft that matches `old_path`."""

        def action() -> None:
            path = self._path / old_path.relative_to(self._old_folder.path)
            with output.reporting_write_errors(self._out):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_file(path)

        self._hosts.run_on_writer(action)
