import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import optax_ema as oe
from tests.helpers import DATA, TRANSFORMATIONS, assert_same_bits, gradients, random_like, train

PARAMS = random_like({"layers": [{"kernel": jnp.ones((4, 3)), "bias": jnp.ones(3)}]}, 0)


def through_orbax(folder, tree, template=None):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint", template)


def through_flax(folder, tree, template=None):
    data = flax.serialization.to_bytes(tree)
    if template is None:
        return flax.serialization.msgpack_restore(data)
    return flax.serialization.from_bytes(template, data)


@pytest.fixture(params=[through_orbax, through_flax])
def round_trip(request, tmp_path):
    return lambda *arguments: request.param(tmp_path, *arguments)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_resumed_run_is_bit_identical(name, round_trip):
    tx, grads = optax.chain(optax.sgd(0.1), TRANSFORMATIONS[name]()), gradients(PARAMS, 6)
    abstract = jax.tree.map(ocp.utils.to_shape_dtype_struct, PARAMS)
    params, state = round_trip(train(tx, PARAMS, grads[:3]), (abstract, tx.init(abstract)))
    assert_same_bits(train(tx, params, grads[3:], state), train(tx, PARAMS, grads))


def test_the_average_is_read_from_a_checkpoint_without_a_template(round_trip):
    params = {"a": [jnp.zeros(2), jnp.zeros(3)], "b": {"w": jnp.zeros(())}, "c": jnp.zeros(1)}
    part = optax.chain(optax.sgd(1.0), oe.ema(0.5))
    tx = optax.partition(
        {"x": part, "y": part, "z": optax.sgd(1.0)}, {"a": "x", "b": "y", "c": "z"}
    )
    params, state = train(tx, params, [optax.tree.ones_like(params)])
    restored = round_trip({"opt_state": state})
    expected = optax.tree.full_like(params, -0.5) | {"c": params["c"]}
    assert_same_bits(oe.ema_params(restored, params, name=1), expected)
    assert oe.ema_params(restored)["b"] == {"w": -0.5}


@pytest.mark.parametrize("as_saved", [lambda state: state, nnx.to_pure_dict])
def test_an_nnx_checkpoint_without_a_template(tmp_path, as_saved):
    model = nnx.Sequential(nnx.Linear(2, 2, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0)))
    tx = optax.chain(optax.sgd(1.0), oe.ema(0.5, mask=oe.weight_decay_mask))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, optax.tree.ones_like(nnx.state(model)))
    restored = through_orbax(tmp_path, as_saved(nnx.state(optimizer)))
    nnx.update(model, oe.ema_params(restored, nnx.state(model)))
    assert np.all(model.layers[0].kernel[...] == -0.5)
    assert np.all(model.layers[0].bias[...] == -1)


def stored_run():
    """The run in data/state_v1 and data/state_v1.msgpack, which were saved after two steps."""
    tx = optax.chain(
        oe.nadam(0.1),
        oe.add_decoupled_weight_decay(0.0, 1.0),
        oe.ema(0.5, mask={"w": True, "hole": False}),
        oe.ema(0.5, debias=True, compensated=True),
        oe.ema(0.5, state_dtype="bfloat16"),
        oe.power_ema(12**-0.5),
    )
    return tx, {"w": jnp.ones(2), "hole": jnp.ones(1)}


@pytest.mark.parametrize("library", ["orbax", "flax"])
def test_the_stored_checkpoint_opens_and_continues(library):
    tx, ones = stored_run()
    template = (ones, tx.init(ones))
    if library == "orbax":
        with ocp.StandardCheckpointer() as checkpointer:
            params, state = checkpointer.restore(DATA / "state_v1", template)
    else:
        params, state = flax.serialization.from_bytes(
            template, (DATA / "state_v1.msgpack").read_bytes()
        )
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
