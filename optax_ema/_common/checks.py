"""Checks of what a user passes. Each says how to mend it, and a number comes back clean.

A concrete value, whatever its type, comes back as a Python number, so that `1 - value` is taken in
float64. A traced value comes back as an array and has no range to check.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._common.dtypes import dtype_of, is_float
from optax_ema._common.messages import with_migrate_advice
from optax_ema._common.trees import Leaves, describe_contents, is_array, is_numeric
from optax_ema._common.types import (
    Count,
    Leaf,
    OptState,
    Params,
    Path,
    PyTree,
    Scalar,
    Schedule,
    Unchecked,
)

MAX_COUNT = 2**31 - 1


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def real_scalar(name: str, value: Unchecked) -> Unchecked:
    """Refuses all but a single real number."""
    _refuse_model(name, value)
    if callable(value):
        raise TypeError(
            f"{name} is a function, but it takes no schedule. Pass a real number. To schedule an "
            "argument of a transformation, wrap what makes it in optax.inject_hyperparams."
        )
    dtype = getattr(value, "dtype", type(value))
    known = isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
    if not (known and (jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer))):
        raise TypeError(f"{name} is {value!r}, a {type(value).__name__}. Pass a real number.")
    if np.ndim(value):
        raise ValueError(
            f"{name} has shape {np.shape(value)}. Pass a single number, and use jax.vmap for "
            "a sweep."
        )
    return value


def check_schedule(name: str, schedule: Unchecked) -> None:
    """Raises an error for a callable that is no schedule: a model, or what makes a schedule."""
    _refuse_model(name, schedule)
    # The schedules of this library and of Optax are objects or inner functions.
    if isinstance(schedule, functools.partial) and not schedule.args:
        schedule = schedule.func
    is_top_level = inspect.isfunction(schedule) and "<locals>" not in schedule.__qualname__
    if is_top_level and str(schedule.__module__).partition(".")[0] in ("optax", "optax_ema"):
        raise TypeError(
            f"{name} is the function {schedule.__name__} itself, which is no schedule. Call it "
            f"first, as in {schedule.__name__}(...)."
        )


def _refuse_model(name: str, value: Unchecked) -> None:
    """PyTorch's optimizers and EMAs take the model or its parameters as their first argument."""
    if is_numeric(value):
        return
    is_module = hasattr(value, "train") or hasattr(value, "apply")  # Of NNX, torch or Linen.
    is_parameters = isinstance(value, Mapping | Iterator)
    # An Equinox model is a callable tree of arrays.
    leaves = jax.tree.leaves(value) if callable(value) or isinstance(value, list) else []
    has_matrices = any(getattr(leaf, "ndim", 0) > 1 for leaf in leaves)
    if is_module or is_parameters or has_matrices:
        raise TypeError(
            f"{name} is a {type(value).__name__}, which looks like a model or its parameters. "
            "Unlike in PyTorch, a transformation is made without them. Leave that argument out, "
            "and give them to tx.init(params) or nnx.Optimizer(model, tx, wrt=nnx.Param)."
        )


def full_precision(name: str, value: Unchecked) -> Unchecked:
    """Refuses a decay or a beta that has already been rounded to half precision."""
    dtype = getattr(real_scalar(name, value), "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        raise ValueError(
            f"{name} arrived as {dtype}, where 0.9999 rounds to 1. Pass a Python float, or "
            "hyperparam_dtype=jnp.float32 to optax.inject_hyperparams."
        )
    return value


def in_range(name: str, value: Unchecked, holds: Callable[[float], bool], wanted: str) -> Scalar:
    if is_traced(real_scalar(name, value)):
        return value.astype(float)
    # np.float32(0.999) prints as the 0.999 that was typed, which `float` would not give back.
    number = float(str(value) if isinstance(value, np.float32) else value)
    if not holds(number):
        raise ValueError(f"{name}={value} is out of range. Pass {wanted}.")
    return number


