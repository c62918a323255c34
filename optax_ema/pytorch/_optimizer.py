"""The states of torch's NAdam, Adam and AdamW, in and out."""

import collections
import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import optax

from optax_ema._common import checks
from optax_ema._common.dtypes import dtype_of, is_float
from optax_ema._common.storage import StoredLeaves, read, zeros_for
from optax_ema._common.trees import Leaves, format_path
from optax_ema._common.types import Leaf, OptState, Params, Path
from optax_ema._io.convert import calling, states, tensors
from optax_ema._io.convert.calling import Convert
from optax_ema._io.convert.tensors import Arrays, StateDict
from optax_ema._io.convert.ties import tied_names
from optax_ema._nadam import NAdamLeafState, NAdamState
from optax_ema._state.classes import Role
from optax_ema._state.inventory import StateLeaf
from optax_ema._state.search import choose_one, find_all, leaves_of
from optax_ema._state.walk import FoundState, are_in_one_chain
from optax_ema._state.write import rewrite
from optax_ema.pytorch import _state_dicts
from optax_ema.pytorch._state_dicts import ADAM, MOMENTS, NADAM, Algorithm

# Torch's name for each field of scalars.
_SCALARS = {"count": "step", "leaf_count": "step"}
_SCALARS |= dict.fromkeys(("mu_product", "leaf_mu_product"), "mu_product")


def load_nadam(
    opt_state: OptState,
    state_dict: StateDict,
    *,
    convert: Convert,
    param_names: Iterable[str] | None = None,
    weights: StateDict | None = None,
    advance_counters: bool = True,
) -> OptState:
    """Returns `opt_state` with the moments and the steps of a `torch.optim.NAdam`.

    Hyperparameters are not read: they are yours to give to `nadam`. Parameters with unequal steps
    need `per_leaf_count=True`, or labels of their own in `optax.partition`. An `nnx.Optimizer` is
    changed in place, and returned.

    Args:
        opt_state: Any tree that holds NAdam's state, whose dtypes and shardings are kept.
        state_dict: The optimizer's, of tensors or NumPy arrays.
        convert: Maps `{torch name: NumPy array}` to the parameter tree, as `by_name` gives it. It
            may only rearrange: rename, transpose, reshape, split and join.
        param_names: The names in the order of the optimizer's groups, unless it holds them.
        weights: The model's `state_dict()`. It shows ties, and gives zero moments to frozen
            weights and buffers that `convert` needs. To train those, give them counts of their own.
        advance_counters: Sets the counts of the chain's schedules to the optimizer's step, so that
            they go on. False leaves them.
    """
    return _load(NADAM, opt_state, state_dict, convert, param_names, weights, advance_counters)


def load_adam(
    opt_state: OptState,
    state_dict: StateDict,
    *,
    convert: Convert,
    param_names: Iterable[str] | None = None,
    weights: StateDict | None = None,
    advance_counters: bool = True,
) -> OptState:
    """`load_nadam` for torch's `Adam` or `AdamW`, into the state of `optax.adam` or `adamw`."""
    return _load(ADAM, opt_state, state_dict, convert, param_names, weights, advance_counters)


def export_nadam(
    opt_state: OptState,
    state_dict: StateDict,
    *,
    convert: Convert,
    param_names: Iterable[str] | None = None,
    params: Params = None,
) -> dict[str, Any]:
    """Returns a copy of a `torch.optim.NAdam`'s state dict, filled from `opt_state`.

    Args:
        opt_state: Any tree that holds NAdam's state.
        state_dict: The optimizer's, which may be fresh. Its `param_groups` are kept, and so is the
            learning rate in them.
        convert: Maps the parameter tree to `{torch name: array}`, as `inverse` gives it.
        param_names: As in `load_nadam`.
        params: The parameters, if some have no moments. Those keep the template's state, if any.
    """
    return _export(NADAM, opt_state, state_dict, convert, param_names, params)


def export_adam(
    opt_state: OptState,
    state_dict: StateDict,
    *,
    convert: Convert,
    param_names: Iterable[str] | None = None,
    params: Params = None,
) -> dict[str, Any]:
    """`export_nadam` for torch's `Adam` or `AdamW`, from the state of `optax.adam` or `adamw`."""
    return _export(ADAM, opt_state, state_dict, convert, param_names, params)


