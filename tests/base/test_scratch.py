"""The program that XLA compiles for a CPU."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ema as oe
from tests.helpers import step


@pytest.mark.versions
@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("options", [{}, {"update_every": 10}])
def test_a_large_step_needs_no_scratch(options):
    tx = optax.chain(oe.nadamw(), oe.ema(**options))
    params = [jnp.ones((512, 512)), jnp.ones((512, 512)), jnp.ones(8)]
    jitted = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    compiled = jitted.lower(params, tx.init(params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**14
