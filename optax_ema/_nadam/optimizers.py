"""`nadam`, `nadamw` and `scale_by_nadam`, which check their arguments and build the step."""

from __future__ import annotations

import math

import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from optax_ema._common import checks
from optax_ema._common.elementary import log1p
from optax_ema._common.masks import check_mask
from optax_ema._common.types import Count, DType, Mask, Scalar, Schedule
from optax_ema._nadam import formulas
from optax_ema._nadam.step import WeightDecay, nadam_transformation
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
    r"""`torch.optim.NAdam`: Adam with Nesterov momentum that warms up from `b1 / 2` to `b1`.

    On step :math:`t`, counted from 1, it turns the gradient :math:`g_t` into the update
    :math:`u_t`. The learning rate is :math:`\eta`, and `momentum_decay` is :math:`\psi`.

    .. math::

        \begin{aligned}
        \mu_t &= \beta_1 (1 - 0.5 \cdot 0.96^{t \psi}) \\
        P_t &= \mu_1 \mu_2 \cdots \mu_t \\
        m_t &= \beta_1 m_{t-1} + (1 - \beta_1) g_t \\
        v_t &= \beta_2 v_{t-1} + (1 - \beta_2) g_t^2 \\
        \hat{m}_t &= \frac{1 - \mu_t}{1 - P_t} g_t + \frac{\mu_{t+1}}{1 - P_{t+1}} m_t \\
        u_t &= -\eta \frac{\hat{m}_t}{\sqrt{v_t / (1 - \beta_2^t)} + \varepsilon}
        \end{aligned}

    A complex number is two independent reals. Conjugate JAX's gradient first, as usual in Optax.

    Args:
        learning_rate: A float or a schedule, first read at 0.
        b1: The decay of the first moment, in [0, 1).
        b2: The decay of the second moment, in [0, 1).
        eps: Added to the root of the second moment.
        weight_decay: A float or a schedule.
        momentum_decay: How fast the momentum warms up. `inf` gives `optax.nadam`.
        decoupled_weight_decay: If False, `wd * p` is added to the gradient. If True, `-lr * wd * p`
            is added to the update.
        mask: Selects the parameters that decay: a tree of bools, a prefix of one, or a function of
            the parameters that returns one.
        state_dtype: The dtype of the moments. None is that of the parameters, but at least float32.
            `"bfloat16"` halves their memory, and rounds stochastically.
        per_leaf_count: Counts each parameter's steps on its own, as torch does, so that one which
            joins late starts as on step 1. The schedules still follow the shared count.
        cautious_weight_decay: Decays an element only where the update does not move it away from
            zero (arXiv 2510.12402). It needs decoupled decay.

    Returns:
        A transformation whose state is an `NAdamState`, or with `per_leaf_count` an
        `NAdamLeafState`.

    Examples:
        >>> tx, params = oe.nadam(0.1), jnp.array(1.0)
        >>> updates, state = tx.update(jnp.array(1.0), tx.init(params), params)
        >>> print(f"{optax.apply_updates(params, updates):.6f}")
        0.894355
    """
    learning_rate_at = checks.as_schedule("learning_rate", learning_rate)
    decay = _weight_decay(weight_decay, decoupled_weight_decay, cautious_weight_decay, mask)
    hyper = _hyperparameters(b1, b2, eps, momentum_decay)
    return nadam_transformation(hyper, learning_rate_at, decay, state_dtype, per_leaf_count)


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
    """`nadam` with decoupled weight decay, of 0.01 by default.

    Args:
        learning_rate: As in `nadam`.
        b1: As in `nadam`.
        b2: As in `nadam`.
        eps: As in `nadam`.
        weight_decay: A float or a schedule. Each step multiplies the parameters by
            `1 - learning_rate * weight_decay`.
        momentum_decay: As in `nadam`.
        mask: As in `nadam`.
        state_dtype: As in `nadam`.
        per_leaf_count: As in `nadam`.
        cautious_weight_decay: As in `nadam`.

    Returns:
        A transformation whose state is an `NAdamState`, or with `per_leaf_count` an
        `NAdamLeafState`.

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
    """The direction of `nadam` alone, with no learning rate, minus sign or weight decay.

    Args:
        b1: As in `nadam`.
        b2: As in `nadam`.
        eps: As in `nadam`.
        momentum_decay: As in `nadam`.
        state_dtype: As in `nadam`.
        per_leaf_count: As in `nadam`.

    Returns:
        A transformation whose state is an `NAdamState`, or with `per_leaf_count` an
        `NAdamLeafState`.

    Examples:
        >>> tx = optax.chain(oe.scale_by_nadam(), optax.scale_by_learning_rate(0.1))
        >>> print(f"{tx.update(jnp.array(1.0), tx.init(jnp.array(1.0)))[0]:.6f}")
        -0.105645
    """
    hyper = _hyperparameters(b1, b2, eps, momentum_decay)

    def learning_rate_at(count: Count) -> Scalar:
        return -1.0  # It cancels the minus sign in the update.

    no_decay = WeightDecay()
    return nadam_transformation(hyper, learning_rate_at, no_decay, state_dtype, per_leaf_count)


def _weight_decay(
    weight_decay: Scalar | Schedule, decoupled: bool, cautious: bool, mask: Mask
) -> WeightDecay:
    """Checks the four arguments of `nadam` that concern weight decay, and bundles them."""
    schedule = checks.as_schedule("weight_decay", weight_decay)
    decoupled = checks.boolean("decoupled_weight_decay", decoupled)
    cautious = checks.boolean("cautious_weight_decay", cautious)
    if cautious and not decoupled:
        raise ValueError(
            "cautious_weight_decay=True compares the decay with the update, which coupled decay is "
            "a part of. Pass decoupled_weight_decay=True, or use nadamw."
        )
    check_mask(mask)

    is_constant = not callable(weight_decay) and not checks.is_traced(weight_decay)
    if is_constant and weight_decay == 0:
        return WeightDecay(mask=mask)
    if not decoupled:
        return WeightDecay(schedule, mask=mask)
    formula = cautious_decay if cautious else decoupled_decay
    return WeightDecay(schedule, decoupled_formula=Partial(formula), mask=mask)


def _hyperparameters(
    b1: Scalar, b2: Scalar, eps: Scalar, momentum_decay: Scalar
) -> formulas.Hyperparameters:
    """Checks NAdam's constants, and adds those that are derived from them."""
    b1 = checks.beta("b1", b1)
    b2 = checks.beta("b2", b2)
    return formulas.Hyperparameters(
        b1=b1,
        one_minus_b1=1 - b1,
        b2=b2,
        one_minus_b2=1 - b2,
        log_b2=_finite_log(b2),
        eps=checks.non_negative("eps", eps),
        momentum_decay=checks.non_negative("momentum_decay", momentum_decay),
    )


def _finite_log(b2: Scalar) -> Scalar:
    """Returns log(b2), with b2 = 0 raised so little that `1 - b2**t` hardly changes.

    `b2` is a traced array under `optax.inject_hyperparams`, and otherwise a Python float.
    """
    if isinstance(b2, float):
        return math.log(max(b2, 1e-30))
    # Our `log1p` keeps its digits on a TPU, where `jnp.log` does not. `epsneg` is the least value
    # for which `b2 - 1` is not -1.
    floored = jnp.maximum(b2, jnp.finfo(b2.dtype).epsneg)
    return log1p(floored - 1)
