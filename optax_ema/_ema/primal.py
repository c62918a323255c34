"""Primal averaging: gradients are taken between the optimizer's iterate and its average."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ema._base import checks, host
from optax_ema._base.dtypes import cast, dtype_of, is_float, widen, working_dtype
from optax_ema._base.leafwise import ByPath, LeafSeed, move_leaves
from optax_ema._base.resharding import sharded_like
from optax_ema._base.types import Leaf, OptState, Params, Scalar, Updates
from optax_ema._ema import agreement
from optax_ema._ema.averaging import MOVE_ALL, TOWARD_PARAMS, Stored, move_all, move_leaf
from optax_ema._math.average import primal_target, primal_update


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
    if not isinstance(tx, optax.GradientTransformationExtraArgs):
        raise TypeError("tx takes no extra arguments. Pass ema(...) or a preset, with no wrapper.")
    steering = {MOVE_ALL: functools.partial(_steer_all, _Shares(c, 1 - c, c / (1 - c)))}

    def update(
        updates: Updates, state: OptState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        if TOWARD_PARAMS in extra_args:
            return tx.update(updates, state, params, **extra_args)
        return tx.update(updates, state, params, **extra_args, **steering)

    return optax.GradientTransformationExtraArgs(tx.init, update)


class _Shares(NamedTuple):
    """The interpolation, with what is better worked out from it in Python's float64."""

    c: Scalar
    one_minus_c: Scalar
    odds: Scalar


@functools.partial(jax.jit, static_argnums=6)
def _steer_all(
    shares: _Shares,
    stored: ByPath,
    inputs: ByPath,
    seed: jax.Array,
    rate: jax.Array,
    due: jax.Array | None,
    offload: bool,
) -> tuple[ByPath, ByPath]:
    """`move_all`, but toward `z` for the floats that have an update, which it replaces."""
    params = {path: (y,) for path, (y, u) in inputs.items() if is_float(y) and u is not None}
    others = {path: leaf for path, leaf in stored.items() if path not in params}
    moved, updates = move_all(others, inputs, seed, rate, due, offload)

    stored = jax.tree.map(host.to_host, stored) if offload else stored
    if due is not None and not any(map(host.is_on_host, jax.tree.leaves(stored))):
        # The parameters wait for the average, so a branch would cost more traffic than it saves.
        rate, due = jnp.where(due, rate, 0), None
    pairs = {path: (stored[path], inputs[path][1]) for path in params}
    pairs = move_leaves(_steer_leaf, pairs, jnp.asarray, params, seed, (rate, shares), due, False)
    for path, (leaf, u) in pairs.items():
        moved[path] = leaf
        updates[path] = u if due is None else jnp.where(due, u, _skipped(*params[path], u, shares))
    return moved, updates


@jax.jit  # Leaves of one shape are traced once.
def _steer_leaf(
    pair: tuple[Stored, Leaf], param: Leaf, seed: LeafSeed, shared: tuple[jax.Array, _Shares]
) -> tuple[Stored, jax.Array]:
    (stored, update), (rate, shares) = pair, shared
    average = stored.average
    dtype = jnp.promote_types(working_dtype(average.dtype), working_dtype(dtype_of(param)))
    a, y, u = (widen(sharded_like(x, average), dtype) for x in (average, param, update))
    c, one_minus_c, odds = cast(shares, dtype)

    z = primal_target(a, y, u, odds)
    # An infinite constant, such as an attention mask, would otherwise give inf - inf.
    steers = jnp.isfinite(z)
    moved = move_leaf(stored, jnp.where(steers, z, y + u), seed, rate)
    new = jnp.where(steers, primal_update(moved.average.astype(dtype) - a, u, c, one_minus_c), u)
    return moved, sharded_like(new.astype(dtype_of(update)), update)


@jax.jit
def _skipped(param: Leaf, update: jax.Array, shares: _Shares) -> jax.Array:
    """The update of a step on which the average stays, and so need not be fetched."""
    u, (c, one_minus_c, _) = cast((update, shares), working_dtype(update.dtype))
    new = primal_update(jnp.zeros_like(u), u, c, one_minus_c)
    return jnp.where(sharded_like(jnp.isfinite(param), u), new, u).astype(update.dtype)
