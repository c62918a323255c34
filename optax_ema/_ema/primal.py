"""Primal averaging: gradients are taken between the optimizer's iterate and its average."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_ema._common import checks, storage
from optax_ema._common.dtypes import (
    NEGATIVE_ZERO,
    cast,
    compute_dtype,
    dtype_of,
    is_float,
    is_half,
    upcast,
    with_negative_zero,
)
from optax_ema._common.sharding.placing import sharded_like
from optax_ema._common.storage import ByPath, Noise, Stream
from optax_ema._common.types import Leaf, OptState, Params, Scalar, Updates
from optax_ema._ema import leaves as moving
from optax_ema._ema.checks import check_is_classic_average
from optax_ema._ema.formulas import _times
from optax_ema._ema.leaves import (
    Averaged,
    Moved,
    Pace,
    Rate,
    TowardParams,
    TowardUpdated,
    rule_of,
    update_toward,
)
from optax_ema._ema.start import started_if
from optax_ema._rounding import rounded_updates


def primal_averaging(
    tx: optax.GradientTransformation, interpolation: Scalar = 0.7
) -> optax.GradientTransformationExtraArgs:
    """Generalized Primal Averaging (arXiv 2512.17131). It wraps an average, and takes its place.

    The optimizer moves `z`, the average `a` follows `z`, and the parameters `y`, at which gradients
    are taken, lie between the two. With `u` the incoming update and `c` the interpolation:

        z = a + (y - a) / (1 - c) + u
        a = the step of `tx` toward z
        update = c*a + (1-c)*z - y

    `z` is not stored, so the state is the average's own. It starts from the parameters of the first
    update. Evaluate `ema_params`. Leaves that are masked out or not floats, and elements that are
    not finite, keep `u`. The steps of half-precision weights are then rounded, as in `ema`.
    `update_ema` changes no parameters, so there it is only `tx`.

    Args:
        tx: An `ema` or a preset. The paper has `ema(0.9967)`, and `presets.swa()` gives
            Schedule-Free.
        interpolation: The average's share in the parameters, in [0, 1). 0 is `tx` alone.

    Examples:
        >>> tx = oe.primal_averaging(oe.ema(0.75), interpolation=0.5)
        >>> update, state = tx.update(4.0, tx.init(0.0), 0.0)  # z goes from 0 to 4.
        >>> print(oe.ema_params(state), update)
        1.0 2.5
    """
    c = checks.beta("interpolation", interpolation)
    check_is_classic_average(tx)
    rule = TowardIterate(c, 1 - c, c / (1 - c))

    def update(
        updates: Updates, state: OptState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        outer = rule_of(state)
        if isinstance(outer, TowardIterate):
            raise TypeError("tx is itself a primal_averaging. Wrap the average only once.")
        chosen = outer if isinstance(outer, TowardParams) else rule
        return update_toward(chosen, tx, updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(tx.init, update)


class TowardIterate(NamedTuple):
    """The rule that moves toward `z`. Its shares are better worked out in Python's float64."""

    c: Scalar
    one_minus_c: Scalar
    odds: Scalar

    @jax.jit
    def move(self, held: ByPath, params: ByPath, updates: ByPath, pace: Pace) -> Moved:
        pairs = {p: (held[p], u) for p, u in updates.items() if p in held and is_float(params[p])}
        others = {path: leaf for path, leaf in held.items() if path not in pairs}
        count, rate, seed, due = pace
        is_first = count == 0
        copying = rate._replace(value=jnp.where(is_first, 1, rate.value))
        unsteered = {path: updates[path] for path in others if path in updates}
        moved, _ = TowardUpdated().move(others, params, unsteered, pace._replace(rate=copying))

        if due is not None and not storage.is_offloaded(held):
            # The parameters wait for the average, so a branch would cost more than it saves.
            rate, due = rate._replace(value=jnp.where(due, rate.value, 0)), None

        def steer(pairs: ByPath, rate: Rate, due: jax.Array | None) -> Moved:
            step = functools.partial(_steer_leaf, rate=rate, shares=self, is_first=is_first)
            new = storage.update_leaves(step, pairs, seed, params, due)
            return {p: leaf for p, (leaf, _) in new.items()}, {p: u for p, (_, u) in new.items()}

        steered, new = steer(pairs, rate, due)
        if due is not None:  # An average that stays has no say, so it need not be fetched.
            stand_ins = {p: (Averaged(params[p], None), updates[p]) for p in pairs}
            skipped = steer(stand_ins, jax.tree.map(jnp.zeros_like, rate), None)[1]
            new = jax.tree.map(functools.partial(jnp.where, due), new, skipped)
        return moved | steered, new | rounded_updates(params, updates | new, count)


@jax.jit  # Leaves of one shape are traced once.
def _steer_leaf(
    pair: tuple[Averaged, Leaf],
    noise: Noise,
    param: Leaf,
    rate: Rate,
    shares: TowardIterate,
    is_first: jax.Array,
) -> tuple[Averaged, jax.Array]:
    held, update = pair
    # A gap to the weights that `init` saw would count as a way that is still to go.
    held = started_if(is_first, held, param)
    a = storage.read(held.average)
    dtype = jnp.promote_types(a.dtype, compute_dtype(dtype_of(param)))
    param = sharded_like(param, a)
    a, y, u = (upcast(x, dtype) for x in (held.average, param, sharded_like(update, a)))
    c, one_minus_c, odds = map(with_negative_zero, cast(shares, dtype))

    z = primal_target(a, y, u, odds)
    # An infinite constant, such as an attention mask, would otherwise give inf - inf.
    moved = moving.move_leaf(held, noise, jnp.where(jnp.isfinite(z), z, y + u), rate)
    new_a = storage.read(moved.average).astype(dtype)
    steers = jnp.isfinite(z) & jnp.isfinite(new_a)
    new = jnp.where(steers, primal_update(new_a - a, u, c, one_minus_c), u)

    # With no update, the gap between y and a closes. Rounding y to nearest can keep it open, and
    # then both would walk on for ever.
    if not is_half(param):
        new_y = upcast(moving.updated(param, new.astype(dtype_of(update))), dtype)
        rests = steers & (u == NEGATIVE_ZERO) & (new_y != y) & (abs(new_y - new_a) >= abs(y - a))
        moved, new = jax.tree.map(functools.partial(jnp.where, rests), (held, u), (moved, new))
    return moved, sharded_like(storage.write(new, update, noise, Stream.UPDATE), update)


def primal_target(average: Array, param: Array, update: Array, odds: Array) -> Array:
    """z = a + (y - a) / (1 - c) + u, for the parameters y = c * a + (1 - c) * z before the update.

    It is written from y with `odds` = c / (1 - c), so that c = 0 gives exactly y + u.
    """
    return param + (update + _times(odds, param - average))


def primal_update(movement: Array, update: Array, c: Array, one_minus_c: Array) -> Array:
    """c * a' + (1 - c) * z - y = c * (a' - a) + (1 - c) * u, where `movement` is a' - a.

    The left side is a small difference of whole weights, and would lose the update's digits.
    """
    return _times(c, movement) + one_minus_c * update
