"""Fine-tunes SmolLM2 from its Hugging Face folder to a new one, in 6 bytes per parameter.

Each step accumulates the gradients of several padded micro-batches, clips them, and is skipped if
they are not finite. The text is the language reference that comes with Python. It needs the
`huggingface_hub` and `tokenizers` packages, and no torch. If it is stopped, run it again, and it
resumes.
"""

import argparse
import functools
import pydoc_data.topics
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from huggingface_hub import snapshot_download
from llama import Layer, Llama, config_in
from tokenizers import Tokenizer
from tqdm import trange

import optax_ema as oe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 64  # The tokens that a row predicts, at most.
ROWS = 2  # In a micro-batch.
MICROBATCHES = 4  # In a step.
PADDING = -1


class RematerializedLayer(Layer):
    """Computes in float32, and casts its bfloat16 weights anew for the backward pass."""

    __call__ = nnx.remat(Layer.__call__)


def download(model: str) -> str:
    patterns = ["*.json", "*.txt", "*.jinja", "model*.safetensors"]
    return model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns)


def load_text(held_out: bool) -> str:
    """Every tenth topic of the reference is held out."""
    topics = sorted(set(pydoc_data.topics.topics.values()))
    return "".join(topic for i, topic in enumerate(topics) if (i % 10 == 0) == held_out)


def padded_rows(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """A row of tokens for each paragraph, cut or padded to one length, in a shuffled order."""
    paragraphs = text.split("\n\n")
    rows = np.full((len(paragraphs), CONTEXT + 1), PADDING, np.int32)
    for row, paragraph in zip(rows, paragraphs, strict=True):
        tokens = tokenizer.encode(paragraph).ids[: CONTEXT + 1]
        row[: len(tokens)] = tokens
    return np.random.default_rng(0).permutation(rows)


def packed_rows(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """The text in rows that need no padding, in a shuffled order."""
    tokens = np.int32(tokenizer.encode(text).ids)
    whole = tokens[: len(tokens) - len(tokens) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    return np.random.default_rng(0).permutation(whole)


def held_out_rows(tokenizer: Tokenizer) -> np.ndarray:
    return packed_rows(tokenizer, load_text(held_out=True))[:64]


def loss(model: Llama, rows: jax.Array) -> jax.Array:
    """The mean cross-entropy of the tokens that are not padding."""
    tokens = jnp.maximum(rows, 0)
    logits = model(tokens[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    return losses.mean(where=rows[:, 1:] != PADDING)


@functools.partial(jax.jit, static_argnums=0)
def loss_of(structure: nnx.GraphDef, params: nnx.State, rows: jax.Array) -> jax.Array:
    return loss(nnx.merge(structure, optax.tree.cast(params, jnp.float32)), rows)


def score(structure: nnx.GraphDef, params: nnx.State, rows: np.ndarray) -> float:
    return float(np.mean([loss_of(structure, params, part) for part in np.split(rows, 8)]))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def train_step(
    structure: nnx.GraphDef,
    tx: optax.GradientTransformation,
    params: nnx.State,
    state: Any,
    microbatches: jax.Array,
) -> tuple[nnx.State, Any]:
    # Each micro-batch counts by its tokens, so the gradient is that of the mean over all tokens.
    token_counts = (microbatches[..., 1:] != PADDING).sum(axis=(1, 2))
    model = nnx.merge(structure, params)
    _, grads = oe.nnx.accumulated_value_and_grad(loss)(model, microbatches, weights=token_counts)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Llama on the hub, or its folder")
    parser.add_argument("--folder", type=Path, default=Path("runs/smollm2"))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--stop-at", type=int, help="ends early, as if it had been interrupted")
    parser.add_argument("--rate", type=float, default=1e-4)
    args = parser.parse_args()
    base = download(args.model)
    tokenizer = Tokenizer.from_file(f"{base}/tokenizer.json")
    train = padded_rows(tokenizer, load_text(held_out=False))
    held_out = held_out_rows(tokenizer)
    batches = np.resize(train, (args.steps, MICROBATCHES, ROWS, CONTEXT + 1))

    # The model is only its shapes, until the folder fills them.
    abstract = nnx.eval_shape(lambda: Llama(config_in(base), nnx.Rngs(0), RematerializedLayer))
    structure, shapes = nnx.split(abstract)
    shapes = jax.eval_shape(lambda tree: optax.tree.cast(tree, jnp.bfloat16), shapes)
    params = oe.pytorch.load_weights(shapes, base)
    print(f"Held-out loss of the base model: {score(structure, params, held_out):.4f}")

    adamw = optax.adamw(args.rate, weight_decay=0.1, mask=oe.weight_decay_mask)
    chain = optax.chain(
        oe.clip_by_global_norm(1.0), oe.low_memory(adamw, "int8"), oe.ema(state_dtype="bfloat16")
    )
    tx = oe.apply_if_finite(chain, max_consecutive_errors=5)
    state = tx.init(params)
    held = sum(leaf.nbytes for leaf in jax.tree.leaves((params, state)))
    print(f"Weights, moments and EMA: {held / optax.tree.size(params):.2f} bytes per parameter")

    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(args.folder.resolve() / "checkpoints", options=options) as manager:
        start = manager.latest_step() or 0
        if start:
            params, state = manager.restore(start, args=ocp.args.StandardRestore((params, state)))
            print(f"Resumed at step {start}.")
        for step in trange(start + 1, args.steps + 1, leave=False, disable=None):
            params, state = train_step(structure, tx, params, state, batches[step - 1])
            if step % args.save_every == 0:
                manager.save(step, args=ocp.args.StandardSave((params, state)))
            if step == args.stop_at:
                return

    average = oe.ema_params(state)
    print(f"Held-out loss of the live weights: {score(structure, params, held_out):.4f}")
    averaged = score(structure, average, held_out)
    print(f"Held-out loss of the EMA: {averaged:.4f}")
    oe.pytorch.save_like(args.folder / "average", average, like=base)
    np.savez(args.folder / "held_out.npz", rows=held_out, loss=averaged)
    print(f"Wrote {args.folder / 'average'}.")


if __name__ == "__main__":
    main()
