"""Trains with parameters, optimizer state and batches sharded over every device there is.

On a CPU it simulates four devices. On a TPU slice or several GPU hosts, start it on each host with
--distributed.
"""

import argparse
from typing import Any

import digits
import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import trange

import optax_ema as oe

STEPS, BATCH_SIZE = 600, 256


def make_model() -> digits.MLP:
    return digits.MLP([784, 256, 256, 10], nnx.Rngs(0))


def make_optimizer() -> optax.GradientTransformation:
    return optax.chain(oe.nadamw(1e-2, mask=oe.weight_decay_mask), oe.ema(update_every=2))


def abstract_params(mesh: Mesh) -> Any:
    """Matrices are split by rows where those divide evenly. All else is replicated."""

    def place(leaf: Any) -> jax.ShapeDtypeStruct:
        spec = P("data") if leaf.ndim == 2 and leaf.shape[0] % mesh.size == 0 else P()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(place, jax.eval_shape(lambda: nnx.state(make_model())))


def abstract_arguments(tx: optax.GradientTransformation, mesh: Mesh) -> tuple[Any, Any, Any]:
    """The shapes and shardings of the step's arguments. `init` works out those of the state."""
    params, rows = abstract_params(mesh), NamedSharding(mesh, P("data"))
    images = jax.ShapeDtypeStruct((BATCH_SIZE, 28, 28), np.float32, sharding=rows)
    labels = jax.ShapeDtypeStruct((BATCH_SIZE,), np.int32, sharding=rows)
    return params, tx.init(params), digits.Digits(images, labels)


def shardings(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def as_model(params: Any) -> digits.MLP:
    return nnx.merge(nnx.graphdef(nnx.eval_shape(make_model)), params)


def make_step(tx: optax.GradientTransformation, mesh: Mesh) -> Any:
    def step(params: Any, opt_state: Any, batch: digits.Digits) -> tuple[Any, Any]:
        grads = jax.grad(lambda params: digits.classifier_loss(as_model(params), batch))(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    kept = shardings(abstract_arguments(tx, mesh)[:2])
    return jax.jit(step, donate_argnums=(0, 1), out_shardings=kept)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--distributed", action="store_true", help="join the cluster's other hosts")
    if parser.parse_args().distributed:
        jax.distributed.initialize()
    else:
        jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))
    print(f"Training on {mesh.size} {jax.default_backend()} devices.")

    train, held_out = digits.load()
    tx = make_optimizer()
    params = jax.jit(
        lambda: nnx.state(make_model()), out_shardings=shardings(abstract_params(mesh))
    )()
    opt_state = tx.init(params)
    step, rows = make_step(tx, mesh), NamedSharding(mesh, P("data"))

    for index in trange(STEPS, desc="training", mininterval=1, disable=jax.process_index() > 0):
        # Every host draws the same batch, and hands its own rows to its devices.
        batch = jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, rows, x.__getitem__),
            digits.batch(train, index, BATCH_SIZE),
        )
        # Simulated devices share a few threads, and can deadlock if steps queue up.
        params, opt_state = jax.block_until_ready(step(params, opt_state, batch))

    predict = jax.jit(lambda p, x: as_model(p)(x), out_shardings=NamedSharding(mesh, P()))
    for name, weights in {"live": params, "averaged": oe.ema_params(opt_state, params)}.items():
        digits.report(f"{name} weights", predict(weights, held_out.images), held_out.labels)


if __name__ == "__main__":
    main()
