"""For Flax NNX."""

from optax_ema.nnx._ema import EMA
from optax_ema.nnx._model import average_parameters, copy_to, ema_model, teacher
from optax_ema.nnx._statistics import recompute_batch_stats

__all__ = ["EMA", "average_parameters", "copy_to", "ema_model", "recompute_batch_stats", "teacher"]
