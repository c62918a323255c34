"""Finding the gradients that JAX cannot add to a ref, which must be computed whole.

`backward` is what `jax.vjp` returns. Its `jaxpr` is the derivative of the loss, and its last inputs
stand for the parameters.
"""

from typing import Any

import jax
import jax.extend.core
from jax.extend.core import Jaxpr, JaxprEqn

from optax_ema._common.storage import ByPath
from optax_ema._common.types import Path


def has_own_refs(jaxpr: Jaxpr) -> bool:
    """Returns whether a program calls `jax.new_ref`, which cannot be compiled in a `custom_jvp`."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "new_ref":
            return True
        inner_jaxprs = jax.extend.core.jaxprs_in_params(equation.params)
        if any(has_own_refs(inner) for inner in inner_jaxprs):
            return True
    return False


def paths_without_refs(backward: Any, params: ByPath) -> list[Path]:
    """Returns the parameters for which `backward.with_refs` would fail."""
    unfit = _unfit_variables(backward.jaxpr)
    paths = sorted(params)  # JAX flattens a dict in the order of its keys.
    inputs = zip(paths, backward.jaxpr.invars[-len(paths) :], strict=True)
    return [path for path, variable in inputs if id(variable) in unfit]


def _unfit_variables(jaxpr: Jaxpr) -> set[int]:
    """Returns the `id` of each variable that cannot have a ref, here or in a program within."""
    unfit = set()
    for equation in jaxpr.eqns:
        if _fails_on_a_ref(equation):
            unfit.add(id(equation.invars[0]))

        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            unfit_within = _unfit_variables(inner)
            # The inputs pair up from the end, because a `cond` has its predicate in front of them.
            pairs = zip(reversed(equation.invars), reversed(inner.invars), strict=False)
            for variable, inner_variable in pairs:
                if id(inner_variable) in unfit_within:
                    unfit.add(id(variable))
    return unfit


def _fails_on_a_ref(equation: JaxprEqn) -> bool:
    """Returns whether JAX may fail to add the gradient of an equation's first input to a ref."""
    name = equation.primitive.name
    if name == "slice" and jax.__version_info__ < (0, 11):
        return True  # As in `positions[:length]`.
    if name in ("slice", "dynamic_slice", "gather"):
        # A ref has no `out_sharding`, which an embedding needs under explicit mesh axes.
        arrays = [*equation.invars, *equation.outvars]
        return any(_is_explicitly_sharded(array) for array in arrays)
    return False


def _is_explicitly_sharded(variable: Any) -> bool:
    """Returns whether the type of an array in a jaxpr shows it as sharded."""
    return any(axis is not None for axis in variable.aval.sharding.spec)
