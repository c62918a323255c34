"""A state that disagrees with its transformation is never used in silence."""

import collections
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import optax_ema as oe
from tests.helpers import assert_same_bits, averages, states, train

BOTH = {"a": 1.0, "b": 1.0}
ONLY_A = {"a": True, "b": False}
RUNS = pytest.mark.parametrize(
    "run", [lambda f, *x: f(*x), jax.eval_shape], ids=["eager", "traced"]
)


@RUNS
@pytest.mark.parametrize("frozen", [None, optax.MaskedNode(), 1])
@pytest.mark.parametrize("per_leaf_count", [False, True])
def test_a_gradient_without_moments_is_an_error(run, frozen, per_leaf_count):
    tx = oe.nadam(1e-3, per_leaf_count=per_leaf_count)
    with pytest.raises(ValueError, match="gradient at 'b'.*no moments.*migrate"):
        run(tx.update, {"a": 1.0, "b": 7.0}, tx.init({"a": 1.0, "b": frozen}), BOTH)


@RUNS
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (oe.ema(0.5), oe.ema(0.5, debias=True), "debias=True"),
        (oe.ema(0.5), oe.ema(0.5, compensated=True), "compensated=True"),
        (oe.ema(0.5), oe.power_ema(), "power_ema"),
        (oe.nadam(), oe.nadam(per_leaf_count=True), "per_leaf_count=True"),
        (oe.nadam(per_leaf_count=True), oe.nadam(), "per_leaf_count=False"),
        (optax.scale_by_adam(), oe.nadam(), "ScaleByAdamState"),
        (oe.nadam(), oe.ema(), "NAdamState"),
        (oe.ema(), oe.add_decoupled_weight_decay(1, 1), "ParamsEmaState"),
    ],
)
def test_a_state_that_lacks_what_an_option_needs_is_an_error(run, old, new, message):
    with pytest.raises(ValueError, match=f"{message}.*migrate"):
        run(new.update, BOTH, old.init(BOTH), BOTH)


@RUNS
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (oe.ema(debias=True), oe.ema(), "debias=True"),
        (oe.ema(compensated=True), oe.ema(), "compensated=True"),
        (oe.power_ema(), oe.ema(), "power_ema"),
        (oe.ema(), oe.ema(state_dtype="bfloat16"), "float32 at 'a'.*state_dtype=bfloat16"),
        (oe.ema(state_dtype="bfloat16"), oe.ema(), "bfloat16 at 'a'.*state_dtype=None"),
        (oe.nadam(state_dtype="bfloat16"), oe.nadam(), "bfloat16 at 'a'.*state_dtype=None"),
        (oe.ema(), oe.ema(mask=ONLY_A), "'b' is in the state"),
    ],
)
def test_a_state_with_other_options_warns(run, old, new, message):
    with pytest.warns(UserWarning, match=f"{message}.*migrate"):
        run(new.update, BOTH, old.init(BOTH), BOTH)


@RUNS
@pytest.mark.parametrize("mask", [None, {"a": True, "b": True}, lambda _: {"a": True, "b": True}])
def test_a_state_from_a_narrower_mask_is_an_error(run, mask):
    tx, state = oe.ema(mask=mask), oe.ema(mask=ONLY_A).init(BOTH)
    for call in (lambda *x: tx.update(BOTH, *x), functools.partial(oe.update_ema, tx)):
        with pytest.raises(ValueError, match="'b' has no place in the state.*migrate"):
            run(call, state, BOTH)


def test_a_leaf_that_the_mask_now_leaves_out_reads_as_the_live_weight():
    with pytest.warns(UserWarning, match="'b' is in the state"):
        params, state = train(oe.ema(0.5, mask=ONLY_A), BOTH, [BOTH], oe.ema().init(BOTH))
    assert oe.ema_params(state, params) == {"a": 1.5, "b": 2}


def test_a_leaf_without_an_update_needs_no_state_and_a_mask_function_may_read_values():
    frozen = {"a": 1.0, "b": None}
    assert oe.ema(0.5).update(frozen, oe.ema().init(frozen), BOTH)[1].ema_params["a"] == 1.5
    tx = oe.ema(0.5, mask=lambda params: {key: bool(x > 0) for key, x in params.items()})
    assert train(tx, BOTH | {"b": 0.0}, [BOTH], jit=True)[1].ema_params["a"] == 1.5


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("changed", [{"sigma_rel": 0.25}, {"update_every": 2}])
def test_a_changed_profile_is_marked_until_a_reset(changed, jit):
    options = {"sigma_rel": 0.125, "update_every": 1}
    first, second = oe.power_ema(**options), oe.power_ema(**options | changed)
    state = train(second, 1.0, [1.0] * 2, train(first, 1.0, [1.0] * 2)[1], jit)[1]
    options |= changed
    assert state.ema_profile == options | {"sigma_rel": -options["sigma_rel"]}
    assert train(first, 1.0, [1.0], state, jit)[1].ema_profile["sigma_rel"] == -0.125
    assert oe.reset_ema(state, 1.0).ema_profile == options


