"""Decoupled weight decay, and the usual choice of the leaves that decay."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ema import _checks
from optax_ema._checks import Scalar, Schedule
from optax_ema._masks import Mask, check_fit, check_mask, selected
from optax_ema._placement import scalar_beside
from optax_ema._precision import cast, dtype_of, is_float, working_dtype
from optax_ema._trees import Leaves, Path, PyTree, path_of


class DecoupledWeightDecayState(NamedTuple):
    """The state of `add_decoupled_weight_decay`.

    Attributes:
        decay_count: The calls so far. Named apart, so that `optax.tree.get(state, "count")`
            still finds the optimizer's.
    """

    decay_count: jax.Array


def add_scaled(x: jax.Array, scale: Scalar, param: jax.Array) -> jax.Array:
    """`x + scale * param` in the dtype of `x`, which is weight decay of either kind."""
    return x + cast(scale, x.dtype) * cast(param, x.dtype)


def add_decoupled_weight_decay(
    weight_decay: Scalar | Schedule, learning_rate: Scalar | Schedule, *, mask: Mask = None
) -> optax.GradientTransformationExtraArgs:
    """Adds `-learning_rate * weight_decay * params` to the updates of any optimizer.

    It goes after the optimizer in the chain, and before an average.

    Args:
        weight_decay: A float or a schedule.
        learning_rate: The optimizer's own for PyTorch's behaviour, or 1.0 for a decay that does
            not follow the rate.
        mask: A tree of bools, a prefix of one, or a function of the parameters. True decays.

    Examples:
        >>> tx = optax.chain(optax.sgd(0.5), oe.add_decoupled_weight_decay(0.1, 0.5))
        >>> params = jnp.array([2.0])
        >>> tx.update(jnp.zeros(1), tx.init(params), params)[0]
        Array([-0.1], dtype=float32)
    """
    decay_at = _checks.rate_schedule("weight_decay", weight_decay)
    rate_at = _checks.rate_schedule("learning_rate", learning_rate)
    check_mask(mask)

    def init(params: PyTree) -> DecoupledWeightDecayState:
        check_fit(mask, params)
        return DecoupledWeightDecayState(scalar_beside(jax.tree.leaves(params), 0, jnp.int32))

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, DecoupledWeightDecayState]:
        _checks.require_params(params, "weight decay")
        weights, steps, count = Leaves(params), Leaves(updates), state.decay_count
        matched = weights.match(steps, "updates", optional=True)
        decaying = {p: weights[p] for p in selected(mask, params) & matched.keys()}
        floats = {p: (matched[p], weight) for p, weight in decaying.items() if is_float(weight)}
        decayed = _decay(floats, rate_at(count), decay_at(count))
        zeros = {p: jnp.zeros_like(weights[p]) for p in matched if not is_float(weights[p])}
        return steps.rebuild(decayed | zeros), DecoupledWeightDecayState(
            optax.safe_increment(count)
        )

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _decay(leaves: dict[Path, Any], rate: Scalar, decay: Scalar) -> dict[Path, jax.Array]:
    scale = -cast(rate, float) * cast(decay, float)

    def decayed(step: Any, weight: Any) -> jax.Array:
        dtype = dtype_of(step)
        return add_scaled(cast(step, working_dtype(dtype)), scale, weight).astype(dtype)

    return {path: decayed(*leaf) for path, leaf in leaves.items()}


def weight_decay_mask(params: PyTree) -> PyTree:
    """A ready `mask`: False for leaves named `bias` or `scale`, or of fewer than two dimensions.

    The names matter in scanned layers, whose stacked biases have two dimensions.

    Args:
        params: Any tree of parameters, with or without NNX Variables.

    Examples:
        >>> oe.weight_decay_mask({"kernel": jnp.ones((2, 3, 3)), "bias": jnp.ones((2, 3))})
        {'bias': False, 'kernel': True}
    """

    def decays(keys: tuple[Any, ...], leaf: Any) -> bool:
        return np.ndim(leaf) >= 2 and path_of(keys)[-1:] not in (("bias",), ("scale",))

    return jax.tree.map_with_path(decays, params)
