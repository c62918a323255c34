"""NAdam's `init` and `update`: from trees and options to the formulas, and back."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from optax_ema._common import checks, storage
from optax_ema._common.dtypes import BFLOAT16, cast, dtype_of, is_float
from optax_ema._common.masks import check_mask_fits, selected_leaves
from optax_ema._common.messages import with_migrate_advice
from optax_ema._common.sharding.placing import scalar_factory, sharded_like, zeros_like
from optax_ema._common.storage import Noise, Storage, Stream
from optax_ema._common.trees import Leaves, is_numeric
from optax_ema._common.types import (
    DType,
    Leaf,
    Mask,
    Params,
    Path,
    PyTree,
    Scalar,
    Schedule,
    Updates,
)
from optax_ema._common.variables import strip_wrappers
from optax_ema._nadam import NAdamLeafState, NAdamState, formulas
from optax_ema._weight_decay import coupled_decay


class WeightDecay(NamedTuple):
    """How the weights decay. With no `schedule` they do not, and `update` needs no parameters."""

    schedule: Schedule | None = None
    formula: Partial | None = None  # How it joins the update. With None it joins the gradient.
    mask: Mask = None


def transformation(
    hyperparameters: formulas.Hyperparameters,
    learning_rate_at: Schedule,
    decay: WeightDecay,
    state_dtype: DType,
    per_leaf_count: bool,
) -> optax.GradientTransformationExtraArgs:
    moments = Storage(state_dtype)
    kind = NAdamLeafState if checks.boolean("per_leaf_count", per_leaf_count) else NAdamState

    def init(params: Params) -> PyTree:
        leaves = Leaves(params)
        checks.check_numeric(leaves, leaves)
        check_mask_fits(decay.mask, params)
        scalar = scalar_factory(leaves.values())
        count = scalar(0, jnp.int32)
        mu, nu = (moments.init(zeros_like, params, leaves) for _ in range(2))
        if not per_leaf_count:
            return NAdamState(count, scalar(1, float), mu, nu)

        def scalars(value: int, dtype: DType) -> PyTree:
            # optax.tree_map_params takes for parameters whatever mirrors its leafless placeholder.
            if not leaves.leaf_keys:
                return scalar(value, dtype)
            return jax.tree.map(lambda _: scalar(value, dtype), strip_wrappers(params))

        return NAdamLeafState(count, scalars(0, jnp.int32), scalars(1, float), mu, nu)

    def update(
        updates: Updates, state: PyTree, params: Params = None, **extra_args: object
    ) -> tuple[Updates, PyTree]:
        needed_by = f"nadam with per_leaf_count={per_leaf_count}"
        checks.check_state_class(state, params, kind._fields, needed_by)
        mu, nu, grads = Leaves(state.mu), Leaves(state.nu), Leaves(updates)
        matched = mu.match(grads, "updates", optional=True)
        weights = {} if params is None else mu.match(Leaves(params), "params")
        _check_has_moments(mu, grads, weights)
        moments.warn_of_other_dtypes(mu, weights)
        checks.check_no_float8_updates(grads, weights)

        decaying, weight_decay = dict[Path, Leaf](), 0.0
        if decay.schedule is not None:
            checks.require_params(params, "weight_decay")
            decaying, weight_decay = (
                selected_leaves(decay.mask, params),
                decay.schedule(state.count),
            )
        counts = Leaves(getattr(state, "leaf_count", None))
        products = Leaves(getattr(state, "leaf_mu_product", None))

        def leaf_at(path: Path) -> _Leaf:
            param, clock = weights[path] if path in decaying else None, counts.get(path)
            return _Leaf(mu[path], nu[path], matched[path], param, clock, products.get(path))

        rate, product = learning_rate_at(state.count), getattr(state, "mu_product", None)
        count, product, seed, scalars = _step_scalars(
            state.count, product, hyperparameters, rate, weight_decay, decay.formula
        )
        results = storage.map_leaves(_step_leaf, {p: leaf_at(p) for p in matched}, seed, scalars)

        def gathered(field: str, into: Leaves) -> PyTree:
            return into.rebuild({path: getattr(leaf, field) for path, leaf in results.items()})

        steps, m, v = gathered("update", grads), gathered("m", mu), gathered("v", nu)
        if per_leaf_count:
            clocks = gathered("t", counts), gathered("product", products)
            return steps, NAdamLeafState(count, *clocks, m, v)
        return steps, NAdamState(count, product, m, v)

    return optax.GradientTransformationExtraArgs(init, storage.with_state_on_device(update))


def _check_has_moments(mu: Leaves, grads: Leaves, weights: dict[Path, Leaf]) -> None:
    for path, grad in grads.items():
        if path in mu and (is_float(mu[path]) or not is_float(weights.get(path, 0))):
            continue
        if is_numeric(grad) and is_float(grad):
            fault = "for which the state has no moments: it was frozen when the state was made"
            raise ValueError(
                with_migrate_advice(
                    f"updates has a gradient at {grads.quoted_name(path)}, {fault}."
                )
            )


class _Leaf(NamedTuple):
    """What one parameter brings to a step, and takes from it."""

    m: Leaf
    v: Leaf
    update: Leaf  # The gradient, on the way in.
    param: Leaf  # None unless the leaf decays, and on the way out.
    t: Leaf  # The leaf's own steps so far and its own product, or None for both if they are shared.
    product: Leaf


class _StepScalars(NamedTuple):
    h: formulas.Hyperparameters
    learning_rate: jax.Array
    weight_decay: jax.Array
    shrinkage: jax.Array
    decay_formula: Partial | None
    coefficients: formulas.Coefficients | None


# Jitted here, and not in the factory, so that eager calls compile only once, even though
# optax.inject_hyperparams calls the factory on every step.
@jax.jit
def _step_scalars(
    count: jax.Array,
    product: Leaf,
    h: formulas.Hyperparameters,
    learning_rate: Scalar,
    weight_decay: Scalar,
    decay_formula: Partial | None,
) -> tuple[jax.Array, Leaf, jax.Array, _StepScalars]:
    h, lr, wd = cast((h, learning_rate, weight_decay), float if product is None else product.dtype)
    coefficients = None
    if product is not None:
        product, coefficients = formulas.coefficients(cast(count, lr.dtype) + 1, product, lr, h)
    scalars = _StepScalars(h, lr, wd, lr * wd, decay_formula, coefficients)
    return optax.safe_increment(count), product, storage.seed_for(count), scalars


@jax.jit  # Leaves of one shape are traced once.
def _step_leaf(leaf: _Leaf, noise: Noise, scalars: _StepScalars) -> _Leaf:
    *arrays, t, product = leaf
    if jnp.iscomplexobj(leaf.m):
        parts = (_Leaf._make([*jax.tree.map(f, arrays), t, product]) for f in (jnp.real, jnp.imag))
        real, imag = (_step_leaf(x, noise, scalars) for x in parts)
        m, v, update = map(jax.lax.complex, real[:3], imag[:3])
        return real._replace(m=m, v=v, update=update)

    coefficients = scalars.coefficients
    if coefficients is None:
        lr, h = cast((scalars.learning_rate, scalars.h), product.dtype)
        product, coefficients = formulas.coefficients(cast(t, lr.dtype) + 1, product, lr, h)
        t = optax.safe_increment(t)
    if not is_float(leaf.m):
        zeros = sharded_like(jnp.zeros_like(leaf.m), leaf.update)
        return _Leaf(leaf.m, leaf.v, zeros, None, t, product)

    m, v = storage.read(leaf.m), storage.read(leaf.v)
    dtype = m.dtype
    g, param, h = cast((leaf.update, leaf.param, scalars.h), dtype)
    g, param = jax.tree.map(lambda x: sharded_like(x, m), (g, param))
    if param is not None and scalars.decay_formula is None:
        g = coupled_decay(g, param, cast(scalars.weight_decay, dtype))
    m = storage.write(formulas.first_moment(m, g, h), leaf.m, noise, Stream.FIRST_MOMENT)
    v = storage.write(formulas.second_moment(v, g, h), leaf.v, noise, Stream.SECOND_MOMENT)
    update = formulas.step(g, storage.read(m), storage.read(v), cast(coefficients, dtype))
    if param is not None and scalars.decay_formula is not None:
        update = scalars.decay_formula(update, param, cast(scalars.shrinkage, dtype))
    elif dtype_of(leaf.update) == BFLOAT16:  # It neither underflows, nor has a small term to lose.
        return _Leaf(m, v, sharded_like(update.astype(BFLOAT16), leaf.update), None, t, product)
    update = storage.write(update, leaf.update, noise, Stream.UPDATE)
    return _Leaf(m, v, sharded_like(update, leaf.update), None, t, product)
