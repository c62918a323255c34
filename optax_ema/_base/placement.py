"""New arrays that lie where a parameter lies: on its devices, with its sharding.

A `ShapeDtypeStruct` in gives one out, so that `init` can make a restore template.
"""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from optax_ema._base import host
from optax_ema._base.checks import is_traced
from optax_ema._base.dtypes import dtype_of, is_key, saturated
from optax_ema._base.resharding import following, resharded, tied_to
from optax_ema._base.trees import Leaves
from optax_ema._base.types import DType, Leaf, PyTree, Scalar


def zeros_like(leaf: Leaf, dtype: DType) -> Leaf:
    leaf = host.to_device(leaf)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return copy_of(leaf, dtype)
    zeros = jnp.zeros_like(leaf, None if is_key(leaf) else dtype)
    return tied_to(zeros, leaf) if is_traced(leaf) else zeros


def copy_of(leaf: Leaf, dtype: DType) -> Leaf:
    """A copy with a buffer of its own, which the donation of `leaf` does not delete."""
    leaf = host.to_device(leaf)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=leaf.sharding)
    if isinstance(leaf, np.ndarray):  # JAX reads it later, when its owner may have changed it.
        leaf = leaf.copy()
    return jnp.copy(leaf) if is_key(leaf) else jnp.array(saturated(leaf, dtype), dtype)


def zeroed(tree: PyTree) -> PyTree:
    return Leaves(tree).map(lambda x: host.in_memory_of(x, zeros_like(x, dtype_of(x))))


def copied(tree: PyTree) -> PyTree:
    """A tree that no later donation touches, nor NNX's writing into a restored NumPy array."""

    def copy(leaf: Leaf) -> Leaf:
        return leaf.copy() if isinstance(leaf, np.ndarray) else jnp.copy(host.to_device(leaf))

    leaves = Leaves(tree)
    return leaves.rebuild(
        {p: copy(x) for p, x in leaves.items() if isinstance(x, jax.Array | np.ndarray)}
    )


def placed_like(value: Leaf, leaf: Leaf) -> Leaf:
    """A copy of `value` with the dtype and the memory of `leaf`, and its sharding if bound."""
    sharding, dtype, value = bound_sharding(leaf), dtype_of(leaf), host.to_device(value)
    if is_key(leaf) and not is_key(value):  # A checkpoint may hold a key's bare data.
        value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(jnp.zeros((), dtype)))
    if sharding is not None and host.is_on_host(leaf):
        sharding = sharding.with_memory_kind("device")
    if isinstance(value, jax.ShapeDtypeStruct):
        copy = copy_of(value, dtype)
    elif is_traced(value) or is_traced(leaf):
        copy = following(copy_of(value, dtype), host.to_device(leaf))
    elif sharding is None:
        copy = copy_of(value, dtype)
    elif isinstance(value, jax.Array):
        copy = jax.device_put(copy_of(resharded(value, sharding), dtype), sharding)
    else:
        whole = np.asarray(value)  # Shard by shard, as it may not fit on one device.
        copy = jax.make_array_from_callback(
            whole.shape, sharding, lambda i: np.array(saturated(whole[i], dtype), dtype)
        )
    return host.in_memory_of(leaf, copy)


def scalars_beside(leaves: Iterable[Leaf]) -> Callable[[Scalar, DType], Leaf]:
    """A maker of scalars that are replicated over the devices of `leaves`."""
    leaves = list(leaves)
    shardings = [bound_sharding(leaf) for leaf in leaves]
    meshes = (
        NamedSharding(s.mesh, PartitionSpec()) for s in shardings if isinstance(s, NamedSharding)
    )
    devices = (s for s in shardings if s is not None and s.num_devices == 1)
    sharding = next(meshes, next(devices, None))
    is_template = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)

    def scalar(value: Scalar, dtype: DType) -> Leaf:
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        if is_template:
            return jax.ShapeDtypeStruct((), dtype, sharding=sharding)
        return jnp.array(value, dtype, device=sharding)

    return scalar


def bound_sharding(leaf: Leaf) -> Sharding | None:
    """The sharding that a leaf is bound to, if any."""
    if is_traced(leaf) or not getattr(leaf, "committed", True):
        return None
    return getattr(leaf, "sharding", None)
