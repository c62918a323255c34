"""Opening the model at a path: a model's folder, a safetensors file, or a trainer's run folder.

In each function, `argument` is what the user knows the path as, for error messages.
"""

import re

from optax_ema._common.messages import short_list
from optax_ema._io.checkpoints import finding, listing, models, saves, steps
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.models import ModelFiles
from optax_ema._io.checkpoints.stored import Location
from optax_ema._io.huggingface.model_folder import ModelFolder

_LIKE_ARGUMENT = "like (--like)"
_PIPELINE_INDEX = "model_index.json"
# accelerate saves its second model as model_1.safetensors, beside the first's model.safetensors.
_FURTHER_MODEL = re.compile(r"model_\d+\.safetensors")


def open_source(location: Location) -> ModelFolder:
    """Opens the model to load from a path."""
    checkpoint = checkpoint_at(location, "source")
    return ModelFolder(_choose_model(checkpoint, None, "source"))


def open_like(checkpoint: DiskEntry, item: str | None = None) -> ModelFolder:
    """Opens the model whose form an export takes.

    Args:
        checkpoint: A result of `checkpoint_at`.
        item: It may name a subfolder, as "unet" does.
    """
    model = _choose_model(checkpoint, item, _LIKE_ARGUMENT)
    is_component_named = model.folder.name == (item or "").partition("/")[0]
    if _PIPELINE_INDEX in checkpoint.entries and not is_component_named:
        raise ValueError(
            f"{checkpoint.path} is a diffusers pipeline, and only one of its components can be "
            f"written. As {_LIKE_ARGUMENT}, pass that one's subfolder, such as {model.folder.name}."
        )
    return ModelFolder(model)


def checkpoint_at(location: Location, argument: str = _LIKE_ARGUMENT) -> DiskEntry:
    """Returns the model's folder or file at a path, or the latest checkpoint if it is a run.

    The Trainer saves its final or best model at the top of the run, beside checkpoint-500/ and the
    rest. That model is taken, as `from_pretrained` takes it.
    """
    entry = listing.open_entry(location, _remedy(argument))
    models.check_not_in_bucket(entry)
    if models.has_weights(entry) or _PIPELINE_INDEX in entry.entries:
        _check_finished(entry, argument)
        return entry
    _check_no_model_beside_checkpoints(entry, argument)

    latest = finding.find_series(entry).checkpoints[-1].entry
    if latest.is_orbax:
        raise ValueError(f"{latest.path} is an Orbax checkpoint. {_remedy(argument)}")
    if not latest.is_folder and not models.is_model(latest):
        models.check_no_unreadable_weights(latest)
        raise ValueError(
            f"{latest.path} is not a folder or a safetensors file. {_remedy(argument)}"
        )
    return latest


def _check_finished(folder: DiskEntry, argument: str) -> None:
    """Raises an error if a model's folder is, or lies in, a save that was cut short."""
    save = saves.enclosing_save(folder) or folder
    if saves.looks_unfinished(save):
        raise ValueError(f"{save.path} is an unfinished save. As {argument}, pass an earlier one.")


def _check_no_model_beside_checkpoints(folder: DiskEntry, argument: str) -> None:
    """Raises an error if a run's folder has a model, such as best/, that may be the one meant."""
    if not any(steps.is_trainer_name(name) for name in folder.entries):
        return
    if models.has_pickled_weights(folder):
        models.check_no_unreadable_weights(folder)
    others = models.subfolders(folder)
    if others:
        raise ValueError(
            f"{folder.path} holds {short_list(others)} beside its checkpoints, so it is not clear "
            f"which model is meant. As {argument}, pass the folder of that model."
        )


def _choose_model(checkpoint: DiskEntry, item: str | None, argument: str) -> ModelFiles:
    """Returns the weight files of the one model that a checkpoint and `item` stand for."""
    if not models.is_model(checkpoint):
        models.check_no_unreadable_weights(checkpoint)
        raise ValueError(f"{checkpoint.path} holds no safetensors. {_remedy(argument)}")
    further_models = [name for name in checkpoint.entries if _FURTHER_MODEL.fullmatch(name)]
    if further_models and "config.json" not in checkpoint.entries:
        raise ValueError(
            f"{checkpoint.path} holds several models, such as model.safetensors and "
            f"{further_models[0]}. As {argument}, pass the path of one such file."
        )
    return models.choose(checkpoint, item)


def _remedy(argument: str) -> str:
    """Returns the advice that ends each error about a path that is not a model."""
    return (
        f"As {argument}, pass the folder of a transformers model, a diffusers component or a PEFT "
        "adapter, with safetensors. For one on the hub, call huggingface_hub.snapshot_download."
    )
