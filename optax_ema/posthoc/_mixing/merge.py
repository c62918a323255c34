"""A weighted mean of ordinary checkpoints."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from optax_ema._base import checks
from optax_ema._base.messages import some, warn
from optax_ema._base.trees import Leaves
from optax_ema._base.types import Params, Unchecked
from optax_ema._checkpoints import finding, items, models, steps
from optax_ema._checkpoints.finding import Checkpoint
from optax_ema._checkpoints.stored import Location
from optax_ema._ema.power import check_sigma_rel
from optax_ema._math import merging, power
from optax_ema.posthoc._mixing.loading import load, unfilled
from optax_ema.posthoc._mixing.sums import Mix, Source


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
    are the latest's. It needs little more memory than the result.

    Args:
        checkpoints: The folder of an Orbax `CheckpointManager`, a folder of `.safetensors` files
            or of Hugging Face `checkpoint-N` folders, or a list of single ones, oldest first. A
            glob of names that state their steps is put in order, unless `coefficients` is a list.
        item: The path to the weights inside a checkpoint, such as `"state/params"`, or the
            subfolder of one model, such as `"unet_ema"`.
        last: Keeps only this many of the latest.
        coefficients: `"uniform"`, which is the default, `"1-sqrt"`, or a number for each.
        decay: Weighs them as an `ema` with this decay for each training step would.
        sigma_rel: Weighs them as a `power_ema` of this width would.
        params: As in `ema_params`. They may be `ShapeDtypeStruct`s. Where they are sharded, each
            host reads only its own shards of an Orbax checkpoint.
    """
    mix, numbers = plan(checkpoints, item, last, coefficients, decay, sigma_rel)
    (mean,) = load(mix, params)
    live = Leaves(params)
    if live and (kept := unfilled(mix.latest.leaves, live)):
        warn(
            f"No checkpoint has {some(map(live.show, kept))}, so the result has the values of "
            "params there. For a tied weight, copy the merged one into its place. For a frozen "
            "one, params must hold its real values."
        )
    return Merged(mean, numbers, tuple(mix.coefficients[0].tolist()))


def plan(
    checkpoints: Location | Iterable[Location],
    item: str | None,
    last: int | None,
    coefficients: str | Iterable[float] | None,
    decay: float | None,
    sigma_rel: float | None,
) -> tuple[Mix, tuple[int | None, ...]]:
    """The mean, of which nothing is read yet, and the steps of its checkpoints."""
    if sum(given is not None for given in (coefficients, decay, sigma_rel)) > 1:
        raise ValueError(
            f"Got coefficients={coefficients}, decay={decay} and sigma_rel={sigma_rel}. "
            "Pass at most one of them."
        )
    count = None if last is None else int(checks.whole("last", last, 1))
    is_list = not isinstance(coefficients, str | None)
    is_uniform = not is_list and coefficients in (None, "uniform")
    found = finding.find(
        checkpoints, keep_order=is_list, order_matters=count is not None or not is_uniform
    )
    if count and count > len(found):
        names = some(checkpoint.path.name for checkpoint in found)
        warn(f"last is {count}, but the checkpoints found are only {len(found)}: {names}.")
    found = found[-count:] if count else found
    numbers = tuple(checkpoint.step for checkpoint in found)
    if decay is None and sigma_rel is None:
        shares = _given_coefficients(coefficients, len(found))
    else:
        shares = _coefficients_by_step(found, decay, sigma_rel)
    sources = [Source(c.path, Leaves(items.weights(c.path, item), open_ended=True)) for c in found]
    mix = Mix(sources, shares[None])
    models.warn_of_others((checkpoint.path for checkpoint in found), item)
    _warn_of_dtypes(sources)
    return mix, numbers


def _warn_of_dtypes(sources: list[Source]) -> None:
    *earlier, latest = sources
    for source, (path, leaf) in itertools.product(earlier, latest.leaves.items()):
        if (dtype := source.leaves[path].dtype) != leaf.dtype:
            warn(
                f"The dtypes differ: {latest.leaves.show(path)} is {dtype} in {source.location}, "
                f"and {leaf.dtype} in {latest.location}. The mean has those of the latest, unless "
                "params or --like gives others."
            )
            return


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
    found: list[Checkpoint], decay: Unchecked, sigma_rel: Unchecked
) -> np.ndarray:
    numbers = [checkpoint.step for checkpoint in found]
    times = np.array(numbers, np.float64)  # None becomes NaN, which is not above anything.
    times *= [steps.unit(checkpoint.path) for checkpoint in found]
    if not (np.all(np.diff(times) > 0) and times[-1] > 0):
        raise ValueError(
            f"decay and sigma_rel need rising steps, but the checkpoints' names give "
            f"{numbers}. List them oldest first with the step in each name, or pass "
            "coefficients."
        )
    if decay is None:
        g = power.exponent(check_sigma_rel(sigma_rel))
        cumulative = power.weight_up_to(times, g, times[-1])
    else:
        cumulative = merging.exponential(times, float(checks.fraction("decay", decay)))
    shares = merging.coefficients(cumulative)
    if shares[0] > shares[-1]:
        warn(
            f"The oldest checkpoint stands for all steps up to {numbers[0]}, and its coefficient "
            f"of {shares[0]:.2f} is above the latest's {shares[-1]:.2f}. Include earlier "
            "checkpoints, or ask for a shorter average."
        )
    return shares
