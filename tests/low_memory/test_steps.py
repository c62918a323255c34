"""The steps of a narrow optimizer, beside those of Optax in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from benchmarks.gradients import INPUTS, SHAPE, STEPS, Comparison
from tests.helpers import assert_same_bits, decoded, gradients, numbers, random_like, train

NARROW = ("bfloat16", "int8")
each_format = pytest.mark.parametrize("state_dtype", NARROW)
ADAM = optax.scale_by_adam()


def updates_of(tx, grads, dtype="float32"):
    params = jnp.zeros(grads.shape[1:], dtype)

    def step(state, grad):  # On a CPU, `scan` would convert all of a bfloat16 stack on each step.
        updates, state = tx.update(grad.astype(dtype), state, params)
        return state, updates.astype(jnp.float32)

    return np.float64(jax.lax.scan(step, tx.init(params), grads)[1])


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.full] * (x == "Steady")) for x in INPUTS]
)
def test_a_step_has_the_length_of_float32s_and_no_spike(name):
    scale, rows = INPUTS[name].scale, 16  # The benchmark has more, of the same kind.
    grads = normal(STEPS, rows, SHAPE[1])
    grads *= np.float32([np.broadcast_to(scale(n), SHAPE)[:rows] for n in range(STEPS)])
    expected = updates_of(ADAM, grads)
    for state_dtype, noisiest in zip(NARROW, (0.06, 0.3), strict=True):
        comparison = Comparison(INPUTS[name].watched)
        for pair in zip(updates_of(oe.low_memory(ADAM, state_dtype), grads), expected, strict=True):
            comparison.add(*pair)
        length, noise, spike = comparison.figures()
        assert 0.95 <= length <= 1.10
        assert spike < 2
        assert noise < noisiest


@each_format
def test_a_dead_elements_update_becomes_exactly_zero(state_dtype):
    grads = normal(1200, 2, 64)
    grads[100:, 0, 0] = grads[100:, 1] = 0  # One element, and all of a row.
    updates = updates_of(oe.low_memory(ADAM, state_dtype), grads)
    assert np.all(updates[100, :, 0])
    assert not updates[-100:, 0, 0].any()
    assert not updates[-100:, 1].any()


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "state_dtype"),
    [("adamw", "float32"), ("adamw", "bfloat16"), ("adamw", "int8"), ("adafactor", "bfloat16")],
)
def test_with_bfloat16_weights_the_steps_keep_their_length(name, state_dtype):
    options = {"multiply_by_parameter_scale": False} if name == "adafactor" else {"weight_decay": 0}
    tx = getattr(optax, name)(1e-3, **options)
    grads = normal(7500, 8, 64)
    grads[2000:] /= 10
    expected = updates_of(tx, grads)[-500:]

    def length(tx):
        actual = updates_of(tx, grads, "bfloat16")[-500:]
        return np.vdot(actual, expected) / np.vdot(expected, expected)

    assert 0.95 <= length(oe.low_memory(tx, state_dtype)) <= 1.10
    assert length(tx) < 0.6


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_decay_far_below_an_updates_spacing_is_not_lost(dtype):
    tx = oe.low_memory(optax.lion(1.0, weight_decay=1e-4), "int8")
    ones = jnp.ones((512, 512), dtype)
    updates = tx.update(ones, tx.init(ones), ones)[0]
    assert updates.dtype == dtype
    assert -np.float64(updates).mean() - 1 == pytest.approx(1e-4, rel=0.05)


@each_format
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_one_bad_value_stays_bad_and_harms_no_other(state_dtype, bad):
    tx, grads = oe.low_memory(ADAM, state_dtype), normal(4, 2, 64)
    grads[:, 0, 0] = 0
    clean = updates_of(tx, grads)
    grads[1, 0, 0] = bad
    updates = updates_of(tx, grads)
    assert not np.isfinite(updates[1:, 0, 0]).any()
    updates[:, 0, 0] = 0
    np.testing.assert_array_equal(updates, clean)


@each_format
def test_zero_stays_zero_and_an_idle_step_keeps_the_values(state_dtype):
    tx = oe.low_memory(optax.MultiSteps(optax.adam(0.1), 2), state_dtype)
    grads = normal(3, 8, 64)
    grads[:, 0] = grads[:, :, 0] = 0
    before, after = (train(tx, grads[0], grads[:n])[1].inner_state.inner_opt_state for n in (2, 3))
    np.testing.assert_array_equal(numbers(after)[1:], numbers(before)[1:])
    np.testing.assert_array_equal(np.array(numbers(after)[1:]) != 0, [grads[0] != 0] * 2)


@each_format
def test_the_moments_and_the_leaves_are_rounded_independently(state_dtype):
    inner = optax.chain(optax.trace(0.0), optax.trace(0.0), optax.scale_by_adam(0.0, 0.0))
    tx, ones = oe.low_memory(inner, state_dtype), {k: jnp.ones((128, 128)) for k in "ab"}
    grads = optax.tree.full_like(ones, 1.3)
    runs = (numbers(train(tx, ones, [grads] * n)[1]) for n in (1, 2))
    moments = np.array([x.ravel() for run in runs for x in run if x.ndim])
    expected = np.array([1.3] * 6 + [1.3**2] * 2)
    np.testing.assert_allclose(moments.mean(axis=1), np.tile(expected, 2), rtol=2e-3)
    assert abs(np.corrcoef(moments) - np.eye(16)).max() < 0.1


@each_format
@pytest.mark.parametrize("tx", [optax.yogi(0.1), optax.rmsprop(0.1, initial_scale=1e-6)])
def test_a_moment_that_does_not_start_at_zero_keeps_its_start(state_dtype, tx):
    state = oe.low_memory(tx, state_dtype).init(jnp.ones((4, 64)))
    np.testing.assert_allclose(decoded(optax.tree.get(state, "nu")), 1e-6, rtol=1 / 16)


@each_format
def test_float64_weights_are_stepped_in_float64(state_dtype):
    with jax.enable_x64(True):
        params = random_like({"wide": np.ones((4, 64)), "plain": np.ones((4, 64), np.float32)}, 0)
        grads, tx = gradients(params, 2), oe.nadamw(0.1)
        with jax.numpy_dtype_promotion("strict"):
            first = train(oe.low_memory(tx, state_dtype), params, grads[:1])
            train(oe.low_memory(tx, state_dtype), first[0], grads[1:], first[1])
        assert_same_bits(first[0], train(tx, params, grads[:1])[0])
