"""`reconstruct` and `sweep`: combining snapshots into EMAs that the run never tracked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from optax_ema._common import checks
from optax_ema._common.dtypes import BFLOAT16
from optax_ema._common.types import Params, Schedule, Unchecked
from optax_ema._ema.power import check_sigma_rel, exponent
from optax_ema._io.checkpoints import finding, listing
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.stored import Location
from optax_ema._schedules.decay_pair import as_decay_function
from optax_ema._state.read import check_none_masked
from optax_ema.posthoc._mean.loading import load
from optax_ema.posthoc._mean.weighted_mean import WeightedMean
from optax_ema.posthoc._snapshots import fitting
from optax_ema.posthoc._snapshots.folder import is_snapshot_folder
from optax_ema.posthoc._snapshots.power_emas import Snapshot
from optax_ema.posthoc._snapshots.search import FOLDER_ADVICE, list_snapshots

# With the default `max_error` of 0.1, a fit may double the rounding error of bfloat16 snapshots.
_ERROR_PER_AMPLIFICATION = 0.05


class Reconstruction(NamedTuple):
    """An EMA that was reconstructed from snapshots.

    Attributes:
        params: The averaged parameters.
        error: The relative L2 distance between the profile asked for and the one reached. A profile
            says how much the weights of each step count in an EMA.
        step: The step that the EMA is as of, counted as `reconstruct` counts its `step`.
    """

    params: Params
    error: float
    step: int


class Target(NamedTuple):
    """An EMA that the user asks for.

    Attributes:
        description: Its argument as text, for error messages.
        fit: Takes the snapshots' `Profiles` and the keyword `time`, and returns the `Fit`.
    """

    description: str
    fit: Callable[..., fitting.Fit]


class ReconstructionPlan(NamedTuple):
    """Reconstructions that have been fitted and checked, but not computed.

    Attributes:
        mean: The mean of the snapshots, with a row of weights for each target.
        errors: The error of each target's fit.
        step: The step that they are as of.
    """

    mean: WeightedMean
    errors: list[float]
    step: int


def reconstruct(
    directory: Location,
    *,
    sigma_rel: float | None = None,
    decay: float | Schedule | None = None,
    step: int | None = None,
    params: Params = None,
    max_error: float = 0.1,
) -> Reconstruction:
    """Reconstructs an EMA that the run never tracked. Give `sigma_rel` or `decay`.

    Its memory does not grow with the number of snapshots.

    Args:
        directory: The folder of a `SnapshotWriter`, or of a `CheckpointManager` whose checkpoints
            hold power-function EMAs.
        sigma_rel: Asks for what a `power_ema` of this length would have held.
        decay: A float or a schedule. Asks for what `ema(decay, debias=True)` would have held.
        step: In a `SnapshotWriter`'s folder, any of the EMA's own steps up to the last snapshot's.
            In a `CheckpointManager`'s, the number of a checkpoint. The default is the last.
        params: As in `merge`. Without them, the result is nested dicts and lists of NumPy
            arrays.
        max_error: Raises an error if the fit's `error` is above this, or if the fit amplifies the
            rounding error of bfloat16 snapshots more than `20 * max_error` times.

    Returns:
        The EMA, with the error of the fit and its step.
    """
    target = make_target(sigma_rel, decay)
    (reconstruction,) = _reconstruct_all(directory, [target], step, params, max_error)
    return reconstruction


def sweep(
    directory: Location,
    sigma_rels: Iterable[float],
    *,
    step: int | None = None,
    params: Params = None,
    max_error: float = 0.1,
) -> list[Reconstruction]:
    """Returns what `reconstruct` would for each of `sigma_rels`, but reads each snapshot once.

    Args:
        directory: As in `reconstruct`.
        sigma_rels: The EMA lengths to reconstruct.
        step: As in `reconstruct`.
        params: As in `reconstruct`.
        max_error: As in `reconstruct`.

    Returns:
        A `Reconstruction` for each length, in the order given.
    """
    if np.isscalar(sigma_rels):
        raise TypeError(
            f"sigma_rels is {sigma_rels!r}. Pass a list of EMA lengths, or use reconstruct."
        )
    targets = [make_target(sigma_rel, decay=None) for sigma_rel in sigma_rels]
    return _reconstruct_all(directory, targets, step, params, max_error)


def make_target(sigma_rel: Unchecked, decay: Unchecked) -> Target:
    """Returns the target for `sigma_rel` or for `decay`, of which exactly one must be given."""
    if (sigma_rel is None) == (decay is None):
        raise ValueError(f"Got sigma_rel={sigma_rel} and decay={decay}. Pass exactly one of them.")
    if decay is None:
        g = exponent(check_sigma_rel(sigma_rel))
        return Target(f"sigma_rel={sigma_rel!s}", functools.partial(fitting.fit_power, g=g))
    decay_at = as_decay_function(decay)
    description = "this decay" if callable(decay) else f"decay={decay!s}"
    return Target(description, functools.partial(fitting.fit_decay, decay_at=decay_at))


def _reconstruct_all(
    directory: Location, targets: list[Target], step: int | None, params: Params, max_error: float
) -> list[Reconstruction]:
    """Plans the reconstruction of each target, and computes them all in one pass."""
    folder = listing.open_entry(directory, FOLDER_ADVICE)
    plan = plan_reconstruction(folder, targets, step, max_error)
    if params is None:
        check_none_masked(plan.mean.latest.leaves)
    trees = load(plan.mean, params)
    pairs = zip(trees, plan.errors, strict=True)
    return [Reconstruction(tree, error, plan.step) for tree, error in pairs]


def plan_reconstruction(
    folder: DiskEntry, targets: list[Target], step: int | None, max_error: float
) -> ReconstructionPlan:
    """Chooses the snapshots and fits each target to them, without reading any weights."""
    max_error = float(checks.non_negative("max_error", max_error))
    if step is not None:
        step = int(checks.whole_number("step", step, 0, float("inf")))
    available = list_snapshots(folder, needed_step=step)
    if step is None:
        step = available[-1].step
    time = _time_at_step(folder, available, step)
    snapshots = _snapshots_for_time(available, time)

    sigma_rels = np.array([snapshot.ema.sigma_rel for snapshot in snapshots], np.float64)
    times = np.array([snapshot.ema.time for snapshot in snapshots], np.float64)
    profiles = fitting.Profiles(exponent(sigma_rels), times)
    fits = [target.fit(profiles, time=time) for target in targets]
    _check_fits(snapshots, targets, fits, step, max_error)

    # Leaves that are not floats come from the last snapshot up to `time`, or else from the first.
    not_later = [index for index, snapshot in enumerate(snapshots) if snapshot.ema.time <= time]
    latest_index = max(not_later, default=0)
    sources = [snapshot.source for snapshot in snapshots]
    weights = np.reshape([fit.coefficients for fit in fits], (len(fits), len(snapshots)))
    mean = WeightedMean(sources, weights, latest_index, is_reconstruction=True)
    return ReconstructionPlan(mean, [fit.error for fit in fits], step)


def _time_at_step(folder: DiskEntry, snapshots: list[Snapshot], step: int) -> int:
    """Returns the EMAs' own time at `step`, or raises an error if the folder has no such step.

    In a snapshot folder the two are equal. A trainer may number its checkpoints otherwise: under
    `optax.MultiSteps(tx, 2)`, checkpoint 8 may have the time 4.
    """
    if is_snapshot_folder(folder):
        checks.whole_number("step", step, 1)
        last = snapshots[-1].step
        if step > last:
            raise ValueError(
                f"step={step} is past the last snapshot. Pass a step from 1 to {last}."
            )
        return step
    known_steps = sorted({snapshot.step for snapshot in snapshots})
    finding.checked_step(folder, step, known_steps)
    return max(snapshot.ema.time for snapshot in snapshots if snapshot.step == step)


def _snapshots_for_time(snapshots: list[Snapshot], time: int) -> list[Snapshot]:
    """Returns the snapshots up to the first time that reaches `time`, each once, oldest first.

    Later snapshots tell nothing more about `time`, and the run may have diverged in them.
    """
    horizon = min(snapshot.ema.time for snapshot in snapshots if snapshot.ema.time >= time)
    # Two checkpoints hold the same snapshot if the EMA was not updated between them.
    distinct = {snapshot.ema: snapshot for snapshot in snapshots if snapshot.ema.time <= horizon}
    return sorted(distinct.values(), key=lambda snapshot: snapshot.ema.time)


def _check_fits(
    snapshots: list[Snapshot],
    targets: list[Target],
    fits: list[fitting.Fit],
    step: int,
    max_error: float,
) -> None:
    """Raises an error if a fit is too far from its target, or amplifies rounding too much."""
    sigma_rels = sorted({snapshot.ema.sigma_rel for snapshot in snapshots})
    saved = ", ".join(str(sigma_rel) for sigma_rel in sigma_rels)
    has_bfloat16 = any(_has_bfloat16(snapshot) for snapshot in snapshots)
    for target, fit in zip(targets, fits, strict=True):
        if fit.error > max_error:
            raise ValueError(
                f"The fit's error at step {step} is {fit.error:.2f}, above {max_error}, for "
                f"{target.description}, so the result would be another EMA. Ask for a sigma_rel "
                f"nearer the saved ones ({saved}) at a saved step, save more often, or raise "
                "max_error (--max-error)."
            )
        # The snapshots' rounding errors are independent, so they add in quadrature.
        amplification = np.linalg.norm(fit.coefficients)
        needed_max_error = amplification * _ERROR_PER_AMPLIFICATION
        if has_bfloat16 and needed_max_error > max_error:
            raise ValueError(
                "The snapshots are bfloat16, and this fit makes their rounding error "
                f"{amplification:.1f} times as large, for {target.description}. Ask for a "
                f"sigma_rel among the saved ones ({saved}), keep the EMAs in float32, or pass a "
                f"max_error (--max-error) above {needed_max_error:.2g}."
            )


def _has_bfloat16(snapshot: Snapshot) -> bool:
    return any(leaf.dtype == BFLOAT16 for leaf in snapshot.source.leaves.values())
