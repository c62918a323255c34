"""Small questions about a leaf, which several stages ask."""

import jax.numpy as jnp
import numpy as np

from optax_ema._common.checks import is_traced
from optax_ema._common.dtypes import dtype_of, is_float, key_data_or_leaf
from optax_ema._common.trees import format_path
from optax_ema._common.types import Shape
from optax_ema._migrate.plan import Plan
from optax_ema._state.classes import Role
from optax_ema._state.inventory import ListedState, StateLeaf


def shape_of(leaf: StateLeaf) -> Shape:
    """Returns a leaf's shape. A PRNG key has that of its data, which a checkpoint may hold bare."""
    return np.shape(key_data_or_leaf(leaf.value))


def is_flattened(leaf: StateLeaf) -> bool:
    """Returns whether a leaf may be the one vector that `optax.flatten` makes of all parameters."""
    return bool(leaf.field) and not leaf.name and np.ndim(leaf.value) == 1


def have_compatible_dtypes(old: StateLeaf, new: StateLeaf) -> bool:
    """Returns whether both leaves hold real floats, both complex ones, or neither holds floats.

    Complex leaves do not pass between Adam and NAdam. Adam has one second moment for the real and
    the imaginary part together, and NAdam has one for each.
    """
    is_complex = _is_complex(old)
    if is_complex != _is_complex(new):
        return False
    if is_complex and is_nadam(old.state) != is_nadam(new.state):
        return False
    return is_float(old.value) == is_float(new.value)


def is_nadam(state: ListedState) -> bool:
    """Returns whether a state is that of this library's NAdam."""
    return state.kind.name.startswith("NAdam")


def has_per_leaf_counts(state: ListedState) -> bool:
    """Returns whether each parameter counts its own steps, as with `per_leaf_count=True`."""
    return bool(state.kind.with_role(Role.PER_LEAF_SCALAR))


def read_count_array(leaf: StateLeaf) -> np.ndarray:
    """Returns a count's array, or raises an error under `jit`. Under `vmap` it is no scalar."""
    if is_traced(leaf.value):
        raise TypeError(
            f"This migration depends on the count at {format_path(leaf.tree_path)}, whose value "
            "is not known under jit. Call migrate outside jit."
        )
    return np.asarray(leaf.value)


def read_count(leaf: StateLeaf) -> int:
    """Returns a count, or raises an error under `jit`. From `vmap` or `pmap`, it is the largest."""
    return int(np.max(read_count_array(leaf)))


def planned_step_count(state: ListedState, plan: Plan) -> int:
    """Returns the count that the plan gives to a new state's counter, or 0 if it gives none."""
    counter = state.leaf_with_role(Role.COUNTER)
    if counter not in plan:
        return 0
    return read_count(plan[counter].old_leaves[0])


def _is_complex(leaf: StateLeaf) -> bool:
    return jnp.issubdtype(dtype_of(leaf.value), jnp.complexfloating)
