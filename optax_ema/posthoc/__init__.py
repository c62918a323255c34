"""Choosing the average after training, from ordinary checkpoints or from snapshots."""

from optax_ema.posthoc._mixing.extract import read_average
from optax_ema.posthoc._mixing.merge import Merged, merge
from optax_ema.posthoc._snapshots.rebuilding import Reconstruction, reconstruct, sweep
from optax_ema.posthoc._snapshots.writer import SnapshotWriter

__all__ = [
    "Merged",
    "Reconstruction",
    "SnapshotWriter",
    "merge",
    "read_average",
    "reconstruct",
    "sweep",
]
