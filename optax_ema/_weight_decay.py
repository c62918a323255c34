"""Decoupled weight decay, and the usual choice of the leaves that decay."""

import fnmatch
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import Partial

from optax_ema._common import checks, storage
from optax_ema._common.dtypes import NEGATIVE_ZERO, cast, is_float, with_negative_zero
from optax_ema._common.masks import (
    check_mask,
    check_mask_fits,
    check_not_flattened,
    selected_leaves,
)
from optax_ema._common.sharding.placing import scalar_factory, sharded_like
from optax_ema._common.storage import Noise, Stream
from optax_ema._common.trees import Leaves, is_masked
from optax_ema._common.types import Leaf, Mask, Params, Path, PyTree, Scalar, Schedule, Updates


def coupled_decay(gradient: Array, param: Array, weight_decay: Array) -> Array:
    """g + wd * p"""
    return gradient + weight_decay * param


def decoupled_decay(update: Array, param: Array, shrinkage: Array) -> Array:
    """u - lr * wd * p, where `shrinkage` is lr * wd."""
    shrinkage = with_negative_zero(shrinkage)
    # An infinite constant, such as an attention mask, would become inf - inf. With a number in the
    # place of the clip, a CPU fuses other operations, which changes the last bits of other weights.
    return update - shrinkage * jnp.where(jnp.isinf(param), jnp.clip(param, -1, 1), param)


def cautious_decay(update: Array, param: Array, shrinkage: Array) -> Array:
    """`decoupled` where u * p <= 0, and u elsewhere (arXiv 2510.12402)."""
    # By signs, because the product of two small numbers underflows to 0.
    both_positive = (update > NEGATIVE_ZERO) & (param > NEGATIVE_ZERO)
    both_negative = (update < NEGATIVE_ZERO) & (param < NEGATIVE_ZERO)
    moves_away = both_positive | both_negative
    return jnp.where(moves_away, update, decoupled_decay(update, param, shrinkage))


class DecoupledWeightDecayState(NamedTuple):
    """The state of `add_decoupled_weight_decay`.

    Attributes:
        decay_count: The calls so far. Named apart, so that `optax.tree.get(state, "count")`
            still finds the optimizer's.
    """

    decay_count: jax.Array


def add_decoupled_weight_decay(
    weight_decay: Scalar | Schedule,
    learning_rate: Scalar | Schedule,
    *,
    mask: Mask = None,
    cautious: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adds `-learning_rate * weight_decay * params` to the updates of any optimizer.

    It goes after the optimizer in the chain, and before an average. A half-precision update is
    rounded stochastically, so that a decay far smaller than the update is not lost.

    Args:
        weight_decay: A float or a schedule.
        learning_rate: The optimizer's own for PyTorch's behaviour, or 1.0 for a decay that does
            not follow the rate.
        mask: A tree of bools, a prefix of one, or a function of the parameters. True decays.
        cautious: Decays an element only where its update does not move it away from zero
            (arXiv 2510.12402).

    Examples:
        >>> tx = optax.chain(optax.sgd(0.5), oe.add_decoupled_weight_decay(0.1, 0.5))
        >>> params = jnp.array([2.0])
        >>> tx.update(jnp.zeros(1), tx.init(params), params)[0]
        Array([-0.1], dtype=float32)
    """
    weight_decay_at = checks.as_schedule("weight_decay", weight_decay)
    learning_rate_at = checks.as_schedule("learning_rate", learning_rate)
    formula = cautious_decay if checks.boolean("cautious", cautious) else decoupled_decay
    check_mask(mask)

    def init(params: Params) -> DecoupledWeightDecayState:
        check_mask_fits(mask, params)
        return DecoupledWeightDecayState(scalar_factory(Leaves(params).values())(0, jnp.int32))

    def update(
        updates: Updates,
        state: DecoupledWeightDecayState,
        params: Params = None,
        **extra_args: object,
    ) -> tuple[Updates, DecoupledWeightDecayState]:
        checks.require_params(params, "weight decay")
        checks.check_state_class(state, params, ("decay_count",), "add_decoupled_weight_decay")
        weights, steps, count = Leaves(params), Leaves(updates), state.decay_count
        matched = weights.match(steps, "updates", optional=True)
        checks.check_no_float8_updates(steps, weights)
        decaying = {
            p: weight for p, weight in selected_leaves(mask, params).items() if p in matched
        }
        floats = {p: (matched[p], weight) for p, weight in decaying.items() if is_float(weight)}
        shrinkage = cast(learning_rate_at(count), float) * cast(weight_decay_at(count), float)
        seed, decay = storage.seed_for(count, shrinkage), Partial(formula, shrinkage=shrinkage)
        decayed = storage.map_leaves(_decay_leaf, floats, seed, decay)
        zeros = {p: jnp.zeros_like(weights[p]) for p in matched if not is_float(weights[p])}
        new = DecoupledWeightDecayState(optax.safe_increment(count))
        return steps.rebuild(decayed | zeros), new

    return optax.GradientTransformationExtraArgs(init, storage.with_state_on_device(update))


@jax.jit  # Leaves of one shape are traced once.
def _decay_leaf(pair: tuple[Leaf, Leaf], noise: Noise, decay: Callable[..., Leaf]) -> jax.Array:
    update, param = pair
    if jnp.iscomplexobj(update):  # Two independent reals, as in `nadam`.
        parts = (_decay_leaf(jax.tree.map(f, pair), noise, decay) for f in (jnp.real, jnp.imag))
        return jax.lax.complex(*parts)
    u = storage.read(update)
    p, decay = cast((sharded_like(param, update), decay), u.dtype)
    return storage.write(decay(u, p), update, noise, Stream.UPDATE)


def weight_decay_mask(params: Params, *, exclude: str | Iterable[str] = ()) -> PyTree:
    """A ready `mask`: False for leaves named `bias` or `scale`, or of fewer than two dimensions.

    The names matter in scanned layers, whose stacked biases have two dimensions.

    Args:
        params: Any tree of parameters, with or without NNX Variables.
        exclude: One shell pattern or several, for paths such as `"blocks/0/norm/weight"` that do
            not decay either. Pass it with `functools.partial`. A pattern that matches nothing is
            an error, except in a part of `optax.partition`.

    Examples:
        >>> params = {"kernel": jnp.ones((2, 3, 3)), "bias": jnp.ones((2, 3)), "embed": jnp.eye(3)}
        >>> oe.weight_decay_mask(params, exclude="emb*")
        {'bias': False, 'embed': False, 'kernel': True}
    """
    check_not_flattened(params)
    leaves, excluded = Leaves(params), set[Path]()
    is_whole = bool(leaves) and not any(map(is_masked, leaves.absent.values()))
    for pattern in checks.glob_patterns("exclude", exclude):
        matches = {path for path in leaves if fnmatch.fnmatchcase(leaves.name(path), pattern)}
        if is_whole and not matches:
            raise ValueError(
                f"exclude={pattern!r} matches no parameter. A pattern must match a whole path, "
                f"such as {', '.join(map(leaves.quoted_name, list(leaves)[:5]))}."
            )
        excluded |= matches

    def decays(path: Path, leaf: Leaf) -> bool:
        return (
            np.ndim(leaf) >= 2 and path[-1:] not in (("bias",), ("scale",)) and path not in excluded
        )

    return leaves.rebuild({path: decays(path, leaf) for path, leaf in leaves.items()})
