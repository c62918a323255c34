"""Weights in bfloat16 and float16 train under any average, and float16 updates are not lost."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from tests.helpers import assert_same_bits, gradients, random_like, step, train

pytestmark = pytest.mark.usefixtures("standard_promotion")
each_half = pytest.mark.parametrize("half", ["bfloat16", "float16"])
NADAMW, SGD, AVERAGE, ROUNDING = (
    oe.nadamw(1e-4),
    optax.sgd(1e-4),
    oe.ema(),
    oe.stochastic_rounding(),
)


def after(tx, dtype, gradient=1.0, steps=1000, start=1.0, gradient_dtype=None):
    """The parameters and the state after as many equal gradients."""
    params = {"w": jnp.full((64, 64), start, dtype)}
    grads = optax.tree.full_like(params, gradient, gradient_dtype)
    run = lambda _, carry: step(tx, *carry, grads)  # noqa: E731
    return jax.lax.fori_loop(0, steps, run, (params, tx.init(params)))


def mean(tree):
    return np.float64(tree["w"]).mean()


@pytest.mark.parametrize(
    ("optimizer", "half"),
    [
        pytest.param(NADAMW, "bfloat16", marks=pytest.mark.versions),
        pytest.param(NADAMW, "float16", marks=pytest.mark.versions),
        (oe.low_memory(optax.adamw(1e-4)), "bfloat16"),
        (oe.low_memory(optax.adamw(1e-4), "int8"), "bfloat16"),
    ],
)
def test_the_headline_chain_trains(optimizer, half):
    # Under a constant gradient, each step is the rate.
    assert 1 - mean(after(optax.chain(optimizer, AVERAGE), half)[0]) == pytest.approx(0.1, rel=0.03)


@each_half
def test_weights_decay(half):
    tx = optax.chain(SGD, oe.add_decoupled_weight_decay(0.1, 1e-3), AVERAGE)
    assert 1 - mean(after(tx, half, 0.0)[0]) == pytest.approx(1 - (1 - 1e-4) ** 1000, rel=0.03)


ENDINGS = {
    "rounding alone": [ROUNDING],
    "rounding and an average": [ROUNDING, AVERAGE],
    "two averages": [oe.power_ema(0.05), oe.power_ema(0.1)],
    "a clip": [optax.clip(5e-5), AVERAGE],
    "a cautious decay": [oe.add_decoupled_weight_decay(1.0, 1e-4, cautious=True), AVERAGE],
    "masked out": [oe.ema(mask={"w": False})],
    "a stride": [oe.presets.dalle2()],
    "a narrow average": [oe.ema(state_dtype="bfloat16")],
    "primal": [oe.primal_averaging(oe.ema(0.99))],
    "primal, masked out": [oe.primal_averaging(oe.ema(mask={"w": False}))],
    "switch": [oe.switch_ema(oe.ema(0.9), every=20, keep=0.25)],
}


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "half"),
    [*((name, "bfloat16") for name in ENDINGS)]
    + [(name, "float16") for name in ("rounding alone", "primal", "switch")],
)
def test_a_chain_moves_as_in_float32(name, half):
    tx = optax.chain(NADAMW, *ENDINGS[name])
    moved, expected = (1 - mean(after(tx, dtype, steps=2000)[0]) for dtype in (half, "float32"))
    assert expected > 0.09
    assert moved == pytest.approx(expected, rel=0.03)


FROZEN = {"w": False, "frozen": True}
FREEZING = {
    "before": optax.chain(NADAMW, optax.masked(optax.set_to_zero(), FROZEN), AVERAGE),
    "after": optax.chain(NADAMW, AVERAGE, optax.masked(optax.set_to_zero(), FROZEN)),
    "by label": optax.chain(
        optax.partition({False: NADAMW, True: optax.set_to_zero()}, FROZEN), AVERAGE
    ),
}


@pytest.mark.parametrize("name", FREEZING)
def test_frozen_weights_keep_their_bits(name):
    params = random_like(dict.fromkeys(FROZEN, jnp.ones(4096, jnp.bfloat16)), 0)
    new, state = train(FREEZING[name], params, [optax.tree.ones_like(params)] * 1000, jit=True)
    assert_same_bits(new["frozen"], params["frozen"])
    assert mean(params) - mean(new) == pytest.approx(0.1, rel=0.03)
    assert mean(params) - mean(oe.ema_params(state)) == pytest.approx(0.09, rel=0.05)


@pytest.mark.versions
@each_half
@pytest.mark.parametrize("gradient_dtype", [None, jnp.float32])
def test_all_averages_round_alike_and_follow_the_weights_as_stored(half, gradient_dtype):
    """The steps range from far below the weights' spacing to far above the weights."""
    params = random_like(jnp.ones(4096, half), 0)
    grads = optax.tree.cast(gradients(params, 4), gradient_dtype)
    grads = [grad * 10.0 ** (n - 3) for n, grad in enumerate(grads)]
    expected = train(ROUNDING, params, grads, jit=True)[0]
    new, state = train(
        optax.chain(oe.ema(0.0), oe.power_ema(), oe.ema(0.0)), params, grads, jit=True
    )
    assert_same_bits(new, expected)
    for name in (0, 2):
        assert_same_bits(oe.ema_params(state, name=name), new.astype(jnp.float32))


