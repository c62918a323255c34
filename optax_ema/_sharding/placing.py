"""New arrays that lie where a parameter lies: on its devices, with its sharding.

A `ShapeDtypeStruct` in gives one out, so that `init` can make a restore template.
"""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from optax_ema._base.checks import is_traced
from optax_ema._base.dtypes import is_key, saturated
from optax_ema._base.types import DType, Leaf, PyTree, Scalar
from optax_ema._base.variables import value_of
from optax_ema._sharding.resharding import tied_to


def host_device() -> jax.Device:
    """This process's CPU or, if JAX was told to start without it, its first device."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def zeros_like(leaf: Leaf, dtype: DType) -> Leaf:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return copy_of(leaf, dtype)
    zeros = jnp.zeros_like(leaf, None if is_key(leaf) else dtype)
    return tied_to(zeros, leaf) if is_traced(leaf) else zeros


def copy_of(leaf: Leaf, dtype: DType) -> Leaf:
    """A copy with a buffer of its own, which the donation of `leaf` does not delete."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=leaf.sharding)
    if isinstance(leaf, np.ndarray):  # JAX reads it later, when its owner may have changed it.
        leaf = leaf.copy()
    return jnp.copy(leaf) if is_key(leaf) else jnp.array(saturated(leaf, dtype), dtype)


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


def sharded_for_optimizer(tree: PyTree) -> PyTree:
    """The tree as `nnx.Optimizer` would shard it, in Variables that it will not place anew."""

    def is_annotated(node: PyTree) -> bool:
        metadata = node.get_metadata() if hasattr(node, "get_metadata") else {}
        return "out_sharding" in metadata or "optimizer_sharding" in metadata

    def remade(node: PyTree) -> PyTree:
        if not is_annotated(node):
            return node
        value, metadata = value_of(node.get_raw_value()), node.get_metadata()
        if "optimizer_sharding" in metadata:  # A new Variable shards its value.
            sharding = {"out_sharding": metadata["optimizer_sharding"]}
            value = value_of(node.var_type(value, **metadata | sharding).get_raw_value())
        return node.var_type(value, **metadata | {"eager_sharding": False})

    return jax.tree.map(remade, tree, is_leaf=is_annotated)
