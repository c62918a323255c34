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
    "sgd": optax.sgd(0.01),
    "a schedule": optax.scale_by_schedule(lambda n: 0.5),
    "by hand, with no state": optax.GradientTransformation(lambda _: (), None),
    "by hand, with a count": optax.GradientTransformation(lambda _: jnp.int32(0), None),
    "an accumulated average": optax.MultiSteps(AVERAGE, 2),
    "masked": optax.masked(optax.flatten(ADAM), {"w": True, "b": False}),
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
def test_an_average_before_the_optimizer_is_refused(name):
    with pytest.raises(ValueError, match=TOO_EARLY.format("The average")):
        oe.ema_params(
            ({"first": AVERAGE.init(PARAMS)}, OPTIMIZERS[name].init(PARAMS)), name="first"
        )


@pytest.mark.parametrize(
    ("tx", "early"),
    [
        # The oldest Optax makes a plain dict of a named chain.
        pytest.param(
            optax.named_chain(("z", AVERAGE), ("a", ADAM)), "The average", marks=pytest.mark.extras
        ),
        (optax.MultiSteps(optax.chain(AVERAGE, optax.clip(1), ADAM), 2), "The average"),
        (optax.chain(oe.ema(mask={"w": True, "b": False}), ADAM), "The average"),
        (optax.chain(AVERAGE, optax.sgd(0.01)), "The average"),
        (optax.chain(ADAM, AVERAGE, optax.scale_by_schedule(lambda n: 0.5)), "The average"),
        (optax.chain(optax.chain(ADAM, AVERAGE), optax.scale(2.0)), "The average"),
        (optax.chain(optax.apply_if_finite(optax.chain(ADAM, AVERAGE), 1), ADAM), "The average"),
        (optax.chain(ADAM, ROUNDING, optax.clip(1), AVERAGE), "stochastic_rounding"),
        (optax.chain(ROUNDING, oe.nadamw(), AVERAGE), "stochastic_rounding"),
        (optax.chain(optax.chain(ROUNDING, ADAM), AVERAGE), "stochastic_rounding"),
    ],
)
def test_in_any_chain_also_under_jit(tx, early):
    with pytest.raises(ValueError, match=TOO_EARLY.format(early)):
        jax.eval_shape(oe.ema_params, tx.init(PARAMS), PARAMS)


@pytest.mark.extras
def test_a_snapshot_writer_refuses_it_too(tmp_path):
    with pytest.raises(ValueError, match=TOO_EARLY.format("The average")):
        oe.posthoc.SnapshotWriter(tmp_path, optax.chain(oe.power_ema(), ADAM).init(PARAMS))


def test_a_users_own_tuple_is_told_to_pass_the_average_alone():
    with pytest.raises(ValueError, match=TOO_EARLY.format("The average")):
        oe.ema_params((AVERAGE.init(PARAMS), ADAM.init({"critic": PARAMS})))


def test_an_early_average_spoils_a_later_one_since_it_rounds_the_gradients():
    with pytest.raises(ValueError, match=TOO_EARLY.format("The average")):
        oe.ema_params(optax.chain(oe.power_ema(), ADAM, AVERAGE).init(PARAMS), name=2)


ONLY_W = {"w": True, "b": False}
MAY_FOLLOW = {
    "rounding": ROUNDING,
    "a masked average": optax.masked(AVERAGE, ONLY_W),
    "a chain of averages": optax.chain(oe.power_ema(), oe.power_ema()),
    "an injected average": optax.inject_hyperparams(oe.ema)(lambda n: 0.5),
    "freezing by mask": optax.masked(optax.set_to_zero(), ONLY_W),
    "freezing by label": optax.partition(
        {True: optax.identity(), False: optax.set_to_zero()}, ONLY_W
    ),
    "moments of other leaves": optax.partition({True: optax.identity(), False: ADAM}, ONLY_W),
}


@pytest.mark.versions
@pytest.mark.parametrize("name", MAY_FOLLOW)
def test_what_may_follow(name):
    first = {"first": oe.ema(mask=ONLY_W).init(PARAMS)}
    state = ADAM.init(PARAMS), ROUNDING.init(PARAMS), first, MAY_FOLLOW[name].init(PARAMS)
    assert oe.ema_params(state, PARAMS, name="first").keys() == PARAMS.keys()


def test_what_shows_no_order_is_not_judged():
    average, adam = AVERAGE.init(PARAMS), ADAM.init(PARAMS)
    for state in [
        optax.named_chain(("z", ADAM), ("a", AVERAGE)).init(PARAMS),
        {"average": average, "optimizer": adam},
        through_flax(None, {"a": average, "z": adam}),
        through_flax(None, (average, adam)),
        [average, adam],
        (average, PARAMS),
    ]:
        assert oe.ema_params(state).keys() == PARAMS.keys()


@pytest.mark.parametrize(
    "tx",
    [
        oe.ema(mask={"w": False, "b": False}),
        oe.power_ema(mask=lambda params: jax.tree.map(lambda _: False, params)),
        optax.masked(AVERAGE, {"w": False, "b": False}),
    ],
)
def test_an_average_of_nothing_is_refused(tx):
    with pytest.raises(ValueError, match="holds no leaf.*mask must be True"):
        oe.ema_params(tx.init(PARAMS), PARAMS)


def test_an_empty_part_of_a_partition_is_not():
    tx = optax.partition({0: AVERAGE, 1: AVERAGE}, {"w": 1, "b": 1})
    assert oe.ema_params(tx.init(PARAMS)).keys() == PARAMS.keys()
