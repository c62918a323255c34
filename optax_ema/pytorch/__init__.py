"""Moving a running job between PyTorch and JAX: NAdam's state and the average, in and out."""

from optax_ema.pytorch._average import export_ema, load_ema
from optax_ema.pytorch._optimizer import export_nadam, load_nadam

__all__ = ["export_ema", "export_nadam", "load_ema", "load_nadam"]
