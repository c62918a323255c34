"""The `update` of `low_memory`: widen, let the optimizer take its step, and narrow again."""

import collections
import functools
from collections.abc import Collection, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema._common import storage
from optax_ema._common.checks import check_no_float8_updates, check_state_class
from optax_ema._common.dtypes import compute_dtype, dtype_of, is_float, is_real_float
from optax_ema._common.sharding.placing import sharded_like
from optax_ema._common.storage import ByPath, Noise, StoredLeaves, Stream
from optax_ema._common.trees import Leaves, is_numeric
from optax_ema._common.types import DType, Leaf, Params, Path, PyTree, Updates
from optax_ema._low_memory import checks
from optax_ema._low_memory.moments import IS_SIGNED, Narrowing, widened
from optax_ema._state.classes import LowMemoryState
from optax_ema._state.inventory import Inventory, StateLeaf


def update(
    tx: optax.GradientTransformationExtraArgs,
    narrowing: Narrowing,
    updates: Updates,
    state: LowMemoryState,
    params: Params,
    extra_args: Mapping[str, object],
) -> tuple[Updates, LowMemoryState]:
    check_state_class(state, params, LowMemoryState._fields, "low_memory")
    old, grads, weights = Inventory(state), Leaves(updates), Leaves(params)
    moments = narrowing.moments_in(old)
    checks.check_unharmed(old, {**grads, **weights})
    checks.warn_of_other_formats(moments, narrowing)
    check_no_float8_updates(grads, weights)

    narrow = {leaf: sign for leaf, sign in moments.items() if storage.is_low_precision(leaf.value)}
    wide = old.tree.rebuild(_read_moments(narrow, {**grads, **weights})).inner_state
    try:
        updates, wide = tx.update(widened(updates), wide, widened(params), **extra_args)
    except (TypeError, ValueError):
        checks.check_fit(moments, grads, weights)
        raise
    steps = Leaves(updates)
    new = StoredLeaves(LowMemoryState(optax.safe_increment(state.storage_count), wide))
    if any(_broadcasts(moments, new, steps, grads, weights)):
        checks.check_fit(moments, grads, weights)
    checks.check_unrounded(moments, new)

    seed = storage.seed_for(state.storage_count)
    held = _in_old_dtypes(old, moments, new) | _written_moments(narrow, narrowing, new, seed)
    return steps.rebuild(dict(_written_updates(steps, grads, weights, seed))), new.rebuild(held)


def _read_moments(moments: Collection[StateLeaf], models: Mapping[Path, Leaf]) -> ByPath:
    """Each in the dtype that the optimizer computes its parameter in, or else the widest."""
    reals = {path: x for path, x in models.items() if is_numeric(x) and is_real_float(x)}
    dtypes = {path: compute_dtype(dtype_of(x)) for path, x in reals.items()}
    widest = max(dtypes.values(), default=np.dtype(np.float32))
    return {leaf.tree_path: _read(leaf.value, dtypes.get(leaf.path, widest)) for leaf in moments}


@functools.partial(jax.jit, static_argnums=1)  # Leaves of one shape are traced once.
def _read(held: PyTree, dtype: DType) -> jax.Array:
    return storage.read(held).astype(dtype)


def _broadcasts(
    moments: Collection[StateLeaf], new: Leaves, steps: Leaves, grads: Leaves, weights: Leaves
) -> Iterator[bool]:
    """Optax's own transformations broadcast where shapes differ."""
    yield from (np.shape(new[leaf.tree_path]) != np.shape(leaf.value) for leaf in moments)
    for path, step in steps.items():
        for given in (side[path] for side in (grads, weights) if path in side):
            # Gradients may have a further axis, with one for each example.
            yield np.ndim(given) <= np.ndim(step) and np.shape(given) != np.shape(step)


def _in_old_dtypes(old: Inventory, moments: Collection[StateLeaf], new: Leaves) -> ByPath:
    """Optax makes floats of an integer's moments, and narrows those that have a `mu_dtype`."""
    kept = (x for x in old.leaves if x in moments or x.role in IS_SIGNED)
    return {
        leaf.tree_path: new[leaf.tree_path].astype(dtype_of(leaf.value))
        for leaf in kept
        if not storage.is_low_precision(leaf.value)
        and dtype_of(new[leaf.tree_path]) != dtype_of(leaf.value)
    }


def _written_moments(
    moments: Mapping[StateLeaf, bool], narrowing: Narrowing, new: Leaves, seed: jax.Array
) -> ByPath:
    by_parameter = collections.defaultdict[tuple[Path, tuple[int, ...]], list[StateLeaf]](list)
    for leaf in moments:
        by_parameter[leaf.path, np.shape(leaf.value)].append(leaf)
    written = ByPath()
    for key, leaves in by_parameter.items():
        pairs, signs = (
            [(new[x.tree_path], x.value) for x in leaves],
            tuple(map(moments.get, leaves)),
        )
        is_named = any(leaf.field in narrowing.fields for leaf in leaves)
        held = _write(pairs, storage.leaf_noise(*key, seed), signs, is_named)
        written |= {leaf.tree_path: value for leaf, value in zip(leaves, held, strict=True)}
    return written


@functools.partial(jax.jit, static_argnums=(2, 3))
def _write(
    pairs: list[tuple[Leaf, PyTree]], noise: Noise, signs: tuple[bool, ...], is_named: bool
) -> list[PyTree]:
    each = []
    for index, ((value, like), is_signed) in enumerate(zip(pairs, signs, strict=True)):
        earlier = signs[:index].count(is_signed)  # Those of one stream must differ by their seed.
        own = noise._replace(seed=storage.seed_for(noise.seed, earlier)) if earlier else noise
        stream = Stream.FIRST_MOMENT if is_signed else Stream.SECOND_MOMENT
        value = sharded_like(storage.read(value), jax.tree.leaves(like)[0])
        each.append((value, like, own, stream))
    return storage.write_moments(each, is_divided=is_named)


def _written_updates(
    steps: Leaves, grads: Leaves, weights: Leaves, seed: jax.Array
) -> Iterator[tuple[Path, Leaf]]:
    """Each like its gradient. Those of `optax.lookahead` have only a parameter at their path."""
    for path, step in steps.items():
        grad: Leaf = grads.get(path, weights.get(path))
        param: Leaf = weights.get(path, grad)
        if not (is_numeric(grad) and is_numeric(step) and is_float(step)):
            continue
        if not is_float(param):
            step = jnp.zeros_like(param)
        elif is_float(grad) and dtype_of(step) != dtype_of(grad):
            step = _narrowed(step, dtype_of(grad), storage.leaf_noise(path, np.shape(step), seed))
        yield path, sharded_like(step, grad) if np.shape(step) == np.shape(grad) else step


@functools.partial(jax.jit, static_argnums=1)
def _narrowed(step: jax.Array, dtype: DType, noise: Noise) -> jax.Array:
    return storage.write(step, jax.ShapeDtypeStruct(step.shape, dtype), noise, Stream.UPDATE)
