"""Where each PyTorch library keeps its average and its counter."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from optax_ema.pytorch import _tensors

_KNOWN = (
    "ema-pytorch and DALLE2 (ema_model.*, step, initted), torch-ema (shadow_params, num_updates), "
    "diffusers' EMAModel (shadow_params, optimization_step) and swa_utils.AveragedModel "
    "(module.*, n_averaged)"
)


class Layout(NamedTuple):
    """A checkpoint's contents, by clean name."""

    places: dict[str, Any]  # A key of the state dict or, if `listed`, an index in `shadow_params`.
    averages: dict[str, Any]
    live: _tensors.Arrays  # The online model, where the checkpoint has it.
    counter: str
    initted: str | None
    listed: bool


def recognise(state_dict: Mapping[str, Any], param_names: Iterable[str] | None) -> Layout:
    _tensors.check_mapping("state_dict", state_dict)
    keys = dict(zip(_tensors.clean_all(state_dict), state_dict, strict=True))

    def under(prefix: str) -> dict[str, str]:
        inner = {n.removeprefix(prefix): key for n, key in keys.items() if n.startswith(prefix)}
        return dict(zip(_tensors.clean_all(inner), inner.values(), strict=True))

    def values(places: dict[str, str]) -> dict[str, Any]:
        return {name: state_dict[key] for name, key in places.items()}

    for counter in ("num_updates", "optimization_step"):
        if counter in keys and "shadow_params" in keys:
            shadows = state_dict["shadow_params"]
            names = _tensors.names_for(len(shadows), param_names, "model.named_parameters()")
            indices = {name: index for index, name in enumerate(names)}
            return Layout(indices, dict(zip(names, shadows, strict=True)), {}, counter, None, True)
    if "step" in keys and (places := under("ema_model.")):
        live = _tensors.named_arrays("state_dict", values(under("online_model.")))
        return Layout(places, values(places), live, keys["step"], keys.get("initted"), False)
    if "n_averaged" in keys:
        places = {name: key for name, key in keys.items() if name != "n_averaged"}
        return Layout(places, values(places), {}, keys["n_averaged"], None, False)
    found = list(state_dict)
    raise ValueError(
        f"state_dict has an unknown layout, with the keys {found[:10]}{'...' * (len(found) > 10)}. "
        f"Pass that of an average. The known layouts are {_KNOWN}."
    )
