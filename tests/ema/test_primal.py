import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from tests.helpers import assert_same_bits, relative_error, scan, step, through_orbax, train

START, *NOISE = np.random.default_rng(0).normal(size=(1001, 32))
TOLERANCE = {"float32": 3e-6, "float64": 1e-13}


def descend(tx, dtype):
    """The parameters and the state after each step on noisy gradients of `y**2 / 2`."""

    def body(carry, noise):
        carry = step(tx, *carry, carry[0] + noise)
        return carry, carry

    start = jnp.asarray(START, dtype)
    return jax.lax.scan(body, (start, tx.init(start)), np.asarray(NOISE, dtype))[1]


def error_against_stored_z(primal, c, decay_at, dtype):
    """The worst error of the parameters and of the average, against a float64 loop."""
    a = y = z = START
    expected = []
    for n, noise in enumerate(NOISE):
        z = z - 0.1 * (y + noise)
        a = decay_at(n) * a + (1 - decay_at(n)) * z
        y = c * a + (1 - c) * z
        expected.append((y, a))
    params, state = descend(optax.chain(optax.sgd(0.1), primal), dtype)
    return relative_error(np.stack([params, oe.ema_params(state)], 1), expected, axis=2).max()


def test_the_values_of_the_papers_code():
    tx = optax.chain(optax.adam(0.1), oe.primal_averaging(oe.ema(0.9)))
    with jax.numpy_dtype_promotion("standard"):
        params, state = scan(tx, jnp.float32(1), jnp.array([1.0, 1, -2]), lambda p, s, u: (p, s))
    np.testing.assert_allclose(params, [0.963, 0.9197, 0.910529], atol=2e-6)
    assert oe.ema_params(state)[-1] == pytest.approx(0.954656, abs=2e-6)


LOOPS = {
    "the paper's": (oe.ema(0.9967), 0.7, lambda n: 0.9967),
    "stride": (
        oe.ema(0.9, update_after_step=4, update_every=3),
        0.5,
        lambda n: 1 if n % 3 else 0.9 * (n >= 4),
    ),
    "exact": (
        oe.ema(0.9, debias=True, compensated=True),
        0.9,
        lambda n: 1 - 0.1 / (1 - 0.9 ** (n + 1)),
    ),
}


@pytest.mark.each_once
@pytest.mark.parametrize("name", LOOPS)
def test_it_equals_a_loop_that_stores_z(name, dtype, record_property):
    average, c, decay_at = LOOPS[name]
    error = error_against_stored_z(oe.primal_averaging(average, c), c, decay_at, dtype)
    record_property(f"primal averaging, {name}, {dtype}", float(error))
    assert error < TOLERANCE[dtype.name]


@pytest.mark.usefixtures("standard_promotion")
def test_with_the_uniform_mean_it_is_schedule_free():
    with jax.enable_x64(True):
        inner = optax.adamw(0.01, b1=0.0, weight_decay=0.1)
        params, state = descend(
            optax.chain(inner, oe.primal_averaging(oe.presets.swa(), 0.9)), np.float64
        )
        expected, theirs = descend(optax.contrib.schedule_free(inner, 0.5, b1=0.9), np.float64)
        averages = jax.vmap(optax.contrib.schedule_free_eval_params)(theirs, expected)
        assert relative_error(params, expected, axis=1).max() < 1e-12
        assert relative_error(oe.ema_params(state), averages, axis=1).max() < 1e-12


def test_an_interpolation_of_zero_is_the_average_alone():
    average, grads = oe.ema(0.5), np.float32(NOISE[:3])
    assert_same_bits(
        *(train(tx, np.float32(START), grads) for tx in (oe.primal_averaging(average, 0), average))
    )


