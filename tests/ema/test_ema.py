import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from tests.helpers import assert_same_bits, averages, gradients, scan, sgd_with_half, states, train

close = functools.partial(np.testing.assert_allclose, rtol=1e-6)
OPTIONS = [{}, {"update_every": 2}, {"debias": True}, {"compensated": True}]


def test_it_averages_the_updated_parameters():
    record = lambda params, state, updates: (params, oe.ema_params(state))  # noqa: E731
    params, average = scan(sgd_with_half(), jnp.float32(0), jnp.array([1.0, 3.0]), record)
    assert (params.tolist(), average.tolist()) == ([-1, -4], [-0.5, -2.25])


def test_updates_pass_through():
    tx, updates = oe.ema(), jnp.array([-0.0, jnp.nan, 1e-42])
    assert_same_bits(jax.jit(tx.update)(updates, tx.init(jnp.ones(3)), jnp.ones(3))[0], updates)


def test_before_the_start_it_is_the_live_weights():
    tx = optax.chain(oe.nadam(), oe.ema(0.999, update_after_step=1000))
    record = lambda params, state, updates: (params, oe.ema_params(state))  # noqa: E731
    assert_same_bits(*scan(tx, jnp.ones(4), jnp.ones((100, 4)), record))


def test_the_schedule_counts_calls_and_not_updates():
    tx = oe.ema(oe.ema_linear_schedule(0.5, 1.0, 4), update_every=2)
    history = states(tx, 0.0, jnp.arange(1.0, 6))
    close(history.ema_params, [0.5, 0.5, 1.125, 1.125, 1.125])
    close(history.ema_decay, [0.5, 0.5, 0.75, 0.75, 1])
    assert history.ema_count.tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("start", [0.0, 1e9, np.nan])
def test_debias_gives_the_initial_weights_no_weight(start):
    close(averages(oe.ema(0.9, debias=True), start, [1, 2]), [1, 1.526316])


def test_debias_waits_for_a_decay_below_one():
    tx = oe.ema(lambda k: jnp.where(k < 1, 1.0, 0.5), debias=True)
    close(averages(tx, 7.0, [1, 2, 5]), [7, 2, 4])


@pytest.mark.parametrize("seed", range(8))
def test_random_settings_follow_the_definition(seed):
    rng = np.random.default_rng(seed)
    start, every = rng.integers(0, 9), rng.integers(1, 5)
    decays, targets = rng.uniform(-0.2, 1.2, 40), rng.normal(size=40)
    expected, a = [], 3.0
    for n, x in enumerate(targets):
        if n % every == 0:
            d = 0 if n < start else np.clip(decays[n - start], 0, 1)
            a = d * a + (1 - d) * x
        expected.append(a)
    schedule = jnp.asarray(decays).__getitem__
    tx = oe.ema(schedule, update_after_step=start, update_every=every, compensated=seed % 2 == 1)
    np.testing.assert_allclose(averages(tx, 3.0, targets), expected, atol=1e-6)


@pytest.mark.each_once
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("eager", [False, True])
def test_copies_keeps_and_constants_are_exact(options, eager):
    def after(decay, start, target):
        tx = oe.ema(decay, **options)
        return functools.reduce(functools.partial(oe.update_ema, tx), [target] * 5, tx.init(start))[
            2
        ]

    constant = jnp.array([0.1, 1 / 3, -0.0, 0.0, 3e38, jnp.inf, -jnp.inf])
    with jax.disable_jit(eager):
        assert_same_bits(after(0.0, jnp.full(7, 1e9), constant), constant)
        assert_same_bits(after(1.0, constant, jnp.full(7, jnp.nan)), constant)
        assert_same_bits(after(0.9, constant, constant), constant)


@pytest.mark.versions
def test_an_infinite_constant_does_not_spoil_the_derivative_in_the_decay():
    def first(decay):
        return averages(oe.ema(decay), jnp.array([0, -jnp.inf]), [[1, -jnp.inf]])[0, 0]

    assert jax.grad(first)(0.9) == -1


