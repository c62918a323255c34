"""Schedules for the decay of an EMA.

`ema` reads a schedule at `k`, the number of calls since its `update_after_step`, from 0. Calls that
a stride skips count too.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from optax_ema._common import checks
from optax_ema._common.elementary import exp, expm1, log1p
from optax_ema._common.messages import format_call
from optax_ema._common.types import Count, Scalar, Schedule
from optax_ema._schedules.decay_pair import (
    COPY,
    Decay,
    DecaySchedule,
    constant,
    from_log,
    select_decay,
)
from optax_ema._schedules.ramp import as_float, check_steps, ramp


def ema_warmup_schedule(
    max_decay: Scalar = 0.9999,
    inv_gamma: Scalar = 1.0,
    power: Scalar = 2 / 3,
    min_decay: Scalar = 0.0,
) -> Schedule:
    """The warmup `1 - (1 + k / inv_gamma)**-power` of ema-pytorch, DALLE2, diffusers and timm.

    It is 0 at step 0, so the EMA forgets its initial value at once. With the defaults it
    reaches 0.99 at step 1,000, 0.999 at step 31,600 and its cap at step 1,000,000.

    Args:
        max_decay: The cap, which wins over the floor.
        inv_gamma: Stretches the warmup in time.
        power: 1 gives the plain mean; less forgets early weights sooner.
        min_decay: The floor, from step 1 on.

    Returns:
        A schedule to pass to `ema` as its `decay`.

    Examples:
        >>> decay = oe.ema_warmup_schedule(max_decay=0.99)
        >>> [round(float(decay(step)), 3) for step in (0, 7, 26, 10_000)]
        [0.0, 0.75, 0.889, 0.99]
    """
    cap = constant(checks.fraction("max_decay", max_decay))
    floor = constant(checks.fraction("min_decay", min_decay))
    stretch = checks.positive("inv_gamma", inv_gamma)
    exponent = checks.finite_non_negative("power", power)

    def at(count: Count) -> Decay:
        return _warmup(as_float(count), stretch, exponent, floor, cap)

    description = format_call(
        "ema_warmup_schedule",
        max_decay=max_decay,
        inv_gamma=inv_gamma,
        power=power,
        min_decay=min_decay,
    )
    return DecaySchedule(at, description, starts_at_zero=True)


@jax.jit
def _warmup(k: jax.Array, inv_gamma: Scalar, power: Scalar, floor: Decay, cap: Decay) -> Decay:
    """Returns the decay of `ema_warmup_schedule` at step `k`."""
    log_complement = -power * log1p(jnp.maximum(k, 0) / inv_gamma)
    complement = exp(log_complement)  # (1 + k / inv_gamma)**-power
    decay = Decay(-expm1(log_complement), complement)
    return select_decay(k > 0, decay.at_least(floor).at_most(cap), COPY)


def ema_num_updates_schedule(max_decay: Scalar) -> Schedule:
    """The warmup `min(max_decay, (k + 2) / (k + 11))` of torch-ema.

    Args:
        max_decay: The cap.

    Returns:
        A schedule to pass to `ema` as its `decay`.

    Examples:
        >>> decay = oe.ema_num_updates_schedule(0.99)
        >>> [round(float(decay(step)), 3) for step in (0, 79, 10_000)]
        [0.182, 0.9, 0.99]
    """
    cap = constant(checks.fraction("max_decay", max_decay))

    def at(count: Count) -> Decay:
        k = as_float(count)
        decay = Decay(value=(k + 2) / (k + 11), complement=9 / (k + 11))
        return decay.at_most(cap)

    return DecaySchedule(at, format_call("ema_num_updates_schedule", max_decay=max_decay))


def ema_linear_schedule(init_decay: Scalar, end_decay: Scalar, total_steps: Count) -> Schedule:
    """A straight line, then a constant: the teacher's momentum in I-JEPA.

    Args:
        init_decay: The decay at step 0.
        end_decay: The decay from `total_steps` on.
        total_steps: The length of the line.

    Returns:
        A schedule to pass to `ema` as its `decay`.

    Examples:
        >>> decay = oe.ema_linear_schedule(0.996, 1.0, total_steps=1000)
        >>> [round(float(decay(step)), 4) for step in (0, 800, 1500)]
        [0.996, 0.9992, 1.0]
    """
    return _decay_ramp(init_decay, end_decay, total_steps, cosine=False)


def ema_cosine_schedule(init_decay: Scalar, end_decay: Scalar, total_steps: Count) -> Schedule:
    """Half a cosine, then a constant: the teacher's momentum in BYOL and DINO.

    Args:
        init_decay: The decay at step 0.
        end_decay: The decay from `total_steps` on.
        total_steps: The length of the cosine.

    Returns:
        A schedule to pass to `ema` as its `decay`.

    Examples:
        >>> decay = oe.ema_cosine_schedule(0.996, 1.0, total_steps=900)
        >>> [round(float(decay(step)), 4) for step in (0, 300, 1500)]
        [0.996, 0.997, 1.0]
    """
    return _decay_ramp(init_decay, end_decay, total_steps, cosine=True)


def _decay_ramp(init_decay: Scalar, end_decay: Scalar, steps: Count, *, cosine: bool) -> Schedule:
    """Returns `ema_cosine_schedule` or `ema_linear_schedule`."""
    init = constant(checks.fraction("init_decay", init_decay))
    end = constant(checks.fraction("end_decay", end_decay))
    total = check_steps("total_steps", steps)

    def at(count: Count) -> Decay:
        k = as_float(count)
        value = ramp(init.value, end.value, total, k, cosine=cosine)
        complement = ramp(init.complement, end.complement, total, k, cosine=cosine)
        return Decay(value, complement)

    name = "ema_cosine_schedule" if cosine else "ema_linear_schedule"
    description = format_call(name, init_decay=init_decay, end_decay=end_decay, total_steps=steps)
    return DecaySchedule(at, description)


def half_life_decay(half_life: Scalar, per_update: Scalar = 1) -> Scalar:
    """The constant decay under which a weight's share halves every `half_life`.

    Inside a schedule it would be rounded to float32. Use `ema_half_life_schedule` there.

    Args:
        half_life: In steps, or in samples.
        per_update: How much of that unit passes between two updates of the EMA: the stride
            for steps, the stride times the batch size for samples.

    Returns:
        A number to pass to `ema` as its `decay`.

    Examples:
        >>> round(oe.half_life_decay(500_000, per_update=256), 6)
        0.999645
    """
    if callable(half_life) or callable(per_update):
        raise TypeError("half_life_decay takes numbers. For schedules, use ema_half_life_schedule.")
    half_life = checks.positive("half_life", half_life)
    halvings = checks.positive("per_update", per_update) / half_life
    if isinstance(halvings, float):
        return 0.5**halvings
    return _halved(halvings).value


def ema_half_life_schedule(
    half_life: Scalar | Schedule, per_update: Scalar | Schedule = 1
) -> Schedule:
    """The decay `0.5 ** (per_update / half_life)`: the horizon in samples of EDM and StyleGAN.

    It keeps that horizon when the batch grows. The schedules get the step as an int32, so multiply
    it by a float before it can overflow. Their values count as 0 where they are negative.

    Args:
        half_life: In steps, samples or tokens: a float or a schedule. At 0, the EMA is a copy.
        per_update: How much of that unit passes between two updates of the EMA: a float or a
            schedule. With a stride, it is the sum of that many batches.

    Returns:
        A schedule to pass to `ema` as its `decay`.

    Examples:
        >>> ramp = lambda step: jnp.minimum(500_000, 0.05 * 512 * step)  # As in EDM.
        >>> decay = oe.ema_half_life_schedule(ramp, per_update=512)
        >>> [round(float(decay(step)), 4) for step in (0, 20, 100_000)]
        [0.0, 0.5, 0.9993]
    """
    if not callable(half_life):
        half_life = checks.non_negative("half_life", half_life)
    if not callable(per_update):
        per_update = checks.positive("per_update", per_update)

    def at(count: Count) -> Decay:
        return _half_life_decay(_value_at(half_life, count), _value_at(per_update, count))

    description = format_call("ema_half_life_schedule", half_life=half_life, per_update=per_update)
    return DecaySchedule(at, description)


def _value_at(number_or_schedule: Scalar | Schedule, count: Count) -> jax.Array:
    """Returns the value at `count` as floats, in the shape of `count`, which may be an array."""
    value = number_or_schedule(count) if callable(number_or_schedule) else number_or_schedule
    return jnp.broadcast_to(as_float(value), jnp.shape(count))


@jax.jit
def _half_life_decay(half_life: jax.Array, per_update: jax.Array) -> Decay:
    """Returns 0.5**(per_update / half_life), or 0 for a half-life of 0."""
    is_copy = half_life <= 0
    halvings = jnp.maximum(per_update, 0) / jnp.where(is_copy, 1, half_life)
    return select_decay(is_copy, COPY, _halved(halvings))


def _halved(times: jax.Array) -> Decay:
    """Returns the decay 0.5**times."""
    return from_log(math.log(0.5) * times)
