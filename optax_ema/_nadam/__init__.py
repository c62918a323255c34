"""`torch.optim.NAdam` as an Optax transformation.

In reading order:

    formulas.py      the equations of one step, on arrays
    optimizers.py    `nadam`, `nadamw` and `scale_by_nadam`, which check their arguments
    step.py          their `init` and `update`, which apply the equations to each leaf of a pytree

The two states are defined here because users' pickles name this module.
"""

from typing import NamedTuple

import jax

from optax_ema._common.types import PyTree


class NAdamState(NamedTuple):
    """The state of `nadam`, `nadamw` and `scale_by_nadam`.

    Attributes:
        count: The number of updates so far, which is torch's `step`.
        mu_product: The product of the momentum schedule so far.
        mu: The first moments, which are torch's `exp_avg`.
        nu: The second moments, which are torch's `exp_avg_sq`.
    """

    count: jax.Array  # type: ignore[assignment]  # It hides tuple.count, as in Optax's states.
    mu_product: jax.Array
    mu: PyTree
    nu: PyTree


class NAdamLeafState(NamedTuple):
    """The state of `nadam`, `nadamw` and `scale_by_nadam` with `per_leaf_count=True`.

    Attributes:
        count: The number of updates so far, at which the schedules are read.
        leaf_count: For each parameter, the updates in which it had a gradient: torch's `step`.
        leaf_mu_product: For each parameter, the product of its momentum schedule so far.
        mu: The first moments, which are torch's `exp_avg`.
        nu: The second moments, which are torch's `exp_avg_sq`.
    """

    count: jax.Array  # type: ignore[assignment]
    leaf_count: PyTree
    leaf_mu_product: PyTree
    mu: PyTree
    nu: PyTree
