import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen

import optax_ema as oe
from tests.helpers import train

PARAMS = {"body": ({"w": 1.0, "value": 1.0}, 1.0), "head": 1.0}


def decayed(tx, params=PARAMS):
    new = train(tx, params, [optax.tree.zeros_like(params)])[0]
    return [bool(jnp.all(leaf < 1)) for leaf in jax.tree.leaves(new)]


def averaged(mask):
    stored = oe.ema(mask=mask).init(PARAMS).ema_params
    return [leaf != () for leaf in jax.tree.leaves(jax.tree.map(float, stored), lambda x: x == ())]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ({"body": ({"w": False, "value": True}, False), "head": True}, [True, False, False, True]),
        ({"body": True, "head": False}, [True, True, True, False]),
        ({"body": [False, jnp.array(True)], "head": False}, [False, False, True, False]),
        (lambda params: {"body": False, "head": True}, [False, False, False, True]),
        (jax.tree_util.Partial(jax.tree.map, lambda leaf: True), [True] * 4),
    ],
)
def test_trees_prefixes_and_functions(mask, expected):
    assert decayed(oe.nadamw(mask=mask)) == expected
    assert decayed(oe.nadam(weight_decay=0.1, mask=mask)) == expected
    assert decayed(oe.add_decoupled_weight_decay(0.1, 0.1, mask=mask)) == expected
    assert averaged(mask) == expected


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"body": True}, "no entry for the parameter at 'head'"),
        ({"body": ({"value": True}, True), "head": True}, "no entry .* at 'body/0/w'"),
        ({"body": True, "head": True, "haed": False}, "entry at 'haed', where there is no"),
    ],
)
def test_a_mask_that_does_not_fit_names_the_path(mask, message):
    for factory in (oe.nadamw, oe.ema, functools.partial(oe.add_decoupled_weight_decay, 1, 1)):
        with pytest.raises(ValueError, match=message):
            factory(mask=mask).init(PARAMS)
    with pytest.raises(ValueError, match=message):
        decayed(oe.nadamw(mask=lambda params: mask))


@pytest.mark.parametrize("body", [False, (False, False)])
@pytest.mark.parametrize("inner", [True, ({"w": True, "value": True}, True)])
def test_nested_masks_decay_only_what_is_in_both(body, inner):
    tx = optax.masked(
        oe.nadamw(mask={"body": inner, "head": True, "tail": False}),
        {"body": body, "head": True, "tail": True},
    )
    assert decayed(tx, PARAMS | {"tail": 1.0}) == [False, False, False, True, False]


@pytest.mark.extras
def test_stacked_biases_do_not_decay_in_linen():
    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return linen.Dense(3)(x), None

    scanned = linen.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
    params = optax.tree.ones_like(scanned().init(jax.random.key(0), jnp.ones(3), None))
    assert [leaf.shape for leaf in jax.tree.leaves(params)] == [(2, 3), (2, 3, 3)]
    assert decayed(oe.nadamw(mask=oe.weight_decay_mask), params) == [False, True]
