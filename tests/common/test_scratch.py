"""The program that XLA compiles for a CPU."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ema as oe
from tests.helpers import step

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def compiled(tx, params):
    jitted = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    return jitted.lower(params, tx.init(params), params).compile()


@pytest.mark.versions
@pytest.mark.parametrize("decay", [None, 0.999])
@pytest.mark.parametrize("options", [{}, {"update_every": 10}])
def test_a_large_step_needs_no_scratch(decay, options):
    tx = optax.chain(oe.nadamw(), oe.ema(decay, **options))
    params = [jnp.ones((512, 512)), jnp.ones((512, 512)), jnp.ones(8)]
    assert compiled(tx, params).memory_analysis().temp_size_in_bytes < 2**14


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(oe.nadamw(cautious_weight_decay=True), oe.ema(0.999, compensated=True)),
        optax.chain(oe.low_memory(optax.adamw(0.1), "int8"), oe.ema()),
        optax.chain(oe.add_decoupled_weight_decay(0.0, 0.1), oe.switch_ema(oe.ema(), 5)),
        optax.chain(oe.nadam(), oe.primal_averaging(oe.ema(), 0.0)),
    ],
)
def test_no_step_has_the_zeros_that_a_scans_gradients_start_from(tx):
    """A GPU's compiler would merge the two. `make check-gpu` shows the memory that this costs."""
    program = compiled(tx, [jnp.ones((64, 128))]).as_text()
    broadcasts = re.findall(r"f32\[64,128\]\S* broadcast\(.*?(%[\w.]+)\)", program)
    zeros = re.findall(r"(%[\w.]+) = f32\[\] constant\(0\)", program)
    assert broadcasts
    assert not set(broadcasts) & set(zeros)
