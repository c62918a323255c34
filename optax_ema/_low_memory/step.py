"""The `update` of `low_memory`: upcast, run the inner optimizer, and round stochastically."""

import collections
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema._common import storage
from optax_ema._common.checks import check_no_float8_updates, check_state_class
from optax_ema._common.dtypes import compute_dtype, dtype_of, is_float, is_real_float
from optax_ema._common.sharding.placing import sharded_like
from optax_ema._common.storage import ByPath, NewMoment, Noise, StoredLeaves, Stream
from optax_ema._common.trees import Leaves, is_numeric
from optax_ema._common.types import DType, Leaf, Params, Path, PyTree, Updates
from optax_ema._common.variables import value_of
from optax_ema._low_memory import checks
from optax_ema._low_memory.moments import IS_SIGNED_BY_ROLE, LowMemoryOptions, Moments, find_moments
from optax_ema._state.classes import LowMemoryState
from optax_ema._state.inventory import Inventory


def update(
    tx: optax.GradientTransformationExtraArgs,
    options: LowMemoryOptions,
    grads: Updates,
    state: LowMemoryState,
    params: Params,
    extra_args: Mapping[str, object],
) -> tuple[Updates, LowMemoryState]:
    """Runs one step of the inner optimizer `tx` in float32 or wider.

    Returns:
        The updates in the dtypes of the gradients, and the new state in the formats of the old one.
    """
    check_state_class(state, params, LowMemoryState._fields, "low_memory")
    old_state = Inventory(state)
    grad_leaves = Leaves(grads)
    param_leaves = Leaves(params)
    # `params` may be None. A gradient then stands in for its parameter's dtype.
    params_or_grads = {**grad_leaves, **param_leaves}
    moments = find_moments(old_state, options.fields)
    checks.check_tolerates_rounding(old_state, params_or_grads)
    checks.warn_of_other_formats(moments, options)
    check_no_float8_updates(grad_leaves, param_leaves)

    # Upcast, and run the inner optimizer. Reusing the name `inner_state` frees the old float32
    # moments in an eager step.
    low_precision = _only_low_precision(moments)
    inner_state = old_state.tree.rebuild(_read_moments(low_precision, params_or_grads)).inner_state
    try:
        updates, inner_state = tx.update(upcast(grads), inner_state, upcast(params), **extra_args)
    except (TypeError, ValueError):
        # If the trees do not fit the state, raise an error that names the leaf instead.
        checks.check_trees_match_state(moments, grad_leaves, param_leaves)
        raise

    update_leaves = Leaves(updates)
    new_count = optax.safe_increment(state.storage_count)
    new_state = StoredLeaves(LowMemoryState(new_count, inner_state))
    checks.check_nothing_broadcast(moments, new_state, update_leaves, grad_leaves, param_leaves)
    checks.check_not_already_rounded(moments, new_state)

    # Round the results back to the formats that came in.
    seed = storage.seed_for(state.storage_count)
    stored = _restore_dtypes(old_state, moments, new_state)
    stored |= _write_moments(low_precision, new_state, options, seed)
    rounded_updates = _write_updates(update_leaves, grad_leaves, param_leaves, seed)
    return update_leaves.rebuild(rounded_updates), new_state.rebuild(stored)


def upcast(tree: PyTree) -> PyTree:
    """Returns parameters or gradients with their real floats in float32 or wider."""

    def upcast_leaf(leaf: Leaf) -> Leaf:
        value = value_of(leaf)
        return storage.read(value) if _is_real_float_array(value) else value

    return jax.tree.map(upcast_leaf, tree)


def _is_real_float_array(leaf: Leaf) -> bool:
    """Like `is_real_float`, but accepts any leaf. An Equinox model also holds functions."""
    return is_numeric(leaf) and is_real_float(leaf)


def _only_low_precision(moments: Moments) -> Moments:
    return {leaf: moments[leaf] for leaf in moments if storage.is_low_precision(leaf.value)}


def _read_moments(moments: Moments, params: Mapping[Path, Leaf]) -> ByPath:
    """Returns the values of the moments by `tree_path`, in the dtypes that the step computes in.

    That is float32, or float64 for a float64 parameter. A moment that belongs to no single
    parameter, as under `optax.flatten`, gets the widest dtype of any parameter.
    """
    dtypes = {}
    for path, param in params.items():
        if _is_real_float_array(param):
            dtypes[path] = compute_dtype(dtype_of(param))
    widest = max(dtypes.values(), default=np.dtype(np.float32))

    values = {}
    for leaf in moments:
        values[leaf.tree_path] = _read_as(leaf.value, dtypes.get(leaf.path, widest))
    return values


@functools.partial(jax.jit, static_argnames="dtype")  # Leaves of one shape are traced once.
def _read_as(stored: PyTree, dtype: DType) -> jax.Array:
    return storage.read(stored).astype(dtype)


