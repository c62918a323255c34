"""No state gets another's moments, an old option or a new clock in silence."""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from tests.helpers import assert_same_bits, field, gradients, train

PARAMS = {"a": jnp.zeros(2), "b": jnp.zeros(2), "c": jnp.zeros(2)}
ONES = jax.tree.map(jnp.ones_like, PARAMS)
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
    with pytest.warns(UserWarning, match="'critic/0' gets the moments of 'policy/0'"):
        oe.migrate(fresh, {"policy": old.policy})


def test_entries_are_still_listed_by_index_or_key():
    old = (Agent(ADAM.init(1.0), oe.ema().init(1.0)), ADAM.init(1.0))
    assert oe.migrate(oe.ema().init(1.0), old).dropped[:2] == ("0/count", "0/mu")


def labelled(labels, **others):
    txs = dict.fromkeys(labels, ADAMW) | others
    return optax.partition(txs, dict(zip(PARAMS, labels, strict=False)))


def nine_steps(tx, params=PARAMS):
    return train(tx, params, [{key: ONES[key] for key in params}] * 9)[1]


def next_step(tx, state):
    """Under constant gradients, Adam's step is the rate."""
    return pytest.approx(
        [-float(x[0]) for x in tx.update(ONES, state, PARAMS)[0].values()], rel=1e-4
    )


@pytest.mark.versions
def test_a_new_label_goes_on_with_the_schedule_of_its_leaves(saved):
    old, tx = nine_steps(labelled("xxy")), labelled("xzy")
    with pytest.warns(UserWarning, match="label 'z' go on from those of 'x'") as seen:
        state, started, dropped = oe.migrate(tx.init(PARAMS), saved(old))
    assert next_step(tx, state) == [0.1, 0.1, 0.1]
    assert (started, dropped, len(seen), seen[0].filename) == ((), (), 1, __file__)


def test_also_around_an_optimizer_with_labels_of_its_own():
    inner = optax.partition(
        {0: optax.scale_by_adam(), 1: optax.scale_by_adam()}, {"a": 0, "b": 1, "c": 1}
    )
    nested = optax.chain(inner, optax.scale_by_learning_rate(RATE))
    tx = labelled("zzz", z=nested)
    with pytest.warns(UserWarning, match="label 'z' go on from those of 'x'"):
        state = oe.migrate(tx.init(PARAMS), nine_steps(labelled("xxx", x=nested))).opt_state
    assert next_step(tx, state) == [0.1, 0.1, 0.1]


@pytest.mark.each_once
@pytest.mark.parametrize(
    "tx",
    [
        labelled("xzz"),  # Its leaves come from two labels.
        labelled("xzy", z=optax.chain(ADAMW, oe.ema())),
        labelled("xzy", z=optax.lion(RATE, weight_decay=0.0)),
        labelled("xzy", z=optax.sgd(RATE)),
    ],
)
def test_otherwise_it_starts_again_and_says_so(tx, saved):
    with pytest.warns(UserWarning, match="under the label 'z', starts at 0.*schedule.n . steps"):
        state = oe.migrate(tx.init(PARAMS), saved(nine_steps(labelled("xxy")))).opt_state
    assert next_step(tx, state) == [0.1, 1.0, 1.0 if "y" not in state.inner_states else 0.1]


def test_a_new_label_for_new_parameters_needs_no_warning():
    old, tx = nine_steps(labelled("xx"), {"a": PARAMS["a"], "b": PARAMS["b"]}), labelled("xxz")
    assert next_step(tx, oe.migrate(tx.init(PARAMS), old).opt_state) == [0.1, 0.1, 1.0]


class CountingState(NamedTuple):
    step: Any


@pytest.mark.parametrize(
    ("tx", "clock"),
    [
        (optax.inject_hyperparams(optax.adamw)(RATE), "hyperparams_states/learning_rate/count"),
        (optax.chain(ADAMW, oe.add_decoupled_weight_decay(0.1, RATE)), "1/decay_count"),
        (optax.named_chain(("a", ADAMW), ("b", optax.add_noise(0.1, 0.5, 0))), "b/count"),
        (
            optax.chain(ADAMW, optax.GradientTransformation(lambda _: CountingState(0), None)),
            "1/step",
        ),
    ],
)
@pytest.mark.extras
def test_a_new_clock_beside_old_moments_is_named(tx, clock, saved):
    with pytest.warns(UserWarning, match=f"count at '{clock}' starts at 0, beside moments") as seen:
        oe.migrate(tx.init(PARAMS), saved(nine_steps(ADAMW)))
    assert len(seen) == 1
    oe.migrate(tx.init(PARAMS), ADAMW.init(PARAMS))


def test_so_is_one_beside_moments_that_have_no_count():
    with pytest.warns(UserWarning, match="count at '1/count' starts at 0"):
        oe.migrate(optax.sgd(RATE, 0.9).init(PARAMS), after(optax.sgd(0.1, 0.9), 1))


