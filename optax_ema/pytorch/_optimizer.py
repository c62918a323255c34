"""The state of `torch.optim.NAdam`, in and out."""

import copy
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from optax_ema._nadam import NAdamState
from optax_ema._placement import zeroed
from optax_ema._precision import is_float
from optax_ema._readout import refilled
from optax_ema._search import Found, find_one, leaves_of, rewrite
from optax_ema._trees import Leaves, PyTree
from optax_ema.pytorch import _convert, _tensors
from optax_ema.pytorch._convert import Convert

_MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}


def load_nadam(
    opt_state: PyTree,
    state_dict: Mapping[str, Any],
    *,
    convert: Convert,
    param_names: Iterable[str] | None = None,
    weights: Mapping[str, Any] | None = None,
) -> PyTree:
    """Returns `opt_state` with the moments and the step of a `torch.optim.NAdam`.

    Hyperparameters are not read: they are yours to give to `nadam`. Other transformations' counters
    do not advance.

    Args:
        opt_state: Any tree that holds NAdam's state, whose dtypes and shardings are kept.
        state_dict: The optimizer's, of tensors or NumPy arrays.
        convert: Maps `{torch name: NumPy array}` to the parameter tree, as for the weights. It
            should only rearrange: rename, transpose, reshape, split and join.
        param_names: The names in the order of the optimizer's groups, unless it holds them.
        weights: The model's `state_dict()`. It shows ties, and gives zero moments to frozen
            weights and buffers that `convert` needs.
    """
    parts = find_one(opt_state, NAdamState, "NAdam")
    names, state = _index(state_dict, param_names), state_dict["state"]
    entries = {name: _checked(name, state[key]) for name, key in names.items() if state.get(key)}
    if not entries:  # The optimizer has taken no step.
        return rewrite(opt_state, parts, _as_new)
    count = _common(entries, "step", "nadam keeps one count: unfreeze after the move, not before")
    live = _tensors.named_arrays("weights", weights)
    ties = _tensors.twins(live.keys() - names.keys(), entries, live)

    def arrays(key: str) -> _tensors.Arrays:
        own = {name: _tensors.to_numpy(entry[key]) for name, entry in entries.items()}
        zeros = {name: np.broadcast_to(np.zeros((), x.dtype), x.shape) for name, x in live.items()}
        return zeros | {alias: own[name] for alias, name in ties.items()} | own

    stored, run = leaves_of(parts, "mu"), functools.partial(_convert.to_tree, convert)
    sources = {field: arrays(key) for field, key in _MOMENTS.items()}
    moments = {field: run(source) for field, source in sources.items()}
    sent = _convert.routes(run, sources["mu"], [*entries, *ties])
    _convert.check_loaded(stored, moments["mu"], sent)
    for alias, name in ties.items():
        sent[name] |= sent[alias]
    if lost := [name for name in entries if not sent[name] & stored.keys()]:
        raise ValueError(
            f"The moments of {lost} would be lost: convert sends them to no parameter that "
            "opt_state trains. Check convert, and what is frozen on each side."
        )

    def fields(part: Found) -> dict[str, PyTree]:
        paths = Leaves(part.field("mu")).keys()
        own = [name for name in entries if sent[name] & paths] or list(entries)[:1]
        remedy = "Give each group with its own b1 or momentum_decay a nadam, in optax.partition"
        product = _common({name: entries[name] for name in own}, "mu_product", remedy)
        values: dict[str, Any] = {"count": {(): count}, "mu_product": {(): product}, **moments}
        return {field: refilled(part.field(field), value) for field, value in values.items()}

    return rewrite(opt_state, parts, fields)


