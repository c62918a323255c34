"""Keeping a leaf's arrays in the CPU's cache from one loop to the next.

XLA's CPU back end makes four loops for each leaf (two moments, the parameter, the average) and runs
them breadth first, so each one fetches its arrays from memory again. If later leaves' moments have
to wait for this leaf's, its other two loops find their arrays still in the cache.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from optax_ema._base.trees import fingerprint
from optax_ema._base.types import Path, PyTree

_LARGE = 2**18  # Elements. A smaller leaf cannot keep the cores busy on its own.


@functools.partial(jax.jit, static_argnames=("step", "options"))
def leaf_by_leaf(
    step: Callable[..., PyTree],
    leaves: dict[Path, PyTree],
    paced: PyTree,
    shared: PyTree,
    options: tuple[bool, ...],
) -> dict[Path, PyTree]:
    """`step(leaf, paced, shared, fingerprint(path), *options)` for each leaf, in one program.

    A result starts with two arrays, the second never negative. On CPU, later leaves get the scalars
    in `paced` only once both are ready.
    """
    results, delayed = {}, paced
    for path, leaf in leaves.items():
        results[path] = first, second, *_ = step(leaf, delayed, shared, fingerprint(path), *options)
        if _is_worth_waiting_for(second):
            delayed = jax.tree.map(_one_after(first, second).__mul__, paced)
    return results


def _is_worth_waiting_for(array: jax.Array) -> bool:
    # On several devices, reading one element would take a collective.
    alone = jax.device_count() == 1 and jax.typeof(array).sharding.mesh.empty
    return alone and array.size >= _LARGE and jnp.issubdtype(array.dtype, jnp.floating)


def _one_after(array: jax.Array, non_negative: jax.Array) -> jax.Array:
    """Exactly 1, which on CPU is not ready before the two arrays are."""

    def wait() -> jax.Array:
        first = (0,) * array.ndim
        never = (non_negative[first] < 0) & (array[first] < 0)  # XLA cannot know that.
        return 1 / jnp.where(never, 2.0, 1.0)  # A division is not copied into the loops.

    return jax.lax.platform_dependent(cpu=wait, default=lambda: jnp.asarray(1.0))
