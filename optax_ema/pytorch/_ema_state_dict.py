"""Recognizes where a PyTorch library's state dict keeps its EMA and its step count.

Each layout has one `_as_...` function, and `recognize_layout` tries them in turn. Loading and
exporting see only the resulting `EmaLayout`.

A *key* is spelled as in the state dict, such as `"0.ema_model._orig_mod.fc.weight"`. A *name* is
what is left without prefixes and wrappers, such as `"fc.weight"`.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np

from optax_ema._common.dtypes import is_float
from optax_ema._common.messages import short_list
from optax_ema._io.convert import tensors
from optax_ema._io.convert.tensors import Arrays, StateDict, Tensor

_KNOWN_LAYOUTS = (
    "ema-pytorch and DALLE2 (ema_model.*, step), torch-ema and diffusers (shadow_params, "
    "num_updates or optimization_step) and AveragedModel (module.*, n_averaged)"
)
_SHADOW_PARAMS_ORDER = "model.named_parameters()"


@dataclasses.dataclass(frozen=True)
class EmaLayout:
    """Where one state dict keeps each piece of an EMA.

    Attributes:
        ema_tensors: The averaged tensors, by name.
        ema_slots: Where each of them lies, by name: its key in the state dict or, if there is a
            `list_key`, its index in that list.
        list_key: The key of the list of averaged tensors, if they are saved without names.
        count_key: The key of the step count, if there is one.
        counts_only_updates: Whether that count leaves out the steps on which the EMA did not move.
        initted_key: The key of ema-pytorch's `initted` flag, if there is one.
        live_keys: The keys of the live model's tensors by name, if it is saved beside the EMA.
        may_be_power_ema: Whether this may be ema-pytorch's `KarrasEMA`, a power-function EMA.
    """

    ema_tensors: dict[str, Tensor]
    ema_slots: Mapping[str, str | int]
    list_key: str | None = None
    count_key: str | None = None
    counts_only_updates: bool = False
    initted_key: str | None = None
    live_keys: dict[str, str] = dataclasses.field(default_factory=dict)
    may_be_power_ema: bool = False

    @property
    def required_name_order(self) -> str | None:
        """The order that `param_names` must have, in words. None if the tensors have names."""
        return _SHADOW_PARAMS_ORDER if self.list_key else None


def recognize_layout(
    state_dict: StateDict, param_names: list[str] | None, prefix: str | None, *, allow_plain: bool
) -> EmaLayout:
    """Returns the layout of a state dict, or raises an error if it is not a known one.

    Args:
        state_dict: The EMA's state dict, or a trainer's that contains it.
        param_names: The names for tensors that are saved as a list.
        prefix: Only the keys that start with it are looked at.
        allow_plain: Whether to accept averaged weights that come without a step count.
    """
    tensors.check_mapping("state_dict", state_dict)
    if not isinstance(prefix, str | None):
        raise TypeError(
            f'prefix is {prefix!r}. Pass the start of the names, such as "0." or "ema.".'
        )
    keys = _keys_under(prefix, {key: key for key in state_dict})
    if prefix and not keys:
        found = short_list(map(repr, state_dict))
        raise ValueError(f"No name in state_dict starts with prefix={prefix!r}. It has {found}.")

    layout = (
        _as_shadow_params(state_dict, keys, param_names)
        or _as_ema_pytorch(state_dict, keys, needs_count=not allow_plain)
        or _as_averaged_model(state_dict, keys)
    )
    if layout is None and allow_plain:
        layout = _as_plain_weights(state_dict, keys)
    if layout is None:
        found = short_list(map(repr, keys.values()))
        raise ValueError(
            f"state_dict has an unknown layout, with the keys {found}. Known are {_KNOWN_LAYOUTS}. "
            "For a plain state dict, pass step=. For an EMA inside a trainer's, pass prefix=."
        )
    return layout


def _as_shadow_params(
    state_dict: StateDict, keys: dict[str, str], param_names: list[str] | None
) -> EmaLayout | None:
    """Returns the layout of torch-ema or diffusers' `EMAModel`, or None if it is neither.

    Both save a list of tensors without names:

        {"shadow_params": [weight, bias], "num_updates": 7, ...}          # torch-ema
        {"shadow_params": [weight, bias], "optimization_step": 7, ...}    # diffusers
    """
    list_key = keys.get("shadow_params")
    count_key = keys.get("num_updates") or keys.get("optimization_step")
    if list_key is None or count_key is None:
        return None
    shadow_params = state_dict[list_key]
    names = tensors.checked_param_names(len(shadow_params), param_names, _SHADOW_PARAMS_ORDER)
    return EmaLayout(
        ema_tensors=dict(zip(names, shadow_params, strict=True)),
        ema_slots={name: index for index, name in enumerate(names)},
        list_key=list_key,
        count_key=count_key,
    )


def _as_ema_pytorch(
    state_dict: StateDict, keys: dict[str, str], *, needs_count: bool
) -> EmaLayout | None:
    """Returns the layout of ema-pytorch or DALLE2, or None if it is neither.

    Both may save the live model too, which they call the online model:

        {"ema_model.fc.weight": ..., "online_model.fc.weight": ..., "step": 7, "initted": True}
    """
    if needs_count and "step" not in keys:
        return None
    ema_keys = _keys_under("ema_model", keys)
    if not ema_keys:
        return None
    live_keys = _keys_under("online_model", keys)
    initted_key = keys.get("initted")

    # `KarrasEMA` saves the same keys as `EMA`, so it can only be ruled out: it never saves the
    # online model, and its `initted` is a scalar where DALLE2's is a vector.
    may_be_karras = False
    if not live_keys and initted_key is not None:
        may_be_karras = np.shape(state_dict[initted_key]) == ()

    return EmaLayout(
        ema_tensors=_tensors_at(ema_keys, state_dict),
        ema_slots=ema_keys,
        count_key=keys.get("step"),
        initted_key=initted_key,
        live_keys=live_keys,
        may_be_power_ema=may_be_karras,
    )


def _as_averaged_model(state_dict: StateDict, keys: dict[str, str]) -> EmaLayout | None:
    """Returns the layout of torch's `swa_utils.AveragedModel`, or None if it is not that.

    Its `module.` is cleaned away like a wrapper's, so every name but the count's is a tensor's:

        {"module.fc.weight": ..., "module.fc.bias": ..., "n_averaged": 7}
    """
    if "n_averaged" not in keys:
        return None
    ema_keys = {name: key for name, key in keys.items() if name != "n_averaged"}
    return EmaLayout(
        ema_tensors=_tensors_at(ema_keys, state_dict),
        ema_slots=ema_keys,
        count_key=keys["n_averaged"],
        counts_only_updates=True,
    )


def _as_plain_weights(state_dict: StateDict, keys: dict[str, str]) -> EmaLayout | None:
    """Returns the layout of a model's own state dict, or None if it holds no tensor.

    timm's `ModelEmaV3` and I-JEPA's target encoder are saved so, without a count:

        {"fc.weight": ..., "fc.bias": ...}
    """
    ema_keys = {name: key for name, key in keys.items() if hasattr(state_dict[key], "shape")}
    if not ema_keys:
        return None
    return EmaLayout(ema_tensors=_tensors_at(ema_keys, state_dict), ema_slots=ema_keys)


def _tensors_at(keys: dict[str, str], state_dict: StateDict) -> dict[str, Tensor]:
    return {name: state_dict[key] for name, key in keys.items()}


def _keys_under(prefix: str | None, keys: dict[str, str]) -> dict[str, str]:
    """Returns the items of `{name: key}` whose names start with `prefix`, under shortened names.

    With the prefix "ema", `{"ema.module.w": key1, "model.w": key2}` becomes `{"w": key1}`. Without
    a prefix, all the items stay, and their names are only cleaned.
    """
    dotted_prefix = f"{prefix.rstrip('.')}." if prefix else ""
    short_names = []
    matching_keys = []
    for name, key in keys.items():
        short_name = _remove_prefix(str(name), dotted_prefix)
        if short_name is not None:
            short_names.append(short_name)
            matching_keys.append(key)
    return dict(zip(tensors.clean_names(short_names), matching_keys, strict=True))


def _remove_prefix(name: str, prefix: str) -> str | None:
    """Returns the rest of `name` after `prefix`, or None if it does not start with that."""
    clean_prefix = tensors.clean_name(prefix)
    # Both are compared clean, so that "ema." matches "module.ema.w". But of a prefix such as
    # "module.", cleaning leaves nothing, and then only the names as saved can tell.
    if clean_prefix:
        name = tensors.clean_name(name)
        prefix = clean_prefix
    if not name.startswith(prefix):
        return None
    return name.removeprefix(prefix)


def parameter_names(arrays: Arrays, param_names: list[str] | None) -> list[str]:
    """Returns the names in `arrays` that are parameters, and so must be transferred.

    The others are buffers, which `convert` may leave out. Without the user's `param_names`, only
    BatchNorm's statistics and arrays that hold no floats are taken for buffers.
    """
    if param_names is None:
        floats = [name for name, array in arrays.items() if is_float(array)]
        return [name for name in floats if not name.endswith(tensors.STATISTICS)]
    names = tensors.clean_names(param_names)
    unknown = [name for name in names if name not in arrays]
    if unknown:
        raise ValueError(f"param_names has {unknown}, which the checkpoint lacks. Check the names.")
    return names
