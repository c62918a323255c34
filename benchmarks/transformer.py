"""A GPT's parameters and its loss, for timing and compiling the optimizer on real shapes."""

import jax
import jax.numpy as jnp
import optax

HEAD = 64


def shapes(
    width: int, layers: int, vocabulary: int, stacked: bool = False
) -> dict[str, tuple[int, ...]]:
    """Each leaf's shape. If `stacked`, the layers share their leaves, as they do under `scan`."""
    kernels = {
        "qkv": (width, 3 * width),
        "out": (width, width),
        "up": (width, 4 * width),
        "down": (4 * width, width),
    }
    layer = {f"{name}_kernel": shape for name, shape in kernels.items()}
    layer |= {f"{name}_bias": shape[1:] for name, shape in kernels.items()}
    layer |= {f"norm{i}_{name}": (width,) for i in (1, 2) for name in ("scale", "bias")}
    embedding = {"embedding": (vocabulary, width)}
    if stacked:
        return embedding | {name: (layers, *shape) for name, shape in layer.items()}
    return embedding | {
        f"{i}_{name}": shape for i in range(layers) for name, shape in layer.items()
    }


def smollm2(layers: int) -> dict[str, tuple[int, ...]]:
    """The leaves of SmolLM2-135M, which has 30 layers."""
    width, keys, hidden = 576, 192, 1536
    inputs = {"q": width, "k": keys, "v": keys, "o": width, "gate": hidden, "up": hidden}
    layer = {f"{name}_kernel": (width, outputs) for name, outputs in inputs.items()}
    layer |= {"down_kernel": (hidden, width), "norm1_scale": (width,), "norm2_scale": (width,)}
    return {"embedding": (49_152, width), "norm_scale": (width,)} | {
        f"{i}_{name}": shape for i in range(layers) for name, shape in layer.items()
    }


def loss(params: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
    """The next token's cross-entropy, computed in bfloat16, for leaves that are not stacked."""
    params = optax.tree.cast(params, jnp.bfloat16)
    x = params["embedding"][tokens[:, :-1]]
    for index in range(sum(name.endswith("qkv_kernel") for name in params)):
        x = apply_layer(params, x, prefix=f"{index}_")
    return cross_entropy(params["embedding"], x, tokens)


def scanned_loss(params: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
    """The same loss for stacked leaves. The layers run in a `scan`, and are rematerialised."""
    layers = dict(params)
    embedding = layers.pop("embedding").astype(jnp.bfloat16)

    @jax.checkpoint
    def run_layer(x: jax.Array, layer: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        return apply_layer(optax.tree.cast(layer, jnp.bfloat16), x), None

    x, _ = jax.lax.scan(run_layer, embedding[tokens[:, :-1]], layers)
    return cross_entropy(embedding, x, tokens)


def apply_layer(params: dict[str, jax.Array], x: jax.Array, prefix: str = "") -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{prefix}{name}_kernel"] + params[f"{prefix}{name}_bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        scale, bias = params[f"{prefix}{name}_scale"], params[f"{prefix}{name}_bias"]
        return jax.nn.standardize(x) * scale + bias

    qkv = dense("qkv", norm("norm1", x)).reshape(*x.shape[:2], -1, HEAD)
    attended = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), is_causal=True)
    x += dense("out", attended.reshape(x.shape))
    return x + dense("down", jax.nn.gelu(dense("up", norm("norm2", x))))


def cross_entropy(embedding: jax.Array, x: jax.Array, tokens: jax.Array) -> jax.Array:
    logits = (x @ embedding.T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
