"""Mixing a folder's snapshots into the average that was asked for."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from optax_ema._base import checks
from optax_ema._base.dtypes import BFLOAT16
from optax_ema._base.messages import warn
from optax_ema._base.types import Params, Schedule, Unchecked
from optax_ema._checkpoints import finding, orbax
from optax_ema._checkpoints.stored import Location
from optax_ema._ema.power import check_sigma_rel
from optax_ema._math.power import exponent
from optax_ema._schedules.decay_pair import as_decays
from optax_ema._state.read import refuse_masked
from optax_ema.posthoc._mixing.loading import load
from optax_ema.posthoc._mixing.sums import Mix
from optax_ema.posthoc._snapshots import fitting, folders, power_averages
from optax_ema.posthoc._snapshots.power_averages import Snapshot

Target = Callable[..., fitting.Fit]

_POOR_FIT = 0.1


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
) -> Reconstruction:
    """Rebuilds an average that the run never tracked. Give `sigma_rel` or `decay`.

    Its memory does not grow with the number of snapshots. It warns if the fit's error is above 0.1.

    Args:
        directory: The folder of a `SnapshotWriter`, or of a `CheckpointManager` whose checkpoints
            hold power averages.
        sigma_rel: The width of a `power_ema`.
        decay: A float or a schedule, for what `ema(decay, debias=True)` would have held.
        step: Among snapshots, any of the average's own steps up to the last snapshot's. Among a
            `CheckpointManager`'s checkpoints, the number of one. The default is the last.
        params: As in `merge`. Without them, the result is nested dicts and lists of NumPy
            arrays.
    """
    return _rebuilt(directory, [target(sigma_rel, decay)], step, params)[0]


def sweep(
    directory: Location,
    sigma_rels: Iterable[float],
    *,
    step: int | None = None,
    params: Params = None,
) -> list[Reconstruction]:
    """`reconstruct` for each of several widths, reading each snapshot only once."""
    if np.isscalar(sigma_rels):
        raise TypeError(f"sigma_rels is {sigma_rels!r}. Pass a list of widths, or use reconstruct.")
    return _rebuilt(directory, [target(width, None) for width in sigma_rels], step, params)


def target(sigma_rel: Unchecked, decay: Unchecked) -> Target:
    if (sigma_rel is None) == (decay is None):
        raise ValueError(f"Got sigma_rel={sigma_rel} and decay={decay}. Pass exactly one of them.")
    if decay is None:
        return functools.partial(fitting.fit_power, g=exponent(check_sigma_rel(sigma_rel)))
    return functools.partial(fitting.fit_decay, decay_at=as_decays(decay))


def list_snapshots(directory: Location) -> list[Snapshot]:
    """Every power average in a folder of snapshots or of checkpoints, by step."""
    remedy = "Pass the folder of a SnapshotWriter, or of checkpoints that hold a power_ema."
    folder, found = orbax.existing(directory, remedy), list[Snapshot]()
    if folders.holds_snapshots(folder):
        saves = folders.list_saves(folder)[0].values()
        found = [snapshot for save in saves for snapshot in folders.snapshots_in(save)]
    elif folder.is_file() or any(
        orbax.is_step(p) and orbax.is_finished(p) for p in folder.iterdir()
    ):
        found = power_averages.in_checkpoints(folder)
    if not found:
        raise ValueError(
            f"{folder} holds no snapshots, and no power average after an update. {remedy}"
        )
    distinct = {(snapshot.step, snapshot.average): snapshot for snapshot in found}
    return sorted(distinct.values(), key=lambda snapshot: snapshot.step)


def _rebuilt(
    directory: Location, targets: list[Target], step: int | None, params: Params
) -> list[Reconstruction]:
    mix, errors, step = plan(directory, targets, step)
    if params is None:
        refuse_masked(mix.latest.leaves)
    trees = load(mix, params, widened=True)
    return [Reconstruction(tree, error, step) for tree, error in zip(trees, errors, strict=True)]


def plan(
    directory: Location, targets: list[Target], step: int | None
) -> tuple[Mix, list[float], int]:
    """The sums, of which nothing is read yet, the error of each fit, and their step."""
    snapshots = list_snapshots(directory)
    step = snapshots[-1].step if step is None else step
    step, time = _step_and_time(directory, snapshots, step)
    # Later snapshots tell nothing more about this step, and the run may have diverged in them.
    horizon = min(s.average.time for s in snapshots if s.average.time >= time)
    distinct = {s.average: s for s in snapshots if s.average.time <= horizon}
    snapshots = sorted(distinct.values(), key=lambda snapshot: snapshot.average.time)
    latest = max((i for i, s in enumerate(snapshots) if s.average.time <= time), default=0)

    widths, _, times = np.array([snapshot.average for snapshot in snapshots], np.float64).T
    fits = [fit(fitting.Profiles(exponent(widths), times), time=time) for fit in targets]
    _warn(snapshots, fits, step)
    coefficients = np.reshape([fit.coefficients for fit in fits], (len(fits), len(snapshots)))
    mix = Mix([snapshot.source for snapshot in snapshots], coefficients, latest)
    return mix, [fit.error for fit in fits], step


def _step_and_time(directory: Location, snapshots: list[Snapshot], step: int) -> tuple[int, int]:
    """The step, and the averages' own time at it. Under `MultiSteps` the two differ."""
    if folders.holds_snapshots(orbax.locate(directory)):
        time, last = int(checks.whole("step", step, 1)), snapshots[-1].step
        if time > last:
            raise ValueError(
                f"step={step} is past the last snapshot. Pass a step from 1 to {last}."
            )
        return time, time
    number = finding.checked_step(directory, step, sorted({s.step for s in snapshots}))
    return number, max(s.average.time for s in snapshots if s.step == number)


def _warn(snapshots: list[Snapshot], fits: list[fitting.Fit], step: int) -> None:
    if any(leaf.dtype == BFLOAT16 for s in snapshots for leaf in s.source.leaves.values()):
        warn(
            "The snapshots are bfloat16, whose rounding the fit amplifies. Use power_ema with "
            "state_dtype=None for post-hoc averaging."
        )
    widths = ", ".join(map(str, sorted({snapshot.average.sigma_rel for snapshot in snapshots})))
    for fit in fits:
        if fit.error > _POOR_FIT:
            warn(
                f"The fit's error at step {step} is {fit.error:.2f}, above {_POOR_FIT}. Ask for a "
                f"width nearer the saved ones ({widths}) at a saved step, or save more often."
            )
