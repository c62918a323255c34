"""The power-function EMA of Karras et al. (arXiv 2312.02696).

After `T` steps, the weights of step `s` have the share (g+1) * s**g / T**(g+1) in it. That curve is
its *profile*. The exponent `g`, which is the paper's gamma, follows from the EMA length
`sigma_rel`: the profile's standard deviation, over `T`.
"""

from __future__ import annotations

import functools
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema._common import checks
from optax_ema._common.elementary import log1p
from optax_ema._common.storage import StorageOptions
from optax_ema._common.types import Count, DType, Leaf, Mask, Scalar, Unchecked
from optax_ema._ema.step import EmaOptions, ema_transformation
from optax_ema._schedules.decay_pair import COPY, Decay, from_log, select_decay
from optax_ema._schedules.ramp import as_float

_SHORTEST = 1e-38  # Float32 holds no smaller `sigma_rel`.
_LONGEST = 12**-0.5 * (1 + 1e-7)  # That of the uniform mean, which float32 may have rounded up.


def power_ema(
    sigma_rel: Scalar = 0.10,
    *,
    update_every: Count = 1,
    mask: Mask = None,
    state_dtype: DType = None,
    compensated: bool = False,
    offload: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """An EMA whose length is a fixed share of the run so far. It goes last in the chain.

    After `T` steps the weights of step `s` count `(g+1) * s**g / T**(g+1)`. From snapshots of two
    such EMAs, `optax_ema.posthoc` rebuilds any other. On call `t`, counted from 1, it updates
    if `t % update_every == 0`, with the decay `(1 - update_every/t)**(g+1)`.

    Args:
        sigma_rel: The EMA length: the standard deviation of those shares' steps, divided by `T`. It
            is above 0 and at most `12**-0.5`, which gives the uniform mean.
        update_every: The stride. The EMA length does not depend on it.
        mask: As in `ema`.
        state_dtype: As in `ema`.
        compensated: As in `ema`.
        offload: As in `ema`.

    Returns:
        A transformation whose state is a `ParamsEmaState`. Read the EMA with `ema_params`.

    Examples:
        >>> tx = oe.power_ema(12**-0.5)
        >>> state = tx.init(100.0)
        >>> for weight in (1.0, 2.0, 6.0):
        ...     state = oe.update_ema(tx, state, weight)
        >>> print(f"{oe.ema_params(state):.2f}")
        3.00
    """
    sigma_rel = check_sigma_rel(sigma_rel)
    every = checks.whole_number("update_every", update_every, 1)
    g = exponent(sigma_rel)
    if not checks.is_traced(g):
        g = float(g)
    options = EmaOptions(
        functools.partial(_call_schedule, every=every, g=g),
        update_every=every,
        mask=mask,
        leaf_storage=StorageOptions(state_dtype, offload),
        compensated=checks.boolean("compensated", compensated),
        # Unlike `ema`, it is due on the last call of each stride, and so skips the first call.
        starts_with_copy=isinstance(every, int) and every == 1,
        sigma_rel=sigma_rel,
    )
    return ema_transformation(options)


@jax.jit
def _call_schedule(count: jax.Array, every: Count, g: Scalar) -> tuple[jax.Array, Decay]:
    """Returns whether call t = count + 1 is due, and its decay (1 - every / t)**(g+1)."""
    is_first_update = count < every
    # The first decay is 0, whose logarithm would make derivatives NaN. So it is selected below.
    share_of_run = jnp.where(is_first_update, 0, as_float(every) / (as_float(count) + 1))
    is_due = count % every == every - 1
    decay = from_log((g + 1) * log1p(-share_of_run))
    return is_due, select_decay(is_first_update, COPY, decay)


def check_sigma_rel(sigma_rel: Unchecked) -> Scalar:
    """Returns `sigma_rel` as a float, and raises an error if no profile has that length."""
    return checks.in_range(
        "sigma_rel",
        checks.full_precision("sigma_rel", sigma_rel),
        lambda length: _SHORTEST <= length <= _LONGEST,
        "an EMA length of at least 1e-38 and at most 12**-0.5 = 0.28867",
    )


def exponent(sigma_rel: Leaf) -> Leaf:
    """Returns the g >= 0 for which sigma_rel**2 = (g + 1) / ((g + 2)**2 * (g + 3)).

    The paper's Algorithm 2 finds the largest root of this cubic numerically. The closed form below
    also works for a traced `sigma_rel`. Any other is computed in NumPy's float64.
    """
    xp: ModuleType = jnp if checks.is_traced(sigma_rel) else np
    # With z = g + 7/3, the cubic is z**3 - 3 * r**2 * z + q = 0. Its largest root is
    # z = 2 * r * cos(arccos(-q / (2 * r**3)) / 3).
    inverse_variance = 1 / sigma_rel**2
    r = xp.sqrt(inverse_variance / 3 + 1 / 9)
    q = 4 * inverse_variance / 3 + 2 / 27
    angle = xp.arccos(-q / r**2 / (2 * r))
    z = 2 * r * xp.cos(angle / 3)
    return xp.maximum(z - 7 / 3, 0)


def weight_up_to(s: Leaf, g: Leaf, time: Leaf) -> np.ndarray:
    """Returns (s / T)**(g+1): the share of all steps up to `s` in the EMA at the `time` T."""
    return np.minimum(s / time, 1) ** (g + 1)
