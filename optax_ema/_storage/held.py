"""Between a leaf as it is held and the numbers that it stands for."""

import jax
import jax.numpy as jnp
import numpy as np

from optax_ema._base.checks import is_traced
from optax_ema._base.dtypes import dtype_of, is_float, is_key, saturated, working_dtype
from optax_ema._base.placement import bound_sharding, copy_of, zeros_like
from optax_ema._base.resharding import following, resharded
from optax_ema._base.trees import Leaves
from optax_ema._base.types import Leaf, PyTree
from optax_ema._math.rounding import Stream
from optax_ema._storage.formats import format_of
from optax_ema._storage.memory import fetched, in_memory_of, is_on_host
from optax_ema._storage.noise import Noise


def read(held: PyTree) -> jax.Array:
    """A leaf's numbers, on the device. Floats are at least float32."""
    held = jax.tree.map(fetched, held)
    if narrow := format_of(held):
        return narrow.decode(held)
    return jnp.asarray(held, working_dtype(dtype_of(held))) if is_float(held) else held


def write(value: jax.Array, like: PyTree, noise: Noise, stream: Stream) -> PyTree:
    """`value`, in the format and the memory of the leaf `like`."""
    if narrow := format_of(like):
        held = narrow.encode(value, like, noise.draw(value.shape, stream))
    else:
        held = value.astype(dtype_of(like))
    return jax.tree.map(in_memory_of, like, held)


def zeroed(tree: PyTree) -> PyTree:
    return Leaves(tree).map(lambda x: in_memory_of(x, zeros_like(fetched(x), dtype_of(x))))


def copied(tree: PyTree) -> PyTree:
    """A tree that no later donation touches, nor NNX's writing into a restored NumPy array."""

    def copy(leaf: Leaf) -> Leaf:
        return leaf.copy() if isinstance(leaf, np.ndarray) else jnp.copy(fetched(leaf))

    leaves = Leaves(tree)
    return leaves.rebuild(
        {p: copy(x) for p, x in leaves.items() if isinstance(x, jax.Array | np.ndarray)}
    )


def placed_like(value: Leaf, leaf: Leaf) -> Leaf:
    """A copy of `value` with the dtype and the memory of `leaf`, and its sharding if bound."""
    sharding, dtype, value = bound_sharding(leaf), dtype_of(leaf), fetched(value)
    if is_key(leaf) and not is_key(value):  # A checkpoint may hold a key's bare data.
        impl = jax.random.key_impl(jnp.zeros((), dtype))
        value = jax.random.wrap_key_data(jnp.asarray(value), impl=impl)
    if sharding is not None and is_on_host(leaf):
        sharding = sharding.with_memory_kind("device")
    if isinstance(value, jax.ShapeDtypeStruct):
        copy = copy_of(value, dtype)
    elif is_traced(value) or is_traced(leaf):
        copy = following(copy_of(value, dtype), fetched(leaf))
    elif sharding is None:
        copy = copy_of(value, dtype)
    elif isinstance(value, jax.Array):
        copy = jax.device_put(copy_of(resharded(value, sharding), dtype), sharding)
    else:
        whole = np.asarray(value)  # Shard by shard, as it may not fit on one device.
        copy = jax.make_array_from_callback(
            whole.shape, sharding, lambda i: np.array(saturated(whole[i], dtype), dtype)
        )
    return in_memory_of(leaf, copy)
