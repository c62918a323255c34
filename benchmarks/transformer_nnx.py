"""The scanned GPT of transformer.py, as an NNX model."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from transformer import apply_layer, cross_entropy


def model_of(params: dict[str, jax.Array]) -> nnx.Dict:
    """Puts stacked leaves into an NNX model."""
    layers = {name: nnx.Param(value) for name, value in params.items()}
    embedding = layers.pop("embedding")
    return nnx.Dict(embedding=embedding, layers=nnx.Dict(layers))


def params_of(model: nnx.Dict) -> dict[str, jax.Array]:
    """Undoes `model_of`."""
    return {"embedding": model.embedding[...]} | nnx.to_pure_dict(nnx.state(model.layers))


def loss(model: nnx.Dict, tokens: jax.Array) -> jax.Array:
    """`transformer.scanned_loss` for an NNX model, through NNX's own `scan` and `remat`."""
    embedding = model.embedding[...].astype(jnp.bfloat16)

    @nnx.scan(out_axes=nnx.Carry)
    @nnx.remat
    def run_layers(x: jax.Array, layer: nnx.Dict) -> jax.Array:
        params = nnx.to_pure_dict(nnx.state(layer))
        return apply_layer(optax.tree.cast(params, jnp.bfloat16), x)

    x = run_layers(embedding[tokens[:, :-1]], model.layers)
    return cross_entropy(embedding, x, tokens)
