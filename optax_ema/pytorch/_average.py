"""The averages of the PyTorch libraries, in and out."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from optax_ema._common.dtypes import is_float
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
from optax_ema._state.write import checked_step, clear_fresh_mark, with_ema_values
from optax_ema.pytorch import _libraries


def load_ema(
    opt_state: OptState,
    state_dict: StateDict,
    *,
    convert: Convert,
    param_names: Iterable[str] | None = None,
    weights: StateDict | None = None,
    name: Name = None,
    step: int | None = None,
    prefix: str | None = None,
) -> OptState:
    """Returns `opt_state` with the average and the count of a PyTorch library.

    It reads ema-pytorch, DALLE2, torch-ema, diffusers' `EMAModel` and `swa_utils.AveragedModel`.
    With `step`, it also reads a plain `state_dict()` of averaged weights, such as timm's. The
    loaded average has full weight and no residual. Other counters and NNX's random streams stay.
    An `nnx.Optimizer` or an `nnx.EMA` is changed in place, and returned.

    Args:
        opt_state: Any tree that holds an average, whose dtypes and shardings are kept.
        state_dict: The average's, of tensors or NumPy arrays.
        convert: Maps `{torch name: NumPy array}` to the parameter tree, as `by_name` gives it.
        param_names: The names in the order of `model.named_parameters()`, which torch-ema and
            diffusers need. For the other layouts, it tells the parameters from the buffers.
        weights: The model's `state_dict()`, for what `convert` needs and the average lacks.
        name: As in `ema_params`.
        step: The calls of the average so far. It wins over any counter in the checkpoint. An
            `AveragedModel` needs it, since that counts only its updates.
        prefix: Picks one average out of a trainer's state dict, as `"0."` does in DALLE2's.

    Examples:
        >>> saved = {"ema_model._orig_mod.w": np.array(2.0), "step": np.array(7)}
        >>> state = oe.pytorch.load_ema(oe.ema().init({"w": 0.0}), saved, convert=dict)
        >>> print(oe.ema_params(state)["w"], state.ema_count)
        2.0 7
    """
    parts = find_ema(opt_state, name)
    param_names = None if param_names is None else list(param_names)
    layout = _libraries.recognise(state_dict, param_names, prefix, plain=step is not None)
    counted = state_dict[layout.counter] if layout.counter else None
    if layout.counts_updates and step is None:
        raise ValueError(
            "An AveragedModel counts its updates, which after a late start or with a stride are "
            "fewer than the steps. Pass step=, the number of training steps so far."
        )
    if parts[0].is_power_ema and layout.counter and not layout.may_be_karras:
        raise ValueError(
            "state_dict holds a classic average, whose profile is not that of opt_state's power "
            "average. Load it into ema or a preset, and let the power average start afresh."
        )
    count = counted if step is None else step
    count = checked_step(parts, None if count is None else tensors.to_number(count))
    averages = tensors.named_arrays("state_dict", layout.averages)
    stored = leaves_of(parts, "ema_params")
    with (
        calling.readable_arrays("weights", weights) as live,
        calling.blame_name_order(layout.order),
    ):
        ties = tied_names(live.keys() - averages.keys(), averages, live)
        arrays = live | {n: averages[other] for n, other in ties.items()} | averages
        traced = [*_parameters(averages, param_names), *ties]
        witnesses = live if layout.order else None
        (loaded,), sent = states.load_trees(convert, stored, [arrays], traced, witnesses)
    states.check_ties_share_memory({a: n for a, n in ties.items() if n in sent}, live, sent, stored)

    online = {n: state_dict[key] for n, key in (layout.online or {}).items()}
    live = tensors.arrays_and_faults("state_dict", online)[0] | live
    # A path that NNX merely leaves out counts as masked only if no live value can show it frozen.
    stored.open_ended &= not live
    arrived = [n for n in sent if any(p in stored or stored.is_left_out(p) for p in sent[n])]
    left = sent.keys() - arrived
    left -= tied_names(left, arrived, arrays).keys()
    if lost := [n for n in sorted(left) if not np.array_equal(arrays[n], live.get(n, ()))]:
        raise ValueError(
            f"The average of {lost} would be lost: convert sends it to no parameter of opt_state. "
            "If it is frozen, pass weights=. If it is a buffer, pass param_names without it."
        )
    values = {**stored, **loaded} | {p: stored[p] for p in calling.random_streams(stored)}
    # A mean of n updates has just applied the decay 1 - 1/n, from which `export_ema` reads n.
    decay = 1 - 1 / max(tensors.to_number(counted), 1) if layout.counts_updates else None
    return with_ema_values(opt_state, parts, values, ema_count=count, ema_decay=decay)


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
    """Returns a copy of a PyTorch average's state dict, filled from `opt_state`.

    A tied weight is filled under all its names. Batch statistics must come from the average or from
    `params`, and other buffers are kept. An `AveragedModel` gets the number of updates that the
    last decay shows.

    Args:
        opt_state: Any tree that holds an average.
        state_dict: The PyTorch average's, or a model's plain one, as a template.
        convert: Maps the parameter tree to `{torch name: array}`, as `inverse` gives it.
        param_names: As in `load_ema`.
        params: The live parameters or variables. They fill in what the average leaves out, and
            ema-pytorch's `online_model`, which otherwise stays the template's own tensors.
        name: As in `ema_params`.
        prefix: As in `load_ema`. All other names are kept.
    """
    parts = find_ema(opt_state, name)
    param_names = None if param_names is None else list(param_names)
    check_readable(opt_state, parts)
    layout = _libraries.recognise(state_dict, param_names, prefix, plain=True)
    stored, live = leaves_of(parts, "ema_params"), Leaves(params)
    fresh = fresh_paths(parts)
    if params is None:
        check_none_masked(stored)
    elif averages_params_collection(stored, live):
        stored = Leaves({"params": stored.rebuild({})}, open_ended=True)
        fresh = {("params", *path) for path in fresh}
    for path in fresh & live.keys():
        if has_values(live[path]) and np.shape(live[path]) == np.shape(stored[path]):
            stored[path] = live[path]
    traced, old = (
        list(calling.weights_in(stored)),
        tensors.named_arrays("state_dict", layout.averages),
    )
    each = [stored] + [live] * bool(live and layout.online)
    (values, *online), sent = states.export_trees(convert, each, params, traced)
    states.check_exported(sent, old)

    ties = tied_names(old.keys() - values.keys(), values, old)
    # Among torch's tensors a tie shares memory, so equal values may as well be a frozen copy.
    copies = {n for n in ties if tensors.is_tensor(layout.averages[n])}
    ties = {n: x for n, x in ties.items() if n not in copies or share_memory(old[n], old[x])}
    count = tensors.to_number(parts[0].scalar("ema_count"))
    lacking = old.keys() - values.keys() - ties.keys()
    if frozen := [n for n in _parameters(old, param_names) if n in lacking]:
        raise ValueError(
            f"convert gave nothing for {frozen}. If it is frozen, pass params=. If it is a "
            "buffer, pass param_names without it."
        )
    if count and (stale := [n for n in old if n in lacking and n.endswith(tensors.STATISTICS)]):
        raise ValueError(
            f"The template's batch statistics would stay beside trained weights: {short_list(stale)}. "
            "Pass the model's whole state as params=, with a convert for all of it."
        )

    # The template's live model is not copied, so that loading the result cannot roll it back.
    own = (state_dict[key] for key in (layout.online or {}).values())
    result: Any = copy.deepcopy(state_dict, {id(tensor): tensor for tensor in own if not online})
    slots = result
    if layout.list_key:
        slots = result[layout.list_key] = list(result[layout.list_key])
    for places, arrays in zip(
        (layout.places, layout.online or {}), (values, *online), strict=False
    ):
        for n in (n for n in places if ties.get(n, n) in arrays):
            with calling.blame_name_order(layout.order):
                calling.check_shape(repr(n), value := arrays[ties.get(n, n)], slots[places[n]])
            slots[places[n]] = tensors.copy_like(value, slots[places[n]])
    decay = clear_fresh_mark(parts[0].scalar("ema_decay"))
    counted = _updates(count, tensors.to_numpy(decay)) if layout.counts_updates else count
    # While `initted` is False, ema-pytorch's next update overwrites the average.
    for key, number in ((layout.counter, counted), (layout.initted, count > 0)):
        if result.get(key) is not None:
            result[key] = tensors.copy_like(number, result[key])
    return result


def _updates(calls: int, decay: np.ndarray) -> int:
    """The n of a mean whose last decay was 1 - 1/n. Near 1, a float32 fits many."""
    # The margin is for a back end whose division may be off by a bit.
    if not calls or decay >= 1 - 1 / calls - np.finfo(decay.dtype).epsneg:
        return calls
    return round(1 / (1 - float(decay)))


def _parameters(averages: Arrays, param_names: list[str] | None) -> list[str]:
    """The names that must be carried over: all but those known to be buffers."""
    if param_names is None:
        return [
            n for n, x in averages.items() if is_float(x) and not n.endswith(tensors.STATISTICS)
        ]
    names = tensors.clean_names(param_names)
    if unknown := [n for n in names if n not in averages]:
        raise ValueError(f"param_names has {unknown}, which the checkpoint lacks. Check the names.")
    return names
