"""The files beside its weights that a model is loaded from. Any other may be private."""

import ast
import json
import re
from collections.abc import Iterator

import jax

from optax_ema._io.checkpoints import models
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.orbax import epath
from optax_ema._io.checkpoints.stored import reporting_read_errors
from optax_ema._io.huggingface.model_folder import ModelFolder

# Of transformers, PEFT, sentence-transformers and the quantisers, as their sources name them.
_CONFIG = re.compile(
    r"((generation|adapter|tokenizer|audio_tokenizer|(video_)?preprocessor|processor|open_clip"
    r"|sentence_[a-z-]+|router|lstm|cnn|wordembedding|(whitespace|phrase)tokenizer"
    r"|quantize|quantization|(hf_)?quant)_)?config\.json"
    r"|(config_sentence_transformers|modules|speaker_embeddings_path)\.json"
)
_TOKENIZER = re.compile(
    r"(tokenizer(\.[\d.]+)?|tekken|special_tokens_map|added_tokens|normalizer|byte_maps|emoji"
    r"|word_shape|word_pronunciation|(entity_|target_)?vocab(-src|-tgt)?|chat_template)\.json"
    r"|(vocab|merges|dict)\.txt|(tokenizer|tiktoken|spiece|spm|sentencepiece)[\w.]*\.model(\.v\d+)?"
    r"|bpe\.codes|.+\.(spm|tiktoken|tokenizer)|chat_template\.jinja"
)
_PROCESSORS = re.compile(r"(\w+_)?(tokenizer|processor|feature_extractor)(_\d+)?")
_TEMPLATES = "additional_chat_templates"
_VOCABULARIES = (".txt", ".json", ".model", ".vocab")


def needed(like: ModelFolder, base: DiskEntry | None = None) -> dict[epath.Path, DiskEntry]:
    """The source of each file, by its path in the folder. `base` adds what the folder lacks."""
    found, folder = _needed_under(like.folder), like.folder
    # With this, transformers would look for an adapter's weights beside a model's.
    if any(file.name.startswith("model") for file in like.model.files.values()):
        found.pop(epath.Path("adapter_config.json"), None)
    # The Trainer saves a named adapter in a subfolder, and the tokenizer above it.
    if "adapter_config.json" in folder.entries and "trainer_state.json" in folder.parent.entries:
        found = _completed(found, _needed_under(folder.parent))
    if base is None:
        return found
    more, is_adapter = _needed_under(base), "adapter_config.json" in folder.entries
    if is_adapter or _token_ids(folder) != _token_ids(base):  # It would override the run's.
        more.pop(epath.Path("generation_config.json"), None)
    return _completed(found, more)


def left_out(like: ModelFolder, copied: dict[epath.Path, DiskEntry]) -> list[str]:
    """The entries of the folder of which nothing is in the new one."""
    paths = [index.path for index in like.indices] + [shard.path for shard in like.shards]
    written = (path.relative_to(like.folder.path) for path in paths)
    tops = {path.parts[0] for path in (*copied, *written)}
    return [name for name in like.folder.entries if name not in tops]


def check_base(like: ModelFolder, base: DiskEntry) -> None:
    """That the files of `base` can complete the folder."""
    own, other = (models.config(folder).get("model_type") for folder in (like.folder, base))
    if own and other and own != other:
        raise ValueError(
            f"like (--like) is a {other} model, and the checkpoints are {own}, so its files would "
            "not fit them. Pass the model that the run started from."
        )
    weighted = [module.name for module in models.modules(base) if models.at_top(module)]
    if weighted and "modules.json" not in like.folder.entries:
        raise ValueError(
            f"like (--like) has weights in its module {weighted[0]}, which the checkpoints lack. "
            "Save the run with sentence-transformers, or leave --like out."
        )


def _token_ids(folder: DiskEntry) -> list[object]:
    return [models.config(folder).get(f"{token}_token_id") for token in ("bos", "eos", "pad")]


def _completed(
    own: dict[epath.Path, DiskEntry], more: dict[epath.Path, DiskEntry]
) -> dict[epath.Path, DiskEntry]:
    """Files of two tokenizers, or of two configs, would override each other. So they go by kind."""

    def kind(path: epath.Path) -> str | epath.Path:
        top = path.parts[0]
        if _TOKENIZER.fullmatch(top) or top in ("tokenizer_config.json", _TEMPLATES):
            return "tokenizer"
        return "model" if top in ("config.json", "adapter_config.json") else path

    kinds = set(map(kind, own))
    return {path: file for path, file in more.items() if kind(path) not in kinds} | own


def _needed_under(folder: DiskEntry) -> dict[epath.Path, DiskEntry]:
    parts = [folder, *models.modules(folder)]
    parts += [x for part in parts for n, x in part.entries.items() if _PROCESSORS.fullmatch(n)]
    found = [file for part in parts for file in _needed_in(part)]
    templates = (x for part in parts for x in part.at(_TEMPLATES).entries.values())
    found += [file for file in templates if file.name.endswith(".jinja")]
    return {file.path.relative_to(folder.path): file for file in found if not file.is_folder}


def _needed_in(folder: DiskEntry) -> Iterator[DiskEntry]:
    code: dict[DiskEntry, None] = {}
    for name, file in folder.entries.items():
        if _CONFIG.fullmatch(name) or _TOKENIZER.fullmatch(name):
            yield file
        for each in _classes(file) if _CONFIG.fullmatch(name) else ():
            _add_code(folder, folder, each.rpartition(".")[0], code)
    yield from code


def _classes(file: DiskEntry) -> list[str]:
    """Those that a config names as `module.Class`."""
    with reporting_read_errors(file.path):
        config = json.loads(file.path.read_bytes())  # A tokenizer's may be larger than any index.
        if isinstance(config, list):  # modules.json
            config = {"auto_map": [module.get("type") for module in config]}
        pipelines = [each.get("impl") for each in (config.get("custom_pipelines") or {}).values()]
        named = jax.tree.leaves([config.get("auto_map"), pipelines])
    return [name for name in named if isinstance(name, str)]


def _add_code(
    top: DiskEntry, package: DiskEntry, module: str, found: dict[DiskEntry, None]
) -> None:
    """Adds a module, if the folder has it, and all that it imports or opens there."""
    if not re.fullmatch(r"(?!.*--)[\w-]+(\.[\w-]+)*", module):  # repo--module is elsewhere.
        return
    first, _, rest = module.partition(".")
    inner = package.entries.get(first)
    for file in (package.entries.get(f"{first}.py"), inner and inner.entries.get("__init__.py")):
        if file and file not in found:
            found[file] = None
            with reporting_read_errors(file.path):
                nodes = list(ast.walk(ast.parse(file.path.read_bytes())))
            for imported in _imports(nodes, file, top):
                _add_code(top, *imported, found)
            # A tokenizer's code names its own vocabulary.
            texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
            data = (x for name, x in top.entries.items() if name.endswith(_VOCABULARIES))
            found |= dict.fromkeys(x for x in data if x.name in texts)
    if inner:
        _add_code(top, inner, rest, found)


def _imports(
    nodes: list[ast.AST], file: DiskEntry, top: DiskEntry
) -> Iterator[tuple[DiskEntry, str]]:
    """Each module that may be meant, and the folder that its name starts from."""
    keys = file.path.relative_to(top.path).parts
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((top, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(keys):
            package = top.at("/".join(keys[: -node.level]))
            for alias in node.names:
                yield package, f"{node.module or ''}.{alias.name}".strip(".*")
