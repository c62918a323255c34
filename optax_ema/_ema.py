"""The average of the parameters: the one place where an average moves."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ema import _checks
from optax_ema._checks import Count, Scalar, Schedule
from optax_ema._decays import COPY, Decay, as_decays, choose, ema_warmup_schedule
from optax_ema._masks import Mask, check_mask, selected
from optax_ema._placement import copy_of, scalar_beside, zeros_like
from optax_ema._precision import (
    BFLOAT16,
    cast,
    check_state_dtype,
    dtype_of,
    is_float,
    is_key,
    rounding_seed,
    storage_dtype,
    store,
    widen,
    working_dtype,
)
from optax_ema._stride import only_if
from optax_ema._trees import Leaves, Path, PyTree, check_numeric

# The extra argument by which `update_ema` says that `params` is the target itself. Unlike a method
# of the transformation, it gets through `chain`, `masked` and `inject_hyperparams`.
TOWARD_PARAMS = "_optax_ema_toward_params"


class ParamsEmaState(NamedTuple):
    """The state of every average. Read it with `ema_params`.

    Attributes:
        ema_count: The calls so far, skipped ones included.
        ema_decay: The last decay applied: 0 at first and for a copy, and kept over skips.
        ema_params: The average, ready to use, with `optax.MaskedNode()` for masked-out leaves.
        ema_weight: If debiased, the total weight of the updates so far; else None.
        ema_residual: If compensated, what rounding has left out of the average; else None.
        ema_profile: For a power average, a dict of `sigma_rel` and `update_every`; else None.
    """

    ema_count: jax.Array
    ema_decay: jax.Array
    ema_params: PyTree
    ema_weight: jax.Array | None
    ema_residual: PyTree | None
    ema_profile: dict[str, jax.Array] | None


def ema(
    decay: Scalar | Schedule | None = None,
    *,
    update_after_step: Count = 0,
    update_every: Count = 1,
    mask: Mask = None,
    state_dtype: Any = None,
    debias: bool = False,
    compensated: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """An exponential moving average of the parameters. It goes last in the chain.

    Updates pass through unchanged. The average `a` starts as a copy of the parameters and follows
    `x`, the parameters once updated. On call `n`, counted from 0:

        if n % update_every != 0:      nothing
        elif n < update_after_step:    a = x
        else:                          a += (1 - decay(n - update_after_step)) * (x - a)

    Integer and bool leaves are copied. `optax.ema` is another thing: it averages the updates.

    Args:
        decay: A float in [0, 1], or a schedule, whose values are clipped to that range. None is
            `ema_warmup_schedule()`.
        update_after_step: Until this call, the average is a copy of the parameters.
        update_every: The stride. The decay is per update, and is not adjusted for it.
        mask: A tree of bools, a prefix of one, or a function of the parameters. True is averaged;
            the rest takes no memory.
        state_dtype: Of the average. None is the parameters' dtype, but at least float32.
            `"bfloat16"` halves its memory, and rounds stochastically.
        debias: Gives the initial parameters no weight once there is an update.
        compensated: Keeps what rounding leaves out in a second array, for decays of 0.99999 and
            above.

    Examples:
        >>> tx, params = optax.chain(optax.sgd(1.0), oe.ema(0.5)), jnp.array(0.0)
        >>> state = tx.init(params)
        >>> for grad in (1.0, 3.0):
        ...     updates, state = tx.update(jnp.array(grad), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params, oe.ema_params(state, params))
        -4.0 -2.25
    """
    decay_at = as_decays(ema_warmup_schedule() if decay is None else decay)
    start = _checks.whole("update_after_step", update_after_step, 0)
    every = _checks.whole("update_every", update_every, 1)
    if _checks.flag("debias", debias) and isinstance(start, int) and start > 0:
        raise ValueError(
            f"debias=True does nothing with update_after_step={start}, whose copies already "
            "forget the initial parameters. Drop one of the two."
        )

    def plan(n: jax.Array) -> tuple[jax.Array, Decay]:
        k, due, copies = _clock(n, start, every)
        return due, choose(copies, COPY, decay_at(k))

    return average(plan, every, mask, state_dtype, compensated, debias=debias)


@jax.jit
def _clock(n: jax.Array, start: Count, every: Count) -> tuple[jax.Array, jax.Array, jax.Array]:
    return jnp.maximum(n - start, 0), n % every == 0, n < start


def average(
    plan: Callable[[jax.Array], tuple[jax.Array, Decay]],
    every: Count,
    mask: Mask,
    state_dtype: Any,
    compensated: bool,
    *,
    debias: bool = False,
    sigma_rel: Scalar | None = None,
) -> optax.GradientTransformationExtraArgs:
    """An average that follows `plan`: whether call `n` updates it, and with which decay."""
    check_mask(mask)
    state_dtype = check_state_dtype(state_dtype)
    if _checks.flag("compensated", compensated) and state_dtype == BFLOAT16:
        raise ValueError(
            "compensated=True with state_dtype=bfloat16 takes the memory of float32 and is less "
            "exact. Drop one of the two."
        )
    strided = not isinstance(every, int) or every > 1

    def init(params: PyTree) -> ParamsEmaState:
        leaves = Leaves(params)
        kept = {path: leaves[path] for path in selected(mask, params)}
        check_numeric(kept)
        scalar = functools.partial(scalar_beside, leaves.values())

        def tree_of(make: Callable[[Any, Any], Any]) -> PyTree:
            made = {path: make(x, storage_dtype(x, state_dtype)) for path, x in kept.items()}
            return leaves.rebuild(dict.fromkeys(leaves, optax.MaskedNode()) | made)

        return ParamsEmaState(
            ema_count=scalar(0, jnp.int32),
            ema_decay=scalar(0, float),
            ema_params=tree_of(copy_of),
            ema_weight=scalar(0, float) if debias else None,
            ema_residual=tree_of(zeros_like) if compensated else None,
            ema_profile=None
            if sigma_rel is None
            else {"sigma_rel": scalar(sigma_rel, float), "update_every": scalar(every, jnp.int32)},
        )

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ParamsEmaState]:
        averages, residuals = Leaves(state.ema_params), Leaves(state.ema_residual)
        if averages:
            _checks.require_params(params, "an average")
        weights, steps = averages.match(Leaves(params), "params"), {}
        if TOWARD_PARAMS not in extra_args:
            steps = averages.match(Leaves(updates), "updates", optional=True)
        flat = state._replace(ema_params=dict(averages), ema_residual=dict(residuals))
        new = _step(flat, weights, steps, *plan(state.ema_count), strided)
        return updates, new._replace(
            ema_params=averages.rebuild(new.ema_params),
            ema_residual=residuals.rebuild(new.ema_residual),
        )

    return optax.GradientTransformationExtraArgs(init, update)


def updated(param: jax.Array, step: jax.Array | None) -> jax.Array:
    """The very expression of the caller's own `apply_updates`, so that XLA computes it once."""
    if step is None or dtype_of(step) == jax.dtypes.float0:
        return param
    with jax.numpy_dtype_promotion("standard"):
        return optax.apply_updates(param, step)


