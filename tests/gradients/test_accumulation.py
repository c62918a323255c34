"""`accumulated_value_and_grad` on one device, beside JAX's own gradient of the large batch."""

import functools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import optax_ema as oe
from tests.gradients.model import (
    assert_close,
    large_batch,
    make_microbatches,
    make_params,
    mean_loss,
    token_counts,
)
from tests.helpers import in_a_stack, refused

pytestmark = pytest.mark.extras

UNEQUAL = make_microbatches([[0, 0], [1, 0], [2, 0], [0, 0], [5, 3]])


def accumulated(params, microbatches):
    value_and_grad = oe.accumulated_value_and_grad(mean_loss)
    return value_and_grad(params, microbatches, weights=token_counts(microbatches))


def linear(**options):
    """The gradient of each micro-batch is its mean."""
    return oe.accumulated_value_and_grad(lambda w, x: w * x.mean(), **options)


@pytest.mark.versions
@pytest.mark.parametrize("run", [accumulated, jax.jit(accumulated)])
def test_unequal_and_empty_microbatches_give_the_large_batch(run):
    assert_close(run(make_params(), UNEQUAL), large_batch(make_params(), UNEQUAL))


def test_it_works_with_jit_disabled():
    with jax.disable_jit():
        assert linear()(2.0, np.float32([1, 5]), weights=[3, 1]) == (4, 2)


def test_float64_keeps_its_digits():
    with jax.enable_x64():
        params = make_params(jnp.float64)
        actual, expected = accumulated(params, UNEQUAL), large_batch(params, UNEQUAL)
        chex.assert_trees_all_close(actual, expected, rtol=1e-11)


@pytest.mark.parametrize(
    ("weights", "mean"),
    [
        (None, 3),
        ([3, 1], 2),
        ((0.75, 0.25), 2),
        ([np.int64(3), jnp.int32(1)], 2),
        (np.uint8([240, 80]), 2),
        (np.int32([3 * 2**29, 2**29]), 2),  # Their total is no int32.
        (jnp.bfloat16([3, 1]), 2),
        ([False, True], 5),
    ],
)
def test_weights_in_any_form(weights, mean):
    assert linear()(2.0, np.float32([1, 5]), weights=weights) == (2 * mean, mean)


def test_aux_is_stacked_and_is_zero_for_padding():
    def loss_fn(w, x, offset, name):
        return w * x + offset, {name: 1 / x, "is_seen": True}

    value_and_grad = oe.accumulated_value_and_grad(loss_fn, has_aux=True)
    (loss, aux), grad = value_and_grad(1.0, np.float32([2, 0, 4]), 10, "inverse", weights=[1, 0, 1])
    assert (loss, grad) == (13, 3)
    assert aux["inverse"].tolist() == [0.5, 0, 0.25]
    assert aux["is_seen"].tolist() == [True, False, True]


def test_nothing_but_padding_gives_zeros():
    results = jax.jit(accumulated)(make_params(), make_microbatches([[0, 0], [0, 0]]))
    assert all((leaf == 0).all() for leaf in jax.tree.leaves(results))


@pytest.mark.parametrize(("weights", "expected"), [([0, 1], (8, 4)), ([0, 0], (0, 0))])
def test_padding_may_hold_anything(weights, expected):
    assert linear()(2.0, np.float32([np.nan, 4]), weights=weights) == expected


def test_padding_makes_no_nan_even_on_the_way():
    with jax.debug_nans(), jax.disable_jit():
        value_and_grad = oe.accumulated_value_and_grad(lambda w, x: w * x / x)
        assert value_and_grad(2.0, np.float32([0, 4]), weights=[0, 1]) == (2, 1)


def test_a_real_microbatch_that_gives_nan_is_not_hidden():
    assert np.isnan(linear()(2.0, np.float32([1, np.nan, 3]), weights=[1, 1, 0])).all()


