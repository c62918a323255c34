"""New moments, new parts of an average and old weights: each gets a right result, or an error."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ema as oe
from tests.helpers import assert_same_bits, field, gradients, random_like, refused, train

BODY = {"body": jnp.zeros(1)}
WITH_HEAD = BODY | {"head": jnp.zeros(1)}
ONES = jax.tree.map(jnp.ones_like, WITH_HEAD)
STALE = "new values of 'head' would join a weight average of {} steps.*restart_average=True.*False"


def after(tx, params, steps=2):
    return train(tx, params, gradients(params, steps))[1]


@pytest.mark.parametrize(
    "make", [oe.nadamw, optax.adamw, optax.adafactor, optax.adan, optax.novograd]
)
def test_new_moments_under_an_old_count(make):
    tx = make(0.1)
    with refused("'head' would start at zero under a count of 2.*per_leaf_count=True.*partition"):
        oe.migrate(tx.init(WITH_HEAD), after(tx, BODY))
    assert not oe.migrate(tx.init(WITH_HEAD), tx.init(BODY)).dropped


@pytest.mark.parametrize(
    "tx",
    [
        oe.nadam(0.1, per_leaf_count=True),
        optax.partition(dict.fromkeys(WITH_HEAD, optax.adam(0.1)), {key: key for key in WITH_HEAD}),
    ],
)
def test_with_either_remedy_a_new_head_takes_a_fresh_optimizers_first_step(tx):
    state = oe.migrate(tx.init(WITH_HEAD), after(optax.adam(0.1), BODY, 5)).opt_state
    actual, expected = (tx.update(ONES, x)[0]["head"] for x in (state, tx.init(WITH_HEAD)))
    assert actual == expected


def follow(tx, state, weights, steps):
    return jax.lax.fori_loop(0, steps, lambda _, state: oe.update_ema(tx, state, weights), state)


def aged(tx, params, steps=101):
    return follow(tx, tx.init(params), params, steps)


def test_a_new_head_in_an_old_average(saved):
    swa = oe.presets.swa()
    old, joined = saved(aged(swa, BODY, 100_000)), 1000 / 101_000
    with refused(STALE.format(100000)):
        oe.migrate(swa.init(WITH_HEAD), old)
    own = optax.partition({"old": swa, "new": swa}, {"body": "old", "head": "new"})
    for tx, restart, means in (
        (swa, False, [joined, joined]),
        (swa, True, [1, 1]),
        (own, None, [joined, 1]),
        (own, True, [1, 1]),
    ):
        state = oe.migrate(tx.init(WITH_HEAD), old, restart_average=restart).opt_state
        average = oe.ema_params(follow(tx, state, ONES, 1000))
        assert [x[0] for x in average.values()] == pytest.approx(means, rel=1e-4)


@pytest.mark.parametrize("tx", [oe.ema(), oe.power_ema(), oe.ema(0.5, update_every=1000)])
def test_new_rows_in_any_old_average(tx):
    old, fresh = aged(tx, {"head": jnp.zeros(1)}), tx.init({"head": jnp.ones(2)})
    with refused(STALE.format(101)):
        oe.migrate(fresh, old, resize="head")
    state, started, dropped = oe.migrate(fresh, old, resize="head", restart_average=True)
    assert_same_bits(state, fresh)
    assert "ema_count" in set(started) & set(dropped)


@pytest.mark.extras
def test_and_in_that_of_schedule_free():
    tx = optax.contrib.schedule_free(optax.sgd(0.1), 0.1)
    with refused(STALE.format(2000)):
        oe.migrate(tx.init(WITH_HEAD), tx.init(BODY)._replace(step_count=jnp.int32(2000)))


def test_a_young_average_takes_them():
    tx = oe.presets.swa()
    assert oe.migrate(tx.init(WITH_HEAD), aged(tx, BODY, 100)).started == ("ema_params/head",)


def test_only_the_averages_with_something_new_start_again():
    def chain(mask):
        return optax.chain(
            oe.ema(), oe.ema(mask=mask), oe.power_ema(), oe.power_ema(0.05, mask=mask)
        )

    old = aged(chain(None), BODY)
    fresh = chain({"body": True, "head": False}).init(WITH_HEAD)
    assert field(oe.migrate(fresh, old, restart_average=True)[0], "ema_count") == [0, 101, 0, 0]
    assert_same_bits(oe.migrate(chain(None).init(BODY), old, restart_average=True)[0], old)
    with pytest.raises(TypeError, match="restart_average is 'yes'. Pass True or False"):
        oe.migrate(fresh, old, restart_average="yes")


@pytest.mark.versions
@pytest.mark.parametrize("rename", [None, {"head": "top"}])
def test_a_leaf_that_was_masked_out_joins(rename, saved):
    params = {"body": jnp.zeros(1), "top" if rename else "head": jnp.zeros(1)}
    average = aged(oe.ema(mask={"body": True, "head": False}), WITH_HEAD)
    old = saved((optax.TraceState({"head": jnp.zeros(3)}), average))
    assert oe.migrate(oe.ema().init(params), old, rename=rename).opt_state.ema_count == 101


def test_so_does_one_that_has_moments_since_nnx_keeps_no_hole():
    old = after(optax.adam(0.1), WITH_HEAD), aged(oe.ema(), BODY)
    fresh = optax.chain(optax.adam(0.1), oe.ema()).init(WITH_HEAD)
    assert oe.migrate(fresh, old).started == ("ema_params/head",)


def test_one_that_was_not_among_the_parameters_does_not():
    with refused(STALE.format(101)):
        oe.migrate(oe.ema().init(WITH_HEAD), aged(oe.ema(), BODY | {"head": None}))


def model(rows, head=2):
    return random_like({"embed": jnp.ones((rows, 4)), "head": {"kernel": jnp.ones(head)}}, rows)


class TrainState(NamedTuple):
    params: Any
    inner: Any


HOLDERS = {
    "alone": lambda params: params,
    "in a dict": lambda params: {"params": params, "state": optax.adam(0.1).init(params)},
    "in a NamedTuple": lambda params: TrainState(params, optax.adam(0.1).init(params)),
}


@pytest.mark.each_once
@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_trained_weights_are_not_left_behind(hold, saved):
    new, old = hold(model(102)), saved(hold(model(100)))
    with refused("would be lost: '(params/)?embed'.*resize=.*rename=.*drop='(params/)?embed'"):
        oe.migrate(new, old)
    for permit in ({"resize": "embed"}, {"drop": "embed"}, {"drop": ["x", "*"]}):
        embed, kernel = jax.tree.leaves(oe.migrate(new, old, **permit).opt_state)[:2]
        assert_same_bits(embed[:100], model(100 if "resize" in permit else 102)["embed"][:100])
        assert_same_bits(kernel, model(100)["head"]["kernel"])


def test_a_rename_to_none_lets_them_go_and_drop_may_name_all():
    assert oe.migrate(model(102), model(100), rename={"embed": None}).dropped == ("embed",)
    state, _, dropped = oe.migrate(model(102, 3), model(100), drop="*")
    assert_same_bits(state, model(102, 3))
    assert dropped == ("embed", "head/kernel")
    with refused("Nothing in old_state fits"):
        oe.migrate(model(102, 3), model(100), drop="embed")


def test_what_is_no_weight_or_has_no_place_to_go_may_be_left(saved):
    params, adam = model(100), optax.adam(0.1)
    old = saved({"params": params, "state": after(adam, params), "seen": jnp.arange(3)})
    assert "seen" in oe.migrate(model(100), old, rename={"params": ""}).dropped
    assert "params/embed" in oe.migrate(adam.init(params), old).dropped


@pytest.mark.each_once
@pytest.mark.parametrize("hold", [TrainState, lambda p, s: {"ema": p, "params": p, "state": s}])
@pytest.mark.parametrize(
    ("before", "restart", "share"),
    [
        (optax.identity(), None, 0),
        (oe.ema(), True, 0),
        (oe.ema(mask={"embed": False, "head": True}), None, 1),
    ],
)
def test_what_is_new_in_an_average_starts_from_the_old_weights(hold, before, restart, share, saved):
    tx, params = oe.ema(0.9, debias=True), model(100)
    old = saved(hold(params, before.init(params)))
    new = oe.migrate(
        hold(model(102), tx.init(model(102))), old, resize="*embed", restart_average=restart
    ).opt_state
    expected = jnp.vstack([params["embed"], model(102)["embed"][100:]])
    assert_same_bits(oe.ema_params(new), params | {"embed": expected})
    assert field(new, "ema_weight") == [share]


@pytest.mark.extras
def test_and_so_does_an_optimizers_own_copy_of_them():
    tx = optax.contrib.prodigy()
    fresh = TrainState(model(2), tx.init(model(2)))
    trained = optax.tree.ones_like(model(2))
    new = oe.migrate(fresh, TrainState(trained, ())).opt_state
    assert_same_bits(new.inner.params0, trained)


def test_of_two_models_each_average_takes_its_own_or_it_is_refused():
    def run(seed, tx):
        return TrainState(params := random_like(model(2), seed), tx.init(params))

    old, fresh = ([run(n + i, tx) for i in (0, 1)] for n, tx in ((0, optax.sgd(1)), (2, oe.ema())))
    for new, each in zip(oe.migrate(fresh, old).opt_state, old, strict=True):
        assert_same_bits(oe.ema_params(new), each.params)
    both = {"student": model(2), "teacher": model(2)}
    for weights, tx in ((both, oe.ema()), ({"params": model(2)}, optax.flatten(oe.ema()))):
        with refused("'average' must start from the weights.*Migrate them first"):
            oe.migrate(weights | {"average": tx.init(model(2))}, weights)
