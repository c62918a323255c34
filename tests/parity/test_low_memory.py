"""A torch run that goes on in a quarter of the optimizer's memory, and comes back."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import optax_ema as oe
from optax_ema import pytorch
from tests.helpers import bytes_of, decoded, relative_error, train

pytestmark = pytest.mark.usefixtures("standard_promotion")

ALGORITHMS = {
    "adam": (torch.optim.AdamW, optax.adamw(0.01, weight_decay=0.01)),
    "nadam": (torch.optim.NAdam, oe.nadam(0.01, per_leaf_count=True)),
}
PARAMS = {"kernel": jnp.zeros((128, 256)), "bias": jnp.zeros(256)}


def torch_run(name, steps):
    torch.manual_seed(0)
    model = torch.nn.Linear(128, 256)
    optimizer = ALGORITHMS[name][0](model.named_parameters(), lr=0.01)
    for _ in range(steps):
        torch_step(model, optimizer)
    return model, optimizer


def torch_step(model, optimizer):
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()
    return {name: param.grad for name, param in model.named_parameters()}


@pytest.mark.each_once
@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize(
    ("state_dtype", "share", "error"), [("bfloat16", 0.5, 2**-8), ("int8", 0.25, 2**-4)]
)
def test_there_and_back(name, state_dtype, share, error):
    (model, optimizer), convert = torch_run(name, 20), pytorch.by_name(PARAMS)
    tx = oe.low_memory(ALGORITHMS[name][1], state_dtype)
    load, export = (getattr(pytorch, f"{verb}_{name}") for verb in ("load", "export"))
    state = load(tx.init(PARAMS), optimizer.state_dict(), convert=convert)
    assert bytes_of(state) / (2 * bytes_of(PARAMS)) == pytest.approx(share, abs=0.01)
    squares = optimizer.state[model.weight]["exp_avg_sq"].T
    np.testing.assert_allclose(decoded(optax.tree.get(state, "nu")["kernel"]), squares, rtol=error)

    start = jax.tree.map(jnp.array, convert(model.state_dict()))
    grads = [jax.tree.map(jnp.array, convert(torch_step(model, optimizer))) for _ in range(5)]
    params, state = train(tx, start, grads, state)
    moved = (x["kernel"] - start["kernel"] for x in (params, convert(model.state_dict())))
    assert relative_error(*moved) < 2 * error

    back = torch_run(name, 0)[1]
    to_torch = pytorch.inverse(convert, model.state_dict())
    back.load_state_dict(export(state, back.state_dict(), convert=to_torch))
    (weight, _), expected = back.state.values(), optimizer.state[model.weight]
    assert weight["step"] == 25
    for key, field in (("exp_avg", "mu"), ("exp_avg_sq", "nu")):
        np.testing.assert_array_equal(
            weight[key].T, decoded(optax.tree.get(state, field)["kernel"])
        )
        assert relative_error(weight[key], expected[key]) < 2 * error


def test_an_optimizer_that_has_taken_no_step_loads_as_zeros():
    tx = oe.low_memory(ALGORITHMS["adam"][1], "int8")
    used = train(tx, PARAMS, [optax.tree.ones_like(PARAMS)])[1]
    state = pytorch.load_adam(
        used, torch_run("adam", 0)[1].state_dict(), convert=pytorch.by_name(PARAMS)
    )
    assert optax.tree.get(state, "count") == 0
    assert not decoded(optax.tree.get(state, "nu")["kernel"]).any()
