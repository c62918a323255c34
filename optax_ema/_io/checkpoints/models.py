"""The models in a folder, by the names that the libraries of Hugging Face give their files."""

import dataclasses
import functools
import re
from typing import Any

from optax_ema._common.messages import short_list
from optax_ema._common.names import split_path
from optax_ema._io.checkpoints import safetensors, steps
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.orbax import is_in_bucket
from optax_ema._io.checkpoints.stored import LazyArray, reporting_read_errors

_DIFFUSERS = "diffusion_pytorch_model"
# In the order of preference.
_STEMS = (
    "model",  # transformers, accelerate and sentence-transformers
    _DIFFUSERS,
    "adapter_model",  # PEFT
    "pytorch_lora_weights",  # diffusers' loaders
    "pytorch_custom_diffusion_weights",  # diffusers' loaders
    "learned_embeds",  # diffusers' textual inversion
)
# A variant, such as fp16, stands before the last suffix.
_NAME = re.compile(
    rf"(?P<stem>{'|'.join(_STEMS)})(?P<index>\.safetensors\.index)?(?P<variant>\.[A-Za-z][\w-]*)?"
    r"\.(?(index)json|safetensors)"
)
CONFIGS = ("config.json", "adapter_config.json", "modules.json")


@dataclasses.dataclass
class ModelFiles:
    """The weights that were chosen in a checkpoint."""

    folder: DiskEntry
    files: dict[
        str, DiskEntry
    ]  # Safetensors files or indices, by the prefix of their tensors' names.
    keys: list[str]  # What is left of the item, which is a prefix of the tensors' names too.

    @functools.cached_property
    def shards(self) -> dict[str, dict[str, safetensors.File]]:
        return {prefix: safetensors.files_of(file) for prefix, file in self.files.items()}

    @functools.cached_property
    def tree(self) -> dict[str, LazyArray]:
        """As in transformers, a tensor counts even if the index does not list it."""
        tree = dict[str, LazyArray]()
        for prefix, shards in self.shards.items():
            listed = safetensors.weight_map(self.files[prefix])
            for shard, file in shards.items():
                tree |= {
                    prefix + n: x for n, x in file.tree.items() if listed.get(n, shard) == shard
                }
        return tree

    @property
    def has_config(self) -> bool:
        """Whether its library could load it from its folder."""
        is_own = all(file in at_top(file.parent) for file in self.files.values())
        return is_own and not self.keys and any(name in self.folder.entries for name in CONFIGS)


def config(folder: DiskEntry, name: str = "config.json") -> dict[str, Any]:
    if name not in folder.entries:
        return {}
    with reporting_read_errors(folder.path / name):
        return {**folder.entries[name].json}


def at_top(folder: DiskEntry) -> list[DiskEntry]:
    """The preferred comes first. diffusers prefers an index to a single file, unlike the others."""

    def rank(name: re.Match[str]) -> tuple[int, ...]:
        is_second = bool(name["index"]) != (name["stem"] == _DIFFUSERS)
        return bool(name["variant"]), _STEMS.index(name["stem"]), is_second

    wholes = list(filter(safetensors.is_whole, folder.entries))
    names = sorted(filter(None, map(_NAME.fullmatch, wholes)), key=rank)
    found = [folder.entries[name[0]] for name in names]
    with reporting_read_errors(
        folder.path / "config.json"
    ):  # There, transformers may be told of another name.
        named = config(folder).get("transformers_weights") if wholes else None
        return [folder.at(named), *found] if named else found


def has_weights(folder: DiskEntry) -> bool:
    """Whether it is one model, and not only a folder of models."""
    is_named = any(map(_NAME.fullmatch, filter(safetensors.is_whole, folder.entries)))
    return is_named or any(map(at_top, (folder, *modules(folder))))


