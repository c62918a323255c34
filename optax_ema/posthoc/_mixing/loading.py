"""From trees on disk to their weighted sums, in the form that the caller asked for."""

import jax

from optax_ema._base.dtypes import bare, is_key
from optax_ema._base.trees import Leaves, is_array, is_numeric
from optax_ema._base.types import Leaf, Params, Path
from optax_ema._sharding.placing import bound_sharding
from optax_ema._state import flattened
from optax_ema._state.read import averaged_leaves, filled
from optax_ema._storage import placed_like
from optax_ema.posthoc._mixing.sums import Mix, Source


def load(mix: Mix, params: Params, *, widened: bool = False) -> list[Params]:
    """A tree for each of the sums: like `params`, or else like the latest source."""
    stored, live = mix.latest.leaves, Leaves(params)
    is_vector = params is not None and flattened.is_flattened(stored, live)
    targets = {} if params is None or is_vector else _targets(mix.latest, live)
    bound = {path: bound_sharding(live[target]) for path, target in targets.items()}
    shardings = {
        p: s for p, s in bound.items() if s and s.num_devices > 1 and not is_key(live[targets[p]])
    }

    results: list[dict[Path, Leaf]] = [{} for _ in mix.coefficients]
    for path, sums in mix.sums(stored, shardings, stored if widened else ()):
        for result, total in zip(results, sums, strict=True):
            # Placed at once, so that the whole result is never held twice.
            if path in targets and is_numeric(total):
                total = placed_like(total, live[targets[path]])
            result[targets.get(path, path)] = total
    if params is None:
        return [stored.rebuild(result) for result in results]
    if is_vector:
        results = [averaged_leaves(Leaves(result[()]), live) for result in results]
    return [filled(live, result) for result in results]


def unfilled(stored: Leaves, live: Leaves) -> list[Path]:
    """The arrays of `params` that `load` leaves as they are."""
    places = live if flattened.is_flattened(stored, live) else set(_places(stored, live).values())
    return [path for path, leaf in live.items() if path not in places and is_array(leaf)]


def _places(stored: Leaves, live: Leaves) -> dict[Path, Path]:
    """Each stored leaf's place in `params`. A flat name stands for the path that it spells."""
    by_name = {live.name(path): path for path in live}
    return {path: path if path in live else by_name.get(stored.name(path), path) for path in stored}


def _targets(source: Source, live: Leaves) -> dict[Path, Path]:
    """Those places, once it is known that the leaves fit them."""
    stored, targets = source.leaves, _places(source.leaves, live)

    def as_stored(leaf: Leaf) -> Leaf:  # On disk, a PRNG key looks like its data.
        return jax.eval_shape(bare, leaf) if is_numeric(leaf) and is_key(leaf) else leaf

    filled = set(targets.values())
    if all(path == target for path, target in targets.items()):
        comparable = live.map(as_stored)
    else:
        comparable = {live.name(p): as_stored(x) for p, x in live.items()}
    stored.match(Leaves(comparable), "params")
    for path, leaf in live.items():
        if path not in filled and isinstance(leaf, jax.ShapeDtypeStruct):
            raise ValueError(
                f"{source.location} has no value for {live.show(path)}, and params has only its "
                "shape. Pass a real array there."
            )
    return targets
