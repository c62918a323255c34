"""`ema`, the exponential moving average of the parameters with a constant or scheduled decay."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax

from optax_ema._common import checks
from optax_ema._common.storage import StorageOptions
from optax_ema._common.types import Count, DType, Mask, Scalar, Schedule
from optax_ema._ema.step import EmaOptions, ema_transformation
from optax_ema._schedules.decay_pair import (
    COPY,
    Decay,
    DecaySchedule,
    as_decay_function,
    select_decay,
)
from optax_ema._schedules.ema_decay import ema_warmup_schedule


def ema(
    decay: Scalar | Schedule | None = None,
    *,
    update_after_step: Count = 0,
    update_every: Count = 1,
    mask: Mask = None,
    state_dtype: DType = None,
    debias: bool = False,
    compensated: bool = False,
    offload: bool = False,
) -> optax.GradientTransformationExtraArgs:
    r"""An exponential moving average (EMA) of the parameters. It goes last in the chain.

    The updates of bfloat16 and float16 weights are rounded as by `stochastic_rounding`, so that
    none is lost. Other updates pass through unchanged. The EMA `a` starts from the parameters that
    the first `update` is given, whatever `init` saw. It follows `x`, the parameters once updated.
    With the decay `d`, an update is

    .. math::

        a \leftarrow a + (1 - d) (x - a)

    Call `n`, counted from 0, updates the EMA if `n % update_every == 0`. Its decay is 0 while
    `n < update_after_step`, and then `decay(n - update_after_step)`.

    An element of `a` that is not finite takes the next `x`. Integer and bool leaves are copied.
    `optax.ema` is another thing: it averages the updates.

    Args:
        decay: A float in [0, 1], or a schedule, whose values are clipped to that range. None is
            `ema_warmup_schedule()`.
        update_after_step: Until this call, the EMA is a copy of the parameters.
        update_every: The stride. The decay is per update, and is not adjusted for it.
        mask: Selects the parameters to average: a tree of bools, a prefix of one, or a function of
            the parameters that returns one. The others take no memory.
        state_dtype: The dtype of the EMA. None is that of the parameters, but at least float32.
            `"bfloat16"` halves its memory, and rounds stochastically.
        debias: Applies bias correction, so that the initial parameters have no weight once there
            is an update.
        compensated: Uses Kahan summation, which keeps what rounding leaves out in a second array.
            Without it, a slow EMA is stochastically rounded, and has noise in its last digits.
        offload: Keeps the EMA and its residual in the host's pinned memory, and brings them to the
            device a leaf at a time. The numbers are the same. It needs JAX 0.10 or later.

    Returns:
        A transformation whose state is a `ParamsEmaState`. Read the EMA with `ema_params`.

    Examples:
        >>> tx, params = optax.chain(optax.sgd(1.0), oe.ema(0.5)), jnp.array(0.0)
        >>> state = tx.init(params)
        >>> for grad in (1.0, 3.0):
        ...     updates, state = tx.update(jnp.array(grad), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params, oe.ema_params(state, params))
        -4.0 -2.25
    """
    if decay is None:
        decay = ema_warmup_schedule()
    decay_at = as_decay_function(decay)
    start = checks.whole_number("update_after_step", update_after_step, 0)
    every = checks.whole_number("update_every", update_every, 1)
    debias = checks.boolean("debias", debias)
    if debias and _is_known_to_be_positive(start):
        raise ValueError(
            f"debias=True does nothing with update_after_step={start}, whose copies already "
            "forget the initial parameters. Drop one of the two."
        )

    def call_schedule(count: jax.Array) -> tuple[jax.Array, Decay]:
        calls_since_start, is_due, is_before_start = _position_in_run(count, start, every)
        return is_due, select_decay(is_before_start, COPY, decay_at(calls_since_start))

    options = EmaOptions(
        call_schedule,
        update_every=every,
        mask=mask,
        leaf_storage=StorageOptions(state_dtype, offload),
        compensated=checks.boolean("compensated", compensated),
        starts_with_copy=_starts_with_copy(decay, start, debias),
        debias=debias,
    )
    return ema_transformation(options)


@jax.jit  # So it is one call in eager mode.
def _position_in_run(
    count: jax.Array, start: Count, every: Count
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the calls since `start`, whether this call is due, and whether it is before it."""
    calls_since_start = jnp.maximum(count - start, 0)
    is_due = count % every == 0
    is_before_start = count < start
    return calls_since_start, is_due, is_before_start


def _starts_with_copy(decay: Scalar | Schedule, start: Count, debias: bool) -> bool:
    """Returns whether the first call is known to copy the weights, without running anything."""
    if _is_known_to_be_positive(start):
        return True
    if isinstance(decay, DecaySchedule):
        return decay.starts_at_zero
    if callable(decay) or checks.is_traced(decay):
        return False
    constant = float(checks.fraction("decay", decay))
    return constant == 0 or (debias and constant < 1)


def _is_known_to_be_positive(steps: Count) -> bool:
    """Returns False for a traced value, as under `optax.inject_hyperparams`."""
    return isinstance(steps, int) and steps > 0
