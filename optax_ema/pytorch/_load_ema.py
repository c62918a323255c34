"""Loads the EMA of a PyTorch library into an Optax state."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from optax_ema._common.trees import Leaves
from optax_ema._common.types import Count, Leaf, Name, Path
from optax_ema._io.convert import calling, states, tensors
from optax_ema._io.convert.calling import Convert
from optax_ema._io.convert.tensors import Arrays, StateDict
from optax_ema._io.convert.ties import tied_names
from optax_ema._state.search import find_ema, leaves_of
from optax_ema._state.walk import FoundState
from optax_ema._state.write import checked_ema_count, with_ema_values
from optax_ema.pytorch._ema_state_dict import EmaLayout, parameter_names, recognize_layout

_OptState = TypeVar("_OptState")


class _Conversion(NamedTuple):
    """What went into `convert`, and what came out.

    Attributes:
        inputs: The arrays that it was given: the checkpoint's EMA, completed from `weights`.
        live_weights: The arrays of the `weights` argument.
        leaves: Its result, by path.
        paths_by_name: The paths that each parameter went to. The set is empty for one that was
            dropped. A name that the user has told `by_name` to ignore is not listed.
    """

    inputs: Arrays
    live_weights: Arrays
    leaves: Mapping[Path, Leaf]
    paths_by_name: dict[str, set[Path]]


def load_ema(
    opt_state: _OptState,
    state_dict: StateDict,
    *,
    convert: Convert,
    param_names: Iterable[str] | None = None,
    weights: StateDict | None = None,
    name: Name = None,
    step: int | None = None,
    prefix: str | None = None,
) -> _OptState:
    """Returns `opt_state` with the EMA and the step count of a PyTorch library.

    It reads ema-pytorch, DALLE2, torch-ema, diffusers' `EMAModel` and `swa_utils.AveragedModel`.
    With `step`, it also reads a plain `state_dict()` of averaged weights, such as timm's. The
    loaded EMA gets no bias correction, and its residual of Kahan summation is zero. Other counters
    and NNX's random streams stay. An `nnx.Optimizer` or an `nnx.EMA` is changed in place, and
    returned.

    Args:
        opt_state: Any tree that holds an EMA, whose dtypes and shardings are kept.
        state_dict: The PyTorch EMA's, of tensors or NumPy arrays.
        convert: Maps `{torch name: NumPy array}` to the parameter tree, as `by_name` gives it.
        param_names: The names in the order of `model.named_parameters()`, which torch-ema and
            diffusers need. For the other layouts, it tells the parameters from the buffers.
        weights: The model's `state_dict()`, for what `convert` needs and the EMA lacks.
        name: As in `ema_params`.
        step: The calls of the EMA so far. It wins over any counter in the checkpoint. An
            `AveragedModel` needs it, since that counts only its updates.
        prefix: Picks one EMA out of a trainer's state dict, as `"0."` does in DALLE2's.

    Examples:
        >>> saved = {"ema_model._orig_mod.w": np.array(2.0), "step": np.array(7)}
        >>> state = oe.pytorch.load_ema(oe.ema().init({"w": 0.0}), saved, convert=dict)
        >>> print(oe.ema_params(state)["w"], state.ema_count)
        2.0 7
    """
    parts = find_ema(opt_state, name)
    param_names = None if param_names is None else list(param_names)
    layout = recognize_layout(state_dict, param_names, prefix, allow_plain=step is not None)
    _check_loadable(layout, parts, step)
    count = _step_count(state_dict, layout, parts, step)

    ema_arrays = tensors.named_arrays("state_dict", layout.ema_tensors)
    old_leaves = leaves_of(parts, "ema_params")
    conversion = _convert_ema(convert, ema_arrays, weights, old_leaves, layout, param_names)
    live_weights = _saved_live_weights(state_dict, layout) | conversion.live_weights
    _check_nothing_is_lost(conversion, old_leaves, live_weights)

    new_leaves = {**old_leaves, **conversion.leaves}
    for path in calling.random_streams(old_leaves):  # A torch checkpoint has none of NNX's.
        new_leaves[path] = old_leaves[path]
    decay = _last_decay(state_dict, layout)
    return with_ema_values(opt_state, parts, new_leaves, ema_count=count, ema_decay=decay)


def _check_loadable(layout: EmaLayout, parts: list[FoundState], step: int | None) -> None:
    """Raises an error if the EMA could not resume correctly from a checkpoint of this layout."""
    if layout.counts_only_updates and step is None:
        raise ValueError(
            "An AveragedModel counts its updates, which after a late start or with a stride are "
            "fewer than the steps. Pass step=, the number of training steps so far."
        )
    # A bare state dict of weights has no count, and does not show what kind of EMA it comes from.
    is_known_to_be_plain_ema = layout.count_key is not None and not layout.may_be_power_ema
    if parts[0].is_power_ema and is_known_to_be_plain_ema:
        raise ValueError(
            "state_dict holds a plain EMA, which weighs past steps differently from "
            "opt_state's power-function EMA. Load it into ema or a preset, and let the "
            "power-function EMA start afresh."
        )


def _step_count(
    state_dict: StateDict, layout: EmaLayout, parts: list[FoundState], step: int | None
) -> Count | None:
    """Returns the EMA's new count: `step`, or else the checkpoint's, or else None to keep its own.

    torch-ema saves a count of None if it has `use_num_updates=False`. It is then an error if the
    EMA's own count is 0, at which a warmup would erase the loaded values.
    """
    count = step
    if count is None and layout.count_key is not None:
        count = state_dict[layout.count_key]
    if count is not None:
        count = tensors.to_number(count)
    return checked_ema_count(parts, count)


def _last_decay(state_dict: StateDict, layout: EmaLayout) -> float | None:
    """Returns the `ema_decay` to store for an `AveragedModel`, and None for any other layout.

    Our state has no field for the number of updates, n. But a mean of n updates has just applied
    the decay 1 - 1/n, from which `export_ema` recovers n.
    """
    if not layout.counts_only_updates or layout.count_key is None:
        return None
    num_updates = tensors.to_number(state_dict[layout.count_key])
    return 1 - 1 / max(num_updates, 1)


def _convert_ema(
    convert: Convert,
    ema_arrays: Arrays,
    weights: StateDict | None,
    old_leaves: Leaves,
    layout: EmaLayout,
    param_names: list[str] | None,
) -> _Conversion:
    """Runs `convert` on the checkpoint's EMA, and checks that the result fits `old_leaves`.

    `convert` may need names that the EMA lacks, which `weights` has. The alias of a tied weight
    gets the EMA of its other name. Anything else, such as a frozen weight, gets its live value.
    """
    # The first gives `weights` as NumPy arrays, or {} for None. Both improve the errors raised
    # inside them: for a missing tensor, and for a wrong shape.
    with (
        calling.readable_arrays("weights", weights) as live_weights,
        calling.blame_name_order(layout.required_name_order),
    ):
        only_in_weights = live_weights.keys() - ema_arrays.keys()
        ties = tied_names(only_in_weights, ema_arrays, live_weights)
        alias_arrays = {alias: ema_arrays[name] for alias, name in ties.items()}
        inputs = live_weights | alias_arrays | ema_arrays

        names_to_follow = [*parameter_names(ema_arrays, param_names), *ties]
        # Where only `param_names` names the tensors, a wrong order could pass for a transposed
        # kernel. The live weights have their true names, so their shapes can tell.
        reference_weights = live_weights if layout.required_name_order else None
        (leaves,), paths_by_name = states.load_trees(
            convert, old_leaves, [inputs], names_to_follow, reference_weights
        )

    # Equal values may also be a frozen copy of a weight, which must not get that weight's EMA. So
    # this checks that two names which both reach our EMA share memory. Buffers are left out first.
    parameter_ties = {alias: name for alias, name in ties.items() if name in paths_by_name}
    states.check_ties_share_memory(parameter_ties, live_weights, paths_by_name, old_leaves)
    return _Conversion(inputs, live_weights, leaves, paths_by_name)


def _saved_live_weights(state_dict: StateDict, layout: EmaLayout) -> Arrays:
    """Returns the live weights that ema-pytorch saves beside the EMA, as far as NumPy can."""
    live_tensors = {name: state_dict[key] for name, key in layout.live_keys.items()}
    arrays, _ = tensors.arrays_and_faults("state_dict", live_tensors)
    return arrays


def _check_nothing_is_lost(
    conversion: _Conversion, ema_leaves: Leaves, live_weights: Arrays
) -> None:
    """Raises an error if the checkpoint's EMA of a parameter reaches no leaf of our EMA.

    Such a parameter is excused in three cases:

    1. Our EMA masks it out. In NNX that does not show, so it is assumed only without live weights.
    2. It is tied to a parameter that was loaded.
    3. Its EMA equals its live value, so it is frozen and there is nothing to lose.
    """
    # NNX leaves no mark for a weight outside the optimizer's `wrt`, so `open_ended` makes every
    # unknown path count as masked out. With live weights, case 3 is the stricter test of that.
    if live_weights:
        ema_leaves = copy.copy(ema_leaves)
        ema_leaves.open_ended = False

    loaded_or_masked = []
    for name, paths in conversion.paths_by_name.items():
        if any(path in ema_leaves or ema_leaves.is_left_out(path) for path in paths):
            loaded_or_masked.append(name)

    dropped = conversion.paths_by_name.keys() - loaded_or_masked
    aliases = tied_names(dropped, loaded_or_masked, conversion.inputs)

    lost = []
    for name in sorted(dropped - aliases.keys()):
        value = conversion.inputs[name]
        is_frozen = np.array_equal(value, live_weights[name]) if name in live_weights else False
        if not is_frozen:
            lost.append(name)
    if lost:
        raise ValueError(
            f"The EMA of {lost} would be lost: convert sends it to no parameter of opt_state. "
            "If it is frozen, pass weights=. If it is a buffer, pass param_names without it."
        )
