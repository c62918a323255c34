"""A run that moves from torch to NNX and back, against one that stays in torch."""

import copy
import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from ema_pytorch import EMA
from flax import nnx
from torch.optim import swa_utils
from torch_ema import ExponentialMovingAverage

import optax_ema as oe
from optax_ema import pytorch
from tests.helpers import refused, relative_error, started

TOLERANCE = {"float32": 1e-5, "float64": 1e-12}
# Each torch name: its NNX path, and the permutation of its axes.
LEAVES = {
    "frozen.weight": ("frozen", "kernel", (2, 3, 1, 0)),
    "conv.weight": ("conv", "kernel", (2, 3, 1, 0)),
    "conv.bias": ("conv", "bias", (0,)),
    "norm.weight": ("norm", "scale", (0,)),
    "norm.bias": ("norm", "bias", (0,)),
    "first.weight": ("first", "kernel", (1, 0)),
}


class TorchNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = torch.nn.Conv2d(1, 3, 3, bias=False).requires_grad_(False)
        self.conv = torch.nn.Conv2d(3, 4, 3)
        self.norm = torch.nn.BatchNorm2d(4)
        self.first, self.tied = (torch.nn.Linear(4, 4, bias=False) for _ in range(2))
        self.tied.weight = self.first.weight

    def forward(self, x):
        return self.tied(
            self.first(self.norm(self.conv(self.frozen(x)).relu()).mean((2, 3))).tanh()
        )


class Network(nnx.Module):
    def __init__(self, dtype):
        options = {"param_dtype": dtype, "rngs": nnx.Rngs(0)}
        self.frozen = nnx.Conv(1, 3, (3, 3), use_bias=False, **options)
        self.conv = nnx.Conv(3, 4, (3, 3), **options)
        self.norm = nnx.BatchNorm(4, **options)
        self.first, self.tied = (nnx.Linear(4, 4, use_bias=False, **options) for _ in range(2))
        self.tied.kernel = self.first.kernel


def to_jax(arrays):
    tree = {}
    for name, (layer, leaf, axes) in LEAVES.items():
        tree.setdefault(layer, {})[leaf] = np.transpose(arrays[name], axes)
    return tree


def to_torch(tree):
    return {
        name: np.transpose(tree[layer][leaf][...], np.argsort(axes))
        for name, (layer, leaf, axes) in LEAVES.items()
    }


class TorchRun:
    def __init__(self, library, named, seed=0):
        torch.manual_seed(seed)
        self.model = TorchNetwork()
        pairs = list(self.model.named_parameters())
        groups = [
            [pair for pair in pairs if (pair[1].ndim > 1) == decays] for decays in (True, False)
        ]
        self.names = None if named else [name for group in groups for name, _ in group]
        groups = [group if named else [p for _, p in group] for group in groups]
        self.optimizer = torch.optim.NAdam(
            [{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1]}],
            lr=0.01,
            decoupled_weight_decay=True,
        )
        if library == "ema_pytorch":
            self.average = EMA(self.model, update_after_step=4, update_every=3)
            self.update, self.averaged = self.average.update, self.average.ema_model.parameters
        elif library == "torch_ema":
            self.average = ExponentialMovingAverage(self.model.parameters(), 0.99)
            self.update, self.averaged = self.average.update, lambda: self.average.shadow_params
        else:
            self.average = swa_utils.AveragedModel(self.model)
            self.update = lambda: self.average.update_parameters(self.model)
            self.averaged = self.average.parameters

    def step(self, grads=None):
        """A step on the given gradients, or on real ones, which it returns."""
        self.optimizer.zero_grad()
        (self.model(torch.randn(8, 1, 7, 7)) - torch.randn(8, 4)).square().mean().backward()
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        for name, grad in (grads or {}).items():
            trained[name].grad = grad.clone()
        self.optimizer.step()
        self.update()
        return {name: p.grad.clone() for name, p in trained.items()}


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


