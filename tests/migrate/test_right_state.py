"""No state gets another's moments, or an old option."""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from tests.helpers import assert_same_bits, field, gradients, refused, train

PARAMS = {"a": jnp.zeros(2), "b": jnp.zeros(2), "c": jnp.zeros(2)}
RATE = optax.linear_schedule(1.0, 0.0, 10)
ADAM, ADAMW = optax.adam(0.1), optax.adamw(RATE, weight_decay=0.0)


class Agent(NamedTuple):
    policy: Any
    critic: Any


def after(tx, steps, params=PARAMS):
    return train(tx, params, gradients(params, steps))[1]


def ordered(**states):
    return collections.OrderedDict(states)


@pytest.mark.each_once
@pytest.mark.versions
@pytest.mark.parametrize("new_holder", [Agent, dict, ordered])
@pytest.mark.parametrize("tx", [ADAMW, optax.sgd(RATE), optax.MultiSteps(ADAM, 2)])
def test_a_policy_and_its_critic_each_get_their_own(new_holder, tx, saved):
    policy, critic, fresh = after(tx, 2), after(tx, 8), tx.init(PARAMS)
    old = saved({"opt_state": Agent(policy, critic)})
    state, started, dropped = oe.migrate(new_holder(critic=fresh, policy=fresh), old)
    assert_same_bits(state, new_holder(critic=critic, policy=policy))
    assert started == dropped == ()


@pytest.mark.extras
def test_so_do_the_two_optimizers_of_sam(saved):
    tx = optax.contrib.sam(ADAM, ADAM, reset_state=False)
    old = after(tx, 5)
    assert field(old, "count") == [2, 3]
    assert_same_bits(oe.migrate(tx.init(PARAMS), saved({"opt_state": old})).opt_state, old)


def test_names_pair_through_wrappers_and_at_any_depth(saved):
    def tree(steps, wrap):
        states = iter([after(wrap(ADAM), n) for n in steps])
        return Agent(*(ordered(z=next(states), a=next(states)) for _ in range(2)))

    fresh = tree([0] * 4, lambda tx: optax.apply_if_finite(tx, 2))
    state = oe.migrate(fresh, saved(tree([1, 2, 3, 4], lambda tx: tx))).opt_state
    assert field(state, "count") == [1, 2, 3, 4]


def test_each_optimizer_of_an_agent_pairs_as_it_would_alone(saved):
    def agent(steps, *names):
        return Agent(*({name: after(ADAM, n) for name in names} for n in steps))

    renamed = oe.migrate(agent((0, 0), "b"), saved(agent((1, 2), "a"))).opt_state
    assert field(renamed, "count") == [1, 2]
    replaced = oe.migrate(agent((0, 0), "a", "c"), saved(agent((1, 2), "a", "b"))).opt_state
    assert field(replaced, "count") == [1, 0, 2, 0]


def test_names_count_in_their_order_and_one_that_all_share_does_not(saved):
    def tree(a, b, c, d):
        mirrored = {"x": {"y": after(ADAM, a)}, "y": {"x": after(ADAM, b)}}
        return {"opt_state": ({"z": after(ADAM, c)}, after(ADAM, d))}, mirrored

    for fresh, old in zip(tree(0, 0, 0, 0), tree(1, 2, 3, 4), strict=True):
        assert_same_bits(oe.migrate(fresh, saved(old)).opt_state, old)


def test_order_does_not_move_a_state_from_one_optimizer_to_another():
    state = oe.ema().init(PARAMS)
    with pytest.raises(ValueError, match="not clear which belong together"):
        oe.migrate(Agent((state, state), state), Agent(state, (state, state)))


def test_one_old_state_is_not_given_to_whichever_of_two_sorts_first():
    fresh = {"opt": ADAM.init(PARAMS)}
    with pytest.raises(ValueError, match="not clear which belong together"):
        oe.migrate({"policy": fresh, "critic": fresh}, {"opt": after(ADAM, 1)})


def test_a_wrappers_field_is_no_name():
    def masked(state):
        return optax.MaskedState(state)

    old, fresh = (after(ADAM, 1), masked(after(ADAM, 2))), ADAM.init(PARAMS)
    assert field(oe.migrate((masked(fresh), fresh), old).opt_state, "count") == [1, 2]


def test_the_order_of_a_restored_named_tuple_means_nothing(saved, request):
    old, fresh = Agent(after(ADAM, 2), after(ADAM, 8)), (ADAM.init(PARAMS), ADAM.init(PARAMS))
    if "live" in request.node.name:
        assert_same_bits(oe.migrate(fresh, old).opt_state, tuple(old))
    else:
        with pytest.raises(ValueError, match="not clear which belong together"):
            oe.migrate(fresh, saved(old))


def test_optimizers_that_change_places_start_again(saved):
    sgd, average = optax.sgd(0.1, momentum=0.9), oe.ema().init(PARAMS)
    old, fresh = Agent(after(ADAM, 2), after(sgd, 2)), Agent(sgd.init(PARAMS), ADAM.init(PARAMS))
    state, started, _ = oe.migrate((fresh, average), saved((old, average)))
    assert_same_bits(state[0], fresh)
    assert {"mu/a", "trace/a"} <= set(started)
    with refused("not clear which belong together"):
        oe.migrate(fresh, {"policy": old.policy})


