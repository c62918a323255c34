"""Orbax checkpoints, through Orbax."""

import contextlib
import os
import pathlib
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from optax_ema._base.dtypes import is_key
from optax_ema._base.types import KeyPath, Leaf
from optax_ema.posthoc._formats.stored import BATCH, Location, Part, Stored, reading

try:
    import orbax.checkpoint as ocp
    from etils import epath
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "optax_ema.posthoc needs Orbax. Run: pip install orbax-checkpoint", name=error.name
    ) from error

_BYTES_PER_LEAF = 2**16


def locate(location: Location) -> epath.Path:
    """An absolute path with no `..`, as Orbax needs. Links keep their names, which hold steps."""
    if "://" in (text := os.fspath(location)):
        return epath.Path(text)
    path = pathlib.Path()
    for part in pathlib.Path(os.path.expanduser(text)).absolute().parts:
        path = path.resolve().parent if part == ".." else path / part
    return epath.Path(path)


def check_writable(path: epath.Path) -> None:
    if odd := re.search(r"\[.+\]|\\", path.as_posix()):
        raise ValueError(
            f"{path} has '{odd[0]}' in it. Orbax would save there, but could not read it back. "
            "Choose a path without square brackets and backslashes."
        )


def is_item(path: epath.Path) -> bool:
    """Whether a folder holds one tree."""
    return path.is_dir() and (path / "_METADATA").exists()


def is_step(path: epath.Path) -> bool:
    """Whether a folder is one checkpoint: a tree, or several items that were saved together."""
    # Orbax's own is_orbax_checkpoint also says yes to a folder of PyTreeCheckpointer's saves.
    marks = ("_CHECKPOINT_METADATA", "_METADATA", "default/_METADATA")
    return path.is_dir() and any((path / mark).exists() for mark in marks)


def is_temporary(path: epath.Path) -> bool:
    return ocp.path.step.TMP_DIR_SUFFIX in path.name


def is_finished(path: epath.Path) -> bool:
    """Orbax ends a save by a rename, or else by a marker file, as it must in a bucket."""
    if is_temporary(path):
        return False
    by_marker = ocp.path.atomicity.CommitFileTemporaryPath
    is_marked = ocp.path.step.is_path_finalized(path, temporary_path_cls=by_marker)
    if is_marked or "://" in str(path):
        return is_marked
    # An older Orbax left no marker after a rename, but it has noted the time of its commit.
    try:
        return ocp.metadata.get_step_metadata(path).commit_timestamp_nsecs is not None
    except ValueError:  # The oldest kept no such metadata, and neither does an item.
        return True


class Item:
    """One saved tree. `tree` has its structure, in dicts and lists."""

    reads_rows = False

    def __init__(self, path: epath.Path, named: epath.Path | None = None) -> None:
        self.path, self._folder = named or path, path
        with reading(self.path), contextlib.closing(_handler(alone=True)) as handler:
            self._metadata = handler.metadata(path).tree

        def stored(keys: KeyPath, leaf: Leaf) -> Stored:
            shape, dtype = getattr(leaf, "shape", ()), getattr(leaf, "dtype", str)
            return Stored(shape, dtype, self, jax.tree_util.keystr(keys))

        self.tree = jax.tree.map_with_path(stored, self._metadata)

    def batch(self, total: int) -> int:
        # In each read, Orbax works through the metadata of all leaves, wanted or not.
        return max(BATCH, _BYTES_PER_LEAF * len(jax.tree.leaves(self.tree)))

    def read(self, wanted: Mapping[str, Part]) -> dict[str, Leaf]:
        def arguments(leaf: Stored, metadata: Leaf) -> Any:
            sharding = wanted.get(leaf.key)
            # Only as a JAX array does a PRNG key, whose metadata says uint32, come back as one.
            if leaf.dtype == np.uint32 and getattr(metadata, "sharding", None) and not sharding:
                sharding = jax.numpy.zeros((), device=jax.local_devices()[0]).sharding
            if sharding:
                return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding)
            # NumPy arrays do not need the devices that wrote them.
            return ocp.RestoreArgs(restore_type=str if leaf.dtype.kind == "U" else np.ndarray)

        def item(leaf: Stored, metadata: Leaf) -> Leaf:
            return metadata if leaf.key in wanted else ocp.PLACEHOLDER

        restore = ocp.args.PyTreeRestore(
            *(jax.tree.map(f, self.tree, self._metadata) for f in (item, arguments))
        )
        alone = all(s.is_fully_addressable for s in wanted.values() if isinstance(s, Sharding))
        with reading(self.path), contextlib.closing(_handler(alone)) as handler:
            restored = handler.restore(self._folder, args=restore)
        pairs = zip(jax.tree.leaves(self.tree), jax.tree.leaves(restored), strict=True)
        arrays = {leaf.key: array for leaf, array in pairs if leaf.key in wanted}
        plain = (
            k
            for k, x in arrays.items()
            if isinstance(x, jax.Array) and not (wanted[k] or is_key(x))
        )
        return arrays | {key: np.asarray(arrays[key]) for key in plain}


def _handler(alone: bool) -> Any:
    """If `alone`, one that waits for no other process, so that one host of many can read."""
    if not alone:
        return ocp.PyTreeCheckpointHandler()
    me = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    return ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
