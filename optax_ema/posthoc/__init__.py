"""Choosing the average after training, from snapshots of power averages."""

from optax_ema.posthoc._rebuild import Reconstruction, reconstruct, sweep
from optax_ema.posthoc._writer import SnapshotWriter

__all__ = ["Reconstruction", "SnapshotWriter", "reconstruct", "sweep"]
