"""NAdam, as `torch.optim.NAdam` computes it."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ema import _checks, _pacing
from optax_ema._checks import Scalar, Schedule
from optax_ema._masks import Mask, check_fit, check_mask, selected
from optax_ema._placement import scalar_beside, zeros_like
from optax_ema._precision import (
    cast,
    check_state_dtype,
    dtype_of,
    is_float,
    rounding_seed,
    storage_dtype,
    store,
    working_dtype,
)
from optax_ema._trees import Leaves, Path, PyTree, check_numeric
from optax_ema._weight_decay import add_scaled


class NAdamState(NamedTuple):
    """The state of `nadam`, `nadamw` and `scale_by_nadam`.

    Attributes:
        count: The calls so far; torch's `step`.
        mu_product: The product of the momenta so far.
        mu: The first moments; torch's `exp_avg`.
        nu: The second moments; torch's `exp_avg_sq`.
    """

    count: jax.Array  # type: ignore[assignment]  # It hides tuple.count, as in Optax's states.
    mu_product: jax.Array
    mu: PyTree
    nu: PyTree


class _Constants(NamedTuple):
    """The hyperparameters, with all that is better worked out in Python's float64."""

    b1: Scalar
    one_minus_b1: Scalar
    b2: Scalar
    one_minus_b2: Scalar
    log_b2: Scalar
    eps: Scalar
    momentum_decay: Scalar


