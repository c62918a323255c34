"""Trains a small transformer with AdamW and with Muon, in float32 and in less memory.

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

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 64, 2, 2, 32, 16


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
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = self.qkv(self.norms[0](x)).reshape(*x.shape[:2], 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), is_causal=True)
        x += self.out(attended.reshape(x.shape))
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


def adamw(rate: float) -> optax.GradientTransformation:
    return optax.adamw(rate, b2=0.999, weight_decay=0.1, mask=oe.weight_decay_mask)


def muon(rate: float) -> optax.GradientTransformation:
    """Muon for the blocks' matrices, with steps as long as AdamW's, and AdamW for the rest."""

    def labels(params: nnx.State) -> nnx.State:
        return jax.tree.map_with_path(
            lambda path, x: "muon" if x.ndim == 2 and "blocks" in str(path) else "adamw", params
        )

    matrices = optax.contrib.muon(rate, weight_decay=0.1, consistent_rms=0.2)
    return optax.partition({"muon": matrices, "adamw": adamw(rate)}, labels)


OPTIMIZERS = {"adamw": adamw, "muon": muon}


def recipes(
    tx: optax.GradientTransformation,
) -> dict[str, tuple[str, optax.GradientTransformation]]:
    """The dtype of the weights, and the chain."""
    average = oe.ema(state_dtype="bfloat16")

    def narrow(state_dtype: str) -> optax.GradientTransformation:
        return optax.chain(oe.low_memory(tx, state_dtype), average)

    return {
        "float32": ("float32", optax.chain(tx, oe.ema())),
        "plain bfloat16": ("bfloat16", optax.chain(tx, average)),
        "low_memory bfloat16": ("bfloat16", narrow("bfloat16")),
        "low_memory int8": ("bfloat16", narrow("int8")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    names = list(recipes(optax.identity()))
    parser.add_argument("--recipes", nargs="+", choices=names, default=names)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--rate", type=float, default=3e-3)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    train, held_out = load_text()
    evaluation = windows(held_out, 2048, seed=0)
    structure = nnx.graphdef(Transformer(nnx.Rngs(0)))

    @jax.jit
    def loss(params: nnx.State, batch: jax.Array) -> jax.Array:
        # All recipes compute in float32, so that they differ only in what they store.
        logits = nnx.merge(structure, optax.tree.cast(params, jnp.float32))(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
    def train_step(
        tx: optax.GradientTransformation, params: nnx.State, state: optax.OptState, batch: jax.Array
    ) -> tuple[nnx.State, optax.OptState]:
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    def run(tx: optax.GradientTransformation, dtype: str, seed: int) -> list[float]:
        """The held-out losses of the live and the averaged weights, and the bytes per parameter."""
        params = optax.tree.cast(nnx.state(Transformer(nnx.Rngs(seed))), dtype)
        state = tx.init(params)
        for step in trange(args.steps, mininterval=1, leave=False, disable=None):
            batch = windows(train, BATCH, seed * args.steps + step)
            params, state = train_step(tx, params, state, batch)
        held = sum(leaf.nbytes for leaf in jax.tree.leaves((params, state)))
        losses = (float(loss(x, evaluation)) for x in (params, oe.ema_params(state, params)))
        return [*losses, held / optax.tree.size(params)]

    print(f"Held-out losses after {args.steps} steps, as means of {args.seeds} seeds:")
    for optimizer in args.optimizers:
        for name in args.recipes:
            dtype, tx = recipes(OPTIMIZERS[optimizer](args.rate))[name]
            runs = np.array([run(tx, dtype, seed) for seed in range(args.seeds)])
            live, averaged, held = runs.mean(axis=0)
            print(
                f"{optimizer:6}{name:20}  live {live:.4f}, averaged {averaged:.4f}  (the seeds' "
                f"live losses span {np.ptp(runs[:, 0]):.4f})  {held:.1f} bytes per parameter",
                flush=True,
            )


if __name__ == "__main__":
    main()
