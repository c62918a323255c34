"""Every transformation, through the rules that all of them keep."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from tests.helpers import (
    TRANSFORMATIONS,
    assert_same_bits,
    cpu_mesh,
    gradients,
    numbers,
    random_like,
    relative_error,
    step,
    train,
)
from tests.lower_bounds import OLD_JAX

# One of each kind, with the options that ask the most of JAX.
ON_OTHER_VERSIONS = ("nadamw bfloat16", "decay", "ema exact", "primal", "low_memory int8")
# Each of these is much like another.
ALIKE = ("nadam", "coupled", "direction", "ema", "ema strided", "preset")
ALIKE += ("low_memory bfloat16", "low_memory int8 optax")
MARKS = dict.fromkeys(ON_OTHER_VERSIONS, pytest.mark.versions)
MARKS |= dict.fromkeys(ALIKE, pytest.mark.full)


@pytest.fixture(params=[pytest.param(name, marks=MARKS.get(name, ())) for name in TRANSFORMATIONS])
def tx(request):
    if "optax" in request.param:  # Its Adam raises a float to the power of an integer.
        request.getfixturevalue("standard_promotion")
    return TRANSFORMATIONS[request.param]()


@pytest.fixture
def close(request):
    # Programs that differ in the last bit may round a bfloat16 state to different neighbours.
    rtol = 2e-2 if "bfloat16" in request.node.name else 2e-5
    return functools.partial(chex.assert_trees_all_close, rtol=rtol, atol=rtol / 10)


def make_params(dtype=jnp.float32):
    return random_like({"kernel": np.ones((4, 64), dtype), "bias": np.ones(4, dtype)}, 0)


def stack(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def types(tree):
    return jax.tree.map(jax.typeof, tree)


def test_eager_jit_scan_cond_and_vmap_agree(tx, close):
    params = make_params()
    grads = gradients(params, 3)
    with jax.disable_jit():
        expected = train(tx, params, grads)

    def scanned(params, grads):
        def body(carry, grad):
            return jax.lax.cond(True, lambda: step(tx, *carry, grad), lambda: carry), None

        return jax.lax.scan(body, (params, tx.init(params)), grads)[0]

    close(train(tx, params, grads), expected)
    close(train(tx, params, grads, jit=True), expected)
    close(scanned(params, stack(grads)), expected)
    close(jax.vmap(scanned, (0, None))(stack([params] * 2), stack(grads)), stack([expected] * 2))


def test_vmap_over_states_that_are_at_different_steps(tx, close):
    params = make_params()
    grads = gradients(params, 3)
    starts = [train(tx, params, grads[:n]) for n in (1, 2)]
    actual = jax.vmap(lambda start: step(tx, *start, grads[2]))(stack(starts))
    close(actual, stack([step(tx, *start, grads[2]) for start in starts]))


@pytest.mark.usefixtures("on_the_cpu")
def test_shard_map(tx, close, request):
    params = make_params()
    grads = gradients(params, 3)
    expected = train(tx, params, grads)
    mesh = cpu_mesh()
    specs = jax.tree.map(lambda leaf: P("x") if leaf.ndim else P(), expected)
    run = jax.shard_map(functools.partial(train, tx), mesh=mesh, in_specs=P("x"), out_specs=specs)
    actual = jax.jit(run)(params, grads)
    if "int8" in request.node.name:  # Each shard draws other bits, and a code is an eighth apart.
        pairs = zip(*(numbers(x) for x in (actual, expected)), strict=True)
        assert all(relative_error(*pair) < 0.125 for pair in pairs)
    else:
        close(actual, expected)


@pytest.mark.each_once
@pytest.mark.parametrize("precision", [jnp.bfloat16, None])
def test_types_are_stable_and_it_traces_once(tx, dtype, precision):
    params = make_params(precision or dtype)
    state = tx.init(params)
    chex.clear_trace_counter()
    update = jax.jit(chex.assert_max_traces(tx.update, n=1))
    for grad in gradients(params, 3):
        updates, new_state = update(grad, state, params, loss=1.0)
        assert types(new_state) == types(state)
        assert types(updates) == types(grad)
        state = new_state
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    assert getattr(oe, type(state).__name__) is type(state)
    assert {x.dtype for x in jax.tree.leaves(state) if not x.ndim} <= {np.dtype("int32"), dtype}


def test_all_of_a_fresh_state_can_be_donated_with_the_parameters(tx):
    params = make_params()
    state = tx.init(params)
    jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))(params, state, make_params())
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((params, state)))


def test_derivatives_are_finite_at_a_zero_gradient(tx):
    def total(params, grads):
        results = jax.tree.leaves(train(tx, params, [grads] * 3))
        return sum(x.astype(float).sum() for x in results)

    zeros = optax.tree.zeros_like(make_params())
    chex.assert_tree_all_finite(jax.jit(jax.grad(total, (0, 1)))(zeros, zeros))


@pytest.mark.each_once
@pytest.mark.parametrize("eager", [False, True])
def test_odd_leaves(tx, eager):
    params = {
        "none": None,
        "empty": jnp.ones((0, 3)),
        "python": 1.0,
        # Under strict promotion, an old JAX cannot even add an update to NumPy's float64.
        "numpy": np.ones((2, 2), np.float32 if OLD_JAX and eager else np.float64),
        "complex": jnp.ones((2, 2), jnp.complex64),
        "integer": jnp.array([[2**24 + 1]]),
        "bool": jnp.array([True, False]),
    }
    grads = params | {"integer": jnp.zeros((1, 1), int), "bool": jnp.zeros(2, bool)}
    with jax.disable_jit(eager):
        new, state = train(tx, params, [grads] * 3)
    assert types(state) == types(tx.init(params))
    assert_same_bits([new["integer"], new["bool"]], [params["integer"], params["bool"]])
    chex.assert_tree_all_finite((new, state))


def test_a_tree_without_leaves(tx):
    assert train(tx, {}, [{}])[0] == {}


def test_a_template_in_gives_a_template_out(tx):
    params = make_params()
    template = tx.init(jax.eval_shape(lambda: params))
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(template))
    chex.assert_trees_all_equal_shapes_and_dtypes(template, tx.init(params))


def test_tree_map_params_reaches_the_arrays_and_not_the_scalars(tx):
    state = tx.init(make_params())
    marked = optax.tree_map_params(tx, lambda x: True, state, transform_non_params=lambda x: False)
    expected = jax.tree.map(lambda leaf: leaf.ndim > 0, state)
    if isinstance(
        state, oe.NAdamLeafState
    ):  # Each tree of scalars is one thing that is no parameter.
        expected = expected._replace(leaf_count=False, leaf_mu_product=False)
    assert marked == expected


def test_counters_saturate(tx):
    params = make_params()
    state = tx.init(params)
    last = jnp.int32(2**31 - 1)
    result = train(tx, params, gradients(params, 2), state._replace(**{state._fields[0]: last}))
    assert result[1][0] == last
    chex.assert_tree_all_finite(result)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"kernel": jnp.ones((1, 64))}, r"\(1, 64\) at 'kernel'"), ({"other": 1.0}, "at 'other'")],
)
def test_a_mismatch_names_the_leaf(tx, change, message):
    params = make_params()
    with pytest.raises(ValueError, match=f"updates has .*{message}"):
        tx.update(params | change, tx.init(params), params)
    with pytest.raises(ValueError, match="has .* at '(kernel|other)'"):
        tx.update(params, tx.init(params), params | change)


SWEEPS = {
    "learning_rate": (oe.nadam, [0.1, 0.2]),
    "b1": (oe.nadam, [0.0, 0.75]),
    "b2": (oe.nadam, [0.0, 0.75]),
    "momentum_decay": (oe.nadam, [0.0, 0.5]),
    "weight_decay": (oe.nadamw, [0.0, 0.5]),
    "decay": (oe.ema, [0.0, 0.75, 1.0]),
    "update_every": (oe.ema, [1, 2]),
    "update_after_step": (oe.presets.dalle2, [0, 2]),
    "sigma_rel": (oe.power_ema, [0.05, 0.25]),
    "max_decay": (lambda max_decay: oe.ema(oe.ema_warmup_schedule(max_decay)), [0.25, 0.75]),
    "interpolation": (functools.partial(oe.primal_averaging, oe.ema(0.5)), [0.0, 0.75]),
    "half_life": (lambda half_life: oe.ema(oe.ema_half_life_schedule(half_life)), [0.0, 2.0]),
    "T_max": (functools.partial(oe.presets.ijepa, 0.5), [2, 8]),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_vmap_over_a_hyperparameter(name, close):
    factory, values = SWEEPS[name]
    params = make_params()

    def run(value):
        return train(factory(**{name: value}), params, gradients(params, 3))

    close(jax.vmap(run)(jnp.array(values)), stack([run(value) for value in values]))


@pytest.mark.each_once
@pytest.mark.parametrize(
    ("factory", "arguments"),
    [
        (oe.nadam, {"learning_rate": 0.1, "b2": 0.75}),
        (oe.nadamw, {"learning_rate": optax.linear_schedule(0.1, 0, 9), "b2": 0.75}),
        (oe.ema, {"decay": 0.9, "update_every": 2}),
        (oe.power_ema, {"update_every": 2}),
        (oe.primal_averaging, {"tx": oe.ema(0.5), "interpolation": 0.75}),
        (oe.presets.swa, {"update_after_step": 1, "update_every": 2}),
        (oe.presets.ema_pytorch, {"update_after_step": 0, "update_every": 2}),
    ],
)
@pytest.mark.parametrize("jit", [False, True])
def test_injected_hyperparameters_equal_plain_ones(factory, arguments, jit, close):
    params = make_params()
    grads = gradients(params, 5)
    actual, state = train(optax.inject_hyperparams(factory)(**arguments), params, grads, jit=jit)
    close((actual, state.inner_state), train(factory(**arguments), params, grads))


def test_a_schedule_leaves_the_state_as_a_float_does():
    def state(value):
        tx = optax.chain(oe.nadamw(value, weight_decay=value), oe.ema(value))
        return types(train(tx, make_params(), [make_params()])[1])

    assert state(0.5) == state(lambda count: 0.5) == state(np.float32(0.5))


def test_bfloat16_parameters_with_float32_gradients_and_numpy_betas_scan():
    tx = optax.chain(oe.nadamw(0.1, np.float32(0.9), np.float64(0.999)), oe.ema(np.float32(0.9)))
    params = make_params(jnp.bfloat16)

    def body(state, grads):
        updates, state = tx.update(grads, state, params)
        return state, updates

    state, updates = jax.lax.scan(body, tx.init(params), stack(gradients(make_params(), 3)))
    chex.assert_type(jax.tree.leaves((updates, state[0].nu, state[1].ema_params)), jnp.float32)


def test_the_chain_has_one_field_called_count():
    tx = optax.chain(oe.nadamw(), oe.add_decoupled_weight_decay(0.1, 1.0), oe.ema())
    assert optax.tree.get(train(tx, 1.0, [1.0] * 2)[1], "count") == 2
