"""Schedules for the learning rate and the weight decay."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from optax_ema._common import checks
from optax_ema._common.messages import format_call
from optax_ema._common.types import Count, Scalar, Schedule
from optax_ema._schedules.ramp import as_float, check_steps, ramp


@dataclasses.dataclass(frozen=True)
class DescribedSchedule:
    """A schedule whose `repr` is the call that made it."""

    function: Schedule
    description: str

    def __call__(self, count: Count) -> Scalar:
        return self.function(count)

    def __repr__(self) -> str:
        return self.description


def warmup_cosine_schedule(
    init_value: Scalar,
    peak_value: Scalar,
    warmup_steps: Count,
    total_steps: Count,
    end_value: Scalar = 0.0,
) -> Schedule:
    """A linear warmup, then half a cosine, then a constant: the learning rate of I-JEPA.

    Args:
        init_value: The value at step 0.
        peak_value: The value at `warmup_steps`.
        warmup_steps: The length of the warmup, which may be 0.
        total_steps: The step, warmup included, at which `end_value` is reached.
        end_value: The last value, and the floor of all values after the warmup.

    Returns:
        A function from the step count to the learning rate.

    Examples:
        >>> learning_rate = oe.warmup_cosine_schedule(0.0, 1.0, warmup_steps=2, total_steps=6)
        >>> [round(float(learning_rate(step)), 2) for step in range(8)]
        [0.0, 0.5, 1.0, 0.85, 0.5, 0.15, 0.0, 0.0]
    """
    init = checks.finite_non_negative("init_value", init_value)
    peak = checks.finite_non_negative("peak_value", peak_value)
    end = checks.finite_non_negative("end_value", end_value)
    warmup = check_steps("warmup_steps", warmup_steps, least=0)
    total = check_steps("total_steps", total_steps)
    are_known = isinstance(total, float) and isinstance(warmup, float)  # They may be traced.
    if are_known and total < warmup:
        raise ValueError(
            f"total_steps={total_steps} is less than warmup_steps={warmup_steps}. "
            "Count the warmup in total_steps."
        )

    def schedule(count: Count) -> jax.Array:
        k = as_float(count)
        descent = ramp(peak, end, total - warmup, k - warmup, cosine=True)
        descent = jnp.maximum(descent, end)  # It is the floor even if it lies above the peak.
        ascent = ramp(init, peak, warmup, k, cosine=False)
        value = jnp.where(k < warmup, ascent, descent)
        # If the warmup is the whole run, the descent has no length, and stays at the peak.
        return jnp.where(k > total, end, value)

    description = format_call(
        "warmup_cosine_schedule",
        init_value=init_value,
        peak_value=peak_value,
        warmup_steps=warmup_steps,
        total_steps=total_steps,
        end_value=end_value,
    )
    return DescribedSchedule(schedule, description)


def cosine_weight_decay_schedule(
    init_value: Scalar, end_value: Scalar, total_steps: Count
) -> Schedule:
    """Half a cosine, rising or falling, then a constant.

    Args:
        init_value: The value at step 0, which may be 0.
        end_value: The value from `total_steps` on.
        total_steps: The length of the cosine.

    Returns:
        A function from the step count to the weight decay.

    Examples:
        >>> decay = oe.cosine_weight_decay_schedule(0.0, 0.4, total_steps=2)
        >>> [round(float(decay(step)), 2) for step in range(4)]
        [0.0, 0.2, 0.4, 0.4]
    """
    init = checks.finite_non_negative("init_value", init_value)
    end = checks.finite_non_negative("end_value", end_value)
    total = check_steps("total_steps", total_steps)

    def schedule(count: Count) -> jax.Array:
        return ramp(init, end, total, as_float(count), cosine=True)

    description = format_call(
        "cosine_weight_decay_schedule",
        init_value=init_value,
        end_value=end_value,
        total_steps=total_steps,
    )
    return DescribedSchedule(schedule, description)
