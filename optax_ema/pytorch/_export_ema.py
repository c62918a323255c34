"""Exports an EMA into a copy of a PyTorch library's state dict, the template."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from optax_ema._common.messages import short_list
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Name, OptState, Params
from optax_ema._io.convert import calling, states, tensors
from optax_ema._io.convert.calling import Convert
from optax_ema._io.convert.tensors import Arrays, StateDict
from optax_ema._io.convert.ties import share_memory, tied_names
from optax_ema._state.read import (
    averages_params_collection,
    check_none_masked,
    check_readable,
    fresh_paths,
    has_values,
)
from optax_ema._state.search import find_ema, leaves_of
from optax_ema._state.walk import FoundState
from optax_ema._state.write import clear_fresh_mark
from optax_ema.pytorch._ema_state_dict import EmaLayout, parameter_names, recognize_layout


class _Conversion(NamedTuple):
    """What `convert` has made, beside the arrays that it is to replace.

    Attributes:
        template_arrays: The template's own EMA.
        ema_arrays: Our EMA, completed from `params`.
        live_arrays: The live weights. None unless `params` has them and the template saves them.
    """

    template_arrays: Arrays
    ema_arrays: Arrays
    live_arrays: Arrays | None


def export_ema(
    opt_state: OptState,
    state_dict: StateDict,
    *,
    convert: Convert,
    param_names: Iterable[str] | None = None,
    params: Params = None,
    name: Name = None,
    prefix: str | None = None,
) -> dict[str, Any]:
    """Returns a copy of a PyTorch EMA's state dict, filled from `opt_state`.

    A tied weight is filled under all its names. Batch statistics must come from the EMA or from
    `params`, and other buffers are kept. An `AveragedModel` gets the number of updates that the
    last decay shows.

    Args:
        opt_state: Any tree that holds an EMA.
        state_dict: The PyTorch EMA's, or a model's plain one, as a template.
        convert: Maps the parameter tree to `{torch name: array}`, as `inverse` gives it.
        param_names: As in `load_ema`.
        params: The live parameters or variables. They fill in what the EMA leaves out, and
            ema-pytorch's `online_model`, which otherwise stays the template's own tensors.
        name: As in `ema_params`.
        prefix: As in `load_ema`. All other names are kept.
    """
    parts = find_ema(opt_state, name)
    param_names = None if param_names is None else list(param_names)
    check_readable(opt_state, parts)
    layout = recognize_layout(state_dict, param_names, prefix, allow_plain=True)

    conversion = _convert_ema(convert, parts, params, layout)
    ties = _ties_in_template(conversion)
    count = tensors.to_number(parts[0].scalar("ema_count"))
    _check_template_is_filled(conversion, ties, param_names, count)

    result = _copy_template(state_dict, layout, share_live_model=conversion.live_arrays is None)
    ema_container = result if layout.list_key is None else result[layout.list_key]
    name_order = layout.required_name_order
    _fill_slots(ema_container, layout.ema_slots, conversion.ema_arrays, ties, name_order)
    if conversion.live_arrays is not None:
        _fill_slots(result, layout.live_keys, conversion.live_arrays, ties, name_order)

    saved_count = _number_of_updates(parts[0], count) if layout.counts_only_updates else count
    _fill_scalar(result, layout.count_key, saved_count)
    # While `initted` is False, ema-pytorch's next update overwrites the EMA.
    _fill_scalar(result, layout.initted_key, count > 0)
    return result


def _convert_ema(
    convert: Convert, parts: list[FoundState], params: Params, layout: EmaLayout
) -> _Conversion:
    """Runs `convert` on the EMA, and on the live weights if the template saves those too.

    Raises an error if a leaf of the EMA gets no name that the template has.
    """
    live_leaves = Leaves(params)
    ema_leaves = _leaves_to_export(parts, live_leaves, has_params=params is not None)
    paths_to_follow = list(calling.weights_in(ema_leaves))
    template_arrays = tensors.named_arrays("state_dict", layout.ema_tensors)

    if live_leaves and layout.live_keys:
        (ema_arrays, live_arrays), names_by_path = states.export_trees(
            convert, [ema_leaves, live_leaves], params, paths_to_follow
        )
    else:
        (ema_arrays,), names_by_path = states.export_trees(
            convert, [ema_leaves], params, paths_to_follow
        )
        live_arrays = None
    states.check_exported(names_by_path, template_arrays)
    return _Conversion(template_arrays, ema_arrays, live_arrays)


def _leaves_to_export(parts: list[FoundState], live_leaves: Leaves, *, has_params: bool) -> Leaves:
    """Returns the EMA's leaves, under the paths that they have in `params`."""
    ema_leaves = leaves_of(parts, "ema_params")
    never_updated = fresh_paths(parts)
    if not has_params:
        check_none_masked(ema_leaves)  # Only `params` could fill such a gap.
        return ema_leaves

    if averages_params_collection(ema_leaves, live_leaves):
        # In Linen, `params` may be {"params": ..., "batch_stats": ...}, while the EMA covers only
        # the first. With `open_ended`, the other collections count as masked out.
        ema_tree = ema_leaves.rebuild({})
        ema_leaves = Leaves({"params": ema_tree}, open_ended=True)
        never_updated = {("params", *path) for path in never_updated}

    # Before its first update the EMA is the live weights, which may have changed since `init`.
    for path in never_updated & live_leaves.keys():
        live_leaf = live_leaves[path]
        if has_values(live_leaf) and np.shape(live_leaf) == np.shape(ema_leaves[path]):
            ema_leaves[path] = live_leaf
    return ema_leaves


