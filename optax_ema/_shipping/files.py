"""The files beside its weights that a model is loaded from. Any other may be private."""

import ast
import re
from collections.abc import Iterator

import jax

from optax_ema._checkpoints import models
from optax_ema._checkpoints.orbax import epath
from optax_ema._checkpoints.stored import reading
from optax_ema._shipping.entries import read_json
from optax_ema._shipping.like import MODULE, Like

# Of transformers, PEFT, sentence-transformers and the quantisers, as their sources name them.
_CONFIG = re.compile(
    r"((generation|adapter|tokenizer|audio_tokenizer|(video_)?preprocessor|processor|open_clip"
    r"|sentence_[a-z-]+|quantize|quantization|(hf_)?quant)_)?config\.json"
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


def needed(like: Like) -> list[epath.Path]:
    subfolders = models.entries(like.folder)
    parts = [p for p in subfolders if MODULE.fullmatch(p.name) or _PROCESSORS.fullmatch(p.name)]
    found = [file for folder in (like.folder, *parts) for file in _needed_in(folder)]
    found += [p for p in models.entries(like.folder / _TEMPLATES) if p.suffix == ".jinja"]
    # With this, transformers would look for an adapter's weights beside a model's.
    foreign = like.folder / "adapter_config.json" if like.path.name.startswith("model") else None
    return [file for file in dict.fromkeys(found) if file != foreign and not file.is_dir()]


def left_out(like: Like) -> list[str]:
    """The entries of the folder of which nothing is in the new one."""
    kept = [*needed(like), *like.indices, *(file.path for file in like.shards)]
    tops = {path.relative_to(like.folder).parts[0] for path in kept}
    return [path.name for path in models.entries(like.folder) if path.name not in tops]


def _needed_in(folder: epath.Path) -> Iterator[epath.Path]:
    code: dict[epath.Path, None] = {}
    for file in models.entries(folder):
        if _CONFIG.fullmatch(file.name) or _TOKENIZER.fullmatch(file.name):
            yield file
        for name in _classes(file) if _CONFIG.fullmatch(file.name) else ():
            _add_code(folder, folder, name.rpartition(".")[0], code)
    yield from code


def _classes(file: epath.Path) -> list[str]:
    """Those that a config names as `module.Class`."""
    config = read_json(file)
    with reading(file):
        if isinstance(config, list):  # modules.json
            config = {"auto_map": [module.get("type") for module in config]}
        pipelines = [each.get("impl") for each in (config.get("custom_pipelines") or {}).values()]
    named = jax.tree.leaves([config.get("auto_map"), pipelines])
    return [name for name in named if isinstance(name, str)]


def _add_code(
    top: epath.Path, package: epath.Path, module: str, found: dict[epath.Path, None]
) -> None:
    """Adds a module, if the folder has it, and all that it imports or opens there."""
    if not re.fullmatch(r"(?!.*--)[\w-]+(\.[\w-]+)*", module):  # repo--module is elsewhere.
        return
    first, _, rest = module.partition(".")
    for file in (package / f"{first}.py", package / first / "__init__.py"):
        if file.exists() and file not in found:
            found[file] = None
            with reading(file):
                nodes = list(ast.walk(ast.parse(file.read_bytes())))
            for imported in _imports(nodes, file, top):
                _add_code(top, *imported, found)
            # A tokenizer's code names its own vocabulary.
            texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
            data = (
                p for p in models.entries(top) if p.suffix in (".txt", ".json", ".model", ".vocab")
            )
            found |= dict.fromkeys(path for path in data if path.name in texts)
    _add_code(top, package / first, rest, found)


def _imports(
    nodes: list[ast.AST], file: epath.Path, top: epath.Path
) -> Iterator[tuple[epath.Path, str]]:
    """Each module that may be meant, and the folder that its name starts from."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((top, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.relative_to(top).parts):
            package = file.parents[node.level - 1] if node.level else top
            for alias in node.names:
                yield package, f"{node.module or ''}.{alias.name}".strip(".*")
