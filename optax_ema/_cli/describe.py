"""What `show` prints, and the list of unfinished saves that every verb prints.

The sizes come from metadata, so no weights are read.
"""

import collections

import jax
import numpy as np

from optax_ema._common.trees import Leaves
from optax_ema._common.types import PyTree
from optax_ema._ema import ParamsEmaState
from optax_ema._io.checkpoints import finding, items, models, stored
from optax_ema._io.checkpoints.finding import Checkpoint
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._state.search import find_all
from optax_ema._state.walk import FoundState
from optax_ema.posthoc._snapshots.search import list_snapshots


def print_snapshots(folder: DiskEntry) -> None:
    """Prints the size of a snapshot folder's snapshots, and the saved steps of each EMA."""
    snapshots = list_snapshots(folder)
    steps_by_ema = collections.defaultdict(list)
    for snapshot in snapshots:
        steps_by_ema[snapshot.ema.sigma_rel, snapshot.ema.update_every].append(str(snapshot.step))

    latest_leaves = list(snapshots[-1].source.leaves.values())
    print(f"{len(snapshots)} snapshots of {_format_size(latest_leaves)}")
    for (sigma_rel, update_every), steps in sorted(steps_by_ema.items()):
        print(f"sigma_rel={sigma_rel} update_every={update_every}: steps {', '.join(steps)}")


def print_checkpoints(folder: DiskEntry) -> None:
    """Prints a run's steps, what `merge` would take and skip, and the latest checkpoint's contents.

    `folder` may also be a single checkpoint.
    """
    checkpoints, unfinished = finding.find_series(folder)
    _print_steps(checkpoints)
    taken = [checkpoint.entry for checkpoint in checkpoints]
    is_single_checkpoint = taken == [folder]
    if not is_single_checkpoint:
        _print_selection(folder, taken, unfinished)

    latest = taken[-1]
    finding.check_readable(latest)
    is_hugging_face_folder = not latest.is_orbax and latest.is_folder
    if is_hugging_face_folder:
        _print_models(latest)
    else:
        _print_tree(latest, items.whole_tree(latest))


def print_unfinished(saves: list[DiskEntry]) -> None:
    """Prints a line for each save that is skipped because it is incomplete."""
    for save in saves:
        print(f"skipped, as an unfinished save: {save.name}")


def _print_steps(checkpoints: list[Checkpoint]) -> None:
    """Prints the number of checkpoints, and the steps that their names show."""
    noun = "checkpoints" if len(checkpoints) > 1 else "checkpoint"
    line = f"{len(checkpoints)} {noun}"
    steps = [str(checkpoint.step) for checkpoint in checkpoints if checkpoint.step is not None]
    if steps:
        line += f": steps {', '.join(steps)}"
    print(line)


def _print_selection(
    folder: DiskEntry, taken: list[DiskEntry], unfinished: list[DiskEntry]
) -> None:
    """Prints which entries of a run's folder `merge` would take, fail on and skip."""
    print(f"merge would take {', '.join(entry.name for entry in taken)}")
    print_unfinished(unfinished)
    for name, entry in folder.entries.items():
        if entry in taken:
            if not finding.is_readable(entry):
                print(f"cannot be read, so merge would fail on it: {name}")
        elif entry not in unfinished and finding.is_readable(entry):
            print(f"skipped, as no part of the series: {name}")


def _print_models(checkpoint: DiskEntry) -> None:
    """Prints the model that `merge` would take from a Hugging Face folder, and the other models."""
    subfolders = models.subfolders(checkpoint)  # Such as a pipeline's unet/ and unet_ema/.
    has_default_model = models.has_weights(checkpoint) or len(subfolders) == 1
    if has_default_model:
        model = models.choose(checkpoint)
        _print_tree(checkpoint, model.tree)
        for file in model.files.values():
            print(f"merge would read {file.path.relative_to(checkpoint.path)}")
        for name in models.other_models(model):
            if name not in subfolders:  # Those are listed below, as items.
                print(f"skipped, as another model: {name}")
    else:
        print(f"{checkpoint.name} holds several models, so merge needs --item")
    for name, subfolder in subfolders.items():
        print(f"item {name}: {_format_size(models.choose(subfolder).tree)}")


def _print_tree(checkpoint: DiskEntry, tree: PyTree) -> None:
    """Prints the size of a checkpoint's tree, the choices for `--item`, and the EMAs in it."""
    print(f"{checkpoint.name} holds {_format_size(tree)}")
    for name, subtree in items.choices(tree):
        print(f"item {name}: {_format_size(subtree)}")
    for state in find_all(tree, ParamsEmaState):
        _print_ema(state)


def _print_ema(state: FoundState) -> None:
    """Prints where an EMA's state is in its checkpoint, its count and options, and its size."""
    count = state.scalar("ema_count")
    options = state.field("ema_profile") or {}  # A power_ema's sigma_rel and update_every.
    scalars = stored.read(Leaves({"count": count, **options}))
    settings = ", ".join(f"{path[0]}={np.asarray(value)!s}" for path, value in scalars.items())
    location = "/".join(state.path) or "the root"
    print(f"EMA at {location} ({settings}): {_format_size(state.field('ema_params'))}")


def _format_size(tree: PyTree) -> str:
    """Returns a text such as "1,024 parameters in 2 arrays, 0.0 MB"."""
    leaves = jax.tree.leaves(tree)
    num_parameters = sum(leaf.size for leaf in leaves)
    megabytes = sum(leaf.nbytes for leaf in leaves) / 1e6
    return f"{num_parameters:,} parameters in {len(leaves)} arrays, {megabytes:,.1f} MB"
