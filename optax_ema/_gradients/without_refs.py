"""Finding the gradients that JAX cannot add to a ref, which must be computed whole.

`backward` is what `jax.vjp` returns. Its `jaxpr` is the derivative of the loss, with one input for
each parameter.
"""

from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from optax_ema._common.storage import ByPath
from optax_ema._common.types import Path


def has_own_refs(jaxpr: Jaxpr) -> bool:
    """Returns whether a program calls `jax.new_ref`, which cannot be compiled in a `custom_jvp`."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "new_ref":
            return True
        if any(has_own_refs(inner) for inner in jaxprs_in_params(equation.params)):
            return True
    return False


def paths_without_refs(backward: Any, params: ByPath) -> list[Path]:
    """Returns the parameters for which `backward.with_refs` would fail.

    In JAX 0.10, those are the ones that the loss slices, as in `positions[:length]`.
    """
    if jax.__version_info__ >= (0, 11):
        return []
    sliced = _sliced_variables(backward.jaxpr)
    inputs = zip(sorted(params), backward.jaxpr.invars, strict=True)  # JAX sorts a dict's keys.
    return [path for path, variable in inputs if id(variable) in sliced]


def _sliced_variables(jaxpr: Jaxpr) -> set[int]:
    """Returns the `id` of each variable that a program slices, itself or in a program within."""
    sliced = set()
    for equation in jaxpr.eqns:
        if equation.primitive.name == "slice":
            sliced.add(id(equation.invars[0]))

        for inner in jaxprs_in_params(equation.params):
            sliced_within = _sliced_variables(inner)
            # The inputs pair up from the end, because a `cond` has its predicate in front of them.
            pairs = zip(reversed(equation.invars), reversed(inner.invars), strict=False)
            for variable, inner_variable in pairs:
                if id(inner_variable) in sliced_within:
                    sliced.add(id(variable))
    return sliced
