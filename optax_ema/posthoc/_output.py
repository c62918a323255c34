"""Writing a result whole or not at all, and never over anything."""

import tempfile

import jax
import numpy as np

from optax_ema._base.trees import Leaves, is_numeric
from optax_ema._base.types import Params
from optax_ema.posthoc import _layout, _orbax, _safetensors
from optax_ema.posthoc._orbax import epath
from optax_ema.posthoc._stored import Location


def check(out: Location) -> epath.Path:
    """Refuses a place that could not be written, before any work is done."""
    path = _orbax.locate(out)
    if path.exists():
        raise FileExistsError(f"{path} already exists. Pass a new path as --out.")
    if not (above := next((parent for parent in path.parents if parent.exists()), None)):
        return path
    if not above.is_dir():
        raise NotADirectoryError(
            f"{above} is a file, so nothing can be written under it. Pass another --out."
        )
    if path.suffix != _safetensors.SUFFIX:
        _orbax.check_writable(path)
    return path


def write(out: epath.Path, params: Params, metadata: dict[str, str] | None = None) -> list[str]:
    """Returns the names of the leaves that the format has no place for."""
    # Both formats want a container, which a lone array or the vector of optax.flatten is not.
    leaves = Leaves(params if isinstance(params, dict | list) else {"params": params})
    try:
        if "://" in str(out) and out.suffix != _safetensors.SUFFIX:
            return _write_orbax(out, leaves)  # In a bucket, Orbax's own marker ends the save.
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=out.parent) as folder:
            draft = epath.Path(folder) / out.name
            is_flat = out.suffix == _safetensors.SUFFIX
            left_out = (
                _write_flat(draft, leaves, metadata) if is_flat else _write_orbax(draft, leaves)
            )
            draft.rename(check(out))
    except MemoryError:
        raise
    except Exception as error:  # Each library has exceptions of its own for a full disk.
        cause = str(error).partition("\n")[0][:400]
        raise OSError(f"{out} was not written ({type(error).__name__}: {cause}).") from error
    return left_out


def _write_orbax(path: epath.Path, leaves: Leaves) -> list[str]:
    left_out = [*leaves.absent, *(p for p, x in leaves.items() if np.size(x) == 0)]
    _orbax.write(path, leaves.rebuild(dict.fromkeys(left_out)))
    return [leaves.name(place) for place in left_out]


def _write_flat(path: epath.Path, leaves: Leaves, metadata: dict[str, str] | None) -> list[str]:
    numeric = {place: leaf for place, leaf in leaves.items() if is_numeric(leaf)}
    arrays = {leaves.name(place): _layout.bare(leaf) for place, leaf in numeric.items()}
    if len(arrays) < len(numeric):
        raise ValueError("two leaves have the same name once their keys are joined by '/'")
    _safetensors.write(path, jax.device_get(arrays), metadata)
    return [leaves.name(place) for place in leaves.spellings if place not in numeric]
