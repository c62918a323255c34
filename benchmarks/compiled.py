"""Compiles the step for TPU v5e or H100, with no such device, and checks what the compiler made.

The figures are counts read from the optimized program. Nothing is run and nothing is timed.
Start it through `make check-tpu` or `make check-gpu`, which set the environment that it needs.
"""

import argparse
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

import optax_ema as oe

# A leaf's shape on each chip. The TPU would prefetch a smaller one, which reads as a copy.
SHAPE, LEAVES, STRIDE = (8192, 8192), 4, 10
PARAMETERS = LEAVES * math.prod(SHAPE)
COLLECTIVE = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?\("

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000  device_memory_size: 84929347584  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
}
"""


class Case(NamedTuple):
    """A chain, and its limits: bytes a parameter, and kernels a leaf, on an average TPU step."""

    name: str
    tx: optax.GradientTransformation
    moved: float
    kernels: float
    state: float


def cases() -> list[Case]:
    def chain(*averages: Any, **options: Any) -> optax.GradientTransformation:
        rate = oe.warmup_cosine_schedule(0.0, 1e-3, 1000, 100_000)
        decay = oe.cosine_weight_decay_schedule(0.04, 0.4, 100_000)
        optimizer = oe.nadamw(rate, weight_decay=decay, mask=oe.weight_decay_mask, **options)
        return optax.chain(optimizer, *averages)

    half = {"state_dtype": "bfloat16"}
    return [
        Case("float32", chain(oe.ema()), 36.1, 1, 12),
        Case("update_every=10", chain(oe.ema(update_every=STRIDE)), 29.3, 1.1, 12),
        Case("bfloat16 state", chain(oe.ema(**half), **half), 24.1, 1, 6),
        Case("both", chain(oe.ema(update_every=STRIDE, **half), **half), 20.9, 1.1, 6),
        Case("compensated", chain(oe.ema(compensated=True)), 44.1, 1, 16),
        Case("two averages", chain(oe.power_ema(0.05), oe.power_ema(0.10)), 48.0, 2, 16),
    ]


def compile_step(tx: optax.GradientTransformation, mesh: Mesh) -> tuple[Any, Any]:
    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    shape = (SHAPE[0] * mesh.size, SHAPE[1])
    rows, alone = NamedSharding(mesh, P("data")), make_single_device_sharding(mesh.devices[0])
    leaf = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=rows if mesh.size > 1 else alone)
    params = {f"layer{i}": {"bias" if i == 0 else "kernel": leaf} for i in range(LEAVES)}
    state = tx.init(params)
    return jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile(), state


def large_operations(program: str, elements: int) -> list[tuple[str, int, bool]]:
    """Each kernel or copy that writes a leaf: its kind, its bytes, and whether it is in a loop."""
    bodies = set(re.findall(r"body=(%[\w.-]+)", program))
    operations = []
    for entry, name, text in re.findall(
        r"^(ENTRY )?(%[\w.-]+) .*?\{\n(.*?)^\}", program, re.M | re.S
    ):
        if not entry and name not in bodies:
            continue
        lines = re.findall(r"(%[\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)", text)
        sizes = {result: leaf_bytes(shapes, elements) for result, shapes, _, _ in lines}
        for result, _, kind, operands in lines:
            free = kind in ("parameter", "tuple", "get-tuple-element", "while", "bitcast")
            if sizes[result] and not free:
                read = sum(sizes[operand] for operand in re.findall(r"%[\w.-]+", operands))
                operations.append((kind, sizes[result] + read, not entry))
    return operations


def leaf_bytes(shapes: str, elements: int) -> int:
    arrays = re.findall(r"\b(?:[a-z]+(\d+)|pred)\[([\d,]+)\]", shapes)
    leaves = (bits for bits, dims in arrays if math.prod(map(int, dims.split(","))) >= elements)
    return sum(int(bits or 8) // 8 * elements for bits in leaves)


def measure(case: Case, mesh: Mesh, tpu: bool) -> dict[str, tuple[float, float]]:
    """Each figure beside its limit."""
    compiled, state = compile_step(case.tx, mesh)
    program = compiled.as_text()
    operations = large_operations(program, math.prod(SHAPE))
    if not operations:
        sys.exit("Found no kernel in the compiled program. Has its text format changed?")
    share = {False: 1, True: 1 / STRIDE}
    moved = sum(size * share[looped] for _, size, looped in operations)
    if tpu:  # The compiler's own total has the small arrays too, but counts a loop's body once.
        skipped = sum(size * (1 - share[looped]) for _, size, looped in operations)
        moved = compiled.cost_analysis()["bytes accessed"] - skipped
    kernels = sum(share[looped] for _, _, looped in operations) / LEAVES
    held = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    return {
        "moved": (moved / PARAMETERS, case.moved if tpu else math.inf),
        "kernels": (kernels, case.kernels if tpu else math.inf),
        "state": (held / mesh.size / PARAMETERS, case.state),
        "scratch": (compiled.memory_analysis().temp_size_in_bytes / PARAMETERS, 0),
        "copies": (sum(kind.startswith("copy") for kind, _, _ in operations), 0),
        "collectives": (len(re.findall(COLLECTIVE, program)), 0),
    }


def check_example(mesh: Mesh) -> bool:
    """Compiles the whole train step of the sharded example, beside the same step under SGD."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import train_sharded

    def collectives(make_tx: Callable[[], optax.GradientTransformation]) -> int:
        tx = make_tx()
        arguments = train_sharded.abstract_arguments(tx, mesh)
        program = train_sharded.make_step(tx, mesh).lower(*arguments).compile().as_text()
        return len(re.findall(COLLECTIVE, program))

    ours, plain = collectives(train_sharded.make_optimizer), collectives(lambda: optax.sgd(0.1))
    print(f"train_sharded.py on 4 chips: {ours} collectives, and {plain} with plain SGD")
    return 0 < ours <= plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=["tpu", "gpu"])
    tpu = parser.parse_args().target == "tpu"
    if os.environ.get("JAX_PLATFORMS") != "cpu" or (tpu and "TPU_SKIP_MDS_QUERY" not in os.environ):
        parser.error("run `make check-tpu` or `make check-gpu`, which keep the compiler offline")
    jax.devices()
    if tpu:
        chips = topologies.get_topology_desc("v5e:2x2", "tpu").devices
    else:
        chips = topologies.get_topology_desc(
            "h100", "cuda", topology="1x1x1", target_config=H100
        ).devices
    meshes = [Mesh(chips[:n], "data", axis_types=(AxisType.Auto,)) for n in sorted({1, len(chips)})]

    print(f"Compiled, not run, for {'TPU v5e' if tpu else 'H100'} by jax {jax.__version__}.")
    print("Moved, state and scratch are bytes a parameter; kernels are a leaf, on an average step.")
    missed = []
    for mesh in meshes:
        for case in cases():
            figures = measure(case, mesh, tpu)
            row = "  ".join(f"{key} {value:5.2f}" for key, (value, _) in figures.items())
            print(f"{case.name:16} chips {mesh.size}  {row}", flush=True)
            # Two decimals leave room for scalars; a leaf of scratch would be 0.5 or more.
            missed += [
                f"{case.name} on {mesh.size}: {key} is {value:.3f}, over {limit}"
                for key, (value, limit) in figures.items()
                if round(value, 2) > limit
            ]
    if tpu and not check_example(meshes[-1]):
        missed.append("train_sharded.py has more collectives than under SGD")
    if missed:
        sys.exit("\n".join(["Missed:", *missed]))


if __name__ == "__main__":
    main()