@each_half
def test_a_rounded_update_passes_through_a_second_rounding(half):
    params = random_like(jnp.ones(4096, half), 0)
    once = ROUNDING.update(random_like(params, 1), ROUNDING.init(params), params)[0]
    later = oe.StochasticRoundingState(jnp.int32(7))
    np.testing.assert_array_equal(ROUNDING.update(once, later, params)[0], once)


def test_update_ema_rounds_nothing_and_other_updates_keep_their_bits():
    params = {"half": jnp.ones(64, jnp.bfloat16), "full": jnp.ones(64)}
    updates = optax.tree.full_like(params, 1e-4)
    assert AVERAGE.update(updates, AVERAGE.init(params), params)[0]["full"] is updates["full"]
    assert oe.update_ema(AVERAGE, AVERAGE.init(params), updates).ema_params["half"][0] == float(
        jnp.bfloat16(1e-4)
    )


@pytest.mark.parametrize("tx", [ROUNDING, AVERAGE], ids=["rounding", "average"])
def test_a_state_that_is_made_afresh_does_not_repeat_its_noise(tx):
    def two_steps(params, updates):
        return train(tx, params, updates)[0], None

    noisy = -1e-4 * (1 + np.random.default_rng(0).standard_normal((1000, 2, 4096), np.float32))
    end = jax.lax.scan(two_steps, jnp.ones(4096, jnp.bfloat16), noisy.astype(jnp.bfloat16))[0]
    moved = 1 - np.float64(end)
    assert moved.mean() == pytest.approx(0.2, rel=0.03)
    assert moved.min() > 0
    # Independent roundings give sqrt(2000 * E|u| * 2**-8) = 0.03.
    assert moved.std() < 0.05


@pytest.mark.long
@pytest.mark.parametrize(
    "tx",
    [oe.nadamw(1e-5, weight_decay=0.1), oe.add_decoupled_weight_decay(0.1, 1e-5)],
    ids=["nadamw", "decay"],
)
def test_float16_gradients_decay_float32_weights(tx):
    params = after(tx, "float32", 0.0, 20_000, 0.02, jnp.float16)[0]
    assert 1 - mean(params) / 0.02 == pytest.approx(1 - (1 - 1e-6) ** 20_000, rel=0.03)


@pytest.mark.parametrize(
    ("tx", "gradient", "expected"),
    [
        (oe.nadam(1e-8, b1=0, b2=0), 1.0, -1e-8),
        (oe.primal_averaging(oe.ema(1.0), 0.75), 2.0**-24, 2.0**-26),
    ],
    ids=["nadam", "primal"],
)
def test_a_step_below_the_smallest_float16_is_right_on_average(tx, gradient, expected):
    params = after(tx, "float32", gradient, 100, 0.0, jnp.float16)[0]
    assert mean(params) == pytest.approx(100 * expected, rel=0.03)


@pytest.mark.parametrize("wide", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "tx", [NADAMW, oe.add_decoupled_weight_decay(1, 1), ROUNDING, AVERAGE, oe.low_memory(SGD)]
)
def test_a_float8_gradient_of_a_wider_weight_is_an_error(tx, wide):
    params = {"w": jnp.ones(2, wide)}
    with pytest.raises(ValueError, match="gradient at 'w' is float8.*Cast the gradients up"):
        tx.update({"w": jnp.zeros(2, jnp.float8_e4m3fn)}, tx.init(params), params)
