"""Which files beside the weights are copied into a new folder.

Only those that a model is loaded from are copied: configs, tokenizers, chat templates, custom
code, and the weights of a part such as a speech tokenizer. Any other file, such as a trainer's
arguments or logs, may be private.
"""

import re
from typing import TypeAlias

from optax_ema._io.checkpoints import models
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.paths import FilePath
from optax_ema._io.huggingface import custom_code
from optax_ema._io.huggingface.model_folder import ModelFolder

# The file to copy, by its path relative to the new folder.
Copies: TypeAlias = dict[FilePath, DiskEntry]

# These names are from the sources of transformers, PEFT, sentence-transformers and the quantizers.
_CONFIG_FILE = re.compile(
    r"""
    config\.json
    | ( generation | adapter | tokenizer | audio_tokenizer | (video_)?preprocessor | processor
      | open_clip | sentence_[a-z-]+ | router | lstm | cnn | wordembedding
      | (whitespace|phrase)tokenizer | quantize | quantization | (hf_)?quant
      ) _config\.json
    | ( config_sentence_transformers | modules | speaker_embeddings_path ) \.json
    """,
    re.VERBOSE,
)
_TOKENIZER_FILE = re.compile(
    r"""
    ( tokenizer(\.[\d.]+)? | tekken | special_tokens_map | added_tokens | normalizer | byte_maps
    | emoji | word_shape | word_pronunciation | (entity_|target_)?vocab(-src|-tgt)? | chat_template
    ) \.json
    | ( vocab | merges | dict ) \.txt
    | ( tokenizer | tiktoken | spiece | spm | sentencepiece ) [\w.]* \.model (\.v\d+)?
    | .+ \.( spm | tiktoken | tokenizer )
    | bpe\.codes
    | chat_template\.jinja
    """,
    re.VERBOSE,
)
# A subfolder such as qformer_tokenizer/ or tokenizer_2/, which has such files of its own.
_PROCESSOR_FOLDER = re.compile(r"(\w+_)?(tokenizer|processor|feature_extractor)(_\d+)?")
# The weights of such a subfolder, with their shards and their index.
_WEIGHT_FILE = re.compile(
    r"((diffusion_)?pytorch_)?model[\w.-]*\.(safetensors|bin)(\.index(\.[\w-]+)?\.json)?"
)
_TEMPLATE_FOLDER = "additional_chat_templates"


def files_to_copy(like: ModelFolder, base: DiskEntry | None = None) -> Copies:
    """Returns the files that the new folder needs beside its weights.

    Args:
        like: The folder whose form the new one takes. Its own files have priority.
        base: The model that a run started from, if `like` is one of the run's checkpoints. It
            supplies what the checkpoint lacks, such as the tokenizer.
    """
    folder = like.folder
    is_adapter = models.ADAPTER_CONFIG in folder.entries
    copies = _model_files_under(folder)

    # Beside a full model's weights, this config would make transformers look for an adapter's.
    # A full model's are in model.safetensors, and an adapter's in adapter_model.safetensors.
    is_full_model = any(file.name.startswith("model") for file in like.model.files.values())
    if is_full_model:
        copies.pop(FilePath(models.ADAPTER_CONFIG), None)
    elif is_adapter:  # Beside an adapter's, this one would make it look for a full model's.
        copies.pop(FilePath("config.json"), None)

    # The Trainer saves a named adapter in a checkpoint's subfolder, and the tokenizer above it.
    if is_adapter and "trainer_state.json" in folder.parent.entries:
        copies = _add_missing_kinds(copies, _model_files_under(folder.parent))

    if base is not None:
        from_base = _model_files_under(base)
        if is_adapter or _special_token_ids(folder) != _special_token_ids(base):
            # The base's generation config would override the settings of the run.
            from_base.pop(FilePath("generation_config.json"), None)
        copies = _add_missing_kinds(copies, from_base)
    return copies


def names_left_out(like: ModelFolder, copies: Copies) -> list[str]:
    """Returns the names at the top of `like` of which nothing gets into the new folder."""
    weight_files = [index.path for index in like.indices] + [shard.path for shard in like.shards]
    written = [path.relative_to(like.folder.path) for path in weight_files]
    top_level_names = {path.parts[0] for path in (*copies, *written)}
    return [name for name in like.folder.entries if name not in top_level_names]


