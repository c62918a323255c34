"""Whole moves with no hand-written conversion, against runs that stay in torch."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from ema_pytorch import EMA, KarrasEMA
from flax import nnx

import optax_ema as oe
from optax_ema import pytorch
from tests.helpers import relative_error, train

pytestmark = pytest.mark.usefixtures("standard_promotion")

TOLERANCE = {"float32": 1e-5, "float64": 1e-12}
AVERAGE = {"update_after_step": 4, "update_every": 2}
TOKENS = np.random.default_rng(0).integers(11, size=(30, 8, 6))


class TorchModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = torch.nn.Embedding(11, 3), torch.nn.Conv1d(3, 4, 3, bias=False)
        self.norm = torch.nn.BatchNorm1d(4)
        self.head = torch.nn.Sequential(
            torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)
        )

    def forward(self, tokens):
        return self.head(self.norm(self.conv(self.embed(tokens).mT)).mT)


class NnxModel(nnx.Module):
    def __init__(self, dtype):
        options = {"param_dtype": dtype, "rngs": nnx.Rngs(0)}
        self.embed = nnx.Embed(11, 3, **options)
        self.conv = nnx.Conv(3, 4, 3, padding="VALID", use_bias=False, **options)
        self.norm = nnx.BatchNorm(4, use_running_average=True, **options)
        nnx.update(self.norm, optax.tree.cast(nnx.state(self.norm), dtype))  # Its statistics too.
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(1))
        self.head = nnx.Sequential(
            nnx.Linear(4, 4, **options), jnp.tanh, nnx.Linear(4, 2, **options)
        )

    def __call__(self, tokens):
        return self.head(self.dropout(self.norm(self.conv(self.embed(tokens)))))


class LinenModel(nn.Module):
    def setup(self):
        self.embed, self.conv = nn.Embed(11, 3), nn.Conv(4, 3, padding="VALID", use_bias=False)
        self.norm = nn.BatchNorm(use_running_average=True)
        self.head = nn.Sequential([nn.Dense(4), jnp.tanh, nn.Dense(2)])

    def __call__(self, tokens):
        return self.head(self.norm(self.conv(self.embed(tokens))))


class TorchRun:
    def __init__(self, seed=0):
        torch.manual_seed(seed)
        self.model = TorchModel()
        self.optimizer = torch.optim.AdamW(self.model.named_parameters(), 0.01, weight_decay=0.1)
        self.average = EMA(self.model, **AVERAGE)

    def step(self, tokens, given=None):
        """A step on real gradients and statistics, which it returns, or on the given ones."""
        self.optimizer.zero_grad()
        (self.model(torch.tensor(tokens)) - 1).square().mean().backward()
        tensors = {n: p.grad for n, p in self.model.named_parameters()} | dict(
            self.model.named_buffers()
        )
        for name, value in (given or {}).items():
            tensors[name].copy_(value)
        self.optimizer.step()
        self.average.update()
        return {name: x.clone() for name, x in tensors.items()}


TX = optax.adamw(0.01, weight_decay=0.1)


def in_nnx(dtype, run, steps):
    """Goes on from a torch run, and gives the variables, the optimizer's state and the average."""
    model = NnxModel(dtype)
    convert, weights = pytorch.by_name(nnx.state(model)), run.model.state_dict()
    nnx.update(model, convert(weights))
    outputs = model(TOKENS[0])
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    optimizer.opt_state = pytorch.load_adam(
        optimizer.opt_state, run.optimizer.state_dict(), convert=convert, weights=weights
    )
    ema = oe.nnx.EMA(model, oe.presets.ema_pytorch(**AVERAGE))
    nnx.update(ema, pytorch.load_ema(nnx.state(ema), run.average.state_dict(), convert=convert))

    @nnx.jit
    def train_step(model, optimizer, ema, given):
        nnx.update(model, nnx.state(given, nnx.BatchStat))
        optimizer.update(model, given)
        ema.update(model)

    for given in steps:
        train_step(model, optimizer, ema, convert(given))
    assert ema.apply_to(model).dropout.rngs.key[...] != model.dropout.rngs.key[...]
    back = pytorch.inverse(convert, weights)
    return outputs, back(nnx.state(model)), (optimizer, back), (ema, back)


def in_linen(dtype, run, steps):
    shapes = jax.eval_shape(LinenModel().init, jax.random.key(0), TOKENS[0])
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), shapes)
    convert, of_params, weights = (
        pytorch.by_name(shapes),
        pytorch.by_name(shapes["params"]),
        run.model.state_dict(),
    )
    variables, average = convert(weights), oe.presets.ema_pytorch(**AVERAGE)
    outputs = LinenModel().apply(variables, TOKENS[0])
    state = pytorch.load_adam(
        TX.init(variables["params"]), run.optimizer.state_dict(), convert=of_params
    )
    ema = pytorch.load_ema(average.init(variables), run.average.state_dict(), convert=convert)
    for given in map(convert, steps):
        params, state = train(TX, variables["params"], [given["params"]], state)
        variables = given | {"params": params}
        ema = oe.update_ema(average, ema, variables)
    back = pytorch.inverse(convert, weights)
    return outputs, back(variables), (state, pytorch.inverse(of_params, weights)), (ema, back)


