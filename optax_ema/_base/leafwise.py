"""One program for all the leaves of a state, so that an eager step is one call too."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from optax_ema._base import host
from optax_ema._base.trees import fingerprint
from optax_ema._base.types import Path, PyTree

ByPath: TypeAlias = dict[Path, PyTree]

# Older GPU compilers copy the arrays that go through a branch.
_GPU_BRANCHES_IN_PLACE = jax.__version_info__ >= (0, 11, 2)


@functools.partial(jax.jit, static_argnames=("step", "options"))
def map_leaves(
    step: Callable[..., PyTree], leaves: ByPath, shared: PyTree, options: tuple[bool, ...] = ()
) -> ByPath:
    """`step(leaves[p], shared, fingerprint(p), *options)` for each path."""
    return {path: step(leaf, shared, fingerprint(path), *options) for path, leaf in leaves.items()}


@functools.partial(jax.jit, static_argnames=("move", "prepare", "offload"))
def move_leaves(
    move: Callable[..., PyTree],
    stored: ByPath,
    prepare: Callable[..., PyTree],
    inputs: ByPath,
    shared: PyTree,
    due: jax.Array | None,
    offload: bool,
) -> ByPath:
    """`move(stored[p], prepare(*inputs[p]), shared, fingerprint(p))` for each path, if `due`.

    `prepare` runs on every call, so that XLA can share its result with the caller's own code.
    Leaves on the host stay there, and `offload` sends the others there too.
    """
    prepared = {path: prepare(*leaf) for path, leaf in inputs.items()}

    def move_leaf(path: Path, leaf: PyTree) -> PyTree:
        moved = move(jax.tree.map(host.to_device, leaf), prepared[path], shared, fingerprint(path))
        return (
            jax.tree.map(host.to_host, moved)
            if offload
            else jax.tree.map(host.in_memory_of, leaf, moved)
        )

    def at_once(stored: ByPath) -> ByPath:
        return {path: move_leaf(path, leaf) for path, leaf in stored.items()}

    def in_turn(stored: ByPath) -> ByPath:
        # Unless each leaf waits for the last, XLA fetches them all at once and saves nothing.
        moved = ByPath()
        for path, leaf in stored.items():
            if moved:
                last = next(reversed(moved))
                moved[last], leaf = jax.lax.optimization_barrier((moved[last], leaf))
            moved[path] = move_leaf(path, leaf)
        return moved

    def skip(stored: ByPath) -> ByPath:
        return jax.tree.map(host.to_host, stored) if offload else stored

    if offload or any(map(host.is_on_host, jax.tree.leaves(stored))):
        return in_turn(stored) if due is None else jax.lax.cond(due, in_turn, skip, stored)
    return at_once(stored) if due is None else _only_if(due, at_once, stored)


def _only_if(due: jax.Array, work: Callable[[ByPath], ByPath], stored: ByPath) -> ByPath:
    def branch(stored: ByPath) -> ByPath:
        return jax.lax.cond(due, work, dict, stored)

    def select(stored: ByPath) -> ByPath:  # It moves the bytes of a step without a stride.
        return jax.tree.map(functools.partial(jnp.where, due), work(stored), stored)

    if _GPU_BRANCHES_IN_PLACE:
        return branch(stored)
    return jax.lax.platform_dependent(stored, cpu=branch, tpu=branch, default=select)
