"""State dicts as NumPy arrays under clean names, and back. Torch is imported only for tensors."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.experimental import multihost_utils

from optax_ema._precision import BFLOAT16

Arrays: TypeAlias = dict[str, np.ndarray]


def check_mapping(name: str, value: Any) -> None:
    if not isinstance(value, Mapping):
        raise TypeError(
            f"{name} is a {type(value).__name__}. Pass a state dict, from .state_dict() or from "
            "torch.load(path, weights_only=True)."
        )


def is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")


def to_numpy(value: Any) -> np.ndarray:
    """A read-only view: tied weights still share memory, and `convert` cannot change its input."""
    if is_tensor(value):
        import torch

        if value.dtype == torch.bfloat16:
            value = value.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
        else:
            value = value.numpy(force=True)
    elif isinstance(value, jax.Array) and not value.is_fully_addressable:
        value = multihost_utils.process_allgather(value, tiled=True)
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view


def to_tensor(value: Any) -> Any:
    import torch

    array = np.asarray(value)
    return torch.from_numpy(
        array.astype(np.float32 if array.dtype == BFLOAT16 else array.dtype, "C")
    )


def like(value: Any, template: Any) -> Any:
    """A copy of `value` as the kind of thing that `template` is: a tensor, an array or a number."""
    if is_tensor(template):
        return to_tensor(value).to(template).reshape(template.shape)
    if isinstance(template, np.ndarray):
        return np.array(value, template.dtype).reshape(template.shape)
    return type(template)(value)


def clean(name: str) -> str:
    """A name without what DataParallel and torch.compile add to it."""
    *parents, leaf = (part for part in str(name).split(".") if part != "_orig_mod")
    while parents[:1] == ["module"]:
        del parents[0]
    return ".".join([*parents, leaf])


def clean_all(names: Iterable[str]) -> list[str]:
    seen: dict[str, str] = {}
    for name in names:
        if clean(name) in seen:
            raise ValueError(
                f"The names {seen[clean(name)]!r} and {name!r} both stand for {clean(name)!r}. "
                "Give each parameter one name."
            )
        seen[clean(name)] = name
    return list(seen)


def named_arrays(name: str, state_dict: Mapping[str, Any] | None) -> Arrays:
    if state_dict is None:
        return {}
    check_mapping(name, state_dict)
    return dict(zip(clean_all(state_dict), map(to_numpy, state_dict.values()), strict=True))


def names_for(count: int, param_names: Iterable[str] | None, order: str) -> list[str]:
    """The names of a checkpoint's `count` nameless parameters."""
    if param_names is None:
        raise ValueError(f"The checkpoint has no names. Pass param_names, in the order of {order}.")
    names = clean_all(param_names)
    if len(names) != count:
        odd = f"{names[count:]} are left over" if names[count:] else f"it ends with {names[-1:]}"
        raise ValueError(
            f"param_names has {len(names)} names for {count} parameters: {odd}. List them in the "
            f"order of {order}, frozen ones too, and a tied weight once."
        )
    return names


def twins(names: Iterable[str], among: Collection[str], arrays: Arrays) -> dict[str, str]:
    """For each of `names` that is a tied weight in `arrays`, its other name from `among`."""
    return {name: twin for name in names if (twin := _twin(name, among, arrays))}


def _twin(name: str, among: Collection[str], arrays: Arrays) -> str | None:
    if not arrays[name].size:
        return None
    a = arrays[name]
    alike = [n for n in among if n != name and n in arrays and arrays[n].shape == a.shape]
    alike = [n for n in alike if arrays[n].flat[0] == a.flat[0]]
    shared = (n for n in alike if arrays[n].ctypes.data == a.ctypes.data)
    # A copy of a state dict no longer shares memory. Equal values show a tie, unless constant.
    equal = (n for n in alike if np.array_equal(arrays[n], a) and np.any(a != a.flat[0]))
    return next(shared, None) or next(equal, None)
