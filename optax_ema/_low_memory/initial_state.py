"""The `init` of `low_memory`.

It runs the inner optimizer's `init` and converts the moments within one jitted program, so that the
float32 moments never exist in memory.
"""

from collections.abc import Container, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Sharding

from optax_ema._common import storage
from optax_ema._common.dtypes import is_real_float
from optax_ema._common.masks import selected_leaves
from optax_ema._common.sharding.annotations import replicated_along
from optax_ema._common.sharding.placing import (
    committed_sharding,
    scalar_factory,
    sharded_like,
    with_dependency_on,
)
from optax_ema._common.storage import Coded
from optax_ema._common.trees import Leaves, is_numeric
from optax_ema._common.types import Leaf, OptState, Params, Path, PyTree
from optax_ema._common.variables import value_of
from optax_ema._low_memory import checks
from optax_ema._low_memory.moments import LowMemoryOptions, find_moments
from optax_ema._low_memory.step import upcast
from optax_ema._state.classes import LowMemoryState
from optax_ema._state.inventory import Inventory, StateLeaf


def init(
    tx: optax.GradientTransformation, options: LowMemoryOptions, params: Params
) -> LowMemoryState:
    """Returns the initial state of `tx`, with its moments in the format that `options` asks for.

    If `params` has `ShapeDtypeStruct`s, so has the result. It is then a template, with shardings,
    that a checkpoint can be restored into.
    """
    selected_paths = selected_leaves(options.mask, params)
    param_leaves = Leaves(jax.tree.map(value_of, params))
    # Only these can be arguments of `jit`. An Equinox model also holds functions.
    arrays = {path: leaf for path, leaf in param_leaves.items() if is_numeric(leaf)}

    def make_state(values: list[Leaf]) -> LowMemoryState:
        traced_params = {}
        for path, value in zip(arrays, values, strict=True):
            traced_params[path] = jnp.asarray(storage.to_device(value))
        inner_state = tx.init(upcast(param_leaves.rebuild(traced_params)))
        return _convert_state(inner_state, traced_params, options, selected_paths)

    values = list(arrays.values())
    if any(isinstance(value, jax.ShapeDtypeStruct) for value in values):
        template = jax.eval_shape(make_state, values)
        return _add_shardings(template, arrays)
    # A parameter whose values are not used still says which devices the state belongs on.
    return jax.jit(make_state, keep_unused=True)(values)


def _convert_state(
    inner_state: OptState,
    params: Mapping[Path, Leaf],
    options: LowMemoryOptions,
    selected_paths: Container[Path],
) -> LowMemoryState:
    """Checks the inner optimizer's initial state, and converts its moments to their stored format.

    Args:
        inner_state: What the inner optimizer's `init` has returned.
        params: The traced parameters.
        options: The arguments of `low_memory`.
        selected_paths: The parameters for which `mask` is True.
    """
    inventory = Inventory(LowMemoryState(jnp.zeros((), jnp.int32), inner_state))
    moments = find_moments(inventory, options.fields)
    checks.check_nesting(inventory)
    checks.check_not_already_rounded(moments, inventory.tree)
    if params:  # optax.tree_map_params calls `init` on a placeholder without leaves.
        checks.check_fields_exist(inventory, options.fields)
    if options.mask is not None:
        checks.check_maskable(moments, params)
    if options.format.is_low_precision and not moments:
        checks.warn_of_no_saving(inventory, params.values())

    stored = {}
    for leaf in inventory.leaves:
        value = _sharded_like_parameter(leaf, params)
        if leaf not in moments:
            stored[leaf.tree_path] = value
        elif options.mask is None or leaf.path in selected_paths:
            stored[leaf.tree_path] = options.format.store_initial(value, is_signed=moments[leaf])
        else:  # A moment that is masked out is stored in float32 or wider.
            stored[leaf.tree_path] = storage.read(value)

    state = inventory.tree.rebuild(stored)
    checks.check_tolerates_rounding(Inventory(state), params)
    return state


def _parameter_of(leaf: StateLeaf, params: Mapping[Path, Leaf]) -> Leaf | None:
    """Returns the parameter whose sharding a leaf of the state should have, if there is one.

    There is none for a step count, or for a leaf of another shape, such as Adafactor's factors.
    """
    param = params.get(leaf.path)
    if param is None or not leaf.is_per_parameter:
        return None
    if np.shape(param) != np.shape(leaf.value):
        return None
    if is_real_float(leaf.value) != is_real_float(param):
        return None
    return param


def _sharded_like_parameter(leaf: StateLeaf, params: Mapping[Path, Leaf]) -> Leaf:
    """Returns a leaf's value under `jit`, sharded like its parameter if it has one."""
    param = _parameter_of(leaf, params)
    if param is None:
        return leaf.value
    value = sharded_like(leaf.value, param)  # This covers the explicit axes of a mesh.
    # Over automatic axes, XLA shards zeros like the parameter only if they seem to depend on it.
    return with_dependency_on(value, param)


def _add_shardings(template: LowMemoryState, params: Mapping[Path, Leaf]) -> LowMemoryState:
    """Gives each `ShapeDtypeStruct` of a state its parameter's sharding, or else replicates it."""
    inventory = Inventory(template)
    make_replicated_scalar = scalar_factory(params.values())
    replicated = make_replicated_scalar(0, jnp.int32).sharding

    sharded = {}
    for leaf in inventory.leaves:
        param = _parameter_of(leaf, params)
        sharding = replicated if param is None else committed_sharding(param)
        sharded[leaf.tree_path] = _with_sharding(leaf.value, sharding)
    return inventory.tree.rebuild(sharded)


def _with_sharding(template: PyTree, sharding: Sharding | None) -> PyTree:
    """Returns a `ShapeDtypeStruct`, or a `Coded` of two, with this sharding."""
    if isinstance(template, Coded):
        # The row scales have length 1 along the row, so they cannot be split there.
        scale_sharding = replicated_along(sharding, template.row_axes)
        codes = _with_sharding(template.codes, sharding)
        row_scale = _with_sharding(template.top, scale_sharding)
        return Coded(codes, row_scale)
    return jax.ShapeDtypeStruct(
        template.shape, template.dtype, sharding=sharding, weak_type=template.weak_type
    )
