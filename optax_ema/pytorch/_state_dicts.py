"""The state dicts of torch's Adam and NAdam."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from optax_ema.pytorch import _tensors
from optax_ema.pytorch._tensors import StateDict

MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}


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
    for group in state_dict["param_groups"]:
        if group.get("amsgrad") or any("max_exp_avg_sq" in entry for entry in found.values()):
            raise ValueError(f"state_dict has amsgrad=True, which is another algorithm. {remedy}")
        # A state tells most optimizers apart. Without one, or for RAdam, only the groups can.
        is_unclear = "lr" in group if not found else "foreach" in group
        if is_unclear and algorithm.option not in group:
            raise ValueError(
                f"state_dict is another optimizer's, with the options {list(group)}. {remedy}"
            )
    return found


def index(state_dict: StateDict, param_names: Iterable[str] | None) -> dict[str, Hashable]:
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
    own = None
    if all("param_names" in group for group in groups):
        own = [name for group in groups for name in group["param_names"]]
    elif all(isinstance(key, str) for key in keys):
        own = keys  # torch.distributed.checkpoint keys the state by name.
    given = own if param_names is None else param_names
    names = _tensors.names_for(len(keys), given, "the optimizer's param_groups")
    places = {_tensors.clean(name): place for place, name in enumerate(own or ())}
    if moved := [name for place, name in enumerate(names) if places.get(name, place) != place]:
        raise ValueError(
            f"param_names has {moved[:10]} in other places than the checkpoint's own names. Leave "
            "param_names out."
        )
    return dict(zip(names, keys, strict=True))