def test_a_counter_that_starts_with_its_own_leaves_or_optimizer_needs_no_warning():
    old = after(ADAM, 2)
    tx = optax.chain(ADAM, optax.ema(0.9), oe.stochastic_rounding(), oe.ema())
    assert field(oe.migrate(tx.init(PARAMS), old).opt_state, "count") == [2, 0]
    state = oe.migrate(Agent(ADAM.init(PARAMS), ADAMW.init(PARAMS)), {"policy": old}).opt_state
    assert field(state, "count") == [2, 0, 0]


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


def follow(tx, state, weights, steps):
    return jax.lax.fori_loop(0, steps, lambda _, state: oe.update_ema(tx, state, weights), state)


BODY, WITH_HEAD = {"body": 0.0}, {"body": 0.0, "head": 0.0}
STALE = "new of 'head' joins an average under a count of {}, .*optax.partition"


def test_a_new_leaf_on_an_old_clock_warns_and_a_label_mends_it(saved):
    swa = oe.presets.swa()
    old = saved(follow(swa, swa.init(BODY), BODY, 100_000))
    with pytest.warns(UserWarning, match=STALE.format(100000) + ".*reset_ema"):
        stale = oe.migrate(swa.init(WITH_HEAD), old).opt_state
    own = optax.partition({"old": swa, "new": swa}, {"body": "old", "head": "new"})
    mended = oe.migrate(own.init(WITH_HEAD), old).opt_state
    for tx, state, mean in ((swa, stale, 1000 / 101_000), (own, mended, 1)):
        average = oe.ema_params(follow(tx, state, {"body": 1.0, "head": 1.0}, 1000))
        assert average == pytest.approx({"body": 1000 / 101_000, "head": mean}, rel=1e-4)


@pytest.mark.parametrize("tx", [oe.ema(), oe.power_ema(), oe.ema(0.5, update_every=1000)])
def test_so_does_any_average_and_a_grown_leaf(tx):
    old = follow(tx, tx.init({"head": jnp.zeros(1)}), {"head": jnp.zeros(1)}, 2000)
    with pytest.warns(UserWarning, match=STALE.format(2000)):
        oe.migrate(tx.init({"head": jnp.zeros(2)}), old, resize="head")


@pytest.mark.extras
def test_and_the_average_inside_schedule_free():
    tx = optax.contrib.schedule_free(optax.sgd(0.1), 0.1)
    old = tx.init({"body": jnp.zeros(1)})._replace(step_count=jnp.int32(2000))
    with pytest.warns(UserWarning, match=STALE.format(2000) + r"\.$"):
        oe.migrate(tx.init({"body": jnp.zeros(1), "head": jnp.zeros(1)}), old)


def test_a_young_clock_does_not():
    tx = oe.presets.swa()
    old = follow(tx, tx.init(BODY), BODY, 100)
    assert oe.migrate(tx.init(WITH_HEAD), old).started == ("ema_params/head",)


@pytest.mark.parametrize("name", ["adafactor", "adan", "novograd"])
def test_any_new_denominator_under_an_old_count_warns(name):
    tx = getattr(optax, name)(0.1)
    with pytest.warns(UserWarning, match="'b' start at zero under a count of 2"):
        oe.migrate(tx.init(PARAMS), after(tx, 2, {"a": PARAMS["a"]}))


@pytest.mark.each_once
@pytest.mark.versions
@pytest.mark.parametrize("per_leaf_count", [False, True])
def test_an_ensemble_from_vmap_gains_a_leaf(per_leaf_count, saved):
    def chain(per_leaf_count, debias):
        averages = oe.ema(0.5, debias=debias), oe.power_ema()
        return optax.chain(oe.nadam(RATE, per_leaf_count=per_leaf_count), ADAMW, *averages)

    members, before = jnp.arange(6.0).reshape(3, 2), chain(False, False)
    old = jax.vmap(lambda a: train(before, {"a": a}, [{"a": a}] * 2)[1])(members)
    fresh = jax.vmap(chain(per_leaf_count, True).init)({"a": members, "b": members})
    with pytest.warns(UserWarning, match="'b' start at zero under a count of 2"):
        state, started, dropped = oe.migrate(fresh, saved(old))
    assert np.array(field(state, "count") + field(state, "ema_count")).tolist() == [[2] * 3] * 5
    assert_same_bits(state[0].nu, old[0].nu | {"b": jnp.zeros((3, 2))})
    assert state[2].ema_weight.tolist() == [1, 1, 1]
    assert {entry.rpartition("/")[2] for entry in started} == {"b", "ema_weight"}
    assert dropped == ()
    if per_leaf_count:
        assert np.array(jax.tree.leaves(state[0].leaf_count)).tolist() == [[2] * 3, [0] * 3]
        with pytest.raises(ValueError, match=r"several: .*\[2, 2, 2\] .*\[0, 0, 0\]"):
            oe.migrate(jax.vmap(before.init)({"a": members, "b": members}), state)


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
