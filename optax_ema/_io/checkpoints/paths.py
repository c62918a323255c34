"""Paths on local disks and in buckets.

A local path is a `pathlib.Path`, so reading safetensors needs no package for paths. One in a bucket
is an `epath.Path` of etils, which has the same methods. Orbax installs etils.
"""

import contextlib
import os
import pathlib
import shutil
from typing import Any, TypeAlias

FilePath: TypeAlias = pathlib.Path

ORBAX_MISSING = "optax_ema.posthoc needs Orbax. Run: pip install orbax-checkpoint"


def is_in_bucket(location: str | os.PathLike[str]) -> bool:
    """Returns whether a path is remote, as gs://bucket/run is."""
    return "://" in str(location)


def locate(location: str | os.PathLike[str]) -> FilePath:
    """Returns an absolute path without `..`, as Orbax needs.

    For a path in a bucket, it also drops the cached listings, so that new files are seen.
    """
    text = os.fspath(location)
    if is_in_bucket(text):
        return _bucket_path(text)

    # Links keep their names, which may hold steps. One is resolved only where `..` follows it.
    absolute = pathlib.Path(os.path.expanduser(text)).absolute()
    path = pathlib.Path()
    for part in absolute.parts:
        path = path.resolve().parent if part == ".." else path / part
    return path


def remove_folder(folder: FilePath) -> None:
    """Removes a folder with all that it holds."""
    if is_in_bucket(folder):
        _bucket_path(os.fspath(folder)).rmtree()
    else:
        shutil.rmtree(folder)


def _bucket_path(text: str) -> Any:
    """Returns the path of etils for a place in a bucket, whose listings are then read anew."""
    try:
        from etils import epath
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(ORBAX_MISSING, name=error.name) from error

    # gcsfs keeps each listing for the life of the process. If TensorFlow is installed, etils uses
    # that instead, and gcsfs may be missing.
    with contextlib.suppress(ImportError):
        epath.backend.fsspec_backend.fs(text).invalidate_cache()
    return epath.Path(text)
