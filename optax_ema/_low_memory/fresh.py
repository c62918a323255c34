"""The `init` of `low_memory`: one program, so that the moments never exist in float32."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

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
from optax_ema._common.types import Leaf, Params, Path, PyTree
from optax_ema._common.variables import value_of
from optax_ema._low_memory import checks
from optax_ema._low_memory.moments import Narrowing, widened
from optax_ema._state.classes import LowMemoryState
from optax_ema._state.inventory import Inventory, StateLeaf


def init(tx: optax.GradientTransformation, narrowing: Narrowing, params: Params) -> LowMemoryState:
    chosen, leaves = selected_leaves(narrowing.mask, params), Leaves(jax.tree.map(value_of, params))
    arrays = {path: leaf for path, leaf in leaves.items() if is_numeric(leaf)}

    def make(values: list[Leaf]) -> LowMemoryState:
        given = {p: jnp.asarray(storage.to_device(x)) for p, x in zip(arrays, values, strict=True)}
        wide = tx.init(widened(leaves.rebuild(given)))
        inventory = Inventory(LowMemoryState(jnp.zeros((), jnp.int32), wide))
        moments = narrowing.moments_in(inventory)
        checks.check_nesting(inventory)
        checks.check_unrounded(moments, inventory.tree)
        if values:  # optax.tree_map_params calls `init` on a placeholder without leaves.
            checks.check_fields(inventory, narrowing.fields)
        if narrowing.mask is not None:
            checks.check_maskable(moments, given)
        if narrowing.format.is_narrow and not moments:
            checks.warn_of_no_saving(inventory, values)

        def held(leaf: StateLeaf) -> PyTree:
            value = leaf.value
            if (param := _parameter_of(leaf, given)) is not None:
                value = with_dependency_on(sharded_like(value, param), param)
            if leaf in moments and (narrowing.mask is None or leaf.path in chosen):
                return narrowing.format.initial(value, moments[leaf])
            return storage.read(value) if leaf in moments else value

        state = inventory.tree.rebuild({leaf.tree_path: held(leaf) for leaf in inventory.leaves})
        checks.check_unharmed(Inventory(state), given)
        return state

    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in arrays.values()):
        return _with_shardings(jax.eval_shape(make, list(arrays.values())), arrays)
    # An argument that is not used still says which devices the state belongs on.
    return jax.jit(make, keep_unused=True)(list(arrays.values()))


def _parameter_of(leaf: StateLeaf, params: Mapping[Path, Leaf]) -> Leaf:
    """The parameter whose shape and sharding a leaf has, if any."""
    param = params.get(leaf.path)
    fits = leaf.is_per_parameter and param is not None and np.shape(param) == np.shape(leaf.value)
    return param if fits and is_real_float(leaf.value) == is_real_float(param) else None


def _with_shardings(state: LowMemoryState, params: Mapping[Path, Leaf]) -> LowMemoryState:
    inventory, everywhere = Inventory(state), scalar_factory(params.values())(0, jnp.int32).sharding

    def on(sharding: jax.sharding.Sharding | None, x: Leaf) -> Leaf:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=x.weak_type)

    def placed(leaf: StateLeaf) -> PyTree:
        held, param = leaf.value, _parameter_of(leaf, params)
        sharding = everywhere if param is None else committed_sharding(param)
        if isinstance(held, Coded):
            return Coded(
                on(sharding, held.codes), on(replicated_along(sharding, held.rows), held.top)
            )
        return on(sharding, held)

    return inventory.tree.rebuild({leaf.tree_path: placed(leaf) for leaf in inventory.leaves})
