"""Compares whole steps that accumulate, clip and skip with the same steps in Optax.

`time` runs small models on the device that is present. `peak` compiles large ones for an H100,
which runs nothing, and fails if a limit is missed. Start that through `make check-gpu`.
"""

import argparse
import functools
import math
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import compiled
import convnet
import jax
import jax.numpy as jnp
import numpy as np
import optax
import timing
import transformer
import transformer_nnx
import whole_step
from flax import nnx
from training import optax_average

import optax_ema as oe

MICROBATCHES = 8
RATE = 1e-4
PEAK_LIMITS = {"float32": 21.1, "6 bytes": 8.6}  # Bytes per parameter, for the GPT on 1,024 tokens.
SKIPPING_LIMITS = {"peak": 0.1, "moved": 2.0}  # What `apply_if_finite` may add, in the same unit.

Loss = Callable[[Any, jax.Array], jax.Array]
# From the parameters, the optimizer's state and the data, to the first two and the loss.
Step = Callable[[Any, Any, jax.Array], tuple[Any, Any, jax.Array]]


class Model(NamedTuple):
    name: str
    shapes: dict[str, tuple[int, ...]]
    loss: Loss
    microbatch: jax.ShapeDtypeStruct

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


def gpt(width: int, layers: int, vocabulary: int, rows: int, length: int) -> Model:
    shapes = transformer.shapes(width, layers, vocabulary, stacked=True)
    tokens = jax.ShapeDtypeStruct((rows, length + 1), jnp.int32)
    return Model(f"GPT, {rows * length:,} tokens", shapes, transformer.scanned_loss, tokens)


def resnet(width: int, layers: int, images: int, side: int) -> Model:
    pixels = jax.ShapeDtypeStruct((images, side, side, 3), jnp.float32)
    return Model(f"ResNet, {images} images", convnet.shapes(width, layers), convnet.loss, pixels)


LARGE_MODELS = [
    gpt(2048, 24, 50_304, rows=1, length=1024),
    gpt(2048, 24, 50_304, rows=8, length=1024),
    resnet(1536, 24, images=4, side=64),
    resnet(1536, 24, images=32, side=64),
]
SMALL_MODELS = [
    gpt(256, 6, 4096, rows=2, length=64),
    gpt(256, 6, 4096, rows=16, length=64),
    resnet(96, 4, images=2, side=32),
    resnet(96, 4, images=16, side=32),
]


class Precision(NamedTuple):
    """The dtype of the weights, and the optimizer with its EMA."""

    name: str
    weights: str
    tx: optax.GradientTransformation


OPTAX_CHAIN = optax.chain(optax.adamw(RATE), optax_average())
SIX_BYTE_CHAIN = optax.chain(
    oe.low_memory(optax.adamw(RATE), "int8"), oe.ema(state_dtype="bfloat16")
)
FLOAT32 = Precision("float32", "float32", optax.chain(optax.adamw(RATE), oe.ema()))
SIX_BYTES = Precision("6 bytes", "bfloat16", SIX_BYTE_CHAIN)
OPTAX_FLOAT32 = Precision("float32", "float32", OPTAX_CHAIN)
OPTAX_BFLOAT16 = Precision("Optax's bfloat16", "bfloat16", OPTAX_CHAIN)


class Trainer(NamedTuple):
    """A way to train. If `steps_per_microbatch`, `step` is called on each micro-batch."""

    init: Callable[[Any], Any]
    step: Step
    steps_per_microbatch: bool = False


def trainer_of(tx: Any, value_and_grad: Callable[[Any, jax.Array], Any]) -> Trainer:
    def step(params: Any, state: Any, data: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, grads = value_and_grad(params, data)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return Trainer(tx.init, step)


def our_chain(precision: Precision) -> optax.GradientTransformation:
    return oe.apply_if_finite(optax.chain(oe.clip_by_global_norm(1.0), precision.tx), 5)


def weights_of(microbatches: jax.Array) -> jax.Array:
    """Counts the elements that are not 0, as a mask would, so that the weights are traced."""
    return jnp.count_nonzero(microbatches.reshape(MICROBATCHES, -1), axis=1)


def ours(model: Model, precision: Precision, skips: bool = True) -> Trainer:
    accumulated = oe.accumulated_value_and_grad(model.loss)

    def value_and_grad(params: Any, microbatches: jax.Array) -> Any:
        return accumulated(params, microbatches, weights=weights_of(microbatches))

    clipped = optax.chain(oe.clip_by_global_norm(1.0), precision.tx)
    return trainer_of(our_chain(precision) if skips else clipped, value_and_grad)


def ours_in_nnx(model: Model, precision: Precision) -> Trainer:
    """The same step of the GPT, through `nnx.scan`, `nnx.remat` and `nnx.Optimizer`."""
    accumulated = oe.nnx.accumulated_value_and_grad(transformer_nnx.loss)
    tx = our_chain(precision)

    def init(params: Any) -> nnx.Optimizer:
        return nnx.Optimizer(transformer_nnx.model_of(params), tx, wrt=nnx.Param)

    def step(params: Any, optimizer: nnx.Optimizer, microbatches: jax.Array) -> Any:
        module = transformer_nnx.model_of(params)
        loss, grads = accumulated(module, microbatches, weights=weights_of(microbatches))
        optimizer.update(module, grads)
        return transformer_nnx.params_of(module), optimizer, loss

    return Trainer(init, step)


def microbatch(model: Model, precision: Precision) -> Trainer:
    def on_one(params: Any, one: jax.Array) -> Any:
        return jax.value_and_grad(model.loss)(params, one[0])

    mean = optax.microbatching.AccumulationType.MEAN
    value_and_grad = optax.microbatch(on_one, argnums=1, microbatch_size=1, accumulator=mean)
    tx = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), precision.tx), 5)
    return trainer_of(tx, value_and_grad)