def _parts(algorithm: Algorithm, opt_state: OptState) -> list[FoundState]:
    if algorithm is NADAM:
        return choose_one(find_all(opt_state, NAdamState, NAdamLeafState), opt_state, "NAdam")
    parts = choose_one(find_all(opt_state, optax.ScaleByAdamState), opt_state, "Adam")
    for path in (path for path, x in leaves_of(parts, "mu").items() if x.dtype.kind == "c"):
        raise ValueError(
            f"The weight at {format_path(path)} is complex, for which Optax's Adam has one second moment "
            "and torch's has two. Hold its real and imaginary parts as two weights, or use NAdam."
        )
    return parts


def _load(
    algorithm: Algorithm,
    opt_state: OptState,
    state_dict: StateDict,
    convert: Convert,
    param_names: Iterable[str] | None,
    weights: StateDict | None,
    advance_counters: bool,
) -> OptState:
    parts, keys = _parts(algorithm, opt_state), _state_dicts.index(state_dict, param_names)
    entries = _state_dicts.entries(algorithm, state_dict, keys)
    step = max((int(tensors.to_number(entry["step"])) for entry in entries.values()), default=0)
    moments, sources = dict[str, Mapping[Path, Leaf]](), dict[Path, list[str]]()
    if entries:  # Otherwise the optimizer has taken no step.
        stored, order = leaves_of(parts, "mu"), _state_dicts.order_of(state_dict)
        with calling.readable_arrays("weights", weights) as live, calling.blame_name_order(order):
            ties = tied_names(live.keys() - keys.keys(), entries, live)
            moments, sent = _converted_moments(entries, live, ties, convert, stored, order is None)
        states.check_ties_share_memory(ties, live, sent, stored)
        for name, paths in sent.items():
            for path in paths:
                sources.setdefault(path, []).append(ties.get(name, name))

    advances, own = checks.boolean("advance_counters", advance_counters), {p.path for p in parts}
    new_labels = {p.labels for p in parts if sources.keys().isdisjoint(StoredLeaves(p.field("mu")))}

    def value(leaf: StateLeaf) -> Leaf:
        if leaf.state.path not in own:
            is_new = entries and leaf.state.labels in new_labels
            return step if advances and not is_new and _is_schedules(leaf, parts[0]) else None
        if leaf.field in MOMENTS:
            return moments[leaf.field][leaf.path] if moments else zeros_for(leaf.value)
        if leaf.field == "count" and leaf.state.is_a(NAdamLeafState):
            return step
        key = _SCALARS.get(leaf.field)
        names = (
            sources.get(leaf.path, ())
            if leaf.role is Role.PER_LEAF_SCALAR
            else _sharing(leaf, sources)
        )
        return key and _common(entries, names, key)

    return rewrite(opt_state, value)


def _is_schedules(leaf: StateLeaf, optimizer: FoundState) -> bool:
    """Torch keeps these counts in its schedulers, which have one for all the groups."""
    is_clock = leaf.role is Role.STEP or (
        leaf.is_schedule_count and not leaf.state.is_for_parameters
    )
    return is_clock and (not optimizer.is_live or are_in_one_chain(optimizer, leaf.state))


def _sharing(scalar: StateLeaf, sources: Mapping[Path, list[str]]) -> list[str]:
    """The names of all the parameters under one count."""
    moments = scalar.state.with_role(Role.MOMENT)
    names = [name for leaf in moments for name in sources.get(leaf.path, ())]
    if names and (fresh := [x for x in moments if x.path not in sources and x.has_floats]):
        raise ValueError(
            f"Torch has no moments for {format_path(fresh[0].name)}, so they would start at zero under an "
            "old count, and their first steps would overshoot. Freeze it here too, use nadam with "
            "per_leaf_count=True, or give it a label of its own in optax.partition."
        )
    return names


def _converted_moments(
    entries: Mapping[str, StateDict],
    live: Arrays,
    ties: Mapping[str, str],
    convert: Convert,
    stored: Leaves,
    is_named: bool,
) -> tuple[dict[str, Mapping[Path, Leaf]], dict[str, set[Path]]]:
    """Both moments as trees, and the leaves that each name goes to."""

    def arrays(key: str) -> Arrays:
        own = {
            name: tensors.to_array(f"{key} of {name}", entry[key])
            for name, entry in entries.items()
        }
        zeros = {name: np.broadcast_to(np.zeros((), x.dtype), x.shape) for name, x in live.items()}
        return zeros | {alias: own[name] for alias, name in ties.items()} | own

    each, traced = list(map(arrays, MOMENTS.values())), [*entries, *ties]
    witnesses = None if is_named else live
    (mu, nu), sent = states.load_trees(convert, stored, each, traced, witnesses, are_moments=True)
    arrived = {
        ties.get(name, name) for name, paths in sent.items() if any(p in stored for p in paths)
    }
    if lost := [name for name in entries if name in sent and name not in arrived]:
        raise ValueError(
            f"The moments of {lost} would be lost: convert sends them to no parameter that "
            "opt_state trains. Check convert, and what is frozen on each side."
        )
    return {"mu": mu, "nu": nu}, sent


