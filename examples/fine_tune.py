"""Changes a run across a restart: unfreezes the body, widens the head and adds an average.

The first run trains a two-layer head on a frozen body, for the digits 0 to 4. The second reads its
checkpoint with no template, and trains the whole network on all ten digits.
"""

import tempfile
from pathlib import Path

import digits
import jax
import optax
import orbax.checkpoint as ocp
from flax import nnx

import optax_ema as oe

STEPS = 500
NADAMW = oe.nadamw(5e-3, mask=oe.weight_decay_mask, per_leaf_count=True)


class Classifier(nnx.Module):
    def __init__(self, classes: int, seed: int) -> None:
        rngs = nnx.Rngs(seed)
        self.body = nnx.Linear(784, 128, rngs=rngs)
        self.hidden = nnx.Linear(128, 64, rngs=rngs)
        self.head = nnx.Linear(64, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        features = nnx.relu(self.body(images.reshape(len(images), -1)))
        return self.head(nnx.relu(self.hidden(features)))


@nnx.jit(donate_argnames=("model", "optimizer"))
def train_step(model: Classifier, optimizer: nnx.Optimizer, batch: digits.Digits) -> None:
    gradient = nnx.grad(digits.classifier_loss, argnums=nnx.DiffState(0, optimizer.wrt))
    optimizer.update(model, gradient(model, batch))


def first_run(checkpoint: Path) -> None:
    train, held_out = (digits.Digits(*(x[d.labels < 5] for x in d)) for d in digits.load())
    model = Classifier(classes=5, seed=0)
    optimizer = nnx.Optimizer(
        model, NADAMW, wrt=nnx.All(nnx.Param, nnx.Not(nnx.PathContains("body")))
    )
    for step in range(STEPS):
        train_step(model, optimizer, digits.batch(train, step))
    digits.report("5 digits, frozen body", model(held_out.images), held_out.labels)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(
            checkpoint, {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
        )


def second_run(checkpoint: Path) -> None:
    train, held_out = digits.load()
    with ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.restore(checkpoint)

    # The weights come first, so that the new average starts from them.
    model = Classifier(classes=10, seed=1)
    nnx.update(model, oe.migrate(nnx.state(model), saved["model"], drop="head/*").opt_state)
    optimizer = nnx.Optimizer(model, optax.chain(NADAMW, oe.ema()), wrt=nnx.Param)
    state, started, dropped = oe.migrate(nnx.state(optimizer), saved["optimizer"])
    nnx.update(optimizer, state)
    print("started:", ", ".join(started))
    print("dropped:", ", ".join(dropped))

    for step in range(STEPS, 4 * STEPS):
        train_step(model, optimizer, digits.batch(train, step))
    averaged = oe.nnx.ema_model(model, optimizer)
    digits.report("10 digits, live weights", model(held_out.images), held_out.labels)
    digits.report("10 digits, averaged weights", averaged(held_out.images), held_out.labels)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        first_run(Path(folder) / "checkpoint")
        second_run(Path(folder) / "checkpoint")


if __name__ == "__main__":
    main()
