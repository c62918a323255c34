import pickle
import re

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from tests.helpers import (
    DATA,
    TRANSFORMATIONS,
    assert_same_bits,
    gradients,
    random_like,
    read_sample,
    restored,
    template_of,
    through_flax,
    through_orbax,
    train,
)

PARAMS = random_like({"layers": [{"kernel": jnp.ones((4, 64)), "bias": jnp.ones(3)}]}, 0)


@pytest.fixture(params=[through_orbax, through_flax])
def round_trip(request, tmp_path):
    return lambda *arguments: request.param(tmp_path, *arguments)


@pytest.mark.each_once
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_resumed_run_is_bit_identical(name, round_trip):
    tx, grads = optax.chain(optax.sgd(0.1), TRANSFORMATIONS[name]()), gradients(PARAMS, 6)
    abstract = template_of(PARAMS)
    params, state = round_trip(train(tx, PARAMS, grads[:3]), (abstract, tx.init(abstract)))
    assert_same_bits(train(tx, params, grads[3:], state), train(tx, PARAMS, grads))


def test_the_average_is_read_from_a_checkpoint_without_a_template(round_trip):
    params = {"a": [jnp.zeros(2), jnp.zeros(3)], "b": {"w": jnp.zeros(())}, "c": jnp.zeros(1)}
    part = optax.chain(optax.sgd(1.0), oe.ema(0.5))
    tx = optax.partition(
        {"x": part, "y": part, "z": optax.sgd(1.0)}, {"a": "x", "b": "y", "c": "z"}
    )
    params, state = train(tx, params, [optax.tree.ones_like(params)])
    saved = round_trip({"opt_state": state})
    expected = optax.tree.full_like(params, -0.5) | {"c": params["c"]}
    assert_same_bits(oe.ema_params(saved, params, name=1), expected)
    assert oe.ema_params(saved)["b"] == {"w": -0.5}


def stored_run():
    """The run in data/state_v1, .msgpack and .pickle, which were saved after two steps."""
    tx = optax.chain(
        oe.nadam(0.1),
        oe.add_decoupled_weight_decay(0.0, 1.0),
        oe.ema(0.5, mask={"w": True, "hole": False}),
        oe.ema(0.5, debias=True, compensated=True),
        oe.ema(0.5, state_dtype="bfloat16"),
        oe.power_ema(12**-0.5),
    )
    return tx, {"w": jnp.ones(2), "hole": jnp.ones(1)}


@pytest.mark.versions
@pytest.mark.parametrize("library", ["orbax", "flax", "pickle"])
def test_the_stored_checkpoint_opens_and_continues(library):
    tx, ones = stored_run()
    params, state = read_sample(library, "state_v1", (ones, tx.init(ones)))
    params, state = train(tx, params, [ones], state)

    history = np.array([1, 0.89435482, 0.81598639, 0.74276468])
    np.testing.assert_allclose(params["w"], history[-1], rtol=1e-6)
    assert [part[0] for part in state] == [3] * 6
    for name, weights, rtol in [
        (2, [1, 1, 2, 4], 1e-6),
        (3, [0, 1, 2, 4], 1e-6),
        (4, [1, 1, 2, 4], 1e-2),
        (5, [0, 1, 1, 1], 1e-6),
    ]:
        average = oe.ema_params(state, params, name=name)["w"]
        np.testing.assert_allclose(average, np.average(history, weights=weights), rtol=rtol)


def test_a_new_pickle_names_the_modules_that_the_stored_one_names():
    tx, ones = stored_run()
    old, new = (DATA / "state_v1.pickle").read_bytes(), pickle.dumps(tx.init(ones))
    modules = [set(re.findall(rb"optax_ema[a-z_.]+", data)) for data in (old, new)]
    assert modules[0] == modules[1] != set()


def stored_leaf_run():
    """The run in data/leaf_state_v1 and .msgpack: two steps, of which `late` saw only the last."""
    return oe.nadam(0.1, per_leaf_count=True), {"early": jnp.ones(2), "late": jnp.ones(1)}


@pytest.mark.versions
@pytest.mark.parametrize("library", ["orbax", "flax"])
def test_the_stored_state_with_a_count_for_each_leaf_opens_and_continues(library):
    tx, ones = stored_leaf_run()
    params, state = read_sample(library, "leaf_state_v1", (ones, tx.init(ones)))
    params, state = train(tx, params, [ones], state)
    np.testing.assert_allclose(params["early"], 0.74276468, rtol=1e-6)
    np.testing.assert_allclose(params["late"], 0.81598639, rtol=1e-6)
    assert (state.count, state.leaf_count) == (3, {"early": 3, "late": 2})


@pytest.mark.versions
def test_the_stored_checkpoint_migrates_whole_without_a_template():
    tx, ones = stored_run()
    saved = read_sample("flax", "state_v1", (ones, tx.init(ones)))[1]
    state, started, dropped = oe.migrate(tx.init(ones), restored(DATA / "state_v1")[1])
    assert_same_bits(state, saved)
    assert started == dropped == ()


@pytest.mark.versions
@pytest.mark.parametrize("library", ["flax", "pickle"])
def test_a_stored_state_at_a_count_of_0_keeps_the_values_that_it_holds(library):
    """data/unstarted_v1 was saved straight after `init` of weights of 1, and so has no mark."""
    tx, fives = optax.chain(optax.sgd(1.0), oe.ema(0.75)), {"w": jnp.full(2, 5.0)}
    state = read_sample(library, "unstarted_v1", tx.init(fives))
    assert oe.ema_params(state, fives)["w"].tolist() == [1, 1]
    for resumed in (state, oe.migrate(tx.init(fives), state).opt_state):
        _, stepped = train(tx, fives, [{"w": jnp.zeros(2)}], resumed, jit=True)
        assert oe.ema_params(stepped)["w"].tolist() == [2, 2]
