"""New arrays that lie where a parameter lies: on its devices, with its sharding.

A `ShapeDtypeStruct` in gives one out, so that `init` can make a restore template.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from optax_ema._checks import is_traced
from optax_ema._precision import dtype_of, is_float, is_key


def zeros_like(leaf: Any, dtype: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return copy_of(leaf, dtype)
    zeros = jnp.zeros_like(leaf, None if is_key(leaf) else dtype)
    if is_traced(leaf) and is_float(leaf):
        # Under jit, automatic sharding reaches only what is computed from the parameter.
        return jnp.where(abs(leaf) < 0, 1, zeros)
    return zeros


def copy_of(leaf: Any, dtype: Any) -> Any:
    """A copy with a buffer of its own, which the donation of `leaf` does not delete."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=leaf.sharding)
    if isinstance(leaf, np.ndarray):  # JAX reads it later, when its owner may have changed it.
        leaf = leaf.copy()
    return jnp.copy(leaf) if is_key(leaf) else jnp.array(leaf, dtype)


def zeroed(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: zeros_like(leaf, dtype_of(leaf)), tree)


def copied(tree: Any) -> Any:
    """A tree that no later donation touches."""
    return jax.tree.map(lambda x: jnp.copy(x) if isinstance(x, jax.Array) else x, tree)


def placed_like(value: Any, leaf: Any) -> Any:
    """A copy of `value` with the dtype and the sharding of `leaf`."""
    sharding = _sharding(leaf)
    if sharding is None or is_traced(value):
        return copy_of(value, dtype_of(leaf))
    if isinstance(value, np.ndarray):  # Shard by shard, as it may not fit on one device.
        return jax.make_array_from_callback(
            value.shape, sharding, lambda index: np.array(value[index], dtype_of(leaf))
        )
    copy = copy_of(value, dtype_of(leaf))
    return copy if isinstance(copy, jax.ShapeDtypeStruct) else jax.device_put(copy, sharding)


def scalar_beside(leaves: Iterable[Any], value: Any, dtype: Any) -> Any:
    """A scalar that is replicated over the devices of `leaves`."""
    leaves = list(leaves)
    shardings = [_sharding(leaf) for leaf in leaves]
    meshes = (NamedSharding(s.mesh, PartitionSpec()) for s in shardings if hasattr(s, "mesh"))
    devices = (s for s in shardings if s is not None and s.num_devices == 1)
    sharding = next(meshes, next(devices, None))
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        return jax.ShapeDtypeStruct((), dtype, sharding=sharding)
    return jnp.array(value, dtype, device=sharding)


def _sharding(leaf: Any) -> Any:
    """The sharding that a leaf is bound to, if any."""
    if is_traced(leaf) or not getattr(leaf, "committed", True):
        return None
    return getattr(leaf, "sharding", None)
