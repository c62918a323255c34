"""Two experiments on SmolLM2, with the model and the text of its example.

`recipes` compares float32 with the ways to train in less memory. The model is cut to its first
four layers, so it has much to learn. `exporting` measures how much of a small fine-tune survives in
a bfloat16 folder.
"""

import argparse
import functools
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tokenizers import Tokenizer

import optax_ema as oe

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from fine_tune_smollm2 import (
    CONTEXT,
    MODEL,
    download,
    held_out_rows,
    load_text,
    loss_of,
    packed_rows,
    score,
)
from llama import Llama, config_in, through
from low_memory import adamw, recipes

LAYERS = 4
BATCH = 2


def load_tokens(base: str) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and the held-out ones."""
    tokenizer = Tokenizer.from_file(f"{base}/tokenizer.json")
    return packed_rows(tokenizer, load_text(held_out=False)), held_out_rows(tokenizer)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def train_step(
    structure: nnx.GraphDef,
    tx: optax.GradientTransformation,
    params: nnx.State,
    state: Any,
    batch: jax.Array,
) -> tuple[nnx.State, Any]:
    updates, state = tx.update(jax.grad(loss_of, 1)(structure, params, batch), state, params)
    return optax.apply_updates(params, updates), state


def loaded(folder: str, **changes: Any) -> tuple[nnx.GraphDef, nnx.State]:
    config = config_in(folder) | changes
    structure, shapes = nnx.split(nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0))))
    head = shapes.pop("lm_head", None)
    cut = [f"model.layers.{n}.*" for n in range(config["num_hidden_layers"], 30)]
    params = oe.pytorch.load_weights(shapes, folder, ignore=cut)
    if head is not None:  # It starts as a copy of the embedding.
        params["lm_head"] = jax.tree.map(lambda _: params.model.embed_tokens.embedding[...].T, head)
    return structure, params


def compare_recipes(base: str, steps: int = 180, rate: float = 1e-4) -> None:
    train, held_out = load_tokens(base)
    batches = np.resize(train, (steps, BATCH, CONTEXT + 1))
    headline = optax.chain(oe.nadamw(rate, mask=oe.weight_decay_mask), oe.ema())
    rows = {f"nadamw, {dtype}": (dtype, headline) for dtype in ("float32", "bfloat16")}
    rows |= {f"adamw, {name}": recipe for name, recipe in recipes(adamw(rate)).items()}
    for is_tied in (True, False):
        structure, start = loaded(base, num_hidden_layers=LAYERS, tie_word_embeddings=is_tied)
        print(
            f"\n| {'Tied' if is_tied else 'Untied'} head, from a held-out loss of "
            f"{score(structure, start, held_out):.3f} | Live | Averaged | Bytes a parameter | "
            "Seconds to compile | Seconds a step |\n|---|---|---|---|---|---|"
        )
        for name, (dtype, tx) in rows.items():
            params = jax.tree.map(functools.partial(jnp.array, dtype=dtype), start)
            state, times = tx.init(params), [time.perf_counter()]
            step = train_step.lower(structure, tx, params, state, batches[0]).compile()
            for batch in batches:
                times.append(time.perf_counter())
                params, state = jax.block_until_ready(step(params, state, batch))
            compiling, *seconds = np.diff(times)
            held = sum(x.nbytes for x in jax.tree.leaves((params, state))) / optax.tree.size(params)
            live, averaged = (
                score(structure, x, held_out) for x in (params, oe.ema_params(state, params))
            )
            cells = f"{live:.3f} | {averaged:.3f} | {held:.2f} | {compiling:.1f}"
            print(f"| {name} | {cells} | {np.median(seconds):.2f} |", flush=True)


def measure_exporting(base: str, steps: int = 100, rate: float = 1e-5) -> None:
    """Only the last layers train, in float32."""
    (train, held_out), (structure, params) = load_tokens(base), loaded(base)
    before, layers = score(structure, params, held_out), params.model.layers
    frozen = jax.tree.map(lambda x: x[:-LAYERS], layers)
    tuned, tx = jax.tree.map(lambda x: x[-LAYERS:], layers), optax.chain(adamw(rate), oe.ema())

    @jax.jit
    def step(tuned: Any, state: Any, params: Any, frozen: Any, batch: Any) -> tuple[Any, Any]:
        model = nnx.merge(structure, params)
        stack = functools.partial(nnx.merge, nnx.graphdef(model.model.layers))
        x = through(model.model.embed_tokens(batch[:, :-1]), stack(frozen))

        def loss(tuned: nnx.State) -> jax.Array:
            logits = model.logits(through(x, stack(tuned)))
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

        updates, state = tx.update(jax.grad(loss)(tuned), state, tuned)
        return optax.apply_updates(tuned, updates), state

    state = tx.init(tuned)
    for batch in np.resize(train, (steps, BATCH, CONTEXT + 1)):
        tuned, state = step(tuned, state, params, frozen, batch)
    params["model"]["layers"] = jax.tree.map(lambda *x: jnp.vstack(x), frozen, oe.ema_params(state))
    with tempfile.TemporaryDirectory() as folder:
        oe.pytorch.save_like(f"{folder}/average", params, like=base)
        shipped = loaded(f"{folder}/average")[1]
    nearest = optax.tree.cast(params, jnp.bfloat16)
    rows = {"The EMA": params, "From save_like": shipped, "Rounded to nearest": nearest}
    losses = {name: score(structure, weights, held_out) for name, weights in rows.items()}
    print(f"\n| From a held-out loss of {before:.4f} | Loss | Share of the gain |\n|---|---|---|")
    for name, loss in losses.items():
        print(f"| {name} | {loss:.4f} | {(before - loss) / (before - losses['The EMA']):.1%} |")


def main() -> None:
    experiments = {"recipes": compare_recipes, "exporting": measure_exporting}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    experiment = experiments[parser.parse_args().experiment]
    print(f"Run on {jax.devices()[0].device_kind}, with jax {jax.__version__}.")
    experiment(download(MODEL))


if __name__ == "__main__":
    main()
