"""Gradients and optimizers at the edge of what a narrow moment can serve."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from tests.helpers import decoded, through_flax, train
from tests.low_memory.test_steps import ADAM, normal, updates_of

ONES = jnp.ones((64, 64))


@pytest.mark.each_once
@pytest.mark.parametrize("ratio", [1e5, 1e6, 1e7])
@pytest.mark.parametrize("steady", [False, True])
@pytest.mark.parametrize(
    ("tx", "fields"),
    [(optax.adamax(1.0), None), (optax.amsgrad(1.0), {"mu": "signed"}), (ADAM, None)],
    ids=["adamax", "a first moment alone", "adam"],
)
def test_a_huge_column_makes_no_huge_step(tx, fields, steady, ratio):
    grads = normal(300, 16, 64) * (0.01 if steady else 1) + steady
    grads[..., 0] *= ratio
    narrow = updates_of(oe.low_memory(tx, "int8", fields=fields), grads)
    assert abs(narrow).max() <= 2 * abs(updates_of(tx, grads)).max()


@pytest.mark.parametrize("tx", [ADAM, optax.trace(0.9)], ids=["adam", "momentum"])
def test_small_moments_beside_a_large_column_still_have_no_bias(tx):
    grads = np.full((300, 64, 64), 1e-5, np.float32)
    grads[:50], grads[..., 0] = 0, 0.3  # So they have to rise from 0 in steps below the least code.
    narrow, full = (updates_of(x, grads)[150:, :, 1:] for x in (oe.low_memory(tx, "int8"), tx))
    assert narrow.mean() == pytest.approx(full.mean(), rel=0.05)


@pytest.mark.versions
@pytest.mark.parametrize("tx", [ADAM, optax.scale_by_rms(), oe.nadam(1.0)])
def test_a_gradient_whose_square_overflows_leaves_all_finite_and_harms_no_other(tx):
    narrow, grads = oe.low_memory(tx, "int8"), normal(20, 2, 64)
    grads[:, 0, 0] = 0
    clean = updates_of(narrow, grads)
    grads[5, 0, 0], grads[6:, 0, 0] = 3e19 if tx is ADAM else 3e21, 1
    updates = updates_of(narrow, grads)
    assert abs(updates[:, 0, 0]).max() < 1.1
    np.testing.assert_array_equal(updates[:6, :, 1:], clean[:6, :, 1:])
    np.testing.assert_allclose(updates[..., 1:], clean[..., 1:], atol=0.1)


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize(
    "make",
    [
        lambda dtype: optax.lion(0.1, mu_dtype=dtype),
        lambda dtype: optax.MultiSteps(optax.adam(0.1, mu_dtype=dtype), 2),
        lambda dtype: optax.sgd(0.1, 0.9, accumulator_dtype=dtype),
    ],
    ids=["lion", "adam", "momentum"],
)
def test_an_optimizer_that_rounds_first_is_refused(make, state_dtype):
    with pytest.raises(ValueError, match="to bfloat16 itself.*Leave out its mu_dtype"):
        oe.low_memory(make(jnp.bfloat16), state_dtype).init(ONES)
    oe.low_memory(make(jnp.float32), state_dtype).init(ONES)


def test_so_is_its_step_on_a_stored_state():
    state = oe.low_memory(optax.lion(0.1)).init(ONES)
    with pytest.raises(ValueError, match="Leave out its mu_dtype"):
        oe.low_memory(optax.lion(0.1, mu_dtype=jnp.bfloat16)).update(ONES, state, ONES)


def test_adabelief_is_refused_in_8_bits_and_has_its_steps_in_16():
    tx, grads = optax.adabelief(1.0), 1 + 0.01 * normal(6000, 2, 64)
    with pytest.raises(ValueError, match='AdaBelief.*"bfloat16"'):
        oe.low_memory(tx, "int8").init(ONES)
    narrow, full = (updates_of(x, grads)[-500:].mean() for x in (oe.low_memory(tx), tx))
    assert 0.9 < narrow / full < 1.05


def test_a_stored_adabelief_in_8_bits_still_migrates():
    count, adam = train(oe.low_memory(ADAM, "int8"), ONES, [ONES])[1]
    stored = oe.LowMemoryState(count, optax.ScaleByBeliefState(*adam))
    tx = oe.low_memory(optax.scale_by_belief())
    with pytest.raises(ValueError, match="migrate a stored state"):
        tx.update(ONES, stored, ONES)
    for old in (stored, through_flax(None, stored)):
        state, started, dropped = oe.migrate(tx.init(ONES), old)
        assert started == dropped == ()
        np.testing.assert_array_equal(decoded(state.inner_state.mu), decoded(adam.mu))


@pytest.mark.parametrize("half", ["bfloat16", "float16"])
@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.flatten], ids=["plain", "flattened"])
def test_schedule_free_needs_float32_weights(half, wrap):
    tx, halves = (
        oe.low_memory(wrap(optax.contrib.schedule_free_adamw(0.1))),
        {"w": ONES.astype(half)},
    )
    state = tx.init({"w": ONES})
    for call in (lambda: tx.init(halves), lambda: tx.update(halves, state, halves)):
        with pytest.raises(ValueError, match="Schedule-Free.*Keep the weights in float32"):
            call()
