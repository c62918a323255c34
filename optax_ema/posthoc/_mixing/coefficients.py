"""The weighted mean of checkpoints `i = 1..n`. F(i) is how much the first `i` count together."""

import numpy as np


def one_minus_sqrt(n: int) -> np.ndarray:
    """F(i) = sqrt(i / n), which stands for a 1-sqrt decay of the rate (arXiv 2507.17634)."""
    return np.sqrt(np.arange(1, n + 1) / n)


def exponential(steps: np.ndarray, decay: float) -> np.ndarray:
    """F(i) = d**(T - s(i)), where `T` is the last of the steps `s`."""
    return decay ** (steps[-1] - steps)


def coefficients(cumulative: np.ndarray) -> np.ndarray:
    """F(i) - F(i-1), with F(0) = 0."""
    return np.diff(cumulative, prepend=0)
