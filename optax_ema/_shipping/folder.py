"""Writing a folder like another one, a shard at a time, and whole or not at all."""

import contextlib
import shutil
from collections.abc import Callable, Iterator

import numpy as np

from optax_ema._checkpoints import output, safetensors
from optax_ema._checkpoints.listing import Entry
from optax_ema._checkpoints.orbax import epath
from optax_ema._shipping import entries, files
from optax_ema._shipping.hosts import Hosts
from optax_ema._shipping.like import Like


def write(
    out: epath.Path,
    like: Like,
    tensors: Callable[[list[str]], Iterator[tuple[str, np.ndarray]]],
    configs: dict[Entry, bytes],
    hosts: Hosts,
    base: Entry | None = None,
) -> list[str]:
    """`tensors` gives those of one shard. All hosts ask for them, in the same order.

    It returns the entries of the old folder that are left out.
    """
    from tqdm import tqdm  # Only now, since reading does without it.

    needed, sizes = files.needed(like, base), {}
    form = "writing {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    total, is_quiet = sum(x.size for x in like.forms.values()), None if hosts.is_writer else True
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
