"""Moving a running job between PyTorch and JAX: the optimizer's state, the average, the model."""

from optax_ema._io.convert.by_name import by_name
from optax_ema._io.convert.inverse import inverse
from optax_ema.pytorch._average import export_ema, load_ema
from optax_ema.pytorch._optimizer import export_adam, export_nadam, load_adam, load_nadam
from optax_ema.pytorch._weights import load_weights, save_like

__all__ = [
    "by_name",
    "export_adam",
    "export_ema",
    "export_nadam",
    "inverse",
    "load_adam",
    "load_ema",
    "load_nadam",
    "load_weights",
    "save_like",
]
