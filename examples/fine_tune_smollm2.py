"""Fine-tunes SmolLM2 from its Hugging Face folder to a new one, in 6 bytes a parameter.

It needs the `huggingface_hub` and `tokenizers` packages, and no torch. The text is the language
reference that comes with Python. If it is stopped, run it again, and it resumes.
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
from llama import Llama, config_in
from tokenizers import Tokenizer
from tqdm import trange

import optax_ema as oe

MODEL, CONTEXT, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 2


def download(model: str) -> str:
    patterns = ["*.json", "*.txt", "*.jinja", "model*.safetensors"]
    return model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns)


def load_tokens(base: str) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled rows to train on, and 64 from every tenth topic, which is held out."""
    topics = sorted(set(pydoc_data.topics.topics.values()))
    tokenizer = Tokenizer.from_file(f"{base}/tokenizer.json")

    def rows(held: bool) -> np.ndarray:
        text = "".join(topic for i, topic in enumerate(topics) if (i % 10 == 0) == held)
        tokens = np.int32(tokenizer.encode(text).ids)
        whole = tokens[: len(tokens) - len(tokens) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
        return np.random.default_rng(0).permutation(whole)

    return rows(held=False), rows(held=True)[:64]


@functools.partial(jax.jit, static_argnums=0)
def loss(structure: nnx.GraphDef, params: nnx.State, batch: jax.Array) -> jax.Array:
    logits = nnx.merge(structure, optax.tree.cast(params, jnp.float32))(batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def score(structure: nnx.GraphDef, params: nnx.State, rows: np.ndarray) -> float:
    return float(np.mean([loss(structure, params, part) for part in np.split(rows, 8)]))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def train_step(
    structure: nnx.GraphDef,
    tx: optax.GradientTransformation,
    params: nnx.State,
    state: Any,
    batch: jax.Array,
) -> tuple[nnx.State, Any]:
    updates, state = tx.update(jax.grad(loss, 1)(structure, params, batch), state, params)
    return optax.apply_updates(params, updates), state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Llama on the hub, or its folder")
    parser.add_argument("--folder", type=Path, default=Path("runs/smollm2"))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--stop-at", type=int, help="ends early, as if it had been interrupted")
    parser.add_argument("--rate", type=float, default=1e-4)
    args = parser.parse_args()
    base = download(args.model)
    train, held_out = load_tokens(base)
    batches = np.resize(train, (args.steps, BATCH, CONTEXT + 1))

    # The model is only its shapes, until the folder fills them.
    structure, shapes = nnx.split(nnx.eval_shape(lambda: Llama(config_in(base), nnx.Rngs(0))))
    shapes = jax.eval_shape(lambda tree: optax.tree.cast(tree, jnp.bfloat16), shapes)
    params = oe.pytorch.load_weights(shapes, base)
    print(f"Held-out loss of the base model: {score(structure, params, held_out):.4f}")

    adamw = optax.adamw(args.rate, weight_decay=0.1, mask=oe.weight_decay_mask)
    tx = optax.chain(oe.low_memory(adamw, "int8"), oe.ema(state_dtype="bfloat16"))
    state = tx.init(params)
    held = sum(leaf.nbytes for leaf in jax.tree.leaves((params, state)))
    print(f"Weights, moments and average: {held / optax.tree.size(params):.2f} bytes a parameter")

    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(args.folder.resolve() / "checkpoints", options=options) as manager:
        if start := manager.latest_step() or 0:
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
    print(f"Held-out loss of the average: {(averaged := score(structure, average, held_out)):.4f}")
    oe.pytorch.save_like(args.folder / "average", average, like=base)
    np.savez(args.folder / "held_out.npz", rows=held_out, loss=averaged)
    print(f"Wrote {args.folder / 'average'}.")


if __name__ == "__main__":
    main()
