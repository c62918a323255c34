"""One function for each verb, which `main` finds by its name.

The arguments are those of `parser.py`. `output_options` are `--out`, `--dtype`, `--like`,
`--rename`, `--frozen`, `--tied` and `--lora-scale`. A verb makes its `Destination` of them first,
so that a bad `--out` is reported before any work is done.
"""

from typing import Any

from optax_ema._cli import describe
from optax_ema._cli.destination import Destination
from optax_ema._common.types import Name
from optax_ema._io.checkpoints import finding, listing
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema.posthoc._checkpoints import stored_ema
from optax_ema.posthoc._checkpoints.coefficients import Weighting
from optax_ema.posthoc._checkpoints.merge import plan_merge
from optax_ema.posthoc._snapshots.folder import is_snapshot_folder, list_saves
from optax_ema.posthoc._snapshots.reconstruct import make_target, plan_reconstruction
from optax_ema.posthoc._snapshots.search import FOLDER_ADVICE


def show(path: str) -> None:
    """Prints what a snapshot folder, a run's folder or one checkpoint holds."""
    folder = listing.open_entry(path, finding.FORMATS_ADVICE)
    if is_snapshot_folder(folder):
        describe.print_snapshots(folder)
    else:
        describe.print_checkpoints(folder)


def merge(
    paths: list[str],
    item: str | None,
    last: int | None,
    coefficients: str | list[float] | None,
    decay: float | None,
    sigma_rel: float | None,
    **output_options: Any,
) -> None:
    """Writes a weighted mean of checkpoints, as `posthoc.merge` computes it."""
    destination = Destination(**output_options)
    # A single path may be a run's folder, whereas each path in a list is one checkpoint.
    locations = paths[0] if len(paths) == 1 else paths
    weighting = Weighting(coefficients, decay, sigma_rel)
    # A Hugging Face folder must be a whole model, so it needs Linen's batch statistics too.
    plan = plan_merge(locations, item, last, weighting, with_batch_stats=destination.has_like)
    describe.print_unfinished(plan.unfinished)
    destination.save_merge(plan.mean, plan.latest_model, item)

    sources = plan.mean.sources
    print(f"Wrote the mean of {len(sources)} checkpoints to {destination.path}.")
    for source, coefficient in zip(sources, plan.mean.coefficients[0], strict=True):
        print(f"{coefficient:.4f}  {source.location}")


def extract(
    path: str, step: int | None, name: Name, item: str | None, **output_options: Any
) -> None:
    """Writes the EMA that a checkpoint holds, as `posthoc.read_average` reads it."""
    destination = Destination(**output_options)
    folder = listing.open_entry(path, finding.FORMATS_ADVICE)
    checkpoint = _choose_checkpoint(folder, step)
    ema, state_parts = stored_ema.open_ema(checkpoint, name)
    if item is not None and stored_ema.awaits_first_update(state_parts):
        # Until its first update, an EMA equals the live weights. Without --item, those are unknown,
        # and the weights that `init` saw are written.
        ema = stored_ema.open_live_weights(checkpoint, item)
    destination.save_ema(ema, checkpoint, item, stored_ema.read_count(state_parts))
    print(f"Wrote the EMA in {checkpoint.path} to {destination.path}.")


def rebuild(
    path: str,
    sigma_rel: float | None,
    decay: float | None,
    step: int | None,
    item: str | None,
    max_error: float,
    **output_options: Any,
) -> None:
    """Writes an EMA that the run never tracked, as `posthoc.reconstruct` computes it."""
    destination = Destination(**output_options)
    folder = listing.open_entry(path, FOLDER_ADVICE)
    if item is not None and is_snapshot_folder(folder):
        raise ValueError(
            f"{folder.path} holds snapshots, which have no live weights for --item. Rebuild from "
            "the checkpoints, or call reconstruct with params, and then save_like."
        )
    target = make_target(sigma_rel, decay)
    plan = plan_reconstruction(folder, [target], step, max_error)

    if is_snapshot_folder(folder):
        describe.print_unfinished(list_saves(folder).unfinished)
        destination.save_ema(plan.mean, folder, item=None)
    else:
        checkpoint = _choose_checkpoint(folder, plan.step)
        destination.save_ema(plan.mean, checkpoint, item)
    (error,) = plan.errors
    print(f"Wrote the EMA at step {plan.step} to {destination.path}. Fit error: {error:.2g}")


def _choose_checkpoint(folder: DiskEntry, step: int | None) -> DiskEntry:
    """Returns the checkpoint of `step`, or else the latest, and prints the unfinished saves."""
    series = finding.find_series(folder)
    checkpoint = finding.at_step(folder, series, step)
    describe.print_unfinished(series.unfinished)
    return checkpoint
