"""Finding the part of the state that the loop has to carry.

A loop holds a copy of what it carries. So it carries batch statistics and the counts of random
streams, but not the frozen base of a LoRA model. Whether the loss returns the same array object
does not tell the two apart, since `nnx.remat` returns a new one for each array that it was given.
"""

from collections.abc import Callable

import jax
import jax.extend.core
from jax.extend.core import Jaxpr

from optax_ema._common.storage import ByPath
from optax_ema._gradients.devices import varying_axes, varying_like

# The inputs and outputs of these are those of the one program that they hold, in the same order.
_CALLS = ("scan", "jit", "remat2")


def changing_part(advance: Callable[[ByPath], ByPath], state: ByPath) -> ByPath:
    """Returns the leaves of `state` that `advance(state)` may change, typed for a loop to carry.

    The function is only traced, and not run.
    """
    if not state:
        return {}
    jaxpr, new_state = jax.make_jaxpr(advance, return_shape=True)(state)

    changing = {}
    sources = _copied_inputs(jaxpr.jaxpr)
    for index, path in enumerate(sorted(state)):  # JAX flattens a dict in the order of its keys.
        if sources[index] != index:
            changing[path] = varying_like(state[path], new_state[path])

    # A loop's carry must keep its type. Under `shard_map`, statistics that begin as replicated
    # come out varying, and so may then others that are computed from them.
    if any(varying_axes(changing[path]) != varying_axes(state[path]) for path in changing):
        return changing_part(advance, state | changing)
    return changing


def _copied_inputs(jaxpr: Jaxpr) -> list[int | None]:
    """Returns, for each output of a program, the index of the input that it merely passes on."""
    sources = {id(variable): index for index, variable in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        if equation.primitive.name not in _CALLS:
            continue
        (inner_jaxpr,) = jax.extend.core.jaxprs_in_params(equation.params)
        for output, index in zip(equation.outvars, _copied_inputs(inner_jaxpr), strict=True):
            if index is None:
                continue
            source = equation.invars[index]
            # A `scan` that returns its carry on each trip makes a stack of it, and not a copy.
            if id(source) in sources and source.aval == output.aval:
                sources[id(output)] = sources[id(source)]
    return [sources.get(id(variable)) for variable in jaxpr.outvars]
