"""Each way to use a parameter gives JAX's own gradient, though it is added to the sum in place."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ema as oe

pytestmark = [pytest.mark.extras, pytest.mark.versions]

TOKENS = np.array([0, 2, 2, -1])

# Each takes a matrix of 4 x 6, and an index that is traced.
USES = {
    "row": lambda w, index: w[2],
    "first rows": lambda w, index: w[:3],
    "last column": lambda w, index: w[:, -1],
    "nothing": lambda w, index: w[:0],
    "every other": lambda w, index: w[::2, 1::2],
    "backwards": lambda w, index: w[::-1],
    "overlapping": lambda w, index: w[:3] * w[1:],
    "split": lambda w, index: jnp.split(w, 3, axis=1)[1],
    "traced row": lambda w, index: w[index],
    "traced row from the end": lambda w, index: w[-index],
    "window past the end": lambda w, index: jax.lax.dynamic_slice(w, (index + 2, 5), (2, 3)),
    "lookup": lambda w, index: w[TOKENS],
    "lookup of columns": lambda w, index: w[:, TOKENS],
    "lookup past the end": lambda w, index: jnp.take(w, TOKENS + index, 0, fill_value=0),
    "clipped lookup": lambda w, index: jnp.take(w, TOKENS + index, 0, mode="clip"),
    "along an axis": lambda w, index: jnp.take_along_axis(w, TOKENS[:, None], axis=1),
    "sliced in jit": jax.jit(lambda w, index: w[:3]),
    "sliced in checkpoint": jax.checkpoint(lambda w, index: w[:3]),
    "sliced in scan": lambda w, index: jax.lax.map(lambda row: row[:2], w),
    "sliced in cond": lambda w, index: jax.lax.cond(index > 1, lambda: w[:2], lambda: w[2:]),
    "updated": lambda w, index: w.at[TOKENS].add(w[0]),
}


def assert_same_as_jax(loss_fn, params):
    indices = np.int32([1, 2])
    _, grads = jax.jit(oe.accumulated_value_and_grad(loss_fn))(params, indices)
    expected = jax.jit(jax.grad(lambda params: sum(loss_fn(params, i) for i in indices) / 2))
    chex.assert_trees_all_equal(grads, expected(params))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.usefixtures("as_on_an_accelerator")
def test_parameters_may_be_indexed_in_any_way(dtype):
    """The numbers are small integers, so that bfloat16 is exact too."""

    def loss_fn(params, index):
        index = jnp.asarray(index)
        return sum((use(params[name], index) ** 2).sum() for name, use in USES.items())

    matrix = jnp.asarray(np.random.default_rng(0).integers(1, 4, (4, 6)), dtype)
    assert_same_as_jax(loss_fn, dict.fromkeys(USES, matrix))


def test_a_rule_that_clips_each_examples_gradient_gives_the_large_batch():
    """Each backward pass starts from its share, so a rule sees what it would in one batch."""

    @jax.custom_vjp
    def clip_gradient(x):
        return x

    clip_gradient.defvjp(lambda x: (x, None), lambda _, grad: (jnp.clip(grad, -1, 1),))

    def loss_fn(w, x):
        return (clip_gradient(w * x) * x).mean()

    _, grad = oe.accumulated_value_and_grad(loss_fn)(1.0, np.float32([[1, 2], [4, 8]]))
    assert grad == 1 / 4 + 2 * 2 / 4 + 4 + 8


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
def test_the_loss_may_make_refs_of_its_own(wrap):
    def loss_fn(w, index):
        total = jax.new_ref(jnp.zeros(3))
        total[...] += w * jnp.asarray(index, w.dtype)
        return (total[...] ** 2).sum()

    assert_same_as_jax(wrap(loss_fn), jnp.arange(3.0))
