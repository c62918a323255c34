"""One program for all the leaves of a state, so that an eager step is one call too."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._base import host
from optax_ema._base.resharding import tied_to
from optax_ema._base.trees import fingerprint
from optax_ema._base.types import Leaf, Path, PyTree

ByPath: TypeAlias = dict[Path, PyTree]
Work: TypeAlias = Callable[[ByPath], ByPath]

# Older GPU compilers copy the arrays that go through a branch.
_GPU_BRANCHES_IN_PLACE = jax.__version_info__ >= (0, 11, 2)


class LeafSeed(NamedTuple):
    """A leaf's place among the seeds of a step. Only a leaf that is rounded looks its own up."""

    seeds: jax.Array
    place: np.uint32

    def get(self) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(self.seeds, self.place, keepdims=False)


def _seeds(seed: jax.Array, leaves: ByPath) -> dict[Path, LeafSeed]:
    """seed + fingerprint(p) for each path, in one sum: a GPU would take a kernel for each."""
    seeds = seed + np.array([fingerprint(path) for path in leaves], np.uint32)
    return {path: LeafSeed(seeds, np.uint32(place)) for place, path in enumerate(leaves)}


@functools.partial(jax.jit, static_argnames=("step", "options"))
def map_leaves(
    step: Callable[..., PyTree],
    leaves: ByPath,
    seed: jax.Array,
    shared: PyTree = (),
    options: tuple[bool, ...] = (),
) -> ByPath:
    """`step(leaves[p], its seed, *shared, *options)` for each path."""
    seeds = _seeds(seed, leaves)
    return {path: step(leaf, seeds[path], *shared, *options) for path, leaf in leaves.items()}


@functools.partial(jax.jit, static_argnames=("move", "prepare", "offload"))
def move_leaves(
    move: Callable[..., PyTree],
    stored: ByPath,
    prepare: Callable[..., PyTree],
    inputs: ByPath,
    seed: jax.Array,
    shared: PyTree,
    due: jax.Array | None,
    offload: bool,
) -> ByPath:
    """`move(stored[p], prepare(*inputs[p]), its seed, shared)` for each path, if `due`.

    `prepare` runs on every call, so that XLA can share its result with the caller's own code.
    Leaves on the host stay there, and `offload` sends the others there too.
    """
    prepared = {path: prepare(*inputs[path]) for path in stored}
    seeds = _seeds(seed, stored)

    def move_leaf(path: Path, leaf: PyTree) -> PyTree:
        moved = move(jax.tree.map(host.to_device, leaf), prepared[path], seeds[path], shared)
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
        return in_turn(stored) if due is None else branch(due, in_turn, skip, stored)
    return at_once(stored) if due is None else _only_if(due, at_once, stored)


def branch(due: jax.Array, work: Work, skip: Work, leaves: ByPath) -> ByPath:
    """`lax.cond`, also under `shard_map`, where only what `work` makes may differ by device."""
    if jax.sharding.AxisType.Manual not in jax.sharding.get_abstract_mesh().axis_types:
        return jax.lax.cond(due, work, skip, leaves)

    def typed_like(kept: Leaf, worked: Leaf) -> Leaf:
        if jax.typeof(kept) == jax.typeof(worked):
            return kept
        return host.in_memory_of(kept, tied_to(host.to_device(kept), host.to_device(worked)))

    return jax.lax.cond(due, work, lambda x: jax.tree.map(typed_like, skip(x), work(x)), leaves)


def _only_if(due: jax.Array, work: Work, stored: ByPath) -> ByPath:
    def skipping(stored: ByPath) -> ByPath:
        return branch(due, work, dict, stored)

    def select(stored: ByPath) -> ByPath:  # It moves the bytes of a step without a stride.
        return jax.tree.map(functools.partial(jnp.where, due), work(stored), stored)

    if _GPU_BRANCHES_IN_PLACE:
        return skipping(stored)
    return jax.lax.platform_dependent(stored, cpu=skipping, tpu=skipping, default=select)
