"""Skipping a step whose gradients are not finite, with no second copy of the optimizer's state."""

import functools

import jax
import jax.numpy as jnp
import optax

from optax_ema._common import checks, storage
from optax_ema._common.dtypes import NEGATIVE_ZERO, dtype_of, is_float
from optax_ema._common.sharding.placing import scalar_factory
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Count, Leaf, OptState, Params, PyTree, Updates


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
        in_a_row = optax.safe_increment(state.notfinite_count)
        in_total = optax.safe_increment(state.total_notfinite)
        is_applied = is_finite | (in_a_row.astype(float) > limit)

        def run_inner(updates_and_state: tuple[Updates, OptState]) -> tuple[Updates, OptState]:
            return inner.update(*updates_and_state, params, **extra_args)

        if storage.is_offloaded(state.inner_state):
            # A select would need all of an offloaded EMA on the device, and a branch does not.
            inputs = (_zeros_unless(is_applied, updates), state.inner_state)
            updates, inner_state = storage.run_if(is_applied, run_inner, inputs)
        else:
            # This restates the test above. If they shared it, XLA would compute it along with
            # `is_applied`, and `_safe_leaf` would have to wait for that after all.
            gives_up = state.notfinite_count.astype(float) > limit - 1
            safe_updates = _safe_input(updates, is_applied, gives_up)
            updates, inner_state = run_inner((safe_updates, state.inner_state))
            updates = _zeros_unless(is_applied, updates)
            select = functools.partial(jnp.where, is_applied)
            inner_state = jax.tree.map(select, inner_state, state.inner_state)

        return updates, optax.ApplyIfFiniteState(
            notfinite_count=jnp.where(is_finite, 0, in_a_row),
            last_finite=is_finite,
            total_notfinite=jnp.where(is_finite, state.total_notfinite, in_total),
            inner_state=inner_state,
        )

    wrapped = storage.with_state_on_device(update, except_for=("inner_state",))
    return optax.GradientTransformationExtraArgs(init, wrapped)


def _all_finite(grads: Updates) -> jax.Array:
    """Returns whether no gradient holds a NaN or an infinity."""
    is_finite = [jnp.isfinite(grad).all() for grad in Leaves(grads).values() if is_float(grad)]
    return jnp.array(is_finite, bool).all()


def _zeros_unless(is_applied: jax.Array, updates: Updates) -> Updates:
    """Returns the updates, or zeros like them if the step is skipped."""
    return Leaves(updates).map(functools.partial(_keep_where, is_applied))


def _keep_where(condition: jax.Array, leaf: Leaf) -> jax.Array:
    """Returns `leaf` where `condition` is True, and zeros elsewhere."""
    return jnp.where(condition, leaf, jnp.asarray(NEGATIVE_ZERO, dtype_of(leaf)))


def _safe_input(grads: Updates, is_applied: jax.Array, gives_up: jax.Array) -> Updates:
    """Returns the gradients for the inner transformation, which gets zeros on a skipped step.

    Its results are then discarded, but if they were NaN, so would be any derivative through them.
    """
    if not checks.is_traced(is_applied):
        return _zeros_unless(is_applied, grads)

    def make_safe(grad: Leaf) -> Leaf:
        return _safe_leaf(grad, is_applied, gives_up) if is_float(grad) else grad

    return Leaves(grads).map(make_safe)


@jax.custom_jvp
def _safe_leaf(grad: jax.Array, is_applied: jax.Array, gives_up: jax.Array) -> jax.Array:
    """In a compiled step that is not differentiated, zeroes only the elements that are not finite.

    That does not wait for `is_applied`. So one pass over the gradients serves both for that and for
    the norm of `clip_by_global_norm`, where two would move 4 more bytes per float32 parameter.
    """
    # With `isfinite`, a GPU may store the mask in order to share it with `_all_finite`.
    return _keep_where((abs(grad) < jnp.inf) | gives_up, grad)


@_safe_leaf.defjvp
def _differentiate_safe_leaf(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    """Zeroes a skipped step's whole gradient, since its finite elements may overflow later."""
    grad, is_applied, _ = primals
    grad_tangent, *_ = tangents
    return _keep_where(is_applied, grad), _keep_where(is_applied, grad_tangent)