def test_a_small_update_of_a_large_weight_keeps_its_digits():
    tx = oe.primal_averaging(oe.ema(1.0))
    assert tx.update(1e-6, tx.init(1e3), 1e3)[0] == pytest.approx(3e-7, rel=1e-6)


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"offload": True}, marks=pytest.mark.extras), {"state_dtype": "bfloat16"}],
    ids=str,
)
def test_what_is_not_steered_keeps_its_update_also_on_a_skipped_step(options):
    lowest = jnp.finfo(jnp.float32).min
    params = {"w": 1.0, "masked": 1.0, "count": 1, "infinite": -jnp.inf, "still": 3.0, "none": 1.0}
    params = jax.tree.map(jnp.asarray, params | {"lowest": lowest})
    updates = params | {"infinite": jnp.float32(1), "none": None}
    updates |= dict.fromkeys(["still", "lowest"], jnp.float32(0))
    mask = {name: name != "masked" for name in params}
    tx = oe.primal_averaging(oe.ema(0.5, update_every=2, mask=mask, **options), 0.5)

    first, state = tx.update(updates, tx.init(params), params)
    second, state = tx.update(updates, state, params | {"w": 1.75, "count": 2, "none": 5.0})
    assert (first, second) == (updates | {"w": 0.75}, updates | {"w": 0.5})
    averages = oe.ema_params(state, params)
    assert averages.pop("lowest") == pytest.approx(lowest, rel=2**-7)
    assert averages == {
        "w": 1.5,
        "masked": 1,
        "count": 2,
        "infinite": -np.inf,
        "still": 3,
        "none": 1,
    }


def midway(tx, average):
    return tx.init(average)._replace(ema_count=jnp.int32(1))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"update_every": 2, "compensated": True},
        {"state_dtype": "bfloat16"},
        pytest.param({"offload": True, "update_every": 2}, marks=pytest.mark.extras),
    ],
    ids=str,
)
def test_it_starts_from_the_weights_of_its_first_update(options):
    tx, loaded = oe.primal_averaging(oe.ema(0.99, **options)), dict.fromkeys("ab", jnp.full(2, 5.0))
    state = tx.init(optax.tree.zeros_like(loaded))
    for _ in range(3):
        updates, state = tx.update({"a": jnp.zeros(2), "b": None}, state, loaded)
        assert not updates["a"].any()
    assert_same_bits(oe.ema_params(state, loaded), loaded)


def test_an_average_that_is_not_finite_starts_again_at_the_parameters():
    tx = oe.primal_averaging(oe.ema(0.5))
    params, state = train(tx, jnp.zeros(2), [jnp.ones(2)], midway(tx, jnp.array([np.inf, np.nan])))
    assert params.tolist() == oe.ema_params(state).tolist() == [1, 1]


def test_an_infinite_constant_leaves_the_derivative_in_the_interpolation_finite():
    def weight(c):
        tx = oe.primal_averaging(oe.ema(0.5), c)
        return train(tx, jnp.array([0, -np.inf]), [jnp.array([1.0, 0])])[0][0]

    assert jax.grad(weight)(0.7) == pytest.approx(-0.5)  # The weight is c / 2 + (1 - c).


def test_a_bfloat16_averages_rounding_does_not_reach_z():
    tx = oe.primal_averaging(oe.ema(0.99, state_dtype="bfloat16"))
    changes = np.float32(NOISE) / 100
    y, a = scan(tx, jnp.ones(32), changes, lambda p, s, u: (p, s.ema_params.astype(float)))
    assert relative_error((y - 0.7 * a) / 0.3, 1 + np.cumsum(changes, 0), axis=1).max() < 1e-5


def test_bfloat16_weights_move_by_the_right_mean():
    tx = oe.primal_averaging(oe.ema(0.9))
    params = scan(tx, jnp.ones(4096, jnp.bfloat16), jnp.full((200, 4096), 2**-10, jnp.bfloat16))
    # The average lags d / (1 - d) = 9 steps behind z.
    assert np.float64(params[-1]).mean() - 1 == pytest.approx((200 - 0.7 * 9) / 1024, rel=0.03)


@pytest.mark.usefixtures("standard_promotion")
def test_accumulated_and_resumed_in_the_middle_it_takes_the_same_steps(tmp_path):
    tx = optax.chain(oe.nadam(0.1), oe.primal_averaging(oe.ema(0.9)))
    start, grads, halves = jnp.float32(START), np.float32(NOISE[:6]), optax.MultiSteps(tx, 2)
    saved = train(halves, start, grads[:3])
    params, state = through_orbax(tmp_path, saved, (start, halves.init(start)))
    params, state = train(halves, params, grads[3:], state)
    assert_same_bits((params, state), train(halves, start, grads))
    expected = train(tx, start, grads.reshape(3, 2, -1).mean(1))
    chex.assert_trees_all_close((params, state.inner_opt_state), expected, atol=1e-6)


