"""Keeping a leaf's arrays in the CPU's cache from one loop to the next.

XLA's CPU back end makes four loops for each leaf (two moments, the parameter, the average) and runs
them breadth first, so each one fetches its arrays from memory again. If later leaves' moments have
to wait for this leaf's, its other two loops find their arrays still in the cache.
"""

import jax
import jax.numpy as jnp

_LARGE = 2**18  # Elements. A smaller leaf cannot keep the cores busy on its own.


def is_worth_waiting_for(v: jax.Array) -> bool:
    # On several devices, reading one element would take a collective.
    alone = jax.device_count() == 1 and jax.typeof(v).sharding.mesh.empty
    return alone and v.size >= _LARGE and jnp.issubdtype(v.dtype, jnp.floating)


def one_after(m: jax.Array, v: jax.Array) -> jax.Array:
    """Exactly 1, which on CPU is not ready before the moments `m` and `v` are."""

    def wait() -> jax.Array:
        first = (0,) * v.ndim
        never = (v[first] < 0) & (m[first] < 0)  # XLA cannot know that v >= 0.
        return 1 / jnp.where(never, 2.0, 1.0)  # A division is not copied into the loops.

    return jax.lax.platform_dependent(cpu=wait, default=lambda: jnp.asarray(1.0))
