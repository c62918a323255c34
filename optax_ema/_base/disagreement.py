"""Noticing, while a step is traced, that its state was made by another transformation."""

import warnings
from collections.abc import Mapping

import jax
import numpy as np

from optax_ema._base.dtypes import is_float, storage_dtype
from optax_ema._base.trees import MIGRATE, Leaves, contents
from optax_ema._base.types import Leaf, OptState, Path

_REMEDY = f"If the run has changed, {MIGRATE}."


def error(fault: str) -> ValueError:
    return ValueError(f"{fault} {_REMEDY}")


def warn(fault: str) -> None:
    warnings.warn(f"{fault} {_REMEDY}", stacklevel=3)


def check_class(state: OptState, fields: tuple[str, ...], needed_by: str) -> None:
    if not all(hasattr(state, field) for field in fields):
        raise error(f"The state is not one of {needed_by}: it holds {contents(state)}.")


def check_dtypes(stored: Leaves, params: Mapping[Path, Leaf], state_dtype: np.dtype | None) -> None:
    checked = set()
    for path, leaf in stored.items():
        param = params.get(path)
        # A Python number has no dtype of its own to go by.
        typed = hasattr(param, "dtype") and not getattr(param, "weak_type", False)
        model = param if typed else leaf
        dtypes = getattr(leaf, "dtype", None), getattr(model, "dtype", None)
        if dtypes in checked or dtypes[0] is None:
            continue
        checked.add(dtypes)
        if is_float(leaf) and is_float(model):
            wanted = storage_dtype(model, state_dtype)
            if jax.dtypes.canonicalize_dtype(leaf.dtype) != wanted:
                warn(
                    f"The state is {leaf.dtype} at {stored.show(path)}, and stays so, but "
                    f"state_dtype={state_dtype} asks for {wanted}."
                )
