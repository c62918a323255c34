"""How much the weights of each step count in an EMA, worked out without a model."""

from typing import NamedTuple

import jax
import numpy as np
import optax

from optax_ema._common import checks
from optax_ema._common.messages import OPTAX_EMA_ADVICE
from optax_ema._common.types import Unchecked
from optax_ema._ema.step import CallSchedule, EmaInit, EmaOptions


class EmaWindow(NamedTuple):
    """The result of `ema_window`.

    Attributes:
        shares: `steps + 1` numbers in float64 that add up to 1. They are the share of the initial
            weights in the EMA, and then that of the weights after each step.
        mean_age: The mean number of steps by which those weights are older than the latest.
        sigma_rel: The standard deviation of that age, divided by `steps`. It is the EMA length
            that `power_ema` and `optax_ema.posthoc` take.
    """

    shares: np.ndarray
    mean_age: float
    sigma_rel: float


def ema_window(average: optax.GradientTransformation, steps: int) -> EmaWindow:
    """How much the weights of each step count in an EMA after `steps` calls.

    With the decay `d(s)` on step `s`, the weights after that step have the share::

        (1 - d(s)) * d(s + 1) * ... * d(steps)

    A skipped step has a decay of 1. Under `primal_averaging`, the shares are those of the iterate.

    Args:
        average: An `ema`, a `power_ema` or a preset, alone or in one of this library's wrappers.
        steps: The length of the run.

    Returns:
        The share of each step's weights, with their mean age and the EMA length.

    Examples:
        >>> window = oe.ema_window(oe.ema(0.5), steps=3)
        >>> print(window.shares, f"{window.mean_age:.3f}")
        [0.125 0.125 0.25  0.5  ] 0.875
        >>> print(round(oe.ema_window(oe.ema(), steps=100_000).mean_age))
        2123
    """
    options = _options_of(average)
    steps = int(checks.whole_number("steps", steps, 1))
    decays, complements = _decays(options.call_schedule, steps)

    # Entry `s` is for the weights after step `s`, and entry 0 for the initial weights.
    share_on_entry = np.append(1, complements)
    products_to_the_end = np.cumprod(decays[::-1])[::-1]
    later_decay = np.append(products_to_the_end, 1)
    shares = share_on_entry * later_decay
    if options.debias and complements.any():
        shares[0] = 0
    shares /= shares.sum()

    ages = np.arange(steps, -1, -1, dtype=np.float64)
    mean_age = float(shares @ ages)
    variance = float(shares @ (ages - mean_age) ** 2)
    return EmaWindow(shares, mean_age, variance**0.5 / steps)


def _decays(call_schedule: CallSchedule, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the decay of each call and its complement, in float64."""
    counts = np.arange(steps, dtype=np.int32)
    is_due, decay = jax.jit(jax.vmap(call_schedule))(counts)
    decays = np.asarray(decay.value, np.float64)
    complements = np.asarray(decay.complement, np.float64)
    # Both were rounded to float32, where only the smaller of the two keeps its digits.
    is_complement_smaller = complements < 0.5
    decays = np.where(is_complement_smaller, 1 - complements, decays)
    complements = np.where(is_complement_smaller, complements, 1 - decays)
    return np.where(is_due, decays, 1), np.where(is_due, complements, 0)


def _options_of(average: Unchecked) -> EmaOptions:
    """Returns the options that an EMA was made with, and raises an error for anything else."""
    init = getattr(average, "init", None)
    if isinstance(init, EmaInit):
        return init.options
    if not isinstance(average, optax.GradientTransformation):
        raise TypeError(
            f"average is a {type(average).__name__}, and no transformation. Pass one, such as "
            "ema(0.999), ema(schedule) or presets.swa()."
        )
    if isinstance(jax.eval_shape(average.init, ()), optax.EmaState):
        raise TypeError(f"average is no EMA of the weights. {OPTAX_EMA_ADVICE}")
    raise TypeError(
        "average is a chain or another transformation. Pass the EMA alone, such as "
        "ema(0.999), without the optimizer or a wrapper of Optax's."
    )
