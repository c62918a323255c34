"""Where each PyTorch library keeps its average and its counter."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from optax_ema._common.messages import short_list
from optax_ema._io.convert import tensors
from optax_ema._io.convert.tensors import StateDict, Tensor

_KNOWN = (
    "ema-pytorch and DALLE2 (ema_model.*, step, initted), torch-ema (shadow_params, num_updates), "
    "diffusers' EMAModel (shadow_params, optimization_step) and swa_utils.AveragedModel "
    "(module.*, n_averaged)"
)

_ORDER = "model.named_parameters()"


class Layout(NamedTuple):
    """A checkpoint's contents by clean name, and the keys of the state dict that hold the rest."""

    places: dict[str, str] | dict[str, int]  # Keys of the state dict, or indices in the list.
    averages: dict[str, Tensor]
    counter: str | None = None
    list_key: str | None = None
    initted: str | None = None
    online: dict[str, str] | None = None  # The keys of the live model, if the checkpoint has it.
    may_be_karras: bool = False
    counts_updates: bool = False  # And not calls.

    @property
    def order(self) -> str | None:
        """The order that `param_names` must have, if the averages have no names."""
        return _ORDER if self.list_key else None


def recognise(
    state_dict: StateDict, param_names: Iterable[str] | None, prefix: str | None, plain: bool
) -> Layout:
    """If `plain`, what has no known layout is a model's own state dict, of averaged weights."""
    tensors.check_mapping("state_dict", state_dict)
    keys = _under(prefix, {key: key for key in state_dict})
    if prefix and not keys:
        found = short_list(map(repr, state_dict))
        raise ValueError(f"No name in state_dict starts with prefix={prefix!r}. It has {found}.")

    def values(places: dict[str, str]) -> dict[str, Tensor]:
        return {name: state_dict[key] for name, key in places.items()}

    for counter in ("num_updates", "optimization_step"):
        if counter in keys and "shadow_params" in keys:
            shadows = state_dict[keys["shadow_params"]]
            names = tensors.names_for(len(shadows), param_names, _ORDER)
            indices = {name: index for index, name in enumerate(names)}
            return Layout(
                indices,
                dict(zip(names, shadows, strict=True)),
                keys[counter],
                keys["shadow_params"],
            )
    if ("step" in keys or plain) and (places := _under("ema_model", keys)):
        online, initted = _under("online_model", keys), keys.get("initted")
        # KarrasEMA never saves the online model. DALLE2's `initted` is a vector.
        karras = not online and initted is not None and not np.shape(state_dict[initted])
        return Layout(places, values(places), keys.get("step"), None, initted, online, karras)
    if "n_averaged" in keys:
        places = {name: key for name, key in keys.items() if name != "n_averaged"}
        return Layout(places, values(places), keys["n_averaged"], counts_updates=True)
    if plain and any(hasattr(value, "shape") for value in values(keys).values()):
        places = {name: key for name, key in keys.items() if hasattr(state_dict[key], "shape")}
        return Layout(places, values(places))
    raise ValueError(
        f"state_dict has an unknown layout, with the keys {short_list(map(repr, keys.values()))}. The "
        f"known ones are {_KNOWN}. For a model's plain state dict, pass step=. For an average "
        "inside a trainer's, pass prefix=."
    )


def _under(prefix: str | None, keys: dict[str, str]) -> dict[str, str]:
    """The keys whose names start with `prefix`, by the clean rest of their names."""
    if not isinstance(prefix, str | None):
        raise TypeError(
            f'prefix is {prefix!r}. Pass the start of the names, such as "0." or "ema.".'
        )
    given = f"{prefix.rstrip('.')}." if prefix else ""
    # With a prefix such as "module.", which cleaning removes, only the names as saved can tell.
    spell = tensors.clean_name if tensors.clean_name(given) else str
    start = spell(given)
    spelled = ((spell(name), key) for name, key in keys.items())
    inner = [(name.removeprefix(start), key) for name, key in spelled if name.startswith(start)]
    return dict(
        zip(tensors.clean_names(name for name, _ in inner), (key for _, key in inner), strict=True)
    )
