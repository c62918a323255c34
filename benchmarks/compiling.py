"""Times compiling the step all in bfloat16 beside the same step in float32.

The two take turns, with nothing cached, and the ratio of their medians has a limit. Tracing is
timed apart. For the H100, start it through `make check-gpu`.
"""

import argparse
import sys
import time

import jax
import numpy as np
import transformer
from compiled import Case, cases, devices_for, lower, mesh_of
from jax.sharding import Mesh

Shapes = dict[str, tuple[int, ...]]

LIMITS = {"cpu": 4, "gpu": 5}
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
    parser.add_argument("target", choices=LIMITS, nargs="?", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    mesh, limit = mesh_of(devices_for(args.target)[:1]), LIMITS[args.target]
    sides = cases()["float32"], cases()["all bfloat16"]

    print(f"\nCompiled for the {args.target.upper()} by jax {jax.__version__}, in seconds.")
    print("\n| Tree | Leaves | float32 | All bfloat16 | Ratio | Tracing each |")
    print("|---|---|---|---|---|---|")
    missed = []
    for name, shapes in TREES[args.target].items():
        rounds = [[seconds(case, shapes, mesh) for case in sides] for _ in range(args.rounds)]
        tracing, (full, half) = np.median(rounds, axis=0).T
        print(
            f"| {name} | {len(shapes)} | {full:.1f} | {half:.1f} | {half / full:.1f} | "
            f"{tracing[0]:.1f}, {tracing[1]:.1f} |",
            flush=True,
        )
        missed += [name] * bool(half / full > limit)
    if missed:
        sys.exit(f"The ratio is over {limit} for: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
