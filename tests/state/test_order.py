"""Reading an average that stands in the wrong place, or that holds nothing."""

import collections

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ema as oe
from tests.helpers import through_flax

PARAMS = {"w": jnp.zeros((2, 2)), "b": jnp.zeros(2)}
AVERAGE, ADAM, ROUNDING = oe.ema(), optax.adam(0.1), oe.stochastic_rounding()
OPTIMIZERS = {
    "adam": ADAM,
    "nadam": oe.nadamw(per_leaf_count=True),
    "momentum": optax.sgd(0.1, momentum=0.9),
    "adagrad": optax.adagrad(0.1),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "injected": optax.inject_hyperparams(optax.lion)(0.1),
    "a stranger's": optax.GradientTransformation(collections.namedtuple("Heavy", "mu"), None),
    "partition": optax.partition({0: ADAM, 1: optax.set_to_zero()}, {"w": 0, "b": 1}),
}
TOO_EARLY = "{} comes before the optimizer.*pass the average's state alone"


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_average_before_the_optimizer_warns(name):
    with pytest.warns(UserWarning, match=TOO_EARLY.format("The average")):
        oe.ema_params(optax.chain(AVERAGE, OPTIMIZERS[name]).init(PARAMS))


@pytest.mark.parametrize(
    ("tx", "early"),
    [
        # The oldest Optax makes a plain dict of a named chain.
        pytest.param(
            optax.named_chain(("z", AVERAGE), ("a", ADAM)), "The average", marks=pytest.mark.extras
        ),
        (optax.MultiSteps(optax.chain(AVERAGE, optax.clip(1), ADAM), 2), "The average"),
        (optax.chain(oe.ema(mask={"w": True, "b": False}), ADAM), "The average"),
        (optax.chain(ROUNDING, oe.nadamw(), AVERAGE), "stochastic_rounding"),
        (optax.chain(optax.chain(ROUNDING, ADAM), AVERAGE), "stochastic_rounding"),
    ],
)
def test_in_any_chain_also_under_jit(tx, early):
    with pytest.warns(UserWarning, match=TOO_EARLY.format(early)):
        jax.eval_shape(oe.ema_params, tx.init(PARAMS), PARAMS)


@pytest.mark.extras
def test_a_snapshot_writer_warns_too(tmp_path):
    with pytest.warns(UserWarning, match=TOO_EARLY.format("The average")):
        oe.posthoc.SnapshotWriter(tmp_path, optax.chain(oe.power_ema(), ADAM).init(PARAMS))


def test_there_is_no_false_alarm():
    average, adam = AVERAGE.init(PARAMS), ADAM.init(PARAMS)
    right = optax.chain(
        ADAM, ROUNDING, AVERAGE, optax.zero_nans(), optax.masked(AVERAGE, {"w": True, "b": False})
    )
    for state, name in [
        (right.init(PARAMS), 2),
        (optax.named_chain(("z", ADAM), ("a", AVERAGE)).init(PARAMS), None),
        ({"average": average, "optimizer": adam}, None),
        (through_flax(None, {"a": average, "z": adam}), None),
        ((average, PARAMS), None),
        ((average, ADAM.init(PARAMS | {"w": jnp.zeros((2, 1))})), None),
        ((average, ADAM.init({"critic": PARAMS})), None),
        (optax.chain(oe.power_ema(), ADAM, AVERAGE).init(PARAMS), 2),
    ]:
        assert oe.ema_params(state, name=name).keys() == PARAMS.keys()  # A warning is an error.


@pytest.mark.parametrize(
    "tx",
    [
        oe.ema(mask={"w": False, "b": False}),
        oe.power_ema(mask=lambda params: jax.tree.map(lambda _: False, params)),
        optax.masked(AVERAGE, {"w": False, "b": False}),
    ],
)
def test_an_average_of_nothing_warns(tx):
    with pytest.warns(UserWarning, match="holds no leaf.*mask must be True"):
        oe.ema_params(tx.init(PARAMS), PARAMS)


def test_an_empty_part_of_a_partition_does_not():
    tx = optax.partition({0: AVERAGE, 1: AVERAGE}, {"w": 1, "b": 1})
    assert oe.ema_params(tx.init(PARAMS)).keys() == PARAMS.keys()
