"""Which files hold a model's weights, by the names that the Hugging Face libraries give them.

A checkpoint's folder can hold three things:

    weight files   at its top, such as model.safetensors or model.safetensors.index.json
    modules        subfolders that are parts of the same model, such as 2_Dense/
    other models   in subfolders, such as unet/ and unet_ema/, of which `item` chooses one
"""

import dataclasses
import functools
import re
from typing import Any

from optax_ema._common.messages import short_list
from optax_ema._common.names import split_path
from optax_ema._io.checkpoints import safetensors, steps
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.paths import is_in_bucket
from optax_ema._io.checkpoints.stored import LazyArray, reporting_read_errors

_DIFFUSERS_STEM = "diffusion_pytorch_model"
# How the names of weight files start, in the order of preference.
_STEMS = (
    "model",  # transformers, accelerate and sentence-transformers
    _DIFFUSERS_STEM,
    "adapter_model",  # PEFT
    "pytorch_lora_weights",  # diffusers' loaders
    "pytorch_custom_diffusion_weights",  # diffusers' loaders
    "learned_embeds",  # diffusers' textual inversion
)
# model.safetensors, model.fp16.safetensors, model.safetensors.index.fp16.json and so on
_STANDARD_NAME = re.compile(
    rf"(?P<stem>{'|'.join(_STEMS)})"
    r"(?P<index>\.safetensors\.index)?"
    r"(?P<variant>\.[A-Za-z][\w-]*)?"
    r"\.(?(index)json|safetensors)"  # An index ends in .json, and any other in .safetensors.
)
ADAPTER_CONFIG = "adapter_config.json"
_CONFIG_NAMES = ("config.json", ADAPTER_CONFIG, "modules.json")
_PICKLE_SUFFIXES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")
# pytorch_model.bin, diffusion_pytorch_model.fp16.bin, pytorch_model.bin.index.json and so on
_PICKLED_MODEL = re.compile(r".*model(\.[\w-]+)?\.bin(\.index.*)?")


@dataclasses.dataclass
class ModelFiles:
    """The weight files of one model. They are opened on the first use of `shards` or `tree`.

    Attributes:
        folder: The model's folder.
        files: One safetensors file or index for the folder and for each module with weights. Its
            key is the prefix that its tensors' names get: "" at the top, or such as "2_Dense.".
        item_keys: The keys of `item` that did not name a subfolder. They select tensors by name, as
            ["params"] selects "params/w". `items.weights` applies them, and `tree` does not.
    """

    folder: DiskEntry
    files: dict[str, DiskEntry]
    item_keys: list[str]

    @functools.cached_property
    def shards(self) -> dict[str, dict[str, safetensors.File]]:
        """The opened safetensors files, by prefix and then by file name."""
        return {prefix: safetensors.open_shards(file) for prefix, file in self.files.items()}

    @functools.cached_property
    def tree(self) -> dict[str, LazyArray]:
        """Every tensor of the model, by its prefixed name."""
        tensors = {}
        for prefix, shards in self.shards.items():
            listed_shards = safetensors.weight_map(self.files[prefix])
            for shard_name, shard in shards.items():
                for name, tensor in shard.tree.items():
                    # As in transformers, a tensor counts even if the index does not list it. It is
                    # skipped only if the index places it in another shard.
                    if name not in listed_shards or listed_shards[name] == shard_name:
                        tensors[prefix + name] = tensor
        return tensors

    @property
    def has_config(self) -> bool:
        """Whether these are all the weights of a folder that its library could load."""
        are_standard = all(file in weight_files(file.parent) for file in self.files.values())
        if not are_standard or self.item_keys:
            return False
        return any(name in self.folder.entries for name in _CONFIG_NAMES)


def config(folder: DiskEntry, name: str = "config.json") -> dict[str, Any]:
    """Returns a copy of the dict in a JSON file of the folder, or {} if there is no such file."""
    if name not in folder.entries:
        return {}
    with reporting_read_errors(folder.path / name):
        return {**folder.entries[name].json}  # This also raises an error if it is not a dict.


def weight_files(folder: DiskEntry) -> list[DiskEntry]:
    """Returns the files at the top of a folder that a library would load, the preferred first."""
    if not any(safetensors.names_whole_model(name) for name in folder.entries):
        return []
    matches = sorted(_standard_names(folder), key=_preference)
    files = [folder.entries[match.string] for match in matches]

    # The config may tell transformers to load another name, such as consolidated.safetensors.
    with reporting_read_errors(folder.path / "config.json"):
        configured_name = config(folder).get("transformers_weights")
        if configured_name:
            files.insert(0, folder.at(configured_name))
    return files


def _standard_names(folder: DiskEntry) -> list[re.Match[str]]:
    """Returns a match of `_STANDARD_NAME` for each entry that has one and is not a shard."""
    names = [name for name in folder.entries if safetensors.names_whole_model(name)]
    matches = [_STANDARD_NAME.fullmatch(name) for name in names]
    return [match for match in matches if match]


