"""Schedules for the decay of an average."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from optax_ema import _checks
from optax_ema._checks import Count, Scalar, Schedule
from optax_ema._schedules import as_float, check_steps, ramp


class Decay(NamedTuple):
    """A decay `d` beside its own `1 - d`, because `1 - float32(0.999999)` is 1.3% off."""

    keep: Scalar
    take: Scalar


Curve: TypeAlias = Callable[[Any], Decay]

COPY = Decay(0.0, 1.0)


@dataclasses.dataclass(frozen=True)
class DecaySchedule:
    """An ordinary schedule to its callers; to an average, it also gives the complement."""

    at: Curve

    def __call__(self, count: Any) -> Scalar:
        return self.at(count).keep


def constant(decay: Scalar) -> Decay:
    return Decay(decay, 1 - decay)


def from_log(log_decay: jax.Array) -> Decay:
    return Decay(jnp.exp(log_decay), -jnp.expm1(log_decay))


def choose(condition: Any, if_true: Decay, if_false: Decay) -> Decay:
    return Decay(*(jnp.where(condition, a, b) for a, b in zip(if_true, if_false, strict=True)))


def at_most(decay: Decay, cap: Decay) -> Decay:
    return Decay(jnp.minimum(decay.keep, cap.keep), jnp.maximum(decay.take, cap.take))


def at_least(decay: Decay, floor: Decay) -> Decay:
    return Decay(jnp.maximum(decay.keep, floor.keep), jnp.minimum(decay.take, floor.take))


def as_decays(decay: Scalar | Schedule) -> Curve:
    """Checks a `decay` argument, and gives it as a function of the count."""
    if isinstance(decay, DecaySchedule):
        return decay.at
    if not callable(decay):
        fixed = constant(_checks.fraction("decay", decay))
        return lambda count: fixed

    def clipped(count: Any) -> Decay:
        value = _checks.full_precision("the value of the decay schedule", decay(count))
        return Decay(*(jnp.clip(as_float(part), 0, 1) for part in constant(value)))

    return clipped


def ema_warmup_schedule(
    max_decay: Scalar = 0.9999,
    inv_gamma: Scalar = 1.0,
    power: Scalar = 2 / 3,
    min_decay: Scalar = 0.0,
) -> Schedule:
    """The warmup `1 - (1 + k / inv_gamma)**-power` of ema-pytorch, DALLE2, diffusers and timm.

    It is 0 at step 0, so the average forgets its initial value at once. With the defaults it
    reaches 0.99 at step 1,000, 0.999 at step 31,600 and its cap at step 1,000,000.

    Args:
        max_decay: The cap, which wins over the floor.
        inv_gamma: Stretches the warmup in time.
        power: 1 gives the plain mean; less forgets early weights sooner.
        min_decay: The floor, from step 1 on.

    Examples:
        >>> decay = oe.ema_warmup_schedule(max_decay=0.99)
        >>> [round(float(decay(step)), 3) for step in (0, 7, 26, 10_000)]
        [0.0, 0.75, 0.889, 0.99]
    """
    cap = constant(_checks.fraction("max_decay", max_decay))
    floor = constant(_checks.fraction("min_decay", min_decay))
    inv_gamma = _checks.positive("inv_gamma", inv_gamma)
    power = _checks.finite("power", power)
    return DecaySchedule(lambda count: _warmup(as_float(count), inv_gamma, power, floor, cap))


@jax.jit
def _warmup(k: jax.Array, inv_gamma: Scalar, power: Scalar, floor: Decay, cap: Decay) -> Decay:
    take, keep = from_log(-power * jnp.log1p(jnp.maximum(k, 0) / inv_gamma))
    return choose(k > 0, at_most(at_least(Decay(keep, take), floor), cap), COPY)


def ema_num_updates_schedule(max_decay: Scalar) -> Schedule:
    """The warmup `min(max_decay, (k + 2) / (k + 11))` of torch-ema.

    Args:
        max_decay: The cap.

    Examples:
        >>> decay = oe.ema_num_updates_schedule(0.99)
        >>> [round(float(decay(step)), 3) for step in (0, 79, 10_000)]
        [0.182, 0.9, 0.99]
    """
    cap = constant(_checks.fraction("max_decay", max_decay))

    def at(count: Any) -> Decay:
        k = as_float(count)
        return at_most(Decay((k + 2) / (k + 11), 9 / (k + 11)), cap)

    return DecaySchedule(at)


def ema_linear_schedule(init_decay: Scalar, end_decay: Scalar, total_steps: Count) -> Schedule:
    """A straight line, then a constant: the teacher's momentum in I-JEPA.

    Args:
        init_decay: The decay at step 0.
        end_decay: The decay from `total_steps` on.
        total_steps: The length of the line.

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

    Examples:
        >>> decay = oe.ema_cosine_schedule(0.996, 1.0, total_steps=900)
        >>> [round(float(decay(step)), 4) for step in (0, 300, 1500)]
        [0.996, 0.997, 1.0]
    """
    return _decay_ramp(init_decay, end_decay, total_steps, cosine=True)


def _decay_ramp(init_decay: Scalar, end_decay: Scalar, steps: Count, *, cosine: bool) -> Schedule:
    init = constant(_checks.fraction("init_decay", init_decay))
    end = constant(_checks.fraction("end_decay", end_decay))
    total = check_steps("total_steps", steps)

    def at(count: Any) -> Decay:
        k = as_float(count)
        return Decay(*(ramp(a, b, total, k, cosine=cosine) for a, b in zip(init, end, strict=True)))

    return DecaySchedule(at)


def half_life_decay(half_life: Scalar, per_update: Scalar = 1) -> Scalar:
    """The constant decay under which a weight's share halves every `half_life`.

    Args:
        half_life: In steps, or in samples.
        per_update: How much of that unit passes between two updates of the average: the stride
            for steps, the stride times the batch size for samples.

    Examples:
        >>> round(oe.half_life_decay(500_000, per_update=256), 6)
        0.999645
    """
    half_life = _checks.positive("half_life", half_life)
    return 0.5 ** (_checks.positive("per_update", per_update) / half_life)
