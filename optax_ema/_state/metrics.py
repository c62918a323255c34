"""Numbers that describe an EMA during a run."""

import jax
import jax.numpy as jnp

from optax_ema._common import checks
from optax_ema._common.dtypes import NEGATIVE_ZERO, is_float, upcast
from optax_ema._common.sharding.placing import sharded_like
from optax_ema._common.storage import read, to_device
from optax_ema._common.trees import Leaves, is_array
from optax_ema._common.types import Leaf, Name, OptState, Params
from optax_ema._ema.start import without_fresh_mark
from optax_ema._state.read import check_readable, stored_values
from optax_ema._state.search import find_ema, leaves_of
from optax_ema._state.walk import FoundState


def ema_metrics(opt_state: OptState, params: Params, *, name: Name = None) -> dict[str, jax.Array]:
    """Scalars to log about an EMA. It works under `jit`.

    Args:
        opt_state: Any tree that holds an average.
        params: The live parameters.
        name: As in `ema_params`.

    Returns:
        A dict. `count` is the calls so far, and `decay` the last decay applied, or 0 before any.
        `distance` is the norm of the EMA minus `params`, over the norm of `params`. It uses the
        stored values, which are not rounded to the dtype of `params`. A leaf that is not averaged
        counts only in the norm of `params`.

    Examples:
        >>> tx, params = oe.ema(0.75), {"w": jnp.array([3.0, 4.0])}
        >>> state = oe.update_ema(tx, tx.init({"w": jnp.zeros(2)}), params)
        >>> {key: value.item() for key, value in oe.ema_metrics(state, params).items()}
        {'count': 1, 'decay': 0.75, 'distance': 0.75}
    """
    if params is None:
        raise ValueError("params is None. Pass the live parameters, to measure the distance from.")
    parts = find_ema(opt_state, name)
    check_readable(opt_state, parts)
    live = Leaves(params)
    averaged = stored_values(leaves_of(parts, "ema_params"), live)
    checks.check_numeric(live, averaged)

    squares = [jnp.zeros(2)]
    for path, weight in live.items():
        # An Equinox model also holds functions, and Python floats that are settings.
        if (path in averaged or is_array(weight)) and is_float(weight):
            squares.append(_squared_gap_and_norm(averaged.get(path, weight), weight))
    gap, norm = jnp.sqrt(jnp.stack(squares).sum(0))
    count, decay = _count_and_decay(parts)
    return {"count": count, "decay": decay, "distance": jnp.where(gap == 0, 0, gap / norm)}


def _count_and_decay(parts: list[FoundState]) -> tuple[jax.Array, jax.Array]:
    """Returns those of the oldest part. A label of `optax.partition` may have started late."""
    count, decay = jnp.int32(-1), jnp.asarray(0.0)
    for part in parts:
        own_count = read(part.scalar("ema_count"))
        decay = jnp.where(own_count > count, read(part.scalar("ema_decay")), decay)
        count = jnp.maximum(own_count, count)
    return count, without_fresh_mark(decay)


@jax.jit  # Leaves of one shape are traced once.
def _squared_gap_and_norm(stored: Leaf, weight: Leaf) -> jax.Array:
    # In a training step, XLA would otherwise have the optimizer's kernel write out the squares.
    stored, weight = jax.lax.optimization_barrier((to_device(stored), to_device(weight)))
    average = read(stored)
    live = sharded_like(upcast(weight, average.dtype), average)
    # A constant such as an attention mask may be infinite, or too large to square.
    is_mask = (average == live) & jnp.isinf(abs(live) ** 2)
    return jnp.stack([_sum_of_squares(average - live, is_mask), _sum_of_squares(live, is_mask)])


def _sum_of_squares(x: jax.Array, is_left_out: jax.Array) -> jax.Array:
    return jnp.where(is_left_out, NEGATIVE_ZERO, abs(x) ** 2).sum().astype(float)