def test_a_classic_update_marks_a_power_profile():
    with pytest.warns(UserWarning, match="power_ema"):
        state = oe.update_ema(oe.ema(), oe.power_ema(0.125).init(1.0), 1.0)
    assert state.ema_profile["sigma_rel"] == -0.125


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.contrib.schedule_free(tx, 0.1),
        optax.contrib.mechanize,
        lambda tx: optax.lookahead(tx, 2, 0.5),
    ],
)
def test_reading_an_average_inside_a_wrapper_that_changes_the_updates_is_an_error(wrap):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        state = wrap(optax.chain(optax.sgd(0.1), oe.ema())).init(
            optax.LookaheadParams.init_synced(jnp.ones(2))
        )
    with pytest.raises(ValueError, match="inside lookahead, schedule_free, mechanize"):
        oe.ema_params(state)


@pytest.mark.parametrize("options", [{}, {"compensated": True}, {"state_dtype": "bfloat16"}])
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_one_bad_value_does_not_end_an_average(options, bad):
    history = averages(oe.ema(0.5, **options), 0.0, [2, bad, 3, 5]).astype(float)
    np.testing.assert_array_equal(history, [1, bad, 3, 4])


def test_a_decay_of_one_keeps_even_a_bad_value():
    assert averages(oe.ema(1.0), np.inf, [3])[0] == np.inf


def test_the_decay_reported_is_the_one_applied():
    history = states(oe.ema(0.9, debias=True), 0.0, jnp.ones(2))
    np.testing.assert_allclose(history.ema_decay, [0, 0.09 / 0.19], rtol=1e-6)


@pytest.mark.parametrize("gradient", [1e-18, 3e-18, 1e-25])
@pytest.mark.parametrize("eps", [1e-30, 0])
def test_a_square_that_underflows_does_not_blow_the_step_up(gradient, eps):
    tx = oe.nadam(1e-3, eps=eps)
    advance = lambda state, grad: tx.update(grad, state)[::-1]  # noqa: E731
    assert np.all(abs(jax.lax.scan(advance, tx.init(1.0), jnp.full(3000, gradient))[1]) < 1e-2)


def test_a_key_named_value_is_named_in_errors_and_hides_no_sibling():
    state = oe.ema().init({"query": 1.0, "value": 1.0})
    with pytest.raises(ValueError, match="no leaf at 'value'"):
        oe.ema_params(state, {"query": 1.0})
    state = oe.ema().init({"query": 1.0, "value": None})
    with pytest.raises(ValueError, match="unexpected leaf at 'key'"):
        oe.update_ema(oe.ema(), state, {"query": 1.0, "key": jnp.ones(1), "value": 1.0})


def test_keys_that_read_alike_stay_apart():
    def tree(first, second):
        return collections.OrderedDict({1: {"w": first}, "1": {"w": second}})

    mask = collections.OrderedDict({1: True, "1": False})
    tx = optax.chain(oe.nadamw(1.0, weight_decay=0.5, mask=mask), oe.ema(0.5))
    params, state = train(tx, tree(4.0, 8.0), [tree(0.0, 0.0)])
    assert oe.ema_params(state, params) == tree(3, 8)
    assert_same_bits(oe.migrate(tx.init(params), state).opt_state, state)


@jax.tree_util.register_pytree_node_class
class Inspecting:
    def __init__(self, x):
        self.x, self.ndim = x, x.ndim

    def tree_flatten(self):
        return (self.x,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@pytest.mark.parametrize("per_leaf_count", [False, True])
def test_a_node_that_inspects_its_children(per_leaf_count):
    tx = optax.chain(oe.nadam(0.1, per_leaf_count=per_leaf_count), oe.ema(0.0))
    params, state = train(tx, Inspecting(jnp.ones(2)), [Inspecting(jnp.ones(2))])
    state = oe.migrate(tx.init(params), state).opt_state
    np.testing.assert_allclose(oe.ema_params(state, params).x, 0.89435482)


def test_a_flattened_average_is_not_read_in_another_order():
    tx, numbers = optax.flatten(oe.ema()), {i: jnp.float32(i) for i in range(12)}
    texts = {str(key): value for key, value in numbers.items()}
    read = functools.partial(oe.ema_params, tx.init(numbers))
    for params in (texts, optax.tree.zeros_like(texts)):
        with pytest.raises(ValueError, match="one way as text and another as numbers"):
            read(params)
    with pytest.raises(ValueError, match="one way as text.*ravel_pytree"):
        jax.eval_shape(read, texts)
    with pytest.raises(ValueError, match="one way as text.*ravel_pytree"):
        oe.reset_ema(tx.init(numbers), texts)
    assert read(numbers) == numbers
    vector = ravel_pytree(texts)[0]  # The remedy.
    assert (
        oe.ema_params(oe.reset_ema(tx.init(optax.tree.zeros_like(texts)), vector), texts) == texts
    )
    assert oe.ema_params(tx.init(texts), texts) == texts
