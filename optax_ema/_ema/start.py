"""An EMA starts from the weights of its first update, whatever `init` saw.

Trainers often load their weights after `init`. So `init` marks its state with a negative
`ema_decay`. A state is *fresh* while it has that mark and a count of 0. The first `update` replaces
a fresh state's values by the parameters that it is given, and clears the mark. Whatever writes
values into a state on purpose clears it too.

Two callers do not use this. `update_ema` starts from what `init` saw, as PyTorch's EMAs do.
`primal_averaging` starts anew at any count of 0, marked or not, as primal.py explains.

In effect this is `jnp.where(fresh, params, ema)`, which is `start_leaf_if`. But a jitted step
contains it on every call, so most of this module is about making it free once the EMA has started.
"""

import functools

import jax
import jax.numpy as jnp

from optax_ema._common import storage
from optax_ema._common.checks import is_traced
from optax_ema._common.dtypes import NEGATIVE_ZERO, dtype_of, is_float
from optax_ema._common.sharding.placing import copy_of, sharded_like
from optax_ema._common.storage import ByPath, Noise
from optax_ema._common.types import Leaf
from optax_ema._ema.leaf import EmaLeaf

FRESH_MARK = -1.0


def is_fresh(count: Leaf, decay: Leaf) -> Leaf:
    """Returns whether a state with this `ema_count` and `ema_decay` is fresh."""
    return (count == 0) & (decay < 0)


def without_fresh_mark(decay: Leaf) -> jax.Array:
    """Returns `ema_decay`, with 0 in the place of the mark."""
    return jnp.where(decay < 0, 0, decay)


@jax.jit  # Leaves of one shape are traced once.
def start_leaf_if(condition: jax.Array, leaf: EmaLeaf, param: Leaf) -> EmaLeaf:
    """Returns the leaf that `init` makes of `param` if `condition` holds, and else `leaf`."""
    start = copy_of(sharded_like(param, leaf.average), dtype_of(leaf.average))
    return leaf._replace(average=jnp.where(condition, start, leaf.average))


def start_if_fresh(
    fresh: jax.Array, leaves: ByPath, params: ByPath, updates: ByPath, may_skip_calls: bool
) -> tuple[ByPath, ByPath]:
    """Replaces the EMA's leaves by `params` if `fresh` is True.

    Returns:
        The leaves, and updates that the caller must use in the place of those at the same paths.
        They have the same values, but may tell XLA in which order to work.
    """
    if is_traced(fresh):
        return _start_under_jit(fresh, leaves, params, updates, may_skip_calls)
    if fresh:
        leaves = _start_by_select(fresh, leaves, params)
    return leaves, {}


@functools.partial(jax.jit, static_argnames="may_skip_calls")
def _start_under_jit(
    fresh: jax.Array, leaves: ByPath, params: ByPath, updates: ByPath, may_skip_calls: bool
) -> tuple[ByPath, ByPath]:
    """Starts by a select or by a branch, whichever costs the later steps nothing here.

                        CPU       TPU       GPU
    on every call       branch    select    select
    with a stride       branch    branch    branch, or a select before JAX 0.11.2
    offloaded           branch    branch    branch
    """

    def by_select(leaves: ByPath) -> tuple[ByPath, ByPath]:
        return _start_by_select(fresh, leaves, params), updates

    def by_branch(leaves: ByPath) -> tuple[ByPath, ByPath]:
        return _start_by_branch(fresh, leaves, params, updates)

    if may_skip_calls or storage.is_offloaded(leaves):
        # A select would read the leaves even on a skipped call, or fetch them a second time. So
        # this calls `by_branch`, except on older GPU compilers, which copy what goes through one.
        return storage.branch_or_select(leaves, by_branch, by_select)
    # An accelerator fuses the select into the step's one kernel. A CPU would copy every weight,
    # since its loop for the EMA would need both the old and the new value.
    return jax.lax.platform_dependent(leaves, cpu=by_branch, default=by_select)


def _start_by_select(fresh: jax.Array, leaves: ByPath, params: ByPath) -> ByPath:
    """Applies `start_leaf_if` to each leaf. Offloaded leaves are fetched one at a time."""

    def start_leaf(leaf: EmaLeaf, unused_noise: Noise, param: Leaf) -> EmaLeaf:
        return start_leaf_if(fresh, leaf, param)

    unused_seed = jnp.uint32(0)
    return storage.update_leaves(start_leaf, leaves, unused_seed, params, due=None)


def _start_by_branch(
    fresh: jax.Array, leaves: ByPath, params: ByPath, updates: ByPath
) -> tuple[ByPath, ByPath]:
    """Runs the select inside a `lax.cond`, and makes the updates wait for that branch.

    The branch reads the weights, which the caller then overwrites in place with the updates. If
    the updates did not depend on the branch, XLA could not see that it comes first, and would copy
    every weight. So a flag goes through the branch and comes out True on both sides, which XLA
    cannot tell, and each update is selected by that flag.
    """

    def start(leaves_and_flag: tuple[ByPath, jax.Array]) -> tuple[ByPath, jax.Array]:
        old_leaves, _ = leaves_and_flag
        return _start_by_select(fresh, old_leaves, params), jnp.array(True)

    # Under `vmap`, JAX turns a branch into a select, which it cannot do in the host's memory.
    must_start = _any_in_batch(fresh) if storage.is_offloaded(leaves) else fresh
    flag = ~must_start  # It is True if the branch is skipped, and `start` sets it otherwise.

    # `negated` writes cond(c, start, skip) as cond(~c, skip, start). A GPU's compiler copies leaves
    # that pass this branch and a stride's unless it is written so. A CPU's copies them if it is.
    branch = functools.partial(storage.run_if, must_start, start)
    swapped_branch = functools.partial(branch, negated=True)
    leaves, always_true = jax.lax.platform_dependent(
        (leaves, flag), cpu=branch, default=swapped_branch
    )

    waiting_updates = dict(updates)
    for path, update in updates.items():
        if path in leaves and is_float(update):
            waiting_updates[path] = jnp.where(always_true, update, NEGATIVE_ZERO)
    return leaves, waiting_updates


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: jax.Array) -> jax.Array:
    """Returns `flag`, or under `vmap` whether any is True, so that a branch stays a branch."""
    return flag


@_any_in_batch.def_vmap
def _any_over_axis(size: int, is_batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    is_result_batched = False
    return _any_in_batch(flags.any()), is_result_batched
