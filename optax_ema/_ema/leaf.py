"""The move of one leaf of an EMA."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ema._common import storage
from optax_ema._common.dtypes import NEGATIVE_ZERO, cast, dtype_of, is_float, is_key, upcast
from optax_ema._common.sharding.placing import follow_sharding, sharded_like
from optax_ema._common.storage import Noise, Stream
from optax_ema._common.types import Leaf
from optax_ema._ema import formulas


class EmaLeaf(NamedTuple):
    """What the state holds for one parameter. `residual` is None without `compensated`."""

    average: Leaf
    residual: Leaf


class StepSize(NamedTuple):
    """`1 - decay`, and the dither without which a slow float32 EMA would stall."""

    value: jax.Array
    dither: jax.Array | None


@jax.jit  # Leaves of one shape are traced once.
def move_leaf(leaf: EmaLeaf, noise: Noise, target: Leaf, step_size: StepSize) -> EmaLeaf:
    """Moves a leaf toward `target`. Integers, bools and PRNG keys are copied from it.

    Each element of a float leaf takes one of three values:

        its old one    if the step size is 0
        the target     if the step size is 1, or the old value is not finite
        the formula    otherwise
    """
    a = storage.read(leaf.average)
    if not is_float(a):
        copy = target if is_key(a) else cast(target, a.dtype)
        return leaf._replace(average=follow_sharding(copy, a))

    is_copy = step_size.value == 1
    is_frozen = step_size.value == 0
    x = upcast(sharded_like(target, a), a.dtype)
    size = step_size.value.astype(a.dtype)
    if leaf.residual is None:
        by_formula = formulas.move_average(a, x, size, step_size.dither)
    else:
        decrement = formulas.kahan_decrement(a, leaf.residual, x, size)
        by_formula = a - decrement

    # a + 1 * (x - a) is not x in floating point, so a copy is selected. An element that is not
    # finite is copied too: then one bad value does not end an EMA, and an attention mask of -inf
    # stays as it is. One comparison tests both: |a| < 0 never holds, and |a| < inf means finite.
    bound = jnp.where(is_copy, 0, jnp.inf).astype(a.real.dtype)
    uses_formula = abs(a) < bound
    new_a = jnp.where(is_frozen, a, jnp.where(uses_formula, by_formula, x))

    residual = leaf.residual
    if residual is not None:
        lost = formulas.kahan_residual(a, decrement, new_a)
        residual = jnp.where(is_frozen, residual, jnp.where(uses_formula, lost, NEGATIVE_ZERO))
    return EmaLeaf(storage.write(new_a, leaf.average, noise, Stream.AVERAGE), residual)


def apply_update(param: jax.Array, update: jax.Array | None) -> jax.Array:
    """Returns `param + update`, or `param` if it has no update.

    It is the very expression of the caller's own `optax.apply_updates`, so XLA computes it once.
    """
    if update is None or dtype_of(update) == jax.dtypes.float0:
        return param
    update = sharded_like(update, param)
    if is_float(param) and dtype_of(param).itemsize == 1:  # JAX promotes no float8.
        total = cast(param, jnp.float32) + cast(update, jnp.float32)
        return total.astype(dtype_of(param))
    with jax.numpy_dtype_promotion("standard"):
        return optax.apply_updates(param, update)
