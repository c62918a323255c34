"""Skipping a step whose gradients are not finite, with no second copy of the optimizer's state."""

import functools

import jax
import jax.numpy as jnp
import optax

from optax_ema._common import checks, storage
from optax_ema._common.dtypes import NEGATIVE_ZERO, dtype_of, is_float
from optax_ema._common.sharding.placing import scalar_factory
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Count, Leaf, OptState, Params, Updates


def apply_if_finite(
    inner: optax.GradientTransformation, max_consecutive_errors: Count
) -> optax.GradientTransformationExtraArgs:
    """Skips the step if a gradient holds a NaN or an infinity.

    A skipped step gives updates of zero, and leaves the state of `inner` as it was. This has the
    arguments, the state and the results of `optax.apply_if_finite`, so a checkpoint of either
    restores into the other. Optax skips by a branch, through which a GPU's compiler may copy the
    whole state. This always runs `inner`, and then keeps each element's new or old value.

    Args:
        inner: The whole chain, with its EMA.
        max_consecutive_errors: The most steps in a row to skip. The next one is applied whatever
            its gradients are, so that a run that has diverged does not stand still unnoticed.

    Examples:
        >>> tx, params = oe.apply_if_finite(optax.chain(oe.nadam(), oe.ema()), 5), jnp.ones(2)
        >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(params), params)
        >>> print(optax.apply_updates(params, updates), state.total_notfinite)
        [1. 1.] 1
    """
    inner = checks.transformation("inner", inner)
    limit = checks.non_negative("max_consecutive_errors", max_consecutive_errors)

    def init(params: Params) -> optax.ApplyIfFiniteState:
        make_scalar = scalar_factory(Leaves(params).values())
        return optax.ApplyIfFiniteState(
            notfinite_count=make_scalar(0, jnp.int32),
            last_finite=make_scalar(True, jnp.bool_),
            total_notfinite=make_scalar(0, jnp.int32),
            inner_state=inner.init(params),
        )

    def update(
        updates: Updates,
        state: optax.ApplyIfFiniteState,
        params: Params = None,
        **extra_args: object,
    ) -> tuple[Updates, optax.ApplyIfFiniteState]:
        fields = optax.ApplyIfFiniteState._fields
        checks.check_state_class(state, params, fields, "apply_if_finite")
        is_finite = _all_finite(updates)
        in_a_row = jnp.where(is_finite, 0, optax.safe_increment(state.notfinite_count))
        in_total = jnp.where(
            is_finite, state.total_notfinite, optax.safe_increment(state.total_notfinite)
        )
        is_applied = is_finite | (in_a_row.astype(float) > limit)

        # The results of a skipped step are discarded. But if they were NaN, so would be any
        # derivative through them.
        updates = _zeros_unless(is_applied, updates)
        updates, new_inner_state = inner.update(updates, state.inner_state, params, **extra_args)

        updates = _zeros_unless(is_applied, updates)
        inner_state = _select_state(is_applied, new_inner_state, state.inner_state)
        return updates, optax.ApplyIfFiniteState(in_a_row, is_finite, in_total, inner_state)

    wrapped = storage.with_state_on_device(update, except_for=("inner_state",))
    return optax.GradientTransformationExtraArgs(init, wrapped)


def _all_finite(grads: Updates) -> jax.Array:
    """Returns whether no gradient holds a NaN or an infinity."""
    is_finite = [jnp.isfinite(grad).all() for grad in Leaves(grads).values() if is_float(grad)]
    return jnp.array(is_finite, bool).all()


def _zeros_unless(is_applied: jax.Array, updates: Updates) -> Updates:
    """Returns the updates, or zeros like them if the step is skipped."""

    def select(update: Leaf) -> jax.Array:
        zero = jnp.asarray(NEGATIVE_ZERO, dtype_of(update))
        return jnp.where(is_applied, update, zero)

    return Leaves(updates).map(select)


def _select_state(is_applied: jax.Array, new_state: OptState, old_state: OptState) -> OptState:
    """Returns the new state, or the old one if the step is skipped."""
    return jax.tree.map(functools.partial(jnp.where, is_applied), new_state, old_state)
