"""An EMA starts from the weights of its first update, whatever `init` saw.

Trainers often load their weights after `init`. So `init` marks its state with a negative
`ema_decay`. A state is fresh while it has that mark and a count of 0. The first `update` replaces a
fresh state's values by the parameters that it is given, and clears the mark. Whatever writes values
into a state on purpose clears it too.
"""

import functools
from typing import TypeAlias

import jax
import jax.numpy as jnp

from optax_ema._common import storage
from optax_ema._common.checks import is_traced
from optax_ema._common.dtypes import NEGATIVE_ZERO, dtype_of, is_float
from optax_ema._common.sharding.placing import copy_of, sharded_like
from optax_ema._common.storage import ByPath
from optax_ema._common.types import Leaf
from optax_ema._ema.leaves import Averaged

FRESH_MARK = -1.0

# The leaves of the state, and the updates to use from then on.
_Started: TypeAlias = tuple[ByPath, ByPath]


def is_fresh(count: Leaf, decay: Leaf) -> Leaf:
    """Returns whether a state with this `ema_count` and `ema_decay` is fresh."""
    return (count == 0) & (decay < 0)


def without_fresh_mark(decay: Leaf) -> jax.Array:
    """Returns `ema_decay`, with 0 in the place of the mark."""
    return jnp.where(decay < 0, 0, decay)


def start_if_fresh(
    fresh: jax.Array, held: ByPath, params: ByPath, updates: ByPath, strided: bool
) -> _Started:
    """Replaces the EMA's leaves by `params` if `fresh` is True.

    It also returns updates to use in the place of `updates`. They have the same values.
    """
    if not is_traced(fresh):
        return (_select(fresh, held, params) if fresh else held), {}
    return _start_in_a_program(fresh, held, params, updates, strided)


@functools.partial(jax.jit, static_argnames="strided")
def _start_in_a_program(
    fresh: jax.Array, held: ByPath, params: ByPath, updates: ByPath, strided: bool
) -> _Started:
    """Chooses the cheaper way for the platform, so that all later steps pay nothing for it."""

    def by_select(held: ByPath) -> _Started:
        return _select(fresh, held, params), updates

    def by_branch(held: ByPath) -> _Started:
        return _start_in_a_branch(fresh, held, params, updates)

    if strided or storage.is_offloaded(held):  # A select would touch leaves that the step skips.
        return storage.branch_or_select(held, by_branch, by_select)
    # An accelerator fuses the select into the step's one kernel. A CPU would copy every weight,
    # since its loop for the EMA would need both the old and the new value.
    return jax.lax.platform_dependent(held, cpu=by_branch, default=by_select)


def _start_in_a_branch(fresh: jax.Array, held: ByPath, params: ByPath, updates: ByPath) -> _Started:
    def start(carry: tuple[ByPath, jax.Array]) -> tuple[ByPath, jax.Array]:
        return _select(fresh, carry[0], params), jnp.array(True)

    # Under `vmap`, JAX turns a branch into a select, which it cannot do in the host's memory.
    any_fresh = _any_in_batch(fresh) if storage.is_offloaded(held) else fresh
    branch = functools.partial(storage.run_if, any_fresh, start)
    # A GPU's compiler copies leaves that pass this branch and a stride's, unless this one has its
    # sides swapped. A CPU's copies them if it has.
    swapped = functools.partial(branch, negated=True)
    held, always_true = jax.lax.platform_dependent((held, ~any_fresh), cpu=branch, default=swapped)

    # The branch reads the weights, which the caller then overwrites in place. Unless the updates
    # depend on the branch, XLA cannot see that it comes first, and copies every weight.
    waiting = dict(updates)
    for path, update in updates.items():
        if path in held and is_float(update):
            waiting[path] = jnp.where(always_true, update, NEGATIVE_ZERO)
    return held, waiting


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: jax.Array) -> jax.Array:
    """Returns `flag`, or under `vmap` whether any is True, so that a branch stays a branch."""
    return flag


@_any_in_batch.def_vmap
def _any_over_axis(size: int, is_batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return _any_in_batch(flags.any()), False


def _select(fresh: jax.Array, held: ByPath, params: ByPath) -> ByPath:
    """Selects `params` if `fresh`. Offloaded leaves are fetched one at a time."""

    def select_leaf(leaf: Averaged, _: storage.Noise, param: Leaf) -> Averaged:
        return started_if(fresh, leaf, param)

    return storage.update_leaves(select_leaf, held, jnp.uint32(0), params, due=None)


@jax.jit  # Leaves of one shape are traced once.
def started_if(condition: jax.Array, leaf: Averaged, param: Leaf) -> Averaged:
    """Returns the leaf that `init` makes of `param` if `condition` holds, and else `leaf`."""
    start = copy_of(sharded_like(param, leaf.average), dtype_of(leaf.average))
    return leaf._replace(average=jnp.where(condition, start, leaf.average))
