"""The time and the peak memory of making a narrow state, each way in a process of its own.

The peak is what the process gains beyond the result, which includes the compiler's own memory.
"""

import math
import multiprocessing
import resource
import sys
import time

import jax
import jax.numpy as jnp
import optax
import transformer

import optax_ema as oe

SHAPES = transformer.shapes(1024, 8, 8192)
WAYS = ("init", "init under jit", "migrate from float32", "migrate from the other format")


def peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def measure(state_dtype: str, way: str) -> str:
    params = {name: jnp.ones(shape, jnp.bfloat16) for name, shape in SHAPES.items()}
    tx = oe.low_memory(optax.adamw(1e-3), state_dtype)
    make, arguments = jax.jit(tx.init) if "jit" in way else tx.init, [params]
    if "migrate" in way:
        other = "float32" if "float32" in way else ({"int8", "bfloat16"} - {state_dtype}).pop()
        old = oe.low_memory(optax.adamw(1e-3), other).init(params)
        make, arguments = lambda *both: oe.migrate(*both).opt_state, [tx.init(params), old]
    jax.block_until_ready(arguments)
    before, start = peak(), time.perf_counter()
    state = jax.block_until_ready(make(*arguments))
    seconds, size = time.perf_counter() - start, sum(x.nbytes for x in jax.tree.leaves(state))
    leaves = (peak() - before - size) / (4 * max(map(math.prod, SHAPES.values())))
    return f"| {state_dtype} | {way} | {seconds:.1f} | {size / 1e6:.0f} | {leaves:.1f} |"


def main() -> None:
    print(f"AdamW's state for {sum(map(math.prod, SHAPES.values())) / 1e6:.0f}M parameters.\n")
    print("| Format | Made by | Seconds | Result, MB | Peak beyond it, in largest float32 leaves |")
    print("|---|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for state_dtype in ("bfloat16", "int8"):
            for way in WAYS:
                print(pool.apply(measure, (state_dtype, way)), flush=True)


if __name__ == "__main__":
    main()