def test_its_state_is_the_averages_own():
    average, start = oe.ema(0.9, debias=True, compensated=True), jnp.float32(START)
    tx = oe.primal_averaging(average)
    assert_same_bits(tx.init(start), average.init(start))
    state = train(tx, start, [start] * 2)[1]
    assert_same_bits(oe.migrate(average.init(start), state).opt_state, state)


def coast(tx, start, push, steps):
    """The parameters and the average, `steps` and twice that after 100 updates of `push`."""

    def run(carry, update, steps):
        updates = jnp.full_like(start, update)
        return jax.lax.fori_loop(0, steps, lambda _, carry: step(tx, *carry, updates), carry)

    run = jax.jit(run)
    first = run(run((start, tx.init(start)), push, 100), 0.0, steps)
    return [np.float64([y, oe.ema_params(state)]) for y, state in (first, run(first, 0.0, steps))]


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"compensated": True}, {"update_every": 2}], ids=str)
def test_without_updates_it_comes_to_rest_at_z(options):
    start = jnp.linspace(1.1, 1.9, 64)
    tx = optax.chain(optax.sgd(1e-4), oe.primal_averaging(oe.ema(0.9967, **options)))
    halfway, end = coast(tx, start, -1.0, 500_000)
    np.testing.assert_allclose(end - np.float64(start), 0.01, rtol=0.03)
    np.testing.assert_array_equal(end, halfway)


@pytest.mark.long
@pytest.mark.parametrize(
    ("dtype", "state_dtype", "after"),
    [
        ("float16", None, []),
        ("bfloat16", None, []),
        ("bfloat16", None, [oe.stochastic_rounding()]),
        ("bfloat16", "bfloat16", []),
    ],
)
def test_so_do_narrow_weights(dtype, state_dtype, after):
    start = jnp.full(2048, 1, dtype)
    tx = optax.chain(oe.primal_averaging(oe.ema(0.9, state_dtype=state_dtype)), *after)
    halfway, end = coast(tx, start, 2**-7, 1000)
    np.testing.assert_array_equal(end, halfway)
    np.testing.assert_allclose(end.mean(axis=1) - 1, 100 * 2**-7, rtol=0.01)


def test_bfloat16_weights_that_would_round_up_on_every_step_stop_at_z():
    # In units of 2**-7, the gap is 3 and z is 10 away. The average moves by 1, the weight by 0.7.
    tx, ones = oe.primal_averaging(oe.ema(0.9)), jnp.ones(4096, jnp.bfloat16)
    advance = lambda _, carry: step(tx, *carry, jnp.zeros_like(ones))  # noqa: E731
    params, _ = jax.lax.fori_loop(0, 1000, advance, (ones + 3 * 2**-7, midway(tx, ones)))
    assert (np.float64(params).mean() - 1) * 2**7 == pytest.approx(10, rel=0.03)


def test_a_decay_that_is_nan_once_does_not_reach_the_parameters():
    tx = oe.primal_averaging(oe.ema(lambda n: jnp.where(n == 0, jnp.nan, 0.5)), 0.5)
    params, state = train(tx, jnp.float32(0), jnp.ones(3))
    assert (params, state.ema_params) == (2.75, 2.5)  # Both start again at 2, and z goes to 3.


def test_bfloat16_weights_get_about_three_times_the_noise_of_a_plain_averages():
    def noise_of(tx):
        start, small = jnp.ones(1000, jnp.bfloat16), jnp.full((400, 1000), 2**-10, jnp.bfloat16)
        return np.float64(scan(tx, start, small)[-1]).std()

    assert 2.5 < noise_of(oe.primal_averaging(oe.ema(0.9))) / noise_of(oe.ema(0.9)) < 3.5
