"""An EMA's decay `d` together with its complement `1 - d`, and schedules that give both.

An EMA moves by `1 - d` of the way to the weights. Computed from a float32 `d`, that would be
inexact: `1 - float32(0.999999)` is 1.3% off. So each schedule computes both, by separate formulas.
"""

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
    """A decay `d`, and `1 - d`."""

    value: Scalar
    complement: Scalar

    def at_most(self, cap: "Decay") -> "Decay":
        """Returns the smaller of the two decays."""
        value = jnp.minimum(self.value, cap.value)
        return Decay(value, jnp.maximum(self.complement, cap.complement))

    def at_least(self, floor: "Decay") -> "Decay":
        """Returns the larger of the two decays."""
        value = jnp.maximum(self.value, floor.value)
        return Decay(value, jnp.minimum(self.complement, floor.complement))


# From a step count to the decay at that step.
DecayFunction: TypeAlias = Callable[[Count], Decay]

# With a decay of 0, an EMA becomes a copy of the weights.
COPY = Decay(0.0, 1.0)


@dataclasses.dataclass(frozen=True)
class DecaySchedule:
    """A schedule for an EMA's decay. Calling it gives the decay alone, as any schedule would.

    Attributes:
        at: Gives the decay together with its complement. An EMA calls this.
        description: The schedule's `repr`.
        starts_at_zero: Whether the decay at a count of 0 is known to be 0. On its first call,
            an EMA becomes the weights before the step, and then moves with that decay. If it is 0,
            the move overwrites them, so the EMA can skip the first half.
    """

    at: DecayFunction
    description: str = "<the decay schedule of a preset>"
    starts_at_zero: bool = False

    def __call__(self, count: Count) -> Scalar:
        return self.at(count).value

    def __repr__(self) -> str:
        return self.description


def constant(decay: Scalar) -> Decay:
    """Returns a `Decay` for a number. For a Python float, the complement is taken in float64."""
    return Decay(decay, 1 - decay)


def from_log(log_decay: jax.Array) -> Decay:
    """Returns the `Decay` with this logarithm."""
    return Decay(exp(log_decay), -expm1(log_decay))


def select_decay(condition: bool | jax.Array, if_true: Decay, if_false: Decay) -> Decay:
    """`jnp.where` for decays."""
    value = jnp.where(condition, if_true.value, if_false.value)
    complement = jnp.where(condition, if_true.complement, if_false.complement)
    return Decay(value, complement)


def as_decay_function(decay: Scalar | Schedule) -> DecayFunction:
    """Checks an EMA's `decay` argument: one of our schedules, a number, or any other schedule."""
    if isinstance(decay, DecaySchedule):
        return decay.at
    if not callable(decay):
        fixed = constant(checks.fraction("decay", decay))
        return lambda count: fixed
    checks.check_schedule("decay", decay)

    def clipped_decay(count: Count) -> Decay:
        unclipped = constant(checks.full_precision("the value of the decay schedule", decay(count)))
        value = jnp.clip(as_float(unclipped.value), 0, 1)
        complement = jnp.clip(as_float(unclipped.complement), 0, 1)
        return Decay(value, complement)

    return clipped_decay
