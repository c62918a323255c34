"""Writing a result whole or not at all, and never over anything."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator

import jax
import numpy as np

from optax_ema._common.dtypes import key_data_or_leaf
from optax_ema._common.trees import Leaves, is_numeric
from optax_ema._common.types import Params
from optax_ema._io.checkpoints import listing, orbax, safetensors
from optax_ema._io.checkpoints.orbax import epath, ocp
from optax_ema._io.checkpoints.stored import Location, failing_as

_QUIET_SECONDS, _MOST_REMOVALS = 0.5, 60


def check_destination(out: Location, *, is_like: bool = False) -> epath.Path:
    """Refuses a place that could not be written, before any work is done."""
    path = listing.locate(out)
    if is_like and path.suffix == safetensors.SUFFIX:
        raise ValueError(
            f"A Hugging Face model is a local folder, which {path} would not be. Pass the path of "
            "a new folder."
        )
    if orbax.is_in_bucket(path) and (is_like or path.suffix == safetensors.SUFFIX):
        raise ValueError(
            f"{path} is in a bucket, where only Orbax checkpoints are written. Write to a local "
            "folder or file, and upload that."
        )
    _check_free(path)
    if not is_like and path.suffix != safetensors.SUFFIX:
        orbax.check_writable(path)
    return path


def writing(out: epath.Path) -> contextlib.AbstractContextManager[None]:
    return failing_as(lambda cause: OSError(f"{out} was not written ({cause})."))


@contextlib.contextmanager
def drafted(out: epath.Path) -> Iterator[epath.Path]:
    """A hidden place to write in, which becomes `out` if the block ends well."""
    with writing(out):
        hidden = tempfile.mkdtemp(prefix=".unfinished-", dir=_nearest_above(out))
    try:
        yield (draft := epath.Path(hidden) / out.name)
        _check_free(out)
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(out)
    except BaseException:
        _remove(epath.Path(hidden))
        raise
    shutil.rmtree(hidden, ignore_errors=True)


def write(out: epath.Path, params: Params, metadata: dict[str, str] | None = None) -> int:
    """Returns how many leaves were masked out or empty, and so are None or missing."""
    # Both formats want a container, which a lone array or the vector of optax.flatten is not.
    leaves = Leaves(params if isinstance(params, dict | list) else {"params": params})
    is_flat = out.suffix == safetensors.SUFFIX
    with _in_bucket(out) if orbax.is_in_bucket(out) else drafted(out) as path, writing(out):
        return _write_flat(path, leaves, metadata) if is_flat else _write_orbax(path, leaves)


@contextlib.contextmanager
def _in_bucket(out: epath.Path) -> Iterator[epath.Path]:
    """A bucket has no rename. Orbax's own marker ends the save there."""
    _check_free(listing.locate(out))
    try:
        yield out
    except BaseException:
        _remove(out)
        raise


def _remove(folder: epath.Path) -> None:
    """Orbax's threads cannot be joined, and those that still write make their folders anew."""
    for _ in range(_MOST_REMOVALS):
        with contextlib.suppress(OSError):
            listing.locate(folder).rmtree()
        time.sleep(_QUIET_SECONDS)
        if not listing.locate(folder).exists():
            break


def _nearest_above(path: epath.Path) -> epath.Path | None:
    return next((parent for parent in path.parents if parent.exists()), None)


def _check_free(path: epath.Path) -> None:
    if path.exists() or os.path.islink(path):
        raise FileExistsError(f"{path} already exists. Pass a new path to write to.")
    if not orbax.is_in_bucket(path) and (above := _nearest_above(path)) and not above.is_dir():
        raise NotADirectoryError(
            f"{above} is a file, so nothing can be written under it. Pass another path."
        )


def _write_orbax(path: epath.Path, leaves: Leaves) -> int:
    left_out = [*leaves.absent, *(p for p, x in leaves.items() if np.size(x) == 0)]
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(path, leaves.rebuild(dict.fromkeys(left_out)))
    return len(left_out)


def _write_flat(path: epath.Path, leaves: Leaves, metadata: dict[str, str] | None) -> int:
    numeric = {place: leaf for place, leaf in leaves.items() if is_numeric(leaf)}
    arrays = {leaves.name(place): key_data_or_leaf(leaf) for place, leaf in numeric.items()}
    if len(arrays) < len(numeric):
        raise ValueError("two leaves have the same name once their keys are joined by '/'")
    safetensors.write(path, jax.device_get(arrays), metadata)
    return len(leaves.leaf_keys) - len(numeric)
