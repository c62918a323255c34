"""The EMAs of the PyTorch libraries, under their own argument names and defaults.

Each returns an `ema`, and passes it `mask`, `state_dtype`, `compensated` and `offload`. ema-pytorch
and DALLE2 also average buffers: for that, use `nnx.EMA`, or `update_ema` on the whole model.
"""

from __future__ import annotations

import jax.numpy as jnp
import optax

from optax_ema._common import checks
from optax_ema._common.types import Count, DType, Mask, Scalar
from optax_ema._ema.exponential import ema
from optax_ema._schedules.decay_pair import (
    COPY,
    Decay,
    DecayFunction,
    DecaySchedule,
    as_decay_function,
    constant,
    select_decay,
)
from optax_ema._schedules.ema_decay import (
    ema_linear_schedule,
    ema_num_updates_schedule,
    ema_warmup_schedule,
)
from optax_ema._schedules.ramp import as_float, check_steps

__all__ = ["dalle2", "diffusers", "ema_pytorch", "ijepa", "swa", "timm", "torch_ema"]


def dalle2(
    beta: Scalar = 0.9999,
    update_after_step: Count = 10000,
    update_every: Count = 10,
    inv_gamma: Scalar = 1.0,
    power: Scalar = 2 / 3,
    min_value: Scalar = 0.0,
    *,
    mask: Mask = None,
    state_dtype: DType = None,
    compensated: bool = False,
    offload: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The `EMA` of dalle2-pytorch 0.6.13: as `ema_pytorch`, but it copies for one more update.

    `beta=1` does not freeze it.

    Args:
        beta: The cap of the decay.
        update_after_step: The step until which the EMA is a copy of the parameters.
        update_every: The stride.
        inv_gamma: As in `ema_warmup_schedule`.
        power: As in `ema_warmup_schedule`.
        min_value: The floor of the decay.
        mask: As in `ema`.
        state_dtype: As in `ema`.
        compensated: As in `ema`.
        offload: As in `ema`.

    Returns:
        An `ema`.
    """
    start = checks.whole_number("update_after_step", update_after_step, 0)
    every = checks.whole_number("update_every", update_every, 1)
    warmup = _ema_pytorch_warmup(beta, inv_gamma, power, min_value)
    # `ema` updates on the calls n with n % every == 0, and reads the decay at k = n - start.
    first_update_after_start = every - start % every
    decay = _copy_through(first_update_after_start, warmup)
    return ema(
        decay,
        update_after_step=start,
        update_every=every,
        mask=mask,
        state_dtype=state_dtype,
        compensated=compensated,
        offload=offload,
    )


def ema_pytorch(
    beta: Scalar = 0.9999,
    update_after_step: Count = 100,
    update_every: Count = 10,
    inv_gamma: Scalar = 1.0,
    power: Scalar = 2 / 3,
    min_value: Scalar = 0.0,
    *,
    mask: Mask = None,
    state_dtype: DType = None,
    compensated: bool = False,
    offload: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`ema_pytorch.EMA`: copies through `update_after_step`, then warms up. `beta=1` freezes it.

    Args:
        beta: The cap of the decay.
        update_after_step: The step until which the EMA is a copy of the parameters.
        update_every: The stride.
        inv_gamma: As in `ema_warmup_schedule`.
        power: As in `ema_warmup_schedule`.
        min_value: The floor of the decay.
        mask: As in `ema`.
        state_dtype: As in `ema`.
        compensated: As in `ema`.
        offload: As in `ema`.

    Returns:
        An `ema`.

    Examples:
        >>> tx = oe.presets.ema_pytorch(update_after_step=2, update_every=1, power=1)
        >>> state = tx.init(0.0)
        >>> for weight in range(1, 7):
        ...     state = oe.update_ema(tx, state, float(weight))
        >>> print(f"{oe.ema_params(state):.2f}")
        4.50
    """
    warmup = _ema_pytorch_warmup(beta, inv_gamma, power, min_value)

    def frozen_or_warmup(k: Count) -> Decay:
        return select_decay(beta == 1, constant(1.0), warmup(k))

    decay = _copy_through(0, frozen_or_warmup)
    return ema(
        decay,
        update_after_step=update_after_step,
        update_every=update_every,
        mask=mask,
        state_dtype=state_dtype,
        compensated=compensated,
        offload=offload,
    )


def torch_ema(
    decay: Scalar,
    use_num_updates: bool = True,
    *,
    mask: Mask = None,
    state_dtype: DType = None,
    compensated: bool = False,
    offload: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch_ema.ExponentialMovingAverage`: `ema_num_updates_schedule(decay)`, or a constant.

    Args:
        decay: The cap of the warmup, or the constant decay.
        use_num_updates: Whether the decay warms up.
        mask: As in `ema`.
        state_dtype: As in `ema`.
        compensated: As in `ema`.
        offload: As in `ema`.

    Returns:
        An `ema`.
    """
    decay = checks.fraction("decay", decay)
    warms_up = checks.boolean("use_num_updates", use_num_updates)
    schedule = ema_num_updates_schedule(decay) if warms_up else decay
    return ema(
        schedule, mask=mask, state_dtype=state_dtype, compensated=compensated, offload=offload
    )


def ijepa(
    momentum: Scalar,
    T_max: Count,
    *,
    mask: Mask = None,
    state_dtype: DType = None,
    compensated: bool = False,
    offload: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The teacher of I-JEPA: a decay that rises in a line from `momentum` to 1 at `T_max`.

    Args:
        momentum: The decay at step 0.
        T_max: The step from which the decay is 1.
        mask: As in `ema`.
        state_dtype: As in `ema`.
        compensated: As in `ema`.
        offload: As in `ema`.

    Returns:
        An `ema`.
    """
    momentum = checks.fraction("momentum", momentum)
    check_steps("T_max", T_max)
    schedule = ema_linear_schedule(momentum, 1.0, T_max)
    return ema(
        schedule, mask=mask, state_dtype=state_dtype, compensated=compensated, offload=offload
    )


def diffusers(
    decay: Scalar = 0.9999,
    min_decay: Scalar = 0.0,
    update_after_step: Count = 0,
    use_ema_warmup: bool = False,
    inv_gamma: Scalar = 1.0,
    power: Scalar = 2 / 3,
    *,
    mask: Mask = None,
    state_dtype: DType = None,
    compensated: bool = False,
    offload: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """diffusers' `EMAModel`: a copy, then `(1 + k) / (10 + k)` or the warmup.

    Args:
        decay: The cap of the decay.
        min_decay: The floor of the decay, which wins over the cap.
        update_after_step: The step until which the EMA is a copy of the parameters.
        use_ema_warmup: Uses `ema_warmup_schedule` in the place of `(1 + k) / (10 + k)`.
        inv_gamma: As in `ema_warmup_schedule`.
        power: As in `ema_warmup_schedule`.
        mask: As in `ema`.
        state_dtype: As in `ema`.
        compensated: As in `ema`.
        offload: As in `ema`.

    Returns:
        An `ema`.
    """
    decay = checks.fraction("decay", decay)
    warmup = as_decay_function(ema_warmup_schedule(decay, inv_gamma, power))
    num_updates = as_decay_function(ema_num_updates_schedule(decay))
    warms_up = checks.boolean("use_ema_warmup", use_ema_warmup)
    curve = warmup if warms_up else _one_step_late(num_updates)
    schedule = _copy_through(0, _with_floor(min_decay, curve))
    return ema(
        schedule,
        update_after_step=update_after_step,
        mask=mask,
        state_dtype=state_dtype,
        compensated=compensated,
        offload=offload,
    )


def timm(
    decay: Scalar = 0.9999,
    min_decay: Scalar = 0.0,
    update_after_step: Count = 0,
    use_warmup: bool = False,
    warmup_gamma: Scalar = 1.0,
    warmup_power: Scalar = 2 / 3,
    *,
    first_step: Count = 0,
    mask: Mask = None,
    state_dtype: DType = None,
    compensated: bool = False,
    offload: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """timm's `ModelEmaV3`, given the step: a constant decay, or the warmup.

    Args:
        decay: The constant decay, or the cap of the warmup.
        min_decay: The floor of the warmup, which wins over the cap.
        update_after_step: The step until which the EMA is a copy of the parameters.
        use_warmup: Uses `ema_warmup_schedule` in the place of the constant.
        warmup_gamma: The `inv_gamma` of that warmup.
        warmup_power: Its `power`.
        first_step: What timm's `update` got as `step` on the first call. timm's own training script
            starts at 1.
        mask: As in `ema`.
        state_dtype: As in `ema`.
        compensated: As in `ema`.
        offload: As in `ema`.

    Returns:
        An `ema`.
    """
    decay = checks.fraction("decay", decay)
    gamma = checks.positive("warmup_gamma", warmup_gamma)
    power = checks.finite_non_negative("warmup_power", warmup_power)
    first_step = checks.whole_number("first_step", first_step, 0)
    start = checks.whole_number("update_after_step", update_after_step, 0)

    # With k = step - update_after_step, timm's decay is 0 if k <= 1, and else the constant or
    # warmup(k - 1). That is `curve`. Its `step` is our count plus `first_step`.
    warmup = as_decay_function(ema_warmup_schedule(decay, gamma, power))
    floored_warmup = _with_floor(min_decay, _one_step_late(warmup))
    warms_up = checks.boolean("use_warmup", use_warmup)
    curve = _copy_through(1, floored_warmup if warms_up else as_decay_function(decay))
    offset = first_step - start

    def at(count: Count) -> Decay:
        safe_count = jnp.minimum(count, checks.MAX_COUNT - first_step)  # So no int32 overflows.
        return curve.at(safe_count + offset)

    starts_at_zero = isinstance(offset, int) and offset <= 1  # A traced one is unknown.
    schedule = DecaySchedule(at, starts_at_zero=starts_at_zero)
    return ema(
        schedule, mask=mask, state_dtype=state_dtype, compensated=compensated, offload=offload
    )


def swa(
    update_after_step: Count = 0,
    update_every: Count = 1,
    *,
    mask: Mask = None,
    state_dtype: DType = None,
    compensated: bool = False,
    offload: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.swa_utils.AveragedModel`: SWA, the uniform mean of the weights.

    Args:
        update_after_step: The step at which the mean starts.
        update_every: The stride.
        mask: As in `ema`.
        state_dtype: As in `ema`.
        compensated: As in `ema`.
        offload: As in `ema`.

    Returns:
        An `ema`.
    """
    every = checks.whole_number("update_every", update_every, 1)

    def uniform(k: Count) -> Decay:
        # `k` counts skipped calls too. This is how many sets of weights the mean holds already.
        seen = as_float(k // every)
        return Decay(value=seen / (seen + 1), complement=1 / (seen + 1))

    decay = DecaySchedule(uniform, starts_at_zero=True)
    return ema(
        decay,
        update_after_step=update_after_step,
        update_every=every,
        mask=mask,
        state_dtype=state_dtype,
        compensated=compensated,
        offload=offload,
    )


def _ema_pytorch_warmup(
    beta: Scalar, inv_gamma: Scalar, power: Scalar, min_value: Scalar
) -> DecayFunction:
    """Returns `ema_warmup_schedule`, with errors that use the argument names of ema-pytorch."""
    cap = checks.fraction("beta", beta)
    floor = checks.fraction("min_value", min_value)
    return as_decay_function(ema_warmup_schedule(cap, inv_gamma, power, floor))


def _one_step_late(curve: DecayFunction) -> DecayFunction:
    return lambda k: curve(k - 1)


def _with_floor(min_decay: Scalar, curve: DecayFunction) -> DecayFunction:
    floor = constant(checks.fraction("min_decay", min_decay))
    return lambda k: curve(k).at_least(floor)


def _copy_through(last: Count, curve: DecayFunction) -> DecaySchedule:
    """Returns a schedule that is 0 up to and including the count `last` >= 0, and then `curve`."""

    def at(k: Count) -> Decay:
        return select_decay(k <= last, COPY, curve(k))

    return DecaySchedule(at, starts_at_zero=True)