PRESETS = {
    "ema_pytorch": oe.presets.ema_pytorch(update_after_step=4, update_every=3),
    "torch_ema": oe.presets.torch_ema(0.99),
    "swa": oe.presets.swa(),
}


@pytest.mark.each_once
@pytest.mark.parametrize("library", PRESETS)
@pytest.mark.parametrize("named", [False, True])
def test_to_nnx_and_back(library, named, dtype, within):
    unbroken, first, last = (
        TorchRun(library, named),
        TorchRun(library, named),
        TorchRun(library, named, 1),
    )
    grads = [unbroken.step() for _ in range(60)]
    for grad in grads[:20]:
        first.step(grad)

    model, weights = Network(dtype), through_a_file(first.model.state_dict())
    nnx.update(model, jax.tree.map(jnp.array, to_jax({n: w.numpy() for n, w in weights.items()})))
    tx = optax.chain(oe.nadamw(0.01, weight_decay=0.1, mask=oe.weight_decay_mask), PRESETS[library])
    optimizer = nnx.Optimizer(
        model, tx, wrt=nnx.All(nnx.Param, nnx.Not(nnx.PathContains("frozen")))
    )
    in_order = {"param_names": list(LEAVES)} if library == "torch_ema" else {}
    saved, average = through_a_file([first.optimizer.state_dict(), first.average.state_dict()])
    state = pytorch.load_nadam(
        optimizer.opt_state, saved, convert=to_jax, param_names=first.names, weights=weights
    )
    optimizer.opt_state = pytorch.load_ema(
        state,
        average,
        convert=to_jax,
        weights=weights,
        step=20 if library == "swa" else None,
        **in_order,
    )

    for grad in grads[20:40]:
        tree = nnx.clone(nnx.state(model, nnx.Param))
        nnx.replace_by_pure_dict(tree, to_jax({n: w.numpy() for n, w in (weights | grad).items()}))
        optimizer.update(model, tree)

    out = {"convert": to_torch, "params": nnx.state(model, nnx.Param)}
    saved = pytorch.export_nadam(
        optimizer.opt_state, last.optimizer.state_dict(), param_names=last.names, **out
    )
    assert len(saved["state"]) == len(LEAVES) - 1
    if library != "torch_ema":
        with refused("statistics would stay beside trained weights: norm.running_mean"):
            pytorch.export_ema(optimizer.opt_state, last.average.state_dict(), **out)
    back = pytorch.inverse(pytorch.by_name(nnx.state(model)), weights)
    average = pytorch.export_ema(
        optimizer.opt_state,
        last.average.state_dict(),
        convert=back,
        params=nnx.state(model),
        **in_order,
    )
    last.optimizer.load_state_dict(through_a_file(saved))
    last.average.load_state_dict(through_a_file(average))
    live = {name: torch.tensor(np.array(x)) for name, x in to_torch(out["params"]).items()}
    last.model.load_state_dict(live, strict=False)
    for grad in grads[40:]:
        last.step(grad)

    for read in (lambda run: run.model.parameters(), lambda run: run.averaged()):
        for actual, expected in zip(read(last), read(unbroken), strict=True):
            within("there and back", relative_error(actual.detach(), expected.detach()), TOLERANCE)


def test_bfloat16_tensors_in_and_out():
    model = torch.nn.Linear(3, 2).bfloat16()
    saved = EMA(model).state_dict()
    state = oe.ema().init({"weight": jnp.zeros((2, 3)), "bias": jnp.zeros(2)})
    state = pytorch.load_ema(state, saved, convert=dict)
    np.testing.assert_array_equal(state.ema_params["weight"], model.weight.detach().float())
    template = EMA(torch.nn.Linear(3, 2).bfloat16()).state_dict()
    exported = pytorch.export_ema(state, template, convert=dict)
    torch.testing.assert_close(
        exported["ema_model.weight"], saved["ema_model.weight"], rtol=0, atol=0
    )
    assert torch.equal(exported["online_model.weight"], template["online_model.weight"])


