"""NAdam's two states. Pickles name this module, so it is part of the stored format."""

from typing import NamedTuple

import jax

from optax_ema._common.types import PyTree


class NAdamState(NamedTuple):
    """The state of `nadam`, `nadamw` and `scale_by_nadam`.

    Attributes:
        count: The calls so far; torch's `step`.
        mu_product: The product of the momentum schedule so far.
        mu: The first moments; torch's `exp_avg`.
        nu: The second moments; torch's `exp_avg_sq`.
    """

    count: jax.Array  # type: ignore[assignment]  # It hides tuple.count, as in Optax's states.
    mu_product: jax.Array
    mu: PyTree
    nu: PyTree


class NAdamLeafState(NamedTuple):
    """The state of `nadam`, `nadamw` and `scale_by_nadam` with `per_leaf_count=True`.

    Attributes:
        count: The calls so far, at which the schedules are read.
        leaf_count: For each parameter, the calls on which it had a gradient; torch's `step`.
        leaf_mu_product: For each parameter, the product of its momentum schedule so far.
        mu: The first moments; torch's `exp_avg`.
        nu: The second moments; torch's `exp_avg_sq`.
    """

    count: jax.Array  # type: ignore[assignment]
    leaf_count: PyTree
    leaf_mu_product: PyTree
    mu: PyTree
    nu: PyTree
