"""Mixing a folder's snapshots into the average that was asked for."""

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
from optax_ema.posthoc._mixing.loading import load
from optax_ema.posthoc._mixing.sums import WeightedMean
from optax_ema.posthoc._snapshots import fitting, folders, power_averages
from optax_ema.posthoc._snapshots.power_averages import Snapshot

_ERROR_PER_GAIN = 0.05  # So by default, a fit may double the rounding of bfloat16 snapshots.
REMEDY = "Pass the folder of a SnapshotWriter, or of checkpoints that hold a power_ema."


class Target(NamedTuple):
    """An average that was asked for: its argument as text, and the function that fits it."""

    argument: str
    fit: Callable[..., fitting.Fit]


class Reconstruction(NamedTuple):
    """An average rebuilt from snapshots.

    Attributes:
        params: The averaged parameters.
        error: The relative L2 distance between the profile asked for and the one reached.
        step: The step that the average is as of, counted as `reconstruct` counts its `step`.
    """

    params: Params
    error: float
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
    """Rebuilds an average that the run never tracked. Give `sigma_rel` or `decay`.

    Its memory does not grow with the number of snapshots.

    Args:
        directory: The folder of a `SnapshotWriter`, or of a `CheckpointManager` whose checkpoints
            hold power averages.
        sigma_rel: The width of a `power_ema`.
        decay: A float or a schedule, for what `ema(decay, debias=True)` would have held.
        step: Among snapshots, any of the average's own steps up to the last snapshot's. Among a
            `CheckpointManager`'s checkpoints, the number of one. The default is the last.
        params: As in `merge`. Without them, the result is nested dicts and lists of NumPy
            arrays.
        max_error: A fit whose `error` is above this is refused. So is one that makes the rounding
            of bfloat16 snapshots more than `20 * max_error` times as large.
    """
    return _rebuilt(directory, [target(sigma_rel, decay)], step, params, max_error)[0]


def sweep(
    directory: Location,
    sigma_rels: Iterable[float],
    *,
    step: int | None = None,
    params: Params = None,
    max_error: float = 0.1,
) -> list[Reconstruction]:
    """`reconstruct` for each of several widths, reading each snapshot only once."""
    if np.isscalar(sigma_rels):
        raise TypeError(f"sigma_rels is {sigma_rels!r}. Pass a list of widths, or use reconstruct.")
    targets = [target(width, None) for width in sigma_rels]
    return _rebuilt(directory, targets, step, params, max_error)


def target(sigma_rel: Unchecked, decay: Unchecked) -> Target:
    if (sigma_rel is None) == (decay is None):
        raise ValueError(f"Got sigma_rel={sigma_rel} and decay={decay}. Pass exactly one of them.")
    if decay is None:
        fit = functools.partial(fitting.fit_power, g=exponent(check_sigma_rel(sigma_rel)))
        return Target(f"sigma_rel={sigma_rel!s}", fit)
    fit = functools.partial(fitting.fit_decay, decay_at=as_decay_function(decay))
    return Target("this decay" if callable(decay) else f"decay={decay!s}", fit)


def list_snapshots(folder: DiskEntry, until: int | None = None) -> list[Snapshot]:
    """Every power average in a folder of snapshots or of checkpoints, by step.

    A step that cannot be read is an error, unless the step `until` does without it.
    """
    found = list[Snapshot]()
    if folders.holds_snapshots(folder):
        for step, save in folders.list_saves(folder)[0].items():
            found += folders.snapshots_in(step, save)
            if until is not None and step >= until:
                break
    elif any(x.is_orbax for x in (folder, *folder.entries.values())):
        found = power_averages.in_checkpoints(finding.find_series(folder).checkpoints, until)
    if not found:
        raise ValueError(
            f"{folder.path} holds no snapshots, and no power average after an update. {REMEDY}"
        )
    distinct = {(snapshot.step, snapshot.average): snapshot for snapshot in found}
    return sorted(distinct.values(), key=lambda snapshot: snapshot.step)


