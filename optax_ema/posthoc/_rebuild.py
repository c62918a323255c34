"""Mixing a folder's snapshots into the average that was asked for."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from optax_ema import _checks
from optax_ema._decays import as_decays
from optax_ema._power import check_sigma_rel, exponent
from optax_ema._precision import BFLOAT16, is_float, working_dtype
from optax_ema._readout import refuse_holes, shaped_like
from optax_ema._trees import Leaves, PyTree
from optax_ema.posthoc import _fit, _folder, _layout

Target = Callable[..., _fit.Fit]

_POOR_FIT = 0.1


class Reconstruction(NamedTuple):
    """An average rebuilt from snapshots.

    Attributes:
        params: The averaged parameters.
        error: The relative L2 distance between the profile asked for and the one reached.
        step: The step that the average is as of.
    """

    params: PyTree
    error: float
    step: int


def reconstruct(
    directory: _folder.Directory,
    *,
    sigma_rel: float | None = None,
    decay: float | _checks.Schedule | None = None,
    step: int | None = None,
    params: PyTree = None,
) -> Reconstruction:
    """Rebuilds an average that the run never tracked. Give `sigma_rel` or `decay`.

    It reads one snapshot at a time, and warns if the fit's error is above 0.1.

    Args:
        directory: The folder of a `SnapshotWriter`.
        sigma_rel: The width of a `power_ema`.
        decay: A float or a schedule, for what `ema(decay, debias=True)` would have held.
        step: Any step up to the last snapshot's, which is the default.
        params: As in `ema_params`. Without them, the result is nested dicts and lists of NumPy
            arrays.
    """
    return _for_user(rebuild(directory, [target(sigma_rel, decay)], step), params)[0]


def sweep(
    directory: _folder.Directory,
    sigma_rels: Iterable[float],
    *,
    step: int | None = None,
    params: PyTree = None,
) -> list[Reconstruction]:
    """`reconstruct` for each of several widths, reading each snapshot only once."""
    if np.isscalar(sigma_rels):
        raise TypeError(f"sigma_rels is {sigma_rels!r}. Pass a list of widths, or use reconstruct.")
    return _for_user(
        rebuild(directory, [target(width, None) for width in sigma_rels], step), params
    )


def target(sigma_rel: Any, decay: Any) -> Target:
    if (sigma_rel is None) == (decay is None):
        raise ValueError(f"Got sigma_rel={sigma_rel} and decay={decay}. Pass exactly one of them.")
    if decay is None:
        return functools.partial(_fit.fit_power, g=exponent(check_sigma_rel(sigma_rel)))
    return functools.partial(_fit.fit_decay, decay_at=as_decays(decay))


def rebuild(
    directory: _folder.Directory,
    targets: list[Target],
    step: int | None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> tuple[list[Reconstruction], bool]:
    """The reconstructions with their holes left in, and whether every hole is marked."""
    snapshots = _folder.list_snapshots(directory)
    last = snapshots[-1].average.time
    time = last if step is None else int(_checks.whole("step", step, 1))
    if time > last:
        raise ValueError(f"step={step} is past the last snapshot. Pass a step from 1 to {last}.")
    # Later snapshots tell nothing more about this step, and the run may have diverged in them.
    horizon = min(s.average.time for s in snapshots if s.average.time >= time)
    snapshots = [s for s in snapshots if s.average.time <= horizon]

    widths, _, times = np.array([snapshot.average for snapshot in snapshots], np.float64).T
    fits = [fit(_fit.Profiles(exponent(widths), times), time=time) for fit in targets]
    _warn(snapshots, fits, time)

    base = max((i for i, s in enumerate(snapshots) if s.average.time <= time), default=0)
    mixes = _mix(snapshots, base, [fit.weights for fit in fits], progress)
    trees = [_layout.decode(snapshots[base].entries, arrays) for arrays in mixes]
    results = [Reconstruction(tree, fit.error, time) for tree, fit in zip(trees, fits, strict=True)]
    return results, snapshots[base].marks_holes


def _mix(
    snapshots: list[_folder.Snapshot],
    base: int,
    weights: list[np.ndarray],
    progress: Callable[[int, int], None],
) -> list[dict[str, np.ndarray]]:
    """Weighted sums, taken as `snapshots[base]` plus the others' differences from it.

    So float32 sums are exact enough, and frozen or infinite leaves come back bit for bit.
    """
    origin = _folder.read(snapshots[base])
    floats = [key for key, array in origin.items() if is_float(array)]
    dtypes = {key: working_dtype(origin[key].dtype) for key in floats}
    sums = [{key: np.zeros_like(origin[key], dtypes[key]) for key in floats} for _ in weights]

    def add(index: int) -> None:
        if _layout.shapes(snapshots[index].entries) != _layout.shapes(snapshots[base].entries):
            raise ValueError(
                f"{snapshots[index].save} has other leaves or shapes than {snapshots[base].save}. "
                "Move the snapshots of other runs out of the folder."
            )
        arrays = _folder.read(snapshots[index])
        for key in floats:
            array, gap = arrays.pop(key), np.zeros_like(origin[key], dtypes[key])
            np.subtract(array, origin[key], out=gap, where=array != origin[key], dtype=gap.dtype)
            del array
            for total, weight in zip(sums, weights, strict=True):
                total[key] += float(weight[index]) * gap

    for index in range(len(snapshots)):
        if index != base:
            add(index)
        progress(index + 1, len(snapshots))
    for total in sums:
        for key in floats:
            total[key] += origin[key]
    return [origin | total for total in sums]


def _warn(snapshots: list[_folder.Snapshot], fits: list[_fit.Fit], step: int) -> None:
    if any(entry.get("dtype") == BFLOAT16.name for s in snapshots for entry in s.entries):
        warnings.warn(
            "The snapshots are bfloat16, whose rounding the fit amplifies. Use power_ema with "
            "state_dtype=None for post-hoc averaging.",
            stacklevel=4,
        )
    widths = ", ".join(map(str, sorted({snapshot.average.sigma_rel for snapshot in snapshots})))
    for fit in fits:
        if fit.error > _POOR_FIT:
            warnings.warn(
                f"The fit's error at step {step} is {fit.error:.2f}, above {_POOR_FIT}. Ask for a "
                f"width nearer the saved ones ({widths}) at a saved step, or save more often.",
                stacklevel=4,
            )


def _for_user(rebuilt: tuple[list[Reconstruction], bool], params: PyTree) -> list[Reconstruction]:
    results, marks_holes = rebuilt
    for index, result in enumerate(results):
        stored = Leaves(result.params, open_ended=not marks_holes)
        if params is None:
            refuse_holes(stored)
        else:
            results[index] = result._replace(params=shaped_like(stored, params))
    return results
