"""NAdam, as `torch.optim.NAdam` computes it."""

from optax_ema._nadam.state import NAdamLeafState, NAdamState

__all__ = ["NAdamLeafState", "NAdamState"]