def _preference(name: re.Match[str]) -> tuple[bool, int, bool]:
    """Returns a sort key for a standard name: no variant first, then by stem, then by form."""
    is_variant = name["variant"] is not None
    is_index = name["index"] is not None
    # diffusers prefers an index to a single file. The other libraries prefer the single file.
    prefers_index = name["stem"] == _DIFFUSERS_STEM
    is_fallback_form = is_index != prefers_index
    return is_variant, _STEMS.index(name["stem"]), is_fallback_form


def modules(folder: DiskEntry) -> list[DiskEntry]:
    """Returns the subfolders that a sentence-transformers model consists of, or [] for others."""
    modules_json = folder.entries.get("modules.json")
    if modules_json is None:
        return []
    with reporting_read_errors(modules_json.path):
        types_by_path = {module.get("path"): module["type"] for module in modules_json.json}
        found = _module_folders(folder, types_by_path)

    # Any module may be a Router, which has modules of its own. So may the top folder.
    unvisited = [folder, *found]
    while unvisited:
        routed = _routed_modules(unvisited.pop(0))
        found += routed
        unvisited += routed
    return found


def _routed_modules(folder: DiskEntry) -> list[DiskEntry]:
    """Returns the modules of a sentence-transformers Router, or [] if the folder is not one."""
    name = "router_config.json" if "router_config.json" in folder.entries else "config.json"
    router_config = config(folder, name)
    if "types" not in router_config or "structure" not in router_config:
        return []
    with reporting_read_errors(folder.path / name):
        return _module_folders(folder, router_config["types"])


def _module_folders(folder: DiskEntry, types_by_path: dict[str, str]) -> list[DiskEntry]:
    """Returns the subfolders for a config's modules, given the class name of each by its path."""
    found = []
    for path, class_name in types_by_path.items():
        if not path:  # This module lies at the top of the folder.
            continue
        module = folder.at(path)
        # An older Normalize module has no files, so git keeps no folder for it.
        is_empty_normalize = class_name.endswith(".Normalize") and not module.entries
        if module is not folder and not is_empty_normalize:
            found.append(module)
    return found


def has_weights(folder: DiskEntry) -> bool:
    """Returns whether a folder is itself a model, with weights at its top or in its modules."""
    if _standard_names(folder):  # This usual case needs no config to be read.
        return True
    return any(weight_files(part) for part in (folder, *modules(folder)))


def subfolders(folder: DiskEntry) -> dict[str, DiskEntry]:
    """Returns the other models in a folder by name: a pipeline's components, or named adapters."""
    own_modules = modules(folder)
    found = {}
    for name, entry in folder.entries.items():
        if entry in own_modules or steps.is_trainer_name(name):
            continue
        if has_weights(entry):
            found[name] = entry
    return found


def is_model(entry: DiskEntry) -> bool:
    """Returns whether an entry is a model's file, a model's folder, or a folder of models."""
    if not entry.is_folder:
        return safetensors.names_whole_model(entry.name)
    return has_weights(entry) or bool(subfolders(entry))


def other_models(model: ModelFiles) -> list[str]:
    """Returns the names of the other models in a model's folder, both files and subfolders.

    Its own shards do not count, nor does another form of it, such as model.fp16.safetensors.
    """
    own_shards: set[str] = set()
    own_stems = set()
    for file in model.files.values():
        if file.parent is model.folder:
            own_shards.update(safetensors.weight_map(file).values())
            own_stems.add(_stem(file.name))

    other_files = []
    for name in model.folder.entries:
        is_own = name in own_shards or _stem(name) in own_stems
        if safetensors.names_whole_model(name) and not is_own:
            other_files.append(name)
    return sorted([*other_files, *subfolders(model.folder)])


def _stem(name: str) -> str:
    return name.partition(".")[0]


def check_not_in_bucket(entry: DiskEntry) -> None:
    """Raises an error if an entry is in a bucket, from which safetensors are not read."""
    if is_in_bucket(entry.path):
        raise ValueError(
            f"{entry.path} is in a bucket, where only Orbax checkpoints are read. Copy it to a "
            "local disk."
        )


def has_pickled_weights(folder: DiskEntry) -> bool:
    """Returns whether a folder has a model's weights in torch's own format."""
    return any(_PICKLED_MODEL.fullmatch(name) for name in folder.entries)


def check_no_unreadable_weights(entry: DiskEntry) -> None:
    """Raises an error that says why, if an entry that is no model holds weights all the same."""
    is_pickle = not entry.is_folder and entry.path.suffix in _PICKLE_SUFFIXES
    if is_pickle or has_pickled_weights(entry):
        raise ValueError(
            f"{entry.path} holds no weights that can be read, since a pickle is never read. Save "
            "them with safetensors, or pass load_weights the result of torch.load(path, "
            "weights_only=True)."
        )
    if safetensors.is_shard(entry.name):
        raise ValueError(
            f"{entry.path} is only one shard of a model. Pass its folder, which needs the index."
        )
    if any(safetensors.is_shard(name) for name in entry.entries):
        raise ValueError(
            f"{entry.path} has shards but no index, such as model.safetensors.index.json, which "
            "says that they are complete. Copy the index there, from where the shards came."
        )


