"""Opening the model at a path: a model's folder, a safetensors file, or a trainer's run folder.

In each function, `argument` is what the user knows the path as, for error messages.
"""

from optax_ema._io.checkpoints import listing, models, saves, steps
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.stored import Location
from optax_ema._io.huggingface.model_folder import ModelFolder

_LIKE_ARGUMENT = "like (--like)"


def open_model_folder(location: Location, argument: str = _LIKE_ARGUMENT) -> ModelFolder:
    """Opens the model at a path. A run's folder stands for its latest checkpoint."""
    checkpoint = checkpoint_at(location, argument)
    return model_folder_in(checkpoint, item=None, argument=argument)


def checkpoint_at(location: Location, argument: str = _LIKE_ARGUMENT) -> DiskEntry:
    """Returns the model's folder or file at a path, or the latest checkpoint if it is a run."""
    entry = listing.open_entry(location, _remedy(argument))
    models.check_not_in_bucket(entry)
    if _is_plain_model(entry):
        return entry

    # Imported only in this case, because the search for a run's checkpoints imports Orbax.
    from optax_ema._io.huggingface.run_folder import latest_checkpoint

    return latest_checkpoint(entry, _remedy(argument))


def model_folder_in(
    checkpoint: DiskEntry, item: str | None, argument: str = _LIKE_ARGUMENT
) -> ModelFolder:
    """Opens the model in a result of `checkpoint_at`. `item` may name a subfolder, as "unet"."""
    if not models.is_model(checkpoint):
        raise ValueError(f"{checkpoint.path} holds no safetensors. {_remedy(argument)}")
    return ModelFolder(models.choose(checkpoint, item))


def _is_plain_model(entry: DiskEntry) -> bool:
    """Returns whether an entry is a model's own file or folder, and so needs no search."""
    if not entry.is_folder:
        # A file in a checkpoint that may be unfinished is left to the search, which checks that.
        return models.is_model(entry) and saves.is_surely_finished(entry)
    # The Trainer saves its final model at the top of the run, beside checkpoint-500/ and the rest.
    # Such a folder has weights, but is still a run.
    is_run = any(
        steps.is_trainer_name(name) and child.is_folder for name, child in entry.entries.items()
    )
    return models.has_weights(entry) and not is_run


def _remedy(argument: str) -> str:
    """Returns the advice that ends each error about a path that is not a model."""
    return (
        f"As {argument}, pass the folder of a transformers model, a diffusers component or a PEFT "
        "adapter, with safetensors. For one on the hub, call huggingface_hub.snapshot_download."
    )