def check_base(checkpoint: ModelFolder, base: DiskEntry) -> None:
    """Raises an error if the files of `base` cannot complete a run's checkpoint.

    Args:
        checkpoint: The run's latest checkpoint.
        base: The model that the run started from. The user gave it as --like.
    """
    run_type = models.config(checkpoint.folder).get("model_type")
    base_type = models.config(base).get("model_type")
    if run_type and base_type and run_type != base_type:
        raise ValueError(
            f"like (--like) is a {base_type} model, and the checkpoints are {run_type}, so its "
            "files would not fit them. Pass the model that the run started from."
        )
    modules_with_weights = [
        module for module in models.modules(base) if models.weight_files(module)
    ]
    if modules_with_weights and "modules.json" not in checkpoint.folder.entries:
        raise ValueError(
            f"like (--like) has weights in its module {modules_with_weights[0].name}, which the "
            "checkpoints lack. Save the run with sentence-transformers, or leave --like out."
        )


def _special_token_ids(folder: DiskEntry) -> list[object]:
    config = models.config(folder)
    return [config.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")]


def _add_missing_kinds(own: Copies, others: Copies) -> Copies:
    """Returns `own`, and those of `others` whose kind it has no file of.

    The files of two tokenizers would override each other, and so would a model's and an adapter's
    configs. So if `own` has tokenizer_config.json, it does not get another's tokenizer.json.
    """
    own_kinds = {_kind(path) for path in own}
    missing = {path: file for path, file in others.items() if _kind(path) not in own_kinds}
    return missing | own


def _kind(path: FilePath) -> FilePath:
    """Returns the path that represents a file's kind. Most files are a kind of their own."""
    top_name = path.parts[0]
    is_tokenizer_file = _TOKENIZER_FILE.fullmatch(top_name)
    if is_tokenizer_file or top_name in ("tokenizer_config.json", _TEMPLATE_FOLDER):
        return FilePath("tokenizer.json")
    if top_name in ("config.json", models.ADAPTER_CONFIG):
        return FilePath("config.json")
    return path


def _model_files_under(top: DiskEntry) -> Copies:
    """Returns the files that a model is loaded from, in its folder, modules and processors."""
    model_folders = [top, *models.modules(top)]
    parts = []
    for folder in model_folders:
        parts += [part for part in _fixed_parts(folder) if part not in model_folders]
    folders = model_folders + parts

    files = []
    for part in parts:
        files += [file for name, file in part.entries.items() if _WEIGHT_FILE.fullmatch(name)]
    for folder in folders:
        files += _model_files_in(folder)
    for folder in folders:
        templates = folder.at(_TEMPLATE_FOLDER).entries.values()
        files += [file for file in templates if file.name.endswith(".jinja")]
    return {file.path.relative_to(top.path): file for file in files if not file.is_folder}


def _fixed_parts(folder: DiskEntry) -> list[DiskEntry]:
    """Returns the subfolders that a model needs as they are, with any weights of their own.

    Those are its processors, such as speech_tokenizer/, and the models that its config names, as
    in {"audio_codec": "./codec"}.
    """
    subfolders = [entry for entry in folder.entries.values() if entry.is_folder]
    if not subfolders:
        return []
    config = models.config(folder)
    config.pop("_name_or_path", None)  # It says where the model came from, as "checkpoint-500".
    named = {
        value.removeprefix("./").rstrip("/") for value in config.values() if isinstance(value, str)
    }

    parts = []
    for subfolder in subfolders:
        is_named_model = subfolder.name in named and models.has_weights(subfolder)
        if is_named_model or _PROCESSOR_FOLDER.fullmatch(subfolder.name):
            parts.append(subfolder)
    return parts


def _model_files_in(folder: DiskEntry) -> list[DiskEntry]:
    """Returns the configs and tokenizer files directly in a folder, and the code that they name."""
    configs = []
    files = []
    for name, file in folder.entries.items():
        if _CONFIG_FILE.fullmatch(name):
            configs.append(file)
            files.append(file)
        elif _TOKENIZER_FILE.fullmatch(name):
            files.append(file)
    return files + custom_code.files_named_by(configs, folder)