@functools.partial(jax.jit, static_argnames="strided")
def _step(
    state: Any,
    params: dict[Path, Any],
    steps: dict[Path, Any],
    due: jax.Array,
    decay: Decay,
    strided: bool,
) -> Any:
    """One call, on a state whose trees have been laid out by path."""
    keep, take = cast(decay, state.ema_decay.dtype)
    weight = state.ema_weight
    if weight is not None:
        total = weight + take * (1 - weight)
        first = jnp.sign(take)  # Exactly a copy, however the device divides.
        take = jnp.where(weight > 0, take / jnp.where(weight > 0, total, 1), first)
        weight = jnp.where(due, total, weight)

    targets = {path: updated(param, steps.get(path)) for path, param in params.items()}
    moving = (state.ema_params, state.ema_residual)
    inputs = (targets, take, rounding_seed(state.ema_count))
    averages, residuals = only_if(_move, due, moving, inputs) if strided else _move(moving, inputs)
    return state._replace(
        ema_count=optax.safe_increment(state.ema_count),
        ema_decay=jnp.where(due, keep, state.ema_decay),
        ema_params=averages,
        ema_weight=weight,
        ema_residual=residuals,
    )


def _move(moving: Any, inputs: Any) -> tuple[dict[Path, Any], dict[Path, Any]]:
    (averages, residuals), (targets, take, seed) = moving, inputs
    new = {p: _move_leaf(a, residuals.get(p), targets[p], take, seed) for p, a in averages.items()}
    return {path: new[path][0] for path in averages}, {path: new[path][1] for path in residuals}


@jax.jit  # Leaves of one shape are traced once.
def _move_leaf(a: Any, residual: Any, x: Any, take: jax.Array, seed: jax.Array) -> tuple[Any, Any]:
    if not is_float(a):
        return (x if is_key(a) else cast(x, a.dtype)), residual
    stored, dtype = a.dtype, working_dtype(a.dtype)
    a, x, rate = a.astype(dtype), widen(x, dtype), take.astype(dtype)

    # Kahan's summation, where there is a residual: the true average is `a + residual`.
    change = _scale(rate, a - x) if residual is None else _scale(rate, a - x + residual) - residual
    # With a decay of 1, or an infinite constant such as an attention mask, it may be NaN.
    moves = abs(a) < jnp.where(take == 0, 0, jnp.inf).astype(a.real.dtype)
    # It is subtracted because -0.0 - 0.0 keeps its sign, and -0.0 + 0.0 does not.
    moved = jnp.where(moves, a - change, a)
    # a - 1 * (a - x) is not x in floating point, so a copy takes its own branch.
    new = jnp.where(take == 1, x, moved)
    if residual is not None:
        residual = jnp.where(take == 1, 0, jnp.where(moves, (a - new) - change, residual))
    return store(new, stored, seed), residual


@jax.custom_jvp
def _scale(rate: jax.Array, gap: jax.Array) -> jax.Array:
    """`rate * gap`, where an infinite gap does not spoil the derivative in `rate`.

    Clearing such gaps in the step itself would slow the CPU's loop by a third.
    """
    return rate * gap


@_scale.defjvp
def _scale_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (rate, gap), (d_rate, d_gap) = primals, tangents
    return _scale(rate, gap), rate * d_gap + d_rate * jnp.where(jnp.isfinite(gap), gap, 0)
