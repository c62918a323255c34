import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe


@pytest.mark.usefixtures("standard_promotion")
def test_a_callable_model_is_a_tree_as_parameters_and_as_a_mask():
    model = eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_array)
    mask = oe.weight_decay_mask(params)
    assert callable(mask)
    tx = optax.chain(oe.nadamw(0.1, mask=mask), oe.ema(0.5, mask=mask))

    @eqx.filter_jit
    def train_step(model, state):
        grads = eqx.filter_grad(lambda model: model(jnp.ones(2)).sum())(model)
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    new, state = train_step(model, tx.init(params))
    averaged = oe.ema_params(state, new)
    before, after, mean = model.layers[1], new.layers[1], averaged.layers[1]
    np.testing.assert_allclose(mean.weight, (before.weight + after.weight) / 2, rtol=1e-6)
    np.testing.assert_allclose(mean.bias, before.bias - 0.10564518, atol=1e-6)
    assert averaged.activation is model.activation


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("optimizer", [optax.adam(0.1), oe.nadam(0.1)], ids=["optax", "ours"])
def test_low_memory_takes_a_model_with_its_functions(optimizer, tmp_path):
    model = eqx.nn.MLP(64, 1, 4, 1, activation=jnp.tanh, key=jax.random.key(0))
    grads = eqx.filter_grad(lambda model: model(jnp.ones(64)).sum())(model)

    def second_update(tx):
        fresh = tx.init(eqx.filter(model, eqx.is_array))
        eqx.tree_serialise_leaves(tmp_path / "state", tx.update(grads, fresh, model)[1])
        state = eqx.tree_deserialise_leaves(tmp_path / "state", fresh)
        return eqx.filter_jit(tx.update)(grads, state, model)[0].layers[0].weight, state

    update, state = second_update(oe.low_memory(optimizer, "int8"))
    assert optax.tree.get(state, "mu").layers[0].weight.codes.dtype == jnp.int8
    np.testing.assert_allclose(update, second_update(optimizer)[0], rtol=0.125)
