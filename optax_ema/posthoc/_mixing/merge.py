"""A weighted mean of ordinary checkpoints."""

import os
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from optax_ema._common import checks
from optax_ema._common.messages import short_list, warn
from optax_ema._common.storage import rounded_like
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Params, Unchecked
from optax_ema._ema import power
from optax_ema._ema.power import check_sigma_rel
from optax_ema._io.checkpoints import finding, items, listing, models
from optax_ema._io.checkpoints.finding import Checkpoint
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.models import ModelFiles
from optax_ema._io.checkpoints.stored import Location
from optax_ema.posthoc._mixing import adapters
from optax_ema.posthoc._mixing import coefficients as merging
from optax_ema.posthoc._mixing.loading import load, ties
from optax_ema.posthoc._mixing.sums import SourceTree, WeightedMean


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


class Plan(NamedTuple):
    """A merge of which no weight is read yet."""

    mix: WeightedMean
    steps: tuple[int | None, ...]
    model: ModelFiles | None  # That of the latest checkpoint, unless it is Orbax's.
    unfinished: list[DiskEntry]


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

    Give at most one of `coefficients`, `decay` and `sigma_rel`. The mean is taken in float64, and
    has the checkpoints' dtype or the widest of them. Into bfloat16 or float16 it is stochastically
    rounded, the same way on each call. An element that is equal in all comes back bit for bit, and
    integers, bools and PRNG keys are the latest's. It needs little more memory than the result. It
    refuses checkpoints of which only some have a NaN or an infinity, integer matrices that differ,
    and the adapters of different runs.

    Args:
        checkpoints: The folder of an Orbax `CheckpointManager`, a folder of `.safetensors` files
            or of Hugging Face `checkpoint-N` folders, or a list of single ones, oldest first. A
            glob of one series is put in order, unless `coefficients` is a list.
        item: The path to the weights inside a checkpoint, such as `"state/params"`, or the
            subfolder of one model, such as `"unet_ema"`.
        last: Keeps only this many of the latest.
        coefficients: `"uniform"`, which is the default, `"1-sqrt"`, or a number for each.
        decay: Weighs them as an `ema` with this decay for each training step would.
        sigma_rel: Weighs them as a `power_ema` of this width would.
        params: As in `ema_params`. They may be `ShapeDtypeStruct`s. Where they are sharded, each
            host reads only its own shards of an Orbax checkpoint. A weight that no checkpoint has
            must be tied to one that they have.
    """
    if item is None and items.is_only_named_like_optimizer(params):
        item = ""  # The live tree shows that all of a checkpoint is weights.
    mix, numbers, *_ = plan(checkpoints, item, last, coefficients, decay, sigma_rel)
    tied = {} if params is None else ties(mix.latest, Leaves(params))
    mean = Leaves(*load(mix, params))
    copies = {path: rounded_like(mean[other], mean[path]) for path, other in tied.items()}
    return Merged(mean.rebuild(copies), numbers, tuple(mix.coefficients[0].tolist()))


def plan(
    checkpoints: Location | Iterable[Location],
    item: str | None,
    last: int | None,
    coefficients: str | Iterable[float] | None,
    decay: float | None,
    sigma_rel: float | None,
    with_statistics: bool = False,
) -> Plan:
    if sum(given is not None for given in (coefficients, decay, sigma_rel)) > 1:
        raise ValueError(
            f"Got coefficients={coefficients}, decay={decay} and sigma_rel={sigma_rel}. "
            "Pass at most one of them."
        )
    count = None if last is None else int(checks.whole_number("last", last, 1))
    is_list = not isinstance(coefficients, str | None)
    is_uniform = not is_list and coefficients in (None, "uniform")
    if isinstance(checkpoints, str | os.PathLike):
        found, unfinished = finding.find_series(
            listing.open_entry(checkpoints, finding.FORMATS_ADVICE)
        )
    else:
        found, unfinished = finding.in_list(checkpoints, is_list, bool(count) or not is_uniform)
    if count and count > len(found):
        names = short_list(checkpoint.named_entry.name for checkpoint in found)
        warn(f"last is {count}, but the checkpoints found are only {len(found)}: {names}.")
    found = found[-count:] if count else found
    chosen = [items.model_in(checkpoint.entry, item) for checkpoint in found]
    _check_subfolders(found, chosen)
    adapters.check_configs([model.folder for model in chosen if model])
    if decay is None and sigma_rel is None:
        weights = _given_weights(coefficients, len(found))
    else:
        weights = _coefficients_by_step(found, decay, sigma_rel)
    tree_in = items.variables if with_statistics else items.weights
    sources = [
        SourceTree(c.entry.path, Leaves(tree_in(c.entry, item, model), open_ended=True))
        for c, model in zip(found, chosen, strict=True)
    ]
    mix = WeightedMean(sources, weights[None], latest := finding.latest_in(found))
    adapters.check_factors([x for x, weight in zip(sources, weights, strict=True) if weight])
    _warn_of_others(found[latest].entry, chosen[latest])
    return Plan(mix, tuple(c.step for c in found), chosen[latest], unfinished)


def _check_subfolders(found: list[Checkpoint], chosen: list[ModelFiles | None]) -> None:
    places = {
        model.folder.path.relative_to(c.entry.path): model.folder.path
        for c, model in zip(found, chosen, strict=True)
        if model and c.entry.is_folder
    }
    if len(places) > 1:
        first, second, *_ = places.values()
        raise ValueError(
            f"The checkpoints keep their weights in different subfolders, as in {first} and "
            f"{second}. If those are one model, pass a list of the subfolders."
        )


def _warn_of_others(checkpoint: DiskEntry, model: ModelFiles | None) -> None:
    if (
        model
        and model.folder is checkpoint
        and not model.keys
        and (others := models.other_models(model))
    ):
        warn(
            f"In {checkpoint.path}, these models are passed over: {short_list(others)}. To merge one of "
            "them, pass a list of its own paths, or name its subfolder with item (--item)."
        )


def _given_weights(coefficients: Unchecked, count: int) -> np.ndarray:
    """They are not scaled to add up to 1, since a third is not exact."""
    name = coefficients if isinstance(coefficients, str) else None
    if coefficients is None or name == "uniform":
        return np.ones(count)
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
    return np.ldexp(shares, -np.frexp(shares.max())[1])


def _coefficients_by_step(
    found: list[Checkpoint], decay: Unchecked, sigma_rel: Unchecked
) -> np.ndarray:
    numbers = [checkpoint.step for checkpoint in found]
    times = np.array(numbers, np.float64)  # None becomes NaN, which is not above anything.
    if finding.counts_saves(found):
        raise ValueError(
            f"decay and sigma_rel need steps, but names such as {found[-1].named_entry.name} count saves "
            "or epochs. Pass coefficients, or name each checkpoint for its step, as in step_500."
        )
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
