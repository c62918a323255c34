"""Switch EMA: at regular intervals, the parameters are set to their EMA."""

from __future__ import annotations

from typing import Any, NamedTuple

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
from optax_ema._ema.formulas import move_average
from optax_ema._ema.state_checks import check_is_plain_ema
from optax_ema._ema.targets import TowardParams, target_of
from optax_ema._rounding import rounded_update


def switch_ema(
    tx: optax.GradientTransformation, every: Count, keep: Scalar = 0.0
) -> optax.GradientTransformationExtraArgs:
    """Wraps an EMA so that the parameters are regularly set to it.

    On calls with `n > 0` and `n % every == 0`, once the EMA `a` has moved, the update is replaced
    so that the parameters become `keep*x + (1-keep)*a`, up to rounding. Here `x` is what they
    would have become. This is ema-pytorch's `update_model_with_ema_every`. The state is the EMA's.

    Args:
        tx: An `ema` or a preset.
        every: The calls between two switches.
        keep: The share of the live parameters that survives a switch.

    Returns:
        A transformation that takes the place of `tx` in the chain, and has the same state.

    Examples:
        >>> tx = oe.switch_ema(oe.ema(0.5), every=1)
        >>> _, state = tx.update(4.0, tx.init(0.0), 0.0)  # The parameter is now 4, the EMA 2.
        >>> print(4.0 + tx.update(0.0, state, 4.0)[0])  # Both meet at 3.
        3.0
    """
    every = checks.whole_number("every", every, 1)
    keep = checks.fraction("keep", keep)
    check_is_plain_ema(tx)
    inner = optax.with_extra_args_support(tx)

    def update(
        updates: Updates, state: ParamsEmaState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, ParamsEmaState]:
        new_state: Any  # Optax's own type for a state knows no fields.
        updates, new_state = inner.update(updates, state, params, **extra_args)
        if isinstance(target_of(state), TowardParams):  # `update_ema` changes no parameters.
            return updates, new_state

        all_updates = Leaves(updates)
        weights = Leaves(params)
        leaves = {}
        for path, average in Leaves(new_state.ema_params).items():
            if path in all_updates and is_float(average):
                leaves[path] = _SwitchLeaf(weights[path], all_updates[path], average)
        switched = _switch_if_due(leaves, storage.read(state.ema_count), every, keep)
        return all_updates.rebuild(switched), new_state

    return optax.GradientTransformationExtraArgs(inner.init, update)


class _SwitchLeaf(NamedTuple):
    """One parameter before this step, its update, and its EMA after this step."""

    param: Leaf
    update: Leaf
    average: Leaf


@jax.jit
def _switch_if_due(leaves: ByPath, count: jax.Array, every: Count, keep: Scalar) -> ByPath:
    """Returns the update of each leaf: the switching one if a switch is due, and else its own."""
    is_due = (count > 0) & (count % every == 0)

    def switch_all(unused_updates: ByPath) -> ByPath:
        seed = storage.seed_for(count, -keep)  # The sign keeps it apart from the EMA's own seed.
        return storage.map_leaves(_switch_leaf, leaves, seed, (is_due, keep))

    updates = {path: leaf.update for path, leaf in leaves.items()}
    if storage.is_offloaded(leaves):  # A branch saves fetching the EMA between switches.
        return storage.run_if(is_due, switch_all, updates)
    return switch_all(updates)


def _switch_leaf(leaf: _SwitchLeaf, noise: Noise, shared: tuple[Leaf, Scalar]) -> jax.Array:
    """Returns keep * (p + u) + (1 - keep) * a - p if a switch is due, and else u."""
    is_due, keep = shared
    a = sharded_like(storage.read(leaf.average), leaf.update)
    param = sharded_like(leaf.param, leaf.update)
    p, u, keep = cast((param, leaf.update, with_negative_zero(keep)), a.dtype)

    # That is (a - p) + keep * (u - (a - p)). In this form, u is never added to a whole weight,
    # which would lose its digits.
    exact_jump = move_average(a - p, u, keep)
    jump = storage.write(exact_jump, leaf.update, noise, Stream.UPDATE)
    if is_half(leaf.param):
        jump = rounded_update((leaf.param, jump), noise)
    # An infinite constant keeps its update, which would otherwise be inf - inf.
    return jnp.where(is_due & jnp.isfinite(a), jump, leaf.update)
