"""Reads and checks the state dict of torch's Adam, AdamW or NAdam.

The groups list each parameter by an *id*, and `state` has an entry under the id of each parameter
that has taken a step. Here `fc.bias` is frozen:

    {
        "state": {0: {"step": 7, "mu_product": 0.25, "exp_avg": ..., "exp_avg_sq": ...}},
        "param_groups": [
            {"params": [0, 1], "param_names": ["fc.weight", "fc.bias"], "lr": 0.002, ...},
        ],
    }

Only NAdam has `mu_product`. Only an optimizer made from `named_parameters()` has `param_names`.

`torch.distributed.checkpoint` also has a flat form, in which the names are the ids:

    {"state.fc.weight.step": 7, "state.fc.weight.exp_avg": ..., "param_groups.fc.weight.lr": 0.002}
"""

import copy
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from optax_ema._common.messages import short_list
from optax_ema._io.convert import tensors
from optax_ema._io.convert.tensors import StateDict
from optax_ema.pytorch._algorithms import ADAM, TORCH_MOMENT_KEYS, Algorithm

_GROUP_ORDER = "the optimizer's param_groups, one group after another"
# Many optimizers have these keys in their groups, so an error does not cite them as evidence.
_COMMON_KEYS = ("params", "param_names", "lr", "initial_lr", "betas", "eps", "weight_decay")


class TorchOptimizer(NamedTuple):
    """The contents of a torch optimizer's state dict, by parameter name.

    Attributes:
        ids: The id of every parameter, frozen ones too.
        param_states: The state of each parameter that has one. It is empty before the first step.
        required_name_order: The order that `param_names` must have, in words. None if the state
            dict has names of its own.
    """

    ids: dict[str, Hashable]
    param_states: dict[str, StateDict]
    required_name_order: str | None


def read_torch_optimizer(
    algorithm: Algorithm, state_dict: StateDict, param_names: Iterable[str] | None
) -> TorchOptimizer:
    """Returns the contents of a state dict, or raises an error if it is not the algorithm's."""
    tensors.check_mapping("state_dict", state_dict)
    if _is_flat(state_dict):
        state_dict = _unflattened(state_dict)
    if not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(
            f"state_dict has the keys {list(state_dict)[:10]}, not 'state' and 'param_groups'. "
            "Pass the state dict of the optimizer itself."
        )
    groups = state_dict["param_groups"]
    states_by_id = state_dict["state"]

    param_ids = _concatenate(groups, "params")
    unlisted_ids = states_by_id.keys() - set(param_ids)
    if unlisted_ids:
        raise ValueError(
            f"state_dict has state under {sorted(unlisted_ids)}, which its param_groups do not "
            "list. Pass it as the optimizer gave it."
        )

    saved_names = _saved_names(groups, param_ids)
    names = _choose_names(saved_names, param_names, len(param_ids))
    ids = dict(zip(names, param_ids, strict=True))

    param_states = {}
    for name, param_id in ids.items():
        if states_by_id.get(param_id):
            param_states[name] = states_by_id[param_id]
    _check_is_algorithm(algorithm, param_states, groups)

    required_name_order = _GROUP_ORDER if saved_names is None else None
    return TorchOptimizer(ids, param_states, required_name_order)


def with_states(state_dict: StateDict, states_by_id: Mapping[Hashable, StateDict]) -> dict:
    """Returns a copy of a state dict, in the same form, with other states for its parameters."""
    if not _is_flat(state_dict):
        others = {key: value for key, value in state_dict.items() if key != "state"}
        return {"state": states_by_id} | copy.deepcopy(others)

    flat = {}
    for name, state in states_by_id.items():
        for field, value in state.items():
            flat[f"state.{name}.{field}"] = value
    others = {key: value for key, value in state_dict.items() if not key.startswith("state.")}
    return flat | copy.deepcopy(others)


def _is_flat(state_dict: StateDict) -> bool:
    """Returns whether a state dict is in the flat form of `torch.distributed.checkpoint`."""
    keys = [str(key) for key in state_dict]
    return bool(keys) and all(key.startswith(("state.", "param_groups.")) for key in keys)


def _unflattened(flat: StateDict) -> StateDict:
    """Returns a flat state dict in the usual form."""
    sections: dict[str, dict[str, dict]] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        section, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        sections[section].setdefault(name, {})[field] = value

    # Each parameter has a group of its own. But if a checkpoint on disk has done the flattening,
    # the groups are numbered and list their parameters, as in "param_groups.0.params".
    groups = []
    for name, options in sections["param_groups"].items():
        if "params" in options:
            groups.append(options)
        else:
            options.pop("param_names", None)  # They are those of the parameter's whole group.
            groups.append(options | {"params": [name]})
    if not groups:
        groups.append({"params": list(sections["state"])})
    return {"state": sections["state"], "param_groups": groups}