def export_nadam(
    opt_state: PyTree,
    state_dict: Mapping[str, Any],
    *,
    convert: Convert,
    param_names: Iterable[str] | None = None,
    params: PyTree = None,
) -> dict[str, Any]:
    """Returns a copy of a `torch.optim.NAdam`'s state dict, filled from `opt_state`.

    Args:
        opt_state: Any tree that holds NAdam's state.
        state_dict: The optimizer's, which may be fresh. Its `param_groups` are kept.
        convert: Maps the parameter tree to `{torch name: array}`.
        param_names: As in `load_nadam`.
        params: The parameters, if some have no moments. Those keep the template's state, if any.
    """
    parts = find_one(opt_state, NAdamState, "NAdam")
    names, old = _index(state_dict, param_names), state_dict["state"]
    stored = leaves_of(parts, "mu")
    run, leaves = _convert.export(convert, stored, params, _zeros)
    _, squares = _convert.export(convert, leaves_of(parts, "nu"), params, _zeros)
    moments = {"exp_avg": run(leaves), "exp_avg_sq": run(squares)}
    trained = [path for path, leaf in stored.items() if is_float(leaf)]
    sent = _convert.routes(run, leaves, trained)
    _convert.check_exported({p: sent[p] for p in trained if np.any(squares[p])}, names)
    owner = {
        name: part for part in parts for p in Leaves(part.field("mu")) for name in sent.get(p, ())
    }

    state = {}
    sample = next((entry["exp_avg"] for entry in old.values() if entry), None)
    wrap = np.array if isinstance(sample, np.ndarray) else _tensors.to_tensor
    for name, key in names.items():
        frozen_in_torch = bool(old) and not old.get(key)
        if name not in moments["exp_avg"] and not frozen_in_torch:
            raise ValueError(
                f"convert gave nothing for {name!r}. If it is frozen, pass params=. If it is tied, "
                "give it under each of its names."
            )
        if name not in owner or (frozen_in_torch and not np.any(moments["exp_avg_sq"][name])):
            if old.get(key):
                state[key] = copy.deepcopy(old[key])
            continue
        product = _tensors.to_numpy(owner[name].scalar("mu_product"))
        step = _tensors.to_numpy(owner[name].scalar("count")).astype(product.dtype)
        values = {"step": step, "mu_product": product} | {k: v[name] for k, v in moments.items()}
        if old.get(key):
            _convert.check_shape(repr(name), values["exp_avg"], _checked(name, old[key])["exp_avg"])
            state[key] = {k: _tensors.like(value, old[key][k]) for k, value in values.items()}
        else:
            state[key] = {k: wrap(value) for k, value in values.items()}
    return {k: state if k == "state" else copy.deepcopy(value) for k, value in state_dict.items()}


def _zeros(param: Any) -> np.ndarray:
    return np.zeros(np.shape(param), np.float32)


def _as_new(part: Found) -> dict[str, PyTree]:
    zeros = {field: zeroed(part.field(field)) for field in ("count", *_MOMENTS)}
    return zeros | {"mu_product": refilled(part.field("mu_product"), {(): 1.0})}


def _index(state_dict: Mapping[str, Any], param_names: Iterable[str] | None) -> dict[str, Any]:
    """Each parameter's key in the optimizer's state, by name."""
    _tensors.check_mapping("state_dict", state_dict)
    if not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(
            f"state_dict has the keys {list(state_dict)[:10]}, not 'state' and 'param_groups'. "
            "Pass the state dict of the optimizer itself."
        )
    groups = state_dict["param_groups"]
    keys = [key for group in groups for key in group["params"]]
    if unlisted := state_dict["state"].keys() - set(keys):
        raise ValueError(
            f"state_dict has state under {sorted(unlisted)}, which its param_groups do not list. "
            "Pass it as the optimizer gave it."
        )
    if param_names is None and all("param_names" in group for group in groups):
        param_names = [name for group in groups for name in group["param_names"]]
    elif param_names is None and all(isinstance(key, str) for key in keys):
        param_names = keys  # torch.distributed.checkpoint keys the state by name.
    names = _tensors.names_for(len(keys), param_names, "the optimizer's param_groups")
    return dict(zip(names, keys, strict=True))


def _checked(name: str, entry: Mapping[str, Any]) -> Mapping[str, Any]:
    if lacking := {"step", "mu_product", *_MOMENTS.values()} - entry.keys():
        raise ValueError(
            f"The state of {name!r} lacks {sorted(lacking)}. Pass that of a torch.optim.NAdam."
        )
    return entry


def _common(entries: Mapping[str, Any], key: str, remedy: str) -> float:
    """The scalar that torch stores for each parameter, and we once for all."""
    holders = {_tensors.to_numpy(entry[key]).item(): name for name, entry in entries.items()}
    if len(holders) > 1:
        values = ", ".join(f"{name!r} has {value}" for value, name in holders.items())
        raise ValueError(f"The parameters have unequal values of {key}: {values}. {remedy}.")
    return next(iter(holders))
