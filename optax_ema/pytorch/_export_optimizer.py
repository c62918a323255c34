"""Exports the state of NAdam or Adam into a copy of a torch optimizer's, the template."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from optax_ema._common.dtypes import dtype_of, is_float
from optax_ema._common.storage import StoredLeaves, read
from optax_ema._common.trees import Leaves
from optax_ema._common.types import OptState, Params, Path
from optax_ema._io.convert import calling, states, tensors
from optax_ema._io.convert.calling import Convert
from optax_ema._io.convert.tensors import Arrays, StateDict, Tensor
from optax_ema._state.search import leaves_of
from optax_ema._state.walk import FoundState
from optax_ema.pytorch._algorithms import (
    ADAM,
    NADAM,
    TORCH_SCALAR_KEYS,
    Algorithm,
    find_optimizer,
    is_count_for_schedules_only,
)
from optax_ema.pytorch._optimizer_state_dict import (
    TorchOptimizer,
    read_torch_optimizer,
    with_states,
)


class _ConvertedState(NamedTuple):
    """Our optimizer's state as NumPy arrays, by torch name.

    Attributes:
        exp_avg: The first moments. A weight that is frozen here gets zeros if `params` has it.
        exp_avg_sq: The second moments, with the same names.
        scalars: `{"step": ...}`, and NAdam's `"mu_product"`, only for the weights trained here.
    """

    exp_avg: Arrays
    exp_avg_sq: Arrays
    scalars: dict[str, Arrays]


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
    """Returns a copy of a `torch.optim.Adam`'s or `AdamW`'s state dict, filled from `opt_state`.

    `opt_state` holds the state of `optax.adam` or `adamw`. The arguments are as in `export_nadam`.
    """
    return _export(ADAM, opt_state, state_dict, convert, param_names, params)


def _export(
    algorithm: Algorithm,
    opt_state: OptState,
    state_dict: StateDict,
    convert: Convert,
    param_names: Iterable[str] | None,
    params: Params,
) -> dict[str, Any]:
    """Returns a copy of `state_dict` whose `state` is that of the algorithm in `opt_state`."""
    parts = find_optimizer(algorithm, opt_state)
    template = read_torch_optimizer(algorithm, state_dict, param_names)
    converted = _convert_state(convert, parts, params, template)

    states_by_id = {}
    for name, param_id in template.ids.items():
        if name in template.param_states:
            states_by_id[param_id] = _replaced_param_state(name, converted, template)
        elif _needs_new_param_state(name, converted, template):
            states_by_id[param_id] = _new_param_state(name, converted, template)
    return with_states(state_dict, states_by_id)


def _convert_state(
    convert: Convert, parts: list[FoundState], params: Params, template: TorchOptimizer
) -> _ConvertedState:
    """Runs `convert` on both moments, and gives each resulting name the scalars of its leaves.

    Raises an error if the moments of a trained leaf get no name that the template has.
    """
    mu = leaves_of(parts, "mu")
    nu = leaves_of(parts, "nu")
    trained_paths = [path for path, moment in mu.items() if is_float(moment)]
    (exp_avg, exp_avg_sq), names_by_path = states.export_trees(
        convert, [mu, nu], params, trained_paths, are_moments=True
    )

    lost = {}
    for path in trained_paths:
        names = names_by_path[path]
        is_in_template = any(name in template.ids for name in names)
        # A leaf whose second moment is all zeros has never had a gradient, and loses nothing.
        if not is_in_template and read(nu[path]).any():
            lost[path] = names
    states.check_exported(lost, template.ids)  # Raises an error for the first of them.

    return _ConvertedState(exp_avg, exp_avg_sq, _scalars_by_name(parts, names_by_path))


def _scalars_by_name(
    parts: list[FoundState], names_by_path: Mapping[Path, set[str]]
) -> dict[str, Arrays]:
    """Returns torch's scalars for each name, such as `{"fc.weight": {"step": 7.0}}`.

    Raises an error if `convert` joins leaves whose scalars differ, as it may into a fused tensor.
    """
    scalars = dict[str, Arrays]()
    for part in parts:
        for field, torch_key in TORCH_SCALAR_KEYS.items():
            if field not in part.kind.fields or is_count_for_schedules_only(part, field):
                continue
            for path, value in _scalar_for_each_leaf(part, field).items():
                for name in names_by_path.get(path, ()):
                    _record_scalar(scalars, name, torch_key, value)
    return scalars


def _scalar_for_each_leaf(part: FoundState, field: str) -> dict[Path, np.ndarray]:
    """Returns the value of a field such as `count` for each parameter, as a float like torch's."""
    field_leaves = Leaves(part.field(field))
    # `leaf_count` is a tree like the parameters. `count` is one array, whose path is empty.
    shared_value = field_leaves.get(())
    values = {}
    for path in StoredLeaves(part.field("mu")):
        value = field_leaves.get(path, shared_value)
        values[path] = tensors.to_numpy(value).astype(dtype_of(0.0))
    return values


