"""Checks of what a user passes. Each error names the cause, and then the remedy.

There are two sections:

1. Checks of options, such as `b1` or `update_every`, which run when a transformation is made. Each
   takes the option's name, for the message, and its value. Most return the value to use from then
   on, as in `b1 = checks.beta("b1", b1)`.
2. Checks of the arguments of `init` and `update`, which return nothing.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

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

# The largest step count, which is stored as an int32.
MAX_COUNT = 2**31 - 1


def is_traced(value: object) -> bool:
    """Returns whether a value is a JAX tracer, whose numbers are unknown, as under `jit`."""
    return isinstance(value, jax.core.Tracer)


# --------------------------------------------------------------------------------------------------
# 1. Checks of options
# --------------------------------------------------------------------------------------------------


def in_range(name: str, value: Unchecked, holds: Callable[[float], bool], wanted: str) -> Scalar:
    """Returns a numeric option as a float, and raises an error if it is out of range.

    A concrete value of any type becomes a Python float, so that `1 - value` is computed in float64.
    A traced value, as under `optax.inject_hyperparams`, stays an array. Its range is not checked.

    Args:
        name: The option's name.
        value: What the user passed for it.
        holds: Returns whether a number is in range.
        wanted: The range in words, to follow "Pass" in the message: "a number >= 0".
    """
    _check_real_scalar(name, value)
    if is_traced(value):
        return value.astype(float)
    # float(np.float32(0.999)) is 0.99900001..., but its text is the 0.999 that the user typed.
    number = float(str(value)) if isinstance(value, np.float32) else float(value)
    if not holds(number):
        raise ValueError(f"{name}={value} is out of range. Pass {wanted}.")
    return number


def non_negative(name: str, value: Unchecked) -> Scalar:
    """Returns an option that must be >= 0 as a float. Infinity is allowed."""
    return in_range(name, value, lambda x: x >= 0, "a number >= 0")


def positive(name: str, value: Unchecked) -> Scalar:
    """Returns an option that must be > 0 as a float. Infinity is allowed."""
    return in_range(name, value, lambda x: x > 0, "a number > 0")


def finite_non_negative(name: str, value: Unchecked) -> Scalar:
    """Returns an option that must be both finite and >= 0 as a float."""
    return in_range(name, value, lambda x: 0 <= x < math.inf, "a finite number >= 0")


def beta(name: str, value: Unchecked) -> Scalar:
    """Returns an option that must be in [0, 1) and in full precision, such as `b1`, as a float."""
    value = full_precision(name, value)
    return in_range(name, value, lambda x: 0 <= x < 1, "a number in [0, 1)")


def fraction(name: str, value: Unchecked) -> Scalar:
    """Returns an option that must be in [0, 1] and in full precision, as a decay is, as a float."""
    value = full_precision(name, value)
    return in_range(name, value, lambda x: 0 <= x <= 1, "a number in [0, 1]")


def whole_number(name: str, value: Unchecked, least: int, most: float = MAX_COUNT) -> Count:
    """Returns an option that must be a whole number in [least, most] as an int.

    A float such as `1e5` counts as whole. A traced value becomes an int32 array, unchecked.
    """
    _check_real_scalar(name, value)
    if is_traced(value):
        return value.astype(jnp.int32)
    wanted = f"a whole number >= {least}"
    if float(value) > most:
        wanted += f" and <= {most}"
    number = in_range(name, value, lambda x: least <= x <= most and x.is_integer(), wanted)
    return int(number)


def full_precision(name: str, value: Unchecked) -> Unchecked:
    """Returns a real scalar unchanged, and raises an error if it is a float of under 32 bits.

    `optax.inject_hyperparams` casts options to the parameters' dtype, which may be bfloat16.
    """
    _check_real_scalar(name, value)
    dtype = getattr(value, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        raise ValueError(
            f"{name} arrived as {dtype}, where 0.9999 rounds to 1. Pass a Python float, or "
            "hyperparam_dtype=jnp.float32 to optax.inject_hyperparams."
        )
    return value


def boolean(name: str, value: Unchecked) -> bool:
    """Returns an option that must be a Python or NumPy bool as a Python bool."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}. Pass True or False.")
    return bool(value)


def glob_patterns(name: str, value: Unchecked) -> tuple[str, ...]:
    """Returns an option that must be one glob pattern, or an iterable of them, as a tuple."""
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    patterns = tuple(value) if is_several else (value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f'{name} is {value!r}. Pass a glob pattern such as "*/bias", or a list.')
    return patterns


def transformation(name: str, value: Unchecked) -> optax.GradientTransformationExtraArgs:
    """Returns an option that must be a transformation, as one that takes extra arguments."""
    if isinstance(value, optax.MultiSteps):  # Its `update` takes them, but does not say so.
        return optax.GradientTransformationExtraArgs(value.init, value.update)
    if not all(callable(getattr(value, method, None)) for method in ("init", "update")):
        raise TypeError(
            f"{name} is {value!r}, which is not a transformation. Pass one, such as "
            "optax.adamw(1e-3)."
        )
    return optax.with_extra_args_support(value)


def as_schedule(name: str, value: Unchecked) -> Schedule:
    """Returns a learning rate or a weight decay, constant or not, as a function of the step count.

    A constant must be finite and >= 0. A schedule's result must be a real scalar, which is checked
    on each call.
    """
    if not callable(value):
        constant = finite_non_negative(name, value)
        return lambda count: constant

    check_schedule(name, value)

    def checked_schedule(count: Count) -> Scalar:
        result = value(count)
        _check_real_scalar(f"the value of the {name} schedule", result)
        return result

    return checked_schedule


