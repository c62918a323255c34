"""The `init` and `update` of every EMA. `ema` and `power_ema` differ only in their options."""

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
from optax_ema._common.storage import ByPath, StorageOptions
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Count, Mask, Params, Scalar, Updates
from optax_ema._ema import ParamsEmaState, formulas
from optax_ema._ema.leaf import EmaLeaf, StepSize, apply_update
from optax_ema._ema.start import FRESH_MARK, is_fresh, start_if_fresh, without_fresh_mark
from optax_ema._ema.state_checks import (
    check_state_fits_mask,
    check_state_fits_options,
    next_profile,
)
from optax_ema._ema.targets import StepScalars, TowardParams, TowardUpdated, target_of
from optax_ema._schedules.decay_pair import Decay

# From the number of calls so far: whether the next call is due, and the decay that it then uses.
CallSchedule: TypeAlias = Callable[[jax.Array], tuple[jax.Array, Decay]]


@dataclasses.dataclass(frozen=True, eq=False)
class EmaOptions:
    """The options of an EMA. Those that are not described here are as in `ema`.

    Attributes:
        call_schedule: Says whether a call is due, and with which decay.
        leaf_storage: Holds `state_dtype` and `offload`.
        starts_with_copy: Whether the first call is known to copy the weights. If it is not, the
            step has to replace what `init` saw by them, as start.py explains.
        sigma_rel: The EMA length of a `power_ema`, which its state records. None for an `ema`.
    """

    call_schedule: CallSchedule
    update_every: Count
    mask: Mask
    leaf_storage: StorageOptions
    compensated: bool
    starts_with_copy: bool
    debias: bool = False
    sigma_rel: Scalar | None = None

    @property
    def may_skip_calls(self) -> bool:
        """Whether a call may not be due. If this is False, the leaves move without asking."""
        return not isinstance(self.update_every, int) or self.update_every > 1

    @property
    def profile(self) -> dict[str, Scalar] | None:
        """The `ema_profile` that these options ask for."""
        if self.sigma_rel is None:
            return None
        return {"sigma_rel": self.sigma_rel, "update_every": self.update_every}


@dataclasses.dataclass(frozen=True, eq=False)
class EmaInit:
    """The `init` function of an EMA. It is an object, so that `ema_window` can read the options.

    A wrapper that keeps the EMA's state, such as `switch_ema`, keeps its `init` too.
    """

    options: EmaOptions

    def __call__(self, params: Params) -> ParamsEmaState:
        return _init(self.options, params)


def ema_transformation(options: EmaOptions) -> optax.GradientTransformationExtraArgs:
    """Returns the `init` and `update` of an EMA with these options."""
    check_mask(options.mask)
    if options.compensated and options.leaf_storage.is_low_precision:
        raise ValueError(
            "compensated=True with state_dtype=bfloat16 takes the memory of float32 and is less "
            "exact. Drop one of the two."
        )

    def update(
        updates: Updates, state: ParamsEmaState, params: Params = None, **extra_args: object
    ) -> tuple[Updates, ParamsEmaState]:
        return _update(options, updates, state, params)

    # Scalars that a user keeps on the host are fetched at once. The leaves come one at a time.
    wrapped = storage.with_state_on_device(update, except_for=("ema_params", "ema_residual"))
    return optax.GradientTransformationExtraArgs(EmaInit(options), wrapped)


def _init(options: EmaOptions, params: Params) -> ParamsEmaState:
    """Returns a fresh state that holds a copy of the parameters that the mask selects."""
    leaves = Leaves(params)
    averaged = selected_leaves(options.mask, params)
    checks.check_numeric(leaves, averaged)

    make_scalar = scalar_factory(leaves.values())
    averages = options.leaf_storage.init(copy_of, params, averaged)
    residuals = None
    if options.compensated:
        residuals = options.leaf_storage.init(zeros_like, params, averaged)
    profile = None
    if options.sigma_rel is not None:
        profile = {
            "sigma_rel": make_scalar(options.sigma_rel, float),
            "update_every": make_scalar(options.update_every, jnp.int32),
        }
    return ParamsEmaState(
        ema_count=make_scalar(0, jnp.int32),
        ema_decay=make_scalar(FRESH_MARK, float),
        ema_params=averages,
        ema_weight=make_scalar(0, float) if options.debias else None,
        ema_residual=residuals,
        ema_profile=profile,
    )


