"""The verbs that write: `merge`, `extract` and `rebuild`."""

from collections.abc import Iterator

import numpy as np

from optax_ema._base.messages import warn
from optax_ema._base.trees import Leaves, is_vector
from optax_ema._base.types import Name, Params, Path
from optax_ema._checkpoints import finding, items, output, safetensors, stored
from optax_ema._checkpoints.orbax import epath
from optax_ema._shipping import weights
from optax_ema._shipping.like import Like
from optax_ema.posthoc._mixing.extract import average_in
from optax_ema.posthoc._mixing.loading import load
from optax_ema.posthoc._mixing.merge import plan
from optax_ema.posthoc._mixing.sums import Mix, Progress
from optax_ema.posthoc._snapshots import rebuilding


def merge(
    paths: list[str],
    out: str,
    like: str | None,
    item: str | None,
    last: int | None,
    coefficients: str | list[float] | None,
    decay: float | None,
    sigma_rel: float | None,
    progress: Progress,
) -> None:
    place = output.check(out, is_like=like is not None)
    checkpoints = paths[0] if len(paths) == 1 else paths
    mix, _ = plan(checkpoints, item, last, coefficients, decay, sigma_rel, progress)
    form, leaves = None if like is None else Like(like, item), mix.latest.leaves
    file = _safetensors_file(leaves)
    if form and (names := weights.own_names(leaves, form)) is not None:
        _write_by_shards(place, mix, form, names)
    else:
        if form:  # A misfit is known before the sums are taken.
            weights.fitting(leaves.rebuild(stored.read(_maybe_keys(leaves))), form)
        _write(place, load(mix, None)[0], form, file)
    print(f"Wrote the mean of {len(mix.sources)} checkpoints to {place}.")
    for source, coefficient in zip(mix.sources, mix.coefficients[0], strict=True):
        print(f"{coefficient:.4f}  {source.location}")


def extract(
    path: str,
    out: str,
    like: str | None,
    step: int | None,
    name: Name,
    item: str | None,
    progress: Progress,
) -> None:
    place, form = output.check(out, is_like=like is not None), None if like is None else Like(like)
    checkpoint = finding.at_step(path, step).path
    average, params = average_in(checkpoint, name), None
    if item is not None:  # The live weights give the form, and are read only where they fill in.
        live = Leaves(items.weights(checkpoint, item))
        averaged = live if is_vector(average.leaves.get(())) else average.leaves
        needed = {p: x for p, x in live.items() if p not in averaged} | _maybe_keys(live)
        params = live.rebuild(stored.read(needed))
    elif average.leaves.absent:
        names = [average.leaves.name(place) for place in average.leaves.absent]
        warn(
            f"The average has no value for {names[:8]}. Pass --item, the path to the live weights, "
            "to fill in what is masked out."
        )
    _write(place, load(Mix([average], np.ones((1, 1)), progress=progress), params)[0], form)
    print(f"Wrote the average in {checkpoint} to {place}.")


def rebuild(
    path: str,
    out: str,
    like: str | None,
    sigma_rel: float | None,
    decay: float | None,
    step: int | None,
    progress: Progress,
) -> None:
    place, form = output.check(out, is_like=like is not None), None if like is None else Like(like)
    target = rebuilding.target(sigma_rel, decay)
    (result,) = rebuilding.rebuild(path, [target], step, keep_masked=True, progress=progress)
    _write(place, result.params, form)
    print(f"Wrote the average at step {result.step} to {place}. Fit error: {result.error:.2g}")


def _maybe_keys(leaves: Leaves) -> dict[Path, stored.Stored]:
    """Only reading tells a PRNG key from other uint32."""
    return {path: leaf for path, leaf in leaves.items() if leaf.dtype == np.uint32}


def _safetensors_file(leaves: Leaves) -> safetensors.File | None:
    store = next((leaf.store for leaf in leaves.values()), None)
    return store if isinstance(store, safetensors.File) else None


def _write(
    out: epath.Path, params: Params, like: Like | None, source: safetensors.File | None = None
) -> None:
    if like:
        weights.write(out, params, like)
        return
    if left_out := output.write(out, params, source.metadata if source else None):
        print(f"Masked-out or empty leaves, written as None or not at all: {left_out}")
    if source and out.suffix != safetensors.SUFFIX:
        print(
            "Safetensors went in, and the result is an Orbax checkpoint. For a folder that "
            "from_pretrained loads, pass --like with the folder of the model or of the run."
        )


def _write_by_shards(out: epath.Path, mix: Mix, like: Like, paths: dict[str, Path]) -> None:
    """Takes each shard's sums when it is written, so that the whole mean is never in memory."""
    leaves, names = mix.latest.leaves, {path: name for name, path in paths.items()}
    # A sum is rounded only once, to the dtype that it is written in.
    widened = {p for p, name in names.items() if leaves[p].dtype != like.tensors[name].dtype}

    def values(wanted: list[str]) -> Iterator[tuple[str, np.ndarray]]:
        for path, (total,) in mix.sums([paths[name] for name in wanted], {}, widened):
            yield names[path], total

    like.write(out, {name: leaves[path].shape for name, path in paths.items()}, values)
