"""Arrays in the host's pinned memory, which a device has to fetch before it computes on them."""

import functools
from collections.abc import Callable

import jax

from optax_ema._common.checks import is_traced
from optax_ema._common.types import Leaf, OptState, PyTree, Updates

HAS_HOST_MEMORY = jax.__version_info__ >= (0, 10)


def is_on_host(leaf: Leaf) -> bool:
    if not HAS_HOST_MEMORY:
        return False
    if is_traced(leaf):
        return getattr(jax.typeof(leaf), "memory_space", None) == jax.memory.Space.Host
    return getattr(getattr(leaf, "sharding", None), "memory_kind", None) == "pinned_host"


def is_offloaded(tree: PyTree) -> bool:
    return any(map(is_on_host, jax.tree.leaves(tree)))


def to_host(leaf: Leaf) -> Leaf:
    return leaf if is_on_host(leaf) else _moved(leaf, "pinned_host")


def to_device(leaf: Leaf) -> Leaf:
    return _moved(leaf, "device") if is_on_host(leaf) else leaf


def in_memory_of(leaf: Leaf, value: Leaf) -> Leaf:
    """`value`, which is on the device, sent to the host if that is where `leaf` is."""
    return to_host(value) if is_on_host(leaf) else value


def with_state_on_device(
    update: Callable[..., tuple[Updates, OptState]], *, except_for: tuple[str, ...] = ()
) -> Callable[..., tuple[Updates, OptState]]:
    """An `update` that fetches what the user keeps of its state on the host, and sends it back."""

    @functools.wraps(update)
    def wrapped(
        updates: Updates, state: OptState, params: PyTree = None, **extra_args: object
    ) -> tuple[Updates, OptState]:
        fields = (field for field in getattr(state, "_fields", ()) if field not in except_for)
        away = {f: getattr(state, f) for f in fields if is_offloaded(getattr(state, f))}
        if not away:
            return update(updates, state, params, **extra_args)
        on_device = state._replace(**jax.tree.map(to_device, away))
        updates, new = update(updates, on_device, params, **extra_args)
        sent_back = jax.tree.map(in_memory_of, away, {f: getattr(new, f) for f in away})
        return updates, new._replace(**sent_back)

    return wrapped


def _moved(leaf: Leaf, memory: str) -> Leaf:
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        space = jax.memory.Space.Device if memory == "device" else jax.memory.Space.Host
        return jax.device_put(leaf, space)
    sharding = leaf.sharding or jax.numpy.zeros(()).sharding
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding.with_memory_kind(memory))
