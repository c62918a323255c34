"""How the arrays of an optimizer's or an EMA's state are stored between steps.

A step computes in float32 or wider, but its state may be stored in fewer bits, or off the device.
So a step calls `read` on a stored leaf, computes its new value, and calls `write` to store that.
`write` takes one array. Moments that may be quantized go through `write_moments` instead.

Terms:
    stored leaf    What a state keeps for one parameter: an array, or a `Coded`.
    quantized      Stored in 8 bits, as a `Coded`: an array of codes, and a scale for each row.
    low-precision  Stored in bfloat16, or quantized. Such a leaf is rounded stochastically,
                   because rounding to nearest would drop every small change.
    noise          The random bits for stochastic rounding. They are a hash, and need no PRNG key.
    offloaded      Stored in the host's pinned memory, and fetched to the device for each use.
    `like`         An argument that gives the format and the placement of a result. Its values
                   are ignored.

Modules, in reading order:
    read_write     `read` and `write`, which a step calls on each leaf.
    rounding       The formulas of stochastic rounding, in JAX and in NumPy.
    noise          The formulas of the noise, and `Noise`, which a leaf draws it from.
    int8_formulas  The 8-bit format: its equations, and a worked example.
    int8           `Coded`, the choice of its rows, and quantizing a parameter's moments.
    offloading     Moving leaves between the device and the host's pinned memory.
    leafwise       Running a step on every leaf, each with its own noise, or skipping it.
    options        From the options `state_dtype` and `offload` to the leaves of a new state.
    copying        Copying values into a state or out of it, from outside a step.
    stored_leaves  `StoredLeaves`, which lists a state's leaves and counts a `Coded` as one.

From elsewhere in `_common`: a `Path` is a leaf's keys as a tuple of strings. `Leaves(tree)` is a
dict from paths to leaves, whose `rebuild(values)` returns the tree with those leaves replaced. A
`Leaf` is an array, a Python number, or a `ShapeDtypeStruct` that stands for an array.

Read `NEGATIVE_ZERO` as 0: its sign never matters to a result. XLA would merge an array of +0.0 with
the zeros that a scanned model's gradients start from, and then keep those in memory.

The rest of the package imports only the names in `__all__`, and none of the modules.
"""

from optax_ema._common.storage.copying import copy_tree, rounded_like, store_like, zeros_for
from optax_ema._common.storage.int8 import Coded, is_quantized
from optax_ema._common.storage.leafwise import (
    ByPath,
    branch_or_select,
    map_leaves,
    run_if,
    update_leaves,
    with_type_of,
)
from optax_ema._common.storage.noise import Noise, Stream, centered_uniform, leaf_noise, seed_for
from optax_ema._common.storage.offloading import (
    is_offloaded,
    read_layer,
    to_device,
    with_state_on_device,
)
from optax_ema._common.storage.options import MomentFormat, StorageOptions
from optax_ema._common.storage.read_write import (
    NewMoment,
    dequantized,
    is_low_precision,
    read,
    write,
    write_moments,
)
from optax_ema._common.storage.rounding import round_by_position, round_with_generator
from optax_ema._common.storage.stored_leaves import StoredLeaves

__all__ = [
    "ByPath",
    "Coded",
    "MomentFormat",
    "NewMoment",
    "Noise",
    "StorageOptions",
    "StoredLeaves",
    "Stream",
    "branch_or_select",
    "centered_uniform",
    "copy_tree",
    "dequantized",
    "is_low_precision",
    "is_offloaded",
    "is_quantized",
    "leaf_noise",
    "map_leaves",
    "read",
    "read_layer",
    "round_by_position",
    "round_with_generator",
    "rounded_like",
    "run_if",
    "seed_for",
    "store_like",
    "to_device",
    "update_leaves",
    "with_state_on_device",
    "with_type_of",
    "write",
    "write_moments",
    "zeros_for",
]