def _update(
    options: EmaOptions, updates: Updates, state: ParamsEmaState, params: Params
) -> tuple[Updates, ParamsEmaState]:
    """Takes one step. Float32 updates keep their values, except under `primal_averaging`."""
    # 1. Pair the leaves of the state, the parameters and the updates by path.
    checks.check_state_class(state, params, ParamsEmaState._fields, "an EMA")
    check_state_fits_options(
        state,
        debias=options.debias,
        compensated=options.compensated,
        is_power_ema=options.sigma_rel is not None,
    )
    averages = Leaves(state.ema_params)
    residuals = Leaves(state.ema_residual)
    all_updates = None if isinstance(target_of(state), TowardParams) else Leaves(updates)
    weights, weight_updates = _weights_and_their_updates(averages, params, all_updates)
    masked_out = check_state_fits_mask(averages, params, all_updates, options.mask)
    options.leaf_storage.warn_of_other_dtypes(averages, weights)

    # 2. Advance the scalars.
    new_state, scalars = _advance_scalars(options, state, averages)

    # 3. Move the leaves.
    leaves = {path: EmaLeaf(average, residuals.get(path)) for path, average in averages.items()}
    masked_out_leaves = {path: leaves.pop(path) for path in masked_out}
    moved, changed_updates = _move_leaves(options, state, leaves, weights, weight_updates, scalars)

    # A state that was made with another mask may hold leaves that this one leaves out. They
    # follow the live weights, so that reading the EMA gives what this mask asks for.
    for path, leaf in masked_out_leaves.items():
        final_update = changed_updates.get(path, weight_updates.get(path))
        new_weight = apply_update(weights[path], final_update)
        moved[path] = leaf._replace(average=storage.store_like(new_weight, leaf.average))

    # 4. Put the trees together again.
    if all_updates and changed_updates:
        updates = all_updates.rebuild(changed_updates)
    return updates, new_state._replace(
        ema_params=averages.rebuild({path: leaf.average for path, leaf in moved.items()}),
        ema_residual=residuals.rebuild({path: leaf.residual for path, leaf in moved.items()}),
    )


def _weights_and_their_updates(
    averages: Leaves, params: Params, all_updates: Leaves | None
) -> tuple[ByPath, ByPath]:
    """Returns the weights that this call works on, and the updates of those that have one.

    They are the averaged weights. If there are updates, they are also all weights in half
    precision, whose updates are stochastically rounded whether or not they are averaged.
    """
    if averages or all_updates:
        checks.require_params(params, "an EMA")
    all_weights = Leaves(params)
    weights = averages.match(all_weights, "params")
    if all_updates is None:
        return weights, {}

    averages.match(all_updates, "updates", optional=True)  # It raises an error if they differ.
    checks.check_no_float8_updates(all_updates, all_weights)
    weights |= {path: weight for path, weight in all_weights.items() if is_half(weight)}
    return weights, {path: all_updates[path] for path in weights if path in all_updates}


def _move_leaves(
    options: EmaOptions,
    state: ParamsEmaState,
    leaves: ByPath,
    weights: ByPath,
    updates: ByPath,
    scalars: StepScalars,
) -> tuple[ByPath, ByPath]:
    """Starts a fresh EMA, and moves it. Returns its leaves, and the updates to replace."""
    target = target_of(state)
    leaves = options.leaf_storage.offload_if_asked(leaves)  # A restored state may be on the device.

    # The other targets need no start: `update_ema` starts from what `init` saw, as PyTorch's EMAs
    # do, and `primal_averaging` does its own.
    replaced = ByPath()
    if isinstance(target, TowardUpdated) and not options.starts_with_copy:
        fresh = is_fresh(state.ema_count, state.ema_decay)
        leaves, replaced = start_if_fresh(fresh, leaves, weights, updates, options.may_skip_calls)

    moved, changed = target.move(leaves, weights, updates | replaced, scalars)
    return moved, replaced | changed


def _advance_scalars(
    options: EmaOptions, state: ParamsEmaState, averages: Leaves
) -> tuple[ParamsEmaState, StepScalars]:
    """Returns the state's scalars after this call, and the scalars that its leaves move by."""
    is_due, decay = options.call_schedule(state.ema_count)
    only_scalars = state._replace(ema_params=None, ema_residual=None)
    is_low_precision = any(storage.is_low_precision(leaf) for leaf in averages.values())
    new_state, step_size, seed = _compute_scalars(
        only_scalars, is_due, decay, options.profile, is_low_precision
    )
    scalars = StepScalars(
        state.ema_count, step_size, seed, is_due if options.may_skip_calls else None
    )
    return new_state, scalars


@functools.partial(jax.jit, static_argnames="is_low_precision")  # So it is one call in eager mode.
def _compute_scalars(
    state: ParamsEmaState,
    is_due: jax.Array,
    decay: Decay,
    profile: dict[str, Scalar] | None,
    is_low_precision: bool,
) -> tuple[ParamsEmaState, StepSize, jax.Array]:
    """Returns the state's new scalars, the step size, and the seed for stochastic rounding."""
    applied_decay = cast(decay.value, state.ema_decay.dtype)
    step_size = cast(decay.complement, state.ema_decay.dtype)
    uniform = storage.centered_uniform(storage.seed_for(state.ema_count))

    total_weight = state.ema_weight
    if total_weight is not None:
        dither = formulas.dither_for(step_size, uniform)
        new_total, step_size = formulas.debias(total_weight, step_size, dither)
        applied_decay = 1 - step_size
        total_weight = jnp.where(is_due, new_total, total_weight)

    new_state = state._replace(
        ema_count=optax.safe_increment(state.ema_count),
        ema_decay=jnp.where(is_due, applied_decay, without_fresh_mark(state.ema_decay)),
        ema_weight=total_weight,
        ema_profile=next_profile(state, profile),
    )
    # The step size is a part of the seed, so that two EMAs in one chain round independently.
    seed = storage.seed_for(state.ema_count, step_size)
    if is_low_precision:
        return new_state, StepSize(formulas.randomized_step_size(step_size, uniform), None), seed
    return new_state, StepSize(step_size, formulas.dither_for(step_size, uniform)), seed
