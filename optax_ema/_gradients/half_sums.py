"""Running a backward pass so that it does not add to a half-precision sum too often.

Each addition to such a sum rounds it. A layer of a stack is added to once for each micro-batch,
which is harmless. But a backward pass that adds in place does so for every use of a parameter: at
each time step for a recurrent kernel, and for each token in an embedding. With 16 micro-batches of
128 time steps, that would be a sum of 2,048 terms.

So such additions are diverted to an array of zeros, the *scratch*, which is then added once. That
is decided for each equation, and not for each parameter. A tied output head still adds in place,
or its gradient would take up memory until the backward pass has reached the embedding.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from optax_ema._common.dtypes import is_float
from optax_ema._common.storage import ByPath
from optax_ema._gradients.additions import elements_added
from optax_ema._gradients.devices import varying_axes


def run_diverted(run_backward: Callable[[ByPath], None], sums: ByPath, scratch: ByPath) -> None:
    """Runs `run_backward(sums)` an equation at a time, and diverts the additions that are too many.

    Args:
        run_backward: Adds a gradient to the refs that it is given.
        sums: A ref for each parameter.
        scratch: A further ref like each half-precision sum. Its values do not matter.
    """
    program = jax.make_jaxpr(run_backward)(sums)
    jaxpr = program.jaxpr
    values = dict(zip(jaxpr.constvars, program.consts, strict=True))
    values |= zip(jaxpr.invars, jax.tree.leaves(sums), strict=True)

    path_of_ref = {id(sums[path]): path for path in scratch}
    elements_left = {path: sums[path].size for path in scratch}  # Each may be added to once.
    diverted = set()
    for equation in jaxpr.eqns:
        inputs = [_value_of(variable, values) for variable in equation.invars]
        for index in range(len(inputs)):
            path = path_of_ref.get(id(inputs[index]))
            if path is None:
                continue
            elements = elements_added(jaxpr, equation, index)
            if elements <= elements_left[path]:
                elements_left[path] -= elements
                continue
            if path not in diverted:
                inputs = _clear_when_ready(scratch[path], inputs)
                diverted.add(path)
            inputs[index] = scratch[path]
        values |= zip(equation.outvars, _evaluate(equation, inputs), strict=True)

    for path in sorted(diverted):
        sums[path][...] = add_once(sums[path][...], scratch[path][...])


def add_once(total: jax.Array, grad: jax.Array) -> jax.Array:
    """Returns `total + grad`, in a way that XLA cannot split into several additions.

    It would rewrite `total + scatter(zeros, rows)`, for an embedding, as `scatter(total, rows)`.
    """
    total, grad = jax.lax.optimization_barrier((total, grad))
    return total + grad


def _clear_when_ready(scratch: Any, inputs: list[Any]) -> list[Any]:
    """Fills a scratch with zeros once an equation's inputs are ready. Returns the inputs to use.

    Left to itself, XLA makes the zeros first, and holds them during the whole backward pass.
    """
    like = scratch[...]
    awaited = {}
    for index, value in enumerate(inputs):
        is_array = not isinstance(value, jax.Ref) and is_float(value)
        # A barrier makes all its operands vary over the same axes, which must not change a type.
        if is_array and varying_axes(value) == varying_axes(like):
            awaited[index] = value

    zero, awaited = jax.lax.optimization_barrier((jnp.zeros((), like.dtype), awaited))
    scratch[...] = jnp.full_like(like, zero)
    return [awaited.get(index, value) for index, value in enumerate(inputs)]


def _value_of(variable: Any, values: dict[Any, Any]) -> Any:
    """Returns the value of an equation's input, which may be a constant."""
    return variable.val if isinstance(variable, Literal) else values[variable]


def _evaluate(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """Returns an equation's outputs. It keeps the names that a profiler shows, as JAX would."""
    primitive = equation.primitive
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    source = source_info_util.user_context(equation.source_info.traceback, name_stack=names)
    with source, equation.ctx.manager:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]
