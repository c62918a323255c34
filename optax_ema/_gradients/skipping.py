"""Skipping a step whose gradients are not finite, with no second copy of the optimizer's state."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from optax_ema._common import checks, storage
from optax_ema._common.dtypes import NEGATIVE_ZERO, dtype_of, is_float
from optax_ema._common.sharding.placing import scalar_factory
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Count, Leaf, OptState, Params, PyTree, Updates

# The inner transformation's `update`, from the gradients and its state.
Step: TypeAlias = Callable[[Updates, OptState], tuple[Updates, OptState]]


def apply_if_finite(
    inner: optax.GradientTransformation, max_consecutive_errors: Count
) -> optax.GradientTransformationExtraArgs:
    """Skips the step if a gradient holds a NaN or an infinity.

    A skipped step gives updates of zero, and leaves the state of `inner` as it was. This has the
    arguments, the state and the results of `optax.apply_if_finite`, so a checkpoint of either
    restores into the other. Optax skips by a branch, through which a GPU's compiler may copy the
    whole state. On an accelerator this always runs `inner`, and then keeps each element's new or
    old value.

    Args:
        inner: The whole chain, with its EMA.
        max_consecutive_errors: The most steps in a row to skip. The next one is applied whatever
            its gradients are, so that a run that has diverged does not stand still unnoticed.

    Returns:
        A transformation whose state is an `optax.ApplyIfFiniteState`.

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

        # This restates the test above. If they shared it, XLA would compute it along with
        # `is_applied`, and `_without_nans` would have to wait for that after all.
        gives_up = state.notfinite_count.astype(float) > limit - 1

        def step(grads: Updates, inner_state: OptState) -> tuple[Updates, OptState]:
            return inner.update(grads, inner_state, params, **extra_args)

        updates, inner_state = _step_if(is_applied, gives_up, step, updates, state.inner_state)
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


def _step_if(
    is_applied: jax.Array, gives_up: jax.Array, step: Step, grads: Updates, state: OptState
) -> tuple[Updates, OptState]:
    """Returns `step(grads, state)` if `is_applied`, and otherwise zeros and the old state.

    `gives_up` says whether the step is applied even if a gradient is not finite.
    """
    if not checks.is_traced(is_applied):
        return _select(is_applied, step(_zeros_unless(is_applied, grads), state), state)
    step = jax.jit(step)  # The functions below then share one trace of it.

    def by_select() -> tuple[Updates, OptState]:
        safe_grads = Leaves(grads).map(functools.partial(_without_nans, is_applied, gives_up))
        return _select(is_applied, step(safe_grads, state), state)

    def by_branch() -> tuple[Updates, OptState]:
        return jax.lax.cond(is_applied, lambda: step(grads, state), skip)

    def skip() -> tuple[Updates, OptState]:
        # The step is here only for the types of its results, and XLA removes it.
        updates, new_state = step(_zeros_unless(False, grads), state)
        return _zeros_unless(False, updates), jax.tree.map(storage.with_type_of, state, new_state)

    # A select would need all of an offloaded EMA on the device.
    if storage.is_offloaded(state):
        return by_branch()
    # A GPU's compiler copies the state through a branch, and a CPU's through a select.
    return jax.lax.platform_dependent(cpu=by_branch, default=by_select)


def _select(
    is_applied: jax.Array, results: tuple[Updates, OptState], old_state: OptState
) -> tuple[Updates, OptState]:
    """Returns a step's updates and state, or zeros and the old state if it is skipped."""
    updates, new_state = results
    state = jax.tree.map(functools.partial(jnp.where, is_applied), new_state, old_state)
    return _zeros_unless(is_applied, updates), state


def _zeros_unless(is_applied: jax.Array | bool, updates: Updates) -> Updates:
    """Returns the updates, or zeros like them if the step is skipped."""
    return Leaves(updates).map(functools.partial(_keep_where, is_applied))


def _keep_where(condition: jax.Array | bool, leaf: Leaf) -> jax.Array:
    """Returns `leaf` where `condition` is True, and zeros elsewhere."""
    return jnp.where(condition, leaf, jnp.asarray(NEGATIVE_ZERO, dtype_of(leaf)))


def _without_nans(is_applied: jax.Array, gives_up: jax.Array, grad: Leaf) -> Leaf:
    """Returns a gradient for the inner step, with zeros where a skipped one is not finite.

    Zeroing all of it would have to wait for `is_applied`. As it is, one pass over the gradients
    serves both that and the norm of `clip_by_global_norm`.
    """
    return _zero_elements(is_applied, gives_up, grad) if is_float(grad) else grad


@jax.custom_jvp
def _zero_elements(is_applied: jax.Array, gives_up: jax.Array, grad: jax.Array) -> jax.Array:
    """Zeroes the elements that are not finite, unless the step `gives_up`."""
    # With `isfinite`, a GPU may store the mask in order to share it with `_all_finite`.
    return _keep_where((abs(grad) < jnp.inf) | gives_up, grad)


@_zero_elements.defjvp
def _zero_all_under_differentiation(primals: PyTree, tangents: PyTree) -> tuple[Leaf, Leaf]:
    """Zeroes a skipped step's whole gradient, since even its finite elements may overflow.

    The step's results are discarded, but if they were NaN, so would be any derivative through them.
    """
    is_applied, _, grad = primals
    _, _, grad_tangent = tangents
    return _keep_where(is_applied, grad), _keep_where(is_applied, grad_tangent)
