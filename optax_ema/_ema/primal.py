"""Generalized Primal Averaging (arXiv 2512.17131).

There are three sets of weights. The optimizer's update `u` moves the *iterate* `z`. The EMA `a`
follows `z`. The model's parameters, at which gradients are taken, are y = c * a + (1 - c) * z.
Only `y` and `a` are stored, so each step recovers `z` from them, and then replaces `u` by the
update that takes `y` to its new value.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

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
from optax_ema._ema.formulas import scale_gap
from optax_ema._ema.leaf import EmaLeaf, StepSize, apply_update, move_leaf
from optax_ema._ema.start import start_leaf_if
from optax_ema._ema.state_checks import check_is_plain_ema
from optax_ema._ema.targets import (
    StepScalars,
    TowardParams,
    TowardUpdated,
    target_of,
    update_toward,
)
from optax_ema._rounding import rounded_updates


def primal_averaging(
    tx: optax.GradientTransformation, interpolation: Scalar = 0.7
) -> optax.GradientTransformationExtraArgs:
    """Generalized Primal Averaging (arXiv 2512.17131). It wraps an EMA, and takes its place.

    The optimizer moves `z`, the EMA `a` follows `z`, and the parameters `y`, at which gradients
    are taken, lie between the two. With `u` the incoming update and `c` the interpolation::

        z = a + (y - a) / (1 - c) + u
        a = the step of `tx` toward z
        update = c*a + (1-c)*z - y

    `z` is not stored, so the state is the EMA's own. It starts from the parameters of the first
    update. Evaluate `ema_params`. Leaves that are masked out or not floats, and elements that are
    not finite, keep `u`. The updates of half-precision weights are then rounded, as in `ema`.
    `update_ema` changes no parameters, so there it is only `tx`.

    Args:
        tx: An `ema` or a preset. The paper has `ema(0.9967)`, and `presets.swa()` gives
            Schedule-Free.
        interpolation: The EMA's share in the parameters, in [0, 1). 0 is `tx` alone.

    Returns:
        A transformation that takes the place of `tx` in the chain, and has the same state.

    Examples:
        >>> tx = oe.primal_averaging(oe.ema(0.75), interpolation=0.5)
        >>> update, state = tx.update(4.0, tx.init(0.0), 0.0)  # z goes from 0 to 4.
        >>> print(oe.ema_params(state), update)
        1.0 2.5
    """
    c = checks.beta("interpolation", interpolation)
    check_is_plain_ema(tx)
    toward_iterate = TowardIterate(c, one_minus_c=1 - c, odds=c / (1 - c))

    def update(
        updates: Updates, state: OptState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        outer_target = target_of(state)
        if isinstance(outer_target, TowardIterate):
            raise TypeError("tx is itself a primal_averaging. Wrap the EMA only once.")
        if isinstance(outer_target, TowardParams):  # `update_ema` changes no parameters.
            return update_toward(outer_target, tx, updates, state, params, **extra_args)
        return update_toward(toward_iterate, tx, updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _new_iterate(a: jax.Array, y: jax.Array, u: jax.Array, odds: jax.Array) -> jax.Array:
    """Returns z = a + (y - a) / (1 - c) + u.

    It is written as y + u + c / (1 - c) * (y - a), so that c = 0 gives exactly y + u.
    """
    return y + (u + scale_gap(odds, y - a))


def _update_of_params(
    movement: jax.Array, u: jax.Array, c: jax.Array, one_minus_c: jax.Array
) -> jax.Array:
    """Returns c * a' + (1 - c) * z - y, for the EMA's `movement` a' - a.

    It is written as c * (a' - a) + (1 - c) * u. A small difference of whole weights would lose the
    update's digits.
    """
    return scale_gap(c, movement) + one_minus_c * u


class TowardIterate(NamedTuple):
    """The target `z`. The fields that derive from `c` are computed in Python's float64."""

    c: Scalar
    one_minus_c: Scalar
    odds: Scalar  # c / (1 - c)

    @jax.jit
    def move(
        self, leaves: ByPath, params: ByPath, updates: ByPath, scalars: StepScalars
    ) -> tuple[ByPath, ByPath]:
        """Returns the new leaves, and new updates for the averaged and half-precision weights."""
        # Only a float weight with an update has an iterate.
        trained = {}
        for path, update in updates.items():
            if path in leaves and is_float(params[path]):
                trained[path] = _TrainedLeaf(leaves[path], update)
        untrained = {path: leaf for path, leaf in leaves.items() if path not in trained}

        moved = _move_untrained(untrained, params, updates, scalars)
        is_offloaded = storage.is_offloaded(leaves)
        stepped = _step_trained(trained, params, scalars, self, is_offloaded)
        moved |= {path: leaf.ema for path, leaf in stepped.items()}
        new_updates = {path: leaf.update for path, leaf in stepped.items()}
        rounded = rounded_updates(params, updates | new_updates, scalars.count)
        return moved, new_updates | rounded


class _TrainedLeaf(NamedTuple):
    """A parameter's EMA and its update: the optimizer's before the step, and the new one after."""

    ema: EmaLeaf
    update: Leaf


def _move_untrained(
    leaves: ByPath, params: ByPath, updates: ByPath, scalars: StepScalars
) -> ByPath:
    """Moves the leaves that have no iterate as a plain EMA does, and copies on the first call."""
    is_first_call = scalars.count == 0
    value = jnp.where(is_first_call, 1, scalars.step_size.value)
    scalars = scalars._replace(step_size=scalars.step_size._replace(value=value))
    own_updates = {path: updates[path] for path in leaves if path in updates}
    moved, _ = TowardUpdated().move(leaves, params, own_updates, scalars)
    return moved


def _step_trained(
    leaves: ByPath, params: ByPath, scalars: StepScalars, target: TowardIterate, is_offloaded: bool
) -> ByPath:
    """Applies `_step_leaf` to each `_TrainedLeaf`.

    On a call that a stride skips, the EMA stays, but the updates must still become (1 - c) * u.
    """
    step_size = scalars.step_size
    is_due = scalars.is_due
    is_first_call = scalars.count == 0

    def step_all(leaves: ByPath, step_size: StepSize, only_if: jax.Array | None) -> ByPath:
        step = functools.partial(
            _step_leaf, step_size=step_size, target=target, is_first_call=is_first_call
        )
        return storage.update_leaves(step, leaves, scalars.seed, params, only_if)

    if is_due is None:
        return step_all(leaves, step_size, only_if=None)

    if not is_offloaded:
        # The parameters wait for the EMA, so a branch would cost more than it saves. A skipped
        # call takes a step of size 0.
        step_size = step_size._replace(value=jnp.where(is_due, step_size.value, 0))
        return step_all(leaves, step_size, only_if=None)

    # An offloaded EMA is fetched only when it is due. With a step size of 0, the new update does
    # not depend on the EMA's value, so for a skipped call the parameter can stand in for it.
    stepped = step_all(leaves, step_size, only_if=is_due)
    stand_ins = {}
    for path, leaf in leaves.items():
        stand_ins[path] = leaf._replace(ema=EmaLeaf(params[path], residual=None))
    skipped = step_all(stand_ins, jax.tree.map(jnp.zeros_like, step_size), only_if=None)
    for path, leaf in stepped.items():
        stepped[path] = leaf._replace(update=jnp.where(is_due, leaf.update, skipped[path].update))
    return stepped


@jax.jit  # Leaves of one shape are traced once.
def _step_leaf(
    leaf: _TrainedLeaf,
    noise: Noise,
    param: Leaf,
    step_size: StepSize,
    target: TowardIterate,
    is_first_call: jax.Array,
) -> _TrainedLeaf:
    """Moves one leaf of the EMA toward its iterate, and computes the parameter's new update."""
    # The three sets of weights must start out equal, since any gap between y and a is taken for a
    # gap to the iterate. So at a count of 0, this replaces even values that were set on purpose.
    ema = start_leaf_if(is_first_call, leaf.ema, param)

    stored = storage.read(ema.average)
    dtype = jnp.promote_types(stored.dtype, compute_dtype(dtype_of(param)))
    param = sharded_like(param, stored)
    a = upcast(ema.average, dtype)
    y = upcast(param, dtype)
    u = upcast(sharded_like(leaf.update, stored), dtype)
    target = jax.tree.map(with_negative_zero, cast(target, dtype))

    # An infinite constant, such as an attention mask, gives inf - inf in z. It keeps its update.
    z = _new_iterate(a, y, u, target.odds)
    new_ema = move_leaf(ema, noise, jnp.where(jnp.isfinite(z), z, y + u), step_size)
    new_a = storage.read(new_ema.average).astype(dtype)
    is_finite = jnp.isfinite(z) & jnp.isfinite(new_a)
    update = _update_of_params(new_a - a, u, target.c, target.one_minus_c)
    update = jnp.where(is_finite, update, u)

    # While u is 0, y and a should meet at z and stop. But rounding to nearest can keep their gap
    # open. Say that a moves by 1 ulp, so that y is to move by c = 0.7 ulp. That rounds to
    # 1 ulp, so the gap is as before, and both would drift for ever. There, neither y nor a moves.
    if not is_half(param):  # Half precision is stochastically rounded.
        new_y = upcast(apply_update(param, update.astype(dtype_of(leaf.update))), dtype)
        moves_without_update = is_finite & (u == NEGATIVE_ZERO) & (new_y != y)
        is_drifting = moves_without_update & (abs(new_y - new_a) >= abs(y - a))
        new_ema = jax.tree.map(functools.partial(jnp.where, is_drifting), ema, new_ema)
        update = jnp.where(is_drifting, u, update)

    update = storage.write(update, leaf.update, noise, Stream.UPDATE)
    return _TrainedLeaf(new_ema, sharded_like(update, leaf.update))
