"""What each verb calls, and what it prints."""

import collections
from typing import Any

import jax
import numpy as np

from optax_ema._cli.destination import Destination
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Name, PyTree
from optax_ema._ema import ParamsEmaState
from optax_ema._io.checkpoints import finding, items, listing, models, stored
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._state.search import find_all
from optax_ema.posthoc._mixing.extract import are_fresh, average_in, live_weights
from optax_ema.posthoc._mixing.merge import plan
from optax_ema.posthoc._snapshots import folders, rebuilding


def show(path: str) -> None:
    if folders.holds_snapshots(folder := listing.open_entry(path, finding.FORMATS_ADVICE)):
        _show_snapshots(folder)
        return
    checkpoints, unfinished = finding.find_series(folder)
    steps = ", ".join(str(c.step) for c in checkpoints if c.step is not None)
    count = f"{len(checkpoints)} checkpoint{'s' * (len(checkpoints) > 1)}"
    print(f"{count}: steps {steps}" if steps else count)
    taken = [checkpoint.entry for checkpoint in checkpoints]
    if taken != [folder]:
        print(f"merge would take {', '.join(entry.name for entry in taken)}")
        _show_unfinished(unfinished)
        for name, entry in folder.entries.items():
            if entry in taken and not finding.is_readable(entry):
                print(f"cannot be read, so merge would refuse it: {name}")
            elif entry not in taken + unfinished and finding.is_readable(entry):
                print(f"passed over, as no part of the series: {name}")
    finding.check_readable(latest := taken[-1])
    if latest.is_orbax or not latest.is_folder:
        _show_tree(latest, items.whole_tree(latest))
    else:
        _show_models(latest)


def merge(
    paths: list[str],
    item: str | None,
    last: int | None,
    coefficients: str | list[float] | None,
    decay: float | None,
    sigma_rel: float | None,
    **where: Any,
) -> None:
    out, given = Destination(**where), paths[0] if len(paths) == 1 else paths
    mix, _, model, unfinished = plan(given, item, last, coefficients, decay, sigma_rel, out.is_like)
    _show_unfinished(unfinished)
    out.save_merge(mix, model, item)
    print(f"Wrote the mean of {len(mix.sources)} checkpoints to {out.path}.")
    for source, coefficient in zip(mix.sources, mix.coefficients[0], strict=True):
        print(f"{coefficient:.4f}  {source.location}")


def extract(path: str, step: int | None, name: Name, item: str | None, **where: Any) -> None:
    out, folder = Destination(**where), listing.open_entry(path, finding.FORMATS_ADVICE)
    checkpoint = finding.at_step(folder, series := finding.find_series(folder), step)
    _show_unfinished(series.unfinished)
    average, parts = average_in(checkpoint, name)
    if item is not None and are_fresh(parts):
        average = live_weights(checkpoint, item)
    out.save_average(average, checkpoint, item)
    print(f"Wrote the average in {checkpoint.path} to {out.path}.")


def rebuild(
    path: str,
    sigma_rel: float | None,
    decay: float | None,
    step: int | None,
    item: str | None,
    max_error: float,
    **where: Any,
) -> None:
    out, folder = Destination(**where), listing.open_entry(path, rebuilding.REMEDY)
    if item is not None and folders.holds_snapshots(folder):
        raise ValueError(
            f"{folder.path} holds snapshots, which have no live weights for --item. Rebuild from "
            "the checkpoints, or call reconstruct with params, and then save_like."
        )
    targets = [rebuilding.target(sigma_rel, decay)]
    mix, (error,), step = rebuilding.plan(folder, targets, step, max_error)
    if folders.holds_snapshots(checkpoint := folder):
        _show_unfinished(folders.list_saves(folder)[1])
    else:
        checkpoint = finding.at_step(folder, series := finding.find_series(folder), step)
        _show_unfinished(series.unfinished)
    out.save_average(mix, checkpoint, item)
    print(f"Wrote the average at step {step} to {out.path}. Fit error: {error:.2g}")


def _show_unfinished(saves: list[DiskEntry]) -> None:
    for save in saves:
        print(f"passed over, as an unfinished save: {save.name}")


def _show_models(checkpoint: DiskEntry) -> None:
    subfolders = models.subfolders(checkpoint)
    if models.has_weights(checkpoint) or len(subfolders) == 1:
        model = models.choose(checkpoint)
        _show_tree(checkpoint, model.tree)
        for file in model.files.values():
            print(f"merge would read {file.path.relative_to(checkpoint.path)}")
        for other in (other for other in models.other_models(model) if other not in subfolders):
            print(f"passed over, as another model: {other}")
    else:
        print(f"{checkpoint.name} holds several models, so merge needs --item")
    for name, subfolder in subfolders.items():
        print(f"item {name}: {_size(models.choose(subfolder).tree)}")


def _show_tree(checkpoint: DiskEntry, tree: PyTree) -> None:
    print(f"{checkpoint.name} holds {_size(tree)}")
    for name, item in items.choices(tree):
        print(f"item {name}: {_size(item)}")
    for part in find_all(tree, ParamsEmaState):
        scalars = Leaves({"count": part.scalar("ema_count"), **(part.field("ema_profile") or {})})
        facts = ", ".join(
            f"{key}={np.asarray(x)!s}" for (key, *_), x in stored.read(scalars).items()
        )
        place, size = "/".join(part.path) or "the root", _size(part.field("ema_params"))
        print(f"average at {place} ({facts}): {size}")


def _show_snapshots(folder: DiskEntry) -> None:
    snapshots = rebuilding.list_snapshots(folder)
    times = collections.defaultdict(list)
    for snapshot in snapshots:
        times[snapshot.average[:2]].append(snapshot.step)
    print(f"{len(snapshots)} snapshots of {_size(list(snapshots[-1].source.leaves.values()))}")
    for (sigma_rel, every), steps in sorted(times.items()):
        print(f"sigma_rel={sigma_rel} update_every={every}: steps {', '.join(map(str, steps))}")


def _size(tree: PyTree) -> str:
    leaves = jax.tree.leaves(tree)
    parameters, size = sum(leaf.size for leaf in leaves), sum(leaf.nbytes for leaf in leaves)
    return f"{parameters:,} parameters in {len(leaves)} arrays, {size / 1e6:,.1f} MB"
