import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.test_util import check_grads

import optax_ema as oe
from tests.helpers import assert_same_bits, relative_error, scan, train

close = functools.partial(np.testing.assert_allclose, rtol=3e-7)


@pytest.mark.versions
def test_first_steps_and_running_product():
    params, products = scan(oe.nadam(0.1), jnp.float32(1), jnp.ones(3), lambda p, s, u: (p, s[1]))
    close(params, [0.89435482, 0.81598639, 0.74276468])
    close(products[::2], [0.45007347, 0.09121429])


@pytest.mark.parametrize(("decoupled", "expected"), [(False, 0.89435483), (True, 0.99)])
def test_the_two_meanings_of_decay(decoupled, expected):
    tx = oe.nadam(0.1, weight_decay=0.1, decoupled_weight_decay=decoupled)
    close(train(tx, 1.0, [0.0])[0], expected)


@pytest.mark.parametrize("per_leaf_count", [False, True])
def test_a_zeroed_state_is_a_fresh_one(per_leaf_count):
    tx = oe.nadam(0.1, per_leaf_count=per_leaf_count)
    zeroed = optax.tree.zeros_like(train(tx, 1.0, [5.0])[1])
    close(train(tx, 1.0, [1.0], zeroed)[0], 0.89435482)
    close(train(tx, 1.0, [1.0] * 3, zeroed)[0], 0.74276468)


def test_a_complex_number_is_two_reals():
    close(train(oe.nadam(0.1), 1 + 1j, [3 + 4j])[0], 0.89435482 * (1 + 1j))


def test_eps_does_not_underflow_in_float16():
    params = scan(oe.nadam(0.1), jnp.float16(1), jnp.array([0, 1e-3], jnp.float16))
    assert params[0] == 1
    assert 0.8 < params[1] < 1


def test_the_rate_schedule_is_first_read_at_zero():
    def updates(rate):
        return scan(oe.nadam(rate), jnp.float32(1), jnp.ones(2), lambda p, s, u: u)

    close(updates(oe.warmup_cosine_schedule(0.01, 0.1, 10, 100)) / updates(1.0), [0.01, 0.019])


def test_scheduled_decay():
    tx = oe.nadamw(0.1, weight_decay=oe.cosine_weight_decay_schedule(0, 0.4, 2))
    close(scan(tx, jnp.float32(1), jnp.zeros(4)), [1, 0.98, 0.9408, 0.903168])


@pytest.mark.parametrize("rate", [0.0, 1e-3, 1.0])
def test_decay_apart_from_the_rate(rate):
    tx = optax.chain(oe.nadam(rate), oe.add_decoupled_weight_decay(0.1, 1.0))
    close(scan(tx, jnp.float32(1), jnp.zeros(2)), [0.9, 0.81])


def test_decoupled_decay_makes_adamw_of_adam():
    # Optax's schedules give float32 for an int32 count, and two programs may round that apart.
    def rate(count):
        return optax.linear_schedule(0.1, 0.0, 20)(count.astype(jnp.float64))

    grads = np.random.default_rng(0).normal(size=(20, 9))
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        ours = optax.chain(optax.adam(rate), oe.add_decoupled_weight_decay(0.3, rate))
        expected = scan(optax.adamw(rate, weight_decay=0.3), jnp.ones(9), grads)
        assert relative_error(scan(ours, jnp.ones(9), grads), expected) < 1e-12


def test_an_infinite_momentum_decay_is_optax_nadam():
    grads = np.random.default_rng(0).normal(size=(200, 9))
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        ours = scan(oe.nadam(0.01, momentum_decay=math.inf), jnp.ones(9), grads)
        assert relative_error(ours, scan(optax.nadam(0.01), jnp.ones(9), grads)) < 1e-12


def test_zero_betas_give_the_sign():
    tx = oe.scale_by_nadam(b1=0, b2=0, eps=0)
    close(scan(tx, jnp.float32(0), jnp.array([3.0, -0.5]), lambda p, s, u: u), [1, -1])


@pytest.mark.parametrize("seed", range(4))
def test_the_direction_does_not_depend_on_the_scale_of_the_gradients(seed):
    rng = np.random.default_rng(seed)
    tx, grads = oe.scale_by_nadam(*rng.uniform(0, 1, 2), eps=0), rng.normal(size=(150, 5))
    assert_same_bits(scan(tx, jnp.ones(5), grads * 2.0**20), scan(tx, jnp.ones(5), grads))


@pytest.mark.parametrize("tx", [oe.nadamw(), oe.add_decoupled_weight_decay(0.1, 0.1)])
def test_integer_and_bool_leaves_get_zeros_whatever_their_gradient(tx):
    params = {"w": jnp.ones(2), "n": jnp.array([3], jnp.int8), "b": jnp.array(True)}
    float0 = jax.grad(lambda params: params["w"].sum(), allow_int=True)(params)
    for grads in (params, float0):
        updates = tx.update(grads, tx.init(params), params)[0]
        assert_same_bits([updates["n"], updates["b"]], [jnp.zeros(1, jnp.int8), jnp.array(False)])


def test_a_gradient_of_none_leaves_its_parameter_alone():
    tx, params = optax.chain(oe.nadamw(), oe.ema(0.5)), {"a": 1.0, "b": 2.0}
    updates, state = tx.update({"a": 1.0, "b": None}, tx.init(params), params)
    assert (updates["b"], state[0].mu["b"], state[1].ema_params["b"]) == (None, 0, 2)


def test_derivatives_through_a_strided_chain_match_finite_differences():
    def averaged(params, rate, b2, decay):
        average = oe.ema(decay, update_every=2, debias=True, compensated=True)
        tx = optax.chain(oe.nadamw(rate, b2=b2), average)
        return scan(
            tx, params, jnp.sin(jnp.outer(jnp.arange(1.0, 6), params)), lambda p, s, u: s[1][2]
        )

    with jax.enable_x64():
        check_grads(jax.jit(averaged), (jnp.array([0.3, -0.7]), 0.1, 0.9, 0.8), order=2, eps=1e-6)


@pytest.mark.parametrize("size", [1e-16, 1e-17])
def test_the_floor_of_the_second_moment_leaves_the_smallest_that_float32_holds_alone(size):
    tx = oe.nadam(0.1, eps=0)  # The first moment of the square is 1e-37 at the least.
    update = tx.update(jnp.float32(size), tx.init(1.0))[0]
    assert update == pytest.approx(0.89435482 - 1, rel=1e-6)
