"""The `init` and `update` of every average."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from optax_ema._common import checks, storage
from optax_ema._common.dtypes import cast, is_half
from optax_ema._common.masks import check_mask, selected_leaves
from optax_ema._common.sharding.placing import copy_of, scalar_factory, zeros_like
from optax_ema._common.storage import ByPath, Storage
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Count, DType, Mask, Params, Scalar, Updates
from optax_ema._ema import ParamsEmaState, formulas
from optax_ema._ema.checks import check_leaves, check_options, next_profile
from optax_ema._ema.leaves import (
    Averaged,
    Pace,
    Rate,
    TowardParams,
    TowardUpdated,
    rule_of,
    updated,
)
from optax_ema._ema.start import FRESH_MARK, is_fresh, start_if_fresh, without_fresh_mark
from optax_ema._schedules.decay_pair import Decay

# From the count of a call: whether that call updates the average, and with which decay.
OnCall: TypeAlias = Callable[[jax.Array], tuple[jax.Array, Decay]]


@dataclasses.dataclass(frozen=True, eq=False)
class AverageInit:
    """The `init` function of an average, with what `ema_window` needs to know about it.

    A wrapper that keeps the average's state, such as `switch_ema`, keeps its `init` too.
    """

    function: Callable[[Params], ParamsEmaState]
    on_call: OnCall
    debias: bool

    def __call__(self, params: Params) -> ParamsEmaState:
        return self.function(params)


def averaging(
    on_call: OnCall,
    every: Count,
    mask: Mask,
    state_dtype: DType,
    compensated: bool,
    offload: bool,
    *,
    starts_with_copy: bool,
    debias: bool = False,
    sigma_rel: Scalar | None = None,
) -> optax.GradientTransformationExtraArgs:
    """An average for which `on_call(n)` says whether call `n` updates it, and with which decay.

    If `starts_with_copy`, the first call is known to overwrite whatever `init` saw.
    """
    check_mask(mask)
    holding = Storage(state_dtype, offload)
    if checks.boolean("compensated", compensated) and holding.is_low_precision:
        raise ValueError(
            "compensated=True with state_dtype=bfloat16 takes the memory of float32 and is less "
            "exact. Drop one of the two."
        )
    profile = None if sigma_rel is None else {"sigma_rel": sigma_rel, "update_every": every}
    strided = not isinstance(every, int) or every > 1

    def init(params: Params) -> ParamsEmaState:
        leaves = Leaves(params)
        kept = selected_leaves(mask, params)
        checks.check_numeric(leaves, kept)
        scalar = scalar_factory(leaves.values())
        return ParamsEmaState(
            ema_count=scalar(0, jnp.int32),
            ema_decay=scalar(FRESH_MARK, float),
            ema_params=holding.init(copy_of, params, kept),
            ema_weight=scalar(0, float) if debias else None,
            ema_residual=holding.init(zeros_like, params, kept) if compensated else None,
            ema_profile=None
            if sigma_rel is None
            else {"sigma_rel": scalar(sigma_rel, float), "update_every": scalar(every, jnp.int32)},
        )

    def update(
        updates: Updates, state: ParamsEmaState, params: Params = None, **extra_args: object
    ) -> tuple[Updates, ParamsEmaState]:
        checks.check_state_class(state, params, ParamsEmaState._fields, "an average")
        check_options(state, debias, compensated, profile is not None)
        averages, residuals = Leaves(state.ema_params), Leaves(state.ema_residual)
        rule, live = rule_of(state), Leaves(params)
        steps = None if isinstance(rule, TowardParams) else Leaves(updates)
        if averages or steps:
            checks.require_params(params, "an average")
        weights, changes = averages.match(live, "params"), ByPath()
        if steps is not None:
            averages.match(steps, "updates", optional=True)
            checks.check_no_float8_updates(steps, live)
            # A weight in half precision has its step rounded, whether or not it is averaged.
            weights |= {path: leaf for path, leaf in live.items() if is_half(leaf)}
            changes = {path: steps[path] for path in weights if path in steps}
        unwanted = check_leaves(averages, params, steps, mask)
        holding.warn_of_other_dtypes(averages, weights)

        due, decay = on_call(state.ema_count)
        without_leaves = state._replace(ema_params=None, ema_residual=None)
        is_narrow = any(map(storage.is_low_precision, averages.values()))
        new, rate, seed = _step_scalars(without_leaves, due, decay, profile, is_narrow)
        held = {path: Averaged(leaf, residuals.get(path)) for path, leaf in averages.items()}
        copied = {path: held.pop(path) for path in unwanted}
        pace = Pace(state.ema_count, rate, seed, due if strided else None)
        held, replaced = holding.offload_if_asked(held), ByPath()
        # `update_ema` never sees the weights before a step, and `primal_averaging` starts itself.
        if type(rule) is TowardUpdated and not starts_with_copy:
            fresh = is_fresh(state.ema_count, state.ema_decay)
            held, replaced = start_if_fresh(fresh, held, weights, changes, strided)
        moved, rounded = rule.move(held, weights, changes | replaced, pace)
        replaced |= rounded
        for path, (average, residual) in copied.items():
            weight = updated(weights[path], replaced.get(path, changes.get(path)))
            moved[path] = Averaged(storage.store_like(weight, average), residual)
        return steps.rebuild(replaced) if steps and replaced else updates, new._replace(
            ema_params=averages.rebuild({path: leaf.average for path, leaf in moved.items()}),
            ema_residual=residuals.rebuild({path: leaf.residual for path, leaf in moved.items()}),
        )

    fetching = storage.with_state_on_device(update, except_for=("ema_params", "ema_residual"))
    return optax.GradientTransformationExtraArgs(AverageInit(init, on_call, debias), fetching)


@functools.partial(jax.jit, static_argnames="is_narrow")
def _step_scalars(
    state: ParamsEmaState,
    due: jax.Array,
    decay: Decay,
    profile: dict[str, Scalar] | None,
    is_narrow: bool,
) -> tuple[ParamsEmaState, Rate, jax.Array]:
    """The state's scalars after this call, and the rate and the seed that its leaves move by."""
    value, rate = cast(decay, state.ema_decay.dtype)
    weight, r = state.ema_weight, storage.centered_uniform(storage.seed_for(state.ema_count))
    if weight is not None:
        total, rate = formulas.debias(weight, rate, formulas.dither_for(rate, r))
        value, weight = 1 - rate, jnp.where(due, total, weight)
    new = state._replace(
        ema_count=optax.safe_increment(state.ema_count),
        ema_decay=jnp.where(due, value, without_fresh_mark(state.ema_decay)),
        ema_weight=weight,
        ema_profile=next_profile(state, profile),
    )
    seed = storage.seed_for(state.ema_count, rate)
    if is_narrow:
        return new, Rate(formulas.coarse_rate(rate, r), None), seed
    return new, Rate(rate, formulas.dither_for(rate, r)), seed
