"""Writing a `WeightedMean` of one row to disk, for the `optax-ema` command.

The `params` in this module come from `with_live_weights`: a pytree of `LazyArray`s in which only
the leaves that the mean lacks have been read. Those fill the gaps in the result.
"""

import functools
import zlib
from collections.abc import Iterator

import jax
import numpy as np

from optax_ema._common.dtypes import compute_dtype, is_float
from optax_ema._common.trees import Leaves, is_array
from optax_ema._common.types import DType, Leaf, Params, Path
from optax_ema._io.checkpoints import output, safetensors, stored
from optax_ema._io.checkpoints.hosts import Hosts
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.paths import FilePath
from optax_ema._io.huggingface import configs, rounding, writer
from optax_ema._io.huggingface.export import ExportRequest, export_model
from optax_ema._io.huggingface.model_folder import ModelFolder
from optax_ema._io.huggingface.values import Fetch
from optax_ema._state import flattened
from optax_ema.posthoc._mean.loading import load
from optax_ema.posthoc._mean.weighted_mean import WeightedMean


def save_tree(mean: WeightedMean, out: FilePath, params: Params, dtype: np.dtype | None) -> int:
    """Writes the mean as one safetensors file or as an Orbax checkpoint, by the suffix of `out`.

    Args:
        mean: The mean to compute.
        out: The new file or folder.
        params: If given, the result takes their structure and dtypes, and they fill its gaps.
        dtype: If given, the dtype of all float weights.

    Returns:
        The number of leaves that were not written, because they are masked out or empty.
    """
    template, fetch = _lazy_result(mean, params)
    dtypes = {}
    for path, leaf in template.items():
        if is_array(leaf):
            own_dtype = mean.dtype(path) if params is None else leaf.dtype
            dtypes[path] = rounding.target_dtype(own_dtype, dtype)
    values = {path: _cast(template.name(path), x, dtypes[path]) for path, x in fetch(dtypes)}
    return output.write(out, template.rebuild(values), _safetensors_metadata(mean.latest.leaves))


def export_like(mean: WeightedMean, request: ExportRequest, params: Params) -> list[str]:
    """Writes the mean as a Hugging Face folder with the names and dtypes of `request.like`.

    `params`, if given, fill the gaps, but their dtypes are ignored.

    Returns:
        The names of the files and subfolders of `request.like` that were not copied.
    """
    template, fetch = _lazy_result(mean, params)
    return export_model(request, template.rebuild({}), fetch)


def export_as_latest(
    mean: WeightedMean,
    out: FilePath,
    latest: ModelFolder,
    base: DiskEntry | None,
    dtype: np.dtype | None,
) -> list[str]:
    """Writes a mean of Hugging Face checkpoints with the names, shards and config of the latest.

    Args:
        mean: The mean to compute, which is done one shard at a time.
        out: The new folder.
        latest: The folder of the latest checkpoint.
        base: If given, a model's folder that supplies the files which `latest` lacks.
        dtype: If given, the dtype of all float weights.

    Returns:
        The names of the files and subfolders of `latest` that were not copied.
    """
    # `latest` and the mean hold the very same `LazyArray`s, but may call them by different names.
    path_by_id = {id(leaf): path for path, leaf in mean.latest.leaves.items()}

    def compute_shard(names: list[str]) -> Iterator[tuple[str, np.ndarray]]:
        name_by_path = {path_by_id[id(latest.lazy_tensors[name])]: name for name in names}
        dtypes = {path: rounding.target_dtype(mean.dtype(path), dtype) for path in name_by_path}
        for path, (value,) in mean.compute(dtypes, shardings={}):
            name = name_by_path[path]
            yield name, _cast(name, value, dtypes[path])

    new_configs = configs.changed_configs(latest.folder, {}, dtype)
    return writer.write(out, latest, compute_shard, new_configs, Hosts(is_alone=True), base)


def _lazy_result(mean: WeightedMean, params: Params) -> tuple[Leaves, Fetch]:
    """Returns a template of the result, and a function that computes its leaves on demand.

    The function takes the dtype that each wanted path will be cast to, and yields (path, value).
    """
    stored_leaves = mean.latest.leaves
    if params is None:
        # `read_partly` reads what may be PRNG keys, whose true shapes show only once they are read.
        template = Leaves(stored.read_partly(stored_leaves))
        return template, functools.partial(_fetch, mean, template)

    template = Leaves(params)
    if flattened.is_flattened(stored_leaves, template):
        return template, _fetch_from_one_vector(mean, template)
    stored_leaves.match(template, "item (--item)")  # Raises an error if they do not match.
    return template, functools.partial(_fetch, mean, template)


def _fetch(
    mean: WeightedMean, template: Leaves, dtypes: dict[Path, DType]
) -> Iterator[tuple[Path, Leaf]]:
    """Yields the leaves in `dtypes`: the template's where the mean has none, and then the means."""
    stored_dtypes = {}
    for path, dtype in dtypes.items():
        if path in mean.latest.leaves:
            stored_dtypes[path] = dtype
        else:
            yield path, template[path]
    for path, (value,) in mean.compute(stored_dtypes, shardings={}):
        yield path, value


def _fetch_from_one_vector(mean: WeightedMean, template: Leaves) -> Fetch:
    """Computes an EMA under `optax.flatten` at once, and returns a `Fetch` of its leaves."""
    at_least_32_bits = template.map(lambda x: jax.ShapeDtypeStruct(x.shape, compute_dtype(x.dtype)))
    (tree,) = load(mean, at_least_32_bits)
    values = Leaves(tree)

    def fetch(dtypes: dict[Path, DType]) -> Iterator[tuple[Path, Leaf]]:
        for path in dtypes:
            yield path, values[path]

    return fetch


def _safetensors_metadata(leaves: Leaves) -> dict[str, str] | None:
    """Returns the metadata of the file that holds the first leaf, if it is a safetensors file."""
    stores = [leaf.store for leaf in leaves.values()]
    if stores and isinstance(stores[0], safetensors.File):
        return stores[0].metadata
    return None


def _cast(name: str, array: Leaf, dtype: DType) -> Leaf:
    """Casts a float array to `dtype`, with stochastic rounding if that is narrower."""
    if not is_array(array) or array.dtype == dtype or not is_float(array):
        return array
    array = np.asarray(array)
    # The seed comes from the values and not from the name, so that tied weights stay equal.
    seed = zlib.crc32(array.flat[:64].tobytes())
    return rounding.cast(name, array, dtype, np.random.PCG64(seed))
