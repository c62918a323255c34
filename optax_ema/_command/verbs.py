"""What each verb of the command does."""

import collections
import warnings

import jax
import numpy as np

from optax_ema._base.trees import Leaves, is_vector
from optax_ema._base.types import Name, PyTree, Unchecked
from optax_ema._ema import ParamsEmaState
from optax_ema._state.search import find_all
from optax_ema.posthoc._formats import finding, items, orbax, output, stored
from optax_ema.posthoc._mixing.extract import average_in
from optax_ema.posthoc._mixing.loading import load
from optax_ema.posthoc._mixing.merge import merge_sources
from optax_ema.posthoc._mixing.sums import Progress
from optax_ema.posthoc._snapshots import folders, rebuilding


def show(path: str) -> None:
    if folders.holds_snapshots(orbax.locate(path)):
        show_snapshots(path)
        return
    checkpoints = finding.find(path)
    steps = ", ".join(str(c.step) for c in checkpoints if c.step is not None)
    count = f"{len(checkpoints)} checkpoint{'s' * (len(checkpoints) > 1)}"
    print(f"{count}: steps {steps}" if steps else count)
    tree = items.whole(checkpoints[-1].path)
    print(f"{checkpoints[-1].path.name} holds {_size(tree)}")
    for name, item in items.choices(tree):
        print(f"item {name}: {_size(item)}")
    for part in find_all(tree, ParamsEmaState):
        scalars = Leaves({"count": part.scalar("ema_count"), **(part.field("ema_profile") or {})})
        facts = ", ".join(
            f"{key}={np.asarray(x)!s}" for (key, *_), x in stored.read(scalars).items()
        )
        place, size = "/".join(part.path) or "the root", _size(part.field("ema_params"))
        print(f"average at {place} ({facts}): {size}")


def show_snapshots(directory: str) -> None:
    snapshots = rebuilding.list_snapshots(directory)
    times = collections.defaultdict(list)
    for snapshot in snapshots:
        times[snapshot.average[:2]].append(snapshot.step)
    print(f"{len(snapshots)} snapshots of {_size(list(snapshots[-1].source.leaves.values()))}")
    for (sigma_rel, every), steps in sorted(times.items()):
        print(f"sigma_rel={sigma_rel} update_every={every}: steps {', '.join(map(str, steps))}")


def merge(paths: list[str], out: str, **options: Unchecked) -> None:
    place = output.check(out)
    merged, sources = merge_sources(paths[0] if len(paths) == 1 else paths, **options)
    stores = (leaf.store for leaf in sources[-1].leaves.values())
    output.write(place, merged.params, getattr(next(stores, None), "metadata", None))
    print(f"Wrote the mean of {len(merged.steps)} checkpoints to {place}.")
    for source, coefficient in zip(sources, merged.coefficients, strict=True):
        print(f"{coefficient:.4f}  {source.location}")


def extract(
    path: str, out: str, step: int | None, name: Name, item: str | None, progress: Progress
) -> None:
    place, checkpoint = output.check(out), finding.at_step(path, step).path
    average, params = average_in(checkpoint, name), None
    if item is not None:  # The live weights give the form, and are read only where they fill in.
        live = Leaves(items.weights(checkpoint, item))
        averaged = live if is_vector(average.leaves.get(())) else average.leaves
        needed = {p: x for p, x in live.items() if p not in averaged or x.dtype == np.uint32}
        params = live.rebuild(stored.read(needed))
    elif average.leaves.absent:
        names = [average.leaves.name(place) for place in average.leaves.absent]
        warnings.warn(
            f"The average has no value for {names[:8]}. Pass --item, the path to the live weights, "
            "to fill in what is masked out.",
            stacklevel=1,
        )
    output.write(place, load([average], np.ones((1, 1)), params, progress=progress)[0])
    print(f"Wrote the average in {checkpoint} to {place}.")


def rebuild(
    path: str,
    out: str,
    sigma_rel: float | None,
    decay: float | None,
    step: int | None,
    progress: Progress,
) -> None:
    place, target = output.check(out), rebuilding.target(sigma_rel, decay)
    (result,) = rebuilding.rebuild(path, [target], step, keep_masked=True, progress=progress)
    output.write(place, result.params)
    print(f"Wrote the average at step {result.step} to {place}. Fit error: {result.error:.2g}")


def _size(tree: PyTree) -> str:
    leaves = jax.tree.leaves(tree)
    parameters, size = sum(leaf.size for leaf in leaves), sum(leaf.nbytes for leaf in leaves)
    return f"{parameters:,} parameters in {len(leaves)} arrays, {size / 1e6:,.1f} MB"
