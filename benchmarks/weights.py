"""`load_weights` and `save_like`, beside a plain loop over safetensors and Orbax's own loader.

The model is a scanned Llama in float32, sharded over four CPU devices, and its folder is bfloat16.
Each run has a process of its own, which has imported all that it needs. The times are medians, and
the memory is the most that any run took. It needs Linux, and 5 GB of disk.
"""

import argparse
import ctypes
import functools
import json
import math
import multiprocessing
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import tqdm  # noqa: F401
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors import safe_open
from safetensors.numpy import save_file

import optax_ema as oe
from optax_ema._io.huggingface import export  # noqa: F401

Shapes = dict[str, tuple[int, ...]]
INDEX, SHARDS, ROUNDS = "model.safetensors.index.json", 13, 3


def llama(width: int, hidden: int, layers: int, vocabulary: int) -> Shapes:
    kernels = {f"self_attn/{name}_proj": (width, width) for name in "qkvo"}
    kernels |= {f"mlp/{name}_proj": (width, hidden) for name in ("gate", "up")}
    kernels["mlp/down_proj"] = (hidden, width)
    layer = {f"{name}/kernel": shape for name, shape in kernels.items()}
    layer |= {f"{name}_layernorm/scale": (width,) for name in ("input", "post_attention")}
    stacks = {f"layers/{name}": (layers, *shape) for name, shape in layer.items()}
    return {"embed_tokens/embedding": (vocabulary, width), "norm/scale": (width,)} | stacks


MODELS = {"0.5 GB": llama(768, 2048, 17, 8192), "5 GB": llama(2048, 5504, 24, 32_000)}


