"""Primal averaging: gradients are taken between the optimizer's iterate and its average."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ema import _storage as storage
from optax_ema._base import checks
from optax_ema._base.dtypes import cast, dtype_of, is_float, widen, working_dtype
from optax_ema._base.resharding import sharded_like
from optax_ema._base.types import Leaf, OptState, Params, Scalar, Updates
from optax_ema._ema import agreement
from optax_ema._ema.moving import Averaged, Pace, TowardParams, TowardUpdated, move_leaf, updated
from optax_ema._ema.rules import rule_of, update_by
from optax_ema._math.average import primal_target, primal_update
from optax_ema._rounding import rounded_update
from optax_ema._storage import ByPath, Noise, Stream


def primal_averaging(
    tx: optax.GradientTransformation, interpolation: Scalar = 0.7
) -> optax.GradientTransformationExtraArgs:
    """Generalized Primal Averaging (arXiv 2512.17131). It wraps an average, and takes its place.

    The optimizer moves `z`, the average `a` follows `z`, and the parameters `y`, at which gradients
    are taken, lie between the two. With `u` the incoming update and `c` the interpolation:

        z = a + (y - a) / (1 - c) + u
        a = the step of `tx` toward z
        update = c*a + (1-c)*z - y

    `z` is not stored, so the state is the average's own. Evaluate `ema_params`. Leaves that are
    masked out or not floats, and elements that are not finite, keep `u`. `stochastic_rounding` goes
    after it. `update_ema` changes no parameters, so there it is only `tx`.

    Args:
        tx: An `ema` or a preset. The paper has `ema(0.9967)`, and `presets.swa()` gives
            Schedule-Free.
        interpolation: The average's share in the parameters, in [0, 1). 0 is `tx` alone.

    Examples:
        >>> tx = optax.chain(optax.sgd(1.0), oe.primal_averaging(oe.ema(0.5), 0.5))
        >>> params = jnp.array(0.0)
        >>> state = tx.init(params)
        >>> for grad in (1.0, 3.0):
        ...     updates, state = tx.update(jnp.array(grad), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params, oe.ema_params(state, params))  # z is -4.
        -3.125 -2.25
    """
    c = checks.beta("interpolation", interpolation)
    agreement.check_is_classic_average(tx)
    rule = TowardIterate(c, 1 - c, c / (1 - c))

    def update(
        updates: Updates, state: OptState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        outer = rule_of(state)
        if isinstance(outer, TowardIterate):
            raise TypeError("tx is itself a primal_averaging. Wrap the average only once.")
        chosen = outer if isinstance(outer, TowardParams) else rule
        return update_by(chosen, tx, updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(tx.init, update)


class TowardIterate(NamedTuple):
    """The rule that moves toward `z`. Its shares are better worked out in Python's float64."""

    c: Scalar
    one_minus_c: Scalar
    odds: Scalar

    @jax.jit
    def move(
        self, held: ByPath, params: ByPath, updates: ByPath, pace: Pace
    ) -> tuple[ByPath, ByPath]:
        pairs = {p: (held[p], u) for p, u in updates.items() if is_float(params[p])}
        others = {path: leaf for path, leaf in held.items() if path not in pairs}
        moved, _ = TowardUpdated().move(others, params, updates, pace)

        rate, seed, due = pace
        if due is not None and not storage.is_offloaded(held):
            # The parameters wait for the average, so a branch would cost more than it saves.
            rate, due = jnp.where(due, rate, 0), None
        steer = functools.partial(_steer_leaf, rate=rate, shares=self)
        steered = storage.move_leaves(steer, pairs, params, seed, due)
        moved |= {path: leaf for path, (leaf, _) in steered.items()}
        if due is None:
            return moved, {path: u for path, (_, u) in steered.items()}
        skip = functools.partial(_unless_due, due=due, shares=self)
        return moved, storage.map_leaves(
            skip, {path: (params[path], u) for path, (_, u) in steered.items()}, seed
        )


@jax.jit  # Leaves of one shape are traced once.
def _steer_leaf(
    pair: tuple[Averaged, Leaf], param: Leaf, noise: Noise, rate: jax.Array, shares: TowardIterate
) -> tuple[Averaged, jax.Array]:
    held, update = pair
    a = storage.read(held.average)
    dtype = jnp.promote_types(a.dtype, working_dtype(dtype_of(param)))
    param = sharded_like(param, a)
    a, y, u = (widen(x, dtype) for x in (held.average, param, sharded_like(update, a)))
    c, one_minus_c, odds = cast(shares, dtype)

    z = primal_target(a, y, u, odds)
    # An infinite constant, such as an attention mask, would otherwise give inf - inf.
    moved = move_leaf(held, jnp.where(jnp.isfinite(z), z, y + u), noise, rate)
    new_a = storage.read(moved.average).astype(dtype)
    steers = jnp.isfinite(z) & jnp.isfinite(new_a)
    new = jnp.where(steers, primal_update(new_a - a, u, c, one_minus_c), u)

    # With no update, the gap between y and a closes. Rounding y to nearest can keep it open, and
    # then both would walk on for ever.
    coasts = steers & (u == 0)
    if storage.is_rounded(param):
        new = jnp.where(coasts, rounded_update(param, new, noise), new)
    else:
        new_y = widen(updated(param, new.astype(dtype_of(update))), dtype)
        rests = coasts & (new_y != y) & (abs(new_y - new_a) >= abs(y - a))
        moved, new = jax.tree.map(functools.partial(jnp.where, rests), (held, u), (moved, new))
    return moved, sharded_like(storage.write(new, update, noise, Stream.UPDATE), update)


@jax.jit
def _unless_due(
    pair: tuple[Leaf, jax.Array], noise: Noise, due: jax.Array, shares: TowardIterate
) -> jax.Array:
    """The update of a step on which the average stays, and so need not be fetched."""
    param, update = pair
    u = storage.read(update)
    c, one_minus_c, _ = cast(shares, u.dtype)
    new = primal_update(jnp.zeros_like(u), u, c, one_minus_c)
    keeps = due | ~sharded_like(jnp.isfinite(param), u)
    return jnp.where(keeps, update, storage.write(new, update, noise, Stream.UPDATE))
