"""Trains a Flax NNX network on real digits, and compares its live and its averaged weights."""

import digits
import optax
from flax import nnx
from tqdm import trange

import optax_ema as oe


@nnx.jit(donate_argnames=("model", "optimizer"))
def train_step(model: digits.MLP, optimizer: nnx.Optimizer, batch: digits.Digits) -> None:
    optimizer.update(model, nnx.grad(digits.classifier_loss)(model, batch))


def main() -> None:
    train, held_out = digits.load()
    model = digits.MLP([784, 128, 10], nnx.Rngs(0))
    tx = optax.chain(oe.nadamw(1e-2, mask=oe.weight_decay_mask), oe.ema())
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    for step in trange(2000, desc="training", mininterval=1):
        train_step(model, optimizer, digits.batch(train, step))

    averaged = oe.nnx.ema_model(model, optimizer)
    digits.report("live weights", model(held_out.images), held_out.labels)
    digits.report("averaged weights", averaged(held_out.images), held_out.labels)


if __name__ == "__main__":
    main()
