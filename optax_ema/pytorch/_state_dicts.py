"""The state dicts of torch's Adam and NAdam."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from optax_ema._common.messages import short_list
from optax_ema._io.convert import tensors
from optax_ema._io.convert.tensors import StateDict

MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}
_USUAL = ("params", "param_names", "lr", "initial_lr", "betas", "eps", "weight_decay")
_ORDER = "the optimizer's param_groups, one group after another"


class Algorithm(NamedTuple):
    name: str
    scalars: tuple[str, ...]  # What it stores for each parameter beside the moments.
    option: str  # A key of its groups, which no other optimizer of torch has.


ADAM = Algorithm("Adam", ("step",), "amsgrad")
NADAM = Algorithm("NAdam", ("step", "mu_product"), "momentum_decay")


def entries(
    algorithm: Algorithm, state_dict: StateDict, keys: dict[str, Hashable]
) -> dict[str, StateDict]:
    """The state of each parameter that has one, by name, once it is known to be the algorithm's."""
    remedy = f"Pass that of a torch.optim.{algorithm.name}{' or AdamW' * (algorithm is ADAM)}."
    state, wanted = state_dict["state"], {*algorithm.scalars, *MOMENTS.values()}
    found = {name: state[key] for name, key in keys.items() if state.get(key)}
    for name, entry in found.items():
        if lacking := wanted - entry.keys():
            raise ValueError(f"The state of {name!r} lacks {sorted(lacking)}. {remedy}")
    if algorithm is ADAM and any("mu_product" in entry for entry in found.values()):
        raise ValueError(f"state_dict is a NAdam's, for load_nadam and export_nadam. {remedy}")
    if any(group.get("amsgrad") for group in state_dict["param_groups"]):
        raise ValueError(f"state_dict has amsgrad=True, which is another algorithm. {remedy}")
    extras = sorted({key for entry in found.values() for key in entry.keys() - wanted})
    odd = [group for group in state_dict["param_groups"] if _is_odd(algorithm, group, bool(found))]
    if extras or odd:
        keys = {key: None for key in extras or odd[0] if key not in _USUAL} or odd[0]
        raise ValueError(
            f"state_dict is another optimizer's, with {short_list(map(repr, keys))}. {remedy} To change "
            "algorithms all the same, keep only 'params' and 'param_names' in its groups, and "
            f"{sorted(wanted)} in its state."
        )
    return found


def _is_odd(algorithm: Algorithm, group: StateDict, has_state: bool) -> bool:
    """A state tells most optimizers apart. Without one, or for RAdam, only the groups can."""
    # The older AdamW of transformers, and the fused ones of Apex and DeepSpeed, are Adam too.
    is_adam = algorithm.option in group or group.get("correct_bias") or group.get("bias_correction")
    has_options = "betas" in group or "foreach" in group or ("lr" in group and not has_state)
    return (has_options and not is_adam) or bool(group.get("caution"))


def order_of(state_dict: StateDict) -> str | None:
    """The order that `param_names` must have, unless the state dict has names of its own."""
    return _ORDER if _own_names(state_dict["param_groups"]) is None else None


def _own_names(groups: list[StateDict]) -> list[str] | None:
    if all("param_names" in group for group in groups):
        return [name for group in groups for name in group["param_names"]]
    keys = [key for group in groups for key in group["params"]]
    # torch.distributed.checkpoint keys the state by name.
    return keys if all(isinstance(key, str) for key in keys) else None


def index(state_dict: StateDict, param_names: Iterable[str] | None) -> dict[str, Hashable]:
    """Each parameter's key in the optimizer's state, by name."""
    tensors.check_mapping("state_dict", state_dict)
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
    own = _own_names(groups)
    given = own if param_names is None else param_names
    names = tensors.names_for(len(keys), given, _ORDER)
    places = {tensors.clean_name(name): place for place, name in enumerate(own or ())}
    if moved := [name for place, name in enumerate(names) if places.get(name, place) != place]:
        raise ValueError(
            f"param_names has {moved[:10]} in other places than the checkpoint's own names. Leave "
            "param_names out."
        )
    return dict(zip(names, keys, strict=True))
