"""Schedules for the learning rate and the weight decay."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from optax_ema import _checks
from optax_ema._checks import Count, Scalar, Schedule


def as_float(count: Any) -> jax.Array:
    return jnp.asarray(count, float)


def check_steps(name: str, steps: Count, least: int = 1) -> Scalar:
    """A length of time, as a float: it may lie beyond what an int32 counter reaches."""
    steps = _checks.whole(name, steps, least, math.inf)
    return float(steps) if isinstance(steps, int) else as_float(steps)


def ramp(start: Scalar, end: Scalar, steps: Scalar, k: jax.Array, *, cosine: bool) -> jax.Array:
    """Goes from `start` at 0 to `end` at `steps`, along a line or half a cosine, and stays."""
    return _ramp(start, end, abs(end - start), steps, k, cosine)


@functools.partial(jax.jit, static_argnames="cosine")
def _ramp(
    start: Scalar, end: Scalar, span: Scalar, steps: Scalar, k: jax.Array, cosine: bool
) -> jax.Array:
    # Measured from the lower end no term is negative, so values near 0 keep their digits.
    rising = start <= end
    low, high = jnp.where(rising, start, end), jnp.where(rising, end, start)
    climbed = jnp.clip(jnp.where(rising, k, steps - k), 0, steps)
    share = climbed / jnp.maximum(steps, 1)
    if cosine:
        share = jnp.sin(jnp.pi / 2 * share) ** 2
    return jnp.where(climbed < steps, jnp.minimum(low + span * share, high), high)


def warmup_cosine_schedule(
    init_value: Scalar,
    peak_value: Scalar,
    warmup_steps: Count,
    total_steps: Count,
    end_value: Scalar = 0.0,
) -> Schedule:
    """A linear warmup, then half a cosine, then a constant: the rate of JEPA-style recipes.

    Args:
        init_value: The value at step 0.
        peak_value: The value at `warmup_steps`.
        warmup_steps: The length of the warmup, which may be 0.
        total_steps: The step, warmup included, at which `end_value` is reached.
        end_value: The last value, and the floor of all values after the warmup.

    Examples:
        >>> rate = oe.warmup_cosine_schedule(0.0, 1.0, warmup_steps=2, total_steps=6)
        >>> [round(float(rate(step)), 2) for step in range(8)]
        [0.0, 0.5, 1.0, 0.85, 0.5, 0.15, 0.0, 0.0]
    """
    init = _checks.finite("init_value", init_value)
    peak = _checks.finite("peak_value", peak_value)
    end = _checks.finite("end_value", end_value)
    warmup = check_steps("warmup_steps", warmup_steps, least=0)
    total = check_steps("total_steps", total_steps)
    if isinstance(total - warmup, float) and total < warmup:
        raise ValueError(
            f"total_steps={total_steps} is less than warmup_steps={warmup_steps}. "
            "Count the warmup in total_steps."
        )

    def schedule(count: Any) -> jax.Array:
        k = as_float(count)
        descent = jnp.maximum(ramp(peak, end, total - warmup, k - warmup, cosine=True), end)
        value = jnp.where(k < warmup, ramp(init, peak, warmup, k, cosine=False), descent)
        return jnp.where(k > total, end, value)

    return schedule


def cosine_weight_decay_schedule(
    init_value: Scalar, end_value: Scalar, total_steps: Count
) -> Schedule:
    """Half a cosine, rising or falling, then a constant.

    Args:
        init_value: The value at step 0, which may be 0.
        end_value: The value from `total_steps` on.
        total_steps: The length of the cosine.

    Examples:
        >>> decay = oe.cosine_weight_decay_schedule(0.0, 0.4, total_steps=2)
        >>> [round(float(decay(step)), 2) for step in range(4)]
        [0.0, 0.2, 0.4, 0.4]
    """
    init = _checks.finite("init_value", init_value)
    end = _checks.finite("end_value", end_value)
    total = check_steps("total_steps", total_steps)
    return lambda count: ramp(init, end, total, as_float(count), cosine=True)
