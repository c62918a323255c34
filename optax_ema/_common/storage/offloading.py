"""Moving leaves between the device and the host's pinned memory.

An offloaded leaf is a JAX array in pinned memory, which the device must fetch before it computes on
it. A NumPy array does not count as offloaded, or as being "on the host" here.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from optax_ema._common.checks import is_traced
from optax_ema._common.sharding.gathering import gather_layer
from optax_ema._common.sharding.tiles import Layer, Tile, tiles_of_layer
from optax_ema._common.types import Leaf, OptState, PyTree, Updates

HAS_HOST_MEMORY = jax.__version_info__ >= (0, 10)


def is_on_host(leaf: Leaf) -> bool:
    """Returns whether an array, a tracer or a `ShapeDtypeStruct` is in the host's pinned memory."""
    if not HAS_HOST_MEMORY:
        return False
    if is_traced(leaf):
        return getattr(jax.typeof(leaf), "memory_space", None) == jax.memory.Space.Host
    sharding = getattr(leaf, "sharding", None)
    return getattr(sharding, "memory_kind", None) == "pinned_host"


def is_offloaded(tree: PyTree) -> bool:
    """Returns whether any leaf of the tree is in the host's pinned memory."""
    return any(is_on_host(leaf) for leaf in jax.tree.leaves(tree))


def to_host(leaf: Leaf) -> Leaf:
    """Returns the leaf in the host's pinned memory."""
    if is_on_host(leaf):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return _template_in_memory(leaf, "pinned_host")
    return jax.device_put(leaf, jax.memory.Space.Host)


def to_device(leaf: Leaf) -> Leaf:
    """Returns an offloaded leaf on the device, and any other leaf as it is."""
    if not is_on_host(leaf):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return _template_in_memory(leaf, "device")
    return jax.device_put(leaf, jax.memory.Space.Device)


def read_layer(leaf: Leaf, layer: Layer) -> list[Tile]:
    """Returns the NumPy tiles of one layer, as `gather_layer` does, also of an offloaded leaf."""
    if is_on_host(leaf) and leaf.is_fully_addressable:
        return tiles_of_layer(leaf, layer)  # It takes none of the devices' memory.
    return gather_layer(to_device(leaf), layer)  # Hosts exchange data through their devices.


def _template_in_memory(template: jax.ShapeDtypeStruct, memory_kind: str) -> jax.ShapeDtypeStruct:
    """Returns the template in this kind of memory. With no sharding, it gets the default one."""
    sharding = template.sharding or jnp.zeros(()).sharding
    sharding = sharding.with_memory_kind(memory_kind)
    return jax.ShapeDtypeStruct(template.shape, template.dtype, sharding=sharding)


def in_memory_of(like: Leaf, value: Leaf) -> Leaf:
    """Returns the device array `value`, sent to the host if `like` is offloaded."""
    return to_host(value) if is_on_host(like) else value


def with_state_on_device(
    update: Callable[..., tuple[Updates, OptState]], *, except_for: tuple[str, ...] = ()
) -> Callable[..., tuple[Updates, OptState]]:
    """Wraps an `update` function so that it accepts a state that the user has offloaded.

    The wrapper fetches the offloaded leaves of the state, calls `update`, and sends their new
    values back to the host.

    Args:
        update: The `update` of an Optax transformation whose state is a NamedTuple.
        except_for: Fields of the state that `update` fetches itself, as an EMA does leaf by leaf.
    """

    @functools.wraps(update)
    def wrapped(
        updates: Updates, state: OptState, params: PyTree = None, **extra_args: object
    ) -> tuple[Updates, OptState]:
        offloaded = _offloaded_fields(state, except_for)
        if not offloaded:
            return update(updates, state, params, **extra_args)

        fetched = jax.tree.map(to_device, offloaded)
        updates, new_state = update(updates, state._replace(**fetched), params, **extra_args)
        new_fields = {field: getattr(new_state, field) for field in offloaded}
        sent_back = jax.tree.map(in_memory_of, offloaded, new_fields)
        return updates, new_state._replace(**sent_back)

    return wrapped


def _offloaded_fields(state: OptState, except_for: tuple[str, ...]) -> dict[str, PyTree]:
    """Returns the fields of a state that have an offloaded leaf, by name."""
    offloaded = {}
    for field in getattr(state, "_fields", ()):
        if field not in except_for and is_offloaded(getattr(state, field)):
            offloaded[field] = getattr(state, field)
    return offloaded
