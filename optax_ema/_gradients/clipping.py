"""Clipping by a global norm that is right for half-precision gradients too."""

from __future__ import annotations

import jax.numpy as jnp
import optax

from optax_ema._common import checks
from optax_ema._common.dtypes import compute_dtype, dtype_of, is_float
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Params, Scalar, Updates


def clip_by_global_norm(max_norm: Scalar) -> optax.GradientTransformationExtraArgs:
    """Scales the gradients down, if need be, so that their global norm is at most `max_norm`.

    It is `optax.clip_by_global_norm`, computed in float32. Optax adds up the squares in the
    gradients' dtype, where bfloat16 drops the smaller leaves and float16 overflows. The two have
    the same state, and the same results in float32. The updates keep the gradients' dtypes.

    Args:
        max_norm: The largest norm of all the gradients together, as one vector.

    Returns:
        A transformation with an empty state. It goes first in the chain.

    Examples:
        >>> grads = [jnp.ones(1, jnp.bfloat16)] * 1024
        >>> tx = oe.clip_by_global_norm(1.0)
        >>> updates, _ = tx.update(grads, tx.init(grads))
        >>> print(updates[0])  # The norm was 32.
        [0.03125]
    """
    clip = optax.clip_by_global_norm(checks.non_negative("max_norm", max_norm))

    def update(
        updates: Updates, state: optax.EmptyState, params: Params = None, **extra_args: object
    ) -> tuple[Updates, optax.EmptyState]:
        grads = Leaves(updates)
        paths = [path for path, grad in grads.items() if is_float(grad)]
        if not paths:
            return updates, state

        upcast_grads = []
        for path in paths:
            dtype = compute_dtype(dtype_of(grads[path]))
            upcast_grads.append(jnp.asarray(grads[path], dtype))
        clipped_grads, state = clip.update(upcast_grads, state)

        new_updates = {}
        for path, clipped in zip(paths, clipped_grads, strict=True):
            new_updates[path] = clipped.astype(dtype_of(grads[path]))
        return grads.rebuild(new_updates), state

    return optax.GradientTransformationExtraArgs(clip.init, update)
