"""The mathematics of post-hoc EMA (Karras et al., arXiv 2312.02696), in float64 NumPy.

An EMA at time T is an integral of the weights w(s) over the run, weighted by its profile p:

    ema = integral of p(s) * w(s) ds, for s from 0 to T

That is linear in p. So if a combination of the snapshots' profiles is close to a target profile,
the same combination of the snapshots is close to the target EMA. Closeness is measured with the
inner product <p, q> = integral of p(s) * q(s) ds.
"""

from typing import NamedTuple

import jax
import numpy as np

from optax_ema._ema import power
from optax_ema._schedules.decay_pair import DecayFunction

_RIDGE = 1e-10
_EDGES_PER_SPACING = 1000
_DECAYS_PER_CHUNK = 2**20  # Bounds the memory that the fit of a long run takes.


class Profiles(NamedTuple):
    """The profiles of some power-function EMAs (Karras et al.).

        p(s) = (g + 1) * s**g / T**(g + 1) for s <= T, and 0 afterwards

    Attributes:
        g: The exponent of each, which follows from its `sigma_rel`.
        time: The time T of each.
    """

    g: np.ndarray
    time: np.ndarray


class Fit(NamedTuple):
    """The combination of the snapshots that is closest to a target.

    Attributes:
        coefficients: One for each snapshot. They add up to 1, and some may be negative.
        error: The L2 distance of its profile from the target's, over the norm of the target's.
    """

    coefficients: np.ndarray
    error: float


def fit_power(snapshots: Profiles, g: float, time: int) -> Fit:
    """Returns the fit to the power-function EMA with the exponent `g`, as of `time`."""
    target = Profiles(np.array([g]), np.array([float(time)]))
    with_target = _inner_products(snapshots, target)[:, 0]
    target_squared_norm = _inner_products(target, target).item()
    return _least_squares(snapshots, with_target, target_squared_norm)


def fit_decay(snapshots: Profiles, decay_at: DecayFunction, time: int) -> Fit:
    """Returns the fit to what `ema(decay, debias=True)` holds after `time` calls.

    The profile q of an arbitrary schedule has no closed form, so it is taken as constant within
    each of a few thousand bins. With a profile's *mass* in a bin being its integral over that bin,

        <p, q> = sum over the bins of mass(p) * mass(q) / width

    Args:
        snapshots: The profiles to combine.
        decay_at: Gives the decay of the call with a given count.
        time: The number of calls.
    """
    edges = _bin_edges(time, snapshots.time)
    target_mass = np.diff(_cumulative_weights(edges, decay_at))
    if not target_mass.sum() > 0:
        raise ValueError(f"decay gives the first {time} steps no weight. Pass one below 1.")
    target_mass /= target_mass.sum()  # This is the bias correction.
    target_density = target_mass / np.diff(edges)

    # A row for each snapshot, and a column for each bin.
    snapshot_mass = np.diff(
        power.weight_up_to(edges, snapshots.g[:, None], snapshots.time[:, None])
    )
    with_target = snapshot_mass @ target_density
    target_squared_norm = float(target_mass @ target_density)
    return _least_squares(snapshots, with_target, target_squared_norm)


def _bin_edges(time: int, snapshot_times: np.ndarray) -> np.ndarray:
    """Returns rising integers from 0 to `time`, which lie closest together at both ends.

    They include the snapshots' times, at each of which a profile drops to 0.
    """
    uniform = np.linspace(0, time, _EDGES_PER_SPACING)
    dense_at_start = np.geomspace(1, time, _EDGES_PER_SPACING)
    dense_at_end = time - dense_at_start
    edges = np.concatenate([uniform, dense_at_start, dense_at_end, snapshot_times])
    return np.unique(np.clip(edges.round(), 0, time)).astype(np.int64)


def _cumulative_weights(edges: np.ndarray, decay_at: DecayFunction) -> np.ndarray:
    """Returns, for each edge e, how much the EMA's value after e calls counts in its final value.

    F(e) = decay(e) * decay(e + 1) * ... * decay(T - 1), where T is the last edge
    """
    one_minus_decay = jax.jit(jax.vmap(lambda count: decay_at(count).complement))
    log_decay_by_bin = np.zeros(len(edges))  # Summed over the calls from each edge to the next.
    for start in range(0, edges[-1], _DECAYS_PER_CHUNK):
        stop = min(start + _DECAYS_PER_CHUNK, edges[-1])
        counts = np.arange(start, stop, dtype=np.int32)
        with np.errstate(divide="ignore"):  # A decay of 0 has the logarithm -inf.
            log_decays = np.log1p(-np.asarray(one_minus_decay(counts), np.float64))
        bins = np.searchsorted(edges, counts, side="right") - 1
        log_decay_by_bin += np.bincount(bins, weights=log_decays, minlength=len(edges))
    log_decay_to_end = np.cumsum(log_decay_by_bin[::-1])[::-1]
    return np.exp(log_decay_to_end)


def _inner_products(a: Profiles, b: Profiles) -> np.ndarray:
    """Returns the matrix of the inner products of each profile in `a` with each in `b`.

    For Ta <= Tb, and otherwise with the two swapped (Karras et al.):

        <pa, pb> = (ga + 1) * (gb + 1) * (Ta / Tb)**gb / ((ga + gb + 1) * Tb)
    """
    g_a = a.g[:, None]
    time_a = a.time[:, None]
    earlier = np.minimum(time_a, b.time)
    later = np.maximum(time_a, b.time)
    g_later = np.where(time_a <= b.time, b.g, g_a)
    numerator = (g_a + 1) * (b.g + 1) * (earlier / later) ** g_later
    return numerator / ((g_a + b.g + 1) * later)


def _least_squares(snapshots: Profiles, with_target: np.ndarray, target_squared_norm: float) -> Fit:
    """Returns the coefficients x that add up to 1 and come closest to the target profile q.

    With the Gram matrix A[i, j] = <p_i, p_j> and b[i] = <p_i, q>, the squared distance is

        x A x - 2 x b + <q, q>

    Its minimum is at u = solve(A, b) (Karras et al.). Here x must also add up to 1, so that a
    constant parameter comes back as it was. With v = solve(A, ones), a Lagrange multiplier gives

        x = u + (1 - sum(u)) / sum(v) * v

    Args:
        snapshots: The profiles p_i.
        with_target: The vector b.
        target_squared_norm: <q, q>.
    """
    gram = _inner_products(snapshots, snapshots)
    # Both systems are solved with A scaled to a unit diagonal, to which the ridge is relative.
    scale = np.diag(gram) ** -0.5
    scaled_gram = scale[:, None] * gram * scale + _RIDGE * np.eye(len(scale))
    right_sides = np.stack([scale * with_target, scale], axis=1)
    u, v = scale * np.linalg.solve(scaled_gram, right_sides).T
    x = u + (1 - u.sum()) / v.sum() * v

    squared_distance = x @ gram @ x - 2 * x @ with_target + target_squared_norm
    error = np.sqrt(max(squared_distance, 0) / target_squared_norm)
    return Fit(x, float(error))