def _record_scalar(scalars: dict[str, Arrays], name: str, key: str, value: np.ndarray) -> None:
    """Sets `scalars[name][key]`, or raises an error if another leaf has set another value."""
    recorded = scalars.setdefault(name, {})
    first_value = recorded.setdefault(key, value)
    if first_value != value:
        raise ValueError(
            f"{name!r} is made of leaves with unequal values of {key}, and torch keeps one for "
            "each parameter. Export to a model in which they are apart."
        )


def _replaced_param_state(
    name: str, converted: _ConvertedState, template: TorchOptimizer
) -> StateDict:
    """Returns the state of a parameter that has one in the template, in tensors like those."""
    _check_was_converted(name, converted)
    old_state = template.param_states[name]
    if name not in converted.scalars:  # It is frozen here, so it keeps torch's state.
        return copy.deepcopy(old_state)

    arrays = _param_state_arrays(name, converted)
    with calling.blame_name_order(template.required_name_order):
        calling.check_shape(repr(name), arrays["exp_avg"], old_state["exp_avg"])
    return {key: tensors.copy_like(array, old_state[key]) for key, array in arrays.items()}


def _needs_new_param_state(name: str, converted: _ConvertedState, template: TorchOptimizer) -> bool:
    """Returns whether a parameter that has no state in the template is to get one."""
    is_trained_here = name in converted.scalars
    if not template.param_states:
        # A fresh template does not show what torch freezes, so `convert` must give every name.
        _check_was_converted(name, converted)
        return is_trained_here
    # Other parameters have state, so torch has frozen this one. It stays without state unless it
    # has had a gradient here.
    return is_trained_here and bool(np.any(converted.exp_avg_sq[name]))


def _new_param_state(
    name: str, converted: _ConvertedState, template: TorchOptimizer
) -> dict[str, Tensor]:
    """Returns the state of a parameter that has none in the template."""
    arrays = _param_state_arrays(name, converted)
    if _holds_numpy_arrays(template):
        return {key: np.array(array) for key, array in arrays.items()}
    return {key: tensors.to_tensor(array) for key, array in arrays.items()}


def _holds_numpy_arrays(template: TorchOptimizer) -> bool:
    """Returns whether the template's moments are NumPy arrays. A fresh one is taken for torch's."""
    if not template.param_states:
        return False
    first_state = next(iter(template.param_states.values()))
    return isinstance(first_state["exp_avg"], np.ndarray)


def _param_state_arrays(name: str, converted: _ConvertedState) -> Arrays:
    """Returns one parameter's scalars and moments, under torch's keys."""
    arrays = dict(converted.scalars[name])
    arrays["exp_avg"] = converted.exp_avg[name]
    arrays["exp_avg_sq"] = converted.exp_avg_sq[name]
    # A state that was reset by `optax.tree.zeros_like` has a product of 0, from which torch would
    # resume. At step 0 it must be 1.
    if "mu_product" in arrays and arrays["step"] == 0:
        arrays["mu_product"] = np.ones_like(arrays["mu_product"])
    return arrays


def _check_was_converted(name: str, converted: _ConvertedState) -> None:
    """Raises an error if `convert` gave no moments under this name of the template."""
    if name not in converted.exp_avg:
        raise ValueError(
            f"convert gave nothing for {name!r}. If it is frozen, pass params=. If it is tied, "
            "give it under each of its names."
        )
