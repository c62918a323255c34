"""`merge` and `read_average`, which work on the checkpoints that a trainer has written anyway.

A checkpoint is an Orbax folder, a `.safetensors` file or a Hugging Face folder. An *item* is the
path to the weights inside one, such as `state/params`, or the subfolder of one model.

Modules, in reading order:
    merge: `merge`, which finds the checkpoints and plans their `WeightedMean`.
    coefficients: `Weighting`, which decides how much each checkpoint counts.
    adapters: The checks that LoRA adapters come from one run.
    ties: The weights of `params` that no checkpoint has, because they are tied to others.
    stored_ema: `read_average`, which reads the EMA in one checkpoint's optimizer state.

Types from other folders, beside those that `_mean/__init__.py` describes:
    DiskEntry: A file or a folder, which caches what has been found out about it.
    Checkpoint: A checkpoint's `entry`, its `step` if known, and the `named_entry` that has the step
        in its name, which is `entry` or a folder above it.
    ModelFiles: The safetensors files of one model, and the `folder` that holds them.
    FoundState: One transformation's state, with its `path` in the optimizer's state. Under
        `optax.partition`, one EMA consists of several of these, which are called its *parts*.
"""
