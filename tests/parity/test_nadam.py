import functools
import math

import digits
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from ema_pytorch import EMA
from flax import nnx

import optax_ema as oe
from tests.helpers import relative_error, scan, step, through_orbax

UPDATE = {"float32": 3e-6, "float64": 1e-12}
PARAMETERS = {"float32": 2e-5, "float64": 1e-12}
CLOSED_LOOP = {"float32": 1e-5, "float64": 1e-12}

SETTINGS = {
    "defaults": {},
    "coupled": {"weight_decay": 0.1},
    "decoupled": {"weight_decay": 0.1, "decoupled_weight_decay": True},
    "unusual": {"lr": 0.01, "betas": (0.99, 0.95), "eps": 1e-3, "momentum_decay": 0.1},
    "no memory": {"betas": (0.0, 0.0)},
}


def ours(lr=2e-3, betas=(0.9, 0.999), **settings):
    return oe.nadam(lr, *betas, **settings)


def problem(dtype, complex=False, steps=1000):
    """Starting weights, and gradients whose scale drifts."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(steps + 1, 128)) * np.exp(np.sin(np.arange(steps + 1) / 50))[:, None]
    values = values.astype(dtype)
    values = values.view(np.result_type(dtype, np.complex64)) if complex else values
    return values[0], values[1:]


def torch_history(start, grads, pinned=False, **settings):
    """The parameters after each step. If `pinned`, each step sets out from `start` again."""
    param = torch.nn.Parameter(torch.tensor(start))
    optimizer = torch.optim.NAdam([param], **settings)
    history = []
    for grad in grads:
        param.grad = torch.tensor(grad)
        optimizer.step()
        history.append(param.detach().numpy().copy())
        if pinned:
            param.data.copy_(torch.tensor(start))
    return np.stack(history)


def update_errors(tx, start, grads, **settings):
    """Torch shows an update only in the parameters, which hide none of its digits if tiny."""
    expected = torch_history(start, grads, pinned=True, **settings) - start
    advance = lambda state, grad: tx.update(grad, state, start)[::-1]  # noqa: E731
    return relative_error(jax.lax.scan(advance, tx.init(start), grads)[1], expected, axis=1)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("complex", [False, True])
def test_every_update(name, foreach, complex, dtype, within):
    start, grads = problem(dtype, complex)
    settings = dict(SETTINGS[name])
    if "weight_decay" in settings:  # As strong a decay as ever, on parameters that are tiny.
        settings["weight_decay"] *= 1e3
    errors = update_errors(ours(**settings), start / 1000, grads, foreach=foreach, **settings)
    within("NAdam update", errors.max(), UPDATE)


@pytest.mark.each_once
@pytest.mark.parametrize("name", SETTINGS)
def test_parameters_after_1000_steps_against_float64(name, dtype, within):
    start, grads = problem(dtype)
    torch.set_default_dtype(torch.float64)
    expected = torch_history(start.astype(float), grads.astype(float), **SETTINGS[name])
    error = relative_error(scan(ours(**SETTINGS[name]), start, grads)[-1], expected[-1])
    within("NAdam parameters", error, PARAMETERS)


@pytest.mark.parametrize("impostor", [optax.nadam(2e-3), oe.nadam(momentum_decay=4e-3 * 1.025)])
@pytest.mark.usefixtures("standard_promotion")
def test_the_comparison_rejects_an_impostor(impostor):
    start, grads = problem(np.float32)
    assert update_errors(impostor, start / 1000, grads).max() > 100 * UPDATE["float32"]


def test_a_beta_that_is_scheduled_through_inject_hyperparams():
    start, grads = problem(np.float32, steps=100)
    betas = np.linspace(0.95, 0.85, 100, dtype=np.float32)
    param = torch.nn.Parameter(torch.tensor(start))
    optimizer = torch.optim.NAdam([param])
    for b1, grad in zip(betas, grads, strict=True):
        optimizer.param_groups[0]["betas"], param.grad = (float(b1), 0.999), torch.tensor(grad)
        optimizer.step()
    tx = optax.inject_hyperparams(oe.nadam)(b1=lambda n: jnp.asarray(betas)[n])
    moved = scan(tx, jnp.asarray(start), grads)[-1] - start
    assert relative_error(moved, param.detach().numpy() - start) < PARAMETERS["float32"]


@pytest.mark.each_once
@pytest.mark.parametrize("foreach", [False, True])
def test_groups_with_a_scheduled_rate_and_a_scheduled_decay(foreach, dtype, within):
    start, grads = problem(dtype, steps=300)
    split = lambda x: {"kernel": x[..., :96].reshape(*x.shape[:-1], 8, 12), "bias": x[..., 96:]}  # noqa: E731
    params = {name: torch.nn.Parameter(torch.tensor(x)) for name, x in split(start).items()}
    groups = [{"params": [params["kernel"]]}, {"params": [params["bias"]], "weight_decay": 0.0}]
    optimizer = torch.optim.NAdam(groups, decoupled_weight_decay=True, foreach=foreach)
    for n, grad in enumerate(grads):
        cosine = 0.5 * (1 + math.cos(math.pi * (n - 30) / 270))
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 + 9e-3 * n / 30 if n < 30 else 1e-4 + 99e-4 * cosine
        optimizer.param_groups[0]["weight_decay"] = 0.4 - 0.18 * (1 + math.cos(math.pi * n / 300))
        for name, value in split(grad).items():
            params[name].grad = torch.tensor(value)
        optimizer.step()

    tx = oe.nadamw(
        oe.warmup_cosine_schedule(1e-3, 1e-2, 30, 300, 1e-4),
        weight_decay=oe.cosine_weight_decay_schedule(0.04, 0.4, 300),
        mask=oe.weight_decay_mask,
    )
    for name, history in scan(tx, split(start), split(grads)).items():
        error = relative_error(history[-1], params[name].detach())
        within("NAdam parameters", error, PARAMETERS)


def test_derivatives_match_differentiable_nadam():
    start, grads = problem(np.float64, steps=5)
    with jax.enable_x64():
        actual = jax.grad(lambda g: (scan(oe.nadam(), start, g)[-1] ** 2).sum())(grads)
    leaf = torch.tensor(grads, requires_grad=True)
    param = torch.tensor(start, requires_grad=True).clone()
    param.retain_grad()
    optimizer = torch.optim.NAdam([param], differentiable=True)
    state = {"step": torch.tensor(0.0).double(), "mu_product": torch.tensor(1.0).double()}
    state |= {"exp_avg": torch.zeros_like(param), "exp_avg_sq": torch.zeros_like(param)}
    for grad in leaf:
        optimizer.state[param] = state = {key: value.clone() for key, value in state.items()}
        param.grad = grad
        optimizer.step()
    assert relative_error(actual, torch.autograd.grad((param**2).sum(), leaf)[0]) < 1e-9


@pytest.mark.usefixtures("standard_promotion")
def test_closed_loop_on_real_digits(dtype, within):
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Linear(784, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10)
    )
    torch_optimizer = torch.optim.NAdam(
        network.parameters(), weight_decay=0.01, decoupled_weight_decay=True
    )
    torch_average = EMA(network, update_after_step=10, update_every=2)

    def weights(network):
        return [
            p.detach().numpy().T.copy()
            for layer in network[::2]
            for p in (layer.bias, layer.weight)
        ]

    model = digits.MLP([784, 32, 10], nnx.Rngs(0))
    nnx.update(
        model,
        jax.tree.unflatten(jax.tree.structure(nnx.state(model)), map(jnp.array, weights(network))),
    )
    tx = optax.chain(oe.nadamw(), oe.presets.ema_pytorch(update_after_step=10, update_every=2))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def train_step(model, optimizer, batch):
        optimizer.update(model, nnx.grad(digits.classifier_loss)(model, batch))

    for n in range(100):
        images, labels = digits.batch(digits.load()[0], n)
        train_step(model, optimizer, digits.Digits(images.astype(dtype), labels))
        torch_optimizer.zero_grad()
        logits = network(torch.tensor(images.astype(dtype)).flatten(1))
        torch.nn.functional.cross_entropy(logits, torch.tensor(labels).long()).backward()
        torch_optimizer.step()
        torch_average.update()

    flat = functools.partial(np.concatenate, axis=None)
    for actual, expected in (
        (model, network),
        (oe.nnx.ema_model(model, optimizer), torch_average.ema_model),
    ):
        error = relative_error(flat(jax.tree.leaves(nnx.state(actual))), flat(weights(expected)))
        within("closed loop", error, CLOSED_LOOP)


def test_a_late_unfreezing_across_an_orbax_restart(dtype, within, tmp_path):
    start, grads = problem(dtype, steps=200)
    start = start / 1000
    params = [torch.nn.Parameter(torch.tensor(start), requires_grad=i == 0) for i in range(2)]
    optimizer = torch.optim.NAdam(params, weight_decay=0.1, decoupled_weight_decay=True)
    for n, grad in enumerate(grads):
        optimizer.param_groups[0]["lr"] = 2e-3 * (1 - n / 400)
        params[1].requires_grad_(n >= 120)
        optimizer.zero_grad()
        sum((param * torch.tensor(grad)).sum() for param in params).backward()
        optimizer.step()

    def run(params, state, grads):
        def body(carry, grad):
            return step(tx, *carry, jax.tree.map(lambda _: grad, params)), None

        return jax.lax.scan(body, (params, state), grads)[0]

    tx = oe.nadamw(
        lambda n: 2e-3 * (1 - n.astype(float) / 400), weight_decay=0.1, per_leaf_count=True
    )
    head = {"head": jnp.array(start)}
    head, saved = through_orbax(tmp_path, run(head, tx.init(head), grads[:120]))
    both = head | {"body": jnp.array(start)}
    both, _ = run(both, oe.migrate(tx.init(both), saved).opt_state, grads[120:])
    for name, expected in zip(("head", "body"), params, strict=True):
        within("late unfreezing", relative_error(both[name], expected.detach()), UPDATE)
