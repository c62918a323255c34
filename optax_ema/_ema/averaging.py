"""The transformation behind every average: the one place where an average moves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ema._base import checks, disagreement, host
from optax_ema._base.dtypes import (
    BFLOAT16,
    cast,
    check_state_dtype,
    dtype_of,
    is_float,
    is_key,
    storage_dtype,
    widen,
    working_dtype,
)
from optax_ema._base.leafwise import ByPath, LeafSeed, move_leaves
from optax_ema._base.masks import check_mask, selected
from optax_ema._base.placement import copy_of, scalars_beside, zeros_like
from optax_ema._base.resharding import following, sharded_like
from optax_ema._base.trees import Leaves, check_numeric
from optax_ema._base.types import Count, DType, Leaf, Mask, Params, PyTree, Scalar, Updates
from optax_ema._base.variables import without_eager_sharding
from optax_ema._ema import ParamsEmaState, agreement
from optax_ema._math import average as formulas
from optax_ema._math.rounding import Stream, round_to, seed_for
from optax_ema._schedules.decay_pair import Decay

# The extra argument by which `update_ema` says that `params` is the target itself. Unlike a method
# of the transformation, it gets through `chain`, `masked` and `inject_hyperparams`.
TOWARD_PARAMS = "_optax_ema_toward_params"
# The extra argument by which `primal_averaging` puts a function in the place of `move_all`.
MOVE_ALL = "_optax_ema_move_all"


def averaging(
    on_call: Callable[[jax.Array], tuple[jax.Array, Decay]],
    every: Count,
    mask: Mask,
    state_dtype: DType,
    compensated: bool,
    offload: bool,
    *,
    debias: bool = False,
    sigma_rel: Scalar | None = None,
) -> optax.GradientTransformationExtraArgs:
    """An average for which `on_call(n)` says whether call `n` updates it, and with which decay."""
    check_mask(mask)
    state_dtype = check_state_dtype(state_dtype)
    if checks.flag("compensated", compensated) and state_dtype == BFLOAT16:
        raise ValueError(
            "compensated=True with state_dtype=bfloat16 takes the memory of float32 and is less "
            "exact. Drop one of the two."
        )
    if checks.flag("offload", offload):
        host.check_supported()
    profile = None if sigma_rel is None else {"sigma_rel": sigma_rel, "update_every": every}
    strided = not isinstance(every, int) or every > 1

    def init(params: Params) -> ParamsEmaState:
        leaves = Leaves(params)
        kept = selected(mask, params)
        check_numeric(leaves, kept)
        scalar = scalars_beside(leaves.values())

        def tree_of(make: Callable[[Leaf, DType], Leaf]) -> PyTree:
            place = host.to_host if offload else host.to_device
            made = {p: place(make(x, storage_dtype(x, state_dtype))) for p, x in kept.items()}
            tree = leaves.rebuild(dict.fromkeys(leaves, optax.MaskedNode()) | made)
            return without_eager_sharding(tree) if offload else tree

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
        updates: Updates, state: ParamsEmaState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, ParamsEmaState]:
        agreement.check_options(state, debias, compensated, profile is not None)
        averages, residuals = Leaves(state.ema_params), Leaves(state.ema_residual)
        if averages:
            checks.require_params(params, "an average")
        live, steps = Leaves(params), None if TOWARD_PARAMS in extra_args else Leaves(updates)
        weights = averages.match(live, "params")
        changes = {} if steps is None else averages.match(steps, "updates", optional=True)
        agreement.check_leaves(averages, live, steps, mask)
        disagreement.check_dtypes(averages, weights, state_dtype)

        due, decay = on_call(state.ema_count)
        without_leaves = state._replace(ema_params=None, ema_residual=None)
        new, seed, rate = _step_scalars(without_leaves, due, decay, profile)
        stored = {path: Stored(leaf, residuals.get(path)) for path, leaf in averages.items()}
        inputs = {path: (param, changes.get(path)) for path, param in weights.items()}
        moved, replaced = extra_args.get(MOVE_ALL, move_all)(
            stored, inputs, seed, rate, due if strided else None, bool(offload)
        )
        return steps.rebuild(replaced) if steps and replaced else updates, new._replace(
            ema_params=averages.rebuild({path: leaf.average for path, leaf in moved.items()}),
            ema_residual=residuals.rebuild({path: leaf.residual for path, leaf in moved.items()}),
        )

    fetching = host.fetching_state(update, except_for=("ema_params", "ema_residual"))
    return optax.GradientTransformationExtraArgs(init, fetching)


class Stored(NamedTuple):
    """What the state holds for one leaf."""

    average: Leaf
    residual: Leaf


def move_all(
    stored: ByPath,
    inputs: ByPath,
    seed: jax.Array,
    rate: jax.Array,
    due: jax.Array | None,
    offload: bool,
) -> tuple[ByPath, ByPath]:
    """Each leaf moved toward its parameter plus its update, and the updates to replace: none."""
    return move_leaves(move_leaf, stored, updated, inputs, seed, rate, due, offload), {}


@jax.jit  # Leaves of one shape are traced once.
def move_leaf(stored: Stored, target: Leaf, seed: LeafSeed, rate: jax.Array) -> Stored:
    a, residual = stored
    if not is_float(a):
        return Stored(following(target if is_key(a) else cast(target, a.dtype), a), residual)
    dtype = working_dtype(a.dtype)
    copies, keeps = rate == 1, rate == 0
    a, x, rate = a.astype(dtype), widen(sharded_like(target, a), dtype), rate.astype(dtype)

    if residual is None:
        moved = formulas.move_average(a, x, rate)
    else:
        decrement = formulas.kahan_decrement(a, residual, x, rate)
        moved = a - decrement
    # a + 1 * (x - a) is not x in floating point, so a copy takes its own branch. An element that is
    # not finite takes it too: so one bad value does not end an average, and an infinite constant
    # such as an attention mask stays as it is.
    moves = abs(a) < jnp.where(copies, 0, jnp.inf).astype(a.real.dtype)
    new = jnp.where(keeps, a, jnp.where(moves, moved, x))
    if residual is not None:
        lost = formulas.kahan_residual(a, decrement, new)
        residual = jnp.where(keeps, residual, jnp.where(moves, lost, 0))
    return Stored(round_to(new, stored.average.dtype, seed.get(), Stream.AVERAGE), residual)


@jax.jit
def _step_scalars(
    state: ParamsEmaState, due: jax.Array, decay: Decay, profile: dict[str, Scalar] | None
) -> tuple[ParamsEmaState, jax.Array, jax.Array]:
    """The state's scalars after this call, and the seed and the rate that its leaves move by."""
    value, rate = cast(decay, state.ema_decay.dtype)
    weight = state.ema_weight
    if weight is not None:
        total, rate = formulas.debias(weight, rate)
        value, weight = 1 - rate, jnp.where(due, total, weight)
    new = state._replace(
        ema_count=optax.safe_increment(state.ema_count),
        ema_decay=jnp.where(due, value, state.ema_decay),
        ema_weight=weight,
        ema_profile=agreement.next_profile(state, profile),
    )
    return new, seed_for(state.ema_count), rate


def updated(param: jax.Array, update: jax.Array | None) -> jax.Array:
    """The very expression of the caller's own `apply_updates`, so that XLA computes it once."""
    if update is None or dtype_of(update) == jax.dtypes.float0:
        return param
    update = sharded_like(update, param)
    if is_float(param) and dtype_of(param).itemsize == 1:  # JAX promotes no float8.
        return (cast(param, jnp.float32) + cast(update, jnp.float32)).astype(dtype_of(param))
    with jax.numpy_dtype_promotion("standard"):
        return optax.apply_updates(param, update)
