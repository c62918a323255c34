"""Timing two or more sides against each other, on a machine that favours none of them.

Two copies of one step can differ by 15% for a whole run on a CPU. So each side has several copies,
which are made in a shuffled order, and run in a new one in each round.
"""

import itertools
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

Step = Callable[[], Any]
COPIES = 3


def seconds(run: Step) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def take_turns(
    makers: Sequence[Callable[[], Step]],
    timer: Callable[[Step], float],
    budget: float,
    copies: int = COPIES,
) -> np.ndarray:
    """For each side and each round, the median time of its copies. `budget` is in seconds."""
    order = list(itertools.product(range(len(makers)), range(copies)))
    random.shuffle(order)
    runs = {}
    for side, copy in order:
        runs[side, copy] = makers[side]()
        seconds(runs[side, copy])

    rounds, deadline = [], time.monotonic() + budget
    while len(rounds) < 3 or time.monotonic() < deadline:
        random.shuffle(order)
        times = np.empty((len(makers), copies))
        for place in order:
            times[place] = timer(runs[place])
        rounds.append(np.median(times, axis=1))
    return np.transpose(rounds)


def time_and_ratio(times: np.ndarray) -> tuple[float, float]:
    """The first side's median time, and the median of its ratio to the second's."""
    return np.median(times[0]), np.median(times[0] / times[1])