def choose(checkpoint: DiskEntry, item: str | None = None) -> ModelFiles:
    """Returns the weight files that `item` selects in a checkpoint for which `is_model` holds.

    Args:
        checkpoint: A safetensors file, an index, or a folder.
        item: The name of a subfolder, or a prefix of the tensors' names, or the one and then the
            other with a slash between them.
    """
    keys = list(split_path(item or ""))
    check_not_in_bucket(checkpoint)
    if not checkpoint.is_folder:
        return _choose_file(checkpoint, keys)
    if has_weights(checkpoint):
        return _choose_in_model_folder(checkpoint, keys)
    return _choose_in_folder_of_models(checkpoint, keys)


def _choose_file(given: DiskEntry, keys: list[str]) -> ModelFiles:
    """Chooses one file. The main file of a sentence-transformers model brings its modules along."""
    folder = given.parent
    # Entries compare by identity, so this takes the folder's own entry for the file.
    file = folder.entries.get(given.name, given)
    if modules(folder):
        candidates = weight_files(folder)
        if candidates and candidates[0] is file:
            return _model_in_folder(folder, keys, is_file_given=True)
    return ModelFiles(folder, {"": file}, keys)


def _choose_in_model_folder(folder: DiskEntry, keys: list[str]) -> ModelFiles:
    """Chooses the folder's own model, unless the first key names a subfolder and no tensors."""
    own_model = _model_in_folder(folder, keys)
    if not keys:
        return own_model
    others = subfolders(folder)
    selects_tensors = any(name.startswith(f"{keys[0]}/") for name in own_model.tree)
    if keys[0] in others and not selects_tensors:
        return _model_in_folder(others[keys[0]], keys[1:])
    return own_model


def _choose_in_folder_of_models(folder: DiskEntry, keys: list[str]) -> ModelFiles:
    """Chooses the subfolder that the first key names, or else the only one."""
    candidates = subfolders(folder)
    if keys and keys[0] in candidates:
        return _model_in_folder(candidates[keys[0]], keys[1:])
    if len(candidates) > 1:
        names = short_list(repr(name) for name in candidates)
        raise ValueError(
            f"{folder.path} holds several models, in the subfolders {names}. Name one with item "
            "(--item), or pass its own path."
        )
    (only_subfolder,) = candidates.values()
    return _model_in_folder(only_subfolder, keys)


def _model_in_folder(
    folder: DiskEntry, keys: list[str], *, is_file_given: bool = False
) -> ModelFiles:
    """Returns the preferred weight file of a folder and of each of its modules."""
    files = {}
    for part in (folder, *modules(folder)):
        candidates = weight_files(part)
        if not candidates:
            _check_needs_no_weights(part)
            continue
        _check_variant_is_clear(part, candidates)
        if not is_file_given:
            _check_no_adapter_beside_model(part, candidates)
        folder_names = part.path.relative_to(folder.path).parts
        prefix = "".join(f"{name}." for name in folder_names)
        files[prefix] = candidates[0]
    return ModelFiles(folder, files, keys)


def _check_variant_is_clear(folder: DiskEntry, candidates: list[DiskEntry]) -> None:
    """Raises an error if there are several variants, such as fp16 and bf16, and no plain file."""
    matches = [_STANDARD_NAME.fullmatch(file.name) for file in candidates]
    variants = [match["variant"] for match in matches if match]
    # A plain file has the variant None, and would come first.
    if len(set(variants)) > 1 and variants[0] is not None:
        names = short_list(file.name for file in candidates)
        raise ValueError(
            f"{folder.path} holds several variants: {names}. Pass the path of one such file, for "
            "each checkpoint."
        )


def _check_no_adapter_beside_model(folder: DiskEntry, candidates: list[DiskEntry]) -> None:
    """Raises an error if a folder has both, since transformers would load the two together."""
    model, *others = candidates
    adapters = [file for file in others if _stem(file.name) == "adapter_model"]
    if adapters and _stem(model.name) != "adapter_model" and ADAPTER_CONFIG in folder.entries:
        raise ValueError(
            f"{folder.path} holds both a model and an adapter, and either alone is only a part of "
            f"it. Pass the path of {model.name} for the model, or of {adapters[0].name} for the "
            "adapter."
        )


def _check_needs_no_weights(module: DiskEntry) -> None:
    """Raises an error if a module without safetensors is missing, or has pickled weights.

    Any other is valid, as 1_Pooling/ is with only a config.
    """
    if has_pickled_weights(module) or not module.entries:
        raise ValueError(
            f"{module.path} is a module of the model, but is missing or has its weights in a "
            "pickle, which is never read. Save the model again, with safetensors."
        )
