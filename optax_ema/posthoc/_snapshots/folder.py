"""The names in a snapshot folder, and moving saves out of the way.

    snapshots/
      step_0000000160/      One save: an Orbax checkpoint, named for the latest time in it
        manifest/metadata   JSON
        average_0/          The arrays of one EMA
        average_1/
      superseded/0/         The saves that one resume or restart has moved away

Any other name is ignored. This is a stored format, which docs/posthoc.md specifies.
"""

import re
from typing import NamedTuple

from optax_ema._io.checkpoints import finding
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.orbax import ocp
from optax_ema._io.checkpoints.paths import epath

# Orbax adds a suffix to the name until the save is complete.
_SAVE_NAME = re.compile(rf"step_(?P<step>\d{{10}})({re.escape(ocp.path.step.TMP_DIR_SUFFIX)}.*)?")


class Saves(NamedTuple):
    """The saves in a snapshot folder.

    Attributes:
        finished: The complete saves by step, oldest first.
        unfinished: The saves that were cut short.
    """

    finished: dict[int, DiskEntry]
    unfinished: list[DiskEntry]


def save_path(folder: epath.Path, step: int) -> epath.Path:
    """Returns the path of the save of `step`."""
    return folder / f"step_{step:010}"


def list_saves(folder: DiskEntry) -> Saves:
    """Returns the entries of a folder that are named like saves."""
    finished = {}
    unfinished = []
    for entry in folder.entries.values():
        match = _SAVE_NAME.fullmatch(entry.name)
        if not match:
            continue
        # A stray file is ignored. A dangling link is not, because it is a save that is lost.
        is_stray_file = not entry.is_folder and entry.path.exists()
        if is_stray_file:
            continue
        if finding.is_unfinished(entry):
            unfinished.append(entry)
        else:
            finished[int(match["step"])] = entry
    return Saves(finished, unfinished)


def is_snapshot_folder(folder: DiskEntry) -> bool:
    """Returns whether a `SnapshotWriter` has saved into this folder.

    A `CheckpointManager` can give its steps the same names, but their contents differ.
    """
    saves = list_saves(folder).finished.values()
    return any("manifest" in save.entries and "average_0" in save.entries for save in saves)


def next_superseded_path(folder: epath.Path) -> epath.Path:
    """Returns the first of `superseded/0`, `superseded/1` and so on that does not exist."""
    number = 0
    while (folder / "superseded" / str(number)).exists():
        number += 1
    return folder / "superseded" / str(number)


def supersede(folder: epath.Path, saves: list[DiskEntry]) -> None:
    """Moves saves, in the order given, into a new folder under `superseded/`."""
    destination = next_superseded_path(folder)
    for save in saves:
        destination.mkdir(parents=True, exist_ok=True)
        if not destination.exists():  # In a bucket, a folder exists only once it holds a file.
            readme = destination / "README"
            readme.write_text("Snapshots that a resumed or restarted run superseded.\n")
        save.path.rename(destination / save.name)