def multi_steps(model: Model, precision: Precision) -> Trainer:
    clipped = optax.chain(optax.clip_by_global_norm(1.0), precision.tx)
    tx = optax.MultiSteps(clipped, MICROBATCHES, should_skip_update_fn=optax.skip_not_finite)
    return trainer_of(tx, jax.value_and_grad(model.loss))._replace(steps_per_microbatch=True)


def peak_of(trainer: Trainer, model: Model, weights: str) -> float:
    """Returns the bytes per parameter that the H100's compiler plans for the step."""
    params = {name: jax.ShapeDtypeStruct(shape, weights) for name, shape in model.shapes.items()}
    data = model.microbatch
    if not trainer.steps_per_microbatch:
        data = jax.ShapeDtypeStruct((MICROBATCHES, *data.shape), data.dtype)
    arguments = params, jax.eval_shape(trainer.init, params), data
    return whole_step.compiled_memory(trainer.step, arguments, model.parameters).peak


def moved_by(tx: optax.GradientTransformation, weights: str) -> float:
    """Returns the bytes per parameter that the GPT's optimizer alone reads and writes."""
    model = LARGE_MODELS[0]
    trainer = trainer_of(tx, lambda params, grads: (0.0, grads))
    params = {name: jax.ShapeDtypeStruct(shape, weights) for name, shape in model.shapes.items()}
    step = jax.jit(trainer.step, in_shardings=whole_step.on_the_gpu(), donate_argnums=(0, 1))
    program = step.lower(params, jax.eval_shape(tx.init, params), params).compile().as_text()
    moved = sum(operation.size for operation in compiled.large_operations(program))
    return moved / model.parameters


def print_peaks(models: list[Model]) -> None:
    rows = [
        (ours, FLOAT32),
        (microbatch, OPTAX_FLOAT32),
        (multi_steps, OPTAX_FLOAT32),
        (ours, SIX_BYTES),
        (microbatch, OPTAX_BFLOAT16),
        (multi_steps, OPTAX_BFLOAT16),
    ]
    print(f"\n| Step | {' | '.join(model.name for model in models)} |")
    print("|---" * (len(models) + 1) + "|")
    with ThreadPoolExecutor(2) as pool:
        for make, precision in rows:
            trainers = [make(model, precision) for model in models]
            peaks = pool.map(
                functools.partial(peak_of, weights=precision.weights), trainers, models
            )
            cells = " | ".join(f"{peak:.2f}" for peak in peaks)
            print(f"| {make.__name__}, {precision.name} | {cells} |", flush=True)


def print_recipes() -> None:
    """Prints the GPT's peak for each row of the table in docs/memory.md."""
    adamw = optax.adamw(RATE)
    in_16_bits = oe.low_memory(adamw, "bfloat16")
    in_8_bits = oe.low_memory(adamw, "int8")
    half_ema = oe.ema(state_dtype="bfloat16")
    recipes = {
        ("float32", "adamw, float32 EMA"): (adamw, oe.ema()),
        ("float32", "adamw, bfloat16 EMA"): (adamw, half_ema),
        ("float32", "adamw, no EMA"): (adamw,),
        ("float32", "16 bits, bfloat16 EMA"): (in_16_bits, half_ema),
        ("float32", "8 bits, bfloat16 EMA"): (in_8_bits, half_ema),
        ("bfloat16", "16 bits, bfloat16 EMA"): (in_16_bits, half_ema),
        ("bfloat16", "8 bits, bfloat16 EMA"): (in_8_bits, half_ema),
        ("bfloat16", "Lion in 8 bits"): (oe.low_memory(optax.lion(RATE), "int8"), half_ema),
        ("bfloat16", "8 bits, no EMA"): (in_8_bits, oe.stochastic_rounding()),
        ("float32", "adamw, EMA with a stride"): (adamw, oe.ema(update_every=10)),
    }
    model = LARGE_MODELS[0]
    print(f"\n| Weights | Recipe | {model.name} |\n|---|---|---|")
    for (weights, name), chain in recipes.items():
        trainer = ours(model, Precision(name, weights, optax.chain(*chain)))
        print(f"| {weights} | {name} | {peak_of(trainer, model, weights):.2f} |", flush=True)


