"""Cautious decay, and the patterns of `weight_decay_mask`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from tests.helpers import gradients, random_like, train


@pytest.mark.parametrize("size", [1.0, 2.0**-80])  # The product of two small ones underflows.
def test_cautious_decay_for_each_pair_of_signs(size):
    updates, params = size * jnp.array(list(itertools.product([-1.0, 0, 1], [-4.0, 0, 4]))).T
    tx = oe.add_decoupled_weight_decay(0.5, 0.25, cautious=True)
    expected = [-1, -1, -1.5, 0.5, 0, -0.5, 1.5, 1, 1]
    assert (tx.update(updates, tx.init(params), params)[0] / size).tolist() == expected


def test_cautious_decay_follows_the_update_and_not_the_gradient():
    tx = oe.nadamw(0.1, weight_decay=0.5, cautious_weight_decay=True)
    params = train(tx, jnp.ones(2), [jnp.array([1.0, -1.0])])[0]
    np.testing.assert_allclose(params, [1 - 0.10564518 - 0.05, 1 + 0.10564518])


def test_it_is_the_same_from_nadamw_and_from_the_separate_transformation():
    params = random_like({"kernel": jnp.ones((8, 8)), "bias": jnp.ones(8)}, 0)
    params["complex"] = jax.lax.complex(params["kernel"], -params["kernel"].T)
    rate, mask = optax.linear_schedule(0.1, 0.01, 10), oe.weight_decay_mask
    whole = oe.nadamw(rate, weight_decay=0.3, mask=mask, cautious_weight_decay=True)
    parts = optax.chain(
        oe.nadam(rate), oe.add_decoupled_weight_decay(0.3, rate, mask=mask, cautious=True)
    )
    plain = oe.nadamw(rate, weight_decay=0.3, mask=mask)
    a, b, c = (train(tx, params, gradients(params, 10))[0] for tx in (whole, parts, plain))
    for name in params:
        np.testing.assert_allclose(a[name], b[name], atol=1e-6)
        assert np.allclose(a[name], c[name]) == (name == "bias")


def test_coupled_decay_cannot_be_cautious():
    with pytest.raises(ValueError, match="cautious_weight_decay=True.*decoupled_weight_decay=True"):
        oe.nadam(weight_decay=0.1, cautious_weight_decay=True)


MATRIX = jnp.ones((1, 1))
PARAMS = {
    "blocks": [{"norm": {"weight": MATRIX}, "attn": {"query": MATRIX, "value": MATRIX}}],
    "embed": MATRIX,
}


@pytest.mark.parametrize(
    ("exclude", "expected"),
    [
        ("blocks/0/norm/weight", [True, True, False, True]),
        (["*/value", "emb*"], [True, False, True, False]),
    ],
)
def test_exclude(exclude, expected):
    tx = oe.nadamw(mask=functools.partial(oe.weight_decay_mask, exclude=exclude))
    new = train(tx, PARAMS, [optax.tree.zeros_like(PARAMS)])[0]
    assert [leaf.item() < 1 for leaf in jax.tree.leaves(new)] == expected


def test_a_pattern_that_matches_nothing_is_an_error_except_in_a_part():
    with pytest.raises(
        ValueError, match="exclude='norm' matches no parameter.*'blocks/0/norm/weight'"
    ):
        oe.weight_decay_mask(PARAMS, exclude="norm")
    nadamw = oe.nadamw(mask=functools.partial(oe.weight_decay_mask, exclude="embed"))
    tx = optax.partition({0: nadamw, 1: nadamw}, {"blocks": 0, "embed": 1})
    new = train(tx, PARAMS, [optax.tree.zeros_like(PARAMS)])[0]
    assert [leaf.item() < 1 for leaf in jax.tree.leaves(new)] == [True, True, True, False]


@pytest.mark.parametrize(
    "tx",
    [
        oe.nadamw(mask=oe.weight_decay_mask),
        optax.adamw(0.1, mask=oe.weight_decay_mask),
        oe.add_decoupled_weight_decay(0.1, 0.1, mask=lambda x: x.ndim > 1),
        oe.ema(mask=lambda x: jax.tree.map_with_path(lambda path, _: "bias" not in str(path), x)),
    ],
)
def test_a_mask_inside_flatten_is_an_error(tx):
    with pytest.raises(ValueError, match="inside optax.flatten.*outside optax.flatten"):
        train(optax.flatten(tx), PARAMS, [PARAMS])


@pytest.mark.parametrize("tx", [oe.nadamw(), oe.add_decoupled_weight_decay(1, 1, cautious=True)])
def test_an_infinite_weight_stays_so_as_in_pytorch(tx):
    assert train(tx, jnp.float32(-jnp.inf), [jnp.float32(0)])[0] == -jnp.inf
