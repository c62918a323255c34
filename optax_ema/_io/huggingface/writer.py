"""Writing a folder like another one, a shard at a time, and whole or not at all."""

import contextlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from optax_ema._common.types import Leaf
from optax_ema._io.checkpoints import output, safetensors
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.orbax import epath
from optax_ema._io.huggingface import entries, files
from optax_ema._io.huggingface.model_folder import ModelFolder


class Hosts:
    """Those that hold a part of the leaves."""

    def __init__(self, leaves: Iterable[Leaf]) -> None:
        self._are_several = not all(getattr(x, "is_fully_addressable", True) for x in leaves)
        self.is_writer = not self._are_several or jax.process_index() == 0

    def write(self, action: Callable[..., object], *arguments: Any) -> None:
        """The writer acts. If it fails, the others raise too, instead of waiting for it forever."""
        is_done = False
        try:
            if self.is_writer:
                action(*arguments)
            is_done = True
        finally:
            if self._are_several:
                is_done = bool(multihost_utils.broadcast_one_to_all(np.int32(is_done)))
        if not is_done:
            raise OSError("The first process could not write the folder. Its error says why.")


def write(
    out: epath.Path,
    like: ModelFolder,
    tensors: Callable[[list[str]], Iterator[tuple[str, np.ndarray]]],
    configs: dict[DiskEntry, bytes],
    hosts: Hosts,
    base: DiskEntry | None = None,
) -> list[str]:
    """`tensors` gives those of one shard. All hosts ask for them, in the same order.

    It returns the entries of the old folder that are left out.
    """
    from tqdm import tqdm  # Only now, since reading does without it.

    needed, sizes = files.needed(like, base), {}
    form = "writing {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    total, is_quiet = (
        sum(x.size for x in like.lazy_tensors.values()),
        None if hosts.is_writer else True,
    )
    with (
        contextlib.ExitStack() as stack,
        tqdm(total=total, disable=is_quiet, leave=False, bar_format=form) as bar,
    ):
        drafts: list[epath.Path] = []
        hosts.write(lambda: drafts.append(stack.enter_context(output.drafted(out))))

        def put(old: epath.Path, writer: Callable[..., object], *arguments: object) -> None:
            new = drafts[0] / old.relative_to(like.folder.path)
            with output.writing(out):
                new.parent.mkdir(parents=True, exist_ok=True)
                writer(new, *arguments)

        for path, source in needed.items():
            hosts.write(put, like.folder.path / path, _copy, source.path)
        for shard, stored in like.shards.items():
            arrays, sizes[shard] = dict[str, np.ndarray](), np.zeros(3, np.int64)
            for name, array in tensors(list(stored)):
                old = stored[name]
                sizes[shard] += old.nbytes, array.nbytes, array.size - old.size
                arrays |= {old.key: array} if hosts.is_writer else {}
                bar.update(old.size)
                del array
            hosts.write(put, shard.path, safetensors.write, arrays, shard.metadata)
        texts = dict(configs)
        for index, shards in like.indices.items():
            texts[index] = entries.index_of(index, *np.sum([sizes[s] for s in shards], 0).tolist())
        for file, text in texts.items():
            hosts.write(put, file.path, lambda new, text: new.write_bytes(text), text)
        hosts.write(stack.close)
    return files.left_out(like, needed)


def _copy(new: epath.Path, old: epath.Path) -> None:
    shutil.copyfile(old, new)