@pytest.mark.versions
@pytest.mark.parametrize("precision", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("scale", [1, 1e-5])  # The second is subnormal in float16.
def test_a_copy_is_of_the_rounded_parameters(precision, scale):
    params = jnp.asarray(np.linspace(-scale, scale, 999), precision)
    tx = optax.chain(oe.nadam(scale / 9), oe.ema(0.0))
    params, state = train(tx, params, gradients(params, 3), jit=True)
    assert_same_bits(oe.ema_params(state), params.astype(jnp.float32))


@pytest.mark.versions
def test_update_ema_copies_what_is_not_a_float():
    def tree(seed):
        keys = {"typed": jax.random.key(seed), "raw": jax.random.PRNGKey(seed)}
        return keys | {"index": jnp.int32(2**24 + seed), "flag": jnp.bool(seed)}

    for options in OPTIONS:
        tx = oe.ema(0.9, **options)
        state = jax.jit(functools.partial(oe.update_ema, tx))(tx.init(tree(0)), tree(1))
        assert_same_bits(oe.ema_params(state), tree(1))
        assert_same_bits(oe.ema_params(oe.reset_ema(state, tree(0)), tree(1)), tree(0))


def test_a_masked_out_unit_vector_is_read_from_the_live_tree():
    tx = oe.ema(0.5, mask={"w": True, "u": False})
    live = {"w": jnp.float32(1), "u": jnp.array([0.0, 1.0])}
    state = oe.update_ema(tx, tx.init({"w": 0.0, "u": jnp.array([1.0, 0.0])}), live)
    assert state.ema_params["u"] == optax.MaskedNode()
    assert_same_bits(oe.ema_params(state, live), live | {"w": jnp.float32(0.5)})


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(oe.ema(0.5)),
        optax.masked(oe.ema(0.5), {"w": True}),
        optax.inject_hyperparams(oe.ema)(0.5),
        oe.switch_ema(oe.ema(0.5), 1),
        oe.primal_averaging(oe.ema(0.5)),
    ],
)
def test_update_ema_takes_a_wrapped_average(tx):
    state = oe.update_ema(tx, oe.update_ema(tx, tx.init({"w": 0.0}), {"w": 4.0}), {"w": 4.0})
    assert oe.ema_params(state) == {"w": 3}


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (sgd_with_half(), "Pass the EMA alone"),
        (optax.ema(0.5), "no EMA. It holds EmaState"),
    ],
)
def test_update_ema_refuses_anything_else(tx, message):
    with pytest.raises(ValueError, match=message):
        oe.update_ema(tx, tx.init(1.0), 2.0)


def test_a_switch_leaves_holes_and_infinite_constants_alone():
    params = {"w": 0.0, "live": 0.0, "mask": -jnp.inf}
    average = oe.ema(0.5, mask={"w": True, "live": False, "mask": True})
    tx = optax.chain(optax.sgd(1.0), oe.switch_ema(average, every=1, keep=0.5))
    grads = [{"w": g, "live": g, "mask": 0.0} for g in (1.0, 3.0)]
    assert train(tx, params, grads)[0] == {"w": (-4 - 2.25) / 2, "live": -4, "mask": -jnp.inf}


@pytest.mark.each_once
@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize(("sigma_rel", "g"), [(0.05, 16.972), (0.10, 6.937), (12**-0.5, 0)])
def test_the_impulse_response_of_a_power_average(sigma_rel, g, every):
    steps = 1000
    tx = oe.power_ema(sigma_rel, update_every=every)
    response = np.asarray(averages(tx, jnp.ones(steps), np.eye(steps))[-1], np.float64)
    time = np.arange(1, steps + 1) / steps
    assert np.sqrt(response @ (time - response @ time) ** 2) == pytest.approx(sigma_rel, rel=2e-3)
    last_of_stride = slice(every - 1, None, every)
    np.testing.assert_allclose(
        np.cumsum(response)[last_of_stride], time[last_of_stride] ** (g + 1), atol=1e-4
    )


def test_a_power_average_is_exact_late_in_a_run():
    tx = oe.power_ema(0.10)
    state = oe.update_ema(tx, tx.init(0.0)._replace(ema_count=jnp.int32(10**7 - 1)), 1.0)
    assert state.ema_params == pytest.approx(7.937e-7, rel=1e-4)
    assert state.ema_profile == {"sigma_rel": np.float32(0.10), "update_every": 1}


def test_a_skipped_step_does_not_advance_the_debiasing_weight():
    history = states(oe.ema(0.5, update_every=2, debias=True), 9.0, jnp.arange(1.0, 6))
    close(history.ema_weight, [0.5, 0.5, 0.75, 0.75, 0.875])
    close(history.ema_params[::2], [1, (1 + 2 * 3) / 3, (1 + 2 * 3 + 4 * 5) / 7])


def test_the_residual_counts_as_part_of_the_average():
    tx = oe.ema(0.75, compensated=True)
    state = oe.update_ema(tx, tx.init(1.0)._replace(ema_residual=jnp.float32(0.5)), 3.5)
    assert (state.ema_params, state.ema_residual) == (0.75 * 1.5 + 0.25 * 3.5, 0)


def test_the_residual_holds_what_rounding_left_out():
    tx = oe.ema(1 - 2.0**-30, compensated=True)
    state = oe.update_ema(tx, tx.init(1.0), 2.0)
    assert (state.ema_params, state.ema_residual) == (1, 2.0**-30)


def test_a_copy_drops_the_residual():
    tx = oe.ema(0.0, compensated=True)
    state = oe.update_ema(tx, tx.init(1e9)._replace(ema_residual=jnp.float32(16)), 0.1)
    assert (state.ema_params, state.ema_residual) == (np.float32(0.1), 0)


@pytest.mark.parametrize("keep", [0.25, 1.0])
def test_keep_is_the_share_of_the_live_parameters(keep):
    tx = optax.chain(optax.sgd(1.0), oe.switch_ema(oe.ema(0.5), every=1, keep=keep))
    assert train(tx, 0.0, [1.0, 3.0])[0] == keep * -4 + (1 - keep) * -2.25


@pytest.mark.parametrize("compensated", [False, True])
def test_after_a_decay_that_is_nan_the_average_starts_again(compensated):
    schedule = lambda n: jnp.where(n == 1, jnp.nan, 0.9)  # noqa: E731
    tx = oe.ema(schedule, debias=True, compensated=compensated)
    close(averages(tx, 0.0, [7, 7, 1, 2]), [7, np.nan, 1, 1.526316])
