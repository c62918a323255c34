"""A weighted mean of ordinary checkpoints."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from optax_ema._base import checks
from optax_ema._base.trees import Leaves
from optax_ema._base.types import Params, Unchecked
from optax_ema._ema.power import check_sigma_rel
from optax_ema._math import merging, power
from optax_ema.posthoc._formats import finding, items
from optax_ema.posthoc._formats.stored import Location
from optax_ema.posthoc._mixing.loading import load
from optax_ema.posthoc._mixing.sums import Progress, Source, no_progress


class Merged(NamedTuple):
    """The result of `merge`.

    Attributes:
        params: The weighted mean.
        steps: The step of each checkpoint, oldest first, or None where its name shows none.
        coefficients: The coefficient of each checkpoint. They add up to 1.
    """

    params: Params
    steps: tuple[int | None, ...]
    coefficients: tuple[float, ...]


def merge(
    checkpoints: Location | Iterable[Location],
    *,
    item: str | None = None,
    last: int | None = None,
    coefficients: str | Iterable[float] | None = None,
    decay: float | None = None,
    sigma_rel: float | None = None,
    params: Params = None,
) -> Merged:
    """The mean of a trainer's checkpoints.

    Give at most one of `coefficients`, `decay` and `sigma_rel`. The result has the checkpoints'
    dtypes. A leaf that is equal in all comes back bit for bit, and integers, bools and PRNG keys
    are the latest's. Memory does not grow with their number.

    Args:
        checkpoints: The folder of an Orbax `CheckpointManager`, a folder of `.safetensors` files
            or of Hugging Face `checkpoint-N` folders, or a list of single ones, oldest first.
        item: The path to the weights inside a checkpoint, such as `"state/params"`.
        last: Keeps only this many of the latest.
        coefficients: `"uniform"`, which is the default, `"1-sqrt"`, or a number for each.
        decay: Weighs them as an `ema` with this decay for each training step would.
        sigma_rel: Weighs them as a `power_ema` of this width would.
        params: As in `ema_params`. They may be `ShapeDtypeStruct`s. Where they are sharded, each
            host reads only its own shards of an Orbax checkpoint.
    """
    return merge_sources(checkpoints, item, last, coefficients, decay, sigma_rel, params)[0]


def merge_sources(
    checkpoints: Location | Iterable[Location],
    item: str | None,
    last: int | None,
    coefficients: str | Iterable[float] | None,
    decay: float | None,
    sigma_rel: float | None,
    params: Params = None,
    progress: Progress = no_progress,
) -> tuple[Merged, list[Source]]:
    if sum(given is not None for given in (coefficients, decay, sigma_rel)) > 1:
        raise ValueError(
            f"Got coefficients={coefficients}, decay={decay} and sigma_rel={sigma_rel}. "
            "Pass at most one of them."
        )
    found = finding.find(checkpoints)
    found = found if last is None else found[-int(checks.whole("last", last, 1)) :]
    steps = tuple(checkpoint.step for checkpoint in found)
    if decay is None and sigma_rel is None:
        shares = _given_coefficients(coefficients, len(found))
    else:
        shares = _coefficients_by_step(steps, decay, sigma_rel)
    sources = [Source(c.path, Leaves(items.weights(c.path, item), open_ended=True)) for c in found]
    (mean,) = load(sources, shares[None], params, progress=progress)
    return Merged(mean, steps, tuple(shares.tolist())), sources


def _given_coefficients(coefficients: Unchecked, count: int) -> np.ndarray:
    name = coefficients if isinstance(coefficients, str) else None
    if coefficients is None or name == "uniform":
        return np.full(count, 1 / count)
    if name == "1-sqrt":
        return merging.coefficients(merging.one_minus_sqrt(count))
    if isinstance(coefficients, str) or not isinstance(coefficients, Iterable):
        raise ValueError(
            f'coefficients is {coefficients!r}. Pass "uniform", "1-sqrt" or a list of numbers.'
        )
    shares = np.array([checks.finite(f"coefficients[{i}]", x) for i, x in enumerate(coefficients)])
    if len(shares) != count or not shares.any():
        raise ValueError(
            f"coefficients is {shares.tolist()}. Pass {count} numbers, one for each checkpoint, "
            "and not all 0."
        )
    return shares / shares.sum()


def _coefficients_by_step(
    steps: tuple[int | None, ...], decay: Unchecked, sigma_rel: Unchecked
) -> np.ndarray:
    times = np.array(steps, np.float64)  # None becomes NaN, which is not above anything.
    if not (np.all(np.diff(times) > 0) and times[-1] > 0):
        raise ValueError(
            f"decay and sigma_rel need rising steps, but the checkpoints' names give "
            f"{list(steps)}. List them oldest first with the step in each name, or pass "
            "coefficients."
        )
    if decay is None:
        g = power.exponent(check_sigma_rel(sigma_rel))
        cumulative = power.weight_up_to(times, g, times[-1])
    else:
        cumulative = merging.exponential(times, float(checks.fraction("decay", decay)))
    shares = merging.coefficients(cumulative)
    if shares[0] > shares[-1]:
        warnings.warn(
            f"The oldest checkpoint stands for all steps up to {steps[0]}, and its coefficient "
            f"of {shares[0]:.2f} is above the latest's {shares[-1]:.2f}. Include earlier "
            "checkpoints, or ask for a shorter average.",
            stacklevel=4,
        )
    return shares
