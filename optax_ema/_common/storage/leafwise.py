"""Running a step on every leaf of a state, each with its own noise, or skipping it for them all."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from optax_ema._common.sharding.placing import with_dependency_on
from optax_ema._common.storage.noise import Noise, leaf_noise
from optax_ema._common.storage.offloading import in_memory_of, is_offloaded, to_device
from optax_ema._common.storage.read_write import is_low_precision, needs_noise
from optax_ema._common.types import Leaf, Path, PyTree

# For each parameter's path, one array or a small tree of them, such as its two moments.
ByPath: TypeAlias = dict[Path, PyTree]
# Takes the arrays of one parameter, its noise, and a further input.
LeafStep: TypeAlias = Callable[[PyTree, Noise, PyTree], PyTree]
TreeFunction: TypeAlias = Callable[[PyTree], PyTree]

# Older GPU compilers copy the arrays that go through a `lax.cond`.
_GPU_BRANCHES_IN_PLACE = jax.__version_info__ >= (0, 11, 2)


@functools.partial(jax.jit, static_argnames="step")  # An eager step is then a single call too.
def map_leaves(step: LeafStep, leaves: ByPath, seed: jax.Array, shared: PyTree = None) -> ByPath:
    """Returns `step(leaves[path], noise, shared)` for each path, with the noise of that path."""
    results = {}
    for path, arrays in leaves.items():
        results[path] = step(arrays, _noise_for(path, arrays, seed), shared)
    return results


def update_leaves(
    step: LeafStep, stored: ByPath, seed: jax.Array, inputs: ByPath, due: jax.Array | None
) -> ByPath:
    """Returns `stored` with each entry replaced by `step(stored[path], noise, inputs[path])`.

    Unlike `map_leaves`, it can skip the step, and handles offloaded leaves. Those are fetched one
    parameter at a time, and their new values are sent back.

    Args:
        step: Takes device arrays, and returns a tree like `stored[path]`.
        stored: The state's arrays for each parameter.
        seed: The step's seed, from `seed_for`.
        inputs: A further input for each parameter, such as the weight that an EMA moves toward.
        due: A scalar bool. If it is False, `stored` is returned unchanged, as on the steps that an
            EMA's `update_every` skips. None means that every step is due.
    """
    offloaded = is_offloaded(stored)

    def update_all(stored: ByPath) -> ByPath:
        updated: ByPath = {}
        previous_path = None
        for path, arrays in stored.items():
            if offloaded and previous_path is not None:
                # The barrier delays this fetch until the previous parameter is done. Without it,
                # XLA would fetch all the leaves at once, and offloading would save no memory.
                pair = (updated[previous_path], arrays)
                updated[previous_path], arrays = jax.lax.optimization_barrier(pair)
            noise = _noise_for(path, (arrays, inputs[path]), seed)
            new_arrays = step(jax.tree.map(to_device, arrays), noise, inputs[path])
            updated[path] = jax.tree.map(in_memory_of, arrays, new_arrays)
            previous_path = path
        return updated

    if due is None:
        return update_all(stored)

    def by_branch(stored: ByPath) -> ByPath:
        return run_if(due, update_all, stored)

    def by_select(stored: ByPath) -> ByPath:
        # This reads and writes as many bytes on a skipped step as on one that is due.
        return jax.tree.map(functools.partial(jnp.where, due), update_all(stored), stored)

    return branch_or_select(stored, by_branch, by_select)


def _noise_for(path: Path, arrays: PyTree, seed: jax.Array) -> Noise:
    """Returns the noise for one parameter's arrays. It has no offsets if none of them needs it."""
    for leaf in jax.tree.leaves(arrays, is_leaf=is_low_precision):  # A `Coded` counts as one leaf.
        if needs_noise(leaf):
            array = jax.tree.leaves(leaf)[0]  # The leaf itself, or the codes of a `Coded`.
            return leaf_noise(path, array.shape, seed)
    return Noise(seed, {})


def branch_or_select(stored: ByPath, by_branch: TreeFunction, by_select: TreeFunction) -> PyTree:
    """Calls whichever of two equivalent functions on `stored` is cheaper on this platform.

    Args:
        stored: The state's arrays for each parameter.
        by_branch: Skips its work with `lax.cond`. This is the usual choice, and the only one for
            offloaded leaves, which `jnp.where` cannot take.
        by_select: Always does the work, and keeps or discards it with `jnp.where`. It is chosen on
            a GPU whose compiler would copy the leaves that go through a branch.
    """
    if is_offloaded(stored) or _GPU_BRANCHES_IN_PLACE:
        return by_branch(stored)
    return jax.lax.platform_dependent(stored, cpu=by_branch, tpu=by_branch, default=by_select)


def run_if(due: jax.Array, work: TreeFunction, leaves: PyTree, *, negated: bool = False) -> PyTree:
    """Returns `work(leaves)` if `due`, and else `leaves`, by a `lax.cond` that suits `shard_map`.

    Args:
        due: A scalar bool.
        work: Returns a tree like `leaves`.
        leaves: Any tree of arrays.
        negated: Whether to negate the condition and swap the two branches. The result is the same,
            but the order of the branches decides which arrays XLA copies. The start of an EMA
            needs it on a GPU.
    """

    def skip(leaves: PyTree) -> PyTree:
        if not _is_under_shard_map():
            return leaves
        # Under `shard_map`, an array's type says whether it varies by device, and both branches
        # must return the same types. The result of `work` may vary where `leaves` does not. So
        # `work` is traced here for its types alone, and XLA removes it.
        return jax.tree.map(with_type_of, leaves, work(leaves))

    if negated:
        return jax.lax.cond(~due, skip, work, leaves)
    return jax.lax.cond(due, work, skip, leaves)


def _is_under_shard_map() -> bool:
    return jax.sharding.AxisType.Manual in jax.sharding.get_abstract_mesh().axis_types


def with_type_of(value: Leaf, like: Leaf) -> Leaf:
    """Returns `value` unchanged, but typed as varying over the same devices as `like`."""
    if jax.typeof(value) == jax.typeof(like):
        return value
    retyped = with_dependency_on(to_device(value), to_device(like))
    return in_memory_of(value, retyped)
