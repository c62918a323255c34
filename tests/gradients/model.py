"""A small scanned language model on padded rows, and the large batch's result to compare with."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.helpers import random_like

VOCABULARY, WIDTH, LENGTH = 12, 8, 5
SHAPES = {"embedding": (VOCABULARY, WIDTH), "layers": (2, WIDTH, WIDTH)}


def make_params(dtype=jnp.float32):
    params = random_like({name: np.ones(shape, np.float32) for name, shape in SHAPES.items()}, 0)
    return jax.tree.map(lambda leaf: (0.5 * leaf).astype(dtype), params)


def make_microbatches(lengths):
    """`lengths[i][j]` is the number of real tokens in row j of micro-batch i."""
    mask = np.arange(LENGTH)[None, None] < np.asarray(lengths)[..., None]
    tokens = np.random.default_rng(1).integers(VOCABULARY, size=mask.shape, dtype=np.int32)
    return {"tokens": tokens, "mask": mask}


def token_counts(microbatches):
    return microbatches["mask"].sum(axis=(1, 2))


def token_losses(params, tokens):
    @jax.checkpoint
    def run_layer(x, kernel):
        return x + jnp.tanh(x @ kernel), None

    x, _ = jax.lax.scan(run_layer, params["embedding"][tokens], params["layers"])
    logits = x @ params["embedding"].T
    return jax.nn.logsumexp(logits, axis=-1) - logits[..., 0]


def mean_loss(params, microbatch):
    """The mean over the real tokens, which is 0/0 if there are none."""
    losses = token_losses(params, microbatch["tokens"])
    mask = microbatch["mask"].astype(losses.dtype)
    return (losses * mask).sum() / mask.sum()


def large_batch(params, microbatches):
    """JAX's own loss and gradient, on all the rows at once."""
    rows = jax.tree.map(lambda leaf: leaf.reshape(-1, LENGTH), microbatches)
    return jax.value_and_grad(mean_loss)(params, rows)


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-6, equal_nan=False)
