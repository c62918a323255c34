"""PyTorch's NAdam, decoupled weight decay and EMAs of the weights, for Optax."""

import importlib as _importlib
import typing as _typing

from optax_ema import presets
from optax_ema._ema import ParamsEmaState
from optax_ema._ema.exponential import ema
from optax_ema._ema.power import power_ema
from optax_ema._ema.primal import primal_averaging
from optax_ema._ema.switch import switch_ema
from optax_ema._ema.window import EmaWindow, ema_window
from optax_ema._gradients.accumulation import accumulated_value_and_grad
from optax_ema._gradients.clipping import clip_by_global_norm
from optax_ema._gradients.skipping import apply_if_finite
from optax_ema._low_memory import LowMemoryState, low_memory
from optax_ema._migrate import Migration, migrate
from optax_ema._nadam import NAdamLeafState, NAdamState
from optax_ema._nadam.optimizers import nadam, nadamw, scale_by_nadam
from optax_ema._rounding import StochasticRoundingState, stochastic_rounding
from optax_ema._schedules.ema_decay import (
    ema_cosine_schedule,
    ema_half_life_schedule,
    ema_linear_schedule,
    ema_num_updates_schedule,
    ema_warmup_schedule,
    half_life_decay,
)
from optax_ema._schedules.learning_rate import cosine_weight_decay_schedule, warmup_cosine_schedule
from optax_ema._state.metrics import ema_metrics
from optax_ema._state.read import ema_params
from optax_ema._state.write import reset_ema, set_ema_params, update_ema
from optax_ema._weight_decay import (
    DecoupledWeightDecayState,
    add_decoupled_weight_decay,
    weight_decay_mask,
)

__version__ = "0.3.0"

__all__ = [
    "DecoupledWeightDecayState",
    "EmaWindow",
    "LowMemoryState",
    "Migration",
    "NAdamLeafState",
    "NAdamState",
    "ParamsEmaState",
    "StochasticRoundingState",
    "accumulated_value_and_grad",
    "add_decoupled_weight_decay",
    "apply_if_finite",
    "clip_by_global_norm",
    "cosine_weight_decay_schedule",
    "ema",
    "ema_cosine_schedule",
    "ema_half_life_schedule",
    "ema_linear_schedule",
    "ema_metrics",
    "ema_num_updates_schedule",
    "ema_params",
    "ema_warmup_schedule",
    "ema_window",
    "half_life_decay",
    "low_memory",
    "migrate",
    "nadam",
    "nadamw",
    "power_ema",
    "presets",
    "primal_averaging",
    "reset_ema",
    "scale_by_nadam",
    "set_ema_params",
    "stochastic_rounding",
    "switch_ema",
    "update_ema",
    "warmup_cosine_schedule",
    "weight_decay_mask",
]

# These modules are imported on first use, because some of them import Flax or Orbax.
_LAZY_MODULES = ("linen", "nnx", "posthoc", "pytorch")

if _typing.TYPE_CHECKING:
    from optax_ema import linen as linen
    from optax_ema import nnx as nnx
    from optax_ema import posthoc as posthoc
    from optax_ema import pytorch as pytorch
else:
    # A type checker that saw this function would accept any name, misspelt ones too.
    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_MODULES})
