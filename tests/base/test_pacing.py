"""The program that XLA compiles for a lone CPU device."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ema as oe
from tests.helpers import assert_same_bits, gradients, step, train

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.mark.parametrize("options", [{}, {"update_every": 10}])
def test_a_large_step_needs_no_scratch_and_pacing_changes_no_bit(monkeypatch, options):
    tx = optax.chain(oe.nadamw(), oe.ema(**options))
    params = [jnp.ones((512, 512)), jnp.ones((512, 512)), jnp.ones(8)]
    grads = gradients(params, 2)

    def results():
        first = lambda rate: train(oe.nadam(rate), params, grads)[0][1][0, 0]  # noqa: E731
        return train(tx, params, grads, jit=True), jax.vmap(jax.grad(first))(jnp.ones(2))

    unpaced = results()

    jax.clear_caches()
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    jitted = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    traced = jitted.trace(params, tx.init(params), grads[0])
    assert "platform_index" in str(traced.jaxpr)
    assert traced.lower().compile().memory_analysis().temp_size_in_bytes < 2**14
    assert_same_bits(results(), unpaced)
    jax.clear_caches()


def inputs_read(program):
    """For each output of a compiled program, the numbers of the inputs that it depends on."""
    depends = {}
    for line in program[program.index("ENTRY") :].splitlines()[1:]:
        if names := re.findall(r"%[\w.-]+", line):
            operands = [depends[name] for name in names[1:] if name in depends]
            own = {int(number) for number in re.findall(r" parameter\((\d+)\)", line)}
            depends[names[0]] = own.union(*operands)
        if "ROOT" in line:
            return operands
    raise AssertionError("The program has no result.")


def test_each_large_leaf_waits_for_the_moments_of_the_one_before(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    tx, grads = oe.nadam(), [jnp.ones((512, 512))] * 3
    moments = jax.jit(lambda grads, state: tx.update(grads, state)[1][2:])
    program = moments.lower(grads, tx.init(grads)).compile().as_text()
    jax.clear_caches()
    gradients_read = [inputs & {0, 1, 2} for inputs in inputs_read(program)]
    assert gradients_read == [{0}, {0, 1}, {0, 1, 2}] * 2
