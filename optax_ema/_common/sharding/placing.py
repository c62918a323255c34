"""Arrays that lie where a parameter lies: on its devices, with its sharding.

A `ShapeDtypeStruct` in gives one out, so that `init` can make a restore template.
"""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, Sharding

from optax_ema._common.checks import is_traced
from optax_ema._common.dtypes import clip_to_range, is_key
from optax_ema._common.types import DType, Leaf, Scalar

_CAN_RESHARD = hasattr(jax.sharding, "reshard")


def zeros_like(leaf: Leaf, dtype: DType) -> Leaf:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return copy_of(leaf, dtype)
    zeros = jnp.zeros_like(leaf, None if is_key(leaf) else dtype)
    return with_dependency_on(zeros, leaf) if is_traced(leaf) else zeros


def copy_of(leaf: Leaf, dtype: DType) -> Leaf:
    """A copy with a buffer of its own, which the donation of `leaf` does not delete."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=leaf.sharding)
    if isinstance(leaf, np.ndarray):  # JAX reads it later, when its owner may have changed it.
        leaf = leaf.copy()
    return jnp.copy(leaf) if is_key(leaf) else jnp.array(clip_to_range(leaf, dtype), dtype)


def scalar_factory(leaves: Iterable[Leaf]) -> Callable[[Scalar, DType], Leaf]:
    """A maker of scalars that are replicated over the devices of `leaves`."""
    leaves = list(leaves)
    shardings = [committed_sharding(leaf) for leaf in leaves]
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


def committed_sharding(leaf: Leaf) -> Sharding | None:
    """The sharding that a leaf is bound to, if any."""
    if is_traced(leaf) or not getattr(leaf, "committed", True):
        return None
    return getattr(leaf, "sharding", None)


def concrete_sharding(sharding: Sharding | None) -> Sharding | None:
    """`eval_shape` shards over a mesh without devices, which stands for the current one."""
    if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh)):
        return sharding
    if sharding.mesh.empty:
        return None
    if jax.sharding.get_abstract_mesh().shape != sharding.mesh.shape:
        raise ValueError(
            "params are sharded over a mesh that has no devices, as those from eval_shape are. "
            "Make this call inside `with jax.set_mesh(mesh)`."
        )
    return NamedSharding(jax.sharding.get_mesh(), sharding.spec)


def sharded_like(value: Leaf, leaf: Leaf) -> Leaf:
    """`value`, split over the explicit mesh axes as `leaf` is. Only those are known under `jit`."""
    own, wanted = jax.typeof(value).sharding, jax.typeof(leaf).sharding
    if (
        not _CAN_RESHARD
        or AxisType.Explicit not in wanted.mesh.axis_types
        or own.spec == wanted.spec
    ):
        return value
    mesh = wanted.mesh if is_traced(leaf) else leaf.sharding.mesh
    return jax.sharding.reshard(value, NamedSharding(mesh, wanted.spec))


def with_dependency_on(value: Leaf, leaf: Leaf) -> Leaf:
    """`value`, seemingly computed from the traced `leaf`, whose automatic sharding then reaches it.

    XLA drops the choice once it has sharded the program. JAX's `shard_alike` is no substitute: it
    mixes up leaves of one shape, makes a program depend on earlier ones, and is gone in JAX 0.12.2.
    """
    return jnp.where(False, leaf if is_key(leaf) else leaf.astype(value.dtype), value)


def follow_sharding(value: Leaf, leaf: Leaf) -> Leaf:
    """`value`, sharded as `leaf` is, as far as a traced program can see to that."""
    own, mesh = (jax.typeof(x).sharding.mesh for x in (value, leaf))
    if mesh.empty or AxisType.Manual in mesh.axis_types or not (own.empty or own == mesh):
        return value
    is_explicit = AxisType.Explicit in mesh.axis_types
    if is_traced(leaf) and (_CAN_RESHARD or not is_explicit):
        return with_dependency_on(sharded_like(value, leaf), leaf)
    if own.empty:  # The program may run on other devices than those of `leaf`.
        return value
    if is_explicit:
        return sharded_like(value, leaf)
    return jax.lax.with_sharding_constraint(value, leaf.sharding)