@pytest.mark.each_once
@pytest.mark.parametrize("in_flax", [in_nnx, in_linen])
def test_adamw_and_a_whole_models_average_go_to_flax_and_back(in_flax, dtype, within):
    unbroken, first, last = TorchRun(), TorchRun(), TorchRun(seed=1)
    steps = [unbroken.step(tokens) for tokens in TOKENS]
    for tokens in TOKENS[:10]:
        first.step(tokens)

    outputs, weights, (state, state_back), (ema, ema_back) = in_flax(dtype, first, steps[10:20])
    assert relative_error(outputs, first.model.eval()(torch.tensor(TOKENS[0])).detach()) < 1e-5
    last.optimizer.load_state_dict(
        pytorch.export_adam(state, last.optimizer.state_dict(), convert=state_back)
    )
    last.average.load_state_dict(
        pytorch.export_ema(ema, last.average.state_dict(), convert=ema_back)
    )
    last.model.load_state_dict({name: torch.tensor(x) for name, x in weights.items()}, strict=False)
    for tokens, given in zip(TOKENS[20:], steps[20:], strict=True):
        last.step(tokens, given)

    for name, expected in unbroken.average.state_dict().items():
        if expected.is_floating_point():
            error = relative_error(last.average.state_dict()[name], expected)
            within("AdamW there and back", error, TOLERANCE)


def test_nadam_goes_on_from_a_late_unfreezing(dtype, within):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    optimizer, grads = torch.optim.NAdam(model.named_parameters()), []

    def step(frozen=()):
        grads.append({name: torch.randn_like(p) for name, p in model.named_parameters()})
        for name, param in model.named_parameters():
            param.grad = None if name.startswith(frozen) else grads[-1][name]
        optimizer.step()

    for n in range(25):
        step(frozen="0." if n < 20 else ())
    layer = {"kernel": jnp.zeros((3, 3)), "bias": jnp.zeros(3)}
    convert, tx = pytorch.by_name([layer, layer]), oe.nadam(per_leaf_count=True)
    params = convert(model.state_dict())
    state = pytorch.load_nadam(tx.init(params), optimizer.state_dict(), convert=convert)
    for _ in range(20):
        step()
    params, state = train(tx, params, map(convert, grads[25:]), state)
    for actual, expected in zip(
        *map(jax.tree.leaves, (params, convert(model.state_dict()))), strict=True
    ):
        within("late unfreezing, loaded", relative_error(actual, expected), TOLERANCE)
    fresh = torch.optim.NAdam(model.named_parameters()).state_dict()
    exported = pytorch.export_nadam(
        state, fresh, convert=pytorch.inverse(convert, model.state_dict())
    )
    assert [entry["step"] for entry in exported["state"].values()] == [25, 25, 45, 45]


def test_nnx_ema_with_the_preset_is_ema_pytorch_buffers_included(within):
    run, model = TorchRun(), NnxModel(float)
    convert = pytorch.by_name(nnx.state(model))
    nnx.update(model, convert(run.model.state_dict()))
    ema, update = oe.nnx.EMA(model, oe.presets.ema_pytorch(**AVERAGE)), nnx.jit(oe.nnx.EMA.update)
    for tokens in TOKENS:
        run.step(tokens)
        update(ema, convert(run.model.state_dict()))
    averaged = pytorch.inverse(convert, run.model.state_dict())(ema.params)
    assert "norm.running_var" in averaged
    for name, actual in averaged.items():
        error = relative_error(actual, run.average.ema_model.state_dict()[name])
        within("nnx.EMA", error, dict.fromkeys(TOLERANCE, 3e-6))


def test_real_optimizers_and_averages_of_another_kind_are_noticed():
    model, params = torch.nn.Linear(2, 2), {"kernel": jnp.zeros((2, 2)), "bias": jnp.zeros(2)}
    convert = pytorch.by_name(params)
    model(torch.ones(2)).sum().backward()
    for kind in (torch.optim.SGD, torch.optim.RAdam, torch.optim.Adamax):
        optimizer = kind(model.named_parameters())
        optimizer.step()
        for load, tx in ((pytorch.load_nadam, oe.nadam()), (pytorch.load_adam, TX)):
            with pytest.raises(ValueError, match="Pass that of a torch.optim"):
                load(tx.init(params), optimizer.state_dict(), convert=convert)
    power = oe.power_ema().init(params)
    pytorch.load_ema(power, KarrasEMA(model, 0.1).state_dict(), convert=convert)
    with pytest.raises(ValueError, match="holds a plain EMA"):
        pytorch.load_ema(power, EMA(model).state_dict(), convert=convert)
