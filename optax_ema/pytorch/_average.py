"""The averages of the PyTorch libraries, in and out."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from optax_ema._base import checks
from optax_ema._base.dtypes import is_float
from optax_ema._base.messages import warn
from optax_ema._base.trees import Leaves
from optax_ema._base.types import Name, OptState, Params
from optax_ema._convert import calling, states, tensors
from optax_ema._convert.calling import Convert
from optax_ema._convert.tensors import Arrays, StateDict
from optax_ema._convert.ties import tied_names
from optax_ema._state.read import refuse_masked, refuse_misplaced
from optax_ema._state.search import find_average, leaves_of
from optax_ema._state.walk import FoundState
from optax_ema._state.write import fields_holding, rewrite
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

    Args:
        opt_state: Any tree that holds an average, whose dtypes and shardings are kept.
        state_dict: The average's, of tensors or NumPy arrays.
        convert: Maps `{torch name: NumPy array}` to the parameter tree, as `by_name` gives it.
        param_names: The names in the order of `model.named_parameters()`, which torch-ema and
            diffusers need. For the other layouts, it tells the parameters from the buffers.
        weights: The model's `state_dict()`, for what `convert` needs and the average lacks.
        name: As in `ema_params`.
        step: The calls of the average so far. It wins over any counter in the checkpoint.
        prefix: Picks one average out of a trainer's state dict, as `"0."` does in DALLE2's.

    Examples:
        >>> saved = {"ema_model._orig_mod.w": np.array(2.0), "step": np.array(7)}
        >>> state = oe.pytorch.load_ema(oe.ema().init({"w": 0.0}), saved, convert=dict)
        >>> print(oe.ema_params(state)["w"], state.ema_count)
        2.0 7
    """
    parts = find_average(opt_state, name)
    param_names = None if param_names is None else list(param_names)
    layout = _libraries.recognise(state_dict, param_names, prefix, plain=step is not None)
    count = step if step is not None or not layout.counter else state_dict[layout.counter]
    if count is not None:
        count = checks.whole("step", tensors.to_number(count), 0)
    averages = tensors.named_arrays("state_dict", layout.averages)
    stored = leaves_of(parts, "ema_params")
    with calling.readable("weights", weights) as live, calling.named_in(layout.order):
        ties = tied_names(live.keys() - averages.keys(), averages, live)
        arrays = live | {n: averages[other] for n, other in ties.items()} | averages
        traced = [*_parameters(averages, param_names), *ties]
        (loaded,), (sent, _) = states.loaded(
            convert,
            stored,
            [arrays],
            traced,
            are_moments=False,
            witnesses=live if layout.order else None,
        )
    states.warn_of_copies({a: n for a, n in ties.items() if n in sent}, live, sent, stored)

    live = (layout.live or {}) | live
    # A path that NNX merely leaves out counts as masked only if no live value can show it frozen.
    stored.open_ended &= not live
    arrived = [n for n in sent if any(p in stored or stored.leaves_out(p) for p in sent[n])]
    left = sent.keys() - arrived
    left -= tied_names(left, arrived, arrays).keys()
    if lost := [n for n in sorted(left) if not np.array_equal(arrays[n], live.get(n, ()))]:
        raise ValueError(
            f"The average of {lost} would be lost: convert sends it to no parameter of opt_state. "
            "If it is frozen, pass weights=. If it is a buffer, pass param_names without it."
        )
    _warn_of_another_profile(layout, parts[0])
    if layout.counts_updates and step is None and count:
        _warn_of_counted_updates(opt_state, int(count))
    values = {**stored, **loaded} | {p: stored[p] for p in calling.random_streams(stored)}
    return rewrite(opt_state, parts, lambda part: fields_holding(part, values, count))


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

    A tied weight is filled under all its names. `online_model.*` is kept, and so are the buffers
    that `convert` does not give.

    Args:
        opt_state: Any tree that holds an average.
        state_dict: The PyTorch average's, or a model's plain one, as a template.
        convert: Maps the parameter tree to `{torch name: array}`, as `inverse` gives it.
        param_names: As in `load_ema`.
        params: The live parameters, which fill in what the average leaves out.
        name: As in `ema_params`.
        prefix: As in `load_ema`. All other names are kept.
    """
    parts = find_average(opt_state, name)
    param_names = None if param_names is None else list(param_names)
    refuse_misplaced(opt_state, parts)
    layout = _libraries.recognise(state_dict, param_names, prefix, plain=True)
    stored = leaves_of(parts, "ema_params")
    if params is None:
        refuse_masked(stored)
    traced, old = (
        list(calling.weights_in(stored)),
        tensors.named_arrays("state_dict", layout.averages),
    )
    (values,), (sent, _) = states.exported(convert, [stored], params, traced, are_moments=False)
    states.check_exported(sent, old)

    ties = tied_names(old.keys() - values.keys(), values, old)
    values |= {n: values[other] for n, other in ties.items()}
    if lacking := [n for n in _parameters(old, param_names) if n not in values]:
        raise ValueError(
            f"convert gave nothing for {lacking}. If it is frozen, pass params=. If it is a "
            "buffer, pass param_names without it."
        )

    result: Any = copy.deepcopy(state_dict)
    slots = result
    if layout.list_key:
        slots = result[layout.list_key] = list(result[layout.list_key])
    for n in values.keys() & old.keys():
        with calling.named_in(layout.order):
            calling.check_shape(repr(n), values[n], old[n])
        slots[layout.places[n]] = tensors.like(values[n], layout.averages[n])
    count = tensors.to_number(parts[0].scalar("ema_count"))
    if count:
        _warn_of_fresh_statistics({n: x for n, x in old.items() if n not in values})
    # A uniform mean of n updates has just applied the decay 1 - 1/n.
    decay = tensors.to_number(parts[0].scalar("ema_decay"))
    if layout.counts_updates and 0 < decay < 1 - 1 / max(count, 1) - 1e-6:
        warn(
            f"n_averaged is set to the {count} calls so far, but the last decay was {decay:.6g}. "
            "If the mean has a stride or a late start, set n_averaged to its number of updates."
        )
    # While `initted` is False, ema-pytorch's next update overwrites the average.
    for key, value in ((layout.counter, count), (layout.initted, count > 0)):
        if result.get(key) is not None:
            result[key] = tensors.like(value, result[key])
    return result


def _parameters(averages: Arrays, param_names: list[str] | None) -> list[str]:
    """The names that must be carried over: all but those known to be buffers."""
    if param_names is None:
        return [
            n for n, x in averages.items() if is_float(x) and not n.endswith(tensors.STATISTICS)
        ]
    names = tensors.clean_all(param_names)
    if unknown := [n for n in names if n not in averages]:
        raise ValueError(f"param_names has {unknown}, which the checkpoint lacks. Check the names.")
    return names


def _warn_of_another_profile(layout: _libraries.Layout, part: FoundState) -> None:
    if part.is_power and layout.counter and not layout.may_be_karras:
        fault = "state_dict holds a classic average, and opt_state a power average."
    elif layout.may_be_karras and not part.is_power:
        fault = "state_dict has no online model, as KarrasEMA saves none, and opt_state is classic."
    else:
        return
    warn(
        f"{fault} A run that goes on with another profile mixes the two. Load KarrasEMA into "
        "power_ema, and any other average into ema or a preset."
    )


def _warn_of_counted_updates(opt_state: OptState, updates: int) -> None:
    leaves = Leaves(opt_state)
    steps = (x for path, x in leaves.items() if path[-1:] == ("count",) and hasattr(x, "item"))
    if not any(np.ndim(step) == 0 and step.item() == updates for step in steps):
        warn(
            f"n_averaged={updates} counts updates, and is taken as the count of calls. With a "
            "stride or a late start those differ. Pass step=, the number of training steps so far."
        )


def _warn_of_fresh_statistics(kept: Arrays) -> None:
    first_values = dict(zip(tensors.STATISTICS, (0, 1), strict=True))
    if fresh := [
        n for n, x in kept.items() if np.all(x == first_values.get(n.rpartition(".")[2], np.nan))
    ]:
        warn(
            f"The template's {fresh[:10]} still have their first values, beside trained weights. "
            "Average the statistics too, with optax_ema.nnx.EMA or update_ema, or give them "
            "through params= and convert, or recompute them in torch."
        )
