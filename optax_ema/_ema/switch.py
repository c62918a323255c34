"""Switch EMA: now and then the parameters go back to their average."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ema._base import checks, host
from optax_ema._base.dtypes import cast, dtype_of, is_float, widen, working_dtype
from optax_ema._base.leafwise import branch
from optax_ema._base.resharding import sharded_like
from optax_ema._base.trees import Leaves
from optax_ema._base.types import Count, Leaf, Params, Path, Scalar, Updates
from optax_ema._ema import ParamsEmaState, agreement
from optax_ema._ema.averaging import TOWARD_PARAMS, updated
from optax_ema._math.average import move_average


def switch_ema(
    tx: optax.GradientTransformation, every: Count, keep: Scalar = 0.0
) -> optax.GradientTransformationExtraArgs:
    """Wraps an average so that the parameters are regularly set back to it.

    On calls with `n > 0` and `n % every == 0`, once the average `a` has moved, the update is
    replaced so that the parameters become `keep*x + (1-keep)*a`, up to rounding. This is
    ema-pytorch's `update_model_with_ema_every`. The state is the average's own.

    Args:
        tx: An `ema` or a preset.
        every: The calls between two switches.
        keep: The share of the live parameters that survives a switch.

    Examples:
        >>> tx = optax.chain(optax.sgd(1.0), oe.switch_ema(oe.ema(0.5), every=1))
        >>> params = jnp.array(0.0)
        >>> state = tx.init(params)
        >>> for grad in (1.0, 3.0):
        ...     updates, state = tx.update(jnp.array(grad), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params)
        -2.25
    """
    every, keep = checks.whole("every", every, 1), checks.fraction("keep", keep)
    agreement.check_is_classic_average(tx)
    inner = optax.with_extra_args_support(tx)

    def update(
        updates: Updates, state: ParamsEmaState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, ParamsEmaState]:
        new: Any  # Optax's own type for a state knows no fields.
        updates, new = inner.update(updates, state, params, **extra_args)
        if TOWARD_PARAMS in extra_args:
            return updates, new
        steps, weights = Leaves(updates), Leaves(params)
        leaves = {
            path: (weights[path], steps[path], average)
            for path, average in Leaves(new.ema_params).items()
            if path in steps and is_float(average)
        }
        return steps.rebuild(_switch(leaves, host.to_device(state.ema_count), every, keep)), new

    return optax.GradientTransformationExtraArgs(inner.init, update)


@jax.jit
def _switch(
    leaves: dict[Path, tuple[Leaf, ...]], n: jax.Array, every: Count, keep: Scalar
) -> dict[Path, Leaf]:
    due = (n > 0) & (n % every == 0)

    def switched(param: jax.Array, step: jax.Array, average: jax.Array) -> jax.Array:
        dtype = working_dtype(average.dtype)
        param, average = sharded_like(param, step), sharded_like(host.to_device(average), step)
        x, a = widen(updated(param, step), dtype), average.astype(dtype)
        jump = move_average(a, x, cast(keep, dtype)) - cast(param, dtype)
        # An infinite constant keeps its update, which would otherwise be inf - inf.
        return jnp.where(due & jnp.isfinite(a), jump.astype(dtype_of(step)), step)

    def switch_all(steps: dict[Path, Leaf]) -> dict[Path, Leaf]:
        return {p: switched(param, steps[p], average) for p, (param, _, average) in leaves.items()}

    steps = {path: step for path, (_, step, _) in leaves.items()}
    if not any(host.is_on_host(average) for _, _, average in leaves.values()):
        return switch_all(steps)
    # Between switches, an average on the host is not fetched.
    return branch(due, switch_all, dict, steps)
