"""The snapshot folder on disk. docs/posthoc.md describes the format."""

import functools
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._common import checks
from optax_ema._common.dtypes import key_data_or_leaf
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Leaf, PyTree
from optax_ema._ema.power import check_sigma_rel
from optax_ema._io.checkpoints import finding, listing, orbax
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.orbax import epath, ocp
from optax_ema._io.checkpoints.stored import LazyArray, Part, reporting_read_errors
from optax_ema.posthoc._mixing.sums import SourceTree
from optax_ema.posthoc._snapshots import manifest
from optax_ema.posthoc._snapshots.power_averages import Average, Snapshot

FORMAT = 1


def list_saves(folder: DiskEntry) -> tuple[dict[int, DiskEntry], list[DiskEntry]]:
    """The finished saves by step, in order, and those that were cut short."""
    finished, unfinished = {}, []
    pattern = rf"step_(\d{{10}})({re.escape(ocp.path.step.TMP_DIR_SUFFIX)}.*)?"
    for save in folder.entries.values():
        # A link that leads nowhere is a save that cannot be read, unlike a stray file.
        if (name := re.fullmatch(pattern, save.name)) and (
            save.is_folder or not save.path.exists()
        ):
            if finding.is_unfinished(save):
                unfinished.append(save)
            else:
                finished[int(name[1])] = save
    return finished, unfinished


def holds_snapshots(folder: DiskEntry) -> bool:
    """A `CheckpointManager` can give its steps the same names, but not the same items."""
    saves = list_saves(folder)[0].values()
    return any({"manifest", "average_0"} <= save.entries.keys() for save in saves)


def write(folder: epath.Path, step: int, trees: dict[Average, PyTree], marks_absent: bool) -> None:
    """One checkpoint for all the averages, so that a save is whole or absent."""
    items, listed = {}, {}
    for index, (average, tree) in enumerate(trees.items()):
        entries, arrays = manifest.encode(tree)
        checksums = {key: manifest.checksum(array) for key, array in arrays.items()}
        listed[f"average_{index}"] = average._asdict() | {"leaves": entries, "checksums": checksums}
        items[f"average_{index}"] = ocp.args.PyTreeSave(jax.tree.map(_savable, arrays))
    described = {"format": FORMAT, "marks_holes": marks_absent, "averages": listed}
    listing.check_size(json.dumps(described).encode())  # Or it could not be read back.
    items["manifest"] = ocp.args.JsonSave(described)
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(folder / f"step_{step:010}", ocp.args.Composite(**items))


def next_superseded(folder: epath.Path) -> epath.Path:
    places = (folder / "superseded" / str(number) for number in itertools.count())
    return next(tree_path for tree_path in places if not tree_path.exists())


def supersede(folder: epath.Path, saves: list[DiskEntry]) -> None:
    """Moves saves, in the order given, into a new folder under `superseded/`."""
    place = next_superseded(folder)
    for save in saves:
        place.mkdir(parents=True, exist_ok=True)
        if not place.exists():  # In a bucket, a folder exists only once it holds a file.
            (place / "README").write_text("Snapshots that a resumed or restarted run superseded.\n")
        save.path.rename(place / save.name)


def snapshots_in(step: int, save: DiskEntry) -> list[Snapshot]:
    with reporting_read_errors(save.path):
        described = save.at("manifest/metadata").json
        if described["format"] <= FORMAT:
            averages = described["averages"]
            if max(listed["time"] for listed in averages.values()) != step:
                raise ValueError(f"the latest time in its manifest is not its step, {step}")
            for item, listed in averages.items():
                manifest.check(listed["leaves"], listed["checksums"])
                if item not in save.entries:
                    raise ValueError(f"it lacks {item}")
            return [
                _snapshot(_Item(save.path, item, listed), listed, described["marks_holes"])
                for item, listed in averages.items()
            ]
    raise ValueError(
        f"{save.path} has format version {described['format']}, which is newer than the {FORMAT} "
        "that this optax_ema reads. Upgrade optax_ema."
    )


def differs(snapshot: Snapshot, tree: PyTree) -> bool:
    """Whether `tree` has other values than were saved, as far as the checksums show."""
    pairs = (
        (snapshot.source.leaves[path], key_data_or_leaf(leaf))
        for path, leaf in Leaves(tree).items()
    )
    comparable = ((old, new) for old, new in pairs if old.size and old.dtype == new.dtype)
    return not all(old.store.matches(old.key, new) for old, new in comparable)


def _snapshot(item: "_Item", listed: Mapping[str, Any], marks_absent: bool) -> Snapshot:
    average = Average(
        float(check_sigma_rel(listed["sigma_rel"])),
        *(int(checks.whole_number(field, listed[field], 1)) for field in ("update_every", "time")),
    )
    tree = manifest.decode(
        listed["leaves"], lambda key, e: LazyArray(e["shape"], e["dtype"], item, key)
    )
    source = SourceTree(item.path, Leaves(tree, open_ended=not marks_absent))
    return Snapshot(average, source, average.time)


class _Item:
    """One average of a save, whose arrays are checked as they are read."""

    batch, reads_rows = orbax.Item.batch, orbax.Item.reads_rows

    def __init__(self, save: epath.Path, name: str, listed: Mapping[str, Any]) -> None:
        self.path, self._name = save, name
        self._entries, self._checksums = listed["leaves"], listed["checksums"]

    @functools.cached_property
    def _arrays(self) -> orbax.Item:
        item = orbax.Item(self.path / self._name, named=self.path)
        with reporting_read_errors(self.path):
            stored = {key: (list(x.shape), x.dtype.name) for key, x in item.tree.items()}
            entries = ((key, self._entries[int(key)]) for key in self._checksums)
            if stored != {key: (entry["shape"], entry["dtype"]) for key, entry in entries}:
                raise ValueError("its arrays are not those that its manifest lists")
        return item

    def matches(self, key: str, array: Leaf) -> bool:
        # JAX packs narrower numbers into bytes and NumPy does not, so their sums do not compare.
        return manifest.is_packed(array.dtype) or manifest.checksum(array) == self._checksums[key]

    def read(self, wanted: Mapping[str, Part]) -> dict[str, Leaf]:
        stored = self._arrays.tree
        keys = {key: stored[key].key for key in wanted if key in self._checksums}
        arrays = self._arrays.read({inner: wanted[key] for key, inner in keys.items()})
        with reporting_read_errors(self.path):
            if not all(self.matches(key, arrays[inner]) for key, inner in keys.items()):
                raise ValueError("its arrays do not match their checksums")

        def leaf(key: str, entry: manifest.Entry) -> Leaf:
            array = arrays[keys[key]] if key in keys else np.zeros(entry["shape"], entry["dtype"])
            impl = entry.get("key_impl")
            return jax.random.wrap_key_data(jnp.array(array), impl=impl) if impl else array

        return {key: leaf(key, self._entries[int(key)]) for key in wanted}


def _savable(array: Leaf) -> Leaf:
    """Among several hosts, Orbax refuses a JAX array that lies on one, as after `pmap`."""
    is_local = isinstance(array, jax.Array) and array.is_fully_addressable
    return np.asarray(array) if is_local and jax.process_count() > 1 else array
