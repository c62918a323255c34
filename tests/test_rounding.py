"""`stochastic_rounding`, the independence of rounding noise, and dtypes below 16 bits."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from tests.helpers import assert_same_bits, gradients, step, train

ONES = jnp.ones(4096, jnp.bfloat16)


@pytest.mark.parametrize("precision", [jnp.bfloat16, jnp.float32])
@pytest.mark.usefixtures("standard_promotion")
def test_bfloat16_weights_decay_only_with_it(precision):
    def mean_after(*rounding):
        tx = optax.chain(oe.nadamw(1e-3, weight_decay=0.1), *rounding)
        advance = lambda _, carry: step(tx, *carry, jnp.zeros(4096, precision))  # noqa: E731
        return jax.lax.fori_loop(0, 2000, advance, (ONES, tx.init(ONES)))[0].astype(float).mean()

    assert mean_after() == 1
    assert mean_after(oe.stochastic_rounding()) == pytest.approx((1 - 1e-4) ** 2000, rel=3e-3)


@pytest.mark.parametrize(("update", "gap"), [(2.0**-9, 2.0**-7), (-(2.0**-10), -(2.0**-8))])
def test_an_update_goes_to_a_neighbour_with_the_odds_of_its_size(update, gap):
    tx, updates = oe.stochastic_rounding(), jnp.full(4096, update, jnp.float32)
    rounded, state = tx.update(updates, tx.init(ONES), ONES)
    assert (rounded.dtype, state.rounding_count) == (jnp.float32, 1)
    assert set(rounded.tolist()) == {0, gap}
    assert np.mean(rounded == gap) == pytest.approx(0.25, abs=0.03)


def test_other_leaves_constants_and_zero_updates_pass_through():
    params = {
        "f32": jnp.ones(2),
        "int": jnp.ones(2, int),
        "half": jnp.array([0.1, -jnp.inf], jnp.bfloat16),
    }
    updates = {
        "f32": jnp.full(2, 1e-9),
        "int": jnp.ones(2, int),
        "half": jnp.zeros(2, jnp.bfloat16),
    }
    tx = oe.stochastic_rounding()
    assert_same_bits(tx.update(updates, tx.init(params), params)[0], updates)
    with pytest.raises(ValueError, match="params is None, but stochastic_rounding"):
        tx.update(updates, tx.init(params))


@pytest.mark.versions
@pytest.mark.parametrize("count", [0, 1, 1000])
def test_noise_is_independent_between_leaves_and_between_the_arrays_of_one(count):
    """Each of the twelve arrays is asked to store a value halfway between two bfloat16 numbers."""
    ones, half = {"a": ONES, "b": ONES}, {"state_dtype": "bfloat16"}

    def full(value):
        return {name: jnp.full(4096, value, jnp.float32) for name in ones}

    def at_count(tx):
        state = tx.init(ones)
        return state._replace(**{state._fields[0]: jnp.int32(count)})

    nadam, rounding, average = (
        oe.nadam(b1=0, b2=0, **half),
        oe.stochastic_rounding(),
        oe.ema(0.0, **half),
    )
    middle = 1 + 2.0**-8
    # Both add a decay of -2**-8 to an update of -1.
    decays = oe.nadamw(1.0, 0, 0, weight_decay=2**-8), oe.add_decoupled_weight_decay(2**-8, 1)
    trees = [
        decays[0].update(ones, at_count(decays[0]), ones)[0],
        decays[1].update(jax.tree.map(jnp.negative, ones), at_count(decays[1]), ones)[0],
        nadam.update(full(middle), at_count(nadam))[1].mu,
        nadam.update(full(middle**0.5), at_count(nadam))[1].nu,
        rounding.update(full(middle - 1), at_count(rounding), ones)[0],
        oe.update_ema(average, at_count(average), full(middle)).ema_params,
    ]
    for a, b in itertools.combinations(np.float32(jax.tree.leaves(trees)), 2):
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.07  # 4.5 standard deviations.


@pytest.mark.each_once
@pytest.mark.versions
@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
)
@pytest.mark.parametrize("jit", [False, True])
def test_every_finite_float8_is_averaged_unchanged(name, jit):
    values = np.arange(256, dtype=np.uint8).view(getattr(jnp, name))
    params = jnp.asarray(values[np.isfinite(values.astype(np.float32))])
    tx, zeros = oe.ema(0.5), jnp.zeros(params.shape)
    state = (jax.jit(tx.update) if jit else tx.update)(zeros, tx.init(params), params)[1]
    np.testing.assert_array_equal(oe.update_ema(tx, state, params).ema_params, params.astype(float))


def test_the_average_follows_the_rounded_weights():
    tx = optax.chain(oe.nadam(), oe.stochastic_rounding(), oe.ema(0.0))
    params, state = train(tx, ONES, [ONES] * 3, jit=True)
    assert_same_bits(oe.ema_params(state), params.astype(jnp.float32))


def went_up(shape, count=0, others=()):
    """Which elements of the leaf "w" round up, when all lie halfway between two bfloat16s."""
    tx = oe.ema(0.0, state_dtype="bfloat16")
    middle = {name: jnp.full(shape, 1 + 2.0**-8) for name in ("w", *others)}
    state = oe.update_ema(tx, tx.init(middle)._replace(ema_count=jnp.int32(count)), middle)
    return np.float32(state.ema_params["w"]) > 1


def test_a_leafs_noise_follows_its_path_and_not_its_place_in_the_tree():
    np.testing.assert_array_equal(went_up(4096, others=["a", "z"]), went_up(4096))


@pytest.mark.parametrize("shape", [(8, 4096), (4096, 8), (2, 4, 4096)])
def test_noise_is_independent_between_rows_columns_and_steps(shape):
    steps = np.stack([went_up(shape, count) for count in range(3)])
    lines = np.moveaxis(steps, 1 + shape.index(4096), -1).reshape(24, 4096)
    assert abs(lines.mean(axis=1) - 0.5).max() < 0.035  # 4.5 standard deviations, as below.
    assert abs(np.corrcoef(lines) - np.eye(24)).max() < 0.07


def test_an_axis_that_is_too_long_for_a_constant_has_the_same_noise():
    np.testing.assert_array_equal(went_up((2**16 + 1, 2))[:-1], went_up((2**16, 2)))


def test_a_tpus_shifts_give_the_noise_of_the_other_devices_products(monkeypatch):
    tx = optax.chain(
        oe.nadamw(state_dtype="bfloat16"),
        oe.ema(0.5, state_dtype="bfloat16"),
    )
    grads, calls = gradients(ONES, 1), []

    def on_a_tpu(bits, tpu, default):
        calls.append(tpu)
        return tpu(bits)

    with jax.disable_jit():
        expected = train(tx, ONES, grads)
        monkeypatch.setattr(jax.lax, "platform_dependent", on_a_tpu)
        assert_same_bits(train(tx, ONES, grads), expected)
    assert len(calls) == 5


def test_two_averages_in_one_chain_round_independently():
    tx = optax.chain(*(oe.ema(decay, state_dtype="bfloat16") for decay in (0.5, 0.625)))
    state = oe.update_ema(tx, tx.init(ONES), jnp.full(4096, 1 + 2.0**-7))
    assert abs(np.corrcoef(np.float32([each.ema_params for each in state]))[0, 1]) < 0.07


LOWEST = np.float32([np.finfo(np.float32).min, np.finfo(np.float32).max] * 64)


@pytest.mark.parametrize("placed", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
def test_the_largest_floats_stay_finite_in_a_bfloat16_average(placed):
    tx, params = oe.ema(0.5, update_after_step=1, state_dtype="bfloat16"), placed(LOWEST)
    other = tx.init(jax.device_put(jnp.zeros(128), jax.devices()[0]))
    for state in (
        tx.init(params),
        *(train(tx, params, [jnp.zeros(128)] * steps, jit=True)[1] for steps in (1, 3)),
        oe.reset_ema(other, params),
        jax.jit(oe.set_ema_params)(other, params),
        oe.migrate(other, oe.ema().init(params)).opt_state,
    ):
        # The largest bfloat16 has eight binary ones.
        expected = np.sign(LOWEST) * (2 - 2.0**-7) * 2.0**127
        np.testing.assert_array_equal(np.float32(state.ema_params), expected)


def test_nor_does_rounding_make_a_weight_or_a_moment_infinite():
    tx, weights = oe.stochastic_rounding(), jnp.full(128, jnp.finfo(jnp.bfloat16).min)
    assert not tx.update(jnp.full(128, -1e36), tx.init(weights), weights)[0].any()
    tx, grads = oe.nadam(b2=0, state_dtype="bfloat16"), jnp.full(128, 1.844e19)
    assert jnp.isfinite(tx.update(grads, tx.init(grads))[1].nu).all()


@pytest.mark.parametrize("state_dtype", ["bfloat16", "float32"])
def test_the_lowest_float64_stays_finite_in_a_narrower_average(state_dtype):
    with jax.enable_x64():
        params = jnp.full(2, jnp.finfo(jnp.float64).min)
        state = train(oe.ema(0.5, state_dtype=state_dtype), params, [jnp.zeros(2)])[1]
        np.testing.assert_array_equal(state.ema_params, jnp.finfo(state_dtype).min)
