"""The models in a folder, by the names that transformers, diffusers and PEFT give their files."""

import collections
import re
from collections.abc import Iterable
from typing import NamedTuple

from optax_ema._base.messages import some, warn
from optax_ema._checkpoints import orbax, safetensors, steps
from optax_ema._checkpoints.orbax import epath
from optax_ema._names import split

# In the order of preference.
_STEMS = (
    "model",
    "diffusion_pytorch_model",
    "adapter_model",
    "pytorch_lora_weights",
    "pytorch_custom_diffusion_weights",
    "pytorch_model",
    "learned_embeds",
)
# A variant, such as fp16, stands before the last suffix.
_NAME = re.compile(
    rf"(?P<stem>{'|'.join(_STEMS)})(?P<index>\.safetensors\.index)?(?P<variant>\.[A-Za-z][\w-]*)?"
    r"\.(?(index)json|safetensors)"
)


class Model(NamedTuple):
    """The weights that were chosen in a checkpoint."""

    file: epath.Path  # A safetensors file, or the index of several.
    keys: list[str]  # What is left of the item, which is a prefix of the tensors' names.
    others: list[epath.Path]  # The models that nobody asked to leave out.


def entries(folder: epath.Path) -> list[epath.Path]:
    """Those that are not hidden. A file has none, and so has a folder such as lost+found."""
    try:
        found = list(folder.iterdir()) if folder.is_dir() else []
    except PermissionError:
        return []
    return sorted(path for path in found if not path.name.startswith("."))


def has_librarys_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def at_top(folder: epath.Path) -> list[epath.Path]:
    """The preferred comes first: no variant, and a single file before an index."""
    wholes = filter(safetensors.is_whole, entries(folder))
    matches = (match for path in wholes if (match := _NAME.fullmatch(path.name)))
    ordered = sorted(
        matches, key=lambda m: (bool(m["variant"]), _STEMS.index(m["stem"]), bool(m["index"]))
    )
    return [folder / match[0] for match in ordered]


def subfolders(folder: epath.Path) -> dict[str, epath.Path]:
    """A pipeline's components, or a model's named adapters."""
    found = (path for path in entries(folder) if path.is_dir() and steps.stated(path) is None)
    return {path.name: path for path in found if at_top(path)}


def is_checkpoint(path: epath.Path) -> bool:
    return bool(at_top(path) or subfolders(path)) if path.is_dir() else safetensors.is_whole(path)


def choose(path: epath.Path, item: str | None = None) -> Model:
    keys = list(split(item or ""))
    if not path.is_dir():
        return Model(path, keys, [])
    top, parts = at_top(path), subfolders(path)
    if keys and keys[0] in parts and not (top and _is_prefix(keys[0], top[0])):
        return _in_folder(parts[keys[0]], keys[1:], [])
    if top:
        return _in_folder(path, keys, [] if keys else list(parts.values()))
    if len(parts) > 1:
        raise ValueError(
            f"{path} holds several models, in the subfolders {some(map(repr, parts))}. Name one "
            "with item (--item), or pass its own path."
        )
    return _in_folder(next(iter(parts.values())), keys, [])


def warn_of_others(paths: Iterable[epath.Path], item: str | None) -> None:
    """One warning for all the checkpoints that hold the same models."""
    alike = collections.defaultdict[tuple[epath.Path, ...], list[epath.Path]](list)
    for path in (path for path in paths if path.is_dir() and not orbax.is_step(path)):
        model = choose(path, item)
        alike[tuple(p.relative_to(path) for p in (model.file, *model.others))].append(path)
    for (chosen, *others), (first, *more) in alike.items():
        if others:
            warn(
                f"In {first}{f' and {len(more)} more' * bool(more)}, {chosen} is read, and these "
                f"are passed over: {some(map(str, others))}. To read one of them, pass its own "
                "path, or name its subfolder with item (--item)."
            )
    if len({chosen.parent for chosen, *_ in alike}) > 1:
        files = (str(first / chosen) for (chosen, *_), (first, *_) in alike.items())
        warn(
            f"The checkpoints keep their weights in different subfolders, as in {some(files)}. If "
            "those are different models, name one with item (--item)."
        )


def _is_prefix(key: str, file: epath.Path) -> bool:
    return any(name.startswith(f"{key}/") for name in safetensors.tree_of(file))


def _in_folder(folder: epath.Path, keys: list[str], others: list[epath.Path]) -> Model:
    first, *_ = named = at_top(folder)
    variants = [match["variant"] for path in named if (match := _NAME.fullmatch(path.name))]
    if variants[0] and len(set(variants)) > 1:
        raise ValueError(
            f"{folder} holds several variants: {some(path.name for path in named)}. Pass the path "
            "of one such file, for each checkpoint."
        )
    own = {first.name, *safetensors.weight_map(first).values()}
    beside = [p for p in entries(folder) if safetensors.is_whole(p) and p.name not in own]
    return Model(first, keys, beside + others)