def non_negative(name: str, value: Unchecked) -> Scalar:
    return in_range(name, value, lambda x: x >= 0, "a number >= 0")


def positive(name: str, value: Unchecked) -> Scalar:
    return in_range(name, value, lambda x: x > 0, "a number > 0")


def finite(name: str, value: Unchecked) -> Scalar:
    return in_range(name, value, lambda x: 0 <= x < math.inf, "a finite number >= 0")


def beta(name: str, value: Unchecked) -> Scalar:
    return in_range(name, full_precision(name, value), lambda x: 0 <= x < 1, "a number in [0, 1)")


def fraction(name: str, value: Unchecked) -> Scalar:
    return in_range(name, full_precision(name, value), lambda x: 0 <= x <= 1, "a number in [0, 1]")


def whole_number(name: str, value: Unchecked, least: int, most: float = MAX_COUNT) -> Count:
    """A number of steps. `1e5` counts as whole."""
    if is_traced(real_scalar(name, value)):
        return value.astype(jnp.int32)
    wanted = f"a whole number >= {least}" + (f" and <= {most}" if value > most else "")
    return int(in_range(name, value, lambda x: least <= x <= most and x.is_integer(), wanted))


def boolean(name: str, value: Unchecked) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}. Pass True or False.")
    return bool(value)


def as_schedule(name: str, value: Unchecked) -> Schedule:
    """A learning rate or a weight decay, constant or scheduled, as a function of the count."""
    if callable(value):
        check_schedule(name, value)
        return lambda count: real_scalar(f"the value of the {name} schedule", value(count))
    constant = finite(name, value)
    return lambda count: constant


def require_params(params: Params, needed_by: str) -> None:
    if params is None:
        raise ValueError(
            f"params is None, but {needed_by} needs the parameters. "
            "Call tx.update(updates, state, params)."
        )


def glob_patterns(name: str, value: Unchecked) -> tuple[str, ...]:
    """One shell pattern, or several."""
    listed = (
        tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    )
    if not all(isinstance(pattern, str) for pattern in listed):
        raise TypeError(f'{name} is {value!r}. Pass a shell pattern such as "*/bias", or a list.')
    return listed


def check_no_float8_updates(updates: Leaves, params: Mapping[Path, Leaf]) -> None:
    for path, param in params.items():
        update: Leaf = updates.get(path)
        is_float8 = is_array(update) and update.dtype.itemsize == 1 and is_float(update)
        if is_float8 and is_numeric(param) and dtype_of(param).itemsize > 1:
            raise ValueError(
                f"The gradient at {updates.quoted_name(path)} is {update.dtype} and its parameter "
                f"{dtype_of(param)}. An update keeps its gradient's dtype, which cannot hold such "
                "a parameter's steps. Cast the gradients up to the parameters' dtype first."
            )


def check_state_class(
    state: OptState, params: Params, fields: tuple[str, ...], needed_by: str
) -> None:
    """Raises an error unless the `state` argument of an `update` has these fields."""

    def has_fields(node: PyTree) -> bool:
        return all(hasattr(node, field) for field in fields)

    if has_fields(state):
        return
    if any(map(has_fields, jax.tree.leaves(params, is_leaf=has_fields))):
        raise TypeError(
            f"params holds the state of {needed_by}, so the arguments are in the wrong order. "
            "Call tx.update(updates, state, params)."
        )
    fault = f"The state is not one of {needed_by}: it holds {describe_contents(state)}."
    raise ValueError(with_migrate_advice(fault))


def check_numeric(leaves: Leaves, paths: Iterable[Path]) -> None:
    for path in paths:
        if not is_numeric(leaves[path]):
            raise TypeError(
                f"params holds {leaves[path]!r} at {leaves.quoted_name(path)}, which is not an array. "
                "Pass the arrays alone, as nnx.state(model) or eqx.filter(model, eqx.is_array) "
                "gives them."
            )
