"""Computing a `WeightedMean` into pytrees in memory, in the form that the caller asked for."""

import jax
from jax.sharding import Sharding

from optax_ema._common.dtypes import compute_dtype, dtype_of, is_key, key_data_or_leaf
from optax_ema._common.sharding.placing import committed_sharding
from optax_ema._common.storage import rounded_like
from optax_ema._common.trees import Leaves, is_numeric
from optax_ema._common.types import DType, Leaf, Params, Path
from optax_ema._state import flattened
from optax_ema._state.read import averaged_leaves, fill_from_live
from optax_ema.posthoc._mean.sources import SourceTree
from optax_ema.posthoc._mean.weighted_mean import WeightedMean


def load(mean: WeightedMean, params: Params) -> list[Params]:
    """Returns a pytree for each row of the mean's weights.

    Each has the structure, dtypes and shardings of `params`, and copies of the leaves of `params`
    that are not stored. If `params` is None, each has the structure of the latest source.
    """
    if params is None:
        return _load_as_stored(mean)
    live = Leaves(params)
    if flattened.is_flattened(mean.latest.leaves, live):
        return _load_from_one_vector(mean, live)
    return _load_like_params(mean, live)


def _load_as_stored(mean: WeightedMean) -> list[Params]:
    """Returns the means in the structure of the latest source."""
    stored = mean.latest.leaves
    dtypes = {path: mean.dtype(path) for path in stored}
    return [stored.rebuild(result) for result in _compute_unsharded(mean, dtypes)]


def _load_from_one_vector(mean: WeightedMean, live: Leaves) -> list[Params]:
    """Returns the means of an EMA under `optax.flatten`, each split into the leaves of `live`."""
    root: Path = ()  # The vector is the whole tree.
    results = _compute_unsharded(mean, {root: compute_dtype(mean.dtype(root))})
    results = [averaged_leaves(Leaves(result[root]), live) for result in results]
    return [fill_from_live(live, result) for result in results]


def _compute_unsharded(mean: WeightedMean, dtypes: dict[Path, DType]) -> list[dict[Path, Leaf]]:
    """Returns the leaves by path, for each row of the mean's weights."""
    results: list[dict[Path, Leaf]] = [{} for _ in mean.coefficients]
    for path, values in mean.compute(dtypes, shardings={}):
        for result, value in zip(results, values, strict=True):
            result[path] = value
    return results


def _load_like_params(mean: WeightedMean, live: Leaves) -> list[Params]:
    """Returns the means in the structure, dtypes and shardings of `live`."""
    live_paths = match_live_paths(mean.latest, live)
    dtypes: dict[Path, DType] = {}
    shardings: dict[Path, Sharding] = {}
    for path, live_path in live_paths.items():
        leaf = live[live_path]
        dtypes[path] = dtype_of(leaf) if is_numeric(leaf) else mean.dtype(path)
        sharding = committed_sharding(leaf)
        if sharding and sharding.num_devices > 1 and not is_key(leaf):
            shardings[path] = sharding

    results: list[dict[Path, Leaf]] = [{} for _ in mean.coefficients]
    for path, values in mean.compute(dtypes, shardings):
        live_path = live_paths[path]
        for result, value in zip(results, values, strict=True):
            # Each leaf is cast and placed as it arrives, so that the result is never held twice.
            if is_numeric(value):
                value = rounded_like(value, live[live_path])
            result[live_path] = value
    return [fill_from_live(live, result) for result in results]


def match_live_paths(source: SourceTree, live: Leaves) -> dict[Path, Path]:
    """Returns, for the path of each stored leaf, the path of its leaf in `live`.

    The two are the same but for the flat names of a safetensors file, where the stored path
    `("a/w",)` matches the live path `("a", "w")`.

    Raises an error if a stored leaf has no live one of its shape, or if a live leaf that is not
    stored is a `ShapeDtypeStruct`, which has no value to fill the gap with.
    """
    stored = source.leaves
    live_path_by_name = {live.name(path): path for path in live}
    live_paths = {}
    for path in stored:
        if path in live:
            live_paths[path] = path
        else:
            live_paths[path] = live_path_by_name.get(stored.name(path), path)

    has_flat_names = any(path != live_path for path, live_path in live_paths.items())
    if has_flat_names:
        # A safetensors file has the one key "fc/kernel", where `params` has "fc" and then "kernel".
        live_as_stored = {live.name(path): _as_stored(leaf) for path, leaf in live.items()}
    else:
        live_as_stored = live.map(_as_stored)
    stored.match(Leaves(live_as_stored), "params")  # Raises an error if they do not match.

    filled = set(live_paths.values())
    for path, leaf in live.items():
        if path not in filled and isinstance(leaf, jax.ShapeDtypeStruct):
            raise ValueError(
                f"{source.location} has no value for {live.quoted_name(path)}, and params has only "
                "its shape. Pass a real array there."
            )
    return live_paths


def _as_stored(leaf: Leaf) -> Leaf:
    """Returns a leaf with the shape that it has on disk, where a PRNG key is its uint32 data."""
    if is_numeric(leaf) and is_key(leaf):
        return jax.eval_shape(key_data_or_leaf, leaf)
    return leaf
