import numpy as np
import optax
import pytest
import torch
from ema_pytorch import EMA
from torch.optim import swa_utils
from torch_ema import ExponentialMovingAverage

import optax_ema as oe
from optax_ema import presets
from tests.helpers import averages, relative_error, scan

TOLERANCE = {"float32": 3e-6, "float64": 1e-13}
TWO_PRODUCT_TOLERANCE = {"float32": 3e-5, "float64": 1e-13}  # Against d*a + (1-d)*x.


def walk(dtype, steps=5000):
    moves = np.random.default_rng(0).normal(size=(steps + 1, 64))
    path = (moves[0] + 0.01 * np.cumsum(moves, axis=0)).astype(dtype)
    return path[0], path[1:]


def module(start):
    return torch.nn.ParameterList([torch.tensor(start)]).requires_grad_(False)


# Each oracle takes the model, and gives a function that does call `n` and returns the average.
def ema_pytorch(**settings):
    def attach(model):
        average = EMA(model, **settings)
        return lambda n: average.update() or average.ema_model[0]

    return attach


def torch_ema(*settings):
    def attach(model):
        average = ExponentialMovingAverage(model.parameters(), *settings)
        return lambda n: average.update() or average.shadow_params[0]

    return attach


def averaged_model(start=0, every=1, **settings):
    def attach(model):
        average = swa_utils.AveragedModel(model, **settings)

        def update(n):
            if n % every == 0 and n >= start:
                average.update_parameters(model)
            return average.module[0]

        return update

    return attach


def ijepa(model):
    teacher = model[0].clone()

    def update(n):
        momentum = 0.996 + n / 5000 * (1 - 0.996)
        return teacher.mul_(momentum).add_((1 - momentum) * model[0])

    return update


def history(oracle, start, targets):
    model = module(start)
    update, seen = oracle(model), []
    for n, target in enumerate(targets):
        model[0].copy_(torch.tensor(target))
        seen.append(update(n).numpy().copy())
    return np.stack(seen)


EMA_PYTORCH = [
    {},
    {"update_after_step": 0, "update_every": 1},
    {"beta": 0.99, "update_after_step": 25, "update_every": 7, "power": 0.75},
    {"update_after_step": 3, "update_every": 1, "inv_gamma": 50.0, "min_value": 0.5},
    {"beta": 1.0, "update_after_step": 15},
]
PAIRS = [
    *((presets.ema_pytorch(**settings), ema_pytorch(**settings)) for settings in EMA_PYTORCH),
    (oe.ema(), ema_pytorch(update_after_step=0, update_every=1)),
    (presets.torch_ema(0.9999), torch_ema(0.9999)),
    (presets.torch_ema(0.99), torch_ema(0.99)),
    (presets.torch_ema(0.999, False), torch_ema(0.999, False)),
    (presets.swa(), averaged_model()),
    (presets.swa(25, 10), averaged_model(25, 10)),
    (
        oe.ema(0.999, update_after_step=1),
        averaged_model(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999)),
    ),
]


@pytest.mark.each_once
@pytest.mark.parametrize(("tx", "oracle"), PAIRS)
def test_5000_steps(tx, oracle, dtype, within):
    start, targets = walk(dtype)
    errors = relative_error(averages(tx, start, targets), history(oracle, start, targets), axis=1)
    error = errors[
        30:
    ].max()  # Until it starts, AveragedModel holds the first weights, not the live ones.
    within("average", error, TOLERANCE)


def test_the_ijepa_teacher(dtype, within):
    start, targets = walk(dtype)
    actual = averages(presets.ijepa(0.996, 5000), start, targets)
    error = relative_error(actual, history(ijepa, start, targets), axis=1).max()
    within("average, two-product form", error, TWO_PRODUCT_TOLERANCE)


def test_copies_and_skips_are_exact():
    start, targets = walk(np.float32, steps=110)
    actual = averages(presets.ema_pytorch(), start, targets)
    np.testing.assert_array_equal(actual, history(ema_pytorch(), start, targets))


def test_the_comparison_rejects_an_average_that_is_one_step_late():
    start, targets = walk(np.float32)
    late = averages(presets.torch_ema(0.99), start, np.vstack([start, targets[:-1]]))
    errors = relative_error(late, history(torch_ema(0.99), start, targets), axis=1)
    assert errors[30:].min() > 10 * TOLERANCE["float32"]


@pytest.mark.each_once
@pytest.mark.parametrize("keep", [0.0, 0.3])
@pytest.mark.parametrize("every", [7, 30])
def test_switch_ema(keep, every, dtype, within):
    start, targets = walk(dtype, steps=500)
    moves, settings = np.diff(targets, axis=0), {"update_after_step": 10, "update_every": 3}
    model = module(start)
    average = EMA(
        model, update_model_with_ema_every=every, update_model_with_ema_beta=keep, **settings
    )
    expected = []
    for move in moves:
        model[0].add_(torch.tensor(move))
        average.update()
        expected.append(np.r_[model[0], average.ema_model[0]])

    tx = optax.chain(oe.switch_ema(presets.ema_pytorch(**settings), every, keep))
    actual = np.hstack(scan(tx, start, moves, lambda p, state, u: (p, oe.ema_params(state))))
    error = relative_error(actual, expected, axis=1).max()
    within("average", error, TOLERANCE)
