"""How much each checkpoint counts in a merge.

Number the checkpoints i = 1..n, oldest first, and let F(i) be how much the first i count together.
The schemes that are given by a formula define F, and the coefficient of checkpoint i is

    c(i) = F(i) - F(i-1), with F(0) = 0.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np

from optax_ema._common import checks
from optax_ema._common.messages import warn
from optax_ema._common.types import Unchecked
from optax_ema._ema import power
from optax_ema._io.checkpoints import finding
from optax_ema._io.checkpoints.finding import Checkpoint


@dataclasses.dataclass(frozen=True)
class Weighting:
    """The arguments of `merge` that choose its coefficients. At most one may be given."""

    coefficients: str | Iterable[float] | None
    decay: float | None
    sigma_rel: float | None

    def __post_init__(self) -> None:
        given = [x for x in (self.coefficients, self.decay, self.sigma_rel) if x is not None]
        if len(given) > 1:
            raise ValueError(
                f"Got coefficients={self.coefficients}, decay={self.decay} and "
                f"sigma_rel={self.sigma_rel}. Pass at most one of them."
            )

    @property
    def is_list(self) -> bool:
        """Whether there is a number for each checkpoint, so that none may be moved or skipped."""
        return not isinstance(self.coefficients, str | None)

    @property
    def depends_on_position(self) -> bool:
        """Whether a checkpoint's coefficient follows from its place in the list.

        It does not for a uniform mean, nor for `decay` and `sigma_rel`, which go by its step.
        """
        return self.is_list or self.coefficients not in (None, "uniform")

    def weights(self, checkpoints: list[Checkpoint]) -> np.ndarray:
        """Returns the coefficients up to a common factor.

        They need not add up to 1. Uniform ones do not, because a third is not exact in float64.
        `WeightedMean` divides by their sum at the end.
        """
        if self.decay is not None or self.sigma_rel is not None:
            return _like_an_ema(checkpoints, self.decay, self.sigma_rel)
        if self.coefficients is None:
            return np.ones(len(checkpoints))
        if isinstance(self.coefficients, str):
            return _from_name(self.coefficients, len(checkpoints))
        return _from_list(self.coefficients, len(checkpoints))


def _from_name(name: str, count: int) -> np.ndarray:
    """Returns the weights of `count` checkpoints under the scheme called `name`."""
    if name == "uniform":
        return np.ones(count)
    if name == "1-sqrt":
        return _one_minus_sqrt(count)
    raise _unknown_coefficients_error(name)


def _from_list(coefficients: Unchecked, count: int) -> np.ndarray:
    """Checks the user's own numbers, and returns them with the largest scaled into [0.5, 1)."""
    if not isinstance(coefficients, Iterable):
        raise _unknown_coefficients_error(coefficients)
    numbers = [
        checks.finite_non_negative(f"coefficients[{i}]", x) for i, x in enumerate(coefficients)
    ]
    weights = np.array(numbers)
    if len(weights) != count or not weights.any():
        raise ValueError(
            f"coefficients is {weights.tolist()}. Pass {count} numbers, one for each checkpoint, "
            "and not all 0."
        )
    # The factor is a power of 2, so the scaling is exact.
    _, exponent = np.frexp(weights.max())
    return np.ldexp(weights, -exponent)


def _unknown_coefficients_error(coefficients: Unchecked) -> ValueError:
    return ValueError(
        f'coefficients is {coefficients!r}. Pass "uniform", "1-sqrt" or a list of numbers.'
    )


def _like_an_ema(
    checkpoints: list[Checkpoint], decay: Unchecked, sigma_rel: Unchecked
) -> np.ndarray:
    """Returns, for each checkpoint, the weight that an EMA gives the steps since the one before.

    The oldest checkpoint stands for all steps up to its own. If it then outweighs the latest, this
    gives a warning.
    """
    steps = _training_steps(checkpoints)
    if decay is not None:
        weights = _exponential(steps, float(checks.fraction("decay", decay)))
    else:
        weights = _power_function(steps, power.exponent(power.check_sigma_rel(sigma_rel)))
    if weights[0] > weights[-1]:
        warn(
            f"The oldest checkpoint stands for all steps up to {checkpoints[0].step}, and its "
            f"coefficient of {weights[0]:.2f} is above the latest's {weights[-1]:.2f}. Include "
            "earlier checkpoints, or ask for a shorter EMA."
        )
    return weights


def _training_steps(checkpoints: list[Checkpoint]) -> np.ndarray:
    """Returns the steps in the checkpoints' names, or raises an error if they are not usable."""
    numbers = [checkpoint.step for checkpoint in checkpoints]
    steps = np.array(numbers, np.float64)  # None becomes NaN, which fails the comparisons below.
    if finding.may_count_saves(checkpoints):
        example = checkpoints[-1].named_entry.name
        raise ValueError(
            f"decay and sigma_rel need steps, but names such as {example} count saves or epochs. "
            "Pass coefficients, or name each checkpoint for its step, as in step_500."
        )
    are_rising = np.all(np.diff(steps) > 0) and steps[-1] > 0
    if not are_rising:
        raise ValueError(
            f"decay and sigma_rel need rising steps, but the checkpoints' names give {numbers}. "
            "List them oldest first with the step in each name, or pass coefficients."
        )
    return steps


def _one_minus_sqrt(n: int) -> np.ndarray:
    """Returns the coefficients that stand in for a 1-sqrt decay of the learning rate.

    F(i) = sqrt(i / n)    (arXiv 2507.17634)
    """
    cumulative = np.sqrt(np.arange(1, n + 1) / n)
    return np.diff(cumulative, prepend=0)


def _exponential(steps: np.ndarray, decay: float) -> np.ndarray:
    """Returns the coefficients of an EMA with a constant decay, for checkpoints at the steps s.

    F(i) = decay ** (s(n) - s(i))
    """
    cumulative = decay ** (steps[-1] - steps)
    return np.diff(cumulative, prepend=0)


def _power_function(steps: np.ndarray, g: float) -> np.ndarray:
    """Returns the coefficients of a power-function EMA, for checkpoints at the steps s.

    F(i) = (s(i) / s(n)) ** (g + 1)    (Karras et al., arXiv 2312.02696)
    """
    cumulative = power.weight_up_to(steps, g, steps[-1])
    return np.diff(cumulative, prepend=0)
