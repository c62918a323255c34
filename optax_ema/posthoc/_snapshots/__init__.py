"""Post-hoc EMA (Karras et al., arXiv 2312.02696): saving snapshots, and combining them later.

Terms:
    power-function EMA: What `power_ema` tracks. Its length `sigma_rel` is a fraction of the run.
    count: The number of calls of an EMA's `update` so far.
    time: The count at the last call that changed the EMA. With `update_every=3`, a count of 7 has
        the time 6.
    snapshot: One power-function EMA as of one time, on disk.
    step: The number by which the user knows a snapshot. In a trainer's folder it is the number of
        the checkpoint, and in a snapshot folder it is the time.
    snapshot folder: The folder of a `SnapshotWriter`.
    save: One `step_...` subfolder of it, which has a snapshot of each EMA and a JSON manifest.
    profile: How much the weights of each time count in an EMA.

Modules, in reading order:
    reconstruct: `reconstruct` and `sweep`, which plan a `WeightedMean` of snapshots.
    fitting: The least-squares fit that gives the coefficients of that mean.
    search: Listing the snapshots in a snapshot folder, or in a trainer's checkpoints.
    power_emas: Finding the power-function EMAs in an optimizer's state, live or on disk.
    writer: `SnapshotWriter`, which keeps the saves of different runs apart.
    folder: The names in a snapshot folder, and moving saves out of the way.
    saves: Writing and reading one save.
    manifest: A pytree as JSON and a flat dict of arrays, and their checksums.

`_mean/__init__.py` and `_checkpoints/__init__.py` describe the types that come from other folders.
"""
