"""`ema_params` and `reset_ema`, through Optax's wrappers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from tests.helpers import assert_same_bits, sgd_with_half, step, train

pytestmark = pytest.mark.usefixtures("standard_promotion")

S = sgd_with_half()
LABELS = {"a": "x", "b": "y"}
WRAPPED = {
    "chain": optax.chain(optax.identity(), S),
    "named_chain": optax.named_chain(("sgd", optax.sgd(1.0)), ("average", oe.ema(0.5))),
    "MultiSteps": optax.MultiSteps(S, 1),
    "apply_if_finite": optax.apply_if_finite(S, 5),
    "inject": optax.chain(optax.sgd(1.0), optax.inject_hyperparams(oe.ema)(0.5)),
    "masked": optax.masked(S, {"a": True, "b": True}),
    "partition": optax.partition({"x": S, "y": S}, LABELS),
    "flatten": optax.flatten(S),
    "nested": optax.apply_if_finite(
        optax.MultiSteps(optax.partition({"x": S, "y": S}, LABELS), 1), 1
    ),
}


def full(value, dtype=jnp.float32):
    return {
        "a": jnp.full((2, 3), value, dtype),
        "b": [jnp.full((), value, dtype), jnp.full(2, value, dtype)],
    }


def two_steps(tx):
    return train(tx, full(0), [full(1), full(3)])


@pytest.mark.each_once
@pytest.mark.versions
@pytest.mark.parametrize("wrapper", WRAPPED)
@pytest.mark.parametrize("compile", [jax.jit, lambda f: f])
def test_read_and_reset_through_a_wrapper(wrapper, compile):
    params, state = two_steps(WRAPPED[wrapper])
    assert_same_bits(compile(oe.ema_params)(state, params), full(-2.25))
    if wrapper != "flatten":
        assert_same_bits(compile(oe.ema_params)(state), full(-2.25))
    state = compile(oe.reset_ema)(state, full(5))
    assert_same_bits(oe.ema_params(state, params), full(5))
    assert all(count == 0 for _, count in optax.tree.get_all_with_path(state, "ema_count"))


def test_gradient_accumulation_advances_the_average_once_per_optimizer_step():
    state = train(optax.MultiSteps(S, 2), jnp.float32(0), [jnp.float32(1)] * 4)[1]
    assert (oe.ema_params(state), optax.tree.get(state, "ema_count")) == (-1.25, 2)


def test_a_rejected_step_does_not_advance_the_average():
    state = train(optax.apply_if_finite(S, 5), jnp.float32(0), jnp.array([1, jnp.nan, 3]))[1]
    assert (oe.ema_params(state), optax.tree.get(state, "ema_count")) == (-2.25, 2)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.sgd(1.0), oe.ema(0.5, mask={"a": True, "b": False})),
        optax.chain(optax.sgd(1.0), optax.masked(oe.ema(0.5), {"a": True, "b": False})),
        optax.partition({"x": S, "y": optax.sgd(1.0)}, LABELS),
    ],
)
def test_holes_need_params_and_the_result_survives_donation(tx):
    params, state = two_steps(tx)
    with pytest.raises(ValueError, match="no value at 'b.*Pass params"):
        oe.ema_params(state)
    result = oe.ema_params(state, params)
    jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))(params, state, full(1))
    assert_same_bits(result, full(-4) | {"a": full(-2.25)["a"]})


@pytest.mark.parametrize("read", [oe.ema_params, jax.jit(oe.ema_params)])
def test_the_stored_tree_survives_donation(read):
    params, state = two_steps(S)
    result = read(state)
    jax.jit(functools.partial(step, S), donate_argnums=(0, 1))(params, state, full(1))
    assert_same_bits(result, full(-2.25))


def test_the_result_takes_the_containers_and_dtypes_of_params():
    def as_tuple(tree):
        return tree | {"b": tuple(tree["b"])}

    result = oe.ema_params(two_steps(S)[1], as_tuple(full(0, jnp.bfloat16)))
    assert_same_bits(result, as_tuple(full(-2.25, jnp.bfloat16)))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"params": full(0)}, "no leaf at 'a'.*unexpected leaf at 'params/a'"),
        ({"a": full(0)["a"]}, "no leaf at 'b/0'"),
        (full(0) | {"a": jnp.ones(3)}, r"shape \(3,\) at 'a'"),
    ],
)
@pytest.mark.parametrize("function", [oe.ema_params, oe.reset_ema])
def test_other_params_are_refused(function, params, message):
    with pytest.raises(ValueError, match=message):
        function(S.init(full(0)), params)


def test_names_choose_among_averages_and_errors_list_them():
    two = optax.named_chain(("sgd", optax.sgd(1.0)), ("fast", oe.ema(0.5)), ("live", oe.ema(0.0)))
    params, state = two_steps(optax.partition({"x": two, "y": two}, LABELS))
    assert_same_bits(oe.ema_params(state, name="fast"), full(-2.25))
    reset = oe.reset_ema(state, full(5), name="fast")
    assert_same_bits(oe.ema_params(reset, params, name="live"), params)
    with pytest.raises(ValueError, match="more than one EMA: at .*/fast', .*/live'.*name="):
        oe.ema_params(state)
    with pytest.raises(ValueError, match="name='slow' leads to no EMA.*/fast', .*/live'"):
        oe.ema_params(state, name="slow")


def test_an_index_in_a_chain_is_a_name():
    state = two_steps(optax.chain(optax.scale(-1.0), oe.ema(0.5), oe.ema(0.0)))[1]
    assert_same_bits(oe.ema_params(state, name=2), full(-4))


def test_with_no_average_the_error_lists_what_there_is():
    with pytest.raises(ValueError, match="no EMA. It holds NAdamState, EmaState"):
        oe.ema_params(optax.chain(oe.nadam(), optax.ema(0.9)).init(1.0))
    with pytest.raises(ValueError, match="no EMA. It holds 'a', 'b/0', 'b/1'"):
        oe.ema_params(full(0))


@pytest.mark.parametrize(
    "tx",
    [
        optax.masked(optax.flatten(S), {"a": True, "b": False}),
        optax.partition({"x": optax.flatten(S), "y": optax.flatten(S)}, LABELS),
    ],
)
def test_flatten_inside_masked_or_partition_is_an_error(tx):
    for params in (full(0), None):
        with pytest.raises(ValueError, match="Move it outside optax.flatten"):
            oe.ema_params(tx.init(full(0)), params)


@pytest.mark.parametrize(
    "average",
    [
        oe.ema(0.9, debias=True, compensated=True, mask={"a": False, "b": True}),
        oe.power_ema(state_dtype="bfloat16"),
    ],
)
def test_a_reset_is_a_fresh_init_and_leaves_the_moments_alone(average):
    state = two_steps(optax.chain(oe.nadam(), average))[1]
    unmarked = average.init(full(5))._replace(ema_decay=jnp.float32(0))
    assert_same_bits(oe.reset_ema(state, full(5)), (state[0], unmarked))


def test_stop_gradient_makes_a_teacher_of_an_average_with_a_masked_out_weight():
    params = {"e": 2.0, "h": 3.0}
    state = oe.ema(mask={"e": False, "h": True}).init(params)

    def loss(params, stop):
        teacher = stop(oe.ema_params(state, params))
        return (params["e"] * params["h"] - (1 + teacher["e"] * teacher["h"])) ** 2 / 2

    assert jax.grad(loss)(params, lambda tree: tree)["e"] == 0
    assert jax.grad(loss)(params, jax.lax.stop_gradient)["e"] == -3


def test_values_that_a_warmup_would_erase_need_a_step():
    tx = oe.ema()
    with pytest.raises(ValueError, match="count is 0.*Pass step="):
        oe.set_ema_params(tx.init(0.0), 4.0)
    with pytest.raises(ValueError, match="step=-1 is out of range"):
        oe.set_ema_params(tx.init(0.0), 4.0, step=-1)
    for set_values in (oe.set_ema_params, jax.jit(oe.set_ema_params)):
        state = set_values(tx.init(0.0), 4.0, step=np.int64(7))  # The decay is then 0.75.
        assert oe.ema_params(oe.update_ema(tx, state, 0.0)) == pytest.approx(3)
        assert set_values(state, 1.0).ema_count == 7
        assert set_values(state, 1.0, step=0).ema_count == 0


def test_a_step_is_set_on_each_device_of_a_pmap():
    state = jax.vmap(oe.ema(debias=True).init)(jnp.zeros(2))
    state = oe.set_ema_params(state, jnp.ones(2), step=7)
    assert (state.ema_count.tolist(), state.ema_weight.tolist()) == ([7, 7], [1, 1])


def test_leaves_that_the_optimizer_never_had_are_filled_in():
    _, state = two_steps(S)
    everything = full(-4) | {"frozen": jnp.full(2, 7.0)}
    averaged = oe.ema_params(state, everything)
    assert_same_bits(averaged, full(-2.25) | {"frozen": everything["frozen"]})
    assert_same_bits(oe.ema_params(oe.set_ema_params(state, everything)), full(-4))
    assert_same_bits(oe.ema_params(oe.reset_ema(state, everything)), full(-4))


@pytest.mark.parametrize("share", [False, True])
def test_they_are_shared_only_if_asked(share):
    everything = full(-4) | {"frozen": jnp.full(2, 7.0)}
    averaged = oe.ema_params(two_steps(S)[1], everything, share_frozen=share)
    assert (averaged["frozen"] is everything["frozen"]) == share
    assert_same_bits(averaged["a"], full(-2.25)["a"])


@pytest.mark.parametrize("names", [("policy", "value"), ("value",)])
@pytest.mark.parametrize("function", [oe.ema_params, oe.reset_ema, oe.ema_metrics])
def test_a_leaf_named_value_is_no_flattened_state(function, names):
    state = oe.ema().init({name: jnp.ones(3) for name in names})
    with pytest.raises(ValueError, match="no leaf at 'value'"):
        function(state, {"policy": jnp.zeros(3)})


def test_a_flattened_state_is_split_beside_a_leaf_named_value():
    params = {"policy": jnp.zeros(3), "value": jnp.zeros(3)}
    grads = {"policy": jnp.full(3, 2.0), "value": jnp.full(3, 4.0)}
    params, state = train(optax.flatten(S), params, [grads])
    assert_same_bits(oe.ema_params(state, params), jax.tree.map(lambda g: -g / 2, grads))


HALVES = {"w": jnp.ones(2, jnp.bfloat16)}


@pytest.mark.parametrize("optimizer", [optax.adamw(0.1), optax.rmsprop(0.1), optax.adafactor(0.1)])
def test_optax_moments_that_stall_get_a_warning_beside_the_right_ema(optimizer):
    state = optax.chain(optimizer, oe.ema()).init(HALVES)
    with pytest.warns(UserWarning, match="second moments in half precision.*low_memory"):
        assert_same_bits(oe.ema_params(state, HALVES), HALVES)


@pytest.mark.parametrize(
    "optimizer",
    [
        oe.low_memory(optax.adamw(0.1)),
        oe.nadamw(state_dtype="bfloat16"),
        optax.sgd(0.1, momentum=0.9),
    ],
)
def test_moments_that_do_not_stall_get_none(optimizer):
    assert_same_bits(oe.ema_params(optax.chain(optimizer, oe.ema()).init(HALVES), HALVES), HALVES)
