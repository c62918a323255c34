"""A Llama in NNX, with scanned layers. It has transformers' names, so it needs no mapping."""

import functools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

Config = dict[str, Any]


def config_in(folder: str | Path) -> Config:
    config = json.loads(Path(folder, "config.json").read_text())
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return config | config.get("rope_parameters", {}) | {"head_dim": head}


def rotated(x: jax.Array, base: float) -> jax.Array:
    """Rotary positions, for an array of (batch, position, head, feature)."""
    first, second = jnp.split(x, 2, axis=-1)
    rates = base ** -np.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = np.arange(x.shape[1])[:, None, None] * rates
    cos, sin = np.cos(angles), np.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def linears(rngs: nnx.Rngs, **shapes: tuple[int, int]) -> nnx.Dict:
    linear = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)
    return nnx.Dict({f"{name}_proj": linear(*shape) for name, shape in shapes.items()})


def norm(config: Config, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(config["hidden_size"], epsilon=config["rms_norm_eps"], rngs=rngs)


class Layer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.head, self.base = config["head_dim"], config["rope_theta"]
        width, hidden = config["hidden_size"], config["intermediate_size"]
        queries, keys = (config[f"num_{n}_heads"] * self.head for n in ("attention", "key_value"))
        narrow, wide = (width, keys), (width, hidden)
        self.self_attn = linears(rngs, q=(width, queries), k=narrow, v=narrow, o=(queries, width))
        self.mlp = linears(rngs, gate=wide, up=wide, down=(hidden, width))
        self.input_layernorm, self.post_attention_layernorm = norm(config, rngs), norm(config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        h, shape = self.input_layernorm(x), (*x.shape[:2], -1, self.head)
        q, k, v = (self.self_attn[f"{name}_proj"](h).reshape(shape) for name in "qkv")
        q, k = rotated(q, self.base), rotated(k, self.base)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += self.self_attn.o_proj(attended.reshape(*x.shape[:2], -1))
        return x + self.feed_forward(self.post_attention_layernorm(x))

    def feed_forward(self, h: jax.Array) -> jax.Array:
        return self.mlp.down_proj(nnx.silu(self.mlp.gate_proj(h)) * self.mlp.up_proj(h))


class Llama(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs, layer: type[Layer] = Layer) -> None:
        width, vocabulary = config["hidden_size"], config["vocab_size"]
        keys = jax.random.split(rngs(), config["num_hidden_layers"])
        self.model = nnx.Dict(
            embed_tokens=nnx.Embed(vocabulary, width, rngs=rngs),
            layers=nnx.vmap(lambda key: layer(config, nnx.Rngs(key)))(keys),
            norm=norm(config, rngs),
        )
        is_tied = config["tie_word_embeddings"]
        self.lm_head = None if is_tied else nnx.Linear(width, vocabulary, use_bias=False, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.logits(through(self.embedded(tokens), self.model.layers))

    def embedded(self, tokens: jax.Array) -> jax.Array:
        return self.model.embed_tokens(tokens)

    def logits(self, x: jax.Array) -> jax.Array:
        return (self.lm_head or self.model.embed_tokens.attend)(self.model.norm(x))


@nnx.scan(out_axes=nnx.Carry)
def through(x: jax.Array, layer: Layer) -> jax.Array:
    return layer(x)
