"""Reading the trees of Orbax checkpoints, a few arrays at a time, and writing one."""

import contextlib
import re
from collections.abc import Container, Mapping
from typing import Any

import jax
import numpy as np

from optax_ema._common.dtypes import is_key
from optax_ema._common.trees import Leaves
from optax_ema._common.types import KeyPath, Leaf, PyTree
from optax_ema._io.checkpoints.listing import ORBAX_STEP_METADATA
from optax_ema._io.checkpoints.paths import ORBAX_MISSING, FilePath, is_in_bucket
from optax_ema._io.checkpoints.stored import LazyArray, Part, reporting_read_errors

try:
    import orbax.checkpoint as ocp
    from etils import epath
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(ORBAX_MISSING, name=error.name) from error

_64_BIT_DTYPES = (np.float64, np.complex128, np.int64, np.uint64)


def check_writable(path: FilePath) -> None:
    """Raises an error if Orbax could not read back a checkpoint that it saved at `path`."""
    brackets_or_backslash = re.search(r"\[.+\]|\\", path.as_posix())
    if brackets_or_backslash:
        raise ValueError(
            f"{path} has '{brackets_or_backslash[0]}' in it. Orbax would save there, but could not "
            "read it back. Choose a path without square brackets and backslashes."
        )


def is_committed(path: FilePath, names: Container[str]) -> bool:
    """Returns whether Orbax has finished saving a checkpoint that has its final name.

    Orbax finishes a save either by renaming a temporary folder, or by adding a marker file to a
    folder that it wrote in place. In a bucket it always uses the marker.

    Args:
        path: The folder of the checkpoint.
        names: The names of the entries in that folder.
    """
    if ocp.path.atomicity.COMMIT_SUCCESS_FILE in names:
        return True
    if is_in_bucket(path):
        return False
    if ORBAX_STEP_METADATA not in names:
        # The folder of one item has no such file, and the oldest versions of Orbax wrote none.
        return True
    # Older versions left no marker after a rename, but recorded the time of the commit.
    try:
        return ocp.metadata.get_step_metadata(path).commit_timestamp_nsecs is not None
    except (OSError, ValueError):  # Some of their saves left the metadata file empty.
        return True


def write(path: FilePath, leaves: Leaves) -> int:
    """Writes a checkpoint. Returns how many masked-out or empty leaves became None."""
    empty = [leaf_path for leaf_path, leaf in leaves.items() if np.size(leaf) == 0]
    left_out = [*leaves.absent, *empty]
    tree = leaves.rebuild(dict.fromkeys(left_out, None))
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
    return len(left_out)


class Item:
    """The `Store` for one tree that Orbax saved.

    Attributes:
        path: The path that error messages name.
        tree: The saved structure, in dicts and lists, with a `LazyArray` for each leaf.
    """

    batch_bytes = 2**25  # After a larger batch, Orbax's threads keep much of its memory.
    reads_rows = False

    def __init__(self, path: FilePath, named: FilePath | None = None) -> None:
        """Reads the metadata of the tree in `path`. Errors name `named` instead, if it is given."""
        self.path = named or path
        self._folder = epath.Path(path)
        with reporting_read_errors(self.path), _open_handler(path) as handler:
            self._metadata = handler.metadata(self._folder).tree
        self.tree = jax.tree.map_with_path(self._lazy_array, self._metadata)

    def read(self, wanted: Mapping[str, Part]) -> dict[str, Leaf]:
        """Reads the wanted arrays by key, in one partial restore."""

        def restore_args_if_wanted(leaf: LazyArray, metadata: Leaf) -> Any:
            if leaf.key not in wanted:
                return None
            return _restore_args(leaf, metadata, wanted[leaf.key])

        restore_args = jax.tree.map(restore_args_if_wanted, self.tree, self._metadata)
        restore_args = _drop_empty_branches(restore_args)
        structure = jax.tree.map(lambda _: 0, restore_args)  # Orbax ignores the leaves of this.
        with reporting_read_errors(self.path), _open_handler(self._folder) as handler:
            arguments = ocp.args.PyTreeRestore(structure, restore_args, partial_restore=True)
            restored = jax.tree.leaves(handler.restore(self._folder, args=arguments))

        keys = [leaf.key for leaf in jax.tree.leaves(self.tree) if leaf.key in wanted]
        arrays = {}
        for key, array in zip(keys, restored, strict=True):
            # This undoes `_restore_args` for an array of uint32 that was no PRNG key after all.
            has_no_sharding = wanted[key] is None
            needs_numpy = isinstance(array, jax.Array) and has_no_sharding and not is_key(array)
            arrays[key] = np.asarray(array) if needs_numpy else array
        return arrays

    def _lazy_array(self, key_path: KeyPath, metadata: Leaf) -> LazyArray:
        """Returns the `LazyArray` of a leaf. The metadata of a string has no shape and no dtype."""
        shape = getattr(metadata, "shape", ())
        dtype = getattr(metadata, "dtype", str)
        return LazyArray(shape, dtype, self, jax.tree_util.keystr(key_path))


