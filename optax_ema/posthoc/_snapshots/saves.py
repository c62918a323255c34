"""Writing and reading one save of a snapshot folder.

A save has an Orbax item for each EMA, and a manifest that describes them:

    {"format": 1, "marks_holes": true, "averages": {"average_0": record, "average_1": record}}

Each *record* has the fields of `PowerEma`, the `leaves` that `manifest.encode` lists, and the
`checksums` of the arrays. This is a stored format, which docs/posthoc.md specifies.
"""

import functools
import json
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
from optax_ema._io.checkpoints import listing, orbax
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.orbax import ocp
from optax_ema._io.checkpoints.paths import FilePath
from optax_ema._io.checkpoints.stored import LazyArray, Part, reporting_read_errors
from optax_ema.posthoc._mean.sources import SourceTree
from optax_ema.posthoc._snapshots import manifest
from optax_ema.posthoc._snapshots.power_emas import PowerEma, Snapshot

_FORMAT_VERSION = 1
# A leaf takes up to 25 values of JSON, where a tensor in an index takes 2. This many times the
# limits on an index allow 200,000 leaves in each of two EMAs.
_MANIFEST_LIMIT_FACTOR = 10


def write_save(path: FilePath, trees: dict[PowerEma, PyTree], *, marks_holes: bool) -> None:
    """Writes all EMAs as one Orbax checkpoint, so that a save is either complete or absent.

    Args:
        path: The new save's folder.
        trees: The weights of each EMA.
        marks_holes: Whether the trees have a None or a `MaskedNode` for every parameter that is not
            averaged. They do not for a parameter outside the `wrt` of an NNX optimizer.
    """
    items = {}
    records = {}
    for index, (ema, tree) in enumerate(trees.items()):
        name = f"average_{index}"
        entries, arrays = manifest.encode(tree)
        checksums = {key: manifest.checksum(array) for key, array in arrays.items()}
        records[name] = ema._asdict() | {"leaves": entries, "checksums": checksums}
        items[name] = ocp.args.PyTreeSave(jax.tree.map(_make_savable, arrays))

    contents = {"format": _FORMAT_VERSION, "marks_holes": marks_holes, "averages": records}
    # A larger manifest could not be read back.
    listing.check_json_size(json.dumps(contents).encode(), _MANIFEST_LIMIT_FACTOR)
    items["manifest"] = ocp.args.JsonSave(contents)
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(path, ocp.args.Composite(**items))


def _make_savable(array: Leaf) -> Leaf:
    """Returns an array in a form that Orbax accepts.

    In a run on several hosts, it rejects a JAX array that is on one host alone, as after `pmap`.
    """
    is_host_local = isinstance(array, jax.Array) and array.is_fully_addressable
    if is_host_local and jax.process_count() > 1:
        return np.asarray(array)
    return array


def open_save(step: int, save: DiskEntry) -> list[Snapshot]:
    """Reads and checks the manifest of the save of `step`, and returns its snapshots unread."""
    # Any exception in this block becomes the error "... is damaged", with its text as the cause.
    with reporting_read_errors(save.path):
        contents = save.at("manifest/metadata").read_json(_MANIFEST_LIMIT_FACTOR)
        if contents["format"] <= _FORMAT_VERSION:
            records = contents["averages"]
            _check_records(records, step, save)
            return [_open_snapshot(save, name, contents) for name in records]
    raise ValueError(
        f"{save.path} has format version {contents['format']}, which is newer than the "
        f"{_FORMAT_VERSION} that this optax_ema reads. Upgrade optax_ema."
    )


def _check_records(records: Mapping[str, Any], step: int, save: DiskEntry) -> None:
    """Raises an error if a manifest's records are inconsistent, or do not match their save."""
    if max(record["time"] for record in records.values()) != step:
        raise ValueError(f"the latest time in its manifest is not its step, {step}")
    for name, record in records.items():
        manifest.check(record["leaves"], record["checksums"])
        if name not in save.entries:
            raise ValueError(f"it lacks {name}")


