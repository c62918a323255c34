"""A decay beside its own complement, and schedules that give both."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from optax_ema._common import checks
from optax_ema._common.elementary import exp, expm1
from optax_ema._common.types import Count, Scalar, Schedule
from optax_ema._schedules.ramp import as_float


class Decay(NamedTuple):
    """A decay `d` and its rate `1 - d`, because `1 - float32(0.999999)` is 1.3% off."""

    value: Scalar
    rate: Scalar

    def at_most(self, cap: "Decay") -> "Decay":
        return Decay(jnp.minimum(self.value, cap.value), jnp.maximum(self.rate, cap.rate))

    def at_least(self, floor: "Decay") -> "Decay":
        return Decay(jnp.maximum(self.value, floor.value), jnp.minimum(self.rate, floor.rate))


DecayFunction: TypeAlias = Callable[[Count], Decay]

COPY = Decay(0.0, 1.0)


@dataclasses.dataclass(frozen=True)
class DecaySchedule:
    """An ordinary schedule to its callers; to an average, it also gives the complement.

    Attributes:
        at: The decay and its complement, as a function of the count.
        description: Its `repr`.
        starts_at_zero: Whether the decay at a count of 0 is known to be 0.
    """

    at: DecayFunction
    description: str = "<the decay schedule of a preset>"
    starts_at_zero: bool = False

    def __call__(self, count: Count) -> Scalar:
        return self.at(count).value

    def __repr__(self) -> str:
        return self.description


def constant(decay: Scalar) -> Decay:
    return Decay(decay, 1 - decay)


def from_log(log_decay: jax.Array) -> Decay:
    return Decay(exp(log_decay), -expm1(log_decay))


def select_decay(condition: bool | jax.Array, if_true: Decay, if_false: Decay) -> Decay:
    return Decay(*(jnp.where(condition, a, b) for a, b in zip(if_true, if_false, strict=True)))


def as_decay_function(decay: Scalar | Schedule) -> DecayFunction:
    """Checks a `decay` argument, and gives it as a function of the count."""
    if isinstance(decay, DecaySchedule):
        return decay.at
    if not callable(decay):
        fixed = constant(checks.fraction("decay", decay))
        return lambda count: fixed
    checks.check_schedule("decay", decay)

    def clipped(count: Count) -> Decay:
        value = checks.full_precision("the value of the decay schedule", decay(count))
        return Decay(*(jnp.clip(as_float(part), 0, 1) for part in constant(value)))

    return clipped
