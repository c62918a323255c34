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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import transformer
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ema as oe

STRIDE = 10
LAYOUTS = {
    # A compiler may merge the kernels of leaves of one shape, which a single layer would not show.
    "plain": transformer.shapes(2048, 8, 8192),
    "stacked": transformer.shapes(2048, 8, 8192, stacked=True),
    "untied head": transformer.shapes(2048, 8, 50_304, stacked=True)
    | {"head_kernel": (2048, 50_304)},
    "a billion": transformer.shapes(2048, 20, 8192),
}
LARGE = 2**18  # Elements. A smaller array is a bias or a scalar.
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
    """A recipe, and its limits in bytes per parameter: moved on an average TPU step, and held."""

    name: str
    optimizer: optax.GradientTransformation
    averages: list[optax.GradientTransformation]
    moved: float
    held: float
    weights: str = "float32"

    @property
    def tx(self) -> optax.GradientTransformation:
        return optax.chain(self.optimizer, *self.averages)


def nadamw(**options: Any) -> optax.GradientTransformation:
    rate = oe.warmup_cosine_schedule(0.0, 1e-3, 1000, 100_000)
    decay = oe.cosine_weight_decay_schedule(0.04, 0.4, 100_000)
    return oe.nadamw(rate, weight_decay=decay, mask=oe.weight_decay_mask, **options)


def adamw_in(state_dtype: str) -> optax.GradientTransformation:
    """With "float32" it compiles to Optax's own step, and makes a template of its state."""
    return oe.low_memory(optax.adamw(1e-3, mask=oe.weight_decay_mask), state_dtype)


def cases(tpu: bool = False) -> dict[str, Case]:
    plain, half = nadamw(), nadamw(state_dtype="bfloat16")
    cautious = nadamw(cautious_weight_decay=True)
    half_ema = oe.ema(state_dtype="bfloat16")
    half_constant = oe.ema(0.999, state_dtype="bfloat16")
    strided = oe.ema(update_every=STRIDE)
    half_strided = oe.ema(update_every=STRIDE, state_dtype="bfloat16")
    moved_in_16_bits = 18.3 if tpu else 18.04
    moved_in_8_bits = 18.3 if tpu else 18
    listed = [
        Case("float32", plain, [oe.ema()], 36.1, 16),
        Case("constant decay", plain, [oe.ema(0.999)], 36.1, 16),
        Case("debiased", plain, [oe.ema(0.999, debias=True)], 36.1, 16),
        Case("cautious decay", cautious, [oe.ema()], 36.1, 16),
        Case("primal", plain, [oe.primal_averaging(oe.ema())], 36.1, 16),
        Case("primal, stride", plain, [oe.primal_averaging(strided)], 36.1, 16),
        Case("switch", plain, [oe.switch_ema(oe.ema(0.999), 5000)], 36.1, 16),
        Case("stride", plain, [strided], 29.3, 16),
        # The branch of the first step is counted as if it too ran on one step in ten.
        Case("constant, stride", plain, [oe.ema(0.99, update_every=STRIDE)], 30.5, 16),
        Case("bfloat16 state", half, [half_ema], 24.1, 10),
        Case("bfloat16, stride", half, [half_strided], 20.9, 10),
        Case("all bfloat16", half, [half_ema], moved_in_16_bits, 8, "bfloat16"),
        Case("low_memory, 16", adamw_in("bfloat16"), [half_ema], moved_in_16_bits, 8, "bfloat16"),
        Case("low_memory, 8", adamw_in("int8"), [half_ema], moved_in_8_bits, 6, "bfloat16"),
        Case("constant, 8", adamw_in("int8"), [half_constant], moved_in_8_bits, 6, "bfloat16"),
        Case("float32 weights, 8", adamw_in("int8"), [half_ema], 26.1, 8),
        Case("compensated", plain, [oe.ema(compensated=True)], 44.1, 20),
        Case("two averages", plain, [oe.power_ema(0.05), oe.power_ema(0.10)], 48.1, 20),
        Case("two constants", plain, [oe.ema(0.99), oe.ema(0.999)], 48.1, 20),
        Case("offload", plain, [oe.ema(offload=True)], math.inf, 12),
        Case("offload, stride", plain, [oe.ema(update_every=STRIDE, offload=True)], math.inf, 12),
    ]
    return {case.name: case for case in listed}


