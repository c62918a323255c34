"""NAdam and every decay on simulated arithmetic that is as coarse as a TPU v5e's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from optax_ema import presets
from tests.coarse import coarse_arithmetic
from tests.ema.test_primal import TOLERANCE, error_against_stored_z
from tests.parity.test_nadam import UPDATE, problem, update_errors


@pytest.fixture(autouse=True, scope="module")
def _coarse():
    with coarse_arithmetic():
        yield


@pytest.mark.parametrize(
    ("name", "ulps"), [("exp", 116), ("expm1", 1772), ("log", 4034), ("log1p", 4034), ("pow", 4034)]
)
def test_the_simulation_is_as_coarse_as_it_says(name, ulps):
    arguments = [np.float32(0.3)] * (2 if name == "pow" else 1)
    exact = getattr(np, name)(*arguments)
    error = abs(float(getattr(jnp, name)(*arguments)) - exact) / abs(np.spacing(exact))
    assert error == pytest.approx(ulps, abs=7)


@pytest.mark.each_once
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.99, 0.95), (0.5, 0.25), (0.0, 0.0)], ids=str)
@pytest.mark.parametrize("form", ["plain", "per leaf", "injected"])
def test_nadam(betas, form, record_property):
    start, grads = problem(np.float32)
    if form == "injected":  # The wrapper rounds the betas to float32, so torch gets them so too.
        tx = optax.inject_hyperparams(oe.nadam)(2e-3, *betas)
        betas = tuple(float(np.float32(beta)) for beta in betas)
    else:
        tx = oe.nadam(2e-3, *betas, per_leaf_count=form == "per leaf")
    error = update_errors(tx, start / 1000, grads, betas=betas).max()
    record_property("NAdam update, coarse", float(error))
    assert error < UPDATE["float32"]


def test_primal_averaging(record_property):
    primal, decay_at = oe.primal_averaging(oe.ema()), lambda n: 1 - warmup(n)
    error = error_against_stored_z(primal, 0.7, decay_at, np.float32)
    record_property("primal averaging, coarse", float(error))
    assert error < TOLERANCE["float32"]


N = np.arange(200_000.0)


def warmup(k, inv_gamma=1.0, power=2 / 3, cap=0.9999):
    return np.maximum((1 + np.maximum(k, 0) / inv_gamma) ** -power, 1 - cap)


def power(sigma_rel, every=1):
    g = np.roots([1, 7, 16 - sigma_rel**-2, 12 - sigma_rel**-2]).real.max()
    return np.where((N + 1) % every == 0, 1 - np.maximum(1 - every / (N + 1), 0) ** (g + 1), 0)


RATES = {
    "constant": (oe.ema(0.999999), np.full_like(N, 1e-6)),
    "warmup": (oe.ema(), warmup(N)),
    "uniform warmup": (oe.ema(oe.ema_warmup_schedule(1.0, power=1)), 1 / (1 + N)),
    "slow warmup": (oe.ema(oe.ema_warmup_schedule(1.0, 50.0, 0.75)), warmup(N, 50, 0.75, 1)),
    "linear": (oe.ema(oe.ema_linear_schedule(0.996, 1.0, 200_000)), 0.004 * (1 - N / 2e5)),
    "cosine": (
        oe.ema(oe.ema_cosine_schedule(0.996, 1.0, 200_000)),
        0.004 * np.cos(np.pi / 2 * N / 2e5) ** 2,
    ),
    "half-life": (oe.ema(oe.ema_half_life_schedule(1e8)), np.full_like(N, np.log(2) / 1e8)),
    "growing half-life": (
        oe.ema(oe.ema_half_life_schedule(lambda k: k + 1, 8)),
        -np.expm1(np.log(0.5) * 8 / (N + 1)),
    ),
    "dalle2": (presets.dalle2(), np.where(N <= 10_010, 1, warmup(N - 10_000)) * (N % 10 == 0)),
    "ema_pytorch": (presets.ema_pytorch(), warmup(N - 100) * (N % 10 == 0)),
    "torch_ema": (presets.torch_ema(0.9999), np.maximum(9 / (N + 11), 1e-4)),
    "ijepa": (presets.ijepa(0.996, 200_000), 0.004 * (1 - N / 2e5)),
    "diffusers": (presets.diffusers(use_ema_warmup=True), warmup(N)),
    "timm": (presets.timm(use_warmup=True), warmup(N - 1)),
    "swa": (presets.swa(), 1 / (1 + N)),
    "power 0.05": (oe.power_ema(0.05), power(0.05)),
    "power 0.25, strided": (oe.power_ema(0.25, update_every=10), power(0.25, 10)),
    # These get a traced option, as under `optax.inject_hyperparams` or `vmap`.
    "power, traced": (lambda one: oe.power_ema(one * 0.1), power(0.1)),
    "traced half-life": (
        lambda one: oe.ema(oe.half_life_decay(one * 3)),
        np.full_like(N, 1 - 0.5 ** (1 / 3)),
    ),
}


@pytest.mark.parametrize("name", RATES)
def test_each_averages_rate(name, record_property):
    make, expected = RATES[name]

    def rate(count, one):  # How far an average of 0 moves toward a weight of 1.
        tx = make(one) if callable(make) else make
        return oe.update_ema(tx, tx.init(0.0)._replace(ema_count=count), 1.0).ema_params

    actual = np.float64(jax.jit(jax.vmap(rate, (0, None)))(N.astype(np.int32), 1.0))
    errors = abs(actual - expected) / np.where(expected > 0, expected, 1e-30)
    record_property("1 - d, coarse", float(errors.max()))
    assert errors.max() < 4e-6
