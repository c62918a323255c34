"""Counting the elements that an equation of a backward pass adds to a ref."""

import math
from typing import Any

import jax.extend.core
from jax.extend.core import Jaxpr, JaxprEqn

from optax_ema._common.types import Shape


def elements_added(jaxpr: Jaxpr, equation: JaxprEqn, index: int) -> float:
    """Returns how many elements an equation of `jaxpr` adds to the ref that is its input `index`.

    It is infinite for a lookup, which adds to a row as often as its token happens to occur.
    """
    if equation.primitive.name == "addupdate":  # ref[indices] += value
        _, value, *indices = equation.invars
        is_lookup = _is_scattered(value, jaxpr) or any(_shape(array) for array in indices)
        return math.inf if is_lookup else math.prod(_shape(value))
    if equation.primitive.name in ("get", "swap"):
        # Some lookups, such as `table[:, tokens]`, read the ref, scatter into that, and write back.
        return math.inf

    # The equation holds programs of its own, as `scan`, `jit` and `cond` do.
    elements = 0.0
    for inner_jaxpr in jax.extend.core.jaxprs_in_params(equation.params):
        # The inputs pair up from the end, because a `cond` has its predicate in front of them.
        inner_ref = inner_jaxpr.invars[index - len(equation.invars)]
        elements += _elements_added_by_program(inner_jaxpr, inner_ref)
    trips = equation.params["length"] if equation.primitive.name == "scan" else 1
    return trips * elements


def _elements_added_by_program(jaxpr: Jaxpr, ref: Any) -> float:
    """Returns how many elements all the equations of a program add to one of its inputs."""
    elements = 0.0
    for equation in jaxpr.eqns:
        for index, variable in enumerate(equation.invars):
            if variable is ref:
                elements += elements_added(jaxpr, equation, index)
    return elements


def _is_scattered(value: Any, jaxpr: Jaxpr) -> bool:
    """Returns whether a value is the result of a scatter, as a lookup's gradient is in JAX 0.10."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "scatter-add" and equation.outvars[0] is value:
            return True
    return False


def _shape(variable: Any) -> Shape:
    """Returns the shape of an array in a jaxpr."""
    return variable.aval.shape
