"""NAdam's `init` and `update`, which apply `formulas` to each leaf of a pytree.

An update pairs the leaves of its arguments by path, computes the scalars that all leaves share in
`_step_scalars`, and then calls `_step_leaf` for each leaf.

For float32 arrays, the helpers from other folders do very little:

    Leaves(tree)          a dict from each leaf's path to the leaf, without the `None`s
    a.match(b, ...)       the leaves of `b` at the paths of `a`, or an error if they do not fit;
                          with `optional=True`, `b` may have `None` at some of them; where `a` has
                          a `None` or a `MaskedNode`, `b` may have anything
    a.rebuild(values)     the tree of `a`, with the leaves at the paths in `values` replaced
    storage.map_leaves    calls `f(value, noise, shared)` on each value of such a dict, under `jit`
    storage.read, write   nothing; in low precision they upcast, and round stochastically
    noise, seed, Stream   the random bits for that rounding, which float32 does not use
    sharded_like          nothing, except on a mesh with explicit axes
"""

from collections.abc import Callable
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
from optax_ema._common.storage import Noise, StorageOptions, Stream
from optax_ema._common.trees import Leaves, is_numeric
from optax_ema._common.types import (
    DType,
    Leaf,
    Mask,
    OptState,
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
    """The options of weight decay.

    Attributes:
        schedule: The weight decay at each count. If it is None, nothing decays, and `update` needs
            no parameters.
        decoupled_formula: Returns `update - lr * wd * param`, or its cautious form. If it is None,
            the decay is coupled: `wd * param` is added to the gradient. It is a `Partial`, so
            that it can be an argument of a jitted function.
        mask: Selects the parameters that decay.
    """

    schedule: Schedule | None = None
    decoupled_formula: Partial | None = None
    mask: Mask = None


class _Options(NamedTuple):
    """The checked arguments of `nadam`."""

    hyper: formulas.Hyperparameters
    learning_rate_at: Schedule
    weight_decay: WeightDecay
    moment_storage: StorageOptions
    per_leaf_count: bool


class _StepScalars(NamedTuple):
    """What all leaves share in one step."""

    hyper: formulas.Hyperparameters
    learning_rate: jax.Array
    weight_decay: jax.Array
    shrinkage: jax.Array  # learning_rate * weight_decay
    decoupled_formula: Partial | None
    coefficients: formulas.Coefficients | None  # None if each leaf has its own count.


class _LeafInputs(NamedTuple):
    """What `_step_leaf` needs of one parameter."""

    m: Leaf
    v: Leaf
    gradient: Leaf
    param: Leaf  # None unless this parameter decays.
    own_count: Leaf  # Both are None unless `per_leaf_count` is set.
    own_mu_product: Leaf


class _LeafOutputs(NamedTuple):
    """The new state of one parameter, and its update."""

    m: Leaf
    v: Leaf
    update: Leaf
    own_count: Leaf
    own_mu_product: Leaf


def nadam_transformation(
    hyper: formulas.Hyperparameters,
    learning_rate_at: Schedule,
    weight_decay: WeightDecay,
    state_dtype: DType,
    per_leaf_count: bool,
) -> optax.GradientTransformationExtraArgs:
    """Returns the `init` and `update` of NAdam with these options."""
    moment_storage = StorageOptions(state_dtype)
    per_leaf_count = checks.boolean("per_leaf_count", per_leaf_count)
    options = _Options(hyper, learning_rate_at, weight_decay, moment_storage, per_leaf_count)

    def init(params: Params) -> OptState:
        return _init(options, params)

    def update(
        updates: Updates, state: OptState, params: Params = None, **extra_args: object
    ) -> tuple[Updates, OptState]:
        return _update(options, updates, state, params)

    # A user may keep the state in the host's memory, from where it is then fetched for each step.
    return optax.GradientTransformationExtraArgs(init, storage.with_state_on_device(update))


def _init(options: _Options, params: Params) -> NAdamState | NAdamLeafState:
    """Returns a state with moments of zero, on the devices of `params`."""
    leaves = Leaves(params)
    checks.check_numeric(leaves, paths=leaves.keys())
    check_mask_fits(options.weight_decay.mask, params)

    make_scalar = scalar_factory(leaves.values())
    count = make_scalar(0, jnp.int32)
    mu = options.moment_storage.init(zeros_like, params, leaves)
    nu = options.moment_storage.init(zeros_like, params, leaves)
    if not options.per_leaf_count:
        return NAdamState(count, make_scalar(1, float), mu, nu)

    def scalar_for_each_leaf(value: int, dtype: DType) -> PyTree:
        # To find the fields that are shaped like the parameters, optax.tree_map_params calls `init`
        # on a placeholder without leaves, and looks for copies of it. These fields hold only
        # scalars, and must not be found. So for the placeholder they are a plain scalar.
        if not leaves.leaf_keys:
            return make_scalar(value, dtype)
        return jax.tree.map(lambda _: make_scalar(value, dtype), strip_wrappers(params))

    leaf_count = scalar_for_each_leaf(0, jnp.int32)
    leaf_mu_product = scalar_for_each_leaf(1, float)
    return NAdamLeafState(count, leaf_count, leaf_mu_product, mu, nu)


def _update(
    options: _Options, updates: Updates, state: OptState, params: Params
) -> tuple[Updates, NAdamState | NAdamLeafState]:
    """Takes one step.

    A parameter whose gradient is `None` gets the update `None`, and keeps its moments and any count
    of its own. The shared count always advances.
    """
    per_leaf_count = options.per_leaf_count
    state_class = NAdamLeafState if per_leaf_count else NAdamState
    description = f"nadam with per_leaf_count={per_leaf_count}"
    checks.check_state_class(state, params, state_class._fields, description)

    mu = Leaves(state.mu)
    nu = Leaves(state.nu)
    own_counts = Leaves(state.leaf_count if per_leaf_count else None)
    own_mu_products = Leaves(state.leaf_mu_product if per_leaf_count else None)
    all_gradients = Leaves(updates)
    gradients = mu.match(all_gradients, "updates", optional=True)
    weights = {} if params is None else mu.match(Leaves(params), "params")
    _check_gradients_have_moments(mu, all_gradients, weights)
    options.moment_storage.warn_of_other_dtypes(mu, weights)
    checks.check_no_float8_updates(all_gradients, weights)

    decaying, weight_decay = _decay_at(options.weight_decay, state.count, params)
    count, mu_product, seed, scalars = _step_scalars(
        state.count,
        None if per_leaf_count else state.mu_product,
        options.hyper,
        options.learning_rate_at(state.count),
        weight_decay,
        options.weight_decay.decoupled_formula,
    )

    inputs = {}
    for path, gradient in gradients.items():
        inputs[path] = _LeafInputs(
            m=mu[path],
            v=nu[path],
            gradient=gradient,
            param=weights[path] if path in decaying else None,
            own_count=own_counts.get(path),
            own_mu_product=own_mu_products.get(path),
        )
    outputs = storage.map_leaves(_step_leaf, inputs, seed, scalars).items()

    new_updates = all_gradients.rebuild({path: leaf.update for path, leaf in outputs})
    new_mu = mu.rebuild({path: leaf.m for path, leaf in outputs})
    new_nu = nu.rebuild({path: leaf.v for path, leaf in outputs})
    if not per_leaf_count:
        return new_updates, NAdamState(count, mu_product, new_mu, new_nu)
    leaf_count = own_counts.rebuild({path: leaf.own_count for path, leaf in outputs})
    leaf_mu_product = own_mu_products.rebuild({path: leaf.own_mu_product for path, leaf in outputs})
    return new_updates, NAdamLeafState(count, leaf_count, leaf_mu_product, new_mu, new_nu)


def _check_gradients_have_moments(mu: Leaves, gradients: Leaves, weights: dict[Path, Leaf]) -> None:
    """Raises an error for the float gradient of a parameter that was frozen at `init`.

    It was then `None` or a `MaskedNode`, and the state has no leaf for it. Or it held integers, and
    `weights`, if they were passed, show that it holds floats now.
    """
    for path, gradient in gradients.items():
        if path in mu:
            is_trainable = path in weights and is_float(weights[path])
            lacks_moments = is_trainable and not is_float(mu[path])
        else:
            lacks_moments = True
        if lacks_moments and is_numeric(gradient) and is_float(gradient):
            raise ValueError(
                with_migrate_advice(
                    f"updates has a gradient at {gradients.quoted_name(path)}, for which the state "
                    "has no moments: it was frozen when the state was made."
                )
            )


def _decay_at(
    decay: WeightDecay, count: jax.Array, params: Params
) -> tuple[dict[Path, Leaf], Scalar]:
    """Returns the parameters that decay, by path, and the weight decay at this count."""
    if decay.schedule is None:
        return {}, 0.0
    checks.require_params(params, "weight_decay")
    return selected_leaves(decay.mask, params), decay.schedule(count)


# It is jitted here, and not in a closure, so that eager steps compile it only once.
# optax.inject_hyperparams makes the transformation anew on every step.
@jax.jit
def _step_scalars(
    count: jax.Array,
    mu_product: Leaf,
    hyper: formulas.Hyperparameters,
    learning_rate: Scalar,
    weight_decay: Scalar,
    decoupled_formula: Partial | None,
) -> tuple[jax.Array, Leaf, jax.Array, _StepScalars]:
    """Returns the new count, the new `mu_product`, the rounding's seed and the shared scalars.

    `mu_product` is None if each leaf has its own, and so its own coefficients.
    """
    dtype = float if mu_product is None else mu_product.dtype
    hyper, lr, wd = cast((hyper, learning_rate, weight_decay), dtype)
    coefficients = None
    if mu_product is not None:
        t = cast(count, dtype) + 1
        mu_product, coefficients = formulas.coefficients(t, mu_product, lr, hyper)
    scalars = _StepScalars(hyper, lr, wd, lr * wd, decoupled_formula, coefficients)
    return optax.safe_increment(count), mu_product, storage.seed_for(count), scalars


@jax.jit  # Leaves of one shape are traced once.
def _step_leaf(leaf: _LeafInputs, noise: Noise, scalars: _StepScalars) -> _LeafOutputs:
    """Takes one step for one parameter."""
    if jnp.iscomplexobj(leaf.m):
        return _step_complex_leaf(leaf, noise, scalars)

    count = leaf.own_count
    mu_product = leaf.own_mu_product
    coefficients = scalars.coefficients
    if coefficients is None:
        lr, hyper = cast((scalars.learning_rate, scalars.hyper), mu_product.dtype)
        t = cast(count, mu_product.dtype) + 1
        mu_product, coefficients = formulas.coefficients(t, mu_product, lr, hyper)
        count = optax.safe_increment(count)

    if not is_float(leaf.m):  # A parameter of integers does not train.
        zeros = sharded_like(jnp.zeros_like(leaf.m), leaf.gradient)
        return _LeafOutputs(leaf.m, leaf.v, zeros, count, mu_product)
    m, v, update = _step_float_leaf(leaf, noise, scalars, coefficients)
    return _LeafOutputs(m, v, sharded_like(update, leaf.gradient), count, mu_product)


def _step_float_leaf(
    leaf: _LeafInputs, noise: Noise, scalars: _StepScalars, coefficients: formulas.Coefficients
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the new moments in their stored dtype, and the update in the gradient's dtype."""
    m = storage.read(leaf.m)
    v = storage.read(leaf.v)
    dtype = m.dtype
    g, param, hyper = cast((leaf.gradient, leaf.param, scalars.hyper), dtype)
    g = sharded_like(g, m)
    if param is not None:
        param = sharded_like(param, m)

    decoupled_formula = None if param is None else scalars.decoupled_formula
    if param is not None and decoupled_formula is None:
        g = coupled_decay(g, param, cast(scalars.weight_decay, dtype))
    new_m = storage.write(formulas.first_moment(m, g, hyper), leaf.m, noise, Stream.FIRST_MOMENT)
    new_v = storage.write(formulas.second_moment(v, g, hyper), leaf.v, noise, Stream.SECOND_MOMENT)
    update = formulas.update(g, storage.read(new_m), storage.read(new_v), cast(coefficients, dtype))
    if decoupled_formula is not None:
        update = decoupled_formula(update, param, cast(scalars.shrinkage, dtype))

    # A bfloat16 update without decoupled decay is rounded to nearest. Any other in half precision
    # needs the stochastic rounding of `write`: the decay is tiny beside it, and float16 underflows.
    may_round_to_nearest = dtype_of(leaf.gradient) == BFLOAT16 and decoupled_formula is None
    if may_round_to_nearest:
        return new_m, new_v, update.astype(BFLOAT16)
    return new_m, new_v, storage.write(update, leaf.gradient, noise, Stream.UPDATE)


def _step_complex_leaf(leaf: _LeafInputs, noise: Noise, scalars: _StepScalars) -> _LeafOutputs:
    """Steps the real and the imaginary part as two independent parameters, as PyTorch does."""

    def step_part(part: Callable[[Leaf], Leaf]) -> _LeafOutputs:
        inputs = leaf._replace(
            m=part(leaf.m),
            v=part(leaf.v),
            gradient=part(leaf.gradient),
            param=None if leaf.param is None else part(leaf.param),
        )
        return _step_leaf(inputs, noise, scalars)

    real = step_part(jnp.real)
    imaginary = step_part(jnp.imag)
    return real._replace(
        m=jax.lax.complex(real.m, imaginary.m),
        v=jax.lax.complex(real.v, imaginary.v),
        update=jax.lax.complex(real.update, imaginary.update),
    )
