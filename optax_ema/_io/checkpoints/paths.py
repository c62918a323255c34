"""The path type for local disks and buckets, which is `epath.Path` of etils."""

import os

# Installing Orbax also installs etils, so this is the remedy if either is missing.
ORBAX_MISSING = "optax_ema.posthoc needs Orbax. Run: pip install orbax-checkpoint"

try:
    from etils import epath
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(ORBAX_MISSING, name=error.name) from error

__all__ = ["ORBAX_MISSING", "epath", "is_in_bucket"]


def is_in_bucket(location: str | os.PathLike[str]) -> bool:
    """Returns whether a path is remote, as gs://bucket/run is."""
    return "://" in str(location)
