"""Takes JAX models that others wrote through tiny Hugging Face folders, in both directions.

They are Tunix's Llama, Qwen3-MoE and Gemma3, with the mappings that docs/other_models.md gives, and
the Flax GPT-2 of transformers 4, with none. Each is loaded, changed and exported, and its logits
are compared with those of the PyTorch model in transformers. Run it with `make other-models`.
"""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from flax import nnx
from tunix.models.gemma3 import model as gemma3
from tunix.models.llama3 import model as llama3
from tunix.models.qwen3 import model as qwen3

import optax_ema as oe

MANUAL = Path(__file__).parents[1] / "docs" / "other_models.md"
TOLERANCE = 1e-4
MAX_MAPPING_LINES = 15
ROPE_THETA = 1_000_000  # Tunix's Llama and Qwen3 use this one, whatever their config says.
TOKENS = np.arange(14).reshape(2, 7)


class Sizes(NamedTuple):
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    experts: int
    vocabulary: int = 17
    layers: int = 6  # Every sixth layer of Gemma3 attends globally.


# Where sizes are equal, a shape cannot show a wrong layout.
SIZES = {
    "all different": Sizes(width=10, hidden=14, heads=6, kv_heads=3, head_dim=4, experts=5),
    "many equal": Sizes(width=16, hidden=16, heads=4, kv_heads=2, head_dim=4, experts=16),
}


class Pair(NamedTuple):
    """One model on both sides.

    Attributes:
        theirs: The PyTorch model.
        params: The JAX model's parameters, or their shapes.
        logits: Runs the JAX model with given parameters on `TOKENS`.
        config: The JAX model's config, which a mapping may read.
    """

    theirs: transformers.PreTrainedModel
    params: Any
    logits: Callable[[Any], jax.Array]
    config: Any = None


def transformers_sizes(sizes: Sizes) -> dict[str, Any]:
    return {
        "vocab_size": sizes.vocabulary,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.hidden,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_dim,
        "rms_norm_eps": 1e-6,
        "rope_theta": ROPE_THETA,
    }


def tunix_sizes(sizes: Sizes) -> dict[str, Any]:
    return {
        "num_layers": sizes.layers,
        "embed_dim": sizes.width,
        "hidden_dim": sizes.hidden,
        "num_heads": sizes.heads,
        "num_kv_heads": sizes.kv_heads,
        "head_dim": sizes.head_dim,
    }


def tunix_pair(theirs: transformers.PreTrainedModel, model_class: type, config: Any) -> Pair:
    structure, shapes = nnx.split(nnx.eval_shape(lambda: model_class(config, rngs=nnx.Rngs(0))))
    batch, length = TOKENS.shape
    positions = np.broadcast_to(np.arange(length), TOKENS.shape)
    causal_mask = np.broadcast_to(np.tri(length, dtype=bool), (batch, length, length))

    @jax.jit
    def logits(params: Any) -> jax.Array:
        result, _ = nnx.merge(structure, params)(jnp.asarray(TOKENS), positions, None, causal_mask)
        return result

    return Pair(theirs, shapes, logits, config)


def llama(sizes: Sizes, *, is_folder_tied: bool = False) -> Pair:
    options = transformers_sizes(sizes) | {"tie_word_embeddings": is_folder_tied}
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(**options))
    config = llama3.ModelConfig(
        **tunix_sizes(sizes), vocab_size=sizes.vocabulary, rope_theta=ROPE_THETA, norm_eps=1e-6
    )
    return tunix_pair(theirs, llama3.Llama3, config)


def llama_with_its_own_head(sizes: Sizes) -> Pair:
    return llama(sizes, is_folder_tied=True)


def qwen3_moe(sizes: Sizes) -> Pair:
    experts = {"num_experts": sizes.experts, "num_experts_per_tok": 2}
    their_config = transformers.Qwen3MoeConfig(
        **transformers_sizes(sizes),
        **experts,
        moe_intermediate_size=sizes.hidden,
        norm_topk_prob=True,
    )
    config = qwen3.ModelConfig(
        **tunix_sizes(sizes),
        **experts,
        vocab_size=sizes.vocabulary,
        rope_theta=ROPE_THETA,
        norm_eps=1e-6,
    )
    return tunix_pair(transformers.Qwen3MoeForCausalLM(their_config), qwen3.Qwen3, config)


