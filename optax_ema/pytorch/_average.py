"""The averages of the PyTorch libraries, in and out."""

import copy
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from optax_ema._placement import zeroed
from optax_ema._precision import is_float
from optax_ema._readout import refilled, refuse_holes
from optax_ema._search import Found, find_average, leaves_of, rewrite
from optax_ema._trees import PyTree, is_under
from optax_ema.pytorch import _convert, _layouts, _tensors
from optax_ema.pytorch._convert import Convert


def load_ema(
    opt_state: PyTree,
    state_dict: Mapping[str, Any],
    *,
    convert: Convert,
    param_names: Iterable[str] | None = None,
    weights: Mapping[str, Any] | None = None,
    name: Any = None,
) -> PyTree:
    """Returns `opt_state` with the average and the count of a PyTorch library.

    It reads ema-pytorch, DALLE2, torch-ema, diffusers' `EMAModel` and `swa_utils.AveragedModel`.
    The loaded average has full weight and no residual. Other counters do not advance.

    Args:
        opt_state: Any tree that holds an average, whose dtypes and shardings are kept.
        state_dict: The average's, of tensors or NumPy arrays.
        convert: Maps `{torch name: NumPy array}` to the parameter tree, as for the weights.
        param_names: The names in the order of `model.named_parameters()`, which torch-ema and
            diffusers need. For the other layouts, it tells the parameters from the buffers.
        weights: The model's `state_dict()`, for what `convert` needs and the average lacks.
        name: As in `ema_params`.

    Examples:
        >>> saved = {"ema_model._orig_mod.w": np.array(2.0), "step": np.array(7)}
        >>> state = oe.pytorch.load_ema(oe.ema().init({"w": 0.0}), saved, convert=dict)
        >>> print(oe.ema_params(state)["w"], state.ema_count)
        2.0 7
    """
    parts = find_average(opt_state, name)
    param_names = None if param_names is None else list(param_names)
    layout = _layouts.recognise(state_dict, param_names)
    averages = _tensors.named_arrays("state_dict", layout.averages)
    live = _tensors.named_arrays("weights", weights)
    ties = _tensors.twins(live.keys() - averages.keys(), averages, live)
    arrays = live | {n: averages[twin] for n, twin in ties.items()} | averages

    stored, run = leaves_of(parts, "ema_params"), functools.partial(_convert.to_tree, convert)
    loaded = run(arrays)
    sent = _convert.routes(run, arrays, [*_parameters(averages, param_names), *ties])
    _convert.check_loaded(stored, loaded, sent)

    live = layout.live | live
    # A path that NNX merely leaves out counts as masked only if no live value can show it frozen.
    holes = stored.holes.keys() - ({()} if live else set())
    arrived = [n for n in sent if any(p in stored or is_under(p, holes) for p in sent[n])]
    left = sent.keys() - arrived
    left -= _tensors.twins(left, arrived, arrays).keys()
    if lost := [n for n in sorted(left) if not np.array_equal(arrays[n], live.get(n, ()))]:
        raise ValueError(
            f"The average of {lost} would be lost: convert sends it to no parameter of opt_state. "
            "If it is frozen, pass weights=. If it is a buffer, pass param_names without it."
        )

    def fields(part: Found) -> dict[str, PyTree]:
        values: dict[str, Any] = {"ema_params": loaded, "ema_weight": {(): 1.0}}
        if state_dict[layout.counter] is not None:
            values["ema_count"] = {(): _tensors.to_numpy(state_dict[layout.counter]).item()}
        new = {field: refilled(part.field(field), value) for field, value in values.items()}
        return new | {"ema_residual": zeroed(part.field("ema_residual"))}

    return rewrite(opt_state, parts, fields)


def export_ema(
    opt_state: PyTree,
    state_dict: Mapping[str, Any],
    *,
    convert: Convert,
    param_names: Iterable[str] | None = None,
    params: PyTree = None,
    name: Any = None,
) -> dict[str, Any]:
    """Returns a copy of a PyTorch average's state dict, filled from `opt_state`.

    A tied weight is filled under all its names. `online_model.*` is kept, and so are the buffers
    that `convert` does not give.

    Args:
        opt_state: Any tree that holds an average.
        state_dict: The PyTorch average's, as a template.
        convert: Maps the parameter tree to `{torch name: array}`.
        param_names: As in `load_ema`.
        params: The live parameters, which fill the average's holes.
        name: As in `ema_params`.
    """
    parts = find_average(opt_state, name)
    param_names = None if param_names is None else list(param_names)
    layout = _layouts.recognise(state_dict, param_names)
    stored = leaves_of(parts, "ema_params")
    if params is None:
        refuse_holes(stored)
    run, leaves = _convert.export(convert, stored, params, _tensors.to_numpy)
    values, old = run(leaves), _tensors.named_arrays("state_dict", layout.averages)
    _convert.check_exported(_convert.routes(run, leaves, filter(leaves.__contains__, stored)), old)

    ties = _tensors.twins(old.keys() - values.keys(), values, old)
    values |= {n: values[twin] for n, twin in ties.items()}
    if lacking := [n for n in _parameters(old, param_names) if n not in values]:
        raise ValueError(
            f"convert gave nothing for {lacking}. If it is frozen, pass params=. If it is a "
            "buffer, pass param_names without it."
        )

    result: Any = copy.deepcopy(state_dict)
    if layout.listed:
        result["shadow_params"] = list(result["shadow_params"])
    slots = result["shadow_params"] if layout.listed else result
    for n in values.keys() & old.keys():
        _convert.check_shape(repr(n), values[n], old[n])
        slots[layout.places[n]] = _tensors.like(values[n], layout.averages[n])
    count = _tensors.to_numpy(parts[0].scalar("ema_count")).item()
    # While `initted` is False, ema-pytorch's next update overwrites the average.
    for key, value in ((layout.counter, count), (layout.initted, count > 0)):
        if result.get(key) is not None:
            result[key] = _tensors.like(value, result[key])
    return result


def _parameters(averages: _tensors.Arrays, param_names: list[str] | None) -> list[str]:
    """The names that must be carried over: all but those known to be buffers."""
    if param_names is None:
        statistics = ("running_mean", "running_var")
        return [n for n, x in averages.items() if is_float(x) and not n.endswith(statistics)]
    names = _tensors.clean_all(param_names)
    if unknown := [n for n in names if n not in averages]:
        raise ValueError(f"param_names has {unknown}, which the checkpoint lacks. Check the names.")
    return names
