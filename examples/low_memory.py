"""Trains a small transformer in float32, in plain bfloat16, and in bfloat16 with rounding.

The text is the source of Python's own standard library, read as bytes.
"""

import argparse
import functools
import sysconfig
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import trange

import optax_ema as oe

WIDTH, LAYERS, CONTEXT, BATCH = 64, 2, 32, 16


def load_text() -> tuple[np.ndarray, np.ndarray]:
    """The bytes to train on, and those of every tenth module, which are held out."""
    texts = [path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    parts = (
        [text for i, text in enumerate(texts) if (i % 10 == 0) == held] for held in (False, True)
    )
    train, held_out = (np.frombuffer(b"".join(part), np.uint8) for part in parts)
    return train, held_out


def windows(text: np.ndarray, count: int, seed: int) -> np.ndarray:
    starts = np.random.default_rng(seed).integers(len(text) - CONTEXT, size=(count, 1))
    return text[starts + np.arange(CONTEXT + 1)].astype(np.int32)


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List([nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norms[0](x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.relu(self.up(self.norms[1](x))))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(256, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(CONTEXT, WIDTH, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(LAYERS)))
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 256, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.head(
            self.norm(self.blocks(self.tokens(tokens) + self.positions.embedding[...]))
        )


def recipes(rate: float) -> dict[str, tuple[str, optax.GradientTransformation]]:
    """The dtype of the weights, and the chain."""
    nadamw = functools.partial(oe.nadamw, rate, weight_decay=0.1, mask=oe.weight_decay_mask)
    half = {"state_dtype": "bfloat16"}
    return {
        "float32": ("float32", optax.chain(nadamw(), oe.ema())),
        "plain bfloat16": ("bfloat16", optax.chain(nadamw(**half), oe.ema(**half))),
        "rounded bfloat16": (
            "bfloat16",
            optax.chain(nadamw(**half), oe.stochastic_rounding(), oe.ema(**half)),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--rate", type=float, default=3e-4)
    args = parser.parse_args()
    train, held_out = load_text()
    evaluation = windows(held_out, 2048, seed=0)
    structure, start = nnx.split(Transformer(nnx.Rngs(0)))

    @jax.jit
    def loss(params: nnx.State, batch: jax.Array) -> jax.Array:
        # All three compute in float32, so that they differ only in what they store.
        logits = nnx.merge(structure, optax.tree.cast(params, jnp.float32))(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
    def train_step(
        tx: optax.GradientTransformation, params: nnx.State, state: optax.OptState, batch: jax.Array
    ) -> tuple[nnx.State, optax.OptState]:
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    for name, (dtype, tx) in recipes(args.rate).items():
        params = jax.tree.map(functools.partial(jnp.array, dtype=dtype), start)
        state = tx.init(params)
        for step in trange(args.steps, desc=name, mininterval=1, leave=False, disable=None):
            params, state = train_step(tx, params, state, windows(train, BATCH, step))
        held = sum(leaf.nbytes for leaf in jax.tree.leaves((params, state)))
        print(
            f"{name:16}  held-out loss: live {loss(params, evaluation):.3f}, "
            f"averaged {loss(oe.ema_params(state, params), evaluation):.3f}  "
            f"holds {held:,} bytes, {held / optax.tree.size(params):.1f} a parameter"
        )


if __name__ == "__main__":
    main()
