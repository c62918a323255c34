"""Finding the sums that a backward pass would add to too often for bfloat16.

Each addition to a half-precision sum rounds it. A layer of a stack is added to once for each
micro-batch, which is harmless. But a backward pass that adds in place does so for every use of a
parameter: at each time step for a recurrent kernel, and for each token in an embedding. With 16
micro-batches of 128 time steps, that would be a sum of 2,048 terms.
"""

import collections
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core
from jax.extend.core import Jaxpr, JaxprEqn

from optax_ema._common.storage import ByPath
from optax_ema._common.types import Path, Shape


def added_repeatedly(add_in_place: Callable[[ByPath], ByPath], sums: ByPath) -> set[Path]:
    """Returns the paths at which `add_in_place(sums)` may add to an element more than once.

    The function is only traced, and not run.
    """
    jaxpr = jax.make_jaxpr(add_in_place)(sums).jaxpr
    # JAX flattens a dict in the order of its keys.
    paths = {id(variable): path for variable, path in zip(jaxpr.invars, sorted(sums), strict=True)}

    elements_added: dict[Path, float] = collections.defaultdict(float)
    for path, elements in _additions(jaxpr, paths):
        elements_added[path] += elements
    return {path for path in sums if elements_added[path] > sums[path].size}


def _additions(jaxpr: Jaxpr, paths: dict[int, Path]) -> Iterator[tuple[Path, float]]:
    """Yields, for each addition to a sum, its path and the number of elements that it adds.

    Args:
        jaxpr: A program, which is searched at any depth.
        paths: The path of each of its inputs that is a sum, by the input's `id`.
    """
    scattered = set()
    for equation in jaxpr.eqns:
        if equation.primitive.name == "scatter-add":
            scattered.add(id(equation.outvars[0]))
        elif equation.primitive.name == "addupdate":  # ref[indices] += value
            ref, value, *indices = equation.invars
            # A lookup adds to a row as often as its token occurs, which is not known here.
            is_lookup = id(value) in scattered or any(_shape(index) for index in indices)
            if id(ref) in paths:
                yield paths[id(ref)], math.inf if is_lookup else math.prod(_shape(value))
        else:
            yield from _inner_additions(equation, paths)


def _inner_additions(equation: JaxprEqn, paths: dict[int, Path]) -> Iterator[tuple[Path, float]]:
    """Yields the additions inside an equation that holds programs, such as a `scan` or a `jit`."""
    trips = equation.params["length"] if equation.primitive.name == "scan" else 1
    for jaxpr in jax.extend.core.jaxprs_in_params(equation.params):
        # The inputs pair up from the end, because a `cond` has its predicate in front of them.
        inner_paths = {}
        for outer, inner in zip(equation.invars[::-1], jaxpr.invars[::-1], strict=False):
            if id(outer) in paths:
                inner_paths[id(inner)] = paths[id(outer)]

        for path, elements in _additions(jaxpr, inner_paths):
            yield path, trips * elements


def _shape(variable: Any) -> Shape:
    """Returns the shape of an array in a jaxpr."""
    return variable.aval.shape
