"""The snapshot folder on disk. docs/posthoc.md describes the format."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from optax_ema._trees import PyTree
from optax_ema.posthoc import _layout

try:
    import orbax.checkpoint as ocp
    from etils import epath
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "optax_ema.posthoc needs Orbax. Run: pip install orbax-checkpoint", name=error.name
    ) from error

FORMAT = 1

Directory: TypeAlias = str | os.PathLike[str]


class Average(NamedTuple):
    """A power average, as of its last update at `time`."""

    sigma_rel: float
    update_every: int
    time: int


class Snapshot(NamedTuple):
    """An average on disk: the item `item` of the Orbax checkpoint `save`."""

    save: epath.Path
    item: str
    average: Average
    marks_holes: bool
    entries: list[_layout.Entry]
    checksums: dict[str, int]


def locate(directory: Directory) -> epath.Path:
    path = os.fspath(directory)  # Orbax refuses relative paths.
    return epath.Path(path if "://" in path else os.path.abspath(os.path.expanduser(path)))


def list_saves(folder: epath.Path) -> tuple[dict[int, epath.Path], list[epath.Path]]:
    """The finished saves by step, in order, and those that were cut short."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Pass a folder for the snapshots.")
    finished, unfinished = {}, []
    for path in folder.iterdir() if folder.exists() else ():
        name = re.fullmatch(
            rf"step_(\d{{10}})({re.escape(ocp.utils.TMP_DIR_SUFFIX)}.*)?", path.name
        )
        if not (name and path.is_dir()):
            continue
        # Orbax ends a save by a rename on a file system, but by a marker in a bucket.
        if name[2] or ("://" in str(path) and not ocp.utils.is_checkpoint_finalized(path)):
            unfinished.append(path)
        else:
            finished[int(name[1])] = path
    return dict(sorted(finished.items())), unfinished


def write(folder: epath.Path, step: int, trees: dict[Average, PyTree], marks_holes: bool) -> None:
    """One checkpoint for all the averages, so that a save is whole or absent."""
    items, listed = {}, {}
    for index, (average, tree) in enumerate(trees.items()):
        entries, arrays = _layout.encode(tree)
        checksums = {key: _layout.checksum(array) for key, array in arrays.items()}
        listed[f"average_{index}"] = average._asdict() | {"leaves": entries, "checksums": checksums}
        items[f"average_{index}"] = ocp.args.PyTreeSave(arrays)
    manifest = ocp.args.JsonSave({"format": FORMAT, "marks_holes": marks_holes, "averages": listed})
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(
            folder / f"step_{step:010}", ocp.args.Composite(manifest=manifest, **items)
        )


def supersede(folder: epath.Path, saves: list[epath.Path]) -> None:
    """Moves saves, in the order given, into a new folder under `superseded/`."""
    places = (folder / "superseded" / str(number) for number in itertools.count())
    place = next(place for place in places if not place.exists())
    for save in saves:
        place.mkdir(parents=True, exist_ok=True)
        save.rename(place / save.name)


def snapshots_in(save: epath.Path) -> list[Snapshot]:
    with _reading(save):
        manifest: Any = ocp.JsonCheckpointHandler().restore(save / "manifest")
        if manifest["format"] <= FORMAT:
            return [
                Snapshot(
                    save,
                    item,
                    Average(*(listed[field] for field in Average._fields)),
                    manifest["marks_holes"],
                    listed["leaves"],
                    listed["checksums"],
                )
                for item, listed in manifest["averages"].items()
            ]
    raise ValueError(
        f"{save} has format version {manifest['format']}, which is newer than the {FORMAT} that "
        "this optax_ema reads. Upgrade optax_ema."
    )


def list_snapshots(directory: Directory) -> list[Snapshot]:
    """Every distinct average in a folder, by time."""
    folder = locate(directory)
    if not folder.exists():
        raise FileNotFoundError(f"{folder} does not exist. Pass the folder of a SnapshotWriter.")
    saves = list_saves(folder)[0].values()
    distinct = {snapshot.average: snapshot for save in saves for snapshot in snapshots_in(save)}
    if not distinct:
        raise ValueError(
            f"{folder} holds no snapshots. Pass the folder of a SnapshotWriter that has saved "
            "after an update."
        )
    return sorted(distinct.values(), key=lambda snapshot: snapshot.average.time)


def read(snapshot: Snapshot) -> dict[str, np.ndarray]:
    # As NumPy arrays, which do not need the devices that wrote them.
    as_numpy = dict.fromkeys(snapshot.checksums, ocp.RestoreArgs(restore_type=np.ndarray))
    with _reading(snapshot.save), contextlib.closing(_local_handler()) as handler:
        restore = ocp.args.PyTreeRestore(restore_args=as_numpy)
        arrays = handler.restore(snapshot.save / snapshot.item, args=restore)
        if {key: _layout.checksum(array) for key, array in arrays.items()} != snapshot.checksums:
            raise ValueError("its arrays do not match their checksums")
    return arrays


def write_params(path: epath.Path, params: PyTree) -> None:
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, params)


def _local_handler() -> Any:
    """One that waits for no other process, so that one host of many can read alone."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    return ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)


@contextlib.contextmanager
def _reading(save: epath.Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Orbax raises even a bare Exception for a damaged array.
        cause = str(error).partition("\n")[0][:200]
        raise ValueError(
            f"The snapshot {save} is damaged or unreadable ({type(error).__name__}: {cause}). "
            "Restore it from a copy, or move it out of the folder to do without it."
        ) from error
