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
    copied,
    narrowed,
    numbers_of,
    placed_like,
    read,
    rounded_by_position,
    rounded_like,
    write,
    write_together,
    zeroed,
)
from optax_ema._common.storage.int8 import Coded, is_coded
from optax_ema._common.storage.leafwise import (
    ByPath,
    branch_or_select,
    map_leaves,
    move_leaves,
    only_if,
)
from optax_ema._common.storage.memory import fetched, fetching_state, is_offloaded
from optax_ema._common.storage.noise import Noise, is_rounded, noise_of
from optax_ema._common.storage.options import MomentFormat, Storage
from optax_ema._common.storage.rounding import Stream, centred, seed_for
from optax_ema._common.storage.tree import HeldLeaves
