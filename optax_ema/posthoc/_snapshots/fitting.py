"""The mathematics of post-hoc averaging (Karras et al., arXiv 2312.02696), in float64 NumPy.

An average is known by its profile: how much the weights of each time count in it. The mix of
snapshots whose profiles best match a target's is the best guess at that average.
"""

from typing import NamedTuple

import jax
import numpy as np

from optax_ema._ema import power
from optax_ema._schedules.decay_pair import DecayFunction

_RIDGE = 1e-10
_EDGES = 1000  # Of each kind: uniform, and geometric from either end.
_CHUNK = 2**20  # The decays evaluated at once, which bounds the memory of a long run's fit.


class Profiles(NamedTuple):
    """Power profiles: at `time`, the weights of time `s` count `(g+1) * s**g / time**(g+1)`."""

    g: np.ndarray
    time: np.ndarray


class Fit(NamedTuple):
    coefficients: np.ndarray
    error: float


def fit_power(snapshots: Profiles, g: float, time: int) -> Fit:
    target = Profiles(np.array([g]), np.array([float(time)]))
    return _solve(snapshots, _overlaps(snapshots, target)[:, 0], _overlaps(target, target).item())


def fit_decay(snapshots: Profiles, decay_at: DecayFunction, time: int) -> Fit:
    """The fit to what `ema(decay, debias=True)` holds after `time` calls."""
    geometric = np.geomspace(1, time, _EDGES)
    edges = np.r_[np.linspace(0, time, _EDGES), geometric, time - geometric, snapshots.time]
    edges = np.unique(np.clip(edges.round(), 0, time)).astype(np.int64)
    mass = np.diff(_weight_up_to(edges, decay_at))
    if not mass.sum() > 0:
        raise ValueError(f"decay gives the first {time} steps no weight. Pass one below 1.")
    mass /= mass.sum()
    density = mass / np.diff(edges)
    snapshot_mass = np.diff(
        power.weight_up_to(edges, snapshots.g[:, None], snapshots.time[:, None])
    )
    return _solve(snapshots, snapshot_mass @ density, float(mass @ density))


def _overlaps(a: Profiles, b: Profiles) -> np.ndarray:
    """The inner product of each profile of `a` with each of `b`."""
    return overlap(a.g[:, None], a.time[:, None], b.g, b.time)


def _weight_up_to(edges: np.ndarray, decay_at: DecayFunction) -> np.ndarray:
    """The share of the final average that was there at each edge: the product of later decays."""
    rates = jax.jit(jax.vmap(lambda count: decay_at(count).complement))
    log_decay = np.zeros(len(edges))  # Summed over the calls from each edge to the next.
    for start in range(0, edges[-1], _CHUNK):
        counts = np.arange(start, min(start + _CHUNK, edges[-1]), dtype=np.int32)
        with np.errstate(divide="ignore"):  # A copy has the logarithm -inf.
            logs = np.log1p(-np.asarray(rates(counts), np.float64))
        bins = np.searchsorted(edges, counts, side="right") - 1
        log_decay += np.bincount(bins, logs, len(edges))
    return np.exp(np.cumsum(log_decay[::-1])[::-1])


def _solve(snapshots: Profiles, overlap: np.ndarray, target_norm: float) -> Fit:
    """Least squares, with coefficients that sum to 1, so that a constant comes back as it was."""
    gram = _overlaps(snapshots, snapshots)
    scale = np.diag(gram) ** -0.5
    system = scale[:, None] * gram * scale + _RIDGE * np.eye(len(scale))
    free, pull = scale * np.linalg.solve(system, np.stack([scale * overlap, scale], 1)).T
    coefficients = free + (1 - free.sum()) / pull.sum() * pull
    residual = coefficients @ gram @ coefficients - 2 * coefficients @ overlap + target_norm
    return Fit(coefficients, float(np.sqrt(max(residual, 0) / target_norm)))


def overlap(ga: np.ndarray, ta: np.ndarray, gb: np.ndarray, tb: np.ndarray) -> np.ndarray:
    """(ga+1) * (gb+1) * (Ta/Tb)**gb / ((ga+gb+1) * Tb) for Ta <= Tb: two profiles' product."""
    early, late, g_late = np.minimum(ta, tb), np.maximum(ta, tb), np.where(ta <= tb, gb, ga)
    return (ga + 1) * (gb + 1) * (early / late) ** g_late / ((ga + gb + 1) * late)