@pytest.mark.parametrize("weights", [[1, -1], [0, -1], [0, np.nan], [1, np.inf]])
def test_a_bad_weight_is_an_error_or_gives_nan_if_it_is_traced(weights):
    run = functools.partial(linear(), 2.0, np.float32([1, 5]))
    with refused(r"weights\[1\] is .* Pass finite numbers >= 0"):
        jax.jit(lambda: run(weights=weights))()
    assert np.isnan(jax.jit(run)(weights=np.float32(weights))).all()


def test_each_microbatch_can_bring_its_own_key():
    keys = jax.random.split(jax.random.key(0), 3)
    value_and_grad = oe.accumulated_value_and_grad(lambda w, key: w * jax.random.normal(key))
    _, grad = value_and_grad(1.0, keys, weights=[1, 0, 1])
    assert_close(grad, (jax.random.normal(keys[0]) + jax.random.normal(keys[2])) / 2)


@pytest.mark.versions
def test_vmap_of_a_jitted_step_on_a_scanned_model():
    models = [make_params(), optax.tree.scale(0.5, make_params())]
    actual = jax.vmap(jax.jit(accumulated), (0, None))(in_a_stack(models), UNEQUAL)
    assert_close(actual, in_a_stack([large_batch(params, UNEQUAL) for params in models]))


def test_vmap_over_the_weights_alone():
    run = jax.vmap(lambda weights: linear()(2.0, np.float32([1, 5]), weights=weights)[1])
    assert run(np.float32([[3, 1], [0, 1], [0, 0]])).tolist() == [2, 5, 0]


@pytest.mark.versions
def test_a_derivative_through_the_gradient():
    def second_derivative(first):
        def penalty(params):
            return optax.tree.norm(first(params, UNEQUAL)[1])

        return jax.jit(jax.grad(penalty))(make_params())

    actual, expected = second_derivative(accumulated), second_derivative(large_batch)
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_the_derivative_by_the_weights():
    run = jax.grad(lambda weights: linear()(1.0, np.float32([1, 5]), weights=weights)[1])
    assert_close(run(np.float32([3, 1])), np.float32([-1, 3]) / 4)  # (x - mean) / total


@pytest.mark.versions
@pytest.mark.usefixtures("on_the_cpu")
def test_a_scanned_model_holds_one_tree_of_gradients():
    def loss_fn(layers, x):
        run_layer = jax.checkpoint(lambda x, kernel: (jnp.tanh(x @ kernel), None))
        return jax.lax.scan(run_layer, x, layers)[0].sum()

    layers, microbatches = jnp.ones((64, 32, 32)), jnp.ones((4, 1, 32))
    step = jax.jit(oe.accumulated_value_and_grad(loss_fn)).lower(layers, microbatches).compile()
    assert step.memory_analysis().temp_size_in_bytes < layers.nbytes / 4  # The one is the output.


def test_complex_and_unused_parameters():
    params = {"z": jnp.complex64(1 + 2j), "unused": np.ones(2), "absent": None}
    value_and_grad = oe.accumulated_value_and_grad(
        lambda params, x: x * abs(params["z"]) ** 2, sum_dtype="float32"
    )
    _, grads = value_and_grad(params, np.float32([1, 3]))
    assert_close(grads, {"z": np.complex64(4 - 8j), "unused": np.zeros(2), "absent": None})


@pytest.mark.usefixtures("standard_promotion")
def test_a_whole_equinox_model_gets_the_gradient_of_filter_grad():
    key = jax.random.key(0)
    model = eqx.nn.Sequential([eqx.nn.MLP(3, 2, 4, 1, key=key), eqx.nn.Dropout(inference=True)])
    x = jax.random.normal(key, (3, 2, 3))

    def loss_fn(model, x):
        return jnp.mean(jax.vmap(model)(x) ** 2)

    actual = eqx.filter_jit(oe.accumulated_value_and_grad(loss_fn))(model, x)
    expected = eqx.filter_value_and_grad(loss_fn)(model, x.reshape(6, 3))
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_close(jax.tree.leaves(actual), jax.tree.leaves(expected))


