"""Finding the latest checkpoint of a trainer's run, for a path that is not plainly a model.

This is the only module here that searches for checkpoints.
"""

from optax_ema._io.checkpoints import finding
from optax_ema._io.checkpoints.listing import DiskEntry


def latest_checkpoint(entry: DiskEntry, remedy: str) -> DiskEntry:
    """Returns the latest finished checkpoint of a run, or `entry` itself if it is not a run.

    It raises an error that ends with `remedy` for an Orbax checkpoint, and for a file that is not
    safetensors.
    """
    latest = finding.find_series(entry).checkpoints[-1].entry
    if latest.is_orbax:
        raise ValueError(f"{latest.path} is an Orbax checkpoint. {remedy}")
    if not latest.is_folder and not finding.is_readable(latest):
        raise ValueError(f"{latest.path} is not a folder or a safetensors file. {remedy}")
    return latest
