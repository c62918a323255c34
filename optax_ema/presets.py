"""The averages of the PyTorch libraries, under their own argument names and defaults.

Each returns an `ema`, and passes it `mask`, `state_dtype` and `compensated`. ema-pytorch and DALLE2
also average buffers: for that, use `update_ema` on the whole model.
"""

from typing import Any

import optax

from optax_ema import _checks, _decays, _ema, _masks, _schedules

__all__ = ["dalle2", "diffusers", "ema_pytorch", "ijepa", "swa", "timm", "torch_ema"]


def dalle2(
    beta: _checks.Scalar = 0.9999,
    update_after_step: _checks.Count = 10000,
    update_every: _checks.Count = 10,
    inv_gamma: _checks.Scalar = 1.0,
    power: _checks.Scalar = 2 / 3,
    min_value: _checks.Scalar = 0.0,
    *,
    mask: _masks.Mask = None,
    state_dtype: Any = None,
    compensated: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The `EMA` of dalle2-pytorch 0.6.13: as `ema_pytorch`, but it copies for one more update."""
    start = _checks.whole("update_after_step", update_after_step, 0)
    every = _checks.whole("update_every", update_every, 1)
    warmup = _ema_pytorch_warmup(beta, inv_gamma, power, min_value)
    decay = _copy_through(every - start % every, warmup)
    return _average(decay, start, every, mask, state_dtype, compensated)


def ema_pytorch(
    beta: _checks.Scalar = 0.9999,
    update_after_step: _checks.Count = 100,
    update_every: _checks.Count = 10,
    inv_gamma: _checks.Scalar = 1.0,
    power: _checks.Scalar = 2 / 3,
    min_value: _checks.Scalar = 0.0,
    *,
    mask: _masks.Mask = None,
    state_dtype: Any = None,
    compensated: bool = False,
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
    frozen = _decays.constant(1.0)
    decay = _copy_through(0, lambda k: _decays.choose(beta == 1, frozen, warmup(k)))
    return _average(decay, update_after_step, update_every, mask, state_dtype, compensated)


def torch_ema(
    decay: _checks.Scalar,
    use_num_updates: bool = True,
    *,
    mask: _masks.Mask = None,
    state_dtype: Any = None,
    compensated: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch_ema.ExponentialMovingAverage`: `ema_num_updates_schedule(decay)`, or a constant."""
    decay = _checks.fraction("decay", decay)
    warms_up = _checks.flag("use_num_updates", use_num_updates)
    schedule = _decays.ema_num_updates_schedule(decay) if warms_up else decay
    return _average(schedule, 0, 1, mask, state_dtype, compensated)


def ijepa(
    momentum: _checks.Scalar,
    T_max: _checks.Count,
    *,
    mask: _masks.Mask = None,
    state_dtype: Any = None,
    compensated: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The teacher of I-JEPA: a decay that rises in a line from `momentum` to 1 at `T_max`."""
    momentum = _checks.fraction("momentum", momentum)
    _schedules.check_steps("T_max", T_max)
    schedule = _decays.ema_linear_schedule(momentum, 1.0, T_max)
    return _average(schedule, 0, 1, mask, state_dtype, compensated)


def diffusers(
    decay: _checks.Scalar = 0.9999,
    min_decay: _checks.Scalar = 0.0,
    update_after_step: _checks.Count = 0,
    use_ema_warmup: bool = False,
    inv_gamma: _checks.Scalar = 1.0,
    power: _checks.Scalar = 2 / 3,
    *,
    mask: _masks.Mask = None,
    state_dtype: Any = None,
    compensated: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """diffusers' `EMAModel`: `(1 + k) / (10 + k)` or the warmup. The floor wins over the cap."""
    decay = _checks.fraction("decay", decay)
    warmup = _decays.as_decays(_decays.ema_warmup_schedule(decay, inv_gamma, power))
    num_updates = _decays.as_decays(_decays.ema_num_updates_schedule(decay))
    warms_up = _checks.flag("use_ema_warmup", use_ema_warmup)
    curve = _with_floor(min_decay, warmup if warms_up else lambda k: num_updates(k - 1))
    return _average(_copy_through(0, curve), update_after_step, 1, mask, state_dtype, compensated)


def timm(
    decay: _checks.Scalar = 0.9999,
    min_decay: _checks.Scalar = 0.0,
    update_after_step: _checks.Count = 0,
    use_warmup: bool = False,
    warmup_gamma: _checks.Scalar = 1.0,
    warmup_power: _checks.Scalar = 2 / 3,
    *,
    mask: _masks.Mask = None,
    state_dtype: Any = None,
    compensated: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """timm's `ModelEmaV3`, given the step: a constant, or the warmup, where the floor wins."""
    decay = _checks.fraction("decay", decay)
    gamma = _checks.positive("warmup_gamma", warmup_gamma)
    power = _checks.finite("warmup_power", warmup_power)
    warmup = _decays.as_decays(_decays.ema_warmup_schedule(decay, gamma, power))
    late_warmup = _with_floor(min_decay, lambda k: warmup(k - 1))
    curve = late_warmup if _checks.flag("use_warmup", use_warmup) else _decays.as_decays(decay)
    return _average(_copy_through(1, curve), update_after_step, 1, mask, state_dtype, compensated)


def swa(
    update_after_step: _checks.Count = 0,
    update_every: _checks.Count = 1,
    *,
    mask: _masks.Mask = None,
    state_dtype: Any = None,
    compensated: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.swa_utils.AveragedModel`: the uniform mean of what it has seen."""
    every = _checks.whole("update_every", update_every, 1)

    def uniform(k: Any) -> _decays.Decay:
        seen = _schedules.as_float(k // every)
        return _decays.Decay(seen / (seen + 1), 1 / (seen + 1))

    decay = _decays.DecaySchedule(uniform)
    return _average(decay, update_after_step, every, mask, state_dtype, compensated)


def _ema_pytorch_warmup(beta: Any, inv_gamma: Any, power: Any, min_value: Any) -> _decays.Curve:
    cap, floor = _checks.fraction("beta", beta), _checks.fraction("min_value", min_value)
    return _decays.as_decays(_decays.ema_warmup_schedule(cap, inv_gamma, power, floor))


def _with_floor(min_decay: _checks.Scalar, curve: _decays.Curve) -> _decays.Curve:
    floor = _decays.constant(_checks.fraction("min_decay", min_decay))
    return lambda k: _decays.at_least(curve(k), floor)


def _copy_through(last: _checks.Count, curve: _decays.Curve) -> _decays.DecaySchedule:
    return _decays.DecaySchedule(lambda k: _decays.choose(k <= last, _decays.COPY, curve(k)))


def _average(
    decay: Any, start: Any, every: Any, mask: _masks.Mask, state_dtype: Any, compensated: bool
) -> optax.GradientTransformationExtraArgs:
    return _ema.ema(
        decay,
        update_after_step=start,
        update_every=every,
        mask=mask,
        state_dtype=state_dtype,
        compensated=compensated,
    )
