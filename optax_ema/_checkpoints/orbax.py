"""Orbax checkpoints, through Orbax."""

import asyncio
import collections
import contextlib
import functools
import os
import pathlib
import re
from collections.abc import Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from optax_ema._base.dtypes import is_key
from optax_ema._base.types import KeyPath, Leaf
from optax_ema._checkpoints.stored import Location, Part, Stored, reading

try:
    import orbax.checkpoint as ocp
    from etils import epath
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "optax_ema.posthoc needs Orbax. Run: pip install orbax-checkpoint", name=error.name
    ) from error

_STEP_METADATA = "_CHECKPOINT_METADATA"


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
    marks = (_STEP_METADATA, "_METADATA", "default/_METADATA")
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
    if not (path / _STEP_METADATA).exists():  # An item has none, nor had the oldest Orbax.
        return True
    # An older Orbax left no marker after a rename, but it has noted the time of its commit.
    try:
        return ocp.metadata.get_step_metadata(path).commit_timestamp_nsecs is not None
    except ValueError:  # Some of its saves have left that file empty.
        return True


class Item:
    """One saved tree. `tree` has its structure, in dicts and lists."""

    batch, reads_rows = 2**25, False  # With more, Orbax's threads keep much of it.

    def __init__(self, path: epath.Path, named: epath.Path | None = None) -> None:
        self.path, self._folder = named or path, path
        with reading(self.path), contextlib.closing(_handler()) as handler:
            self._metadata = handler.metadata(path).tree

        def stored(keys: KeyPath, leaf: Leaf) -> Stored:
            shape, dtype = getattr(leaf, "shape", ()), getattr(leaf, "dtype", str)
            return Stored(shape, dtype, self, jax.tree_util.keystr(keys))

        self.tree = jax.tree.map_with_path(stored, self._metadata)
        keys = (leaf.key for leaf in jax.tree.leaves(self.tree))
        self._leaves = dict(zip(keys, jax.tree.leaves(self._metadata), strict=True))

    def read(self, wanted: Mapping[str, Part]) -> dict[str, Leaf]:
        requests = collections.defaultdict[type, dict[str, Any]](dict)
        for key, sharding in wanted.items():
            arguments = _arguments(self._leaves[key], sharding)
            requests[arguments.restore_type][key] = arguments
        arrays = dict[str, Leaf]()
        # A context that is kept fills a cache of 100 MB, and each checkpoint would have its own.
        anew = {"ts_context": ocp.type_handlers.get_ts_context(), "byte_limiter": None}
        with reading(self.path):
            for kind, request in requests.items():
                places = [self._places[key].replace(**anew) for key in request]
                handler = ocp.type_handlers.get_type_handler(kind)
                values = _run(handler.deserialize(places, list(request.values())))
                arrays |= zip(request, values, strict=True)
        plain = (
            k
            for k, x in arrays.items()
            if isinstance(x, jax.Array) and not (wanted[k] or is_key(x))
        )
        return arrays | {key: np.asarray(arrays[key]) for key in plain}

    @functools.cached_property
    def _places(self) -> dict[str, Any]:
        """Each leaf's ParamInfo. A restore works these out for all leaves, so it is done once."""
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), self._metadata)
        registry = ocp.type_handlers.create_type_handler_registry(
            (np.ndarray, _Locator()), (jax.Array, ocp.type_handlers.get_type_handler(jax.Array))
        )
        with contextlib.closing(_handler(type_handler_registry=registry)) as handler:
            places = handler.restore(
                self._folder, args=ocp.args.PyTreeRestore(self._metadata, as_numpy)
            )
        return dict(zip(self._leaves, jax.tree.leaves(places), strict=True))


class _Locator(ocp.type_handlers.NumpyHandler):
    """Restores the place of an array, instead of its values."""

    async def deserialize(self, infos: Any, args: Any = None) -> Any:
        return infos

    def memory_size(self, values: Any) -> list[tuple[int, int]]:
        return [(0, 0)] * len(values)


def _arguments(metadata: Leaf, sharding: Part) -> Any:
    dtype = np.dtype(getattr(metadata, "dtype", str))
    # Only as a JAX array does a PRNG key, whose metadata says uint32, come back as one.
    if dtype == np.uint32 and getattr(metadata, "sharding", None) and not sharding:
        sharding = jax.numpy.zeros((), device=jax.local_devices()[0]).sharding
    # The other thread of _run lacks the caller's 64-bit mode, so NumPy reads such a leaf whole.
    may_narrow = dtype in (np.float64, np.complex128, np.int64, np.uint64) and _in_event_loop()
    if sharding and not may_narrow:
        return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding)
    # NumPy arrays do not need the devices that wrote them.
    return ocp.RestoreArgs(restore_type=str if dtype.kind == "U" else np.ndarray)


def _in_event_loop() -> bool:
    with contextlib.suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False


def _run(task: Coroutine[Any, Any, Any]) -> Any:
    """On this thread, whose JAX settings count, unless a notebook's event loop has taken it."""
    if not _in_event_loop():
        return asyncio.run(task)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, task).result()


def _handler(**options: Any) -> Any:
    """One that waits for no other process, so that one host of many can read."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    return ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, **options)
