"""Times each choice of average and precision, alone and inside a whole training step.

All choices run in one process on whatever device is present, with a model sized for it. Copies of
each take turns with copies of the first row, and the ratio is the median of its time over theirs.
"""

import argparse
import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import timing
import transformer

import optax_ema as oe

STRIDE, RATE, DECAY = 10, 1e-4, 0.999
Shapes = dict[str, tuple[int, ...]]


class Choice(NamedTuple):
    tx: optax.GradientTransformation
    weights: str = "float32"
    apart: optax.GradientTransformation | None = None  # An average in a jitted call of its own.


def optax_average() -> optax.GradientTransformation:
    def update(updates: Any, average: Any, params: Any) -> tuple[Any, Any]:
        new = optax.apply_updates(params, updates)
        return updates, optax.incremental_update(new, average, 1 - DECAY)

    return optax.GradientTransformation(functools.partial(jax.tree.map, jnp.copy), update)


def choices() -> dict[str, Choice]:
    full, half = oe.nadamw(RATE), oe.nadamw(RATE, state_dtype="bfloat16")
    average = functools.partial(oe.ema, DECAY)
    half_average = average(state_dtype="bfloat16")
    adamw = optax.adamw(RATE)
    return {
        "ema": Choice(optax.chain(full, average())),
        "optax": Choice(optax.chain(optax.nadamw(RATE), optax_average())),
        "no average": Choice(full),
        "stride": Choice(optax.chain(full, average(update_every=STRIDE))),
        "primal": Choice(optax.chain(full, oe.primal_averaging(average()))),
        "bfloat16 state": Choice(optax.chain(half, half_average)),
        "all bfloat16": Choice(optax.chain(half, half_average), "bfloat16"),
        "optax adamw": Choice(optax.chain(adamw, optax_average())),
        "low_memory, 16": Choice(optax.chain(oe.low_memory(adamw), half_average), "bfloat16"),
        "low_memory, 8": Choice(
            optax.chain(oe.low_memory(adamw, "int8"), half_average), "bfloat16"
        ),
        "offload": Choice(optax.chain(full, average(offload=True))),
        "offload, stride": Choice(optax.chain(full, average(update_every=STRIDE, offload=True))),
        "offload, apart": Choice(full, apart=average(offload=True)),
    }


def start(choice: Choice, shapes: Shapes, tokens: jax.Array | None) -> tuple[Any, Any, Any]:
    """The step's arguments. Without tokens, its data are the gradients themselves."""
    key, dtype = jax.random.key(0), jnp.dtype(choice.weights)
    params = {name: 0.02 * jax.random.normal(key, shape, dtype) for name, shape in shapes.items()}
    params = jax.device_put(params, jax.devices()[0])
    data = jax.tree.map(jnp.copy, params) if tokens is None else tokens
    return params, choice.tx.init(params), data


def lower(choice: Choice, shapes: Shapes, tokens: jax.Array | None) -> jax.stages.Lowered:
    def step(params: Any, state: Any, data: Any) -> tuple[Any, Any]:
        grads = data if tokens is None else jax.grad(transformer.loss)(params, data)
        updates, state = choice.tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1)).lower(*start(choice, shapes, tokens))


def stride_of_steps(
    choice: Choice, step: jax.stages.Compiled, shapes: Shapes, tokens: jax.Array | None
) -> timing.Step:
    params, state, data = start(choice, shapes, tokens)
    average = choice.apart and choice.apart.init(params)
    advance = jax.jit(functools.partial(oe.update_ema, choice.apart), donate_argnums=0)

    def run() -> Any:
        nonlocal params, state, average
        for _ in range(STRIDE):
            params, state = step(params, state, data)
        if choice.apart:
            average = advance(average, params)
        return params, state, average

    return run


def table(
    title: str, shapes: Shapes, tokens: jax.Array | None, rows: dict[str, Choice], budget: float
) -> None:
    parameters = sum(map(math.prod, shapes.values()))
    print(f"\n| {title}, {parameters / 1e6:,.0f}M parameters | ms | Ratio | Peak bytes each |")
    print("|---|---|---|---|")
    with ThreadPoolExecutor() as pool:
        lowered = (lower(choice, shapes, tokens) for choice in rows.values())
        steps = list(pool.map(jax.stages.Lowered.compile, lowered))
    makers = [
        functools.partial(stride_of_steps, choice, step, shapes, tokens)
        for choice, step in zip(rows.values(), steps, strict=True)
    ]
    # An accelerator gets a model so large that it has room for only one copy of each side.
    copies = timing.COPIES if jax.default_backend() == "cpu" else 1
    for name, step, make in zip(rows, steps, makers, strict=True):
        times = timing.take_turns([make, makers[0]], timing.seconds, budget, copies)
        seconds, ratio = timing.time_and_ratio(times / STRIDE)
        memory = step.memory_analysis()
        peak = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / parameters
        print(f"| {name} | {1e3 * seconds:.1f} | {ratio:.2f} | {peak:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--choices", nargs="+", choices=choices(), default=list(choices()))
    parser.add_argument("--only", choices=["alone", "whole"])
    parser.add_argument("--seconds", type=float, default=20, help="of timing, for each row")
    args = parser.parse_args()
    rows = {name: choices()[name] for name in args.choices}
    cpu = jax.default_backend() == "cpu"
    print(f"Run on {jax.devices()[0].device_kind}, with jax {jax.__version__}.")
    if args.only != "whole":
        shapes = transformer.shapes(512, 6, 8192) if cpu else transformer.shapes(2048, 24, 50_304)
        table("The optimizer alone", shapes, None, rows, args.seconds)
    if args.only != "alone":
        shapes = transformer.shapes(256, 2, 8192) if cpu else transformer.shapes(1024, 12, 50_304)
        tokens = jax.random.randint(jax.random.key(1), (2, 65) if cpu else (16, 1025), 0, 8192)
        table("A whole training step", shapes, tokens, rows, args.seconds)


if __name__ == "__main__":
    main()