def check_schedule(name: str, schedule: Unchecked) -> None:
    """Raises an error if a callable is a model or a factory of schedules, instead of a schedule.

    An example is `optax.cosine_decay_schedule` in the place of `optax.cosine_decay_schedule(...)`.
    """
    _check_not_model(name, schedule)
    function = schedule
    if isinstance(schedule, functools.partial) and not schedule.args:
        function = schedule.func

    # The schedules of Optax and of this library are objects or inner functions. So a top-level
    # function from either is a factory, while a user's own may well be a schedule.
    if not inspect.isfunction(function) or "<locals>" in function.__qualname__:
        return
    package = str(function.__module__).partition(".")[0]
    if package in ("optax", "optax_ema"):
        raise TypeError(
            f"{name} is the function {function.__name__} itself, which is not a schedule. Call it "
            f"first, as in {function.__name__}(...)."
        )


def _check_real_scalar(name: str, value: Unchecked) -> None:
    """Raises an error unless `value` is a single real number, traced or not. A bool is not one."""
    _check_not_model(name, value)
    if callable(value):
        raise TypeError(
            f"{name} is a function, but it takes no schedule. Pass a real number. To schedule an "
            "argument of a transformation, wrap its factory in optax.inject_hyperparams."
        )
    if not _is_real(value):
        raise TypeError(f"{name} is {value!r}, a {type(value).__name__}. Pass a real number.")
    if np.ndim(value) > 0:
        raise ValueError(
            f"{name} has shape {np.shape(value)}. Pass a single number, and use jax.vmap for "
            "a sweep."
        )


def _is_real(value: Unchecked) -> bool:
    """Returns whether `value` is a number or an array whose dtype is an integer or a real float."""
    if not isinstance(value, int | float | np.generic | np.ndarray | jax.Array):
        return False
    dtype = getattr(value, "dtype", type(value))
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)


def _check_not_model(name: str, value: Unchecked) -> None:
    """Raises an error if an option looks like a model or its parameters.

    PyTorch's optimizers and EMAs take those as their first argument, so `ema(model)` is a likely
    mistake.
    """
    if is_numeric(value):
        return
    is_module = hasattr(value, "train") or hasattr(value, "apply")  # Of NNX, torch or Linen.
    is_parameters = isinstance(value, Mapping | Iterator)  # Or torch's `model.parameters()`.
    # An Equinox model is a callable pytree of arrays.
    may_hold_weights = callable(value) or isinstance(value, list)
    leaves = jax.tree.leaves(value) if may_hold_weights else []
    has_matrices = any(getattr(leaf, "ndim", 0) > 1 for leaf in leaves)
    if is_module or is_parameters or has_matrices:
        raise TypeError(
            f"{name} is a {type(value).__name__}, which looks like a model or its parameters. "
            "Unlike in PyTorch, a transformation is made without them. Leave that argument out, "
            "and give them to tx.init(params) or nnx.Optimizer(model, tx, wrt=nnx.Param)."
        )


# --------------------------------------------------------------------------------------------------
# 2. Checks of the arguments of `init` and `update`
# --------------------------------------------------------------------------------------------------


def require_params(params: Params, needed_by: str) -> None:
    """Raises an error if `update` got no parameters. `needed_by` names what needs them."""
    if params is None:
        raise ValueError(
            f"params is None, but {needed_by} needs the parameters. "
            "Call tx.update(updates, state, params)."
        )


def check_state_class(
    state: OptState, params: Params, fields: tuple[str, ...], needed_by: str
) -> None:
    """Raises an error unless the `state` argument of an `update` has all of `fields`.

    Args:
        state: The `state` argument.
        params: The `params` argument. If the state is found in there, the user has swapped the two.
        fields: The attributes by which the transformation's own state is recognized.
        needed_by: The transformation's name, for the message.
    """

    def has_fields(node: PyTree) -> bool:
        return all(hasattr(node, field) for field in fields)

    if has_fields(state):
        return
    nodes_in_params = jax.tree.leaves(params, is_leaf=has_fields)
    if any(has_fields(node) for node in nodes_in_params):
        raise TypeError(
            f"params holds the state of {needed_by}, so the arguments are in the wrong order. "
            "Call tx.update(updates, state, params)."
        )
    fault = f"The state is not one of {needed_by}: it holds {describe_contents(state)}."
    raise ValueError(with_migrate_advice(fault))


def check_numeric(leaves: Leaves, paths: Iterable[Path]) -> None:
    """Raises an error unless the parameter at each of `paths` is an array or a number."""
    for path in paths:
        if not is_numeric(leaves[path]):
            raise TypeError(
                f"params holds {leaves[path]!r} at {leaves.quoted_name(path)}, which is not an "
                "array. Pass the arrays alone, as nnx.state(model) or "
                "eqx.filter(model, eqx.is_array) gives them."
            )


def check_no_float8_updates(updates: Leaves, params: Mapping[Path, Leaf]) -> None:
    """Raises an error if a parameter of more than 8 bits has a float8 gradient."""
    for path, param in params.items():
        update: Leaf = updates.get(path)
        is_float8 = is_array(update) and update.dtype.itemsize == 1 and is_float(update)
        if is_float8 and is_numeric(param) and dtype_of(param).itemsize > 1:
            raise ValueError(
                f"The gradient at {updates.quoted_name(path)} is {update.dtype} and its parameter "
                f"{dtype_of(param)}. An update keeps its gradient's dtype, which is too coarse for "
                "this parameter's steps. Cast the gradients up to the parameters' dtype first."
            )