def _restore_dtypes(old_state: Inventory, moments: Moments, new_state: Leaves) -> ByPath:
    """Casts back the moments that are not low-precision, if the inner step changed their dtype.

    Optax turns the moments of an integer parameter into floats, and casts a moment to its
    `mu_dtype`. A state has to keep its dtypes from step to step. The result has only the leaves
    that were cast, by `tree_path`.
    """
    restored = {}
    for leaf in old_state.leaves:
        # The role also covers what `find_moments` leaves out, such as an integer's moments.
        is_any_moment = leaf in moments or leaf.role in IS_SIGNED_BY_ROLE
        if not is_any_moment or storage.is_low_precision(leaf.value):
            continue
        new_value = new_state[leaf.tree_path]
        if dtype_of(new_value) != dtype_of(leaf.value):
            restored[leaf.tree_path] = new_value.astype(dtype_of(leaf.value))
    return restored


def _write_moments(
    moments: Moments, new_state: Leaves, options: LowMemoryOptions, seed: jax.Array
) -> ByPath:
    """Returns the new values of the low-precision moments by `tree_path`, rounded for storage.

    The moments of one parameter are written together, because quantizing a first moment depends on
    the second. Storage may round a tiny `mu` up to 2**-16 of its row's largest. In Adam that is
    safe, since it also raises `nu` to 2**-32 of its row's largest, and the step is mu / sqrt(nu).
    """
    groups = collections.defaultdict(list)
    for leaf in moments:
        groups[leaf.path, np.shape(leaf.value)].append(leaf)

    written = {}
    for (path, shape), group in groups.items():
        new_and_old = [(new_state[leaf.tree_path], leaf.value) for leaf in group]
        are_signed = tuple(moments[leaf] for leaf in group)
        # A field that the user has named may be divided by anything, such as a float32 array that
        # is not in the group, and so is not raised.
        has_named_field = any(leaf.field in options.fields for leaf in group)
        stored = _write_group(
            new_and_old,
            storage.leaf_noise(path, shape, seed),
            are_signed=are_signed,
            may_have_other_divisor=has_named_field,
        )
        for leaf, value in zip(group, stored, strict=True):
            written[leaf.tree_path] = value
    return written


@functools.partial(jax.jit, static_argnames=("are_signed", "may_have_other_divisor"))
def _write_group(
    new_and_old: list[tuple[Leaf, PyTree]],
    noise: Noise,
    *,
    are_signed: tuple[bool, ...],
    may_have_other_divisor: bool,
) -> list[PyTree]:
    """Rounds the moments of one parameter, each with independent noise.

    Args:
        new_and_old: For each moment, its new value, and the stored leaf whose format it gets.
        noise: The parameter's noise for this step.
        are_signed: Whether each moment is signed.
        may_have_other_divisor: Whether the optimizer may divide these moments by an array that is
            not among them. Quantizing then avoids rounding a tiny value far up.
    """
    new_moments: list[NewMoment] = []
    for (value, old), is_signed in zip(new_and_old, are_signed, strict=True):
        # Two streams of one noise are independent. Moments that share a stream, as Adan's signed
        # `m` and `v` do, need different seeds instead.
        stream = Stream.FIRST_MOMENT if is_signed else Stream.SECOND_MOMENT
        earlier_uses = [moment.stream for moment in new_moments].count(stream)
        own_noise = noise
        if earlier_uses > 0:
            own_noise = noise._replace(seed=storage.seed_for(noise.seed, earlier_uses))

        old_array = jax.tree.leaves(old)[0]  # The leaf itself, or the codes of a `Coded`.
        value = sharded_like(storage.read(value), old_array)
        new_moments.append(NewMoment(value, old, own_noise, stream))
    return storage.write_moments(new_moments, may_have_other_divisor=may_have_other_divisor)


def _write_updates(updates: Leaves, grads: Leaves, params: Leaves, seed: jax.Array) -> ByPath:
    """Returns the updates that are floats, each with the dtype and the sharding of its gradient.

    That of an integer or bool parameter becomes zeros of the parameter's own dtype.
    """
    written = {}
    for path, update in updates.items():
        # The updates of `optax.lookahead` have the paths of its parameters, not of the gradients.
        grad: Leaf = grads.get(path, params.get(path))
        param: Leaf = params.get(path, grad)
        if not (is_numeric(grad) and is_numeric(update) and is_float(update)):
            continue

        if not is_float(param):  # An integer or a bool is not trained.
            update = jnp.zeros_like(param)
        elif is_float(grad) and dtype_of(update) != dtype_of(grad):
            noise = storage.leaf_noise(path, np.shape(update), seed)
            update = _round_update(update, dtype_of(grad), noise)

        if np.shape(update) == np.shape(grad):  # Per-example gradients have one more axis.
            update = sharded_like(update, grad)
        written[path] = update
    return written


@functools.partial(jax.jit, static_argnames="dtype")
def _round_update(update: jax.Array, dtype: DType, noise: Noise) -> jax.Array:
    """Casts an update to `dtype`, stochastically if that has fewer than 32 bits."""
    like = jax.ShapeDtypeStruct(update.shape, dtype)
    return storage.write(update, like, noise, Stream.UPDATE)
