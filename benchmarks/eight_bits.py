"""Compares the steps of Adam in less memory with those of float32, for ours and for the peers.

All get the same gradients, and run on the CPU. Nothing is timed. `make bench-memory` runs it.
"""

import argparse
import functools
import importlib.metadata
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from gradients import FALL, INPUTS, SHAPE, STEPS, Comparison

import optax_ema as oe

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # torchao would compile its step, for the same numbers.
os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes looks there for kernels that Adam never uses.
import bitsandbytes
import torch
import torchao.optim

Step = Callable[[np.ndarray], np.ndarray]


def with_optax(tx: optax.GradientTransformation, dtype: str = "float32") -> Step:
    state, update = tx.init(jnp.zeros(SHAPE, dtype)), jax.jit(tx.update)

    def step(gradient: np.ndarray) -> np.ndarray:
        nonlocal state
        result, state = update(jnp.asarray(gradient, dtype), state)
        return np.float32(result)

    return step


def with_torch(kind: Any) -> Step:
    param = torch.nn.Parameter(torch.zeros(SHAPE))
    optimizer = kind([param], lr=1.0, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0)

    def step(gradient: np.ndarray) -> np.ndarray:
        param.data.zero_()
        param.grad = torch.tensor(gradient)
        optimizer.step()
        return -param.detach().numpy()

    return step


ADAM = optax.scale_by_adam()
SIDES = {
    'low_memory, "bfloat16"': functools.partial(with_optax, oe.low_memory(ADAM)),
    'low_memory, "int8"': functools.partial(with_optax, oe.low_memory(ADAM, "int8")),
    "Optax in bfloat16": functools.partial(with_optax, ADAM, "bfloat16"),
    "torchao": functools.partial(with_torch, torchao.optim.AdamW8bit),
    "bitsandbytes": functools.partial(with_torch, bitsandbytes.optim.AdamW8bit),
}


def compare(name: str) -> dict[str, Comparison]:
    reference, steps = with_optax(ADAM), {side: make() for side, make in SIDES.items()}
    comparisons = {side: Comparison(INPUTS[name].watched) for side in SIDES}
    for gradient in map(INPUTS[name].gradient, range(STEPS)):
        expected = reference(gradient)
        for side, step in steps.items():
            comparisons[side].add(step(gradient), expected)
    return comparisons


def plot(comparisons: dict[str, Comparison], path: Path) -> None:
    _, axes = plt.subplots(figsize=(7.2, 3.4), layout="constrained")
    for side, style in zip(SIDES, ["-", "-", ":", "--", "-."], strict=True):
        axes.plot(comparisons[side].lengths(), style, label=side)
    axes.axvline(FALL, color="gray", linewidth=0.5)
    axes.set(xlabel="Step", ylabel="Length of Adam's step, over float32's", ylim=(0, 1.25))
    axes.set_title(f"The gradients fall tenfold at step {FALL:,}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower left")
    plt.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="a file for the lengths as the gradients fall")
    path = parser.parse_args().plot
    packages = ("jax", "optax", "torch", "torchao", "bitsandbytes")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages))
    print("Each cell has the step's length, its noise, and the largest update, beside float32's.")
    print(f"\n| Gradients | {' | '.join(SIDES)} |\n{'|---' * (len(SIDES) + 1)}|")
    for name in INPUTS:
        comparisons = compare(name)
        figures = (comparison.figures() for comparison in comparisons.values())
        cells = (f"{x.length:.2f}; {x.noise:.1%}; {x.spike:.1f}" for x in figures)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        if path and "fall" in name:
            plot(comparisons, path)


if __name__ == "__main__":
    main()
