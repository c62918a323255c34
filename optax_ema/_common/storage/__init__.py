"""How a leaf of a state is held: its format, its rounding noise and its memory.

The rest of the package uses the names below, and none of the modules behind them.

    Storage                     a transformation's options, which make its fresh leaves
    read, write                 between a held leaf and its numbers, inside a step
    placed_like, zeroed, ...    the same from outside a step, into arrays of their own
    rounded_like                an EMA's leaf in the dtype of a live one, for a user to read
    HeldLeaves, Coded           a state's leaves, of which one in 8 bits is a node of two arrays
    map_leaves, move_leaves     a step over all leaves, each with its own `Noise`
"""

from optax_ema._common.storage.access import (
    copy_tree,
    dequantized,
    read,
    round_with_generator,
    rounded_by_position,
    rounded_like,
    store_like,
    write,
    write_moments,
    zeros_for,
)
from optax_ema._common.storage.int8 import Coded, is_quantized
from optax_ema._common.storage.leafwise import (
    ByPath,
    branch_or_select,
    map_leaves,
    run_if,
    update_leaves,
)
from optax_ema._common.storage.memory import is_offloaded, to_device, with_state_on_device
from optax_ema._common.storage.noise import Noise, is_low_precision, leaf_noise
from optax_ema._common.storage.options import MomentFormat, Storage
from optax_ema._common.storage.rounding import Stream, centered_uniform, seed_for
from optax_ema._common.storage.tree import StoredLeaves
