"""The power average of Karras et al., arXiv 2312.02696."""

import functools
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_ema._common import checks
from optax_ema._common.checks import is_traced
from optax_ema._common.elementary import log1p
from optax_ema._common.types import Count, DType, Leaf, Mask, Scalar, Unchecked
from optax_ema._ema.step import averaging
from optax_ema._schedules.decay_pair import COPY, Decay, from_log, select_decay
from optax_ema._schedules.ramp import as_float


def check_sigma_rel(sigma_rel: Unchecked) -> Scalar:
    # The widest profile is the uniform one. Its width may arrive rounded up, from float32.
    widest = 12**-0.5 * (1 + 1e-7)
    return checks.in_range(
        "sigma_rel",
        checks.full_precision("sigma_rel", sigma_rel),
        lambda width: 1e-38 <= width <= widest,  # Float32 holds no narrower one.
        "a width of at least 1e-38 and at most 12**-0.5 = 0.28867",
    )


def power_ema(
    sigma_rel: Scalar = 0.10,
    *,
    update_every: Count = 1,
    mask: Mask = None,
    state_dtype: DType = None,
    compensated: bool = False,
    offload: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """An average whose width is a fixed share of the run so far. It goes last in the chain.

    After `T` steps the weights of step `s` count `(g+1) * s**g / T**(g+1)`. From snapshots of two
    such averages, `optax_ema.posthoc` rebuilds any other. On call `t`, counted from 1, it updates
    if `t % update_every == 0`, with the decay `(1 - update_every/t)**(g+1)`.

    Args:
        sigma_rel: The profile's standard deviation over the length of the run, above 0 and at
            most `12**-0.5`, which is the uniform mean.
        update_every: The stride. The width does not depend on it.
        mask: As in `ema`.
        state_dtype: As in `ema`.
        compensated: As in `ema`.
        offload: As in `ema`.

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
    g = exponent(sigma_rel) if checks.is_traced(sigma_rel) else float(exponent(sigma_rel))
    on_call = functools.partial(_on_call, every=every, g=g)
    return averaging(
        on_call,
        every,
        mask,
        state_dtype,
        compensated,
        offload,
        starts_with_copy=isinstance(every, int) and every == 1,  # A stride skips the first call.
        sigma_rel=sigma_rel,
    )


@jax.jit
def _on_call(n: jax.Array, every: Count, g: Scalar) -> tuple[jax.Array, Decay]:
    first = n < every
    # The first decay is 0, and its logarithm would make derivatives NaN.
    share = jnp.where(first, 0, as_float(every) / (as_float(n) + 1))
    return n % every == every - 1, select_decay(first, COPY, from_log(log_decay(g, share)))


def exponent(sigma_rel: Leaf) -> Leaf:
    """The g >= 0 for which sigma_rel**2 = (g + 1) / ((g + 2)**2 * (g + 3))."""
    xp: ModuleType = jnp if is_traced(sigma_rel) else np
    # With z = g + 7/3 this is the cubic z**3 - 3*r**2*z + q = 0, of which g is the largest root.
    inverse = 1 / sigma_rel**2
    r, q = xp.sqrt(inverse / 3 + 1 / 9), 4 * inverse / 3 + 2 / 27
    return xp.maximum(2 * r * xp.cos(xp.arccos(-q / r**2 / (2 * r)) / 3) - 7 / 3, 0)


def log_decay(g: Scalar, share: Array) -> Array:
    """The logarithm of d = (1 - share)**(g+1), for an update that spans that share of the run."""
    return (g + 1) * log1p(-share)


def weight_up_to(s: Leaf, g: Leaf, time: Leaf) -> np.ndarray:
    """(s / T)**(g+1): how much the weights up to time `s` count together."""
    return np.minimum(s / time, 1) ** (g + 1)
