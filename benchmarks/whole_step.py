"""Compiles whole training steps of scanned models for an H100, and checks their peak memory.

The optimizer's step alone hides faults, because XLA merges it with the backward pass. Nothing is
run or timed here. Start it through `make check-gpu`, which sets the environment that it needs.
"""

import argparse
import functools
import math
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import compiled
import jax
import jax.numpy as jnp
import optax
import transformer
from jax.sharding import NamedSharding, PartitionSpec

import optax_ema as oe

TOLERANCE = 0.1  # Bytes per parameter.
LOGGED = compiled.cases()["constant decay"]._replace(name="with ema_metrics")
OPTAX = optax.adamw(1e-3)
# The one chain that is known to need more: see "What the compilers do" in docs/internals.md.
STRIDED_PAIR = compiled.Case(
    "two, stride",
    compiled.nadamw(),
    [oe.power_ema(length, update_every=compiled.STRIDE) for length in (0.05, 0.10)],
    moved=math.inf,
    held=20,
)


class Model(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    loss: Callable[[Any, jax.Array], jax.Array]
    batch: jax.ShapeDtypeStruct


class Memory(NamedTuple):
    """In bytes per parameter. `held` is the weights and the state, and `scratch` the rest."""

    held: float
    scratch: float

    @property
    def peak(self) -> float:
        return self.held + self.scratch


def mlp_loss(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    @jax.checkpoint
    def run_layer(x: jax.Array, layer: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        hidden = jax.nn.gelu(x @ layer["up_kernel"])
        return x + hidden @ layer["down_kernel"], None

    outputs, _ = jax.lax.scan(run_layer, x.astype(params["up_kernel"].dtype), params)
    return jnp.mean(outputs.astype(jnp.float32) ** 2)


MODELS = {
    "MLP": Model(
        {"up_kernel": (24, 2048, 8192), "down_kernel": (24, 8192, 2048)},
        mlp_loss,
        jax.ShapeDtypeStruct((1024, 2048), jnp.float32),
    ),
    "GPT": Model(
        transformer.shapes(2048, 24, 50_304, stacked=True),
        transformer.scanned_loss,
        jax.ShapeDtypeStruct((1, 1025), jnp.int32),
    ),
}


@functools.cache
def memory_of(
    tx: optax.GradientTransformation, model_name: str, weights: str, logs_metrics: bool = False
) -> Memory:
    model = MODELS[model_name]

    def step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, Any]:
        loss, grads = jax.value_and_grad(model.loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        metrics = oe.ema_metrics(state, params) if logs_metrics else {}
        return params, state, (loss, metrics)

    params = {name: jax.ShapeDtypeStruct(shape, weights) for name, shape in model.shapes.items()}
    arguments = params, jax.eval_shape(tx.init, params), model.batch
    return compiled_memory(step, arguments, sum(map(math.prod, model.shapes.values())))


def compiled_memory(
    step: Callable[..., Any], arguments: tuple[Any, ...], parameters: int
) -> Memory:
    """Compiles a step for the H100, with its first two arguments donated."""
    jitted = jax.jit(step, in_shardings=on_the_gpu(), donate_argnums=(0, 1))
    analysis = jitted.lower(*arguments).compile().memory_analysis()
    not_in_place = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    scratch = analysis.temp_size_in_bytes + not_in_place
    return Memory(analysis.argument_size_in_bytes / parameters, scratch / parameters)


@functools.cache
def on_the_gpu() -> NamedSharding:
    return NamedSharding(compiled.mesh_of(compiled.devices_for("gpu")), PartitionSpec())


def compare(case: compiled.Case, model_name: str) -> tuple[str, bool]:
    """Returns a row of the table, and whether the recipe adds only its own bytes to the peak."""
    whole = memory_of(case.tx, model_name, case.weights, logs_metrics=case is LOGGED)
    alone = memory_of(case.optimizer, model_name, case.weights)
    # An optimizer can hide a copy too, so both are held to the scratch of Optax's own step.
    reference = memory_of(OPTAX, model_name, case.weights)
    row = (
        f"{case.name:18} {model_name}  peak {whole.peak:5.2f}  optimizer alone {alone.peak:5.2f}  "
        f"EMA's own {whole.held - alone.held:.2f}  scratch {whole.scratch:.2f}  "
        f"alone {alone.scratch:.2f}  optax.adamw {reference.scratch:.2f}"
    )
    tolerance = TOLERANCE
    if case is STRIDED_PAIR:  # It may hold a second copy of the largest array.
        sizes = [math.prod(shape) for shape in MODELS[model_name].shapes.values()]
        tolerance += 4 * max(sizes) / sum(sizes)
    ema_fits = whole.scratch <= min(alone.scratch, reference.scratch) + tolerance
    optimizer_fits = alone.scratch <= reference.scratch + TOLERANCE
    return row, ema_fits and optimizer_fits


def main() -> None:
    # The stand-in H100 has no host memory to offload to.
    cases = {name: case for name, case in compiled.cases().items() if "offload" not in name}
    cases |= {case.name: case for case in (LOGGED, STRIDED_PAIR)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    args = parser.parse_args()

    on_the_gpu()
    print(f"Whole steps, compiled and not run, for H100 by jax {jax.__version__}.")
    print("All figures are bytes per parameter.")
    missed = []
    with ThreadPoolExecutor(2) as pool:
        comparisons = []
        for model_name in args.models:
            for name in args.cases:
                comparisons.append(pool.submit(compare, cases[name], model_name))
        for comparison in comparisons:
            row, fits = comparison.result()
            print(row, flush=True)
            if not fits:
                missed.append(row)
    if missed:
        sys.exit("\n".join(["These need more scratch than they should:", *missed]))


if __name__ == "__main__":
    main()