def _concatenate(groups: list[StateDict], key: str) -> list:
    """Returns the items of the lists that the groups hold under `key`, one group after another."""
    items = []
    for group in groups:
        items.extend(group[key])
    return items


def _saved_names(groups: list[StateDict], param_ids: list) -> list[str] | None:
    """Returns the parameters' names in the order of the groups, if the state dict has them."""
    if all("param_names" in group for group in groups):
        return _concatenate(groups, "param_names")
    # torch.distributed.checkpoint uses the names as ids: {"params": ["fc.weight", "fc.bias"]}.
    if all(isinstance(param_id, str) for param_id in param_ids):
        return param_ids
    return None


def _choose_names(
    saved_names: list[str] | None, param_names: Iterable[str] | None, num_params: int
) -> list[str]:
    """Returns the clean names of the parameters: the user's, or else the saved ones.

    The user's may differ from the saved ones, but may not give a saved name to another parameter.
    """
    chosen = saved_names if param_names is None else param_names
    names = tensors.checked_param_names(num_params, chosen, _GROUP_ORDER)
    if saved_names is None:
        return names

    saved_positions = {tensors.clean_name(name): index for index, name in enumerate(saved_names)}
    moved = []
    for position, name in enumerate(names):
        if name in saved_positions and saved_positions[name] != position:
            moved.append(name)
    if moved:
        raise ValueError(
            f"param_names has {moved[:10]} in other places than the checkpoint's own names. Leave "
            "param_names out."
        )
    return names


def _check_is_algorithm(
    algorithm: Algorithm, param_states: dict[str, StateDict], groups: list[StateDict]
) -> None:
    """Raises an error if the states or the groups show another optimizer than `algorithm`."""
    remedy = f"Pass that of a {algorithm.torch_classes}."
    expected_keys = {*algorithm.scalar_keys, *TORCH_MOMENT_KEYS.values()}

    extra_keys = set[str]()
    for name, state in param_states.items():
        missing_keys = expected_keys - state.keys()
        if missing_keys:
            raise ValueError(f"The state of {name!r} lacks {sorted(missing_keys)}. {remedy}")
        extra_keys.update(state.keys() - expected_keys)

    if algorithm is ADAM and "mu_product" in extra_keys:
        raise ValueError(f"state_dict is a NAdam's, for load_nadam and export_nadam. {remedy}")
    if any(group.get("amsgrad") for group in groups):
        raise ValueError(f"state_dict has amsgrad=True, which is another algorithm. {remedy}")

    has_state = bool(param_states)
    foreign_groups = [
        group for group in groups if _is_foreign_group(algorithm, group, has_state=has_state)
    ]
    if extra_keys or foreign_groups:
        evidence = short_list(map(repr, _telltale_keys(extra_keys, foreign_groups)))
        raise ValueError(
            f"state_dict is another optimizer's, with {evidence}. {remedy} To change algorithms "
            "all the same, keep only 'params' and 'param_names' in its groups, and "
            f"{sorted(expected_keys)} in its state."
        )


def _is_foreign_group(algorithm: Algorithm, group: StateDict, *, has_state: bool) -> bool:
    """Returns whether the options of a parameter group show another optimizer than `algorithm`.

    The keys of the state tell most optimizers apart. But RAdam's are the same as Adam's, and a
    fresh optimizer has no state, so there only the groups can tell.
    """
    if group.get("caution"):  # A cautious optimizer masks its updates.
        return True
    if algorithm.identifying_option in group:
        return False
    # The older AdamW of transformers, and the fused ones of Apex and DeepSpeed, are Adam too.
    if group.get("correct_bias") or group.get("bias_correction"):
        return False

    # Nothing identifies the algorithm. That is accepted only of a group that was stripped of its
    # options, which is how a user changes algorithms on purpose.
    if "betas" in group or "foreach" in group:  # As in RAdam's.
        return True
    return "lr" in group and not has_state  # As in a fresh SGD's.


def _telltale_keys(extra_state_keys: set[str], foreign_groups: list[StateDict]) -> list[str]:
    """Returns the keys that best show a user which other optimizer a state dict is from."""
    keys = sorted(extra_state_keys) if extra_state_keys else list(foreign_groups[0])
    uncommon_keys = [key for key in keys if key not in _COMMON_KEYS]
    return uncommon_keys or keys
