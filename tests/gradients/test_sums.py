"""The error of a sum in half precision, beside a sum of the same gradients in float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ema as oe
from tests.helpers import relative_error

pytestmark = pytest.mark.extras


def dot(w, gradient):
    """A loss whose gradient is its micro-batch."""
    return (w.astype(jnp.float32) * gradient).sum()


def error_of_sum(count, noise, dtype=jnp.bfloat16, scale=1.0, **options):
    random = np.random.default_rng(count)
    signal = random.normal(size=2048)
    gradients = np.float32(scale * (signal + noise * random.normal(size=(count, 2048))))
    weights = random.integers(100, 1001, count)
    value_and_grad = oe.accumulated_value_and_grad(dot, **options)
    loss, grad = jax.jit(value_and_grad)(jnp.ones(2048, dtype), gradients, weights=weights)
    assert (loss.dtype, grad.dtype) == (jnp.float32, dtype)
    return relative_error(grad, np.average(np.float64(gradients), 0, weights))


@pytest.mark.parametrize("noise", [0, 10])
@pytest.mark.parametrize("count", [2, 16, 17, 256, 1024])
@pytest.mark.usefixtures("each_platform")
def test_bfloat16_is_within_a_percent_by_default(count, noise):
    assert error_of_sum(count, noise) < 0.01


def test_sum_dtype_overrides_the_default():
    assert error_of_sum(1024, 0, sum_dtype="bfloat16") > 0.1
    assert error_of_sum(16, 1, sum_dtype=jnp.float32) < 0.002 < error_of_sum(16, 1)
    assert 0.001 < error_of_sum(4, 1, jnp.float32, sum_dtype=jnp.bfloat16) < 0.01


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_float16_neither_underflows_nor_overflows(scale):
    assert error_of_sum(1024, 0.1, jnp.float16, scale) < 0.001


def test_a_half_precision_loss_is_added_up_in_float32():
    losses = jnp.bfloat16([256, 1, 1, 1])
    loss, _ = oe.accumulated_value_and_grad(jnp.multiply)(jnp.bfloat16(1), losses)
    assert (loss.dtype, loss) == (jnp.float32, 259 / 4)


def recurrent(w, rows):
    return jax.lax.scan(lambda total, row: (total + dot(w, row), None), 0.0, rows)[0]


def unrolled(w, rows):
    return sum(dot(w, row) for row in rows)


def recurrent_layers(w, rows):
    return jax.lax.map(lambda layer: recurrent(layer, rows[:, 0]), w).sum()


def in_a_branch(w, rows):
    return jax.lax.cond(rows[0, 0] > 0, recurrent, lambda w, rows: 0.0, w, rows)


@pytest.mark.versions
@pytest.mark.parametrize(
    "loss_fn", [recurrent, unrolled, recurrent_layers, in_a_branch, jax.jit(recurrent)]
)
@pytest.mark.usefixtures("each_platform")
def test_a_parameter_that_is_used_many_times_is_added_once(loss_fn):
    """Each use has a gradient of 1/16. A bfloat16 sum that took them singly would stop at 16."""
    rows = np.ones((16, 32, 4), np.float32)
    _, grad = jax.jit(oe.accumulated_value_and_grad(loss_fn))(jnp.ones(4, jnp.bfloat16), rows)
    assert grad.tolist() == [32] * 4


LOOKUPS = [
    lambda table, tokens: table[tokens],
    lambda table, tokens: jnp.take(table, tokens, 0),
    lambda table, tokens: jnp.take(table, tokens, 0, mode="clip"),
]


@pytest.mark.versions
@pytest.mark.parametrize("look_up", LOOKUPS)
@pytest.mark.usefixtures("as_on_an_accelerator")
def test_a_lookup_reaches_the_sum_through_a_barrier_and_a_tied_head_does_not(look_up):
    """A GPU rounds after each token, which a CPU does not show. So this reads the program."""

    def tied(table, tokens):
        return (look_up(table, tokens) @ table.T).sum()

    def head_alone(table, tokens):
        return (jnp.ones((3, 4), table.dtype) @ table.T).sum()

    def program(loss_fn, dtype):
        arguments = jnp.ones((64, 4), dtype), np.zeros((16, 3), np.int32)
        return jax.jit(oe.accumulated_value_and_grad(loss_fn)).lower(*arguments).as_text()

    def untied(table, tokens):
        return look_up(table, tokens).sum()

    assert "optimization_barrier" in program(untied, jnp.bfloat16)
    assert "optimization_barrier" not in program(head_alone, jnp.bfloat16)
    assert "optimization_barrier" not in program(tied, jnp.float32)

    # Row 0 is looked up three times, and gets 64 for each. All rows get 3 as the head.
    table, tokens = jnp.ones((64, 4), jnp.bfloat16), np.zeros((1, 3), np.int32)
    _, grad = oe.accumulated_value_and_grad(tied)(table, tokens)
    assert grad[:2, 0].tolist() == [3 * 64 + 3, 3]


@pytest.mark.versions
@pytest.mark.usefixtures("as_on_an_accelerator")
def test_a_stack_of_layers_is_added_to_in_place_beside_a_sliced_parameter():
    def loss_fn(params, x):
        x += params["positions"][:4]
        return jax.lax.scan(lambda x, layer: (x * layer, None), x, params["layers"])[0].sum()

    params = {"layers": jnp.ones((3, 4), jnp.bfloat16), "positions": jnp.ones(8, jnp.bfloat16)}
    x = jnp.ones((16, 4), jnp.bfloat16)
    program = jax.jit(oe.accumulated_value_and_grad(loss_fn)).lower(params, x).as_text()
    assert "optimization_barrier" not in program
    assert not re.search(r"stablehlo\.add .* tensor<3x4xbf16>", program)
