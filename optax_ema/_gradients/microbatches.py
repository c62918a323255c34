"""Checking the micro-batches, and finding the real one that runs in the place of padding.

Padding cannot simply run with a share of 0. Its loss is often 0/0, and 0 times NaN is NaN, which
the backward pass would add straight into the sums. Nor can it be skipped by a branch: a GPU's
compiler may copy the sums through one, and a device that skipped would leave the others waiting
in a collective. So a real micro-batch runs in its place, and 0 times its gradient is 0.
"""

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._common.dtypes import is_key, key_data_or_leaf
from optax_ema._common.trees import Leaves, is_array
from optax_ema._common.types import Leaf, PyTree
from optax_ema._gradients.devices import AxisNames, as_varying


def count_microbatches(microbatches: PyTree) -> int:
    """Returns the length of the leading axis, and raises an error unless all leaves share one."""
    leaves = Leaves(microbatches)
    if not leaves:
        raise ValueError(
            "microbatches holds no array. Pass arrays with a leading axis of micro-batches."
        )
    for path, leaf in leaves.items():
        _check_leading_axis(leaves.quoted_name(path), leaf)

    first_path = next(iter(leaves))
    count = len(leaves[first_path])
    for path, leaf in leaves.items():
        if len(leaf) != count:
            raise ValueError(
                f"microbatches has a leading axis of {count} at {leaves.quoted_name(first_path)}, "
                f"and of {len(leaf)} at {leaves.quoted_name(path)}. Give every leaf the same "
                "leading axis of micro-batches, and pass what they share as a further argument."
            )
    return count


def _check_leading_axis(name: str, leaf: Leaf) -> None:
    """Raises an error unless `leaf` is an array with a leading axis that a loop can run over."""
    if not is_array(leaf) or np.ndim(leaf) == 0:
        raise ValueError(
            f"microbatches has no leading axis at {name}. Stack the micro-batches into arrays, "
            "and pass what they share as a further argument."
        )
    if len(leaf) == 0:
        raise ValueError(f"microbatches is empty at {name}. Pass at least one micro-batch.")

    spec = jax.typeof(leaf).sharding.spec  # It shows only explicit mesh axes.
    if spec[0] is not None:
        raise ValueError(
            f"microbatches has its leading axis sharded over {spec[0]!r} at {name}, but the "
            "micro-batches run one after another. Shard the examples within each instead, as "
            f"with jax.reshard(microbatches, jax.P(None, {spec[0]!r}))."
        )


def find_stand_in(microbatches: PyTree, is_real: jax.Array, axes: AxisNames) -> PyTree:
    """Returns the first real micro-batch of the first device that has one.

    All devices get it, since some may hold nothing but padding. If all do, its values mean nothing.
    """
    first_real = jnp.argmax(is_real)
    stand_in = jax.tree.map(lambda leaf: jnp.asarray(leaf)[first_real], microbatches)
    if not axes:
        return stand_in

    device = jax.lax.axis_index(axes)
    no_device = jnp.iinfo(device.dtype).max
    sender = jax.lax.pmin(jnp.where(is_real.any(), device, no_device), axes)
    return jax.tree.map(lambda leaf: _send_to_all(leaf, device == sender, axes), stand_in)


def _send_to_all(leaf: jax.Array, is_sender: jax.Array, axes: AxisNames) -> jax.Array:
    """Returns the sender's `leaf` on each device, as a sum to which the others add zeros."""
    data = key_data_or_leaf(leaf)
    own_part = jnp.where(is_sender, data, jnp.zeros_like(data))
    received = jax.lax.psum(own_part, axes).astype(data.dtype)  # A sum of bools is an integer.
    received = as_varying(received, axes)
    if is_key(leaf):
        return jax.random.wrap_key_data(received, impl=jax.random.key_impl(leaf))
    return received
