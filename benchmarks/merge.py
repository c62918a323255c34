"""The memory and the time of `merge` on checkpoints of 1 GB, beside those of only reading them.

It writes 20 GB at a time to a temporary folder. Each run has a process of its own. The times are
medians, and the memory is the most that any run took.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import transformer
from safetensors import safe_open
from safetensors.numpy import save_file

import optax_ema as oe

SHAPES, MOST = transformer.shapes(1024, 17, 35_000), 20
ROUNDS = {2: 7, MOST: 3}  # For each number of checkpoints.
SIZE = 4 * sum(int(np.prod(shape)) for shape in SHAPES.values())


def write(folder: Path, form: str) -> None:
    rng = np.random.default_rng(0)
    params = {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    for step in range(MOST):
        for array in params.values():
            array *= 1.01
        if form == "Orbax":
            ocp.PyTreeCheckpointer().save(folder / str(step), params)
        else:
            save_file(params, folder / f"{step}.safetensors")


def only_read(folder: Path, count: int) -> None:
    for path in sorted(folder.iterdir(), key=lambda path: int(path.stem))[-count:]:
        if path.is_dir():
            ocp.PyTreeCheckpointer().restore(path)
        else:
            with safe_open(path, "numpy") as file:
                dict(zip(SHAPES, map(file.get_tensor, SHAPES), strict=True))


def merge(folder: Path, count: int) -> None:
    oe.posthoc.merge(folder, last=count)


def measured(function: Callable[..., None], *arguments: Any) -> tuple[float, float]:
    """Its seconds, and its peak bytes above the idle process."""

    def peak() -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    jax.devices(), oe.posthoc
    idle, start = peak(), time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start, peak() - idle


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> tuple[float, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply(measured, (function, *arguments))
        pool.close()
        pool.join()
    return result


def main() -> None:
    print(f"\n| Checkpoints of {SIZE / 1e9:.2f} GB | `merge` | Over reading | Memory |")
    print("|---|---|---|---|")
    for form in ("Orbax", "safetensors"):
        with tempfile.TemporaryDirectory() as name:
            in_a_new_process(write, Path(name), form)
            for count in ROUNDS:
                in_a_new_process(only_read, Path(name), count)  # Both then find the same cache.
                rounds = [
                    [in_a_new_process(each, Path(name), count) for each in (only_read, merge)]
                    for _ in range(ROUNDS[count])
                ]
                (reading, _), (seconds, memory) = np.transpose(rounds, (1, 2, 0))
                ratio, peak = np.median(seconds / reading), memory.max() / SIZE
                cells = f"{np.median(seconds):.1f} s | {ratio:.2f} | {peak:.2f}"
                print(f"| {count}, {form} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
