"""Random streams for a second model, which must not draw what the first one draws."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from optax_ema._common.dtypes import is_key
from optax_ema._common.storage import copy_tree
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Leaf

# A stream's draws fold its counts into its key, and this is the last count that it would reach.
_LAST_DRAW = np.uint32(2**32 - 1)
_fold_in = jnp.vectorize(jax.random.fold_in)  # Stacked layers have arrays of keys.


def forked(streams: nnx.State) -> nnx.State:
    """New streams, independent of these and of those forked at other counts. These do not move."""
    leaves = Leaves(copy_tree(streams))
    keys = Leaves(nnx.filter_state(streams, nnx.RngKey))
    return leaves.rebuild(
        {p: _fork(keys[p], leaves.get((*p[:-1], "count"), 0)) for p in keys if _is_made(keys[p])}
    )


def _is_made(key: Leaf) -> bool:
    return isinstance(key, jax.Array | np.ndarray)  # An abstract model's are only shapes.


def _fork(key: Leaf, count: Leaf) -> jax.Array:
    if not is_key(key):  # A checkpoint may hold a key's bare data, which NNX draws from too.
        return jax.random.key_data(_fork(jax.random.wrap_key_data(key), count))
    return _fold_in(_fold_in(key, _LAST_DRAW), count)
