"""A schedule goes on from the step that its parameters have reached, or the change is refused."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from tests.helpers import assert_same_bits, field, gradients, refused, train

PARAMS = {"a": jnp.zeros(2), "b": jnp.zeros(2), "c": jnp.zeros(2)}
ONES = jax.tree.map(jnp.ones_like, PARAMS)
RATE = optax.linear_schedule(1.0, 0.0, 10)
ADAM, ADAMW, SGD = optax.adam(0.1), optax.adamw(RATE, weight_decay=0.0), optax.sgd(RATE)
INJECTED = optax.inject_hyperparams(optax.adamw)(RATE, weight_decay=0.0)
LEAFWISE = oe.nadam(RATE, per_leaf_count=True)


class Agent(NamedTuple):
    policy: Any
    critic: Any


class CountingState(NamedTuple):
    step: Any


def after(tx, steps=9, params=PARAMS):
    return train(tx, params, [{key: ONES[key] for key in params}] * steps)[1]


def next_step(tx, state):
    """Under constant gradients, the step of Adam, Lion or SGD is the rate."""
    steps = [-float(x[0]) for x in tx.update(ONES, state, PARAMS)[0].values()]
    return pytest.approx(steps, rel=1e-4)


def labelled(labels, **others):
    txs = dict.fromkeys(labels, ADAMW) | others
    return optax.partition(txs, dict(zip(PARAMS, labels, strict=False)))


@pytest.mark.parametrize(
    "make",
    [
        optax.inject_hyperparams(optax.adamw),
        oe.nadamw,
        functools.partial(oe.nadamw, per_leaf_count=True),
    ],
)
def test_from_step_900_of_1000(make):
    rate = optax.warmup_cosine_decay_schedule(0.0, 1e-3, 100, 1000)

    def run(tx, state, steps):
        def advance(_, carry):
            return tx.update(ONES, carry[1], PARAMS)

        return jax.lax.fori_loop(0, steps, advance, (PARAMS, state))

    old, tx = run(optax.adamw(rate), optax.adamw(rate).init(PARAMS), 900)[1], make(rate)
    state = oe.migrate(tx.init(PARAMS), old).opt_state
    expected = 1e-3 * (1 + np.cos(np.pi * 880 / 900)) / 2  # 1.2e-6
    assert -run(tx, state, 81)[0]["a"][0] == pytest.approx(expected, rel=5e-3)


@pytest.mark.extras
@pytest.mark.each_once
@pytest.mark.parametrize("old", [ADAMW, INJECTED, oe.nadam(RATE), LEAFWISE])
@pytest.mark.parametrize(
    ("tx", "clock"),
    [
        (INJECTED, "count"),
        (optax.chain(ADAMW, optax.scale_by_schedule(RATE)), "count"),
        (optax.chain(ADAMW, oe.add_decoupled_weight_decay(0.1, RATE)), "decay_count"),
        (optax.named_chain(("a", ADAMW), ("b", optax.add_noise(0.1, 0.5, 0))), "count"),
        (optax.MultiSteps(ADAMW, 2), "gradient_step"),
        (
            optax.chain(ADAMW, optax.GradientTransformation(lambda _: CountingState(0), None)),
            "step",
        ),
    ],
)
def test_a_fresh_clock_takes_the_old_step(old, tx, clock, saved):
    assert set(map(int, field(oe.migrate(tx.init(PARAMS), saved(after(old)))[0], clock))) == {9}


def test_a_second_schedule_of_the_same_kind_needs_no_names():
    tx = optax.chain(ADAMW, optax.scale_by_schedule(RATE))
    assert next_step(tx, oe.migrate(tx.init(PARAMS), after(ADAMW)).opt_state) == [0.01] * 3


def test_also_without_moments_or_with_others(saved):
    inject = optax.inject_hyperparams
    for tx in (inject(optax.sgd)(RATE), inject(optax.lion)(RATE, weight_decay=0.0)):
        for old in (SGD, ADAMW):
            assert next_step(tx, oe.migrate(tx.init(PARAMS), saved(after(old)))[0]) == [0.1] * 3


def test_a_new_nadam_goes_on_with_counts_of_its_own_or_is_refused():
    state = oe.migrate(LEAFWISE.init(PARAMS), after(SGD)).opt_state
    assert (state.count, state.leaf_count["a"]) == (9, 0)
    with refused("under a count of 9.*per_leaf_count=True, or start the schedule again"):
        oe.migrate(oe.nadam(RATE).init(PARAMS), after(SGD))


@pytest.mark.parametrize("old", [ADAM, optax.inject_hyperparams(optax.adam)(0.1)])
@pytest.mark.parametrize("tx", [ADAMW, INJECTED])
def test_where_there_was_no_clock_the_schedule_is_new(old, tx, saved):
    assert next_step(tx, oe.migrate(tx.init(PARAMS), saved(after(old)))[0]) == [1.0] * 3


def test_clocks_that_disagree_are_carried_as_they_are_or_refused(saved):
    tx = optax.chain(oe.nadam(RATE), optax.scale_by_schedule(RATE))
    old = (after(oe.nadam(RATE)), optax.ScaleByScheduleState(jnp.int32(2)))
    assert_same_bits(oe.migrate(tx.init(PARAMS), saved(old)).opt_state, old)
    for new in (INJECTED, oe.nadam(RATE), LEAFWISE):
        with refused("could resume from several old ones: 9 at '0/count' and 2 at '1/count'"):
            oe.migrate(new.init(PARAMS), saved(old))


def test_a_schedule_that_began_late_needs_a_nadam_with_a_count_for_each_leaf():
    old = (after(ADAMW)[0], optax.ScaleByScheduleState(jnp.int32(2)))
    state = oe.migrate(LEAFWISE.init(PARAMS), old).opt_state
    assert (state.count, state.leaf_count["a"]) == (2, 9)
    with refused("could resume from several"):
        oe.migrate(oe.nadam(RATE).init(PARAMS), old)


@pytest.mark.versions
@pytest.mark.each_once
@pytest.mark.parametrize(
    "tx",
    [
        labelled("xzy"),
        labelled("xzz"),
        labelled("xzy", z=optax.chain(INJECTED, oe.ema())),
        labelled("xzy", z=optax.lion(RATE, weight_decay=0.0)),
        labelled("xzy", z=optax.chain(SGD, oe.ema())),
    ],
)
def test_a_new_label_goes_on_with_the_schedule_of_its_leaves(tx, saved):
    old = saved(after(labelled("xxy")))
    assert next_step(tx, oe.migrate(tx.init(PARAMS), old).opt_state) == [0.1] * 3


def test_also_around_an_optimizer_with_labels_of_its_own():
    inner = optax.partition(dict.fromkeys((0, 1), optax.scale_by_adam()), {"a": 0, "b": 1, "c": 1})
    nested = optax.chain(inner, optax.scale_by_learning_rate(RATE))
    tx, old = labelled("zzz", z=nested), after(labelled("xxx", x=nested))
    assert next_step(tx, oe.migrate(tx.init(PARAMS), old).opt_state) == [0.1] * 3


def with_a_late_label(inner):
    """`a` and `b` have taken 9 steps, and `c` 2."""
    tx = labelled("xxy", x=inner, y=inner)
    early = after(labelled("xxy", x=inner, y=optax.set_to_zero()), 7)
    return train(tx, PARAMS, [ONES] * 2, oe.migrate(tx.init(PARAMS), early).opt_state)[1]


def test_a_schedule_follows_its_leaves_and_not_its_label(saved):
    tx, old = labelled("yyx"), saved(with_a_late_label(ADAMW))
    assert next_step(tx, oe.migrate(tx.init(PARAMS), old).opt_state) == [0.1, 0.1, 0.8]


def test_leaves_of_two_ages_do_not_come_under_one_schedule():
    momentum = optax.sgd(RATE, 0.9)
    with refused("could resume from several old ones: 9 at .* and 2 at"):
        oe.migrate(labelled("xxx", x=momentum).init(PARAMS), with_a_late_label(momentum))
    wrapped = optax.MultiSteps(labelled("xxy"), 2).init(PARAMS)
    assert oe.migrate(wrapped, with_a_late_label(ADAMW)).opt_state.gradient_step == 9


@pytest.mark.parametrize("inner", [ADAMW, INJECTED, SGD])
@pytest.mark.parametrize("old", [labelled("xx"), ADAMW])
def test_a_label_of_wholly_new_parameters_starts_at_0(old, inner, saved):
    old, tx = after(old, params={"a": PARAMS["a"], "b": PARAMS["b"]}), labelled("xxz", z=inner)
    assert next_step(tx, oe.migrate(tx.init(PARAMS), saved(old)).opt_state) == [0.1, 0.1, 1.0]


def test_so_does_the_label_of_a_head_that_is_replaced():
    tx, params = labelled("xxy"), PARAMS | {"c": jnp.zeros(3)}
    old = train(tx, params, gradients(params, 2))[1]
    assert field(oe.migrate(tx.init(PARAMS), old).opt_state, "count") == [2, 2, 0, 0]


@pytest.mark.parametrize("old", [labelled("xxy"), labelled("xxy", x=SGD, y=SGD)])
def test_a_new_label_that_does_not_show_its_leaves_is_refused(old):
    tx, old = labelled("xzy", z=SGD), after(old)
    fresh = tx.init(PARAMS)
    with refused("new label 'z' has a schedule but no moments.*inner_states"):
        oe.migrate(fresh, old)
    for state, rate in ((fresh.inner_states["z"], 1.0), (optax.MaskedState(after(SGD)), 0.1)):
        told = old._replace(inner_states=old.inner_states | {"z": state})
        assert next_step(tx, oe.migrate(fresh, told).opt_state) == [0.1, rate, 0.1]


def test_labels_that_only_set_the_rate_go_on_beside_one_adam():
    def chain(labels):
        rates = dict.fromkeys(labels, optax.scale_by_learning_rate(RATE))
        return optax.chain(optax.scale_by_adam(), labelled(labels, **rates))

    tx = chain("xzy")
    assert next_step(tx, oe.migrate(tx.init(PARAMS), after(chain("xxy")))[0]) == [0.1] * 3


@pytest.mark.parametrize("critic", [ADAMW, SGD])
@pytest.mark.parametrize(("policy", "rate"), [(ADAMW, 0.8), (ADAM, 1.0)])
def test_one_optimizer_does_not_take_anothers_step(policy, rate, critic, saved):
    old = saved(Agent(after(policy, 2), after(critic)))
    state = oe.migrate(Agent(INJECTED.init(PARAMS), critic.init(PARAMS)), old).opt_state
    assert next_step(INJECTED, state.policy) == [rate] * 3
    assert next_step(critic, state.critic) == [0.1] * 3


def test_a_counter_that_starts_with_its_own_leaves_or_optimizer_starts_at_0():
    old = after(ADAMW, 2)
    tx = optax.chain(ADAMW, optax.ema(0.9), oe.stochastic_rounding(), oe.ema())
    assert field(oe.migrate(tx.init(PARAMS), old).opt_state, "count") == [2, 2, 0]
    state = oe.migrate(Agent(ADAMW.init(PARAMS), ADAMW.init(PARAMS)), {"policy": old}).opt_state
    assert field(state, "count") == [2, 2, 0, 0]


@pytest.mark.versions
@pytest.mark.each_once
@pytest.mark.parametrize("per_leaf_count", [False, True])
@pytest.mark.parametrize(("steps", "product"), [(0, 1), (3, 0)])
def test_adam_and_nadam_share_their_moments(per_leaf_count, steps, product, saved):
    old = train(ADAMW, PARAMS, gradients(PARAMS, steps))[1]
    fresh = oe.nadam(RATE, per_leaf_count=per_leaf_count).init(PARAMS)
    state, started, dropped = oe.migrate(fresh, saved(old))
    assert_same_bits((state.count, state.mu, state.nu), tuple(old[0]))
    assert set(map(float, jax.tree.leaves(state[-3]))) == {product}
    assert started == dropped == ()
    assert_same_bits(oe.migrate(ADAMW.init(PARAMS), saved(state)).opt_state, old)


def test_but_not_complex_ones_which_mean_other_things():
    params = {"real": jnp.ones(2), "complex": jnp.ones(2, jnp.complex64)}
    with refused("'complex' would start at zero"):
        oe.migrate(oe.nadam().init(params), train(ADAM, params, [params])[1])
