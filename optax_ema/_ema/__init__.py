"""The state of every average. Pickles name this module, so it is part of the stored format."""

from typing import NamedTuple

import jax

from optax_ema._common.types import PyTree


class ParamsEmaState(NamedTuple):
    """The state of every average. Read it with `ema_params`.

    Attributes:
        ema_count: The calls so far, skipped ones included.
        ema_decay: The last decay applied: 0 for a copy, and kept over skips. `init` sets it to -1,
            which marks a state that is still to start from the weights of its first update. To log
            the decay, use `ema_metrics`.
        ema_params: The average, ready to use, with `optax.MaskedNode()` for masked-out leaves.
        ema_weight: If debiased, the total weight of the updates so far; else None.
        ema_residual: If compensated, what rounding has left out of the average; else None.
        ema_profile: For a power average, a dict of `sigma_rel` and `update_every`; else None.
            `sigma_rel` is negated if either changed in mid-run.
    """

    ema_count: jax.Array
    ema_decay: jax.Array
    ema_params: PyTree
    ema_weight: jax.Array | None
    ema_residual: PyTree | None
    ema_profile: dict[str, jax.Array] | None
