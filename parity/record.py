"""Writes `recorded.json` in float64: from PyTorch's libraries, or else from a formula.

No value comes from optax_ema. Run `python -m parity.record` in the environment of `make test`.
"""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from ema_pytorch import EMA
from torch.optim.swa_utils import AveragedModel
from torch_ema import ExponentialMovingAverage

from parity.check import COMPARED, HERE, INPUTS, START, STEPS

FIRST, ARRIVING = np.float64(START), np.float64(INPUTS)
TARGETS = np.float64(START + INPUTS)
History = Iterator[list[np.ndarray]]


def cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2


def schedules(n: int) -> dict[str, float]:
    rate = 1e-3 + 9e-3 * n / 30 if n < 30 else cosine(1e-2, 1e-3, (n - 30) / (STEPS - 30))
    return {"lr": rate, "weight_decay": cosine(0.04, 0.4, n / STEPS)}


def nadam(settings_at: Callable[[int], dict[str, float]], **settings: bool) -> History:
    param = torch.nn.Parameter(torch.tensor(FIRST))
    optimizer = torch.optim.NAdam([param], **settings)
    for n, grad in enumerate(ARRIVING):
        optimizer.param_groups[0].update(settings_at(n))
        param.data, param.grad = torch.tensor(FIRST), torch.tensor(grad)
        optimizer.step()
        yield [param.detach().numpy() - FIRST]


def library(make: Callable[[Any], Any], update: Callable[[Any, Any], torch.Tensor]) -> History:
    """The history of `make(model)`, which `update(average, model)` advances and reads."""
    model = torch.nn.ParameterList([torch.tensor(FIRST)]).requires_grad_(False)
    average = make(model)
    for target in TARGETS:
        model[0].copy_(torch.tensor(target))
        value = update(average, model).numpy().copy()
        yield [model[0].numpy() - FIRST, value]


def ema_pytorch(**settings: float) -> History:
    return library(lambda model: EMA(model, **settings), lambda a, _: a.update() or a.ema_model[0])


def torch_ema(*settings: float) -> History:
    return library(
        lambda model: ExponentialMovingAverage(model.parameters(), *settings),
        lambda a, _: a.update() or a.shadow_params[0],
    )


def formula(decay_at: Callable[[int], float]) -> History:
    average = FIRST
    for n, target in enumerate(TARGETS):
        average = decay_at(n) * average + (1 - decay_at(n)) * target
        yield [target - FIRST, average]


def primal(decay: float, c: float) -> History:
    average = FIRST
    for update in ARRIVING:
        z = average + (FIRST - average) / (1 - c) + update
        average = decay * average + (1 - decay) * z
        yield [c * average + (1 - c) * z - FIRST, average]


def warmup(k: int) -> float:
    return 1 - (1 + max(k, 0)) ** (-2 / 3)


def histories() -> dict[str, History]:
    g = np.roots([1, 7, 16 - 0.1**-2, 12 - 0.1**-2]).real.max()
    at_once = {"update_after_step": 0, "update_every": 1}
    switching = {"update_model_with_ema_every": 10, "update_model_with_ema_beta": 0.25}
    return {
        "nadam": nadam(lambda n: {}),
        "nadam, coupled decay": nadam(lambda n: {"weight_decay": 0.1}),
        "nadamw, schedules": nadam(schedules, decoupled_weight_decay=True),
        "add_decoupled_weight_decay": ([u - 0.25 * FIRST] for u in ARRIVING),
        "cautious decay": ([u - 0.25 * FIRST * (u * FIRST <= 0)] for u in ARRIVING),
        "ema, constant": torch_ema(0.99, False),
        "ema, debias": formula(lambda n: 1 - 0.01 / (1 - 0.99 ** (n + 1))),
        "ema, warmup": ema_pytorch(**at_once),
        "ema, half-life": formula(lambda n: n and 0.5 ** (64 / (20 * n))),
        "primal_averaging": primal(0.9, 0.7),
        "power_ema": formula(lambda n: (n / (n + 1)) ** (g + 1)),
        "switch_ema": ema_pytorch(**at_once, **switching),
        "presets.dalle2": formula(lambda n: 1 if n % 10 else (n > 20) * warmup(n - 10)),
        "presets.diffusers": formula(lambda n: (n > 0) * (1 + n) / (10 + n)),
        "presets.ema_pytorch": ema_pytorch(),
        "presets.ijepa": formula(lambda n: 0.9 + 0.1 * n / STEPS),
        "presets.swa": library(AveragedModel, lambda a, m: a.update_parameters(m) or a.module[0]),
        "presets.timm": formula(lambda n: warmup(n - 1)),
        "presets.torch_ema": torch_ema(0.99),
    }


def values() -> dict[str, np.ndarray]:
    """Torch's default dtype must be float64, which NAdam's scalars take."""
    return {name: np.array(list(history))[COMPARED] for name, history in histories().items()}


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    shortened = np.vectorize(lambda x: float(f"{x:.9g}"))
    lines = [f'"{name}": {json.dumps(shortened(x).tolist())}' for name, x in values().items()]
    (HERE / "recorded.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
