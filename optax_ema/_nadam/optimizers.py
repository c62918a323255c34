"""NAdam's public forms, and the checks of their arguments."""

import math

import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from optax_ema._common import checks
from optax_ema._common.elementary import log1p
from optax_ema._common.masks import check_mask
from optax_ema._common.types import DType, Mask, Scalar, Schedule
from optax_ema._nadam import formulas
from optax_ema._nadam.step import WeightDecay, transformation
from optax_ema._weight_decay import cautious_decay, decoupled_decay


def nadam(
    learning_rate: Scalar | Schedule = 2e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    weight_decay: Scalar | Schedule = 0.0,
    momentum_decay: Scalar = 4e-3,
    decoupled_weight_decay: bool = False,
    mask: Mask = None,
    state_dtype: DType = None,
    per_leaf_count: bool = False,
    cautious_weight_decay: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.NAdam`: Adam with Nesterov momentum that warms up from `b1 / 2` to `b1`.

    On step `t`, counted from 1, with `P` the product of the momenta `q(1)` to `q(t)`:

        q(t) = b1 * (1 - 0.5 * 0.96**(t * momentum_decay))
        m = b1*m + (1-b1)*g
        v = b2*v + (1-b2)*g*g
        update = -lr * ((1-q(t))/(1-P) * g + q(t+1)/(1-P*q(t+1)) * m) / (sqrt(v/(1-b2**t)) + eps)

    A complex number is two independent reals. Conjugate JAX's gradient first, as ever in Optax.

    Args:
        learning_rate: A float or a schedule, first read at 0.
        b1: The decay of the first moment, in [0, 1).
        b2: The decay of the second moment, in [0, 1).
        eps: Added to the root of the second moment.
        weight_decay: A float or a schedule.
        momentum_decay: How fast the momentum warms up. `inf` gives `optax.nadam`.
        decoupled_weight_decay: If False, `wd * p` joins the gradient. If True, `-lr * wd * p`
            joins the update.
        mask: A tree of bools, a prefix of one, or a function of the parameters. True decays.
        state_dtype: Of the moments. None is the parameters' dtype, but at least float32.
            `"bfloat16"` halves their memory, and rounds stochastically.
        per_leaf_count: Counts each parameter's steps on its own, as torch does, so that one which
            joins late starts as on step 1. The schedules still follow the shared count.
        cautious_weight_decay: Decays an element only where the update does not move it away from
            zero (arXiv 2510.12402). It needs decoupled decay.

    Examples:
        >>> tx, params = oe.nadam(0.1), jnp.array(1.0)
        >>> updates, state = tx.update(jnp.array(1.0), tx.init(params), params)
        >>> print(f"{optax.apply_updates(params, updates):.6f}")
        0.894355
    """
    learning_rate_at = checks.as_schedule("learning_rate", learning_rate)
    weight_decay_at = checks.as_schedule("weight_decay", weight_decay)
    decoupled = checks.boolean("decoupled_weight_decay", decoupled_weight_decay)
    cautious = checks.boolean("cautious_weight_decay", cautious_weight_decay)
    if cautious and not decoupled:
        raise ValueError(
            "cautious_weight_decay=True compares the decay with the update, which coupled decay is "
            "a part of. Pass decoupled_weight_decay=True, or use nadamw."
        )
    check_mask(mask)
    formula = Partial(cautious_decay if cautious else decoupled_decay)
    decays = callable(weight_decay) or checks.is_traced(weight_decay) or weight_decay != 0
    return transformation(
        _hyperparameters(b1, b2, eps, momentum_decay),
        learning_rate_at,
        WeightDecay(weight_decay_at if decays else None, formula if decoupled else None, mask),
        state_dtype,
        per_leaf_count,
    )


def nadamw(
    learning_rate: Scalar | Schedule = 2e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    weight_decay: Scalar | Schedule = 1e-2,
    momentum_decay: Scalar = 4e-3,
    mask: Mask = None,
    state_dtype: DType = None,
    per_leaf_count: bool = False,
    cautious_weight_decay: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`nadam` with decoupled weight decay, of 0.01 by default. The arguments are the same.

    Examples:
        >>> tx, params = oe.nadamw(0.1, weight_decay=0.1), jnp.array(1.0)
        >>> updates, state = tx.update(jnp.array(0.0), tx.init(params), params)
        >>> print(f"{optax.apply_updates(params, updates):.6f}")
        0.990000
    """
    return nadam(
        learning_rate,
        b1,
        b2,
        eps,
        weight_decay=weight_decay,
        momentum_decay=momentum_decay,
        decoupled_weight_decay=True,
        mask=mask,
        state_dtype=state_dtype,
        per_leaf_count=per_leaf_count,
        cautious_weight_decay=cautious_weight_decay,
    )


def scale_by_nadam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    momentum_decay: Scalar = 4e-3,
    state_dtype: DType = None,
    per_leaf_count: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The direction of `nadam` alone, with no rate, sign or decay. The arguments are the same.

    Examples:
        >>> tx = optax.chain(oe.scale_by_nadam(), optax.scale_by_learning_rate(0.1))
        >>> print(f"{tx.update(jnp.array(1.0), tx.init(jnp.array(1.0)))[0]:.6f}")
        -0.105645
    """
    hyperparameters = _hyperparameters(b1, b2, eps, momentum_decay)
    return transformation(
        hyperparameters, lambda n: -1.0, WeightDecay(), state_dtype, per_leaf_count
    )


def _hyperparameters(
    b1: Scalar, b2: Scalar, eps: Scalar, momentum_decay: Scalar
) -> formulas.Hyperparameters:
    b1, b2 = checks.beta("b1", b1), checks.beta("b2", b2)
    eps = checks.non_negative("eps", eps)
    momentum_decay = checks.non_negative("momentum_decay", momentum_decay)
    return formulas.Hyperparameters(b1, 1 - b1, b2, 1 - b2, _log(b2), eps, momentum_decay)


def _log(b2: Scalar) -> Scalar:
    # The floors give b2=0 a logarithm, and change only the last digit of `1 - b2**t`, if any.
    if isinstance(b2, float):
        return math.log(max(b2, 1e-30))
    return log1p(jnp.maximum(b2, jnp.finfo(b2.dtype).epsneg) - 1)
