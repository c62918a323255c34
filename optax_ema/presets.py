"""The averages of the PyTorch libraries, under their own argument names and defaults.

Each returns an `ema`, and passes it `mask`, `state_dtype`, `compensated` and `offload`. ema-pytorch
and DALLE2 also average buffers: for that, use `nnx.EMA`, or `update_ema` on the whole model.
"""

import jax.numpy as jnp
import optax

from optax_ema._common import checks
from optax_ema._common.types import Count, DType, Mask, Scalar, Schedule
from optax_ema._ema.exponential import ema
from optax_ema._schedules import decay_pair, ema_decay, ramp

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
    """The `EMA` of dalle2-pytorch 0.6.13: as `ema_pytorch`, but it copies for one more update."""
    start = checks.whole_number("update_after_step", update_after_step, 0)
    every = checks.whole_number("update_every", update_every, 1)
    warmup = _ema_pytorch_warmup(beta, inv_gamma, power, min_value)
    decay = _copy_through(every - start % every, warmup)
    return _average(decay, start, every, mask, state_dtype, compensated, offload)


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

    Examples:
        >>> tx = oe.presets.ema_pytorch(update_after_step=2, update_every=1, power=1)
        >>> state = tx.init(0.0)
        >>> for weight in range(1, 7):
        ...     state = oe.update_ema(tx, state, float(weight))
        >>> print(f"{oe.ema_params(state):.2f}")
        4.50
    """
    warmup = _ema_pytorch_warmup(beta, inv_gamma, power, min_value)
    frozen = decay_pair.constant(1.0)
    decay = _copy_through(0, lambda k: decay_pair.select_decay(beta == 1, frozen, warmup(k)))
    return _average(decay, update_after_step, update_every, mask, state_dtype, compensated, offload)


def torch_ema(
    decay: Scalar,
    use_num_updates: bool = True,
    *,
    mask: Mask = None,
    state_dtype: DType = None,
    compensated: bool = False,
    offload: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch_ema.ExponentialMovingAverage`: `ema_num_updates_schedule(decay)`, or a constant."""
    decay = checks.fraction("decay", decay)
    warms_up = checks.boolean("use_num_updates", use_num_updates)
    schedule = ema_decay.ema_num_updates_schedule(decay) if warms_up else decay
    return _average(schedule, 0, 1, mask, state_dtype, compensated, offload)


def ijepa(
    momentum: Scalar,
    T_max: Count,
    *,
    mask: Mask = None,
    state_dtype: DType = None,
    compensated: bool = False,
    offload: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The teacher of I-JEPA: a decay that rises in a line from `momentum` to 1 at `T_max`."""
    momentum = checks.fraction("momentum", momentum)
    ramp.check_steps("T_max", T_max)
    schedule = ema_decay.ema_linear_schedule(momentum, 1.0, T_max)
    return _average(schedule, 0, 1, mask, state_dtype, compensated, offload)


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
    """diffusers' `EMAModel`: `(1 + k) / (10 + k)` or the warmup. The floor wins over the cap."""
    decay = checks.fraction("decay", decay)
    warmup = decay_pair.as_decay_function(ema_decay.ema_warmup_schedule(decay, inv_gamma, power))
    num_updates = decay_pair.as_decay_function(ema_decay.ema_num_updates_schedule(decay))
    warms_up = checks.boolean("use_ema_warmup", use_ema_warmup)
    curve = _with_floor(min_decay, warmup if warms_up else lambda k: num_updates(k - 1))
    return _average(
        _copy_through(0, curve), update_after_step, 1, mask, state_dtype, compensated, offload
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
    """timm's `ModelEmaV3`, given the step: a constant, or the warmup, where the floor wins.

    `first_step` is what its `update` got as `step` on the first call. timm's own training script
    starts at 1.
    """
    decay = checks.fraction("decay", decay)
    gamma = checks.positive("warmup_gamma", warmup_gamma)
    power = checks.finite("warmup_power", warmup_power)
    first = checks.whole_number("first_step", first_step, 0)
    shift = first - checks.whole_number("update_after_step", update_after_step, 0)
    warmup = decay_pair.as_decay_function(ema_decay.ema_warmup_schedule(decay, gamma, power))
    late_warmup = _with_floor(min_decay, lambda k: warmup(k - 1))
    curve = (
        late_warmup
        if checks.boolean("use_warmup", use_warmup)
        else decay_pair.as_decay_function(decay)
    )

    def at(n: Count) -> decay_pair.Decay:
        return _copy_through(1, curve).at(jnp.minimum(n, checks.MAX_COUNT - first) + shift)

    starts_at_zero = isinstance(shift, int) and shift <= 1
    schedule = decay_pair.DecaySchedule(at, starts_at_zero=starts_at_zero)
    return _average(schedule, 0, 1, mask, state_dtype, compensated, offload)


def swa(
    update_after_step: Count = 0,
    update_every: Count = 1,
    *,
    mask: Mask = None,
    state_dtype: DType = None,
    compensated: bool = False,
    offload: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.swa_utils.AveragedModel`: the uniform mean of what it has seen."""
    every = checks.whole_number("update_every", update_every, 1)

    def uniform(k: Count) -> decay_pair.Decay:
        seen = ramp.as_float(k // every)
        return decay_pair.Decay(seen / (seen + 1), 1 / (seen + 1))

    decay = decay_pair.DecaySchedule(uniform, starts_at_zero=True)
    return _average(decay, update_after_step, every, mask, state_dtype, compensated, offload)


def _ema_pytorch_warmup(
    beta: Scalar, inv_gamma: Scalar, power: Scalar, min_value: Scalar
) -> decay_pair.DecayFunction:
    cap, floor = checks.fraction("beta", beta), checks.fraction("min_value", min_value)
    return decay_pair.as_decay_function(ema_decay.ema_warmup_schedule(cap, inv_gamma, power, floor))


def _with_floor(min_decay: Scalar, curve: decay_pair.DecayFunction) -> decay_pair.DecayFunction:
    floor = decay_pair.constant(checks.fraction("min_decay", min_decay))
    return lambda k: curve(k).at_least(floor)


def _copy_through(last: Count, curve: decay_pair.DecayFunction) -> decay_pair.DecaySchedule:
    """A decay of 0 up to the count `last`, which is not negative, and then `curve`."""

    def at(k: Count) -> decay_pair.Decay:
        return decay_pair.select_decay(k <= last, decay_pair.COPY, curve(k))

    return decay_pair.DecaySchedule(at, starts_at_zero=True)


def _average(
    decay: Scalar | Schedule,
    start: Count,
    every: Count,
    mask: Mask,
    state_dtype: DType,
    compensated: bool,
    offload: bool,
) -> optax.GradientTransformationExtraArgs:
    return ema(
        decay,
        update_after_step=start,
        update_every=every,
        mask=mask,
        state_dtype=state_dtype,
        compensated=compensated,
        offload=offload,
    )
