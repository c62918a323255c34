"""Writing a result whole or not at all, and never over anything."""

import tempfile

import jax
import numpy as np

from optax_ema._base.dtypes import bare
from optax_ema._base.trees import Leaves, is_numeric
from optax_ema._base.types import Params
from optax_ema.posthoc._formats import orbax, safetensors
from optax_ema.posthoc._formats.orbax import epath, ocp
from optax_ema.posthoc._formats.stored import Location, failing_as


def check(out: Location) -> epath.Path:
    """Refuses a place that could not be written, before any work is done."""
    path = orbax.locate(out)
    if path.exists():
        raise FileExistsError(f"{path} already exists. Pass a new path as --out.")
    if not (above := next((parent for parent in path.parents if parent.exists()), None)):
        return path
    if not above.is_dir():
        raise NotADirectoryError(
            f"{above} is a file, so nothing can be written under it. Pass another --out."
        )
    if path.suffix != safetensors.SUFFIX:
        orbax.check_writable(path)
    return path


def write(out: epath.Path, params: Params, metadata: dict[str, str] | None = None) -> None:
    # Both formats want a container, which a lone array or the vector of optax.flatten is not.
    leaves = Leaves(params if isinstance(params, dict | list) else {"params": params})
    is_flat = out.suffix == safetensors.SUFFIX
    with failing_as(lambda cause: OSError(f"{out} was not written ({cause}).")):
        if "://" in str(out) and not is_flat:
            left_out = _write_orbax(out, leaves)  # In a bucket, Orbax's own marker ends the save.
        else:
            out.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=out.parent) as folder:
                draft = epath.Path(folder) / out.name
                left_out = (
                    _write_flat(draft, leaves, metadata) if is_flat else _write_orbax(draft, leaves)
                )
                draft.rename(check(out))
    if left_out:
        print(f"Masked-out or empty leaves, written as None or not at all: {left_out}")


def _write_orbax(path: epath.Path, leaves: Leaves) -> int:
    left_out = [*leaves.absent, *(p for p, x in leaves.items() if np.size(x) == 0)]
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(path, leaves.rebuild(dict.fromkeys(left_out)))
    return len(left_out)


def _write_flat(path: epath.Path, leaves: Leaves, metadata: dict[str, str] | None) -> int:
    numeric = {place: leaf for place, leaf in leaves.items() if is_numeric(leaf)}
    arrays = {leaves.name(place): bare(leaf) for place, leaf in numeric.items()}
    if len(arrays) < len(numeric):
        raise ValueError("two leaves have the same name once their keys are joined by '/'")
    safetensors.write(path, jax.device_get(arrays), metadata)
    return len(leaves.spellings) - len(numeric)
