"""Makes the arrays of the migrated state from the plan.

Every leaf of the result is a copy, with the type, dtype, storage format and sharding of the fresh
leaf. Its values are the old ones or the fresh ones, but for four special cases:

1. From Adam to NAdam, `mu_product` is made from Adam's count.
2. If an EMA loses `compensated=True`, its residual, which holds what rounding left out of it, is
   first added to it.
3. If an EMA gains `debias=True` and resumes, its total weight starts at 1, so that debiasing leaves
   its value as it is.
4. Under `jit`, the power-function EMAs all keep their fresh values if any profile has changed.

From `_common/storage`: a leaf may be *quantized*, as 8-bit `codes` with their scales. `dequantized`
makes one array of it, `read` also puts that on the device in at least float32, and `store_like`
copies an array into the format and sharding of a given leaf.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._common.checks import is_traced
from optax_ema._common.dtypes import cast, clip_to_range, is_float, key_data_or_leaf
from optax_ema._common.sharding.placing import committed_sharding
from optax_ema._common.storage import dequantized, is_quantized, read, store_like
from optax_ema._common.types import Leaf, OptState, Path, PyTree
from optax_ema._migrate.plan import Plan, Transfer
from optax_ema._migrate.rearranging import rearrange
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, StateLeaf


def fill_state(new: Inventory, plan: Plan) -> OptState:
    """Returns a copy of the new tree, with the values that the plan transfers into it."""
    resumed_states = {leaf.state for leaf in plan if leaf.role is Role.COUNTER}
    # The leaves are made in the order of their old leaves, so the layers of one old stack follow
    # each other. A cache of one entry then dequantizes each stack once, and holds one at a time.
    read_old = functools.lru_cache(maxsize=1)(_read_old)

    def old_path(leaf: StateLeaf) -> Path:
        return plan[leaf].old_leaves[0].tree_path if leaf in plan else ()

    def value_for(leaf: StateLeaf) -> Leaf:
        if leaf in plan:
            return _transferred_value(leaf, plan[leaf], read_old)
        if leaf.role is Role.DEBIAS_WEIGHT and leaf.state in resumed_states:  # Case 3.
            return np.ones(np.shape(leaf.value), np.float32)
        return leaf.value

    leaves = sorted(new.leaves, key=old_path)
    values = {leaf: _copy_like(value_for(leaf), leaf.value) for leaf in leaves}
    values |= _power_emas_under_jit(plan, values)
    return new.tree.rebuild({leaf.tree_path: value for leaf, value in values.items()})


def _transferred_value(new: StateLeaf, transfer: Transfer, read_old: Callable[..., Leaf]) -> Leaf:
    """Returns the old value for a new leaf, in its shape but not yet in its format.

    Args:
        new: The new leaf.
        transfer: Its entry in the plan.
        read_old: `_read_old`, with a cache.
    """
    first = transfer.old_leaves[0]
    if first.role is Role.COUNTER and is_float(new.value):
        # Case 1. NAdam's product of momenta starts at 1 and falls to 0, and Adam's steps have
        # no part in it. It is 1 if Adam has taken no step, and otherwise 0.
        return first.value == 0

    add_residual = new.role is Role.AVERAGE and _residual_of(new) is None  # Case 2.
    if transfer.stack_axes or transfer.is_resized:
        old_leaves = transfer.old_leaves if transfer.stack_axes else [first]
        arrays = [read_old(old, add_residual=add_residual) for old in old_leaves]
        return rearrange(arrays, transfer, _as_plain_array(new.value))
    if add_residual:
        return read_old(first, add_residual=True)
    return first.value  # It may be quantized, and is then copied exactly if the format is the same.


def _read_old(leaf: StateLeaf, *, add_residual: bool) -> Leaf:
    """Returns an old leaf as one array, plus its residual if that is asked for and it has one."""
    residual = _residual_of(leaf) if add_residual else None
    if residual is None or not is_float(leaf.value):
        return _as_plain_array(leaf.value)
    value = read(leaf.value)
    return value + jnp.where(jnp.isfinite(value), read(residual.value), 0)


def _residual_of(average: StateLeaf) -> StateLeaf | None:
    return average.state.leaf_with_role(Role.RESIDUAL, average.path)


def _as_plain_array(value: Leaf) -> Leaf:
    """Returns a quantized leaf's numbers, a PRNG key's data, or any other leaf as it is."""
    return key_data_or_leaf(dequantized(value))


def _power_emas_under_jit(plan: Plan, values: dict[StateLeaf, Leaf]) -> dict[StateLeaf, Leaf]:
    """Returns the leaves of the power-function EMAs, made fresh again if any profile has changed.

    Outside `jit` it returns nothing, because there only EMAs of equal profiles have paired. Under
    `jit`, only the running program can compare them.
    """
    profile_leaves = [leaf for leaf in plan if leaf.role is Role.PROFILE]
    pairs = [(leaf.value, plan[leaf].old_leaves[0].value) for leaf in profile_leaves]
    if not any(is_traced(value) for value in jax.tree.leaves(pairs)):
        return {}
    are_equal = [jnp.equal(*cast(pair, jnp.float32)) for pair in pairs]
    all_equal = jnp.stack(are_equal).all()

    chosen = {}
    for leaf, migrated in values.items():
        if leaf.state.is_power_ema:
            fresh = leaf.value
            chosen[leaf] = store_like(jnp.where(all_equal, read(migrated), read(fresh)), fresh)
    return chosen


def _copy_like(value: Leaf, fresh: Leaf) -> Leaf:
    """Returns a copy of `value` with the type, dtype, storage format and sharding of `fresh`."""
    if is_quantized(fresh):
        quantized = store_like(_uncommitted_like(value, fresh.codes), fresh)
        return jax.tree.map(_copy_like, quantized, fresh)
    value = _as_plain_array(value)
    if is_traced(value) or is_traced(fresh):
        return store_like(value, fresh)
    if isinstance(fresh, np.ndarray):
        return np.array(clip_to_range(value, fresh.dtype), fresh.dtype)
    if not isinstance(fresh, jax.Array):  # A scalar of Python or NumPy.
        return type(fresh)(value)
    return store_like(_uncommitted_like(value, fresh), fresh)


def _uncommitted_like(value: PyTree, fresh: Leaf) -> PyTree:
    """Returns `value` with no commitment to any device, if `fresh` has none.

    JAX moves an uncommitted array to the devices of whatever it is used with. The result must stay
    free in that way, which a copy of a committed array would not, so such an array goes via NumPy.
    """
    if is_traced(fresh) or committed_sharding(fresh) is not None:
        return value

    def uncommitted(array: Leaf) -> Leaf:
        return array if committed_sharding(array) is None else np.asarray(array)

    return jax.tree.map(uncommitted, value)
