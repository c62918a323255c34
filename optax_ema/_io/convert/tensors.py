"""State dicts as NumPy arrays under clean names, and back. Torch is imported only for tensors."""

import fnmatch
import glob
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from optax_ema._common.dtypes import BFLOAT16
from optax_ema._common.sharding.gathering import gather_to_host

Arrays: TypeAlias = dict[str, np.ndarray]
# A torch tensor, a NumPy array or a Python number.
Tensor: TypeAlias = Any
StateDict: TypeAlias = Mapping[str, Any]

STATISTICS = ("running_mean", "running_var")
EXTRA_STATE = "_extra_state"  # Any object that a module cares to save.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# Ever wider: the name itself, with any numbers, by its first two keys, by its last, and anything.
_PATTERNS = [("^$", ""), (r"\d+", "*"), (r"(\.[^.]*\.).*", r"\1*"), (r"^.*\.", "*."), (".+", "*")]


class UnreadableError(TypeError):
    pass


def check_mapping(name: str, value: object) -> None:
    if not isinstance(value, Mapping):
        raise TypeError(
            f"{name} is a {type(value).__name__}. Pass a state dict, from .state_dict() or from "
            "torch.load(path, weights_only=True)."
        )


def is_tensor(value: Tensor) -> bool:
    return hasattr(value, "detach") and hasattr(value, "dtype")


def to_numpy(value: Tensor) -> np.ndarray:
    """A read-only view: tied weights still share memory, and `convert` cannot change its input."""
    if is_tensor(value):
        import torch

        if value.dtype == torch.bfloat16:
            value = value.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
        else:
            value = value.numpy(force=True)
    elif isinstance(value, jax.Array):
        value = gather_to_host(value)
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view


def to_number(value: Tensor) -> Any:
    return to_numpy(value).item()


def to_tensor(value: Tensor) -> Tensor:
    import torch

    array = np.asarray(value)
    return torch.from_numpy(
        array.astype(np.float32 if array.dtype == BFLOAT16 else array.dtype, "C")
    )


def copy_like(value: Tensor, template: Tensor) -> Tensor:
    """A copy of `value` as the kind of thing that `template` is: a tensor, an array or a number."""
    if is_tensor(template):
        return to_tensor(value).to(template).reshape(template.shape)
    if isinstance(template, np.ndarray):
        return np.array(value, template.dtype).reshape(template.shape)
    return type(template)(value)


def clean_name(name: str) -> str:
    """A name without what DataParallel, torch.compile, FSDP and checkpointing add to it."""
    *parents, leaf = str(name).split(".")
    parents = [part for part in parents if part not in _WRAPPERS]
    while parents[:1] == ["module"]:
        del parents[0]
    return ".".join([*parents, leaf])


def clean_names(names: Iterable[str]) -> list[str]:
    seen: dict[str, str] = {}
    for name in names:
        if clean_name(name) in seen:
            raise ValueError(
                f"The names {seen[clean_name(name)]!r} and {name!r} both stand for {clean_name(name)!r}. "
                "Give each parameter one name."
            )
        seen[clean_name(name)] = name
    return list(seen)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, clean_name(pattern)) for pattern in patterns)


def patterns_for(names: Sequence[str], others: Sequence[str] = ()) -> str:
    """A list to paste, of the narrowest shell patterns that are short and match no `others`."""
    found = (sorted({re.sub(*form, glob.escape(name)) for name in names}) for form in _PATTERNS)
    texts = [
        json.dumps(p, ensure_ascii=False) for p in found if not any(matches(n, p) for n in others)
    ]
    return next((text for text in texts if len(text) < 100), min(texts, key=len))


def to_array(name: str, value: Tensor) -> np.ndarray:
    """`to_numpy`, for a value that may be anything."""
    try:
        if (array := to_numpy(value)).dtype.kind not in "OSU":
            return array
    except (RuntimeError, TypeError, ValueError):
        pass
    raise UnreadableError(
        f"{name!r} is a {type(value).__name__} of {getattr(value, 'dtype', 'no dtype')}, which "
        "NumPy cannot hold. Make it a plain tensor first: with .full_tensor() if it is sharded, "
        ".dequantize() if it is quantised, or .float() and its scale if it is float8."
    )


def arrays_and_faults(name: str, state_dict: StateDict | None) -> tuple[Arrays, list[str]]:
    """The arrays by clean name, and what is wrong with the values that are left out."""
    state_dict = {} if state_dict is None else state_dict
    check_mapping(name, state_dict)
    arrays, faults = {}, []
    for key, value in zip(clean_names(state_dict), state_dict.values(), strict=True):
        try:
            arrays[key] = to_array(key, value)
        except UnreadableError as error:
            faults += [str(error)] * (not key.endswith(EXTRA_STATE))
    return arrays, faults


def named_arrays(name: str, state_dict: StateDict | None) -> Arrays:
    arrays, faults = arrays_and_faults(name, state_dict)
    if faults:
        raise UnreadableError(f"In {name}, {faults[0]}")
    return arrays


def names_for(count: int, param_names: Iterable[str] | None, order: str) -> list[str]:
    """The names of a checkpoint's `count` nameless parameters."""
    if param_names is None:
        raise ValueError(f"The checkpoint has no names. Pass param_names, in the order of {order}.")
    names = clean_names(param_names)
    if len(names) != count:
        odd = f"{names[count:]} are left over" if names[count:] else f"it ends with {names[-1:]}"
        raise ValueError(
            f"param_names has {len(names)} names for {count} parameters: {odd}. List them in the "
            f"order of {order}, frozen ones too, and a tied weight once."
        )
    return names
