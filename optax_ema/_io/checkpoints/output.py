"""Writing a result atomically: it appears whole or not at all, and never replaces anything."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator

import jax

from optax_ema._common.dtypes import key_data_or_leaf
from optax_ema._common.trees import Leaves, is_numeric
from optax_ema._common.types import Params
from optax_ema._io.checkpoints import safetensors
from optax_ema._io.checkpoints.paths import FilePath, is_in_bucket, locate, remove_folder
from optax_ema._io.checkpoints.stored import Location, replacing_errors

# How long a removed folder must stay away, and how often the removal is tried.
_QUIET_SECONDS = 0.5
_MAX_REMOVALS = 60
# A path that ends in one of these asks for a file in a format that is not written.
_OTHER_FORMATS = (
    ".bin",
    ".gguf",
    ".h5",
    ".msgpack",
    ".npy",
    ".npz",
    ".onnx",
    ".pkl",
    ".pt",
    ".pth",
)


def check_destination(out: Location, *, is_model_folder: bool = False) -> FilePath:
    """Returns `out` as an absolute path. Raises an error if a result could not be written there.

    Call it before any work is done.

    Args:
        out: Where the result is to be. Nothing may be there but an empty folder.
        is_model_folder: Whether the result is a Hugging Face folder, as `save_like` writes. If
            not, it is one file if `out` ends in .safetensors, and otherwise an Orbax checkpoint.
    """
    path = locate(out)
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(
            f"{path} is named like a {path.suffix} file, which is never written. Pass the path of "
            "a new folder, or give the command an --out that ends in .safetensors."
        )
    is_safetensors = path.suffix == safetensors.SUFFIX
    if is_model_folder and is_safetensors:
        raise ValueError(
            f"A Hugging Face model is a local folder, which {path} would not be. Pass the path of "
            "a new folder."
        )
    is_orbax = not is_model_folder and not is_safetensors
    if is_in_bucket(path) and not is_orbax:
        raise ValueError(
            f"{path} is in a bucket, where only Orbax checkpoints are written. Write to a local "
            "folder or file, and upload that."
        )
    _check_free(path)
    if is_orbax:
        from optax_ema._io.checkpoints import orbax  # Safetensors need no Orbax.

        orbax.check_writable(path)
    return path


def write(out: FilePath, params: Params, metadata: dict[str, str] | None = None) -> int:
    """Writes a tree as one file if `out` ends in .safetensors, and otherwise as Orbax.

    Args:
        out: A result of `check_destination`.
        params: The tree to write.
        metadata: The metadata of a safetensors file.

    Returns:
        How many leaves were masked out or empty, and so are None or missing in the result.
    """
    # Both formats need a container, which a single array or the vector of optax.flatten is not.
    tree = params if isinstance(params, dict | list) else {"params": params}
    leaves = Leaves(tree)
    destination = _writing_in_place(out) if is_in_bucket(out) else writing_draft(out)
    with destination as path, reporting_write_errors(out):
        if out.suffix == safetensors.SUFFIX:
            return _write_safetensors(path, leaves, metadata)
        from optax_ema._io.checkpoints import orbax  # Safetensors need no Orbax.

        return orbax.write(path, leaves)


def reporting_write_errors(out: FilePath) -> contextlib.AbstractContextManager[None]:
    """Turns an error in the block into an OSError that says `out` was not written."""
    return replacing_errors(lambda cause: OSError(f"{out} was not written ({cause})."))


@contextlib.contextmanager
def writing_draft(out: FilePath) -> Iterator[FilePath]:
    """Yields a hidden path to write to. It is renamed to `out` on success, and else removed."""
    with reporting_write_errors(out):
        # The missing parents of `out` are made only on success, so that a failure leaves nothing.
        hidden_folder = tempfile.mkdtemp(prefix=".unfinished-", dir=_nearest_existing_parent(out))
    try:
        draft = FilePath(hidden_folder) / out.name
        yield draft
        _check_free(out)  # Something else may have been written there in the meantime.
        with reporting_write_errors(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            if out.is_dir():  # It is empty, and may be private, as those of `mkdtemp` are.
                shutil.copymode(out, draft)
            draft.rename(out)
    except BaseException:
        remove_until_gone(FilePath(hidden_folder))
        raise
    shutil.rmtree(hidden_folder, ignore_errors=True)


@contextlib.contextmanager
def _writing_in_place(out: FilePath) -> Iterator[FilePath]:
    """Yields `out` itself, and removes it if the block fails.

    This is for a bucket, which has no rename. Orbax's marker file shows a finished save there.
    """
    _check_free(locate(out))  # `locate` drops the bucket's cached listings.
    try:
        yield out
    except BaseException:
        remove_until_gone(out)
        raise


def remove_until_gone(folder: FilePath) -> None:
    """Removes a folder repeatedly, until it stays away.

    Orbax's threads cannot be joined, and those that are still writing recreate their folders.
    """
    for _ in range(_MAX_REMOVALS):
        with contextlib.suppress(OSError):
            remove_folder(folder)
        time.sleep(_QUIET_SECONDS)
        if not locate(folder).exists():
            return


def _nearest_existing_parent(path: FilePath) -> FilePath | None:
    for parent in path.parents:
        if parent.exists():
            return parent
    return None


def _check_free(path: FilePath) -> None:
    """Raises an error if more than an empty folder is at `path`, or if it lies under a file."""
    if _is_replaceable_folder(path):
        return
    if path.exists() or os.path.islink(path):
        raise FileExistsError(f"{path} already exists. Pass a new path to write to.")
    if is_in_bucket(path):
        return
    parent = _nearest_existing_parent(path)
    if parent is not None and not parent.is_dir():
        raise NotADirectoryError(
            f"{parent} is a file, so nothing can be written under it. Pass another path."
        )


def _is_replaceable_folder(path: FilePath) -> bool:
    """Returns whether `path` is an empty local folder, whose place the result's folder can take."""
    if is_in_bucket(path) or path.suffix == safetensors.SUFFIX:
        return False
    if not path.is_dir() or any(path.iterdir()):
        return False
    if path.is_symlink() or os.path.ismount(path) or path.samefile(os.curdir):
        raise FileExistsError(
            f"{path} is a link, a mount point or the working directory, which a finished folder "
            "cannot replace. Pass the path of a new folder inside it."
        )
    return True


def _write_safetensors(path: FilePath, leaves: Leaves, metadata: dict[str, str] | None) -> int:
    """Writes one file with flat names, such as "fc/kernel". Returns how many leaves it lacks."""
    numeric = {leaf_path: leaf for leaf_path, leaf in leaves.items() if is_numeric(leaf)}
    arrays = {leaves.name(leaf_path): key_data_or_leaf(leaf) for leaf_path, leaf in numeric.items()}
    if len(arrays) < len(numeric):
        raise ValueError("two leaves have the same name once their keys are joined by '/'")
    safetensors.write(path, jax.device_get(arrays), metadata)
    total = len(leaves) + len(leaves.absent)
    return total - len(numeric)
