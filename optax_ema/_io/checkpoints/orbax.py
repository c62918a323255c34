"""Orbax checkpoints, through Orbax."""

import contextlib
import re
from collections.abc import Container, Mapping
from typing import Any

import jax
import numpy as np

from optax_ema._common.dtypes import is_key
from optax_ema._common.types import KeyPath, Leaf, PyTree
from optax_ema._io.checkpoints.stored import LazyArray, Location, Part, reporting_read_errors

try:
    import orbax.checkpoint as ocp
    from etils import epath
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "optax_ema.posthoc needs Orbax. Run: pip install orbax-checkpoint", name=error.name
    ) from error

STEP_METADATA = "_CHECKPOINT_METADATA"


def is_in_bucket(location: Location) -> bool:
    return "://" in str(location)


def check_writable(path: epath.Path) -> None:
    if odd := re.search(r"\[.+\]|\\", path.as_posix()):
        raise ValueError(
            f"{path} has '{odd[0]}' in it. Orbax would save there, but could not read it back. "
            "Choose a path without square brackets and backslashes."
        )


def is_committed(path: epath.Path, names: Container[str]) -> bool:
    """Orbax ends a save by a rename, or else by a marker file, as it must in a bucket."""
    is_marked = ocp.path.atomicity.COMMIT_SUCCESS_FILE in names
    if is_marked or is_in_bucket(path):
        return is_marked
    if STEP_METADATA not in names:  # An item has none, nor had the oldest Orbax.
        return True
    # An older Orbax left no marker after a rename, but it has noted the time of its commit.
    try:
        return ocp.metadata.get_step_metadata(path).commit_timestamp_nsecs is not None
    except (OSError, ValueError):  # Some of its saves have left that file empty.
        return True


class Item:
    """One saved tree. `tree` has its structure, in dicts and lists."""

    batch, reads_rows = 2**25, False  # With more, Orbax's threads keep much of it.

    def __init__(self, path: epath.Path, named: epath.Path | None = None) -> None:
        self.path, self._folder = named or path, path
        with reporting_read_errors(self.path), _handler(path) as handler:
            self._metadata = handler.metadata(path).tree

        def stored(keys: KeyPath, leaf: Leaf) -> LazyArray:
            shape, dtype = getattr(leaf, "shape", ()), getattr(leaf, "dtype", str)
            return LazyArray(shape, dtype, self, jax.tree_util.keystr(keys))

        self.tree = jax.tree.map_with_path(stored, self._metadata)

    def read(self, wanted: Mapping[str, Part]) -> dict[str, Leaf]:
        def request(leaf: LazyArray, metadata: Leaf) -> Any:
            return _request(leaf, metadata, wanted[leaf.key]) if leaf.key in wanted else None

        requests = _trimmed(jax.tree.map(request, self.tree, self._metadata))
        item = jax.tree.map(lambda _: 0, requests)
        with reporting_read_errors(self.path), _handler(self._folder) as handler:
            arguments = ocp.args.PyTreeRestore(item, requests, partial_restore=True)
            arrays = jax.tree.leaves(handler.restore(self._folder, args=arguments))
        keys = (leaf.key for leaf in jax.tree.leaves(self.tree) if leaf.key in wanted)
        return {
            key: np.asarray(x) if isinstance(x, jax.Array) and not (wanted[key] or is_key(x)) else x
            for key, x in zip(keys, arrays, strict=True)
        }


def _trimmed(tree: PyTree) -> PyTree:
    """Without the keys that lead to no leaf, which Orbax would work through. No dict is emptied."""
    if isinstance(tree, dict):
        return {key: _trimmed(x) for key, x in tree.items() if jax.tree.leaves(x)} or tree
    return type(tree)(map(_trimmed, tree)) if isinstance(tree, list | tuple) else tree


def _request(leaf: LazyArray, metadata: Leaf, sharding: Part) -> Any:
    # Only as a JAX array does a PRNG key, whose metadata says uint32, come back as one.
    if leaf.dtype == np.uint32 and getattr(metadata, "sharding", None) and not sharding:
        sharding = jax.numpy.zeros((), device=jax.local_devices()[0]).sharding
    # In a notebook, Orbax reads on a thread that lacks the caller's 64-bit mode.
    if sharding and leaf.dtype not in (np.float64, np.complex128, np.int64, np.uint64):
        return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding)
    # NumPy arrays do not need the devices that wrote them.
    return ocp.RestoreArgs(restore_type=str if leaf.dtype.kind == "U" else np.ndarray)


def _handler(item: epath.Path) -> contextlib.closing[Any]:
    """One that waits for no other process, so that one host of many can read."""
    me, kinds = jax.process_index(), ocp.type_handlers
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    # A trainer may have registered others, as MaxText does with SingleReplicaArrayHandler.
    store = ocp.v1.options.ArrayOptions.Saving().array_metadata_store  # It tells the PRNG keys.
    standard = kinds.create_type_handler_registry(
        (jax.Array, kinds.ArrayHandler(array_metadata_store=store)),
        (np.ndarray, kinds.NumpyHandler()),
        (str, kinds.StringHandler()),
        *((number, kinds.ScalarHandler()) for number in (int, float, bytes, np.number)),
    )
    # An old Orbax kept small arrays in the file `checkpoint`, which for ArraySave is a folder.
    aggregate = ".none" if (item / "checkpoint").is_dir() else None
    handler = ocp.PyTreeCheckpointHandler(
        aggregate, multiprocessing_options=alone, type_handler_registry=standard
    )
    return contextlib.closing(handler)
