"""A step over all the leaves of a state, wherever they are held."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from optax_ema._common.sharding.placing import with_dependency_on
from optax_ema._common.storage.memory import in_memory_of, is_offloaded, to_device
from optax_ema._common.storage.noise import Noise, noise_for
from optax_ema._common.types import Leaf, Path, PyTree

ByPath: TypeAlias = dict[Path, PyTree]
Step: TypeAlias = Callable[[PyTree, Noise, PyTree], PyTree]
Work: TypeAlias = Callable[[PyTree], PyTree]

# Older GPU compilers copy the arrays that go through a branch.
_GPU_BRANCHES_IN_PLACE = jax.__version_info__ >= (0, 11, 2)


@functools.partial(jax.jit, static_argnames="step")  # So an eager step is one call too.
def map_leaves(step: Step, leaves: ByPath, seed: jax.Array, shared: PyTree = None) -> ByPath:
    """`step(leaves[p], its noise, shared)` for each path."""
    return {path: step(leaf, noise_for(path, leaf, seed), shared) for path, leaf in leaves.items()}


def update_leaves(
    step: Step, held: ByPath, seed: jax.Array, inputs: ByPath, due: jax.Array | None
) -> ByPath:
    """`step(held[p], its noise, inputs[p])` in the place of each `held[p]`, unless not `due`.

    `step` sees device arrays. Leaves on the host are fetched for it one at a time, and go back.
    """
    offloaded = is_offloaded(held)

    def work(held: ByPath) -> ByPath:
        moved = ByPath()
        for path, leaf in held.items():
            if offloaded and moved:  # Or XLA would fetch them all at once, and save nothing.
                last = next(reversed(moved))
                moved[last], leaf = jax.lax.optimization_barrier((moved[last], leaf))
            noise = noise_for(path, (leaf, inputs[path]), seed)
            new = step(jax.tree.map(to_device, leaf), noise, inputs[path])
            moved[path] = jax.tree.map(in_memory_of, leaf, new)
        return moved

    def select(held: ByPath) -> ByPath:  # It moves the bytes of a step without a stride.
        return jax.tree.map(functools.partial(jnp.where, due), work(held), held)

    if due is None:
        return work(held)
    return branch_or_select(held, functools.partial(run_if, due, work), select)


def branch_or_select(held: ByPath, by_branch: Work, by_select: Work) -> PyTree:
    """Returns `by_branch(held)`, or `by_select(held)` where a branch would copy the leaves."""
    if is_offloaded(held) or _GPU_BRANCHES_IN_PLACE:
        return by_branch(held)
    return jax.lax.platform_dependent(held, cpu=by_branch, tpu=by_branch, default=by_select)


def run_if(due: jax.Array, work: Work, leaves: PyTree, *, negated: bool = False) -> PyTree:
    """`lax.cond`, also under `shard_map`, where only what `work` makes may differ by device.

    `negated` swaps the sides of the branch. The result is the same, but XLA's copies are not.
    """

    def typed_like(kept: Leaf, worked: Leaf) -> Leaf:
        if jax.typeof(kept) == jax.typeof(worked):
            return kept
        return in_memory_of(kept, with_dependency_on(to_device(kept), to_device(worked)))

    def keep(leaves: PyTree) -> PyTree:
        if jax.sharding.AxisType.Manual not in jax.sharding.get_abstract_mesh().axis_types:
            return leaves
        return jax.tree.map(typed_like, leaves, work(leaves))

    if negated:
        return jax.lax.cond(~due, keep, work, leaves)
    return jax.lax.cond(due, work, keep, leaves)