class _Factors(NamedTuple):
    """The scalars of one step, as the elements use them."""

    one_minus_b1: Any
    b2: Any
    one_minus_b2: Any
    of_gradient: Any
    of_moment: Any
    of_param: Any
    eps: Any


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
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.NAdam`: Adam with Nesterov momentum that warms up from `b1 / 2` to `b1`.

    On step `t`, counted from 1, with `P` the product of `mu(1)` to `mu(t)`:

        mu(t) = b1 * (1 - 0.5 * 0.96**(t * momentum_decay))
        m = b1*m + (1-b1)*g
        v = b2*v + (1-b2)*g*g
        update = -lr * ((1-mu(t))/(1-P) * g + mu(t+1)/(1-P*mu(t+1)) * m) / (sqrt(v/(1-b2**t)) + eps)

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

    Examples:
        >>> tx, params = oe.nadam(0.1), jnp.array(1.0)
        >>> updates, state = tx.update(jnp.array(1.0), tx.init(params), params)
        >>> print(f"{optax.apply_updates(params, updates):.6f}")
        0.894355
    """
    rate_at = _checks.rate_schedule("learning_rate", learning_rate)
    decay_at = _checks.rate_schedule("weight_decay", weight_decay)
    decoupled = _checks.flag("decoupled_weight_decay", decoupled_weight_decay)
    check_mask(mask)
    decays = callable(weight_decay) or _checks.is_traced(weight_decay) or weight_decay != 0
    constants = _constants(b1, b2, eps, momentum_decay)
    return _nadam(constants, state_dtype, rate_at, decay_at if decays else None, decoupled, mask)


def nadamw(
    learning_rate: Scalar | Schedule = 2e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    weight_decay: Scalar | Schedule = 1e-2,
    momentum_decay: Scalar = 4e-3,
    mask: Mask = None,
    state_dtype: Any = None,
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
    )


def scale_by_nadam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    momentum_decay: Scalar = 4e-3,
    state_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """The direction of `nadam` alone, with no rate, sign or decay. The arguments are the same.

    Examples:
        >>> tx = optax.chain(oe.scale_by_nadam(), optax.scale_by_learning_rate(0.1))
        >>> print(f"{tx.update(jnp.array(1.0), tx.init(jnp.array(1.0)))[0]:.6f}")
        -0.105645
    """
    return _nadam(_constants(b1, b2, eps, momentum_decay), state_dtype, lambda count: -1.0)


def _constants(b1: Scalar, b2: Scalar, eps: Scalar, momentum_decay: Scalar) -> _Constants:
    b1, b2 = _checks.beta("b1", b1), _checks.beta("b2", b2)
    # The floor changes no `1 - b2**t`, and gives b2=0 a logarithm.
    log_b2 = math.log(max(b2, 1e-30)) if isinstance(b2, float) else jnp.log(jnp.maximum(b2, 1e-30))
    eps = _checks.non_negative("eps", eps)
    momentum_decay = _checks.non_negative("momentum_decay", momentum_decay)
    return _Constants(b1, 1 - b1, b2, 1 - b2, log_b2, eps, momentum_decay)


def _nadam(
    constants: _Constants,
    state_dtype: Any,
    rate_at: Schedule,
    decay_at: Schedule | None = None,
    decoupled: bool = False,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    state_dtype = check_state_dtype(state_dtype)

    def init(params: PyTree) -> NAdamState:
        leaves = Leaves(params)
        check_numeric(leaves)
        check_fit(mask, params)
        mu, nu = (
            jax.tree.map(lambda leaf: zeros_like(leaf, storage_dtype(leaf, state_dtype)), params)
            for _ in range(2)
        )
        count = scalar_beside(leaves.values(), 0, jnp.int32)
        return NAdamState(count, scalar_beside(leaves.values(), 1, float), mu, nu)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, NAdamState]:
        mu, nu, grads = Leaves(state.mu), Leaves(state.nu), Leaves(updates)
        matched = mu.match(grads, "updates", optional=True)
        weights = {} if params is None else mu.match(Leaves(params), "params")
        decaying, decay = frozenset[Path](), 0.0
        if decay_at is not None:
            _checks.require_params(params, "weight_decay")
            decaying, decay = selected(mask, params), decay_at(state.count)
        leaves = {
            path: (grad, mu[path], nu[path], weights[path] if path in decaying else None)
            for path, grad in matched.items()
        }
        count, mu_product, (steps, new_mu, new_nu) = _step(
            leaves, state.count, state.mu_product, constants, rate_at(state.count), decay, decoupled
        )
        new_state = NAdamState(count, mu_product, mu.rebuild(new_mu), nu.rebuild(new_nu))
        return grads.rebuild(steps), new_state

    return optax.GradientTransformationExtraArgs(init, update)


# Jitted here, and not in the factory, so that eager calls are fused and compile only once, even
# though optax.inject_hyperparams calls the factory on every step.
@functools.partial(jax.jit, static_argnames="decoupled")
def _step(
    leaves: dict[Path, Any],
    count: jax.Array,
    mu_product: jax.Array,
    constants: _Constants,
    rate: Scalar,
    decay: Scalar,
    decoupled: bool,
) -> tuple[Any, jax.Array, list[dict[Path, jax.Array]]]:
    c, rate, decay = cast((constants, rate, decay), mu_product.dtype)
    t = count.astype(mu_product.dtype) + 1

    def shortfall(t: jax.Array) -> jax.Array:
        """`b1 - mu(t)`, from which both `mu` and `1 - mu` follow without cancellation."""
        return c.b1 * 0.5 * jnp.exp(math.log(0.96) * t * c.momentum_decay)

    mu, mu_next = c.b1 - shortfall(t), c.b1 - shortfall(t + 1)
    mu_product = mu_product * mu
    # Both sides of the fraction are multiplied by this, which takes it out of the elements' root.
    correction = jnp.sqrt(-jnp.expm1(t * c.log_b2))
    factors = _Factors(
        c.one_minus_b1,
        c.b2,
        c.one_minus_b2,
        of_gradient=-rate * correction * (c.one_minus_b1 + shortfall(t)) / (1 - mu_product),
        of_moment=-rate * correction * mu_next / (1 - mu_product * mu_next),
        of_param=-rate * decay if decoupled else decay,
        eps=c.eps * correction,
    )
    seed = rounding_seed(count)
    steps, new_mu, new_nu = {}, {}, {}
    for path, leaf in leaves.items():
        steps[path], m, v = _step_leaf(*leaf, factors, seed, decoupled)
        new_mu[path], new_nu[path] = m, v
        if _pacing.is_worth_waiting_for(v):
            one = _pacing.one_after(m, v)
            factors = factors._replace(one_minus_b1=one * c.one_minus_b1, b2=one * c.b2)
    return optax.safe_increment(count), mu_product, [steps, new_mu, new_nu]


@functools.partial(jax.jit, static_argnames="decoupled")  # Leaves of one shape are traced once.
def _step_leaf(
    grad: Any, m: Any, v: Any, param: Any, factors: _Factors, seed: jax.Array, decoupled: bool
) -> tuple[jax.Array, ...]:
    """One leaf's update and moments. `param` is None unless the leaf decays."""
    if not is_float(m):
        return jnp.zeros_like(m), m, v
    if jnp.iscomplexobj(m):
        real, imag = (
            _step_leaf(*jax.tree.map(part, (grad, m, v, param)), factors, seed, decoupled)
            for part in (jnp.real, jnp.imag)
        )
        return tuple(map(jax.lax.complex, real, imag))

    stored, dtype = m.dtype, working_dtype(m.dtype)
    g, m, v, f = cast((grad, m, v, factors), dtype)
    if param is not None and not decoupled:
        g = add_scaled(g, f.of_param, param)
    m = store(m + f.one_minus_b1 * (g - m), stored, seed)
    v = store(f.b2 * v + f.one_minus_b2 * g * g, stored, seed)
    step = (f.of_gradient * g + f.of_moment * m.astype(dtype)) / (_sqrt(v.astype(dtype)) + f.eps)
    if param is not None and decoupled:
        step = add_scaled(step, f.of_param, param)
    return step.astype(dtype_of(grad)), m, v


@jax.custom_jvp
def _sqrt(v: jax.Array) -> jax.Array:
    """A square root whose slope at 0 is 0, not infinite, at no cost to a plain step."""
    return jnp.sqrt(v)


@_sqrt.defjvp
def _sqrt_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (v,), (dv,) = primals, tangents
    return _sqrt(v), dv * jnp.where(v > 0, 0.5 * jax.lax.rsqrt(jnp.where(v > 0, v, 1)), 0)
