"""Random streams for a second model, whose dropout masks must differ from the live model's."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from optax_ema._common.dtypes import is_key
from optax_ema._common.storage import copy_tree
from optax_ema._common.trees import Leaves
from optax_ema._common.types import Leaf

# NNX draws `fold_in(key, count)`. This is the last count that a stream would reach, so in practice
# the live model never draws the key that it gives.
_LAST_COUNT = np.uint32(2**32 - 1)

_fold_in = jnp.vectorize(jax.random.fold_in)  # Stacked layers have arrays of keys.


def fork_streams(streams: nnx.State) -> nnx.State:
    """Returns a copy of the random streams with new keys, and does not advance the originals.

    A new key depends on its stream's count. So two forks are independent if the original has drawn
    between them, and equal if it has not.
    """
    copies = Leaves(copy_tree(streams))
    keys = Leaves(nnx.filter_state(streams, nnx.RngKey))
    new_keys = {}
    for path, key in keys.items():
        if not isinstance(key, jax.Array | np.ndarray):
            continue  # The keys of a model from `nnx.eval_shape` are only shapes.
        count_path = (*path[:-1], "count")
        new_keys[path] = _fork_key(key, copies.get(count_path, 0))
    return copies.rebuild(new_keys)


def _fork_key(key: Leaf, count: Leaf) -> jax.Array:
    """Returns a key that is independent of the draws from `key`, and differs for each `count`."""
    if not is_key(key):
        # A checkpoint may hold a key's raw uint32 data, which NNX draws from too.
        typed_key = jax.random.wrap_key_data(key)
        return jax.random.key_data(_fork_key(typed_key, count))
    never_drawn = _fold_in(key, _LAST_COUNT)
    return _fold_in(never_drawn, count)
