"""The folder that a trainer makes for one save, and the signs that the save is unfinished."""

from optax_ema._io.checkpoints import steps
from optax_ema._io.checkpoints.listing import DiskEntry

# The JITCheckpointCallback of transformers keeps this file in a checkpoint while it saves.
_INCOMPLETE_MARKER = "checkpoint-is-incomplete.txt"


def enclosing_save(entry: DiskEntry) -> DiskEntry | None:
    """Returns the nearest of `entry` and the two folders above it that is named like a save.

    For `checkpoint-500/unet/diffusion_pytorch_model.safetensors`, that is `checkpoint-500`. For
    `500.orbax-checkpoint-tmp/default`, it is the first of the two.
    """
    for candidate in (entry, entry.parent, entry.parent.parent):
        if steps.is_trainer_name(candidate.name) or steps.is_temporary(candidate.name):
            return candidate
    return None


def looks_unfinished(entry: DiskEntry) -> bool:
    """Returns whether an entry has a temporary name, is an empty folder, or is marked incomplete.

    An Orbax checkpoint can be unfinished without any of these. See `finding.is_unfinished`.
    """
    if steps.is_temporary(entry.name):
        return True
    is_empty = entry.is_folder and not entry.entries and not entry.is_denied
    return is_empty or _INCOMPLETE_MARKER in entry.entries
