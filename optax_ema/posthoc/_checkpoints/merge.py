"""`merge`: a weighted mean of ordinary checkpoints."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from optax_ema._common import checks
from optax_ema._common.messages import short_list, warn
from optax_ema._common.storage import rounded_like
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Params
from optax_ema._io.checkpoints import finding, items, listing, models
from optax_ema._io.checkpoints.finding import Checkpoint
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.models import ModelFiles
from optax_ema._io.checkpoints.stored import Location
from optax_ema.posthoc._checkpoints import adapters
from optax_ema.posthoc._checkpoints.coefficients import Weighting
from optax_ema.posthoc._checkpoints.ties import find_ties
from optax_ema.posthoc._mean.loading import load
from optax_ema.posthoc._mean.sources import SourceTree
from optax_ema.posthoc._mean.weighted_mean import WeightedMean


class Merged(NamedTuple):
    """The result of `merge`.

    Attributes:
        params: The weighted mean.
        steps: The step of each checkpoint, or None where its name shows none. The oldest comes
            first, unless a list of coefficients has kept the order given.
        coefficients: The coefficient of each checkpoint. They add up to 1.
    """

    params: Params
    steps: tuple[int | None, ...]
    coefficients: tuple[float, ...]


class MergePlan(NamedTuple):
    """A merge that has been checked, but not computed.

    Attributes:
        mean: The mean, with one source for each checkpoint.
        steps: The step of each checkpoint, or None where its name shows none.
        latest_model: The safetensors files of the latest checkpoint, or None if it is Orbax's.
        unfinished: The saves that were skipped, because they are incomplete.
    """

    mean: WeightedMean
    steps: tuple[int | None, ...]
    latest_model: ModelFiles | None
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
    """Returns a weighted mean of a trainer's checkpoints.

    Give at most one of `coefficients`, `decay` and `sigma_rel`.

    The mean is computed in float64, and has the checkpoints' dtype, or the widest if they differ.
    Into bfloat16 or float16 it is stochastically rounded, the same way on each call. An element
    that is equal in all checkpoints comes back bit for bit. Integers, bools and PRNG keys are those
    of the latest. A merge needs little more memory than its result.

    It raises an error if only some checkpoints have a NaN or an infinity, if matrices of integers
    or 8-bit floats differ, or if the checkpoints are LoRA adapters of different runs.

    Args:
        checkpoints: The folder of an Orbax `CheckpointManager`, a folder of `.safetensors` files
            or of Hugging Face `checkpoint-N` folders, or a list of single checkpoints, oldest
            first. A glob of one series is sorted by step, unless `coefficients` is a list.
        item: The path to the weights inside a checkpoint, such as `"state/params"`, or the
            subfolder of one model, such as `"unet_ema"`.
        last: Merges only this many of the latest checkpoints.
        coefficients: `"uniform"`, which is the default, `"1-sqrt"`, or a number for each
            checkpoint.
        decay: Weights the checkpoints as an `ema` with this decay per training step would.
        sigma_rel: Weights the checkpoints as a `power_ema` of this length would.
        params: A pytree whose structure, dtypes and shardings the result takes, as in `ema_params`.
            Its leaves may be `ShapeDtypeStruct` objects. Where they are sharded, each host reads
            only its own shards of an Orbax checkpoint. A weight that no checkpoint has must be tied
            to one that they have.

    Returns:
        The mean, with the step and the coefficient of each checkpoint.
    """
    if item is None and items.is_only_named_like_optimizer(params):
        # On disk, a layer named "optimizer" looks like an optimizer's state, which would be an
        # error. `params` shows that it is a weight, so the item is the whole checkpoint.
        item = ""
    plan = plan_merge(checkpoints, item, last, Weighting(coefficients, decay, sigma_rel))
    ties = {} if params is None else find_ties(plan.mean.latest, Leaves(params))

    (tree,) = load(plan.mean, params)
    leaves = Leaves(tree)
    tied_copies = {path: rounded_like(leaves[other], leaves[path]) for path, other in ties.items()}
    normalized = tuple(plan.mean.coefficients[0].tolist())
    return Merged(leaves.rebuild(tied_copies), plan.steps, normalized)


def plan_merge(
    locations: Location | Iterable[Location],
    item: str | None,
    last: int | None,
    weighting: Weighting,
    *,
    with_batch_stats: bool = False,
) -> MergePlan:
    """Finds and checks the checkpoints, and returns their mean without computing it.

    Args:
        locations: The `checkpoints` of `merge`.
        item: As in `merge`.
        last: As in `merge`.
        weighting: How much each checkpoint counts.
        with_batch_stats: Also merges the `batch_stats` that a Linen run saves beside its `params`.
    """
    checkpoints, unfinished = _find_checkpoints(locations, last, weighting)
    # Each checkpoint's safetensors files, or None for an Orbax checkpoint.
    model_files = [items.model_in(checkpoint.entry, item) for checkpoint in checkpoints]
    _check_same_subfolder(checkpoints, model_files)
    adapters.check_same_config([model.folder for model in model_files if model])
    factors = weighting.weights(checkpoints)

    open_tree = items.variables if with_batch_stats else items.weights
    sources = []
    for checkpoint, model in zip(checkpoints, model_files, strict=True):
        tree = open_tree(checkpoint.entry, item, model)
        sources.append(SourceTree(checkpoint.entry.path, Leaves(tree, open_ended=True)))
    # It is the last one, unless a list of coefficients has kept the user's own order.
    latest_index = finding.index_of_latest(checkpoints)
    mean = WeightedMean(sources, factors[np.newaxis], latest_index)

    used_sources = [source for source, factor in zip(sources, factors, strict=True) if factor != 0]
    adapters.check_same_initialization(used_sources)
    latest_model = model_files[latest_index]
    _warn_of_skipped_models(checkpoints[latest_index].entry, latest_model)
    steps = tuple(checkpoint.step for checkpoint in checkpoints)
    return MergePlan(mean, steps, latest_model, unfinished)


def _find_checkpoints(
    locations: Location | Iterable[Location], last: int | None, weighting: Weighting
) -> tuple[list[Checkpoint], list[DiskEntry]]:
    """Returns the checkpoints to merge, oldest first, and the unfinished saves that are skipped."""
    if last is not None:
        last = int(checks.whole_number("last", last, 1))

    if isinstance(locations, str | os.PathLike):
        folder = listing.open_entry(locations, finding.FORMATS_ADVICE)
        checkpoints, unfinished = finding.find_series(folder)
    else:
        keep_order = weighting.is_list
        order_matters = last is not None or weighting.depends_on_position
        checkpoints, unfinished = finding.find_in_list(locations, keep_order, order_matters)

    if last is None:
        return checkpoints, unfinished
    if last > len(checkpoints):
        names = short_list(checkpoint.named_entry.name for checkpoint in checkpoints)
        warn(f"last is {last}, but the checkpoints found are only {len(checkpoints)}: {names}.")
    return checkpoints[-last:], unfinished


def _check_same_subfolder(
    checkpoints: list[Checkpoint], model_files: list[ModelFiles | None]
) -> None:
    """Raises an error if one checkpoint has its weights in `unet/`, say, and one in `unet_ema/`."""
    example_by_subfolder = {}
    for checkpoint, model in zip(checkpoints, model_files, strict=True):
        if model and checkpoint.entry.is_folder:
            subfolder = model.folder.path.relative_to(checkpoint.entry.path)
            example_by_subfolder[subfolder] = model.folder.path
    if len(example_by_subfolder) > 1:
        first, second, *_ = example_by_subfolder.values()
        raise ValueError(
            f"The checkpoints keep their weights in different subfolders, as in {first} and "
            f"{second}. If those are one model, pass a list of the subfolders."
        )


def _warn_of_skipped_models(checkpoint: DiskEntry, model: ModelFiles | None) -> None:
    """Warns if a checkpoint has other models, such as accelerate's `model_1.safetensors`."""
    if model is None:
        return
    was_chosen_by_user = model.folder is not checkpoint or bool(model.item_keys)
    if was_chosen_by_user:
        return
    others = models.other_models(model)
    if others:
        warn(
            f"In {checkpoint.path}, these models are skipped: {short_list(others)}. To merge "
            "one of them, pass a list of its own paths, or name its subfolder with item (--item)."
        )
