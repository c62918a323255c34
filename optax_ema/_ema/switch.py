"""Switch EMA: now and then the parameters go back to their average."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ema._common import checks, storage
from optax_ema._common.dtypes import cast, is_float, is_half, with_negative_zero
from optax_ema._common.sharding.placing import sharded_like
from optax_ema._common.storage import ByPath, Noise, Stream
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Count, Leaf, Params, Scalar, Updates
from optax_ema._ema import ParamsEmaState
from optax_ema._ema.checks import check_is_classic_average
from optax_ema._ema.formulas import move_average
from optax_ema._ema.leaves import TowardParams, rule_of
from optax_ema._rounding import rounded_update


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
        >>> tx = oe.switch_ema(oe.ema(0.5), every=1)
        >>> _, state = tx.update(4.0, tx.init(0.0), 0.0)  # The parameter is now 4, the average 2.
        >>> print(4.0 + tx.update(0.0, state, 4.0)[0])  # Both meet at 3.
        3.0
    """
    every, keep = checks.whole_number("every", every, 1), checks.fraction("keep", keep)
    check_is_classic_average(tx)
    inner = optax.with_extra_args_support(tx)

    def update(
        updates: Updates, state: ParamsEmaState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, ParamsEmaState]:
        new: Any  # Optax's own type for a state knows no fields.
        updates, new = inner.update(updates, state, params, **extra_args)
        if isinstance(rule_of(state), TowardParams):
            return updates, new
        steps, weights = Leaves(updates), Leaves(params)
        leaves = {
            path: (weights[path], steps[path], average)
            for path, average in Leaves(new.ema_params).items()
            if path in steps and is_float(average)
        }
        return steps.rebuild(_switch(leaves, storage.read(state.ema_count), every, keep)), new

    return optax.GradientTransformationExtraArgs(inner.init, update)


@jax.jit
def _switch(leaves: ByPath, n: jax.Array, every: Count, keep: Scalar) -> ByPath:
    due = (n > 0) & (n % every == 0)

    def switch_all(_: ByPath) -> ByPath:
        return storage.map_leaves(_switch_leaf, leaves, storage.seed_for(n, -keep), (due, keep))

    steps = {path: step for path, (_, step, _) in leaves.items()}
    if storage.is_offloaded(leaves):  # Between switches, such an average is not fetched.
        return storage.run_if(due, switch_all, steps)
    return switch_all(steps)


def _switch_leaf(leaf: tuple[Leaf, ...], noise: Noise, shared: tuple[Leaf, Scalar]) -> jax.Array:
    (param, step, average), (due, keep) = leaf, shared
    a = sharded_like(storage.read(average), step)
    p, u, share = cast((sharded_like(param, step), step, with_negative_zero(keep)), a.dtype)
    # keep*(p + u) + (1-keep)*a - p, in which no update is rounded into a whole weight.
    jump = storage.write(move_average(a - p, u, share), step, noise, Stream.UPDATE)
    if is_half(param):
        jump = rounded_update((param, jump), noise)
    # An infinite constant keeps its update, which would otherwise be inf - inf.
    return jnp.where(due & jnp.isfinite(a), jump, step)