def test_only_the_first_argument_gets_a_gradient_as_under_lora():
    def loss_fn(adapter, microbatch, base):
        layers = base["layers"] + adapter["a"] @ adapter["b"]
        return mean_loss(base | {"layers": layers}, microbatch)

    adapter = {"a": jnp.full((2, 8, 1), 0.1), "b": jnp.full((2, 1, 8), 0.2)}
    actual = oe.accumulated_value_and_grad(loss_fn)(
        adapter, UNEQUAL, make_params(), weights=token_counts(UNEQUAL)
    )
    rows = jax.tree.map(np.concatenate, UNEQUAL)
    assert_close(actual, jax.value_and_grad(loss_fn)(adapter, rows, make_params()))


@pytest.mark.usefixtures("standard_promotion")
def test_linens_boxes_stay_on_the_gradients():
    layer = linen.Dense(
        2, kernel_init=linen.with_partitioning(jax.nn.initializers.ones, ("x", None))
    )
    x = jnp.arange(12.0).reshape(2, 2, 3)
    params = layer.init(jax.random.key(0), x)

    def loss_fn(params, x):
        return layer.apply(params, x).mean()

    actual = oe.accumulated_value_and_grad(loss_fn)(params, x)
    assert_close(actual, jax.value_and_grad(loss_fn)(params, x))


@pytest.mark.usefixtures("standard_promotion")
def test_the_scales_of_fp8_layers_are_an_error():
    layer, x = linen.Dense(2, dot_general_cls=linen.Fp8DirectDotGeneralOp), jnp.ones((2, 2, 3))
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)
    with refused("_overwrite_with_gradient.*fp8"):
        oe.accumulated_value_and_grad(lambda v, x: layer.apply(v, x).sum())(variables, x)


@pytest.mark.parametrize(
    ("microbatches", "weights", "message"),
    [
        ({"x": np.ones(2), "y": np.ones((3, 2))}, None, "axis of 2 at 'x', and of 3 at 'y'"),
        ({"x": np.ones(2), "step": 3}, None, "no leading axis at 'step'.*further argument"),
        ({"x": np.ones(2), "name": "train"}, None, "no leading axis at 'name'"),
        ({"key": jax.random.key(0)}, None, "no leading axis at 'key'"),
        (np.ones((0, 2)), None, "is empty at the root"),
        ({}, None, "holds no array"),
        (np.ones((2, 4)), np.ones((2, 4)), r"shape \(2, 4\), but there are 2 micro-batches"),
        (np.ones((2, 4)), 8, r"shape \(\), but there are 2"),
    ],
)
def test_bad_microbatches(microbatches, weights, message):
    with refused(message):
        linear()(1.0, microbatches, weights=weights)


@pytest.mark.parametrize(
    ("loss_fn", "options", "message"),
    [
        (lambda w, x: (w, x), {}, "returned a tuple as its loss.*has_aux=True"),
        (lambda w, x: w, {"has_aux": True}, "did not return a pair"),
        (lambda w, x: w * x, {}, r"shape \(3,\). Return one float"),
        (lambda w, x: x.argmax(), {}, "dtype int32"),
        (lambda w, x: w, {"has_aux": "yes"}, "Pass True or False"),
        ({"w": 1.0}, {}, "loss_fn is a dict"),
    ],
)
def test_bad_losses(loss_fn, options, message):
    with pytest.raises(TypeError, match=message):
        oe.accumulated_value_and_grad(loss_fn, **options)(1.0, np.ones((2, 3), np.float32))


def test_other_bad_arguments():
    for dtype in ("int32", "float8_e4m3fn", "floaty", 32):
        with refused("sum_dtype is .*at least 16 bits"):
            linear(sum_dtype=dtype)
    with refused("no array of floats.*parameters first"):
        accumulated(UNEQUAL, UNEQUAL)
    with pytest.raises(TypeError, match="Pass real numbers"):
        linear()(1.0, np.ones(2), weights=["1", "2"])
