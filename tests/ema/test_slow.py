"""Averages whose steps are below the spacing of float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ema as oe
from tests.helpers import assert_same_bits, averages

STEPS = 10**6
TIME = np.arange(STEPS + 1) / STEPS
G = np.roots([1, 7, 16 - 0.1**-2, 12 - 0.1**-2]).real.max()  # EDM2's exponent for a width of 0.1.
DRIFT = 1 + 0.01 * TIME[1:]
FADING = 0.999999 ** (STEPS * (1 - TIME))


def last(tx, start, targets):
    """The average once it has followed `start` times each of `targets`."""

    def advance(state, target):
        return oe.update_ema(tx, state, start * target.astype(start.dtype)), None

    return jax.lax.scan(advance, tx.init(start), np.float32(targets))[0].ema_params


# Each average's total share in the steps up to each time, and the weights that it follows.
SLOW = {
    "swa": (oe.presets.swa(), TIME, DRIFT),
    "power": (oe.power_ema(), TIME ** (G + 1), DRIFT),
    "up": (oe.ema(0.999999), FADING, np.full(STEPS, 1.05)),
    "down": (oe.ema(0.999999), FADING, np.full(STEPS, 0.95)),
    "debiased": (oe.ema(0.999999, debias=True), (FADING - FADING[0]) / (1 - FADING[0]), DRIFT),
}


@pytest.mark.long
@pytest.mark.versions
@pytest.mark.parametrize("name", SLOW)
def test_after_a_million_steps_it_is_that_of_float64(name):
    tx, shares, targets = SLOW[name]
    start = np.float32([1, -1, 1.5, 0.02, 1e-8, 1e8])
    expected = start * (shares[0] + np.diff(shares) @ targets)
    np.testing.assert_allclose(last(tx, start, targets), expected, rtol=1e-4)


def test_so_are_both_parts_of_a_complex_number():
    end = last(oe.ema(0.999999), np.complex64(1 - 1j), np.full(STEPS // 10, 1.05))
    np.testing.assert_allclose(end / (1 - 1j) - 1, 0.05 * (1 - np.exp(-0.1)), rtol=0.02)


def test_the_weight_of_a_debiased_average_does_not_stall():
    tx = oe.ema(0.999999, debias=True)
    start = tx.init(1.0)._replace(ema_weight=jnp.float32(0.98))
    state = jax.lax.fori_loop(0, STEPS, lambda _, state: oe.update_ema(tx, state, 1.0), start)
    assert state.ema_weight == pytest.approx(1 - 0.02 / np.e, abs=1e-4)


@pytest.mark.parametrize(("start", "target"), [(1, 1.001), (1, 0.999), (0, -1e-3), (-0.0, 1e-3)])
def test_one_step_is_right_on_average_where_the_spacing_changes(start, target):
    tx = oe.ema(0.999999)

    def moved(count):
        state = tx.init(jnp.float32(start))._replace(ema_count=count)
        return oe.update_ema(tx, state, jnp.float32(target)).ema_params - start

    steps = np.float64(jax.vmap(moved)(jnp.arange(STEPS)))
    assert steps.mean() == pytest.approx(1e-6 * (target - start), rel=0.03)


@pytest.mark.long
def test_a_bfloat16_average_does_not_stall_either():
    tx = oe.ema(0.999999, state_dtype="bfloat16")
    start = np.float32(np.linspace(1, 1.9, 4096).astype(jnp.bfloat16))
    end = last(tx, start, np.full(STEPS // 2, 1.04))
    assert np.mean(np.float64(end) / start) - 1 == pytest.approx(
        0.04 * (1 - np.exp(-0.5)), rel=0.03
    )


def test_a_weight_that_never_changes_keeps_its_average():
    constant = np.float32([1, 0.1, 0, -0.0, 3e38, np.inf, -np.inf])
    assert_same_bits(last(oe.ema(0.999999), constant, np.ones(1000)), constant)


@pytest.mark.parametrize(
    ("decay", "moves"), [(0.9999, False), (1 - 2**-14, False), (0.99994, True)]
)
def test_only_a_slow_average_is_rounded_otherwise_than_pytorchs(decay, moves):
    # Each step is under half of the spacing at 1.5, so rounding to nearest drops it.
    assert (averages(oe.ema(decay), 1.5, [1.5005] * 100)[-1] != 1.5) == moves


def test_the_rounding_does_not_reach_the_derivatives():
    def moved(decay, target):
        tx = oe.ema(decay)
        return oe.update_ema(tx, tx.init(1.0), target).ema_params

    assert jax.grad(moved, (0, 1))(1 - 2.0**-20, 1.5) == (-0.5, 2.0**-20)
