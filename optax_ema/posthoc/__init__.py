"""Weight averages that are computed after training, from what a run has saved.

- `merge` takes a weighted mean of a trainer's ordinary checkpoints.
- `read_average` reads the EMA that one checkpoint holds.
- `reconstruct` and `sweep` compute EMAs that the run never tracked (post-hoc EMA, Karras et al.,
  arXiv 2312.02696). They combine *snapshots*, which are saved copies of the run's `power_ema`s.
- `SnapshotWriter` saves such snapshots without the rest of a checkpoint.

Each result is a weighted mean of pytrees on disk, which is planned first and then computed a few
arrays at a time. The source has three folders, each of which lists its modules. In reading order:

- `_mean/` computes such a mean, and loads it into memory or writes it to disk.
- `_checkpoints/` plans the means of `merge` and `read_average`.
- `_snapshots/` saves snapshots, and plans the means of `reconstruct` and `sweep`.
"""

from optax_ema.posthoc._checkpoints.merge import Merged, merge
from optax_ema.posthoc._checkpoints.stored_ema import read_average
from optax_ema.posthoc._snapshots.reconstruct import Reconstruction, reconstruct, sweep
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
