"""Fine-tunes SmolLM2 in NNX with scanned layers, in float32 and in less memory.

It downloads HuggingFaceTB/SmolLM2-135M-Instruct from Hugging Face, and needs the `real-size` extra.
The text is the language reference that comes with Python. The model is cut to its first layers,
so it has much to learn.
"""

import argparse
import functools
import pydoc_data.topics
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from low_memory import adamw, recipes
from transformers import AutoModelForCausalLM, AutoTokenizer

import optax_ema as oe

MODEL, CONTEXT, BATCH, ROPE_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 2, 100_000


def rotated(x: jax.Array) -> jax.Array:
    """Rotary positions, for an array of (batch, position, head, feature)."""
    first, second = jnp.split(x, 2, axis=-1)
    rates = ROPE_BASE ** -np.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = np.arange(x.shape[1])[:, None, None] * rates
    cos, sin = np.cos(angles), np.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Layer(nnx.Module):
    """It has the names of transformers' Llama, so that `by_name` needs no help with them."""

    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        width, hidden, self.head = config.hidden_size, config.intermediate_size, config.head_dim
        keys = config.num_key_value_heads * self.head

        def linears(**shapes: tuple[int, int]) -> nnx.Dict:
            linear = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)
            return nnx.Dict({f"{name}_proj": linear(*shape) for name, shape in shapes.items()})

        square, narrow, wide = (width, width), (width, keys), (width, hidden)
        self.self_attn = linears(q=square, k=narrow, v=narrow, o=square)
        self.mlp = linears(gate=wide, up=wide, down=(hidden, width))
        self.input_layernorm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.post_attention_layernorm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        h = self.input_layernorm(x)
        q, k, v = (
            self.self_attn[f"{n}_proj"](h).reshape(*x.shape[:2], -1, self.head) for n in "qkv"
        )
        attended = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += self.self_attn.o_proj(attended.reshape(x.shape))
        h = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(nnx.silu(self.mlp.gate_proj(h)) * self.mlp.up_proj(h))


class Llama(nnx.Module):
    def __init__(self, config: Any, is_tied: bool, rngs: nnx.Rngs) -> None:
        width, vocabulary = config.hidden_size, config.vocab_size
        self.embed_tokens = nnx.Embed(vocabulary, width, rngs=rngs)
        keys = jax.random.split(rngs(), config.num_hidden_layers)
        self.layers = nnx.vmap(lambda key: Layer(config, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.lm_head = None if is_tied else nnx.Linear(width, vocabulary, use_bias=False, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        through = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)
        x = self.norm(through(self.embed_tokens(tokens), self.layers))
        return (self.lm_head or self.embed_tokens.attend)(x)


def ported(original: Any, is_tied: bool, tokens: np.ndarray) -> tuple[Any, nnx.State]:
    """The model's structure and its weights, checked against transformers' logits."""
    structure, params = nnx.split(
        nnx.eval_shape(lambda: Llama(original.config, is_tied, nnx.Rngs(0)))
    )

    def rename(name: str) -> str | None:
        return None if is_tied and name == "lm_head.weight" else name.removeprefix("model.")

    convert = oe.pytorch.by_name(params, rename=rename, stacked={"layers": 0})
    params = jax.tree.map(jnp.asarray, convert(original.state_dict()))
    expected = original(torch.tensor(tokens)).logits.numpy(force=True)
    error = np.linalg.norm(nnx.merge(structure, params)(tokens) - expected) / np.linalg.norm(
        expected
    )
    if not error < 1e-4:
        sys.exit(f"The port's logits are {error:.1e} from those of transformers.")
    return structure, params


def load_tokens() -> tuple[np.ndarray, np.ndarray]:
    """Shuffled rows to train on, and 64 from every tenth topic, which is held out."""
    topics, tokenizer = (
        sorted(set(pydoc_data.topics.topics.values())),
        AutoTokenizer.from_pretrained(MODEL),
    )

    def rows(held: bool) -> np.ndarray:
        text = "".join(topic for i, topic in enumerate(topics) if (i % 10 == 0) == held)
        tokens = np.int32(tokenizer(text, verbose=False).input_ids)
        whole = tokens[: len(tokens) - len(tokens) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
        return np.random.default_rng(0).permutation(whole)

    return rows(held=False), rows(held=True)[:64]


def fine_tune(
    structure: Any,
    params: nnx.State,
    tx: optax.GradientTransformation,
    batches: np.ndarray,
    held_out: np.ndarray,
) -> str:
    @jax.jit
    def loss(params: nnx.State, batch: jax.Array) -> jax.Array:
        logits = nnx.merge(structure, optax.tree.cast(params, jnp.float32))(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params: nnx.State, state: Any, batch: jax.Array) -> tuple[nnx.State, Any]:
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    def score(params: nnx.State) -> float:
        return np.mean([loss(params, rows) for rows in np.split(held_out, 8)])

    state, before, start = tx.init(params), score(params), time.perf_counter()
    step = train_step.lower(params, state, batches[0]).compile()
    times = [start, time.perf_counter()]
    for batch in batches:
        params, state = jax.block_until_ready(step(params, state, batch))
        times.append(time.perf_counter())
    compiling, *steps = np.diff(times)
    held = sum(leaf.nbytes for leaf in jax.tree.leaves((params, state))) / optax.tree.size(params)
    return (
        f"{before:.3f} | {score(params):.3f} | {score(oe.ema_params(state, params)):.3f} | "
        f"{held:.2f} | {compiling:.1f} | {np.median(steps):.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=180)
    parser.add_argument("--rate", type=float, default=1e-4)
    args = parser.parse_args()
    original = AutoModelForCausalLM.from_pretrained(
        MODEL, num_hidden_layers=args.layers, dtype=torch.float32
    )
    train, held_out = load_tokens()
    batches = np.resize(train, (args.steps, BATCH, CONTEXT + 1))

    headline = optax.chain(oe.nadamw(args.rate, mask=oe.weight_decay_mask), oe.ema())
    rows = {f"nadamw, {dtype}": (dtype, headline) for dtype in ("float32", "bfloat16")}
    rows |= {f"adamw, {name}": recipe for name, recipe in recipes(adamw(args.rate)).items()}

    print(f"Run on {jax.devices()[0].device_kind}, with jax {jax.__version__}.")
    for is_tied in (True, False):
        structure, start = ported(original, is_tied, held_out[:1])
        print(
            f"\n| {'Tied' if is_tied else 'Untied'} head, {optax.tree.size(start) / 1e6:.0f}M "
            "parameters | Held-out loss before | After | Averaged | Bytes a parameter | "
            "Seconds to compile | Seconds a step |\n|---|---|---|---|---|---|---|"
        )
        for name, (dtype, tx) in rows.items():
            params = jax.tree.map(functools.partial(jnp.array, dtype=dtype), start)
            print(f"| {name} | {fine_tune(structure, params, tx, batches, held_out)} |", flush=True)


if __name__ == "__main__":
    main()
