"""Reads state dicts as NumPy arrays under clean names, and turns arrays back into torch tensors.

A *clean* name lacks the parts that torch's wrappers add, such as the `module.` of DataParallel.
Torch is imported only when a torch tensor is read or made, so NumPy state dicts work without it.
"""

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

STATISTICS = ("running_mean", "running_var")  # The endings of the names of batch statistics.
EXTRA_STATE = "_extra_state"  # The name under which a torch module may save any object.

# What torch.compile, activation checkpointing and FSDP insert anywhere in a name.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# Arguments of `re.sub` that turn a name such as `model.h.0.fc.bias` into ever wider glob patterns.
_GENERALIZATIONS = (
    ("^$", ""),  # model.h.0.fc.bias
    (r"\d+", "*"),  # model.h.*.fc.bias
    (r"(\.[^.]*\.).*", r"\1*"),  # model.h.*
    (r"^.*\.", "*."),  # *.bias
    (".+", "*"),  # *
)
_MAX_PATTERNS_LENGTH = 100  # In characters, so that an error message stays short.


class UnreadableError(TypeError):
    """A value in a state dict cannot be read as a NumPy array."""


# Single values.


def is_tensor(value: Tensor) -> bool:
    """Returns whether `value` is a torch tensor, without importing torch."""
    return hasattr(value, "detach") and hasattr(value, "dtype")


def to_numpy(value: Tensor) -> np.ndarray:
    """Returns a torch tensor, a JAX array or a number as a read-only NumPy array.

    It is a view where it can be, so tied weights still share memory. It is read-only so that a
    user's `convert` cannot change its input.
    """
    if is_tensor(value):
        value = _torch_to_numpy(value)
    elif isinstance(value, jax.Array):
        value = gather_to_host(value)
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view


def _torch_to_numpy(tensor: Tensor) -> np.ndarray:
    import torch

    if tensor.dtype == torch.bfloat16:
        # Torch does not know NumPy's bfloat16, so the bits cross over as integers.
        bits = tensor.detach().view(torch.int16).numpy(force=True)
        return bits.view(BFLOAT16)
    return tensor.numpy(force=True)


def to_array(name: str, value: Tensor) -> np.ndarray:
    """Returns `to_numpy(value)`, or raises an `UnreadableError` if that gives no numeric array."""
    try:
        array = to_numpy(value)
        if array.dtype.kind not in "OSU":  # Objects, bytes and text.
            return array
    except (RuntimeError, TypeError, ValueError):
        pass
    raise UnreadableError(
        f"{name!r} is a {type(value).__name__} of {getattr(value, 'dtype', 'no dtype')}, which "
        "NumPy cannot hold. Make it a plain tensor first: with .full_tensor() if it is sharded, "
        ".dequantize() if it is quantized, or .float() and its scale if it is float8."
    )


def to_number(value: Tensor) -> Any:
    """Returns a tensor or an array of one element as a Python number."""
    return to_numpy(value).item()


def to_tensor(value: Tensor) -> Tensor:
    """Returns a copy of `value` as a torch tensor. NumPy's bfloat16 becomes float32."""
    import torch

    array = np.asarray(value)
    dtype = np.float32 if array.dtype == BFLOAT16 else array.dtype
    return torch.from_numpy(array.astype(dtype, order="C"))


def copy_like(value: Tensor, template: Tensor) -> Tensor:
    """Returns a copy of `value` with the type, dtype, shape and device of `template`."""
    if is_tensor(template):
        return to_tensor(value).to(template).reshape(template.shape)
    if isinstance(template, np.ndarray):
        return np.array(value, template.dtype).reshape(template.shape)
    return type(template)(value)


# Names.


def clean_name(name: str) -> str:
    """Returns a name without what DataParallel, torch.compile, FSDP and checkpointing add to it.

    For `module._orig_mod.fc.weight`, that is `fc.weight`.
    """
    *parents, last = str(name).split(".")
    parents = [part for part in parents if part not in _WRAPPERS]
    while parents and parents[0] == "module":
        del parents[0]
    return ".".join([*parents, last])


def clean_names(names: Iterable[str]) -> list[str]:
    """Returns the clean names in order, or raises an error if two are the same."""
    originals: dict[str, str] = {}
    for name in names:
        clean = clean_name(name)
        if clean in originals:
            raise ValueError(
                f"The names {originals[clean]!r} and {name!r} both stand for {clean!r}. "
                "Give each parameter one name."
            )
        originals[clean] = name
    return list(originals)


def checked_param_names(count: int, param_names: Iterable[str] | None, order: str) -> list[str]:
    """Returns the clean `param_names` for a checkpoint that has no names, after checking them.

    Args:
        count: The number of parameters in the checkpoint.
        param_names: The names that the user has passed, if any.
        order: A description of the order that they must be in, for error messages.
    """
    if param_names is None:
        raise ValueError(f"The checkpoint has no names. Pass param_names, in the order of {order}.")
    names = clean_names(param_names)
    if len(names) == count:
        return names
    extra = names[count:]
    fault = f"{extra} are left over" if extra else f"it ends with {names[-1:]}"
    raise ValueError(
        f"param_names has {len(names)} names for {count} parameters: {fault}. List them in the "
        f"order of {order}, frozen ones too, and a tied weight once."
    )


def matches_any_glob(name: str, patterns: Iterable[str]) -> bool:
    """Returns whether a clean name matches any of the glob patterns, which are cleaned too."""
    return any(fnmatch.fnmatchcase(name, clean_name(pattern)) for pattern in patterns)


def patterns_for(names: Sequence[str], others: Sequence[str] = ()) -> str:
    """Returns a list of glob patterns as text, which a user can paste from an error message.

    The patterns match all of `names` and none of `others`. They are the most specific ones whose
    text is short, or else those with the shortest text.
    """
    texts = []
    for regex, replacement in _GENERALIZATIONS:
        patterns = sorted({re.sub(regex, replacement, glob.escape(name)) for name in names})
        if not any(matches_any_glob(other, patterns) for other in others):
            texts.append(json.dumps(patterns, ensure_ascii=False))
    for text in texts:
        if len(text) < _MAX_PATTERNS_LENGTH:
            return text
    return min(texts, key=len)


# Whole state dicts. In each function, `name` is that of the user's argument, for error messages.


def check_mapping(name: str, value: object) -> None:
    """Raises an error if the argument called `name` is not a mapping, as a state dict is."""
    if not isinstance(value, Mapping):
        raise TypeError(
            f"{name} is a {type(value).__name__}. Pass a state dict, from .state_dict() or from "
            "torch.load(path, weights_only=True)."
        )


def arrays_and_faults(name: str, state_dict: StateDict | None) -> tuple[Arrays, list[str]]:
    """Returns the readable values by clean name, and an error message for each unreadable one.

    A module's extra state may be any object, so it gets no message if it is unreadable.
    """
    if state_dict is None:
        return {}, []
    check_mapping(name, state_dict)
    arrays = {}
    faults = []
    for key, value in zip(clean_names(state_dict), state_dict.values(), strict=True):
        try:
            arrays[key] = to_array(key, value)
        except UnreadableError as error:
            if not key.endswith(EXTRA_STATE):
                faults.append(str(error))
    return arrays, faults


def named_arrays(name: str, state_dict: StateDict | None) -> Arrays:
    """Returns the values by clean name as NumPy arrays, or raises an error if one is unreadable."""
    arrays, faults = arrays_and_faults(name, state_dict)
    if faults:
        raise UnreadableError(f"In {name}, {faults[0]}")
    return arrays
