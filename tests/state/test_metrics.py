"""`ema_metrics`."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ema as oe
from tests.helpers import sgd_with_half, started, train

TX = sgd_with_half()
START = {"a": jnp.array([6.0]), "b": jnp.array([8.0, 0.0])}
# This takes the weights to (0, 8, 6), of norm 10, and the EMA to (3, 8, 3).
GRADS = {"a": jnp.array([6.0]), "b": jnp.array([0.0, -6.0])}


@pytest.mark.versions
@pytest.mark.parametrize("measure", [oe.ema_metrics, jax.jit(oe.ema_metrics)])
@pytest.mark.parametrize(
    "tx", [TX, optax.flatten(TX), optax.partition({0: TX, 1: TX}, {"a": 0, "b": 1})]
)
def test_count_decay_and_distance(tx, measure):
    assert measure(tx.init(START), START) == {"count": 0, "decay": 0, "distance": 0}
    params, state = train(tx, START, [GRADS])
    expected = {"count": 1, "decay": 0.5, "distance": pytest.approx(18**0.5 / 10)}
    assert measure(state, params) == expected


def test_leaves_that_are_not_averaged_count_in_the_norm_but_constants_do_not():
    params, state = train(TX, {"a": START["a"]}, [{"a": GRADS["a"]}])
    masks = jnp.array([-jnp.inf, jnp.finfo(jnp.float32).min])
    params |= {"frozen": jnp.array([10.0]), "masks": masks, "key": jax.random.key(0), "n": 3}
    assert oe.ema_metrics(state, params)["distance"] == pytest.approx(0.3)


def test_the_distance_is_of_the_stored_values():
    state = started(oe.ema(), jnp.full(4, 1 + 2.0**-12))
    assert oe.ema_metrics(state, jnp.ones(4, jnp.bfloat16))["distance"] == 2.0**-12


def test_weights_of_zero_and_weights_that_have_diverged():
    state = oe.ema().init(jnp.zeros(2))
    assert oe.ema_metrics(state, jnp.zeros(2))["distance"] == 0
    assert jnp.isnan(oe.ema_metrics(state, jnp.array([jnp.inf, 0]))["distance"])


def test_a_late_label_does_not_set_the_count():
    tx = optax.partition({0: TX, 1: TX}, {"a": 0, "b": 1})
    params, state = train(tx, START, [GRADS] * 2)
    for late in ("inner_states/0/inner_state/1", "inner_states/1/inner_state/1"):
        metrics = oe.ema_metrics(oe.reset_ema(state, params, name=late), params)
        assert (metrics["count"], metrics["decay"]) == (2, 0.5)


@pytest.mark.extras
def test_a_named_average_on_the_host():
    tx = optax.named_chain(("fast", oe.ema(0.0)), ("slow", oe.ema(0.75, offload=True)))
    state = oe.update_ema(tx, tx.init(jnp.zeros(2)), jnp.ones(2))
    assert oe.ema_metrics(state, jnp.ones(2), name="slow")["distance"] == pytest.approx(0.75)


@pytest.mark.versions
def test_in_a_sweep_under_vmap():
    def distance(decay):
        tx = optax.chain(optax.sgd(1.0), oe.ema(decay))
        params, state = train(tx, START, [GRADS])
        return oe.ema_metrics(state, params)["distance"]

    distances = jax.jit(jax.vmap(distance))(jnp.array([0.0, 0.5]))
    assert distances.tolist() == pytest.approx([0, 18**0.5 / 10])
