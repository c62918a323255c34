"""A torch transformer goes into scanned NNX layers, and checkpoints as real trainers leave them."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import optax_ema as oe
from optax_ema import pytorch
from tests.helpers import relative_error

pytestmark = pytest.mark.usefixtures("standard_promotion")

LAYERS, WIDTH, HEADS = 11, 12, 3
TOKENS = np.random.default_rng(0).integers(7, size=(4, 2, 5))


class TorchBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = torch.nn.LayerNorm(WIDTH, 1e-6), torch.nn.Linear(WIDTH, WIDTH)
        names = ("query", "key", "value", "out")
        self.attention = torch.nn.ModuleDict({n: torch.nn.Linear(WIDTH, WIDTH) for n in names})

    def forward(self, x):
        *projections, out = self.attention.values()
        heads = (p(self.norm(x)).unflatten(-1, (HEADS, -1)).transpose(1, 2) for p in projections)
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads)
        x = x + out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x).tanh()


class TorchTransformer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(7, WIDTH)
        self.h = torch.nn.Sequential(*(TorchBlock() for _ in range(LAYERS)))

    def forward(self, tokens):
        return self.h(self.embed(torch.tensor(tokens)))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.mlp = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norm(x))
        return x + jnp.tanh(self.mlp(x))


class Transformer(nnx.Module):
    def __init__(self, axis):
        make = nnx.vmap(lambda key: Block(nnx.Rngs(key)), out_axes=axis)
        self.axis, self.embed = axis, nnx.Embed(7, WIDTH, rngs=nnx.Rngs(0))
        self.layers = make(jax.random.split(jax.random.key(0), LAYERS))

    def __call__(self, tokens):
        scan = nnx.scan(in_axes=(nnx.Carry, self.axis), out_axes=nnx.Carry)
        return scan(lambda x, block: block(x))(self.embed(tokens), self.layers)


@pytest.mark.parametrize("axis", [0, 1])
def test_into_scanned_attention_and_back(axis):
    torch.manual_seed(0)
    network = TorchTransformer()
    adamw = torch.optim.AdamW(network.named_parameters(), 0.01)

    def step(tokens):
        adamw.zero_grad()
        network(tokens).square().mean().backward()
        adamw.step()

    for tokens in TOKENS[:3]:
        step(tokens)
    model, weights = Transformer(axis), network.state_dict()
    convert = pytorch.by_name(nnx.state(model), rename={"h": "layers"}, stacked={"layers": axis})
    nnx.update(model, convert(weights))
    assert relative_error(model(TOKENS[3]), network(TOKENS[3]).detach()) < 1e-5

    optimizer = nnx.Optimizer(model, optax.adamw(0.01, weight_decay=0.01), wrt=nnx.Param)
    optimizer.opt_state = pytorch.load_adam(
        optimizer.opt_state, adamw.state_dict(), convert=convert
    )
    back = pytorch.inverse(convert, weights)
    fresh = torch.optim.AdamW(network.named_parameters(), 0.01).state_dict()
    exported = pytorch.export_adam(optimizer, fresh, convert=back)
    torch.testing.assert_close(exported["state"], adamw.state_dict()["state"], rtol=0, atol=0)

    step(TOKENS[3])
    optimizer.update(model, convert({name: p.grad for name, p in network.named_parameters()}))
    for name, array in back(nnx.state(model)).items():
        assert relative_error(array, weights[name]) < 1e-5


def test_a_fused_qkv_asks_for_a_convert():
    attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="in_proj_weight.*fused qkv.*write a convert"):
        pytorch.by_name(nnx.state(attention))(
            torch.nn.MultiheadAttention(WIDTH, HEADS).state_dict()
        )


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
    np.testing.assert_array_equal(convert(weights)["bias"], weights["bias"])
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
