"""A torch transformer goes into scanned NNX layers, and back."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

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


@pytest.mark.parametrize("axis", [pytest.param(0, marks=pytest.mark.full), 1])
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


def test_the_fused_qkv_of_torchs_attention():
    ours = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=nnx.Rngs(0))
    theirs, x = torch.nn.MultiheadAttention(WIDTH, HEADS), torch.randn(5, WIDTH)
    torch.nn.init.normal_(theirs.in_proj_bias)
    rename = {
        f"in_proj_{n}": [f"{p}/{n}" for p in ("query", "key", "value")] for n in ("weight", "bias")
    }
    convert = pytorch.by_name(nnx.state(ours), rename=rename | {"out_proj": "out"})
    nnx.update(ours, convert(theirs.state_dict()))
    assert relative_error(ours(x.numpy()), theirs(x, x, x)[0].detach()) < 1e-5
