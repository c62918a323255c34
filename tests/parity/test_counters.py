"""The flat state dicts of torch.distributed.checkpoint, and the step of a trainer."""

import numpy as np
import optax
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState
from torch.distributed.checkpoint import state_dict as dcp

import optax_ema as oe
from optax_ema.pytorch import by_name, export_adam, export_nadam, inverse, load_adam, load_nadam

pytestmark = pytest.mark.usefixtures("standard_promotion")

ALGORITHMS = [
    (torch.optim.AdamW, optax.adamw(0.1), load_adam, export_adam),
    (torch.optim.NAdam, oe.nadam(0.1), load_nadam, export_nadam),
]
FLAT = dcp.StateDictOptions(flatten_optimizer_state_dict=True)


def trained(kind, steps):
    network = torch.nn.Sequential(torch.nn.Linear(3, 2))
    optimizer = kind(network.named_parameters())
    for _ in range(steps):
        network(torch.randn(4, 3)).square().sum().backward()
        optimizer.step()
    return network, optimizer


def model():
    return nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize(("kind", "tx", "load", "export"), ALGORITHMS)
def test_a_flat_state_dict_goes_in_and_out(kind, tx, load, export):
    network, original = trained(kind, steps=5)
    params = nnx.state(model())
    convert = by_name(params)
    flat = dcp.get_optimizer_state_dict(network, original, options=FLAT)
    assert "state.0.weight.exp_avg" in flat
    state = load(tx.init(params), flat, convert=convert)
    kernel = optax.tree.get(state, "mu")["layers"][0]["kernel"][...]
    np.testing.assert_array_equal(kernel.T, flat["state.0.weight.exp_avg"])

    other_network, other = trained(kind, steps=1)
    template = dcp.get_optimizer_state_dict(other_network, other, options=FLAT)
    exported = export(state, template, convert=inverse(convert, network.state_dict()))
    dcp.set_optimizer_state_dict(other_network, other, exported, options=FLAT)
    torch.testing.assert_close(other.state_dict()["state"], original.state_dict()["state"])


@pytest.mark.parametrize(("kind", "tx", "load", "export"), ALGORITHMS)
@pytest.mark.parametrize(("advance_counters", "expected"), [(True, 5), (False, 0)])
def test_the_step_of_a_trainer_is_set(kind, tx, load, export, advance_counters, expected):
    saved, params = trained(kind, steps=5)[1].state_dict(), nnx.state(model())
    options = {"convert": by_name(params), "advance_counters": advance_counters}
    optimizer = load(nnx.Optimizer(model(), tx, wrt=nnx.Param), saved, **options)
    assert optimizer.step[...] == expected

    ours, other = (
        TrainState.create(apply_fn=None, params=params, tx=x) for x in (tx, optax.sgd(1))
    )
    both = load({"actor": ours, "critic": other}, saved, **options)
    assert (both["actor"].step, both["critic"].step) == (expected, 0)
