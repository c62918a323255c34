"""Choosing the average after training, from ordinary checkpoints or from snapshots."""

from optax_ema.posthoc._extract import read_average
from optax_ema.posthoc._merge import Merged, merge
from optax_ema.posthoc._rebuild import Reconstruction, reconstruct, sweep
from optax_ema.posthoc._writer import SnapshotWriter

__all__ = [
    "Merged",
    "Reconstruction",
    "SnapshotWriter",
    "merge",
    "read_average",
    "reconstruct",
    "sweep",
]
