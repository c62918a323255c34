"""Weight decay: its formulas, the transformation that adds it, and the usual mask for it.

Decoupled weight decay is that of Loshchilov and Hutter (arXiv 1711.05101), in PyTorch's form, where
the learning rate multiplies it. Below, `p` is a parameter, `g` its gradient and `u` its update.

Read `NEGATIVE_ZERO` as 0, and `with_negative_zero(x)` as `x`. The sign only keeps XLA from merging
these zeros with those that a scanned model's gradients start from, which would cost memory.
"""

from __future__ import annotations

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
    """Returns g + wd * p, the gradient of the loss with an L2 penalty."""
    return gradient + weight_decay * param


def decoupled_decay(update: Array, param: Array, shrinkage: Array) -> Array:
    """Returns u - lr * wd * p, where `shrinkage` is lr * wd."""
    shrinkage = with_negative_zero(shrinkage)
    # An infinite constant, such as an attention mask, would become inf - inf, so it counts as 1 or
    # -1. A plain 0 would do as well, but a CPU then fuses other multiplications and additions, and
    # the last bits of a run would differ from those of earlier versions.
    finite_param = jnp.where(jnp.isinf(param), jnp.clip(param, -1, 1), param)
    return update - shrinkage * finite_param


def cautious_decay(update: Array, param: Array, shrinkage: Array) -> Array:
    """Returns u - lr * wd * p where u * p <= 0, and u elsewhere (arXiv 2510.12402)."""
    # The signs are compared, because the product of two small numbers underflows to 0.
    both_positive = (update > NEGATIVE_ZERO) & (param > NEGATIVE_ZERO)
    both_negative = (update < NEGATIVE_ZERO) & (param < NEGATIVE_ZERO)
    moves_away_from_zero = both_positive | both_negative
    return jnp.where(moves_away_from_zero, update, decoupled_decay(update, param, shrinkage))


class DecoupledWeightDecayState(NamedTuple):
    """The state of `add_decoupled_weight_decay`.

    Attributes:
        decay_count: The number of updates so far. It is not named `count`, so that
            `optax.tree.get(state, "count")` still finds the optimizer's.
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

    It goes after the optimizer in the chain, and before an EMA. A half-precision update is
    stochastically rounded, so that a decay far smaller than the update is not lost. Integer and
    bool parameters get an update of zero.

    Args:
        weight_decay: A float or a schedule.
        learning_rate: Pass the optimizer's own for PyTorch's behaviour, or 1.0 for a decay that
            does not follow the learning rate.
        mask: Selects the parameters that decay: a tree of bools, a prefix of one, or a function of
            the parameters that returns one.
        cautious: Decays an element only where its update does not move it away from zero
            (arXiv 2510.12402).

    Returns:
        A transformation whose state is a `DecoupledWeightDecayState`.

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
        make_scalar = scalar_factory(Leaves(params).values())
        return DecoupledWeightDecayState(decay_count=make_scalar(0, jnp.int32))

    def update(
        updates: Updates,
        state: DecoupledWeightDecayState,
        params: Params = None,
        **extra_args: object,
    ) -> tuple[Updates, DecoupledWeightDecayState]:
        checks.require_params(params, "weight decay")
        checks.check_state_class(state, params, ("decay_count",), "add_decoupled_weight_decay")
        weights = Leaves(params)
        all_updates = Leaves(updates)
        weight_updates = weights.match(all_updates, "updates", optional=True)
        checks.check_no_float8_updates(all_updates, weights)

        decaying = {}
        for path, weight in selected_leaves(mask, params).items():
            if path in weight_updates and is_float(weight):
                decaying[path] = (weight_updates[path], weight)

        count = state.decay_count
        shrinkage = cast(learning_rate_at(count), float) * cast(weight_decay_at(count), float)
        seed = storage.seed_for(count, shrinkage)
        add_decay = Partial(formula, shrinkage=shrinkage)
        new_updates = storage.map_leaves(_decay_leaf, decaying, seed, add_decay)

        for path in weight_updates:
            if not is_float(weights[path]):  # A parameter of integers does not train.
                new_updates[path] = jnp.zeros_like(weights[path])
        new_state = DecoupledWeightDecayState(optax.safe_increment(count))
        return all_updates.rebuild(new_updates), new_state

    return optax.GradientTransformationExtraArgs(init, storage.with_state_on_device(update))


@jax.jit  # Leaves of one shape are traced once.
def _decay_leaf(
    update_and_param: tuple[Leaf, Leaf], noise: Noise, add_decay: Callable[..., Leaf]
) -> jax.Array:
    """Returns `add_decay(update, param)`, computed in at least float32, in the update's dtype."""
    update, param = update_and_param
    if jnp.iscomplexobj(update):  # It counts as two independent reals, as in `nadam`.
        real = _decay_leaf((jnp.real(update), jnp.real(param)), noise, add_decay)
        imaginary = _decay_leaf((jnp.imag(update), jnp.imag(param)), noise, add_decay)
        return jax.lax.complex(real, imaginary)
    u = storage.read(update)
    p = cast(sharded_like(param, update), u.dtype)
    add_decay = cast(add_decay, u.dtype)  # A `Partial` is a pytree, whose leaf is the shrinkage.
    return storage.write(add_decay(u, p), update, noise, Stream.UPDATE)


def weight_decay_mask(params: Params, *, exclude: str | Iterable[str] = ()) -> PyTree:
    """A ready `mask`: False for leaves named `bias` or `scale`, or of fewer than two dimensions.

    The names matter in scanned layers, whose stacked biases have two dimensions.

    Args:
        params: Any tree of parameters, with or without NNX Variables.
        exclude: One glob pattern or several, for paths such as `"blocks/0/norm/weight"` that do
            not decay either. Pass it with `functools.partial`. A pattern that matches nothing is
            an error, except in a part of `optax.partition`.

    Returns:
        A pytree of bools, which is True for the parameters that decay.

    Examples:
        >>> params = {"kernel": jnp.ones((2, 3, 3)), "bias": jnp.ones((2, 3)), "embed": jnp.eye(3)}
        >>> oe.weight_decay_mask(params, exclude="emb*")
        {'bias': False, 'embed': False, 'kernel': True}
    """
    check_not_flattened(params)
    leaves = Leaves(params)
    excluded = _paths_matching(leaves, checks.glob_patterns("exclude", exclude))
    decays = {}
    for path, leaf in leaves.items():
        is_bias_or_scale = bool(path) and path[-1] in ("bias", "scale")
        decays[path] = np.ndim(leaf) >= 2 and not is_bias_or_scale and path not in excluded
    return leaves.rebuild(decays)


def _paths_matching(leaves: Leaves, patterns: Iterable[str]) -> set[Path]:
    """Returns the paths that any of the patterns match, and raises an error for a useless one."""
    # One part of optax.partition sees only some of the parameters, so a pattern may miss them all.
    has_masked_leaves = any(is_masked(node) for node in leaves.absent.values())
    is_whole_model = bool(leaves) and not has_masked_leaves

    paths = set[Path]()
    for pattern in patterns:
        matches = {path for path in leaves if fnmatch.fnmatchcase(leaves.name(path), pattern)}
        if is_whole_model and not matches:
            examples = [leaves.quoted_name(path) for path in list(leaves)[:5]]
            raise ValueError(
                f"exclude={pattern!r} matches no parameter. A pattern must match a whole path, "
                f"such as {', '.join(examples)}."
            )
        paths |= matches
    return paths
