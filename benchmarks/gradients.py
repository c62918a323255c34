"""Gradients on which optimizers in 8 bits go wrong, and how to measure a step on them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

SHAPE, STEPS, FALL, MEASURED = (256, 128), 5000, 2000, 1000
_COLUMN = np.arange(SHAPE[1])
_EVEN, _ALL = _COLUMN % 2 == 0, _COLUMN >= 0


class Input(NamedTuple):
    """Normal gradients times `scale(step)`, which has an entry for each column or for all."""

    scale: Callable[[int], np.ndarray | float]
    watched: np.ndarray = _ALL  # The columns to measure.

    def gradient(self, step: int) -> np.ndarray:
        normal = np.random.default_rng(step).standard_normal(SHAPE, np.float32)
        return normal * np.float32(self.scale(step))


_TURN = np.random.default_rng(0).integers(500, size=SHAPE)
INPUTS = {
    "Steady": Input(lambda step: 1.0),
    "Half fall tenfold": Input(lambda step: np.where(_EVEN & (step >= FALL), 0.1, 1), _EVEN),
    "Beside an outlier": Input(lambda step: np.where(_COLUMN == 0, 1000, 1), _COLUMN > 0),
    "All are 1e-7": Input(lambda step: 1e-7),
    "Half are rare": Input(lambda step: ~_EVEN | (step % 500 == _TURN), _EVEN),
}


class Figures(NamedTuple):
    """A run's updates beside those of float32."""

    length: float  # The slope of the one on the other, over the last steps.
    noise: float  # What that slope leaves unexplained, as a share of float32's updates.
    spike: float  # The largest update of the whole run, over float32's.


class Comparison:
    """Gathers the figures step by step, since the updates of a whole run take 650 MB."""

    def __init__(self, watched: np.ndarray) -> None:
        self.watched, self.products, self.largest = watched, [], np.zeros(2)

    def add(self, update: np.ndarray, reference: np.ndarray) -> None:
        both = np.stack([update, reference], dtype=np.float64)
        self.largest = np.maximum(self.largest, abs(both).max(axis=(1, 2)))
        both = both[..., self.watched].reshape(2, -1)
        self.products.append(both @ both.T)

    def lengths(self) -> np.ndarray:
        """The slope on each step."""
        products = np.array(self.products)
        return products[:, 0, 1] / products[:, 1, 1]

    def figures(self) -> Figures:
        (own, mixed), (_, theirs) = np.sum(self.products[-MEASURED:], axis=0)
        noise = np.sqrt(max(own / theirs - (mixed / theirs) ** 2, 0))
        return Figures(mixed / theirs, noise, self.largest[0] / self.largest[1])
