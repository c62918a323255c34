"""Skipping work on most steps without touching its arrays."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_ema._trees import PyTree


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def only_if(work: Callable[..., PyTree], due: jax.Array, state: PyTree, inputs: PyTree) -> PyTree:
    """`work(state, inputs) if due else state`, in place.

    `jnp.where` would move the whole state on every step, and on GPU `lax.cond` copies it. A loop
    of zero trips or one does neither.
    """

    def once(carry: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
        return ~carry[0], work(carry[1], inputs)

    return jax.lax.while_loop(lambda carry: carry[0], once, (due, state))[1]


@only_if.defjvp
def _only_if_jvp(work: Callable[..., PyTree], primals: Any, tangents: Any) -> Any:
    # Reverse mode cannot go through a while loop, so derivatives take the plain form.
    def select(state: PyTree, inputs: PyTree) -> PyTree:
        return jax.tree.map(functools.partial(jnp.where, primals[0]), work(state, inputs), state)

    return jax.jvp(select, primals[1:], tangents[1:])
