"""Writing a sum of trees on disk: as Orbax, as a safetensors file or as a Hugging Face folder."""

import zlib
from collections.abc import Iterator

import jax
import numpy as np

from optax_ema._common.dtypes import compute_dtype, is_float
from optax_ema._common.trees import Leaves, is_array
from optax_ema._common.types import DType, Leaf, Params, Path
from optax_ema._io.checkpoints import output, safetensors, stored
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.orbax import epath
from optax_ema._io.huggingface import entries, rounding, writer
from optax_ema._io.huggingface.export import ExportRequest, Fetch, export_model
from optax_ema._io.huggingface.model_folder import ModelFolder
from optax_ema._io.huggingface.writer import Hosts
from optax_ema._state import flattened
from optax_ema.posthoc._mixing.loading import load
from optax_ema.posthoc._mixing.sums import WeightedMean


def save(mix: WeightedMean, out: epath.Path, params: Params, dtype: np.dtype | None) -> int:
    """Returns how many leaves were masked out or empty. `params` fill the gaps and give dtypes."""
    live, fetch = _values(mix, params)
    own = {p: mix.dtype(p) if params is None else x.dtype for p, x in live.items() if is_array(x)}
    dtypes = {path: rounding.target_dtype(each, dtype) for path, each in own.items()}
    tree = live.rebuild({p: _rounded(live.name(p), x, dtypes[p]) for p, x in fetch(dtypes)})
    store = next((leaf.store for leaf in mix.latest.leaves.values()), None)
    return output.write(out, tree, store.metadata if isinstance(store, safetensors.File) else None)


def save_like(mix: WeightedMean, shipment: ExportRequest, params: Params) -> list[str]:
    """As another folder. `params` fill the gaps, but their dtypes do not count."""
    live, fetch = _values(mix, params)
    return export_model(shipment, live.rebuild({}), fetch)


def save_as_latest(
    mix: WeightedMean,
    out: epath.Path,
    latest: ModelFolder,
    base: DiskEntry | None,
    dtype: np.dtype | None,
) -> list[str]:
    """As the folder of the latest checkpoint, to which `base` adds the files that it lacks."""
    paths = {id(leaf): path for path, leaf in mix.latest.leaves.items()}

    def tensors(names: list[str]) -> Iterator[tuple[str, np.ndarray]]:
        name_at = {paths[id(latest.lazy_tensors[name])]: name for name in names}
        dtypes = {path: rounding.target_dtype(mix.dtype(path), dtype) for path in name_at}
        for path, (total,) in mix.sums(dtypes, {}):
            yield name_at[path], _rounded(name_at[path], total, dtypes[path])

    configs = entries.configs_of(latest.folder, None, dtype)
    return writer.write(out, latest, tensors, configs, Hosts(()), base)


def _values(mix: WeightedMean, params: Params) -> tuple[Leaves, Fetch]:
    """The result's leaves, and what takes their sums only when they are asked for."""
    leaves = mix.latest.leaves
    live = Leaves(stored.outline(leaves) if params is None else params)
    values, summed = live, set(leaves)
    if params is not None and flattened.is_flattened(leaves, live):
        wide = live.map(lambda x: jax.ShapeDtypeStruct(x.shape, compute_dtype(x.dtype)))
        values, summed = Leaves(*load(mix, wide)), set()
    elif params is not None:
        leaves.match(live, "item (--item)")

    def fetch(dtypes: dict[Path, DType]) -> Iterator[tuple[Path, Leaf]]:
        yield from ((path, values[path]) for path in dtypes if path not in summed)
        for path, (total,) in mix.sums({p: x for p, x in dtypes.items() if p in summed}, {}):
            yield path, total

    return live, fetch


def _rounded(name: str, array: Leaf, dtype: DType) -> Leaf:
    if not is_array(array) or array.dtype == dtype or not is_float(array):
        return array
    array = np.asarray(array)
    seed = zlib.crc32(array.flat[:64].tobytes())  # So tied weights stay equal.
    return rounding.cast(name, array, dtype, np.random.PCG64(seed))