def lower(case: Case, shapes: dict[str, Any], mesh: Mesh) -> Any:
    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = case.tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def leaf(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        columns = NamedSharding(mesh, P(*[None] * (len(shape) - 1), "data"))
        return jax.ShapeDtypeStruct(shape, jnp.dtype(case.weights), sharding=columns)

    params = {name: {name.split("_")[-1]: leaf(shape)} for name, shape in shapes.items()}
    return jax.jit(step, donate_argnums=(0, 1)).lower(params, case.tx.init(params), params)


class Operation(NamedTuple):
    """A kernel or a copy that reads or writes a large array."""

    kind: str
    size: int  # The bytes of the large arrays that it reads and writes.
    in_branch: bool


def large_operations(program: str) -> list[Operation]:
    branches = set(
        re.findall(r"%[\w.-]+", " ".join(re.findall(r"_computations?=(?:\{.*?\}|\S+)", program)))
    )
    free = ("parameter", "tuple", "get-tuple-element", "conditional", "bitcast", "opt-barrier")
    operations = []
    for entry, name, text in re.findall(
        r"^(ENTRY )?(%[\w.-]+) .*?\{\n(.*?)^\}", program, re.M | re.S
    ):
        if not entry and name not in branches:
            continue
        lines = re.findall(r"(%[\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)", text)
        sizes = {result: large_bytes(shapes) for result, shapes, _, _ in lines}
        for result, _, kind, operands in lines:
            read = sum(sizes.get(operand, 0) for operand in re.findall(r"%[\w.-]+", operands))
            if sizes[result] + read and kind not in free:
                operations.append(Operation(kind, sizes[result] + read, not entry))
    if not operations:
        sys.exit("Found no kernel in the compiled program. Has its text format changed?")
    return operations


def large_bytes(shapes: str) -> int:
    arrays = re.findall(r"\b(?:[a-z]+(\d+)|pred)\[([\d,]+)\]", shapes)
    sizes = ((int(bits or 8) // 8, math.prod(map(int, dims.split(",")))) for bits, dims in arrays)
    return sum(width * elements for width, elements in sizes if elements >= LARGE)


def measure(
    case: Case, shapes: dict[str, Any], mesh: Mesh, tpu: bool
) -> dict[str, tuple[float, float]]:
    """Each figure beside its limit."""
    sizes = [math.prod(shape) / mesh.size for shape in shapes.values()]
    parameters, offloaded = sum(sizes), "offload" in case.name
    is_in_8_bits = case.name.endswith(", 8")
    lowered = lower(case, shapes, mesh)
    compiled = lowered.compile()
    memory, program = compiled.memory_analysis(), compiled.as_text()
    gradients = jnp.dtype(case.weights).itemsize
    scratch = 1e6
    if offloaded:
        scratch = 5 * 4 * max(sizes)
    elif is_in_8_bits:  # Each row's top, old and new.
        scratch = 0.1 * parameters
    elif tpu and (case.weights == "bfloat16" or "bfloat16" in case.name):
        # Rounding takes a few megabytes, but never a matrix.
        scratch = 2 * min(size for size in sizes if size >= LARGE)
    # The rows lie across the chips, so each moment's tops take an all-reduce.
    collectives = 2 * len(sizes) * (is_in_8_bits and mesh.size > 1)
    figures = {
        "held": (memory.argument_size_in_bytes / parameters - gradients, case.held + 0.05),
        "scratch MB": (memory.temp_size_in_bytes / 1e6, scratch / 1e6),
        "loops": (len(re.findall(r" while\(", program)), 0),
        "collectives": (len(re.findall(COLLECTIVE, program)), collectives),
    }
    if offloaded:
        return figures

    if tpu:  # Otherwise prefetches into on-chip memory would count as traffic.
        compiled = lowered.compile({"xla_msa_enable": "false"})
    operations = large_operations(compiled.as_text())
    always = sum(operation.size for operation in operations if not operation.in_branch)
    when_due = sum(operation.size for operation in operations if operation.in_branch)
    if tpu:  # The compiler's own total has the small arrays too, and counts a branch once.
        always = compiled.cost_analysis()["bytes accessed"] - when_due
    # The older GPU compilers get no branch, and so no saving from a stride.
    limit = (
        case.moved
        if tpu or jax.__version_info__ >= (0, 11, 2) or "stride" not in case.name
        else 36.1
    )
    return figures | {
        "copies": (sum(operation.kind.startswith("copy") for operation in operations), 0),
        "moved": ((always + when_due / STRIDE) / parameters, limit),
        "when skipped": (always / parameters, limit),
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


def devices_for(target: str) -> list[jax.Device]:
    """The CPU itself, or stand-ins for which a program can be compiled but not run."""
    if target == "cpu":
        return jax.devices("cpu")
    if os.environ.get("JAX_PLATFORMS") != "cpu" or (
        target == "tpu" and "TPU_SKIP_MDS_QUERY" not in os.environ
    ):
        sys.exit("Run `make check-tpu` or `make check-gpu`, which keep the compiler offline.")
    jax.devices()
    if target == "tpu":
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices
    return topologies.get_topology_desc(
        "h100", "cuda", topology="1x1x1", target_config=H100
    ).devices


def mesh_of(devices: list[jax.Device]) -> Mesh:
    return Mesh(devices, "data", axis_types=(AxisType.Auto,))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=["tpu", "gpu"])
    target = parser.parse_args().target
    tpu, chips = target == "tpu", devices_for(target)
    meshes = [mesh_of(chips[:n]) for n in sorted({1, len(chips)})]

    print(f"Compiled, not run, for {'TPU v5e' if tpu else 'H100'} by jax {jax.__version__}.")
    print("Held and moved are bytes per parameter. Held is weights and state, on the device.")
    every = cases(tpu)
    # The GPU's stand-in devices have no host memory, so it cannot be told that an input is there.
    chosen = [case for case in every.values() if tpu or "offload" not in case.name]
    runs = [(case, layout, meshes[0]) for layout in ("plain", "stacked") for case in chosen]
    runs.append((every["low_memory, 8"], "untied head", meshes[0]))
    if tpu:
        runs = [(every["offload"], "a billion", meshes[0]), *runs]
        runs += [(case, "stacked", meshes[-1]) for case in chosen]
    missed = []
    results = ThreadPoolExecutor(2).map(
        lambda run: measure(run[0], LAYOUTS[run[1]], run[2], tpu), runs
    )
    for (case, layout, mesh), figures in zip(runs, results, strict=True):
        row = "  ".join(f"{key} {round(value, 2):g}" for key, (value, _) in figures.items())
        print(f"{case.name:18} {layout:11} chips {mesh.size}  {row}", flush=True)
        missed += [
            f"{case.name}, {layout}, on {mesh.size}: {key} is {value:.3f}, over {limit:.3f}"
            for key, (value, limit) in figures.items()
            if round(value, 2) > limit
        ]
    if tpu and not check_example(meshes[-1]):
        missed.append("train_sharded.py has more collectives than under SGD")
    if missed:
        sys.exit("\n".join(["Missed:", *missed]))


if __name__ == "__main__":
    main()