@pytest.mark.parametrize("sgd", [optax.sgd(0.1), optax.sgd(0.1, momentum=0.9)])
def test_an_actor_that_had_sgd_does_not_get_its_critics_adam(sgd, saved):
    old = saved({"actor": after(sgd, 2), "critic": after(ADAM, 2)})
    with refused("not clear which belong together"):
        oe.migrate({"actor": ADAM.init(PARAMS)}, old)
    fresh = dict.fromkeys(("actor", "critic"), ADAM.init(PARAMS))
    assert_same_bits(oe.migrate(fresh, old).opt_state, fresh | {"critic": after(ADAM, 2)})


def test_an_average_that_was_kept_apart_moves_into_the_chain():
    old = {"opt_state": after(ADAM, 2), "ema_state": after(oe.ema(), 2)}
    new = oe.migrate({"opt_state": optax.chain(ADAM, oe.ema()).init(PARAMS)}, old).opt_state
    assert_same_bits(new["opt_state"], tuple(old.values()))


def test_entries_are_still_listed_by_index_or_key():
    old = (Agent(ADAM.init(1.0), oe.ema().init(1.0)), ADAM.init(1.0))
    assert oe.migrate(oe.ema().init(1.0), old).dropped[:2] == ("0/count", "0/mu")


@pytest.mark.extras
@pytest.mark.parametrize(
    ("make", "option", "value"),
    [
        (lambda **x: optax.contrib.muon(0.1, **x), "ns_coeffs", (2.0, -1.5, 0.5)),
        (lambda **x: optax.contrib.schedule_free(ADAM, 0.1, **x), "b1", 0.5),
    ],
)
def test_a_new_option_wins(make, option, value, saved):
    params, tx = {"w": jnp.ones((2, 2))}, make(**{option: value})
    old = after(make(), 2, params)
    state, started, dropped = oe.migrate(tx.init(params), saved(old))
    assert_same_bits(state, optax.tree.set(old, **{option: jnp.float32(value)}))
    assert started == dropped == ()


@pytest.mark.extras
def test_adam_and_adabelief_keep_their_own_moments_though_their_fields_are_alike(saved):
    txs = {"x": ADAM, "y": optax.adabelief(0.1)}
    tx = optax.partition(txs, {"a": "x", "b": "y", "c": "y"})
    assert_same_bits(oe.migrate(tx.init(PARAMS), saved(after(tx, 2))).opt_state, after(tx, 2))
    with refused("Nothing in old_state fits"):
        oe.migrate(txs["y"].init(PARAMS), saved(after(oe.nadam(), 2)))


@pytest.mark.each_once
@pytest.mark.versions
def test_an_ensemble_from_vmap_gains_a_leaf(saved):
    def chain(per_leaf_count, debias):
        averages = oe.ema(0.5, debias=debias), oe.power_ema()
        nadam = oe.nadam(RATE, per_leaf_count=per_leaf_count)
        return optax.chain(nadam, optax.sgd(RATE, 0.9), *averages)

    members, before = jnp.arange(6.0).reshape(3, 2), chain(False, False)
    old = jax.vmap(lambda a: train(before, {"a": a}, [{"a": a}] * 2)[1])(members)
    both = {"a": members, "b": members}
    with refused("'b' would start at zero under a count of 2"):
        oe.migrate(jax.vmap(before.init)(both), saved(old))
    state, started, dropped = oe.migrate(jax.vmap(chain(True, True).init)(both), saved(old))
    assert np.array(field(state, "count") + field(state, "ema_count")).tolist() == [[2] * 3] * 4
    assert_same_bits(state[0].nu, old[0].nu | {"b": jnp.zeros((3, 2))})
    assert state[2].ema_weight.tolist() == [1, 1, 1]
    assert {entry.rpartition("/")[2] for entry in started} == {"b", "ema_weight"}
    assert dropped == ()
    assert np.array(jax.tree.leaves(state[0].leaf_count)).tolist() == [[2] * 3, [0] * 3]
    with pytest.raises(ValueError, match=r"several: .*\[2, 2, 2\] .*\[0, 0, 0\]"):
        oe.migrate(jax.vmap(before.init)(both), state)


def test_a_class_that_is_not_in_the_table_is_carried(saved):
    class OwnState(NamedTuple):
        count: Any
        velocity: Any
        temperature: Any
        wrapped: Any

    def own(params, value):
        counts = jax.tree.map(lambda _: jnp.int32(value), params)
        return OwnState(counts, params, jnp.float32(value), after(ADAM, value, params))

    old = own({"a": jnp.ones(2)}, 3)
    new, started, dropped = oe.migrate(own({"z": jnp.zeros(2)}, 0), saved(old), rename={"a": "z"})
    assert_same_bits(jax.tree.leaves(new), jax.tree.leaves(old))
    assert started == dropped == ()
