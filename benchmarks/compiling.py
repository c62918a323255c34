"""Times compiling a step that rounds beside the same step in float32.

The two take turns, with nothing cached, and the ratio of their medians has a limit. Tracing is
timed apart. For the H100, start it through `make check-gpu`.
"""

import argparse
import itertools
import math
import sys
import time

import jax
import numpy as np
import transformer
from compiled import Case, adamw_in, cases, devices_for, lower, mesh_of
from jax.sharding import Mesh

import optax_ema as oe

Shapes = dict[str, tuple[int, ...]]

# The step that rounds, the same in float32, and the limits of their ratio.
STEPS = {
    "All bfloat16": (cases()["all bfloat16"], cases()["float32"], {"cpu": 4, "gpu": 5}),
    "8 bits": (
        cases()["low_memory, 8"],
        Case("AdamW", adamw_in("float32"), [oe.ema()], 36.1, 16),
        {"cpu": math.inf, "gpu": 8},
    ),
}
TREES = {
    "cpu": {"SmolLM2-135M": transformer.smollm2(30)},
    "gpu": {
        "SmolLM2-135M, 11 layers": transformer.smollm2(11),
        "A GPT of 8 layers": transformer.shapes(2048, 8, 8192),
        "The same, stacked": transformer.shapes(2048, 8, 8192, stacked=True),
    },
}


def seconds(case: Case, shapes: Shapes, mesh: Mesh) -> tuple[float, float]:
    """To trace and lower the step, and to compile it."""
    jax.clear_caches()
    start = time.perf_counter()
    lowered = lower(case, shapes, mesh)
    middle = time.perf_counter()
    lowered.compile()
    return middle - start, time.perf_counter() - middle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TREES, nargs="?", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    mesh = mesh_of(devices_for(args.target)[:1])

    print(f"\nCompiled for the {args.target.upper()} by jax {jax.__version__}, in seconds.")
    print("\n| Step | Tree | Leaves | float32 | Rounded | Ratio | Tracing each |")
    print("|---|---|---|---|---|---|---|")
    missed = []
    for step, (name, shapes) in itertools.product(STEPS, TREES[args.target].items()):
        *sides, limits = STEPS[step]
        rounds = [[seconds(case, shapes, mesh) for case in sides] for _ in range(args.rounds)]
        tracing, (rounded, full) = np.median(rounds, axis=0).T
        print(
            f"| {step} | {name} | {len(shapes)} | {full:.1f} | {rounded:.1f} | "
            f"{rounded / full:.1f} | {tracing[1]:.1f}, {tracing[0]:.1f} |",
            flush=True,
        )
        if rounded / full > limits[args.target]:
            missed.append(f"{step}, {name}: the ratio is over {limits[args.target]}")
    if missed:
        sys.exit("\n".join(["Missed:", *missed]))


if __name__ == "__main__":
    main()
