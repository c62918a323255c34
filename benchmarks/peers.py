"""The contenders. Each takes a list of shapes, and gives a function that does one whole step."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from timing import Step

import optax_ema as oe

Shapes = list[tuple[int, ...]]
RATE, WEIGHT_DECAY, DECAY = 1e-3, 1e-2, 0.999


def random_arrays(shapes: Shapes, seed: int, convert: Callable[[np.ndarray], Any]) -> list[Any]:
    rng = np.random.default_rng(seed)
    return [convert(rng.random(shape, np.float32) - 0.5) for shape in shapes]


def jax_step(step: Callable[..., Any], init: Callable[..., Any], shapes: Shapes, jit: bool) -> Step:
    params, grads = (random_arrays(shapes, seed, jax.numpy.array) for seed in (0, 1))
    carry = [params, init(params)]
    step = jax.jit(step, donate_argnums=(0, 1)) if jit else step

    def run() -> None:
        carry[:] = jax.block_until_ready(step(*carry, grads))

    return run


def ours(
    shapes: Shapes, jit: bool = True, every: int = 1, state_dtype: Any = None, decay: Any = DECAY
) -> Step:
    tx = optax.chain(
        oe.nadamw(RATE, weight_decay=WEIGHT_DECAY, state_dtype=state_dtype),
        oe.ema(decay, update_every=every, state_dtype=state_dtype),
    )

    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax_step(step, tx.init, shapes, jit)


def optax_with(
    make_average: Callable[..., Any], move: Callable[..., Any], shapes: Shapes, jit: bool
) -> Step:
    tx = optax.nadamw(RATE, weight_decay=WEIGHT_DECAY)

    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, opt_state = tx.update(grads, state[0], params)
        params = optax.apply_updates(params, updates)
        return params, (opt_state, move(params, state[1]))

    return jax_step(step, lambda params: (tx.init(params), make_average(params)), shapes, jit)


def optax_pair(shapes: Shapes, jit: bool = True) -> Step:
    copy = functools.partial(jax.tree.map, jax.numpy.copy)
    move = functools.partial(optax.incremental_update, step_size=1 - DECAY)
    return optax_with(copy, move, shapes, jit)


def optax_nnx(shapes: Shapes, jit: bool = True) -> Step:
    from flax import nnx

    def move(params: Any, average: nnx.EMA) -> nnx.EMA:
        average.update(jax.tree.map(nnx.Param, params))
        return average

    return optax_with(lambda p: nnx.EMA(jax.tree.map(nnx.Param, p), DECAY), move, shapes, jit)


def pytorch(shapes: Shapes, foreach: bool = False, compiled: bool = False) -> Step:
    import ema_pytorch
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    params, grads = (
        random_arrays(shapes, seed, lambda x: torch.from_numpy(x).to(device)) for seed in (0, 1)
    )
    model = torch.nn.ParameterList(params)
    average = ema_pytorch.EMA(
        model, beta=DECAY, update_after_step=0, update_every=1, use_foreach=foreach
    )
    for param, grad in zip(model, grads, strict=True):
        param.grad = grad
    optimizer = torch.optim.NAdam(
        model, RATE, weight_decay=WEIGHT_DECAY, decoupled_weight_decay=True, foreach=foreach
    )
    optimize = torch.compile(optimizer.step) if compiled else optimizer.step

    def run() -> None:
        optimize()
        average.update()
        if device == "cuda":
            torch.cuda.synchronize()

    return run


def c_loop(shapes: Shapes) -> Step:
    flags = ["-O3", "-march=native", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("single_pass.c"), f"{folder}/single_pass.so"
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        step = ctypes.CDLL(library).step
    # All leaves lie end to end, so that no call overhead counts against the limit.
    size = sum(int(np.prod(shape)) for shape in shapes)
    p, g = random_arrays([(size,)] * 2, 0, np.asarray)
    arrays = [p, g, np.zeros_like(p), np.zeros_like(p), p.copy()]
    return lambda: step(ctypes.c_long(size), *(array.ctypes for array in arrays))


JAX_PEERS: dict[str, Callable[..., Step]] = {
    "optax_ema": ours,
    "optax pair": optax_pair,
    "optax + nnx.EMA": optax_nnx,
    "optax_ema, default warmup": functools.partial(ours, decay=None),
    "optax_ema, update_every=10": functools.partial(ours, every=10),
    "optax_ema, bfloat16 state": functools.partial(ours, state_dtype="bfloat16"),
}
TORCH_PEERS: dict[str, Callable[..., Step]] = {
    "torch": pytorch,
    "torch foreach": functools.partial(pytorch, foreach=True),
    "torch.compile": functools.partial(pytorch, foreach=True, compiled=True),
}
PEERS = JAX_PEERS | TORCH_PEERS | {"C loop": c_loop}
