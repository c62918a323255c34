"""Random streams for a second model, which must not draw what the first one draws."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from optax_ema._base.dtypes import is_key
from optax_ema._base.placement import copied
from optax_ema._base.trees import Leaves

# A stream's draws fold its counts into its key, and this is the last count that it would reach.
_LAST_DRAW = np.uint32(2**32 - 1)
_fold_in = jnp.vectorize(jax.random.fold_in)  # Stacked layers have arrays of keys.


def forked(streams: nnx.State) -> nnx.State:
    """New streams, independent of these and of those forked at other counts. These do not move."""
    leaves = Leaves(copied(streams))
    return leaves.rebuild(
        {
            path: _fold_in(_fold_in(key, _LAST_DRAW), leaves.get((*path[:-1], "count"), 0))
            for path, key in leaves.items()
            if isinstance(key, jax.Array) and is_key(key)
        }
    )
