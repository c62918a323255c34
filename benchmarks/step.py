"""Times a step of NAdamW with an average beside each peer, on whatever device is present.

Each peer gets a process of its own, in which three copies of it take turns with three of optax_ema.
A ratio is the median of the peer's time over ours: above 1, optax_ema is faster.
"""

import argparse
import functools
import json
import os
import resource
import subprocess
import sys

import jax
import numpy as np
import peers
import transformer
from timing import Step, seconds, take_turns, time_and_ratio

TREES = {
    "23M": list(transformer.shapes(512, 6, 8192).values()),
    "124M": list(transformer.shapes(768, 12, 50_304).values()),  # Six copies take 15 GB.
    "1000-leaves": [(32, 32), (32,)] * 500,
}
EAGER_PEERS = ["optax_ema", "optax pair"]
EAGER_TREES = ["23M", "1000-leaves"]  # Eager steps allocate, and for 124M run out of 24 GB.


def warm(run: Step) -> float:
    """The mean of a burst of steps, once the caches and the allocator have settled on this peer."""
    settling = seconds(run) + seconds(run)
    return np.mean([seconds(run) for _ in range(5 if settling < 2 else 1)])


def cold(run: Step) -> float:
    jax.clear_caches()
    return seconds(run)


def peak_bytes(peer: str) -> int:
    if jax.default_backend() == "cpu":
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    if peer in peers.JAX_PEERS:
        return jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    return sys.modules["torch"].cuda.max_memory_allocated()


def emit(**figures: object) -> None:
    """Prints figures as soon as they are known, so that a time-out loses only the rest."""
    print(json.dumps(figures), flush=True)


def measure_compiled(shapes: peers.Shapes, peer: str) -> None:
    if "torch" in peer:
        import ema_pytorch  # noqa: F401  # Its import is no part of the step's memory.
    idle, run = peak_bytes(peer), peers.PEERS[peer](shapes)
    first = seconds(run)
    warm(run)
    emit(compile=[first, None], memory=peak_bytes(peer) - idle)
    del run
    makers = [functools.partial(make, shapes) for make in (peers.PEERS[peer], peers.ours)]
    emit(step=time_and_ratio(take_turns(makers, warm, budget=20)))
    if peer == "optax pair":  # Compiling does not depend on where a copy's arrays lie.
        emit(compile=time_and_ratio(take_turns(makers, cold, budget=0, copies=1)))


def measure_eager(shapes: peers.Shapes, peer: str) -> None:
    sides = peers.PEERS[peer], peers.ours
    makers = [functools.partial(make, shapes, jit=False) for make in sides]
    emit(eager=time_and_ratio(take_turns(makers, warm, budget=20)))


WORKERS = {"compiled": measure_compiled, "eager": measure_eager}


def row(tree: str, peer: str, limit: float) -> str:
    command = [sys.executable, __file__, "--trees", tree, "--peers", peer, "--worker"]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    output = b""
    try:
        for worker in WORKERS if peer in EAGER_PEERS and tree in EAGER_TREES else ["compiled"]:
            output += subprocess.check_output([*command, worker], timeout=limit, env=environment)
    except subprocess.TimeoutExpired as error:
        output, peer = output + (error.output or b""), f"{peer} (stopped after {limit:.0f} s)"
    figures = {k: v for line in output.splitlines() for k, v in json.loads(line).items()}

    def cell(name: str, scale: float, unit: str) -> str:
        if name not in figures:
            return "-"
        value, ratio = figures[name]
        return f"{value * scale:.1f} {unit}" + (f" ({ratio:.2f}x)" if ratio else "")

    memory = f"{figures['memory'] / 2**20:.0f} MiB" if figures else "-"
    cells = [
        peer,
        cell("step", 1e3, "ms"),
        cell("compile", 1, "s"),
        cell("eager", 1e3, "ms"),
        memory,
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", nargs="+", choices=TREES, default=["23M"])
    parser.add_argument("--peers", nargs="+", choices=[*peers.PEERS, "all"], default=["optax pair"])
    parser.add_argument("--limit", type=float, default=600, help="seconds for each peer and tree")
    parser.add_argument("--worker", choices=WORKERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return WORKERS[args.worker](TREES[args.trees[0]], args.peers[0])

    # Asked of another process, because a TPU serves only one.
    query = "import jax; print(jax.default_backend(), jax.devices()[0].device_kind, sep=',')"
    backend, kind = subprocess.check_output([sys.executable, "-c", query], text=True).split(",", 1)
    everyone = {"cpu": peers.PEERS, "gpu": peers.JAX_PEERS | peers.TORCH_PEERS}
    names = everyone.get(backend, peers.JAX_PEERS) if "all" in args.peers else args.peers
    print(f"Run on {kind.strip()}, with {os.cpu_count()} cores and jax {jax.__version__}.")
    for tree in args.trees:
        print(f"\n| {tree} | step | first call | eager step | peak memory |\n|---|---|---|---|---|")
        for peer in names:
            print(row(tree, peer, args.limit), flush=True)
    return None


if __name__ == "__main__":
    main()
