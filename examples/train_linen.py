"""Flax Linen with TrainState, BatchNorm, gradient accumulation and Orbax checkpoints.

Stop it at any time and start it again: it ends with the weights and the average of an unbroken run.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import digits
import jax
import optax
import orbax.checkpoint as ocp
from flax import linen as nn
from flax.training import train_state
from tqdm import trange

import optax_ema as oe

MICROBATCHES, MICROBATCH_SIZE = 2, 32


class Network(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = x.reshape(len(x), -1)
        for _ in range(2):
            x = nn.Dense(128, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train)(x))
        return nn.Dense(10)(x)


class TrainState(train_state.TrainState):
    batch_stats: Any


@jax.jit
def forward(variables: Any, images: jax.Array) -> tuple[jax.Array, Any]:
    logits, changed = Network().apply(variables, images, train=True, mutable="batch_stats")
    return logits, changed["batch_stats"]


@functools.partial(jax.jit, donate_argnames="state")
def train_step(state: TrainState, batch: digits.Digits) -> TrainState:
    def loss(params: Any, microbatch: digits.Digits) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, stats = forward(variables, microbatch.images)
        return digits.loss_and_accuracy(logits, microbatch.labels)[0], stats

    microbatches = jax.tree.map(lambda x: x.reshape(MICROBATCHES, -1, *x.shape[1:]), batch)
    value_and_grad = oe.accumulated_value_and_grad(loss, has_aux=True)
    (_, stacked_stats), grads = value_and_grad(state.params, microbatches)
    # Each micro-batch has moved the same statistics by one step. Their mean is one step for all.
    stats = jax.tree.map(lambda stack: stack.mean(axis=0), stacked_stats)
    return state.apply_gradients(grads=grads, batch_stats=stats)


def evaluate(state: TrainState) -> None:
    train, held_out = digits.load()
    live = {"params": state.params, "batch_stats": state.batch_stats}
    stale = live | {"params": oe.ema_params(state.opt_state, state.params)}
    images = (digits.batch(train, step).images for step in range(100))
    averaged = oe.linen.recompute_batch_stats(lambda v, x: forward(v, x)[1], stale, images)
    for name, variables in {
        "live weights": live,
        "averaged, live statistics": stale,
        "averaged, recomputed statistics": averaged,
    }.items():
        digits.report(name, Network().apply(variables, held_out.images, False), held_out.labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=Path, default=Path("runs/linen"))
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=250)
    args = parser.parse_args()

    train, _ = digits.load()
    tx = optax.chain(oe.nadamw(1e-2, mask=oe.weight_decay_mask), oe.ema())
    variables = Network().init(jax.random.key(0), train.images[:1], train=False)
    state = TrainState.create(apply_fn=None, tx=tx, **variables)

    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(args.checkpoints.resolve(), options=options) as manager:
        start = manager.latest_step() or 0
        if start:
            state = manager.restore(start, args=ocp.args.StandardRestore(state))
            print(f"Resuming after step {start}, from {args.checkpoints}.")
        for done in trange(start + 1, args.steps + 1, desc="training", mininterval=1):
            state = train_step(state, digits.batch(train, done, MICROBATCHES * MICROBATCH_SIZE))
            if done % args.save_every == 0 or done == args.steps:
                manager.save(done, args=ocp.args.StandardSave(state))
    evaluate(state)


if __name__ == "__main__":
    main()
