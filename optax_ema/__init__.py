"""PyTorch's NAdam, decoupled weight decay and averages of the weights, for Optax."""

import importlib as _importlib
import types as _types

from optax_ema import presets
from optax_ema._decays import (
    ema_cosine_schedule,
    ema_linear_schedule,
    ema_num_updates_schedule,
    ema_warmup_schedule,
    half_life_decay,
)
from optax_ema._ema import ParamsEmaState, ema
from optax_ema._nadam import NAdamState, nadam, nadamw, scale_by_nadam
from optax_ema._power import power_ema
from optax_ema._readout import ema_params, reset_ema, update_ema
from optax_ema._schedules import cosine_weight_decay_schedule, warmup_cosine_schedule
from optax_ema._switch import switch_ema
from optax_ema._weight_decay import (
    DecoupledWeightDecayState,
    add_decoupled_weight_decay,
    weight_decay_mask,
)

__all__ = [
    "DecoupledWeightDecayState",
    "NAdamState",
    "ParamsEmaState",
    "add_decoupled_weight_decay",
    "cosine_weight_decay_schedule",
    "ema",
    "ema_cosine_schedule",
    "ema_linear_schedule",
    "ema_num_updates_schedule",
    "ema_params",
    "ema_warmup_schedule",
    "half_life_decay",
    "nadam",
    "nadamw",
    "power_ema",
    "presets",
    "reset_ema",
    "scale_by_nadam",
    "switch_ema",
    "update_ema",
    "warmup_cosine_schedule",
    "weight_decay_mask",
]


def __getattr__(name: str) -> _types.ModuleType:
    # These load on first use, because some import Flax or Orbax.
    if name in ("linen", "nnx", "posthoc", "pytorch"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