def _common(entries: Mapping[str, StateDict], names: Iterable[str], key: str) -> float:
    """A scalar that torch stores for each parameter, for a state that stores it once for these."""
    holders = {tensors.to_number(entries[name][key]): name for name in sorted(names, reverse=True)}
    if len(holders) > 1:
        values = ", ".join(
            f"{holders[value]!r} has {value}" for value in sorted(holders, reverse=True)
        )
        raise ValueError(
            f"The parameters have unequal values of {key}: {values}. Use nadam with "
            "per_leaf_count=True, or give each group a label of its own in optax.partition."
        )
    return next(iter(holders), int(key == "mu_product"))


def _export(
    algorithm: Algorithm,
    opt_state: OptState,
    state_dict: StateDict,
    convert: Convert,
    param_names: Iterable[str] | None,
    params: Params,
) -> dict[str, Any]:
    parts, keys = _parts(algorithm, opt_state), _state_dicts.index(state_dict, param_names)
    old, stored = _state_dicts.entries(algorithm, state_dict, keys), leaves_of(parts, "mu")
    trained, squares = [p for p, x in stored.items() if is_float(x)], leaves_of(parts, "nu")
    each, sent = states.export_trees(convert, [stored, squares], params, trained, are_moments=True)
    moments = dict(zip(MOMENTS.values(), each, strict=True))
    astray = (path for path in trained if keys.keys().isdisjoint(sent[path]))
    states.check_exported({p: sent[p] for p in astray if read(squares[p]).any()}, keys)
    scalars = _scalars_by_name(parts, sent)

    state, order = {}, _state_dicts.order_of(state_dict)
    sample = next((entry["exp_avg"] for entry in old.values()), None)
    wrap = np.array if isinstance(sample, np.ndarray) else tensors.to_tensor
    for name, key in keys.items():
        frozen_in_torch = bool(old) and name not in old
        if name not in moments["exp_avg"] and not frozen_in_torch:
            raise ValueError(
                f"convert gave nothing for {name!r}. If it is frozen, pass params=. If it is tied, "
                "give it under each of its names."
            )
        if name not in scalars or (frozen_in_torch and not np.any(moments["exp_avg_sq"][name])):
            if name in old:
                state[key] = copy.deepcopy(old[name])
            continue
        values = scalars[name] | {k: arrays[name] for k, arrays in moments.items()}
        if "mu_product" in values and values["step"] == 0:  # Torch would go on from a zeroed one.
            values["mu_product"] = np.ones_like(values["mu_product"])
        if name in old:
            with calling.blame_name_order(order):
                calling.check_shape(repr(name), values["exp_avg"], old[name]["exp_avg"])
            state[key] = {k: tensors.copy_like(value, old[name][k]) for k, value in values.items()}
        else:
            state[key] = {k: wrap(value) for k, value in values.items()}
    return {k: state if k == "state" else copy.deepcopy(value) for k, value in state_dict.items()}


def _scalars_by_name(parts: list[FoundState], sent: Mapping[Path, set[str]]) -> dict[str, Arrays]:
    scalars = collections.defaultdict[str, Arrays](dict)
    for part, field in ((p, field) for p in parts for field in _SCALARS if field in p.kind.fields):
        if field == "count" and part.is_a(NAdamLeafState):
            continue
        key, values = _SCALARS[field], Leaves(part.field(field))
        for path in StoredLeaves(part.field("mu")):
            value = tensors.to_numpy(values.get(path, values.get(()))).astype(dtype_of(0.0))
            for name in sent.get(path, ()):
                if scalars[name].setdefault(key, value) != value:
                    raise ValueError(
                        f"{name!r} is made of leaves with unequal values of {key}, and torch keeps "
                        "one for each parameter. Export to a model in which they are apart."
                    )
    return dict(scalars)
