"""Weights are weights under any name, and an unknown optimizer's state is known by its place."""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optax_ema as oe
from tests.helpers import assert_same_bits, manage, refused


class StateSpaceParams(NamedTuple):
    transition: Any
    state_matrix: Any


class RunState(NamedTuple):
    step: Any
    live: Any
    inner: Any


LAYERS = {
    "a class named like a state": (StateSpaceParams, "head/transition"),
    "the keys of RMSProp": (lambda a, b: {"mu": a, "nu": b}, "head/mu"),
    "a list of such dicts": (lambda a, b: [{"mu": a, "nu": b}], "head/0/mu"),
    "the key of an optimizer": (lambda a, b: {"optimizer": a, "z": b}, "head/optimizer"),
    "any other name": (lambda a, b: {"a": a, "b": b}, "head/a"),
}
HOLDERS = {
    "alone": lambda params: params,
    "in a dict": lambda params: {"params": params, "state": optax.adam(0.1).init(params)},
    "in a tuple": lambda params: (params, oe.nadam().init(params)),
    "in a NamedTuple": lambda params: RunState(jnp.int32(0), params, optax.sgd(0.1).init(params)),
}


def model(layer, size, value):
    return {"body": jnp.full(2, value), "head": layer(jnp.full(size, value), jnp.full(2, value))}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_changed_shape_is_refused_and_the_remedies_work(name, holder, saved):
    (layer, path), hold = LAYERS[name], HOLDERS[holder]
    new, old = hold(model(layer, 4, 0.0)), saved(hold(model(layer, 3, 1.0)))
    with refused(f"would be lost: '[a-z0/]*{path}'") as error:
        oe.migrate(new, old)
    drop = str(error.value).split("drop='")[1].split("'")[0]
    for remedy, expected in (({"drop": drop}, 0), ({"resize": f"*{path}"}, 1)):
        leaves = jax.tree.leaves(oe.migrate(new, old, **remedy).opt_state)
        weights = [leaf.tolist() for leaf in leaves if leaf.ndim][:3]
        assert weights == [[1, 1], [expected] * 3 + [0], [1, 1]]


def test_a_whole_model_of_that_class_beside_its_state():
    def run(size):
        params = StateSpaceParams(jnp.ones(size), jnp.ones(2))
        return params, oe.nadam().init(params)

    with refused("would be lost: '0/transition'"):
        oe.migrate(run(4), run(3))


@pytest.mark.parametrize("place", ["chain", "wrapper", "opt_state"])
def test_an_unknown_optimizers_moments_are_no_weights(place, saved):
    kind = collections.namedtuple("Heavy", "t velocity")
    heavy = optax.GradientTransformation(lambda params: kind(jnp.int32(0), params), None)
    tx = {
        "chain": optax.chain(heavy, optax.scale(1.0)),
        "wrapper": optax.masked(heavy, True),
        "opt_state": heavy,
    }[place]

    def run(name, size, value):
        params = {name: jnp.full(2, value), "head": jnp.full(size, value)}
        return {"params": params, "opt_state" if place == "opt_state" else "s": tx.init(params)}

    new, old = run("new", 4, 0.0), saved(run("old", 3, 1.0))
    rename = {"old": "new", "params/old": "params/new"}
    _, started, _ = oe.migrate(new, old, rename=rename, drop="params/head")
    assert started == ("params/head", "velocity/head")


@pytest.mark.extras
@pytest.mark.parametrize("name", LAYERS)
def test_merge_sees_no_optimizer_in_them(name, tmp_path):
    layer, _ = LAYERS[name]
    manage(tmp_path, lambda step: ocp.args.StandardSave(model(layer, 3, float(step))), [1, 3])
    merged = oe.posthoc.merge(tmp_path, params=model(layer, 3, 0.0)).params
    assert_same_bits(merged, model(layer, 3, 2.0))
    if name != "the key of an optimizer":  # Without a live tree, only the keys can tell.
        assert np.all(oe.posthoc.merge(tmp_path).params["body"] == 2)
