"""Files and folders as records, so that the disk is asked about each only once."""

import contextlib
import functools
import json
import os
import pathlib
from typing import Any

from optax_ema._io.checkpoints.orbax import STEP_METADATA, epath, is_in_bucket
from optax_ema._io.checkpoints.stored import Location, reporting_read_errors

# A parsed value takes some 70 bytes, however short its text. So the bytes alone bound nothing.
MOST_BYTES, MOST_VALUES = 25_000_000, 1_000_000
_LONGEST_PATH = 1000


class DiskEntry:
    """A file or a folder. What was once found out about it is kept."""

    def __init__(self, path: epath.Path, parent: "DiskEntry | None" = None) -> None:
        self.path, self.name, self._parent = path, path.name, parent
        self.is_denied = False  # Known once `entries` is.

    @functools.cached_property
    def parent(self) -> "DiskEntry":
        return self._parent or DiskEntry(self.path.parent)

    @functools.cached_property
    def is_folder(self) -> bool:
        return self.path.is_dir() if is_in_bucket(self.path) else os.path.isdir(self.path)

    @functools.cached_property
    def entries(self) -> dict[str, "DiskEntry"]:
        """Those that are not hidden, by name. A file has none."""
        try:
            paths = sorted(self.path.iterdir()) if self.is_folder else []
        except PermissionError:  # As for lost+found, which matters only if it is a step.
            paths, self.is_denied = [], True
        return {path.name: DiskEntry(path, self) for path in paths if not path.name.startswith(".")}

    @functools.cached_property
    def json(self) -> Any:
        with reporting_read_errors(self.path), self.path.open("rb") as file:
            return parsed(file.read(MOST_BYTES + 1))

    @property
    def is_item(self) -> bool:
        """Whether it holds one tree of Orbax's."""
        return "_METADATA" in self.entries

    @property
    def is_orbax(self) -> bool:
        """Whether it is one checkpoint: a tree, or several items that were saved together."""
        # Orbax's own is_orbax_checkpoint also says yes to a folder of PyTreeCheckpointer's saves.
        default = self.entries.get("default")
        return STEP_METADATA in self.entries or self.is_item or bool(default and default.is_item)

    def at(self, relative: str) -> "DiskEntry":
        """What a file of this folder names by a path, which may not exist."""
        if len(relative) > _LONGEST_PATH:
            raise ValueError(f"it names a path of over {_LONGEST_PATH:,} characters")
        path, entry = pathlib.PurePath(relative), self
        if path.anchor or ".." in path.parts:
            raise ValueError(f"it names {relative[:80]!r}, which leads outside its folder")
        for name in path.parts:
            entry = entry.entries.get(name) or DiskEntry(entry.path / name, entry)
        return entry


def locate(location: Location) -> epath.Path:
    """An absolute path with no `..`, as Orbax needs. Links keep their names, which hold steps."""
    if is_in_bucket(text := os.fspath(location)):
        # gcsfs keeps each listing for the life of the process. With TensorFlow, etils needs none.
        with contextlib.suppress(ImportError):
            epath.backend.fsspec_backend.fs(text).invalidate_cache()
        return epath.Path(text)
    path = pathlib.Path()
    for part in pathlib.Path(os.path.expanduser(text)).absolute().parts:
        path = path.resolve().parent if part == ".." else path / part
    return epath.Path(path)


def open_entry(location: Location, remedy: str) -> DiskEntry:
    path = locate(location)
    if not (os.path.lexists(path) or (is_in_bucket(path) and path.exists())):
        raise FileNotFoundError(f"{path} does not exist. {remedy}")
    return DiskEntry(path)


def parsed(text: bytes) -> Any:
    check_size(text, 1 if text.isascii() else 4)  # One wide character widens a whole string.
    return json.loads(text)


def check_size(text: bytes, width: int = 1) -> None:
    most = MOST_BYTES // width
    if len(text) > most or sum(map(text.count, (b",", b":", b"[", b"{"))) > MOST_VALUES:
        raise ValueError(f"it has over {most:,} bytes or {MOST_VALUES:,} values of JSON")