def check_limits(precision: Precision) -> list[str]:
    """Prints the figures that have a limit, and returns those that are over it."""
    model = LARGE_MODELS[0]
    peak = functools.partial(peak_of, model=model, weights=precision.weights)
    plain = peak(ours(model, precision))
    without_skipping = peak(ours(model, precision, skips=False))
    moved = moved_by(our_chain(precision), precision.weights)
    clipped = optax.chain(oe.clip_by_global_norm(1.0), precision.tx)
    figures = {
        "peak": (plain, PEAK_LIMITS[precision.name]),
        "peak in NNX": (peak(ours_in_nnx(model, precision)), PEAK_LIMITS[precision.name]),
        "peak that skipping adds": (plain - without_skipping, SKIPPING_LIMITS["peak"]),
        "moved that skipping adds": (
            moved - moved_by(clipped, precision.weights),
            SKIPPING_LIMITS["moved"],
        ),
    }
    missed = []
    for name, (value, limit) in figures.items():
        line = f"{precision.name}, {name}: {value:.2f}, of at most {limit}"
        print(line, flush=True)
        if round(value, 2) > limit:
            missed.append(line)
    return missed


def large_batch_of(trainer: Trainer, step: Step, model: Model, weights: str) -> timing.Step:
    """Returns a function that trains on one large batch, by the jitted `step` of `trainer`."""
    random = np.random.default_rng(0)
    params = {}
    for name, shape in model.shapes.items():
        params[name] = jnp.asarray(0.02 * random.standard_normal(shape), weights)
    state = trainer.init(params)

    shape = (MICROBATCHES, *model.microbatch.shape)
    is_text = model.microbatch.dtype == jnp.int32
    data = random.integers(1, 4096, shape) if is_text else random.standard_normal(shape)
    microbatches = jnp.asarray(data, model.microbatch.dtype)
    inputs = list(microbatches) if trainer.steps_per_microbatch else [microbatches]

    def run() -> Any:
        nonlocal params, state
        for data in inputs:
            params, state, _ = step(params, state, data)
        return params, state

    return run


def print_speeds(model: Model, precision: Precision, peers: Precision, seconds: float) -> None:
    """Prints our time, and the time of each peer over it."""
    makers = []
    for trainer in (ours(model, precision), microbatch(model, peers), multi_steps(model, peers)):
        step = jax.jit(trainer.step, donate_argnums=(0, 1))
        makers.append(functools.partial(large_batch_of, trainer, step, model, precision.weights))
    our_times, *peer_times = timing.take_turns(makers, timing.seconds, seconds)
    speeds = " | ".join(f"{np.median(times / our_times):.2f}" for times in peer_times)
    milliseconds = 1e3 * np.median(our_times)
    row = f"{model.name} | {precision.name} | {peers.name} | {milliseconds:.0f} | {speeds}"
    print(f"| {row} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=["time", "peak"])
    parser.add_argument("--seconds", type=float, default=20, help="of timing, for each row")
    parser.add_argument("--limits-only", action="store_true", help="skips the tables of peaks")
    args = parser.parse_args()

    if args.figure == "time":
        print(f"Run on {jax.devices()[0].device_kind}, with jax {jax.__version__}.\n")
        print("| Model | Ours | Peers | ms | Speed over microbatch | Speed over MultiSteps |")
        print("|---|---|---|---|---|---|")
        for model in SMALL_MODELS:
            print_speeds(model, FLOAT32, OPTAX_FLOAT32, args.seconds)
            print_speeds(model, OPTAX_BFLOAT16, OPTAX_BFLOAT16, args.seconds)
            print_speeds(model, SIX_BYTES, OPTAX_BFLOAT16, args.seconds)
        return

    whole_step.on_the_gpu()
    print(f"Bytes per parameter, compiled and not run, for H100 by jax {jax.__version__}.")
    with ThreadPoolExecutor(2) as pool:
        missed_in_float32, missed_in_6_bytes = pool.map(check_limits, (FLOAT32, SIX_BYTES))
    if not args.limits_only:
        print_peaks(LARGE_MODELS)
        print_recipes()
    if missed_in_float32 or missed_in_6_bytes:
        sys.exit("\n".join(["Missed:", *missed_in_float32, *missed_in_6_bytes]))


if __name__ == "__main__":
    main()