def _ties_in_template(conversion: _Conversion) -> dict[str, str]:
    """Returns `{alias: name}` for each tie of the template that `convert` gave only once."""
    template = conversion.template_arrays
    not_converted = template.keys() - conversion.ema_arrays.keys()
    ties = {}
    for alias, name in tied_names(not_converted, conversion.ema_arrays, template).items():
        # With equal values alone, one may be a frozen copy, such as a teacher that was made by
        # `copy.deepcopy(student)`.
        if share_memory(template[alias], template[name]):
            ties[alias] = name
    return ties


def _check_template_is_filled(
    conversion: _Conversion, ties: Mapping[str, str], param_names: list[str] | None, count: int
) -> None:
    """Raises an error if a parameter or a batch statistic would keep the template's value."""
    template = conversion.template_arrays
    unfilled = template.keys() - conversion.ema_arrays.keys() - ties.keys()

    parameters = [name for name in parameter_names(template, param_names) if name in unfilled]
    if parameters:
        raise ValueError(
            f"convert gave nothing for {parameters}. If it is frozen, pass params=. If it is a "
            "buffer, pass param_names without it. If it is tied, pass a state_dict that has one "
            "array under both names."
        )

    if count == 0:  # Nothing is trained yet, so the template's statistics are not out of date.
        return
    statistics = [name for name in template if name.endswith(tensors.STATISTICS)]
    stale = [name for name in statistics if name in unfilled]
    if stale:
        raise ValueError(
            "The template's batch statistics would stay beside trained weights: "
            f"{short_list(stale)}. Pass the model's whole state as params=, with a convert for "
            "all of it."
        )


def _copy_template(state_dict: StateDict, layout: EmaLayout, *, share_live_model: bool) -> Any:
    """Returns a deep copy of the template, in which the EMA's tensors can be replaced.

    With `share_live_model`, the tensors of ema-pytorch's online model are not copied. They stay
    the torch model's own memory. So after `model.load_state_dict(new_weights)`, a later
    `ema.load_state_dict(result)` does not put the old weights back into the model.
    """
    memo = {}  # `deepcopy` takes the objects in here for their own copies.
    if share_live_model:
        for key in layout.live_keys.values():
            tensor = state_dict[key]
            memo[id(tensor)] = tensor
    result: Any = copy.deepcopy(state_dict, memo)
    if layout.list_key is not None:
        result[layout.list_key] = list(result[layout.list_key])  # It may be a tuple.
    return result


def _fill_slots(
    container: Any,
    slots: Mapping[str, str | int],
    arrays: Arrays,
    ties: Mapping[str, str],
    name_order: str | None,
) -> None:
    """Replaces `container[slots[name]]` by a tensor like it, with the values of `arrays[name]`.

    Args:
        container: The copied state dict, or the list of tensors in it.
        slots: The key or index of each name in `container`.
        arrays: The new values. A name that has none, such as a buffer's, keeps its tensor.
        ties: For each alias, the name whose array it gets.
        name_order: The order that `param_names` must have, for the error on a wrong shape.
    """
    for name, slot in slots.items():
        source_name = ties.get(name, name)
        if source_name not in arrays:
            continue
        array = arrays[source_name]
        with calling.blame_name_order(name_order):
            calling.check_shape(repr(name), array, container[slot])
        container[slot] = tensors.copy_like(array, container[slot])


def _fill_scalar(result: dict[str, Any], key: str | None, value: int | bool) -> None:
    """Replaces `result[key]` by `value`, in the same type, if the template has a value there."""
    # torch-ema's count is None if it has `use_num_updates=False`.
    if key is not None and result[key] is not None:
        result[key] = tensors.copy_like(value, result[key])


def _number_of_updates(ema_state: FoundState, num_steps: int) -> int:
    """Returns how many of the steps have updated a uniform mean: the n of its last decay, 1 - 1/n.

    `presets.swa(update_after_step=900)` has made 100 updates after 1000 steps.
    """
    decay = tensors.to_numpy(clear_fresh_mark(ema_state.scalar("ema_decay")))
    if num_steps == 0:
        return 0
    # Near 1, many values of n round to the same float32 decay, so `num_steps` wins if it fits. The
    # margin is for a back end whose division may be off by one bit.
    decay_if_every_step_updated = 1 - 1 / num_steps
    margin = np.finfo(decay.dtype).epsneg
    if decay >= decay_if_every_step_updated - margin:
        return num_steps
    return round(1 / (1 - float(decay)))
