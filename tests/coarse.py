"""A simulation of a TPU's arithmetic: the CPU's functions, made as coarse as those of a v5e.

It replaces JAX's private lowering rules, which the package itself must never do.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.interpreters import mlir

# The worst errors in units of the last place, from JAX's table of accuracy. It has none for `pow`.
FUNCTIONS = {lax.exp_p: 116, lax.expm1_p: 1772, lax.log_p: 4034, lax.log1p_p: 4034, lax.pow_p: 4034}
DIVISION = {lax.div_p: 198}  # If the table's figure for a reciprocal holds for every division.


def off_by(ulps, x):
    """`x` with the whole of that error, up or down as its bits have it. Exact results stay."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    error = jnp.where(lax.population_count(bits) & 1, ulps, -ulps).astype(jnp.int32)
    is_round = (bits & 0x7FFFFF) == 0  # Zero, infinity or a power of two.
    return jnp.where(is_round, x, lax.bitcast_convert_type(bits + error, jnp.float32))


def coarsened(primitive, ulps):
    exact = mlir._platform_specific_lowerings["cpu"].get(primitive, mlir._lowerings[primitive])
    spoil = mlir.lower_fun(lambda x: off_by(ulps, x), multiple_results=False)

    def rule(context, *operands, **options):
        results = exact.rule(context, *operands, **options)
        is_accurate = options.get("accuracy") == lax.AccuracyMode.HIGHEST
        can_be_accurate = primitive in (lax.exp_p, lax.expm1_p)
        if (is_accurate and can_be_accurate) or context.avals_out[0].dtype != jnp.float32:
            return results
        return spoil(context.replace(avals_in=context.avals_out), *results)

    return mlir.LoweringRuleEntry(rule, inline=True)


@contextlib.contextmanager
def coarse_arithmetic(errors=FUNCTIONS):
    rules = {primitive: coarsened(primitive, ulps) for primitive, ulps in errors.items()}
    jax.clear_caches()
    try:
        with (
            mock.patch.dict(mlir._platform_specific_lowerings["cpu"], rules),
            jax.default_device(jax.devices("cpu")[0]),
        ):
            yield
    finally:
        jax.clear_caches()
