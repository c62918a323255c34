"""Files and folders as cached records, so that the disk is asked about each only once."""

import functools
import json
import os
import pathlib
from typing import Any

from optax_ema._io.checkpoints.paths import FilePath, is_in_bucket, locate
from optax_ema._io.checkpoints.stored import Location, reporting_read_errors

# The files that Orbax writes at the top of a checkpoint, and in the folder of each tree.
ORBAX_STEP_METADATA = "_CHECKPOINT_METADATA"
_ORBAX_TREE_METADATA = "_METADATA"

# Limits on the JSON that is parsed. A parsed value takes about 70 bytes, however short its text
# is, so a limit on the bytes alone would not bound the memory. They allow an index of 200,000
# tensors.
MAX_JSON_BYTES = 25_000_000
MAX_JSON_VALUES = 1_000_000
_MAX_PATH_LENGTH = 1000


class DiskEntry:
    """A file or a folder, which need not exist. It caches all that it learns from the disk.

    Entries compare by identity. Those that are reached through `entries`, `parent` and `at` from
    one opened entry are shared, so `child.parent is folder` holds.

    Attributes:
        path: The absolute path.
        name: The last part of the path.
    """

    def __init__(self, path: FilePath, parent: "DiskEntry | None" = None) -> None:
        self.path = path
        self.name = path.name
        self._parent = parent

    @functools.cached_property
    def parent(self) -> "DiskEntry":
        """The folder that holds this entry."""
        return self._parent or DiskEntry(self.path.parent)

    @functools.cached_property
    def is_folder(self) -> bool:
        """Whether this is a folder, or a link to one."""
        if is_in_bucket(self.path):
            return self.path.is_dir()
        return os.path.isdir(self.path)

    @functools.cached_property
    def entries(self) -> dict[str, "DiskEntry"]:
        """The contents of the folder by name, sorted and without hidden ones. A file has none."""
        return self._listing or {}

    @property
    def is_denied(self) -> bool:
        """Whether the permission to list the folder is missing."""
        return self._listing is None

    @functools.cached_property
    def _listing(self) -> dict[str, "DiskEntry"] | None:
        try:
            paths = sorted(self.path.iterdir()) if self.is_folder else []
        except PermissionError:
            # A folder such as lost+found is an error only if it turns out to be a checkpoint.
            return None
        return {path.name: DiskEntry(path, self) for path in paths if not path.name.startswith(".")}

    @functools.cached_property
    def json(self) -> Any:
        """The parsed contents of a JSON file. Raises an error if it is damaged or too large."""
        return self.read_json()

    def read_json(self, limit_factor: int = 1) -> Any:
        """Returns `json` without caching it, under limits that are `limit_factor` times as high."""
        with reporting_read_errors(self.path), self.path.open("rb") as file:
            # One byte more than the limit is enough to show that the file exceeds it.
            text = file.read(limit_factor * MAX_JSON_BYTES + 1)
            return parse_json(text, limit_factor)

    @property
    def is_item(self) -> bool:
        """Whether this folder holds one Orbax tree."""
        return _ORBAX_TREE_METADATA in self.entries

    @property
    def is_orbax(self) -> bool:
        """Whether this is one Orbax checkpoint: a tree, or several items saved together."""
        # Orbax's is_orbax_checkpoint would also accept a folder of PyTreeCheckpointer's saves.
        if ORBAX_STEP_METADATA in self.entries or self.is_item:
            return True
        return "default" in self.entries and self.entries["default"].is_item

    def has_name_starting_with(self, *prefixes: str) -> bool:
        """Returns whether the name of any entry in this folder starts with one of `prefixes`."""
        return any(name.startswith(prefixes) for name in self.entries)

    def at(self, relative: str) -> "DiskEntry":
        """Returns the entry at a path under this folder, whether or not it exists.

        The path comes from a file, such as an index, so it is not trusted. Call this under
        `reporting_read_errors` for that file, which is the "it" of the messages.
        """
        if len(relative) > _MAX_PATH_LENGTH:
            raise ValueError(f"it names a path of over {_MAX_PATH_LENGTH:,} characters")
        path = pathlib.PurePath(relative)
        if path.anchor or ".." in path.parts:
            raise ValueError(f"it names {relative[:80]!r}, which leads outside its folder")
        entry = self
        for name in path.parts:
            entry = entry.entries.get(name) or DiskEntry(entry.path / name, entry)
        return entry


def open_entry(location: Location, remedy: str) -> DiskEntry:
    """Returns the entry at a path. If there is none, raises an error that ends with `remedy`."""
    path = locate(location)
    exists = os.path.lexists(path) or (is_in_bucket(path) and path.exists())
    if not exists:
        raise FileNotFoundError(f"{path} does not exist. {remedy}")
    return DiskEntry(path)


def parse_json(text: bytes, limit_factor: int = 1) -> Any:
    """Returns the value of a JSON text. Raises an error if it is too large to parse."""
    # One wide character makes Python store the whole string in up to 4 bytes per character.
    check_json_size(text, limit_factor, width=1 if text.isascii() else 4)
    return json.loads(text)


def check_json_size(text: bytes, limit_factor: int = 1, width: int = 1) -> None:
    """Raises an error if a JSON text has too many bytes or values, without parsing it.

    Args:
        text: The JSON text.
        limit_factor: Multiplies both limits.
        width: The bytes that each character will take in memory.
    """
    max_bytes = limit_factor * MAX_JSON_BYTES // width
    max_values = limit_factor * MAX_JSON_VALUES
    if len(text) > max_bytes or _estimate_values(text) > max_values:
        raise ValueError(f"it has over {max_bytes:,} bytes or {max_values:,} values of JSON")


def _estimate_values(text: bytes) -> int:
    """Counts the marks that can precede a key or a value in JSON."""
    return sum(text.count(mark) for mark in (b",", b":", b"[", b"{"))
