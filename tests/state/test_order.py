"""Reading an average that stands in the wrong place, or that holds nothing."""

import collections

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import optax_ema as oe
from tests.helpers import assert_same_bits, manage, refused, through_flax, train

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
TOO_EARLY = "{} comes before the optimizer.*pass the EMA's state alone"


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_average_before_the_optimizer_is_refused(name):
    with pytest.raises(ValueError, match=TOO_EARLY.format("The EMA")):
        oe.ema_params(
            ({"first": AVERAGE.init(PARAMS)}, OPTIMIZERS[name].init(PARAMS)), name="first"
        )


@pytest.mark.parametrize(
    ("tx", "early"),
    [
        # The oldest Optax makes a plain dict of a named chain.
        pytest.param(
            optax.named_chain(("z", AVERAGE), ("a", ADAM)), "The EMA", marks=pytest.mark.extras
        ),
        (optax.MultiSteps(optax.chain(AVERAGE, optax.clip(1), ADAM), 2), "The EMA"),
        (optax.chain(oe.ema(mask={"w": True, "b": False}), ADAM), "The EMA"),
        (optax.chain(AVERAGE, optax.sgd(0.01)), "The EMA"),
        (optax.chain(ADAM, AVERAGE, optax.scale_by_schedule(lambda n: 0.5)), "The EMA"),
        (optax.chain(optax.chain(ADAM, AVERAGE), optax.scale(2.0)), "The EMA"),
        (optax.chain(optax.apply_if_finite(optax.chain(ADAM, AVERAGE), 1), ADAM), "The EMA"),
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
    with pytest.raises(ValueError, match=TOO_EARLY.format("The EMA")):
        oe.posthoc.SnapshotWriter(tmp_path, optax.chain(oe.power_ema(), ADAM).init(PARAMS))


def test_a_users_own_tuple_is_told_to_pass_the_average_alone():
    with pytest.raises(ValueError, match=TOO_EARLY.format("The EMA")):
        oe.ema_params((AVERAGE.init(PARAMS), ADAM.init({"critic": PARAMS})))


def test_an_early_average_spoils_a_later_one_since_it_rounds_the_gradients():
    with pytest.raises(ValueError, match=TOO_EARLY.format("The EMA")):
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


DECAY = oe.add_decoupled_weight_decay(0.1, 0.1)
SAM = optax.contrib.sam(ADAM, optax.sgd(0.1))
WRONG_ORDERS = {
    "comes before the optimizer": optax.chain(AVERAGE, optax.adamw(0.1)),
    "comes after MultiSteps": optax.chain(optax.MultiSteps(ADAM, 8), AVERAGE),
    "comes after apply_every": optax.chain(ADAM, optax.apply_every(8), AVERAGE),
    "comes after sam": optax.chain(SAM, AVERAGE),
    "weight_decay comes before the optimizer": optax.chain(DECAY, ADAM, AVERAGE),
    "lies inside lookahead": optax.contrib.schedule_free(optax.chain(ADAM, AVERAGE), 0.1),
}


def on_disk(folder, state):
    return manage(folder, lambda _: ocp.args.StandardSave({"opt_state": state}), [1])


@pytest.mark.extras  # The oldest Optax's state of sam cannot be saved.
@pytest.mark.versions
@pytest.mark.parametrize("fault", WRONG_ORDERS)
def test_a_wrong_order_is_refused_live_and_restored_and_the_state_alone_reads(fault):
    state = WRONG_ORDERS[fault].init(PARAMS)
    for form in (state, through_flax(None, state)):
        with refused(f"{fault}.*pass the EMA's state alone"):
            oe.ema_params(form, PARAMS)
    is_average = lambda node: isinstance(node, oe.ParamsEmaState)  # noqa: E731
    (alone,) = filter(is_average, jax.tree.leaves(state, is_leaf=is_average))
    assert_same_bits(oe.ema_params(alone), PARAMS)


@pytest.mark.extras
@pytest.mark.parametrize(
    ("fault", "tx"),
    [*WRONG_ORDERS.items(), ("comes before", optax.chain(AVERAGE, optax.sgd(0.1)))],
)
def test_it_is_refused_on_disk_and_the_name_in_the_error_reads_it(fault, tx, tmp_path):
    folder = on_disk(tmp_path, tx.init(PARAMS))
    with refused(f"{fault}.*To read it anyway, pass name=") as error:
        oe.posthoc.read_average(folder)
    name = str(error.value).split("name='")[1].split("'")[0]
    assert_same_bits(oe.posthoc.read_average(folder, name=name), PARAMS)


@pytest.mark.extras
def test_an_index_that_only_chooses_an_average_does_not_excuse_its_order(tmp_path):
    one = on_disk(tmp_path / "one", optax.chain(AVERAGE, ADAM).init(PARAMS))
    assert_same_bits(oe.posthoc.read_average(one, name=0), PARAMS)
    two = on_disk(tmp_path / "two", optax.chain(AVERAGE, AVERAGE, ADAM).init(PARAMS))
    with refused("comes before the optimizer.*name='opt_state/0'"):
        oe.posthoc.read_average(two, name=0)


@pytest.mark.extras
@pytest.mark.parametrize("name", MAY_FOLLOW)
def test_what_may_follow_may_do_so_on_disk(name, tmp_path):
    first = {"first": oe.ema(mask=ONLY_W).init(PARAMS)}
    folder = on_disk(tmp_path, (ADAM.init(PARAMS), first, MAY_FOLLOW[name].init(PARAMS)))
    if "average" not in name:  # With several, the name that is needed would skip the check.
        assert oe.posthoc.read_average(folder)["w"].shape == (2, 2)
    restored = through_flax(None, (ADAM.init(PARAMS), first, MAY_FOLLOW[name].init(PARAMS)))
    assert oe.ema_params(restored, PARAMS, name="first").keys() == PARAMS.keys()


def test_the_remedy_for_multi_steps_remembers_whole_steps():
    tx = optax.MultiSteps(optax.chain(optax.sgd(1.0), oe.ema(0.5)), 2)
    with jax.numpy_dtype_promotion("standard"):
        _, state = train(tx, jnp.float32(0), [jnp.float32(1)] * 4)
    assert oe.ema_params(state) == -1.25


@pytest.mark.extras
@pytest.mark.parametrize(
    "make",
    [
        lambda: optax.chain(optax.contrib.sam(ADAM, optax.sgd(0.1), opaque_mode=True), AVERAGE),
        lambda: optax.chain(ADAM, DECAY, optax.ema(0.9), AVERAGE),
        lambda: optax.chain(optax.ema(0.9), optax.identity(), ADAM, DECAY, AVERAGE),
        lambda: optax.chain(ADAM, AVERAGE, optax.snapshot("norm", optax.tree.norm)),
        lambda: optax.chain(ADAM, AVERAGE, optax.snapshot("updates", lambda updates: updates)),
        lambda: optax.chain(ADAM, AVERAGE, optax.monitor({"norm": optax.tree.norm})),
        lambda: optax.chain(
            ADAM, AVERAGE, optax.monitor({"norm": optax.measure_with_ema(optax.tree.norm, 0.9)})
        ),
    ],
)
def test_right_orders_pass_live_restored_and_on_disk(make, tmp_path):
    state = make().init(PARAMS)
    assert_same_bits(oe.ema_params(state), PARAMS)
    assert_same_bits(oe.ema_params(through_flax(None, state)), PARAMS)
    assert_same_bits(oe.posthoc.read_average(on_disk(tmp_path, state)), PARAMS)


@pytest.mark.parametrize("params", [PARAMS, jnp.float32(0)])
def test_a_loops_carry_is_no_chain(params):
    state = optax.chain(ADAM, AVERAGE).init(params)
    for carry in [
        (params, state, 5),
        (params, state, jnp.int32(5), None),
        (state, params, jnp.float32(0.5)),
        (state, jax.random.key(0)),
        (params, optax.MultiSteps(ADAM, 2).init(params), AVERAGE.init(params)),
    ]:
        assert_same_bits(oe.ema_params(carry), params)
    assert_same_bits(jax.jit(oe.ema_params)((params, state, 5)), params)


def test_a_tuple_of_train_states_is_no_chain():
    trainer = {"opt_state": optax.chain(ADAM, AVERAGE).init(PARAMS)}
    assert_same_bits(oe.ema_params((trainer, {"opt_state": ADAM.init(PARAMS)})), PARAMS)
