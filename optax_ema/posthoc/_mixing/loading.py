"""From trees on disk to their weighted sums, in the form that the caller asked for."""

import jax
import numpy as np

from optax_ema._common.dtypes import compute_dtype, dtype_of, is_key, key_data_or_leaf
from optax_ema._common.messages import short_list
from optax_ema._common.sharding.placing import committed_sharding
from optax_ema._common.storage import rounded_like
from optax_ema._common.trees import Leaves, is_array, is_numeric
from optax_ema._common.types import Leaf, Params, Path
from optax_ema._io.convert.calling import weights_in
from optax_ema._io.convert.ties import tied_names
from optax_ema._state import flattened
from optax_ema._state.read import averaged_leaves, fill_from_live
from optax_ema.posthoc._mixing.sums import SourceTree, WeightedMean


def load(mix: WeightedMean, params: Params) -> list[Params]:
    """A tree for each of the sums: like `params`, or else like the latest source."""
    stored, live = mix.latest.leaves, Leaves(params)
    is_vector = params is not None and flattened.is_flattened(stored, live)
    targets = {} if params is None or is_vector else _targets(mix.latest, live)
    bound = {path: committed_sharding(live[target]) for path, target in targets.items()}
    shardings = {
        p: s for p, s in bound.items() if s and s.num_devices > 1 and not is_key(live[targets[p]])
    }

    results: list[dict[Path, Leaf]] = [{} for _ in mix.coefficients]
    dtypes = {path: mix.dtype(path) for path in stored}
    dtypes |= {path: dtype_of(live[x]) for path, x in targets.items() if is_numeric(live[x])}
    if is_vector:
        dtypes[()] = compute_dtype(dtypes[()])
    for path, sums in mix.sums(dtypes, shardings):
        for result, total in zip(results, sums, strict=True):
            # Placed at once, so that the whole result is never held twice.
            if path in targets and is_numeric(total):
                total = rounded_like(total, live[targets[path]])
            result[targets.get(path, path)] = total
    if params is None:
        return [stored.rebuild(result) for result in results]
    if is_vector:
        results = [averaged_leaves(Leaves(result[()]), live) for result in results]
    return [fill_from_live(live, result) for result in results]


def ties(source: SourceTree, live: Leaves) -> dict[Path, Path]:
    """For each weight of `params` that is not stored, the one that it is tied to."""
    stored, weights = source.leaves, {p: x for p, x in weights_in(live).items() if is_array(x)}
    if flattened.is_flattened(stored, live):
        return {}
    places = set(_targets(source, live).values())
    lacking = {live.name(p): p for p, x in weights.items() if p not in places and x.size}
    shapes = {weights[path].shape for path in lacking.values()}
    alike = {live.name(p): p for p, x in weights.items() if x.shape in shapes}
    # Arrays on several hosts cannot be compared here, but a tie is usually the very same array.
    by_id = {id(weights[path]): name for name, path in alike.items() if path in places}
    found = {n: by_id[id(weights[p])] for n, p in lacking.items() if id(weights[p]) in by_id}
    local = {n: weights[p] for n, p in alike.items() if _is_on_this_host(weights[p])}
    arrays = {name: np.asarray(x) for name, x in local.items() if len(found) < len(lacking)}
    found |= tied_names((arrays.keys() & lacking) - found.keys(), arrays.keys() - lacking, arrays)
    if loose := [name for name in lacking if name not in found]:
        raise ValueError(
            f"No checkpoint has {short_list(map(repr, loose))}, nor is that tied to another leaf of "
            "params. Pass only the part of params that was saved, and add the rest to the result."
        )
    return {lacking[name]: alike[other] for name, other in found.items()}


def _is_on_this_host(leaf: Leaf) -> bool:
    is_real = not isinstance(leaf, jax.ShapeDtypeStruct)
    return is_real and getattr(leaf, "is_fully_addressable", True)


def _places(stored: Leaves, live: Leaves) -> dict[Path, Path]:
    """Each stored leaf's place in `params`. A flat name stands for the path that it spells."""
    by_name = {live.name(path): path for path in live}
    return {path: path if path in live else by_name.get(stored.name(path), path) for path in stored}


def _targets(source: SourceTree, live: Leaves) -> dict[Path, Path]:
    """Those places, once it is known that the leaves fit them."""
    stored, targets = source.leaves, _places(source.leaves, live)

    def as_stored(leaf: Leaf) -> Leaf:  # On disk, a PRNG key looks like its data.
        return jax.eval_shape(key_data_or_leaf, leaf) if is_numeric(leaf) and is_key(leaf) else leaf

    filled = set(targets.values())
    if all(path == target for path, target in targets.items()):
        comparable = live.map(as_stored)
    else:
        comparable = {live.name(p): as_stored(x) for p, x in live.items()}
    stored.match(Leaves(comparable), "params")
    for path, leaf in live.items():
        if path not in filled and isinstance(leaf, jax.ShapeDtypeStruct):
            raise ValueError(
                f"{source.location} has no value for {live.quoted_name(path)}, and params has only its "
                "shape. Pass a real array there."
            )
    return targets
