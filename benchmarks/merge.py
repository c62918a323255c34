"""The memory and the time of `merge`, beside those of only reading the same checkpoints.

It writes 11 GB at a time to a temporary folder. Each run has a process of its own. The times are
medians, and the memory is the most that any run took.
"""

import contextlib
import io
import json
import math
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import transformer
from safetensors.numpy import load_file, save_file

from optax_ema import _cli, posthoc
from optax_ema._cli import verbs  # noqa: F401  # An idle process has imported it too.

# Transformers of about 320M parameters, with 300 leaves and with 3,000.
MODELS = (transformer.shapes(960, 25, 35_000), transformer.shapes(320, 250, 35_000))
FORMS = {"Orbax": np.float32, "safetensors": np.float32, "float8": jnp.float8_e4m3fn}
COUNTS, ROUNDS = (2, 8), 3
SHARD = 2**26  # Bytes.


def write(folder: Path, form: str, shapes: dict[str, tuple[int, ...]]) -> None:
    rng = np.random.default_rng(0)
    params = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    for step in (0, 1):
        for array in params.values():
            array *= 1.1
        if form == "Orbax":
            ocp.PyTreeCheckpointer().save(folder / str(step), params)
        else:
            arrays = {name: x.astype(FORMS[form], copy=False) for name, x in params.items()}
            save_file(arrays, folder / f"{step}.safetensors")
    first_two = sorted(folder.iterdir())
    for step in range(2, max(COUNTS)):  # Links are as slow to read, and much quicker to write.
        first_two[0].with_stem(str(step)).symlink_to(first_two[step % 2])
    os.sync()


def only_read(folder: Path, form: str, count: int) -> None:
    for path in sorted(folder.iterdir(), key=lambda path: int(path.stem))[-count:]:
        if form == "Orbax":
            ocp.PyTreeCheckpointer().restore(path)
        elif form == "safetensors":
            load_file(path)
        else:  # The safetensors package gives NumPy no float8.
            context = ocp.v1.Context()
            context.checkpoint_layout = ocp.v1.options.CheckpointLayout.SAFETENSORS
            with context:
                ocp.v1.load(path)


def merge(folder: Path, form: str, count: int) -> None:
    posthoc.merge(folder, last=count)


def write_run(run: Path, shards: int, tensors: int) -> None:
    """Three Hugging Face checkpoints in bfloat16, with that many tensors in each shard."""
    values = np.random.default_rng(0).standard_normal((SHARD // 2 // 4096 // tensors, 4096))
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    for step in (1, 2, 3):
        (folder := run / f"checkpoint-{step}").mkdir(parents=True)
        array, weight_map = (step * values).astype(jnp.bfloat16), {}
        for index, file in enumerate(files):
            names = [f"layers.{index}.{number}.weight" for number in range(tensors)]
            save_file(dict.fromkeys(names, array), folder / file)
            weight_map |= dict.fromkeys(names, file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def merge_like(run: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        _cli.main(["merge", str(run), "--like", str(run), "--out", str(run.parent / "best")])


def measured(function: Callable[..., None], *arguments: Any) -> tuple[float, float]:
    """Its seconds, and its peak bytes above the idle process."""

    def peak() -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    jax.devices()
    idle, start = peak(), time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start, peak() - idle


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> tuple[float, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply(measured, (function, *arguments))
        pool.close()
        pool.join()
    return result


def compare_with_reading(form: str, shapes: dict[str, tuple[int, ...]]) -> None:
    size = np.dtype(FORMS[form]).itemsize * sum(map(math.prod, shapes.values()))
    with tempfile.TemporaryDirectory() as name:
        in_a_new_process(write, Path(name), form, shapes)
        for count in COUNTS:
            rounds = [
                [in_a_new_process(each, Path(name), form, count) for each in (only_read, merge)]
                for _ in range(ROUNDS)
            ]
            (reading, _), (seconds, memory) = np.transpose(rounds, (1, 2, 0))
            ratio, peak = np.median(seconds / reading), memory.max() / size
            case = f"{count} of {size / 1e9:.2f} GB, {form} | {len(shapes):,}"
            print(f"| {case} | {np.median(seconds):.1f} s | {ratio:.2f} | {peak:.2f} |", flush=True)


def measure_like(shards: int, tensors: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        in_a_new_process(write_run, Path(name) / "run", shards, tensors)
        seconds, memory = in_a_new_process(merge_like, Path(name) / "run")
    print(f"| {shards} | {tensors} | {seconds:.1f} s | {memory / SHARD:.2f} |", flush=True)


def main(forms: list[str]) -> None:
    print(f"\n| Shards of {SHARD / 1e6:.0f} MB | Tensors in each | `merge --like` | Memory |")
    print("|---|---|---|---|")
    for tensors in (1, 16):
        for shards in (4, 40):
            measure_like(shards, tensors)
    print("\n| Checkpoints | Leaves | `merge` | Over reading | Memory |\n|---|---|---|---|---|")
    for form in forms or FORMS:
        for shapes in MODELS:
            compare_with_reading(form, shapes)


if __name__ == "__main__":
    main(sys.argv[1:])
