"""Any optimizer in less memory. Users' pickles name this module for both classes.

The files, in reading order:

    wrapper     `low_memory`, with its arguments
    moments     which leaves of a state it narrows
    fresh       its `init`
    step        its `update`
    checks      the errors and warnings of both
"""

from typing import NamedTuple

import jax

from optax_ema._base.types import OptState
from optax_ema._storage import Coded

__all__ = ["Coded", "LowMemoryState"]


class LowMemoryState(NamedTuple):
    """The state of `low_memory`.

    Attributes:
        storage_count: The calls so far, from which the random bits come.
        inner_state: The state of the wrapped transformation, with its moments narrowed. A moment
            in 8 bits is a `NamedTuple` of two arrays, `codes` and `top`, which are not its
            numbers. To get those, `migrate` into a state of the plain transformation.
    """

    storage_count: jax.Array
    inner_state: OptState