def small_tensors(count: int, is_stacked: bool) -> Shapes:
    if is_stacked:
        return {f"layers/part{i}/kernel": (count // 10, 8, 4) for i in range(10)}
    return {f"part{i}/kernel": (8, 4) for i in range(count)}


def tensors_of(shapes: Shapes) -> dict[str, tuple[str, Any]]:
    """Each tensor's leaf, and its index in that."""
    found = {}
    for path, shape in shapes.items():
        name = f"{path.rpartition('/')[0].replace('/', '.')}.weight"
        for i in range(shape[0]) if path.startswith("layers/") else [...]:
            found[name.replace("layers.", f"layers.{i}.")] = path, i
    return dict(sorted(found.items()))


def swapped(path: str, array: Any) -> Any:
    return array.T if path.endswith("kernel") else array


def sharded(shapes: Shapes) -> dict[str, jax.ShapeDtypeStruct]:
    mesh = Mesh(jax.devices(), "x")

    def leaf(path: str, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        spec = PartitionSpec(*[None] * path.startswith("layers/"), "x")
        return jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, spec))

    return {path: leaf(path, shape) for path, shape in shapes.items()}


def write_base(base: Path, shapes: Shapes) -> None:
    limit = 2 * sum(map(math.prod, shapes.values())) // SHARDS
    noise = np.random.default_rng(0).standard_normal(2**20 + 1).astype(jnp.bfloat16)
    shards, size = [{}], 0
    for name, (path, index) in tensors_of(shapes).items():
        shape = swapped(path, np.broadcast_to(0, shapes[path])[index]).shape
        if (size := size + 2 * math.prod(shape)) > limit:
            shards, size = [*shards, {}], 2 * math.prod(shape)
        shards[-1][name] = shape
    base.mkdir()
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        arrays = {n: np.resize(noise[: math.prod(shape)], shape) for n, shape in shard.items()}
        save_file(arrays, base / file)
        weight_map |= dict.fromkeys(shard, file)
    (base / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def load_ours(base: Path, shapes: Shapes) -> Any:
    return oe.pytorch.load_weights(sharded(shapes), base)


def load_by_loop(base: Path, shapes: Shapes) -> Any:
    files, params = json.loads((base / INDEX).read_text())["weight_map"], {}
    for path, leaf in sharded(shapes).items():
        array = np.empty(leaf.shape, leaf.dtype)
        for name, (_, index) in tensors_of({path: leaf.shape}).items():
            with safe_open(base / files[name], "numpy") as file:
                array[index] = swapped(path, file.get_tensor(name))
        params[path] = jax.device_put(array, leaf.sharding).block_until_ready()
    return params


def load_by_orbax(base: Path, shapes: Shapes) -> Any:
    """Orbax gives the tensors in their shards, which JAX then transposes, stacks and widens."""
    wanted, params, leaves = {}, {}, sharded(shapes)
    for name, (path, index) in tensors_of(shapes).items():
        shape = swapped(path, np.broadcast_to(0, shapes[path])[index]).shape
        spec = PartitionSpec(*[None] * path.endswith("kernel"), "x")
        sharding = NamedSharding(leaves[path].sharding.mesh, spec)
        wanted[name] = jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding)
    context = ocp.v1.Context()
    context.checkpoint_layout = ocp.v1.options.CheckpointLayout.SAFETENSORS
    with context:
        arrays = ocp.v1.load(base, abstract_state=wanted)

    def join(path: str, layers: list[jax.Array]) -> jax.Array:
        return jnp.stack([swapped(path, x) for x in layers]).reshape(shapes[path]).astype(float)

    for path, leaf in leaves.items():
        layers = sorted(tensors_of({path: leaf.shape}).items(), key=lambda item: item[1])
        joined = jax.jit(functools.partial(join, path), out_shardings=leaf.sharding)
        params[path] = joined([arrays.pop(name) for name, _ in layers]).block_until_ready()
    return params


def ship_ours(base: Path, params: Any) -> None:
    oe.pytorch.save_like(base.parent / "out", params, like=base)


def ship_by_loop(base: Path, params: Any) -> None:
    """It rounds to nearest, and checks nothing."""
    files = json.loads((base / INDEX).read_text())["weight_map"]
    places = tensors_of({path: leaf.shape for path, leaf in params.items()})
    (out := base.parent / "out").mkdir()
    for file in dict.fromkeys(files.values()):
        arrays = {}
        for name in (name for name in files if files[name] == file):
            path, index = places[name]
            tensor = swapped(path, np.asarray(params[path][index]))
            arrays[name] = tensor.astype(jnp.bfloat16, order="C")
        save_file(arrays, out / file)


def memory(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measured(job: Callable[..., Any], base: Path, shapes: Shapes, *host: Any) -> tuple[float, int]:
    """Its seconds, and its peak bytes above what the process held before."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if host else 4)
    if host:
        address, index = host
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
        jax.distributed.initialize(address, 2, index, **options)
    jnp.zeros(()).block_until_ready()
    argument = shapes
    if job in (ship_ours, ship_by_loop):  # The trained weights lie between bfloat16's values.
        params = load_ours(base, shapes)
        argument = {path: (params.pop(path) * 1.001).block_until_ready() for path in shapes}
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
    before, start = memory("VmRSS"), time.perf_counter()
    jax.block_until_ready(job(base, argument))
    result = time.perf_counter() - start, memory("VmHWM") - before
    jax.distributed.shutdown()
    return result


def in_new_processes(
    job: Callable[..., Any], base: Path, shapes: Shapes, count: int = 1
) -> np.ndarray:
    """The larger of their figures."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    hosts = [(address, index) for index in range(count)] if count > 1 else [()]
    with multiprocessing.get_context("spawn").Pool(count) as pool:
        results = pool.starmap(measured, [(job, base, shapes, *host) for host in hosts], 1)
        pool.close()
        pool.join()
    shutil.rmtree(base.parent / "out", ignore_errors=True)
    return np.max(results, axis=0)


def compare(title: str, shapes: Shapes, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        write_base(base := Path(name) / "base", shapes)
        sizes = [file.stat().st_size for file in base.glob("*.safetensors")]
        print(
            f"\n| {title}, {len(sizes)} shards | Time | Over the loop | Peak |\n|---|---|---|---|"
        )
        for unit, size, jobs in (
            ("models", 2 * sum(sizes), [load_by_loop, load_ours, load_by_orbax]),
            ("shards", max(sizes), [ship_by_loop, ship_ours]),
        ):
            runs = [[in_new_processes(job, base, shapes) for job in jobs] for _ in range(rounds)]
            times, peaks = np.transpose(runs)
            for job, own, peak in zip(jobs, times, peaks.max(axis=1), strict=True):
                cells = f"{np.median(own):.1f} s | {np.median(own / times[0]):.2f}"
                print(f"| {job.__name__} | {cells} | {peak / size:.2f} {unit} |", flush=True)
            seconds, peak = in_new_processes(jobs[1], base, shapes, count=2)
            cells = f"{seconds:.1f} s | | {peak / size:.2f} {unit} in either"
            print(f"| {jobs[1].__name__}, two processes | {cells} |", flush=True)


def scale(rounds: int) -> None:
    print("\n| Small tensors | 2,000 | 20,000 | Ratio |\n|---|---|---|---|")
    for is_stacked in (False, True):
        with tempfile.TemporaryDirectory() as name:
            cases = [(Path(name) / f"{n}", small_tensors(n, is_stacked)) for n in (2000, 20_000)]
            for case in cases:
                write_base(*case)
            for job in (load_ours, ship_ours):
                runs = [[in_new_processes(job, *case)[0] for case in cases] for _ in range(rounds)]
                few, many = np.transpose(runs)
                cells = f"{np.median(few):.2f} s | {np.median(many):.2f} s"
                title = job.__name__ + ", stacked" * is_stacked
                print(f"| {title} | {cells} | {np.median(many / few):.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*MODELS, "small tensors"])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    args = parser.parse_args()
    for title, shapes in MODELS.items():
        if args.only in (None, title):
            compare(title, shapes, args.rounds)
    if args.only in (None, "small tensors"):
        scale(args.rounds)


if __name__ == "__main__":
    main()
