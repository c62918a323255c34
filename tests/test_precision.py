"""Half-precision parameters, bfloat16 state, and decays close to 1."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ema as oe
from tests.helpers import assert_same_bits, averages, scan, train


def test_the_average_of_bfloat16_weights_moves():
    stored = averages(oe.ema(0.999), jnp.bfloat16(1), [2] * 1000)[-1]
    assert stored.dtype == jnp.float32
    assert stored == pytest.approx(1.6323, abs=1e-4)


@pytest.mark.parametrize("equal", [True, False])
@pytest.mark.parametrize(("decay", "every"), [(0.999, 1), (0.9999, 1), (0.999, 10)])
@pytest.mark.parametrize("shift", [1.0, -0.25])
def test_a_bfloat16_average_is_unbiased(equal, decay, every, shift):
    start = jnp.asarray(np.linspace(1, 1 if equal else 3, 4096).reshape(64, 64), jnp.bfloat16)
    start = start.astype(jnp.float32)
    tx = oe.ema(decay, update_every=every, state_dtype="bfloat16")
    advance = lambda _, state: oe.update_ema(tx, state, start + shift)  # noqa: E731
    end = jax.lax.fori_loop(0, 2000 * every, advance, tx.init(start)).ema_params
    assert end.dtype == jnp.bfloat16
    moved = np.mean(np.asarray(end, np.float64) - np.asarray(start))
    assert moved == pytest.approx(shift * (1 - decay**2000), rel=0.03)


@pytest.mark.parametrize(("state_dtype", "tolerance"), [(None, 1e-4), ("bfloat16", 0.03)])
def test_the_second_moment_follows_bfloat16_gradients_down(state_dtype, tolerance):
    scales = np.repeat([1.0, 0.1], [3000, 5000])[:, None]
    grads = (scales * np.random.default_rng(0).normal(size=(8000, 512))).astype(jnp.bfloat16)
    weights = 0.001 * 0.999 ** np.arange(8000)[::-1]
    expected = np.mean(weights @ grads.astype(np.float64) ** 2)
    tx, params = oe.nadam(state_dtype=state_dtype), jnp.ones(512, jnp.bfloat16)
    nu = scan(tx, params, grads, lambda p, state, u: state.nu.astype(float).mean())
    assert nu[-1] == pytest.approx(expected, rel=tolerance)


@pytest.mark.versions
def test_rounding_keeps_what_bfloat16_can_hold():
    full_nan = np.uint32(0x7FFFFFFF).view(np.float32)
    values = np.tile(np.float32([1, -0.0, 3 / 128, np.inf, -np.inf, full_nan]), 99)
    stored = averages(oe.ema(0.0, state_dtype="bfloat16"), jnp.ones_like(values), [values])[0]
    np.testing.assert_array_equal(stored.astype(jnp.float32), values)


@pytest.mark.parametrize("decay", [0.999999, oe.ema_linear_schedule(0.999999, 0.999999, 9)])
def test_the_complement_of_a_decay_is_not_taken_in_float32(decay):
    assert averages(oe.ema(decay), 0.0, [1])[0] == pytest.approx(1e-6, rel=1e-6)


@pytest.mark.versions
def test_compensation_keeps_movement_that_float32_cannot_hold():
    end = averages(oe.ema(0.999999, compensated=True), 1.0, np.full(100_000, 1.05))[-1]
    assert float(end) - 1 == pytest.approx(0.05 * (1 - 0.999999**100_000), rel=1e-4)


def test_a_wider_state_is_taken_as_given():
    with jax.enable_x64():
        params = jnp.ones(2, jnp.float32)
        new, state = train(oe.nadam(state_dtype="float64"), params, [params])
        assert new.dtype == jnp.float32
        assert_same_bits(state.nu, jnp.full(2, 1 - 0.999))


def test_a_bfloat16_first_moment_does_not_stall():
    # Each step moves it by a quarter of the gap between two bfloat16 numbers, or less.
    tx, params = oe.nadam(b1=0.999, state_dtype="bfloat16"), jnp.ones(4096)
    start = tx.init(params)._replace(mu=params.astype(jnp.bfloat16))
    advance = lambda _, state: tx.update(3 * params, state)[1]  # noqa: E731
    moved = jax.lax.fori_loop(0, 500, advance, start).mu.astype(float).mean() - 1
    assert moved == pytest.approx(2 * (1 - 0.999**500), rel=0.03)


def test_equal_elements_of_a_bfloat16_state_do_not_round_in_lockstep():
    targets = jnp.full((1, 64, 64), 1 + 2.0**-9)  # A quarter of the way to the next bfloat16.
    stored = averages(oe.ema(0.0, state_dtype="bfloat16"), jnp.ones((64, 64)), targets)[0]
    went_up = np.asarray(stored, np.float32) > 1
    assert went_up.mean() == pytest.approx(0.25, abs=0.03)
    for axis in (0, 1):
        assert went_up.any(axis).all()


def test_a_lone_bfloat16_element_is_unbiased_over_time():
    stored = averages(oe.ema(0.0, state_dtype="bfloat16"), 1.0, [1 + 2.0**-9] * 4000)
    assert np.mean(np.asarray(stored, np.float32) > 1) == pytest.approx(0.25, abs=0.03)


def test_rounding_has_a_slope_of_one():
    tx = oe.ema(0.75, state_dtype="bfloat16")
    assert (
        jax.grad(lambda x: oe.update_ema(tx, tx.init(1.0), x).ema_params.astype(float))(0.3) == 0.25
    )
