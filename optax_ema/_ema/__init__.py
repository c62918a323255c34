"""The averages of the parameters."""

from optax_ema._ema.state import ParamsEmaState

__all__ = ["ParamsEmaState"]
