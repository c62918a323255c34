"""The names in a snapshot folder, adding a save to it, and moving saves out of the way.

    snapshots/
      step_0000000160/      One save: an Orbax checkpoint, named for the latest time in it
        manifest/metadata   JSON
        average_0/          The arrays of one EMA
        average_1/
      superseded/0/         The saves that one resume or restart has moved away

Any other name is ignored. This is a stored format, which docs/posthoc.md specifies.
"""

import contextlib
import re
import shutil
from collections.abc import Iterator
from typing import NamedTuple

from optax_ema._io.checkpoints import finding, output
from optax_ema._io.checkpoints.hosts import Hosts
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.orbax import ocp
from optax_ema._io.checkpoints.paths import FilePath, is_in_bucket

# The name has Orbax's suffix until the save is complete.
_SAVE_NAME = re.compile(rf"step_(?P<step>\d{{10}})({re.escape(ocp.path.step.TMP_DIR_SUFFIX)}.*)?")


class Saves(NamedTuple):
    """The saves in a snapshot folder.

    Attributes:
        finished: The complete saves by step, oldest first.
        unfinished: The saves that were cut short.
    """

    finished: dict[int, DiskEntry]
    unfinished: list[DiskEntry]


@contextlib.contextmanager
def adding_save(folder: FilePath, step: int, hosts: Hosts) -> Iterator[FilePath]:
    """Yields the path at which all hosts write the save of `step`, and then puts it in its place.

    Orbax's own temporary name is the same for two writers of one step, which would mix their files.
    So each writes in a workspace with a random name. A rename never replaces a folder that holds
    files, so only one of them succeeds. Unlike a lock, a killed writer's workspace blocks nothing.
    """
    path = folder / f"step_{step:010}"
    if is_in_bucket(folder):  # It has no rename.
        yield path
        return

    workspace = folder / f"{path.name}{ocp.path.step.TMP_DIR_SUFFIX}-{hosts.random_name()}"
    draft = workspace / path.name
    # Another writer may take the workspace for a killed one's, and move it away. Orbax would then
    # make it anew for the rest of its files. So this marker shows that it has stayed in place.
    marker = workspace / "started"

    def commit() -> None:
        if not marker.exists():
            raise other_writer_error(folder)
        draft.rename(path)

    hosts.run_on_writer(lambda: marker.mkdir(parents=True))
    try:
        yield draft
        hosts.run_on_writer(commit)
    except Exception as error:
        has_met_other_writer = path.is_dir() or not marker.exists()
        if hosts.is_writer:
            output.remove_until_gone(workspace)
        if has_met_other_writer:
            raise other_writer_error(folder) from error
        raise
    hosts.run_on_writer(lambda: shutil.rmtree(workspace, ignore_errors=True))


def other_writer_error(folder: FilePath) -> FileExistsError:
    """Returns the error for a writer that has met the work of another."""
    return FileExistsError(
        f"Another run is saving into {folder}. Give each run a folder of its own."
    )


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


def next_superseded_path(folder: FilePath) -> FilePath:
    """Returns the first of `superseded/0`, `superseded/1` and so on that does not exist."""
    number = 0
    while (folder / "superseded" / str(number)).exists():
        number += 1
    return folder / "superseded" / str(number)


def supersede(folder: FilePath, saves: list[DiskEntry]) -> None:
    """Moves saves, in the order given, into a new folder under `superseded/`."""
    destination = next_superseded_path(folder)
    for save in saves:
        destination.mkdir(parents=True, exist_ok=True)
        if not destination.exists():  # In a bucket, a folder exists only once it holds a file.
            readme = destination / "README"
            readme.write_text("Snapshots that a resumed or restarted run superseded.\n")
        try:
            save.path.rename(destination / save.name)
        except FileNotFoundError:  # Another writer has just moved or finished it.
            with contextlib.suppress(OSError):
                destination.rmdir()  # If it stayed, that writer would stop too.
            raise other_writer_error(folder) from None