def _open_snapshot(save: DiskEntry, name: str, contents: Mapping[str, Any]) -> Snapshot:
    """Returns the snapshot in the item `name`, as the manifest's `contents` describe it."""
    record = contents["averages"][name]
    store = _SnapshotStore(save.path, name, record)
    open_ended = not contents["marks_holes"]
    ema = PowerEma(
        sigma_rel=float(check_sigma_rel(record["sigma_rel"])),
        update_every=int(checks.whole_number("update_every", record["update_every"], 1)),
        time=int(checks.whole_number("time", record["time"], 1)),
    )

    def lazy_array(key: str, entry: manifest.Entry) -> LazyArray:
        return LazyArray(entry["shape"], entry["dtype"], store, key)

    tree = manifest.decode(record["leaves"], lazy_array)
    source = SourceTree(save.path, Leaves(tree, open_ended=open_ended))
    return Snapshot(ema, source, step=ema.time)


def has_other_values(snapshot: Snapshot, tree: PyTree) -> bool:
    """Returns whether `tree` differs from a snapshot in a save, as far as the checksums show."""
    for path, leaf in Leaves(tree).items():
        saved = snapshot.source.leaves[path]
        current = key_data_or_leaf(leaf)
        is_comparable = saved.size > 0 and saved.dtype == current.dtype
        if is_comparable and not saved.store.matches_checksum(saved.key, current):
            return True
    return False


class _SnapshotStore:
    """The `store` of one snapshot's `LazyArray`s. It checks them against the manifest as it reads.

    The key of an array is the index of its entry in the record's `leaves`, as text.
    """

    batch_bytes = orbax.Item.batch_bytes
    reads_rows = False  # A checksum is that of a whole array.

    def __init__(self, save_path: FilePath, name: str, record: Mapping[str, Any]) -> None:
        self.path = save_path
        self._name = name
        self._entries = record["leaves"]
        self._checksums = record["checksums"]

    @functools.cached_property
    def _item(self) -> orbax.Item:
        """The Orbax item, which is opened and compared with the manifest on the first read."""
        item = orbax.Item(self.path / self._name, named=self.path)
        with reporting_read_errors(self.path):
            actual = {key: (list(x.shape), x.dtype.name) for key, x in item.tree.items()}
            expected = {}
            for key in self._checksums:
                entry = self._entries[int(key)]
                expected[key] = (entry["shape"], entry["dtype"])
            if actual != expected:
                raise ValueError("its arrays are not those that its manifest lists")
        return item

    def matches_checksum(self, key: str, array: Leaf) -> bool:
        """Returns whether `array` has the checksum that was saved for `key`."""
        # JAX packs int4 and the like into bytes and NumPy does not, so their checksums differ.
        if manifest.is_sub_byte(array.dtype):
            return True
        return manifest.checksum(array) == self._checksums[key]

    def read(self, wanted: Mapping[str, Part]) -> dict[str, Leaf]:
        """Reads the wanted part of each key's array, and verifies its checksum."""
        item = self._item
        # The item has keys of its own. An empty array has no checksum, and is not in the item.
        item_keys = {key: item.tree[key].key for key in wanted if key in self._checksums}
        by_item_key = item.read({item_key: wanted[key] for key, item_key in item_keys.items()})
        with reporting_read_errors(self.path):
            arrays = {key: by_item_key[item_key] for key, item_key in item_keys.items()}
            if not all(self.matches_checksum(key, array) for key, array in arrays.items()):
                raise ValueError("its arrays do not match their checksums")

        leaves = {}
        for key in wanted:
            entry = self._entries[int(key)]
            leaf = arrays[key] if key in arrays else np.zeros(entry["shape"], entry["dtype"])
            if entry.get("key_impl"):
                leaf = jax.random.wrap_key_data(jnp.array(leaf), impl=entry["key_impl"])
            leaves[key] = leaf
        return leaves
