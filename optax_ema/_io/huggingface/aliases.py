"""The names under which the models of transformers have one weight twice.

An *alias* is the second name, and its *source* the one that a folder usually stores. There are two
kinds. An output head is an alias of the input embedding only if the config allows that. The other
aliases, such as T5's `encoder.embed_tokens.weight` for `shared.weight`, are part of the model.

The names are from the `_tied_weights_keys` in the sources of transformers.
"""

import re
from collections.abc import Collection, Container, Iterable

from optax_ema._io.convert.ties import are_equal
from optax_ema._io.huggingface.model_folder import ModelFolder

TIE_ENTRY = "tie_word_embeddings"
LM_HEAD = "lm_head.weight"

# Each maps the ending of an alias to that of its source.
_FIXED_ALIASES = (
    (r"(text_)?(en|de)coder\.embed_tokens\.weight", "shared.weight"),  # T5 and BART
    (r"(en|de)coder\.word_embeddings\.weight", "word_embeddings.weight"),  # ProphetNet
    (r"decoder\.bias", "bias"),  # The heads of BERT and RoBERTa
)
# These names are given to nothing but an output head.
_CERTAIN_HEADS = (
    LM_HEAD,
    "lm_head.decoder.weight",
    "lm_head.out_proj.weight",
    "cls.predictions.decoder.weight",
    "predictions.decoder.weight",
    "embed_out.weight",
    "generator_lm_head.weight",
    "output_projection.weight",
    "proj_out.weight",
    "vocab_projector.weight",
)
# These are taken for a head only where their values equal an embedding's.
_POSSIBLE_HEADS = (
    "mlm_score.decoder.weight",
    "pred_layer.proj.weight",
    "head.decoder.weight",
    "lm_loss.weight",
    "decoder.weight",
    "head.weight",
    "output.weight",
)
_HEADS = (*_CERTAIN_HEADS, *_POSSIBLE_HEADS)
_CERTAIN_EMBEDDING = re.compile(
    r"(.*\.)?(shared|embed_tokens|(word_|tok_)?embeddings?|wte|embed_in|tokens_embed)\.weight"
)
_POSSIBLE_EMBEDDING = re.compile(r"(.*\.)?(\w*emb\w*|shared|wte|w)\.weight")
# Each decoder-only model with one of these embeddings calls its head `lm_head.weight`.
_EMBEDDING_BESIDE_LM_HEAD = re.compile(
    r"(model\.|transformer\.|backbone\.)?(embed_tokens|wte|word_embeddings)\.weight"
    r"|backbone\.embeddings\.weight"
)


def is_head(name: str) -> bool:
    """Returns whether a tensor is named like an output head."""
    return _module_with_head(name) is not None


def is_certain_head(name: str) -> bool:
    """Returns whether a tensor has a name that nothing but an output head has."""
    return name in _CERTAIN_HEADS


def is_embedding(name: str) -> bool:
    """Returns whether a tensor is named like the embedding of a model's input tokens."""
    return bool(_CERTAIN_EMBEDDING.fullmatch(name))


def is_transformers_model(folder: ModelFolder) -> bool:
    """Returns whether transformers would tie the folder's weights as its config says."""
    return "model_type" in folder.config or TIE_ENTRY in folder.config


def may_tie_head(folder: ModelFolder) -> bool:
    """Returns whether the config allows a tie. Older ones leave the entry out if it is true."""
    text_config = folder.config.get("text_config") or {}
    return bool(folder.config.get(TIE_ENTRY, text_config.get(TIE_ENTRY, True)))


def stored_aliases(folder: ModelFolder, preferred: Container[str]) -> dict[str, str]:
    """Returns the source of each alias that a folder stores with the same values.

    Args:
        folder: The model.
        preferred: The tensors to choose from, if several equal embeddings could be a head's source.
    """
    sources = {}
    for name in folder:
        source = _fixed_source(name)
        if source in folder and are_equal(folder[name], folder[source]):
            sources[name] = source
    if not may_tie_head(folder):
        return sources

    embeddings = [name for name in folder if _POSSIBLE_EMBEDDING.fullmatch(name)]
    embeddings = [name for name in embeddings if not is_head(name)]
    for head in filter(is_head, folder):
        # In a folder of two models, `teacher.lm_head` belongs to an embedding under `teacher.`.
        module = _module_with_head(head) or ""
        nearby = [name for name in embeddings if name.startswith(module)]
        equal = {sources.get(x, x) for x in nearby if are_equal(folder[head], folder[x])}
        if len(equal) > 1:
            equal = {name for name in equal if name in preferred}
        if len(equal) == 1:
            sources[head] = equal.pop()
    return sources


def unstored_heads(folder: ModelFolder) -> dict[str, str]:
    """Returns each name that a tied folder's head may have, with the embedding that stands for it.

    The result is empty if the folder is not tied, or stores its head.
    """
    if not is_transformers_model(folder) or not may_tie_head(folder):
        return {}
    if any(head in folder for head in _CERTAIN_HEADS):
        return {}
    embeddings = []
    for name in filter(is_embedding, folder):
        if _fixed_source(name) not in folder:
            embeddings.append(name)
    if len(embeddings) != 1:
        return {}
    return dict.fromkeys(_CERTAIN_HEADS, embeddings[0])


def usual_sources(
    folder: ModelFolder, names: Iterable[str], among: Collection[str]
) -> dict[str, str]:
    """Returns the tensor in `among` to which each of `names` is often tied, whatever its values."""
    embeddings = [name for name in among if is_embedding(name) and _fixed_source(name) not in among]
    sources = {}
    for name in names:
        source = _fixed_source(name)
        if is_certain_head(name) and len(embeddings) == 1:
            source = embeddings[0]
        if source in among and folder[source].shape == folder[name].shape:
            sources[name] = source
    return sources


def can_untie(folder: ModelFolder, head: str, embedding: str) -> bool:
    """Returns whether a false `tie_word_embeddings` gives a model this head, and does nothing else.

    That holds for decoder-only models. But T5 would stop scaling its outputs, BART would untie its
    other embeddings, BERT its bias, and Zamba the layers that it shares.
    """
    config = folder.config
    if head != LM_HEAD or config.get("is_encoder_decoder") or "text_config" in config:
        return False
    if str(config.get("model_type")).startswith("zamba"):
        return False
    for architecture in config.get("architectures") or ():
        if not architecture.endswith(("ForCausalLM", "LMHeadModel")):
            return False
    if head not in folder.added:
        return not embedding.endswith("shared.weight")
    # The folder does not show what the model calls its head. Whisper's embedding has OPT's name.
    return bool(_EMBEDDING_BESIDE_LM_HEAD.fullmatch(embedding)) or config.get("model_type") == "opt"


def _fixed_source(name: str) -> str:
    """Returns the name of which this one is always an alias, or "" if there is none."""
    if "coder." not in name:  # This spares most names of a large model the patterns.
        return ""
    for alias_ending, source_ending in _FIXED_ALIASES:
        match = re.fullmatch(rf"(?P<module>(.*\.)?){alias_ending}", name)
        if match:
            return match["module"] + source_ending
    return ""


def _module_with_head(name: str) -> str | None:
    """Returns the prefix of the model whose head a tensor is, such as "" or "decoder.", or None."""
    if not name.endswith(_HEADS):
        return None
    for head in _HEADS:
        if name == head or name.endswith(f".{head}"):
            return name.removesuffix(head)
    return None
