"""How an average's leaves move, and the rules by which a wrapper varies what they move toward.

A rule rides in the state for the length of one call. A wrapper may drop an extra argument, but it
has to pass the state on, and as a part of a tree the rule gets through `jit` too.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import optax

from optax_ema._common import storage
from optax_ema._common.dtypes import NEGATIVE_ZERO, cast, dtype_of, is_float, is_key, upcast
from optax_ema._common.sharding.placing import follow_sharding, sharded_like
from optax_ema._common.storage import ByPath, Noise, Stream
from optax_ema._common.types import Leaf, OptState, Params, Updates
from optax_ema._ema import ParamsEmaState, formulas
from optax_ema._rounding import rounded_updates

# The moved leaves, and the updates that take the place of those that came in.
Moved: TypeAlias = tuple[ByPath, ByPath]
_FIELDS = ParamsEmaState._fields


class Averaged(NamedTuple):
    """What the state holds for one parameter."""

    average: Leaf
    residual: Leaf


class Rate(NamedTuple):
    """1 - decay, and the dither without which a slow average would stall."""

    value: jax.Array
    dither: jax.Array | None


class Pace(NamedTuple):
    """The scalars that all leaves move by on one call. Without a stride, `due` is None."""

    count: jax.Array  # type: ignore[assignment]
    rate: Rate
    seed: jax.Array
    due: jax.Array | None


class Rule(Protocol):
    """How one call moves the leaves. It is a tree of numbers."""

    def move(self, held: ByPath, params: ByPath, updates: ByPath, pace: Pace) -> Moved: ...


class TowardUpdated(NamedTuple):
    """The usual rule: toward the parameters as the updates, once rounded, will leave them."""

    @jax.jit
    def move(self, held: ByPath, params: ByPath, updates: ByPath, pace: Pace) -> Moved:
        # These stand outside a stride's branch, so that XLA can share them with the caller.
        rounded = rounded_updates(params, updates, pace.count)
        targets = {
            path: updated(params[path], rounded.get(path, updates.get(path))) for path in held
        }
        move = functools.partial(move_leaf, rate=pace.rate)
        return storage.update_leaves(move, held, pace.seed, targets, pace.due), rounded


class TowardParams(TowardUpdated):
    """The rule of `update_ema`: toward `params` themselves. It is shown no updates."""


@jax.jit  # Leaves of one shape are traced once.
def move_leaf(held: Averaged, noise: Noise, target: Leaf, rate: Rate) -> Averaged:
    a, residual = storage.read(held.average), held.residual
    if not is_float(a):
        return Averaged(
            follow_sharding(target if is_key(a) else cast(target, a.dtype), a), residual
        )
    copies, keeps = rate.value == 1, rate.value == 0
    x, share = upcast(sharded_like(target, a), a.dtype), rate.value.astype(a.dtype)

    if residual is None:
        moved = formulas.move_average(a, x, share, rate.dither)
    else:
        decrement = formulas.kahan_decrement(a, residual, x, share)
        moved = a - decrement
    # a + 1 * (x - a) is not x in floating point, so a copy takes its own branch. An element that is
    # not finite takes it too: so one bad value does not end an average, and an infinite constant
    # such as an attention mask stays as it is.
    moves = abs(a) < jnp.where(copies, 0, jnp.inf).astype(a.real.dtype)
    new = jnp.where(keeps, a, jnp.where(moves, moved, x))
    if residual is not None:
        lost = formulas.kahan_residual(a, decrement, new)
        residual = jnp.where(keeps, residual, jnp.where(moves, lost, NEGATIVE_ZERO))
    return Averaged(storage.write(new, held.average, noise, Stream.AVERAGE), residual)


def updated(param: jax.Array, update: jax.Array | None) -> jax.Array:
    """The very expression of the caller's own `apply_updates`, so that XLA computes it once."""
    if update is None or dtype_of(update) == jax.dtypes.float0:
        return param
    update = sharded_like(update, param)
    if is_float(param) and dtype_of(param).itemsize == 1:  # JAX promotes no float8.
        return (cast(param, jnp.float32) + cast(update, jnp.float32)).astype(dtype_of(param))
    with jax.numpy_dtype_promotion("standard"):
        return optax.apply_updates(param, update)


class _RuledState(collections.namedtuple("_RuledState", [*_FIELDS, "rule"]), ParamsEmaState):  # type: ignore[misc]
    """To a wrapper, it is an average's state like any other."""


def rule_of(state: OptState) -> Rule:
    return getattr(state, "rule", TowardUpdated())


def update_toward(
    rule: Rule, tx: Any, updates: Updates, state: OptState, params: Params, **extra_args: Any
) -> tuple[Updates, OptState]:
    """`tx.update`, with every average in it under `rule`."""
    ruled = map_ema_states(lambda x: _RuledState(*x[: len(_FIELDS)], rule), state)  # type: ignore[call-arg]
    updates, new = optax.with_extra_args_support(tx).update(updates, ruled, params, **extra_args)
    if isinstance(state, _RuledState):  # It goes back to its caller as it came.
        return updates, new
    return updates, map_ema_states(lambda x: ParamsEmaState(*x[: len(_FIELDS)]), new)


def map_ema_states(remake: Callable[[Any], OptState], state: OptState) -> OptState:
    def is_average(node: OptState) -> bool:
        return isinstance(node, ParamsEmaState)

    return jax.tree.map(lambda x: remake(x) if is_average(x) else x, state, is_leaf=is_average)