def modules(folder: DiskEntry) -> list[DiskEntry]:
    """The subfolders that a sentence-transformers model is made of."""
    if not (listing := folder.entries.get("modules.json")):
        return []
    with reporting_read_errors(listing.path):
        found = [folder, *_listed(folder, {x.get("path"): x["type"] for x in listing.json})]
    for holder in found:  # A Router, at the top too, has modules of its own.
        name = "router_config.json" if "router_config.json" in holder.entries else "config.json"
        if {"types", "structure"} <= (routes := config(holder, name)).keys():
            with reporting_read_errors(holder.path / name):
                found += _listed(holder, routes["types"])
    return found[1:]


def _listed(folder: DiskEntry, types: dict[str, str]) -> list[DiskEntry]:
    """An older Normalize has no files, so git keeps no folder for it."""
    named = ((folder.at(path), kind.endswith(".Normalize")) for path, kind in types.items() if path)
    return [x for x, may_lack in named if x is not folder and (x.entries or not may_lack)]


def subfolders(folder: DiskEntry) -> dict[str, DiskEntry]:
    """A pipeline's components, or a model's named adapters."""
    own = modules(folder)
    others = (x for x in folder.entries.values() if x not in own and not steps.is_trainers(x.name))
    return {x.name: x for x in others if has_weights(x)}


def is_model(entry: DiskEntry) -> bool:
    if not entry.is_folder:
        return safetensors.is_whole(entry.name)
    return has_weights(entry) or bool(subfolders(entry))


def refuse_bucket(entry: DiskEntry) -> None:
    if is_in_bucket(entry.path):
        raise ValueError(
            f"{entry.path} is in a bucket, where only Orbax checkpoints are read. Copy it to a "
            "local disk."
        )


def choose(checkpoint: DiskEntry, item: str | None = None) -> ModelFiles:
    keys = list(split_path(item or ""))
    refuse_bucket(checkpoint)
    if not checkpoint.is_folder:
        file = checkpoint.parent.entries.get(checkpoint.name, checkpoint)
        is_main = modules(file.parent) and at_top(file.parent)[:1] == [file]
        return (
            _in_folder(file.parent, keys) if is_main else ModelFiles(file.parent, {"": file}, keys)
        )
    whole = _in_folder(checkpoint, keys) if has_weights(checkpoint) else None
    if whole and not keys:
        return whole
    parts = subfolders(checkpoint)
    is_prefix = whole and any(name.startswith(f"{keys[0]}/") for name in whole.tree)
    if keys and keys[0] in parts and not is_prefix:
        return _in_folder(parts[keys[0]], keys[1:])
    if not whole and len(parts) > 1:
        raise ValueError(
            f"{checkpoint.path} holds several models, in the subfolders {short_list(map(repr, parts))}. "
            "Name one with item (--item), or pass its own path."
        )
    return whole or _in_folder(next(iter(parts.values())), keys)


def other_models(model: ModelFiles) -> list[str]:
    """The names of the models beside it, but for its own in another form."""
    files = [file for file in model.files.values() if file.parent is model.folder]
    own = {name for file in files for name in safetensors.weight_map(file).values()}
    stems = {file.name.partition(".")[0] for file in files}
    wholes = filter(safetensors.is_whole, model.folder.entries.keys() - own)
    return sorted(
        [*(n for n in wholes if n.partition(".")[0] not in stems), *subfolders(model.folder)]
    )


def _in_folder(folder: DiskEntry, keys: list[str]) -> ModelFiles:
    files = {}
    for part in (folder, *modules(folder)):
        named = at_top(part)
        variants = [match["variant"] for x in named if (match := _NAME.fullmatch(x.name))]
        if variants and variants[0] and len(set(variants)) > 1:
            raise ValueError(
                f"{part.path} holds several variants: {short_list(x.name for x in named)}. Pass the path "
                "of one such file, for each checkpoint."
            )
        if named:
            files["".join(f"{key}." for key in part.path.relative_to(folder.path).parts)] = named[0]
        elif not part.entries or any(name.endswith("model.bin") for name in part.entries):
            raise ValueError(
                f"{part.path} is a module of the model, but is missing or has its weights in a "
                "pickle, which is never read. Save the model again, with safetensors."
            )
    return ModelFiles(folder, files, keys)