def _rebuilt(
    directory: Location, targets: list[Target], step: int | None, params: Params, max_error: float
) -> list[Reconstruction]:
    mix, errors, step = plan(listing.open_entry(directory, REMEDY), targets, step, max_error)
    if params is None:
        check_none_masked(mix.latest.leaves)
    trees = load(mix, params)
    return [Reconstruction(tree, error, step) for tree, error in zip(trees, errors, strict=True)]


def plan(
    folder: DiskEntry, targets: list[Target], step: int | None, max_error: float
) -> tuple[WeightedMean, list[float], int]:
    """The sums, of which nothing is read yet, the error of each fit, and their step."""
    max_error = float(checks.non_negative("max_error", max_error))
    step = None if step is None else int(checks.whole_number("step", step, 0, float("inf")))
    snapshots = list_snapshots(folder, step)
    step, time = _step_and_time(folder, snapshots, snapshots[-1].step if step is None else step)
    # Later snapshots tell nothing more about this step, and the run may have diverged in them.
    horizon = min(s.average.time for s in snapshots if s.average.time >= time)
    distinct = {s.average: s for s in snapshots if s.average.time <= horizon}
    snapshots = sorted(distinct.values(), key=lambda snapshot: snapshot.average.time)
    latest = max((i for i, s in enumerate(snapshots) if s.average.time <= time), default=0)

    widths, _, times = np.array([snapshot.average for snapshot in snapshots], np.float64).T
    profiles = fitting.Profiles(exponent(widths), times)
    fits = [each.fit(profiles, time=time) for each in targets]
    _check(snapshots, targets, fits, step, max_error)
    coefficients = np.reshape([fit.coefficients for fit in fits], (len(fits), len(snapshots)))
    mix = WeightedMean(
        [snapshot.source for snapshot in snapshots], coefficients, latest, is_fit=True
    )
    return mix, [fit.error for fit in fits], step


def _step_and_time(folder: DiskEntry, snapshots: list[Snapshot], step: int) -> tuple[int, int]:
    """The step, and the averages' own time at it. Under `MultiSteps` the two differ."""
    if folders.holds_snapshots(folder):
        time, last = int(checks.whole_number("step", step, 1)), snapshots[-1].step
        if time > last:
            raise ValueError(
                f"step={step} is past the last snapshot. Pass a step from 1 to {last}."
            )
        return time, time
    number = finding.checked_step(folder, step, sorted({s.step for s in snapshots}))
    return number, max(s.average.time for s in snapshots if s.step == number)


def _check(
    snapshots: list[Snapshot],
    targets: list[Target],
    fits: list[fitting.Fit],
    step: int,
    max_error: float,
) -> None:
    widths = ", ".join(map(str, sorted({snapshot.average.sigma_rel for snapshot in snapshots})))
    is_narrow = any(x.dtype == BFLOAT16 for s in snapshots for x in s.source.leaves.values())
    for (argument, _), fit in zip(targets, fits, strict=True):
        if fit.error > max_error:
            raise ValueError(
                f"The fit's error at step {step} is {fit.error:.2f}, above {max_error}, for "
                f"{argument}, so the result would be another average. Ask for a width nearer the "
                f"saved ones ({widths}) at a saved step, save more often, or raise max_error "
                "(--max-error)."
            )
        gain = np.linalg.norm(fit.coefficients)  # Each snapshot's rounding is its own.
        if is_narrow and gain * _ERROR_PER_GAIN > max_error:
            raise ValueError(
                f"The snapshots are bfloat16, and this fit makes their rounding {gain:.1f} times "
                f"as large, for {argument}. Ask for a width among the saved ones ({widths}), keep "
                "the averages in float32, or pass a max_error (--max-error) above "
                f"{gain * _ERROR_PER_GAIN:.2g}."
            )
