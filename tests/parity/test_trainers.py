"""Checkpoints as real trainers leave them: nameless, sharded, or with more than weights."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import optax_ema as oe
from optax_ema import pytorch

pytestmark = pytest.mark.usefixtures("standard_promotion")

LINEAR = {"kernel": jnp.zeros((3, 2)), "bias": jnp.zeros(2)}


def trained(model, groups=None):
    adamw = torch.optim.AdamW(groups or model.named_parameters())
    model(torch.ones(3)).sum().backward()
    adamw.step()
    return adamw.state_dict()


def test_a_trainers_two_groups_blame_the_order_first():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 2))
    saved = trained(model, [{"params": [getattr(x, n) for x in model]} for n in ("weight", "bias")])
    params = [LINEAR, LINEAR | {"kernel": jnp.zeros((2, 2))}]
    state, convert = optax.adam(1.0).init(params), pytorch.by_name(params)
    names, order = [name for name, _ in model.named_parameters()], "^Check the order of param_names"
    with pytest.raises(ValueError, match=f"{order} first, .*one group after another"):
        pytorch.load_adam(state, saved, convert=convert, param_names=names)
    state = pytorch.load_adam(state, saved, convert=convert, param_names=names[::2] + names[1::2])
    back = pytorch.inverse(convert, model.state_dict())
    with pytest.raises(ValueError, match=order):
        pytorch.export_adam(state, saved, convert=back, param_names=names)
    shadows = {"shadow_params": list(model.parameters()), "num_updates": 1}
    with pytest.raises(ValueError, match=f"{order} first, .*named_parameters"):
        pytorch.load_ema(oe.ema().init(params), shadows, convert=convert, param_names=names[::-1])


@pytest.fixture
def sharded():
    """FSDP2's kind of tensor, in a group of one process that opens no connection."""
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield lambda tensor: distribute_tensor(tensor, init_device_mesh("cpu", (1,)), [Shard(0)])
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sharded_state_is_named_with_its_remedy(sharded, dtype):
    saved, state = trained(torch.nn.Linear(3, 2)), optax.adam(1.0).init(LINEAR)
    entry, moment = saved["state"][1], saved["state"][1]["exp_avg"].to(dtype)
    entry["exp_avg"] = sharded(moment)
    with pytest.raises(TypeError, match=r"'exp_avg of bias' is a DTensor.*\.full_tensor\(\)"):
        pytorch.load_adam(state, saved, convert=pytorch.by_name(LINEAR))
    entry["exp_avg"] = entry["exp_avg"].full_tensor()
    state = pytorch.load_adam(state, saved, convert=pytorch.by_name(LINEAR))
    np.testing.assert_array_equal(state[0].mu["bias"], moment.float())


def test_what_numpy_lacks_is_ignored_unless_it_is_used():
    model, convert = torch.nn.Linear(3, 2), pytorch.by_name(LINEAR)
    saved, float8 = trained(model), torch.ones(2).to(torch.float8_e4m3fn)
    extras = {"cache": float8, "_extra_state": {"a": [1, torch.ones(1)]}}
    extras |= {"a._extra_state": io.BytesIO(), "b._extra_state": torch.ones(1, dtype=torch.uint8)}
    weights = model.state_dict() | extras
    with pytest.raises(ValueError, match="'cache' would be lost"):
        convert(weights)
    loaded = pytorch.load_weights(LINEAR, weights, ignore="cache")
    np.testing.assert_array_equal(loaded["bias"], weights["bias"])
    assert list(pytorch.inverse(convert, weights)(LINEAR)) == ["weight", "bias"]
    adam, average = optax.adam(1.0).init(LINEAR), oe.ema().init(LINEAR)
    assert pytorch.load_adam(adam, saved, convert=convert, weights=weights)[0].count == 1
    averaged = model.state_dict() | {"_extra_state": None}
    assert pytorch.load_ema(average, averaged, convert=convert, weights=weights, step=2)[0] == 2

    used = weights | {"bias": float8}
    del saved["state"][1], averaged["bias"]
    for call in (
        lambda: convert(used),
        lambda: pytorch.inverse(convert, used),
        lambda: pytorch.load_adam(adam, saved, convert=convert, weights=used),
        lambda: pytorch.load_ema(average, averaged, convert=convert, weights=used, step=2),
        lambda: pytorch.load_ema(average, used, convert=convert, step=2),
    ):
        with pytest.raises(
            (TypeError, ValueError), match=r"'bias' is .*float8_e4m3fn.*\.float\(\)"
        ):
            call()


def test_torch_rounds_loaded_moments_to_the_dtype_of_its_weights():
    model = torch.nn.Linear(3, 2).bfloat16()
    adamw, tx = torch.optim.AdamW(model.named_parameters()), optax.adam(1.0)
    back = pytorch.inverse(pytorch.by_name(LINEAR), model.state_dict())
    state = tx.update(jax.tree.map(jnp.ones_like, LINEAR), tx.init(LINEAR))[1]
    adamw.load_state_dict(pytorch.export_adam(state, adamw.state_dict(), convert=back))
    assert adamw.state[model.bias]["exp_avg"].tolist() == [float(jnp.bfloat16(0.1))] * 2
    weights = back(optax.tree.full_like(LINEAR, 3, jnp.bfloat16))
    model.load_state_dict({name: torch.tensor(np.float32(x)) for name, x in weights.items()})
    assert model.bias.tolist() == [3, 3]
