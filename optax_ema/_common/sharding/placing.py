"""Making arrays that lie where a parameter lies: on its devices, and with its sharding.

Given a `ShapeDtypeStruct`, the functions that make an array return one too. So `init` on abstract
parameters returns a template to restore a checkpoint into.

Under `jit`, the way to shard an array depends on the type of the mesh's axes:

- Explicit axes are part of an array's type, so they can be read and set: `sharded_like`.
- Automatic axes are assigned later by XLA, which can only be given a hint: `with_dependency_on`.
- Manual axes are those inside `shard_map`, where each device sees only its own shard.

`follow_sharding` chooses among these.
"""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, Sharding

from optax_ema._common.checks import is_traced
from optax_ema._common.dtypes import clip_to_range, is_key
from optax_ema._common.types import DType, Leaf, Scalar

_CAN_RESHARD = hasattr(jax.sharding, "reshard")  # Older versions of JAX cannot.


def zeros_like(leaf: Leaf, dtype: DType) -> Leaf:
    """Returns zeros of `dtype` with the shape and sharding of `leaf`. For a key, pass its dtype."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return copy_of(leaf, dtype)
    zeros = jnp.zeros_like(leaf, None if is_key(leaf) else dtype)
    if is_traced(leaf):
        return with_dependency_on(zeros, leaf)
    return zeros


def copy_of(leaf: Leaf, dtype: DType) -> Leaf:
    """Returns a copy of `leaf` in `dtype`. For a PRNG key, pass its own dtype.

    A finite value that is too large for `dtype` is clipped to its range.
    The copy has a buffer of its own, so it survives when `leaf` is donated.
    """
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=leaf.sharding)
    if isinstance(leaf, np.ndarray):
        # JAX reads a NumPy array asynchronously, by when its owner may have changed it.
        leaf = leaf.copy()
    if is_key(leaf):
        return jnp.copy(leaf)
    return jnp.array(clip_to_range(leaf, dtype), dtype)


def scalar_factory(leaves: Iterable[Leaf]) -> Callable[[Scalar, DType], Leaf]:
    """Returns a function `(value, dtype)` that makes a state's scalars, such as its step count.

    The scalars are replicated over the devices of `leaves`. If any leaf is a template, so are they.
    """
    leaves = list(leaves)
    sharding = _scalar_sharding(leaves)
    is_template = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)

    def make_scalar(value: Scalar, dtype: DType) -> Leaf:
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        if is_template:
            return jax.ShapeDtypeStruct((), dtype, sharding=sharding)
        return jnp.array(value, dtype, device=sharding)

    return make_scalar


def _scalar_sharding(leaves: list[Leaf]) -> Sharding | None:
    """Returns replication over the leaves' first mesh, else their first single device, or None."""
    shardings = [committed_sharding(leaf) for leaf in leaves]
    for sharding in shardings:
        if isinstance(sharding, NamedSharding):
            return NamedSharding(sharding.mesh, PartitionSpec())
    for sharding in shardings:
        if sharding is not None and sharding.num_devices == 1:
            return sharding
    return None


def committed_sharding(leaf: Leaf) -> Sharding | None:
    """Returns a leaf's sharding, or None if it has none, is traced, or may be moved by JAX."""
    is_committed = not is_traced(leaf) and getattr(leaf, "committed", True)
    return getattr(leaf, "sharding", None) if is_committed else None


def concrete_sharding(sharding: Sharding | None) -> Sharding | None:
    """Returns `sharding` on the current mesh if its own mesh is abstract, and otherwise as it is.

    The results of `jax.eval_shape` are sharded over an abstract mesh, which has no devices. If that
    mesh is empty, they are not sharded at all, and the result is None.

    Raises:
        ValueError: If the current mesh does not have the shape of the abstract one.
    """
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
    """Returns `value`, split over the explicit mesh axes as `leaf` is.

    Only explicit axes are known under `jit`. If `leaf` has none, `value` is returned as it is.
    """
    current = jax.typeof(value).sharding
    wanted = jax.typeof(leaf).sharding
    if not _CAN_RESHARD or AxisType.Explicit not in wanted.mesh.axis_types:
        return value
    if current.spec == wanted.spec:
        return value
    # The mesh in an array's type is abstract. A concrete array also has one with devices.
    mesh = wanted.mesh if is_traced(leaf) else leaf.sharding.mesh
    return jax.sharding.reshard(value, NamedSharding(mesh, wanted.spec))


def with_dependency_on(value: Leaf, leaf: Leaf) -> Leaf:
    """Returns `value`, made to look as if it were computed from the traced `leaf`.

    The two must have one shape, or `value` is broadcast to that of `leaf`.
    XLA propagates automatic shardings along computations, so the result gets that of `leaf`. XLA
    removes the `where` once it has sharded the program.

    JAX's `shard_alike` is no substitute: it mixes up leaves of one shape, makes a program depend on
    earlier ones, and is gone in JAX 0.12.2.
    """
    never_selected = leaf if is_key(leaf) else leaf.astype(value.dtype)
    return jnp.where(False, never_selected, value)


def follow_sharding(value: Leaf, leaf: Leaf) -> Leaf:
    """Returns `value`, sharded as `leaf` is, as far as a traced program can arrange that.

    `leaf` may be traced, or be a concrete array that the traced function closes over.
    """
    value_mesh = jax.typeof(value).sharding.mesh
    leaf_mesh = jax.typeof(leaf).sharding.mesh

    # There is no sharding to follow without a mesh, or inside `shard_map`.
    if leaf_mesh.empty or AxisType.Manual in leaf_mesh.axis_types:
        return value
    has_explicit_axes = AxisType.Explicit in leaf_mesh.axis_types
    is_too_old_a_jax = has_explicit_axes and not _CAN_RESHARD
    is_on_another_mesh = not value_mesh.empty and value_mesh != leaf_mesh
    if is_too_old_a_jax or is_on_another_mesh:
        return value

    if is_traced(leaf):
        # A mesh may have both kinds of axes, so this sets the explicit ones and hints at the rest.
        return with_dependency_on(sharded_like(value, leaf), leaf)

    # Here `leaf` is concrete.
    if value_mesh.empty:  # The program may run on other devices than those of `leaf`.
        return value
    if has_explicit_axes:
        return sharded_like(value, leaf)
    return jax.lax.with_sharding_constraint(value, leaf.sharding)