def _restore_args(leaf: LazyArray, metadata: Leaf, sharding: Part) -> Any:
    """Returns the arguments that tell Orbax to restore a leaf as a JAX array, NumPy or a string."""
    # A PRNG key, whose metadata says uint32, comes back as a key only if it is restored as a JAX
    # array. So every JAX array of uint32 gets a sharding, which is a single device by default.
    was_jax_array = bool(getattr(metadata, "sharding", None))
    if leaf.dtype == np.uint32 and was_jax_array and not sharding:
        sharding = jax.numpy.zeros((), device=jax.local_devices()[0]).sharding

    # In a notebook, Orbax reads on a thread that lacks the caller's 64-bit mode. So arrays of
    # 64 bits are always read whole, with NumPy.
    if sharding and leaf.dtype not in _64_BIT_DTYPES:
        return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding)
    if leaf.dtype.kind == "U":
        return ocp.RestoreArgs(restore_type=str)
    # A NumPy array does not need the devices that wrote the checkpoint.
    return ocp.RestoreArgs(restore_type=np.ndarray)


def _drop_empty_branches(tree: PyTree) -> PyTree:
    """Removes the dict keys that lead to no leaf, on which Orbax would spend time.

    A list keeps its length, so that its indices stay. A dict in it may then have no leaf at all. It
    is left as it is, since an empty dict would not match the saved structure.
    """
    if isinstance(tree, list | tuple):
        return type(tree)(_drop_empty_branches(child) for child in tree)
    if not isinstance(tree, dict):
        return tree
    kept = {}
    for key, child in tree.items():
        if jax.tree.leaves(child):
            kept[key] = _drop_empty_branches(child)
    return kept or tree


def _open_handler(folder: FilePath) -> contextlib.closing[Any]:
    """Returns an Orbax handler that waits for no other process, so one host of many can read."""
    process = jax.process_index()
    this_process_only = ocp.options.MultiprocessingOptions(
        primary_host=process, active_processes={process}
    )
    # Old versions of Orbax kept small arrays in an "aggregate" file called `checkpoint`, which the
    # handler still looks for. `ocp.args.ArraySave` makes a folder of that name, which it must not
    # take for that file.
    aggregate_filename = ".none" if (folder / "checkpoint").is_dir() else None
    handler = ocp.PyTreeCheckpointHandler(
        aggregate_filename,
        multiprocessing_options=this_process_only,
        type_handler_registry=_standard_type_handlers(),
    )
    return contextlib.closing(handler)


def _standard_type_handlers() -> Any:
    """Returns a registry of Orbax's standard handlers for each type of leaf.

    A trainer may have changed the global one, as MaxText does with SingleReplicaArrayHandler.
    """
    handlers = ocp.type_handlers
    # This store records which arrays are PRNG keys.
    metadata_store = ocp.v1.options.ArrayOptions.Saving().array_metadata_store
    return handlers.create_type_handler_registry(
        (jax.Array, handlers.ArrayHandler(array_metadata_store=metadata_store)),
        (np.ndarray, handlers.NumpyHandler()),
        (str, handlers.StringHandler()),
        (int, handlers.ScalarHandler()),
        (float, handlers.ScalarHandler()),
        (bytes, handlers.ScalarHandler()),
        (np.number, handlers.ScalarHandler()),
    )