@pytest.mark.parametrize("with_params", [False, True])
def test_an_export_that_is_loaded_after_the_weights_does_not_roll_them_back(with_params):
    model, params = torch.nn.Linear(1, 1, bias=False), {"weight": jnp.full((1, 1), 7.0)}
    average, state = EMA(model), started(oe.ema(), {"weight": jnp.full((1, 1), 5.0)})
    exported = pytorch.export_ema(
        state, average.state_dict(), convert=dict, params=params if with_params else None
    )
    assert (exported["online_model.weight"] == 7) == with_params
    assert model.weight != 7
    model.load_state_dict({"weight": torch.full((1, 1), 7.0)})
    average.load_state_dict(exported)
    assert (model.weight.item(), average.ema_model.weight.item()) == (7, 5)


def test_a_frozen_copy_in_the_template_does_not_get_the_others_average():
    student = torch.nn.Linear(2, 2, bias=False)
    model = torch.nn.ModuleDict({"student": student, "teacher": copy.deepcopy(student)})
    state = oe.ema().init({"student.weight": jnp.ones((2, 2))})
    with refused("nothing for .'teacher.weight'.*If it is frozen, pass params="):
        pytorch.export_ema(state, EMA(model).state_dict(), convert=dict)


def test_a_mean_with_a_late_start_goes_on_in_torch():
    tx, model = oe.presets.swa(update_after_step=900), torch.nn.Linear(1, 1, bias=False)
    state = jax.lax.fori_loop(
        0,
        1000,
        lambda n, state: oe.update_ema(tx, state, {"weight": jnp.full((1, 1), n, jnp.float32)}),
        tx.init({"weight": jnp.zeros((1, 1))}),
    )
    mean = swa_utils.AveragedModel(model)
    mean.load_state_dict(pytorch.export_ema(state, mean.state_dict(), convert=dict))
    assert mean.n_averaged == 100
    model.load_state_dict({"weight": torch.full((1, 1), 1000.0)})
    mean.update_parameters(model)
    assert mean.module.weight.item() == pytest.approx(np.mean(range(900, 1001)))


def test_a_scheduled_adamw_goes_on_from_step_900_of_1000():
    def rate(n):
        return 1e-3 * (1 + jnp.cos(jnp.pi * jnp.float32(n) / 1000)) / 2

    model = torch.nn.Linear(1, 1, bias=False)
    adamw = torch.optim.AdamW(model.named_parameters(), lr=1.0, weight_decay=0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(adamw, lambda n: float(rate(n)))
    model.weight.grad = torch.ones(1, 1)
    for _ in range(900):
        adamw.step()
        scheduler.step()
    params, tx = {"weight": jnp.zeros((1, 1))}, optax.adamw(rate, weight_decay=0.0)
    state = pytorch.load_adam(tx.init(params), adamw.state_dict(), convert=dict)
    with jax.numpy_dtype_promotion("standard"):
        update = tx.update({"weight": jnp.ones((1, 1))}, state, params)[0]["weight"]
    assert -update.item() == pytest.approx(scheduler.get_last_lr()[0], rel=1e-4)


def test_recomputed_batch_means_match_update_bn():
    batches = np.random.default_rng(0).normal(3, 2, size=(5, 16, 4)).astype(np.float32)
    theirs, ours = torch.nn.BatchNorm1d(4), nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    swa_utils.update_bn(torch.tensor(batches), theirs)
    with jax.numpy_rank_promotion("allow"):
        oe.nnx.recompute_batch_stats(ours, batches)
    np.testing.assert_allclose(ours.mean[...], theirs.running_mean, rtol=1e-5)
    # Torch stores the unbiased variance, and Flax the one that it normalizes with.
    np.testing.assert_allclose(ours.var[...] * 16 / 15, theirs.running_var, rtol=1e-5)