def gemma(sizes: Sizes) -> Pair:
    their_config = transformers.Gemma3TextConfig(
        **transformers_sizes(sizes), sliding_window=3, query_pre_attn_scalar=sizes.head_dim
    )
    config = gemma3.ModelConfig(
        **tunix_sizes(sizes),
        num_embed=sizes.vocabulary,
        sliding_window_size=3,
        global_base_frequency=ROPE_THETA,
        param_dtype=jnp.float32,
    )
    return tunix_pair(transformers.Gemma3ForCausalLM(their_config), gemma3.Gemma3, config)


def flax_gpt2(sizes: Sizes) -> Pair:
    config = transformers.GPT2Config(
        vocab_size=sizes.vocabulary,
        n_embd=sizes.width,
        n_inner=sizes.hidden,
        n_layer=2,
        n_head=2,
        n_positions=16,
    )
    model = transformers.FlaxGPT2LMHeadModel(config)

    def logits(params: Any) -> jax.Array:
        return model(TOKENS, params=params).logits

    return Pair(transformers.GPT2LMHeadModel(config), model.params, logits)


# Each model, and the heading in the manual under which its mapping stands.
MODELS = {
    "Tunix's Llama": (llama, "Llama"),
    "Tunix's Llama, from a tied folder": (llama_with_its_own_head, "Llama"),
    "Tunix's Qwen3-MoE": (qwen3_moe, "Qwen3-MoE"),
    "Tunix's Gemma3": (gemma, "Gemma3"),
    "transformers' Flax GPT-2": (flax_gpt2, None),
}


def mapping_in_manual(heading: str) -> str:
    """Returns the first block of code under a heading."""
    pattern = rf"^### {re.escape(heading)}\n.*?^```py\n(.*?)^```"
    return re.search(pattern, MANUAL.read_text(), re.MULTILINE | re.DOTALL)[1]


def make_convert(code: str, pair: Pair) -> Any:
    names = {"np": np, "oe": oe, "params": pair.params, "config": pair.config, "convert": None}
    exec(code, names)
    return names["convert"]


def largest_difference(folder: Path, logits: jax.Array) -> float:
    """Returns how far `logits` are from those that transformers computes from a folder."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    if any(report.values()):
        raise SystemExit(f"transformers did not load {folder.name} whole: {report}")
    expected = model(torch.tensor(TOKENS)).logits.numpy(force=True)
    return float(np.abs(expected - logits).max())


def there_and_back(pair: Pair, convert: Any, folder: Path) -> tuple[float, float]:
    """Returns the differences of the logits after loading, and after a change and an export."""
    for tensor in pair.theirs.parameters():
        tensor.data.normal_(0, 0.3)  # Norms of 1 and biases of 0 would hide a mix-up.
    pair.theirs.save_pretrained(folder / "base", max_shard_size=20_000)
    params = oe.pytorch.load_weights(pair.params, folder / "base", convert=convert)

    rng = np.random.default_rng(0)
    changed = jax.tree.map(lambda x: x + 0.1 * rng.standard_normal(x.shape, np.float32), params)
    oe.pytorch.save_like(folder / "out", changed, like=folder / "base", convert=convert)
    return (
        largest_difference(folder / "base", pair.logits(params)),
        largest_difference(folder / "out", pair.logits(changed)),
    )


def main() -> None:
    jax.config.update("jax_default_matmul_precision", "highest")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    print("| Model | Sizes | Lines of mapping | Loaded | Exported |\n|---|---|---|---|---|")
    has_passed = True
    for title, (make_pair, heading) in MODELS.items():
        code = mapping_in_manual(heading) if heading else ""
        lines = len(code.splitlines())
        for size_name, sizes in SIZES.items():
            pair = make_pair(sizes)
            with tempfile.TemporaryDirectory() as folder:
                loaded, exported = there_and_back(pair, make_convert(code, pair), Path(folder))
            print(
                f"| {title} | {size_name} | {lines} | {loaded:.1e} | {exported:.1e} |", flush=True
            )
            has_passed &= loaded < TOLERANCE and exported < TOLERANCE and lines <= MAX_MAPPING_LINES
    if not has_passed:
        raise SystemExit(f"A difference is over {TOLERANCE}, or a mapping is too long.")


if __name__ == "__main__":
    main()
