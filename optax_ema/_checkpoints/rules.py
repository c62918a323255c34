"""What each entry of a run's folder is taken for. docs/checkpoints.md has the same table."""

import re
from collections.abc import Callable
from typing import NamedTuple

from optax_ema._checkpoints import models, orbax, safetensors, steps
from optax_ema._checkpoints.orbax import epath

_PICKLES = (".pt", ".pth", ".ckpt")
_MAY_BE_WEIGHTS = (*_PICKLES, ".bin", ".pkl", ".distcp", ".msgpack", ".npz", ".h5", ".gguf")
_TRAINERS_STATE = re.compile(
    "optimizer|scheduler|scaler|sampler|rng_state|random_states|training_args|custom_checkpoint"
    "|dl_state_dict"
)
# The lists of a diffusers pipeline's parts, and of a sentence-transformers model's.
_MANIFESTS = ("model_index.json", "modules.json")


class Rule(NamedTuple):
    name: str
    applies: Callable[[epath.Path], bool]
    remedy: str | None = None  # With one, passing an entry over is worth a warning.


def is_checkpoint(path: epath.Path) -> bool:
    return orbax.is_finished(path) if orbax.is_step(path) else models.is_checkpoint(path)


def _is_unfinished(path: epath.Path) -> bool:
    if path.name.startswith("tmp-checkpoint-") or orbax.is_temporary(path):
        return True
    return orbax.is_step(path) and not orbax.is_finished(path)


def _is_final_model(path: epath.Path) -> bool:
    if not path.is_dir():
        name = re.sub(r"(-\d+-of-\d+)?\.(bin|pt|pth|ckpt)$", safetensors.SUFFIX, path.name)
        return models.has_librarys_name(name) and not steps.numbers(name)
    if steps.is_trainers(path) or not models.at_top(path):
        return False
    manifests = (path.parent / name for name in _MANIFESTS)
    is_listed = any(f'"{path.name}"'.encode() in m.read_bytes() for m in manifests if m.exists())
    checkpoints = filter(steps.is_hugging_face, models.entries(path.parent))
    return is_listed or any((checkpoint / path.name).exists() for checkpoint in checkpoints)


def _is_numbered(path: epath.Path) -> bool:
    return bool(steps.numbers(path.name)) and is_checkpoint(path)


def _files_in(path: epath.Path) -> list[epath.Path]:
    """Those of a numbered folder and of its subfolders."""
    near = models.entries(path) if steps.numbers(path.name) else []
    return near + [file for subfolder in near for file in models.entries(subfolder)]


def _has_other_names(path: epath.Path) -> bool:
    return any(file.suffix == safetensors.SUFFIX for file in _files_in(path))


def _has_another_format(path: epath.Path) -> bool:
    is_file_like_one = steps.numbers(path.name) or path.suffix in _PICKLES
    files = _files_in(path) or [path] * bool(is_file_like_one)
    return any(f.suffix in _MAY_BE_WEIGHTS and not _TRAINERS_STATE.match(f.name) for f in files)


_LIST = "To choose the checkpoints yourself, pass a list, oldest first."
NUMBERED = Rule("a numbered checkpoint", _is_numbered, f"They are of another series. {_LIST}")

# The first that applies holds. An entry to which none applies is no checkpoint at all.
RULES = (
    Rule("an unfinished save", _is_unfinished),
    Rule("the run's final model", _is_final_model),
    NUMBERED,
    Rule("a checkpoint without a number", is_checkpoint, _LIST),
    Rule(
        "a numbered folder of safetensors under other names",
        _has_other_names,
        "If those are whole, pass a list of the files, oldest first.",
    ),
    Rule(
        "a pickle, or weights in another format",
        _has_another_format,
        "Only Orbax and safetensors are read, so convert them if they belong to the series.",
    ),
    Rule("a step's folder without weights", lambda path: path.is_dir() and steps.is_trainers(path)),
)


def rule_for(path: epath.Path) -> Rule | None:
    return next((rule for rule in RULES if rule.applies(path)), None)
