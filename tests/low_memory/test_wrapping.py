"""What `low_memory` narrows, what it leaves alone, and what it refuses."""

import functools
import inspect
import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from benchmarks import transformer
from optax_ema._low_memory import moments
from optax_ema._state import classes
from tests.helpers import (
    assert_same_bits,
    bytes_of,
    gradients,
    in_a_stack,
    is_coded,
    random_like,
    relative_error,
    train,
)

PARAMS = random_like({"kernel": jnp.ones((8, 64)), "bias": jnp.ones(64)}, 0)
GRADS = gradients(PARAMS, 3)
ADAM = optax.adam(0.1)


def formats(state):
    """The dtype in which each field holds the kernel, or all the parameters as one."""
    found = {}
    for path, x in jax.tree.leaves_with_path(state, is_leaf=is_coded):
        if math.prod(x.shape) >= PARAMS["kernel"].size:
            field = [key.name for key in path if hasattr(key, "name")][-1]
            found[field] = str((x.codes if is_coded(x) else x).dtype)
    return found


# One for each kind of state that is handled in a way of its own.
EACH_KIND = ("adafactor", "adamw", "lbfgs", "momo_adam", "muon", "noisy_sgd", "sm3", "sophia")


def optimizers():
    """All that Optax exports. Those that need more than a gradient get the loss too."""
    for module in (optax, optax.contrib):
        for name, make in sorted(vars(module).items()):
            arguments = inspect.signature(make).parameters if inspect.isfunction(make) else {}
            if "learning_rate" in arguments and not name.startswith(("scale_by", "schedule_free")):
                keyed = {"key": 0} if "key" in arguments else {}
                required = {k for k, x in arguments.items() if x.default is x.empty}
                if required <= {"learning_rate", *keyed}:
                    marks = [pytest.mark.full] * (name not in EACH_KIND)
                    made = functools.partial(make, learning_rate=0.01, **keyed)
                    yield pytest.param(made, id=name, marks=marks)
    wrappers = {
        "schedule_free": lambda: optax.contrib.schedule_free_adamw(0.01),
        "mechanize": lambda: optax.contrib.mechanize(ADAM),
        "cocob": lambda: optax.contrib.cocob(),
        "polyak_sgd": lambda: optax.polyak_sgd(),
        "sam": lambda: optax.GradientTransformation(*optax.contrib.sam(ADAM, optax.sgd(0.01))),
    }
    yield from (pytest.param(make, id=name) for name, make in wrappers.items())


@pytest.mark.extras
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Optax's, of its own defaults.
@pytest.mark.parametrize("make", list(optimizers()))
def test_in_float32_it_gives_the_optimizers_own_updates(make):
    def loss(params):
        return sum(jnp.sum(x**4) for x in jax.tree.leaves(params))

    def run(tx):
        @jax.jit
        def step(params, state):
            value, grad = jax.value_and_grad(loss)(params)
            extra = {"value": value, "grad": grad, "value_fn": loss} if is_search else {}
            extra = extra or {"value": value, "obj_fn": loss}
            updates, state = tx.update(grad, state, params, **extra)
            return updates, optax.apply_updates(params, updates), state

        updates, params, state = [], PARAMS, tx.init(PARAMS)
        for _ in range(3):
            update, params, state = step(params, state)
            updates.append(update)
        return updates, state

    tx = optax.with_extra_args_support(make())
    is_search = "Linesearch" in str(jax.tree.structure(jax.eval_shape(tx.init, PARAMS)))
    updates, state = run(oe.low_memory(tx, "float32"))
    assert_same_bits((updates, state.inner_state), run(tx))


BOTH = {"mu": "int8", "nu": "uint8"}
NARROWED = {
    "adamw": (lambda: optax.adamw(0.1), BOTH),
    "nadam": (lambda: oe.nadam(0.1), BOTH),
    "nadam per leaf": (lambda: oe.nadam(0.1, per_leaf_count=True), BOTH),
    "lion": (lambda: optax.lion(0.1), {"mu": "int8"}),
    "momentum": (lambda: optax.sgd(0.1, 0.9), {"trace": "int8"}),
    "rmsprop": (lambda: optax.rmsprop(0.1), {"nu": "uint8"}),
    "rmsprop with a count": (lambda: optax.rmsprop(0.1, bias_correction=True), {"nu": "uint8"}),
    "muon": (lambda: optax.contrib.muon(0.1), {"mu": "int8"}),
    "centred": (
        lambda: optax.rmsprop(0.1, centered=True, momentum=0.9),
        {"mu": "float32", "nu": "float32", "trace": "int8"},
    ),
    "schedule_free": (
        lambda: optax.contrib.schedule_free_adamw(0.1),
        {"z": "float32", "nu": "uint8"},
    ),
    "deep": (
        lambda: optax.MultiSteps(
            optax.inject_hyperparams(
                lambda rate: optax.partition(
                    {"a": optax.masked(optax.adam(rate), oe.weight_decay_mask), "b": ADAM},
                    {"kernel": "a", "bias": "b"},
                )
            )(0.1),
            1,
        ),
        BOTH | {"acc_grads": "float32"},
    ),
    "flatten": (lambda: optax.flatten(ADAM), {"mu": "bfloat16", "nu": "bfloat16"}),
}


@pytest.mark.extras
@pytest.mark.parametrize("name", NARROWED)
def test_it_narrows_these_fields_and_takes_nearly_the_same_steps(name):
    make, expected = NARROWED[name]
    tx = oe.low_memory(make(), "int8")
    params, state = train(tx, PARAMS, GRADS, jit=True)
    assert formats(tx.init(PARAMS)) == formats(state) == expected
    moved = (x["kernel"] - PARAMS["kernel"] for x in (params, train(make(), PARAMS, GRADS)[0]))
    assert relative_error(*moved) < (0.15 if name == "lion" else 0.05)  # A sign may flip.


def test_each_narrowed_class_has_its_signs_in_the_table():
    for name in moments._SUPPORTED_CLASSES:
        signs = {
            f: moments.IS_SIGNED_BY_ROLE.get(role)
            for f, role in classes.ROLES_BY_CLASS[name].items()
        }
        found = {field: sign for field, sign in signs.items() if sign is not None}
        assert {} != found.items() <= {"mu": True, "trace": True, "nu": False}.items()


@pytest.mark.extras
@pytest.mark.parametrize(
    ("name", "state_dtype", "expected"),
    [
        ("adamw", "bfloat16", 8.0),
        ("adamw", "int8", 6.05),
        ("lion", "int8", 5.05),
        ("muon", "int8", 5.05),
    ],
)
@pytest.mark.parametrize("shapes", [transformer.shapes(768, 12, 50_257), transformer.smollm2(30)])
def test_the_bytes_held_for_a_transformer(name, state_dtype, expected, shapes):
    params = {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in shapes.items()}
    average = oe.ema(state_dtype="bfloat16")
    state = optax.chain(oe.low_memory(NARROWED[name][0](), state_dtype), average).init(params)
    held = bytes_of((params, state)) / sum(map(math.prod, shapes.values()))
    assert expected - 0.05 <= round(held, 3) <= expected


def test_the_optimizer_sees_float32_and_its_extra_arguments():
    seen = []

    def update(updates, state, params, *, factor):
        seen.extend(jax.tree.leaves((updates, state.trace, params)))
        return jax.tree.map(lambda x: factor * x, updates), state

    spy = optax.GradientTransformationExtraArgs(optax.trace(0.9).init, update)
    halves = optax.tree.cast(PARAMS, jnp.bfloat16)
    for inner in (spy, optax.MultiSteps(spy, 1)):
        tx = oe.low_memory(inner, "int8")
        updates, _ = tx.update(halves, tx.init(halves), halves, factor=2.0)
        assert_same_bits(updates, jax.tree.map(lambda x: 2 * x, halves))
    assert {str(x.dtype) for x in seen} == {"float32"}


@pytest.mark.extras
def test_gradients_may_have_an_axis_of_examples():
    tx = optax.contrib.dpsgd(0.1, 1.0, 0.0, jax.random.key(0), momentum=0.9)
    halves, narrow = optax.tree.cast(PARAMS, jnp.bfloat16), oe.low_memory(tx, "int8")
    actual = narrow.update(in_a_stack([halves] * 3), narrow.init(halves), halves)[0]
    expected = tx.update(in_a_stack([PARAMS] * 3), tx.init(PARAMS), PARAMS)[0]
    assert actual["kernel"].dtype == jnp.bfloat16
    assert relative_error(actual["kernel"], expected["kernel"]) < 0.01


def test_lookaheads_updates_take_the_dtype_of_its_parameters():
    halves = optax.tree.cast(PARAMS, jnp.bfloat16)
    tx, params = oe.low_memory(optax.lookahead(ADAM, 2, 0.5)), optax.LookaheadParams(halves, halves)
    updates, _ = tx.update(halves, tx.init(params), params)
    assert {str(x.dtype) for x in jax.tree.leaves(updates)} == {"bfloat16"}


@pytest.mark.parametrize(
    "mask", [{"kernel": False, "bias": True}, lambda p: {"kernel": False, "bias": True}]
)
def test_where_the_mask_is_false_the_moments_stay_float32(mask):
    params, state = train(oe.low_memory(ADAM, "int8", mask=mask), PARAMS, GRADS)
    assert formats(state) == {"mu": "float32", "nu": "float32"}
    assert optax.tree.get(state, "nu")["bias"].dtype == jnp.bfloat16
    assert_same_bits(params["kernel"], train(ADAM, PARAMS, GRADS)[0]["kernel"])


def test_small_and_complex_leaves():
    params = {"small": jnp.ones((63, 63)), "complex": jnp.ones((64, 64), jnp.complex64)}
    state = train(oe.low_memory(ADAM, "int8"), params, [params])[1]
    assert jax.tree.map(lambda x: str(x.dtype), optax.tree.get(state, "mu")) == {
        "small": "bfloat16",
        "complex": "complex64",
    }
    assert optax.tree.get(state, "count") == 1


class Own(NamedTuple):
    m: optax.Updates
    other: optax.Updates


OWN = optax.GradientTransformation(lambda p: Own(p, p), lambda g, s, p: (s.m, Own(g, g)))


@pytest.mark.extras
def test_fields_adds_others_by_name():
    fields = {"m": "signed", "v": "signed", "n": "nonnegative"}
    params, state = train(oe.low_memory(optax.adan(0.1), "int8", fields=fields), PARAMS, GRADS)
    assert formats(state) == {"m": "int8", "v": "int8", "n": "uint8", "g": "float32"}
    expected = train(optax.adan(0.1), PARAMS, GRADS)[0]
    assert relative_error(*(x["kernel"] - PARAMS["kernel"] for x in (params, expected))) < 0.05


def test_fields_names_no_parameter_and_a_field_keeps_its_first_values():
    params = {"m": PARAMS["kernel"]}
    tx = oe.low_memory(OWN, "int8", fields={"m": "signed"})
    assert formats(tx.init(params)) == {"m": "int8", "other": "float32"}
    first = tx.update(params, tx.init(params))[0]
    np.testing.assert_allclose(first["m"], params["m"], rtol=1 / 16, atol=1e-4)


def test_a_wrong_sign_gives_nan_and_no_wrong_number():
    tx = oe.low_memory(OWN, "int8", fields={"m": "nonnegative"})
    first = tx.update(PARAMS, tx.init(PARAMS))[0]
    np.testing.assert_array_equal(np.isnan(first["kernel"]), PARAMS["kernel"] < 0)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (
            OWN,
            "arrays of Own, such as 'm/bias'. To store them in low precision, name each in fields",
        ),
        (optax.flatten(OWN), "name each in fields"),
        (optax.adagrad(0.1), "'0/sum_of_squares/bias'. To store them in low precision"),
        (optax.amsgrad(0.1), "ScaleByAmsgradState.* do not name them in fields"),
        (optax.rmsprop(0.1, centered=True), "do not name them in fields"),
    ],
)
def test_it_warns_if_it_saves_nothing(tx, message):
    with pytest.warns(UserWarning, match=message):
        state = oe.low_memory(tx).init(PARAMS)
    assert set(formats(state).values()) == {"float32"}
    oe.low_memory(tx, "float32").init(PARAMS)


@pytest.mark.parametrize(
    "tx", [optax.sgd(0.1), optax.adafactor(0.1), optax.MultiSteps(optax.sgd(0.1), 2)]
)
def test_it_is_silent_where_there_is_no_moment_to_narrow(tx):
    assert_same_bits(oe.low_memory(tx, "int8").init(PARAMS).inner_state, tx.init(PARAMS))


AFTER = re.escape("Put it after: optax.chain(low_memory(optimizer), ema())")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *[
            (lambda dtype=dtype: oe.low_memory(ADAM, dtype), 'Pass "float32", "bfloat16" or "int8"')
            for dtype in ("float16", "int4", "uint8", "8bit", None, 8)
        ],
        (lambda: oe.low_memory(ADAM, jnp.zeros(())), "static_args"),
        (lambda: oe.low_memory(optax.adam), "not a transformation. Pass one"),
        (lambda: oe.low_memory(ADAM, fields=["m"]), "gives no signs. Map each name"),
        (lambda: oe.low_memory(ADAM, fields={"m": "positive"}), "'positive'. Map each name"),
        (lambda: oe.low_memory(ADAM, fields={"m": "signed"}), r"\['m'\].* from \['count', 'mu', "),
        (lambda: oe.low_memory(ADAM, fields={"kernel": "signed"}), "Choose from"),
        (lambda: oe.low_memory(ADAM, mask=True), "Pass a tree of bools"),
        (lambda: oe.low_memory(ADAM, mask={"kernel": True}), "no entry for .*'bias'"),
        (lambda: oe.low_memory(optax.flatten(ADAM), mask=oe.weight_decay_mask), "Leave mask out"),
        (lambda: oe.low_memory(optax.chain(ADAM, oe.ema())), f"a weight average, .*{AFTER}"),
        (lambda: oe.low_memory(optax.MultiSteps(oe.power_ema(), 2), "float32"), AFTER),
        (
            lambda: oe.low_memory(optax.chain(ADAM, oe.stochastic_rounding())),
            f"rounding, .*{AFTER}",
        ),
        (lambda: oe.low_memory(oe.low_memory(ADAM)), "Keep only one"),
        (lambda: oe.low_memory(oe.nadam(state_dtype="bfloat16")), "give it to low_memory alone"),
        (lambda: oe.nadam(state_dtype="int8"), r'low_memory\(optimizer, "int8"\)'),
        (lambda: oe.ema(state_dtype="int8"), 'Pass None, "bfloat16"'),
    ],
)
def test_an_error_names_the_remedy(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make().init(PARAMS)


@pytest.mark.parametrize("state_dtype", [jnp.int8, np.dtype("int8")])
def test_a_dtype_serves_as_its_name_does(state_dtype):
    assert formats(oe.low_memory(ADAM, state_dtype).init(PARAMS)) == BOTH


@pytest.mark.parametrize("made", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("asked", ["float32", "bfloat16", "int8"])
def test_a_state_of_another_format_stays_so_with_a_warning(made, asked):
    own, other = (oe.low_memory(ADAM, dtype) for dtype in (made, asked))
    expected = train(own, PARAMS, GRADS[:1])
    if made != asked:
        with pytest.warns(UserWarning, match=f"keeps that format, .* state_dtype={asked}.*migrate"):
            assert_same_bits(train(other, PARAMS, GRADS[:1], own.init(PARAMS)), expected)
    with pytest.raises(ValueError, match="not one of low_memory.*migrate"):
        other.update(PARAMS, ADAM.init(PARAMS))


@pytest.mark.parametrize("name", PARAMS)
def test_nothing_broadcasts_under_any_label(name):
    tx = oe.low_memory(optax.partition(dict.fromkeys(PARAMS, ADAM), {k: k for k in PARAMS}), "int8")
    with pytest.raises(ValueError, match=rf"updates has shape \(\) at '{name}'"):
        tx.update(PARAMS | {name: 1.0}, tx.init(PARAMS))


def test_it_goes_inside_optaxs_wrappers():
    def chain(rate):
        return optax.MultiSteps(
            oe.low_memory(optax.adam(rate), "int8"), 1
        ).gradient_transformation()

    actual = train(optax.inject_hyperparams(chain)(0.1), PARAMS, GRADS, jit=True)[0]
    expected = train(oe.low_memory(ADAM, "int8"), PARAMS, GRADS, jit=True)[0]
    assert relative_error(actual["kernel"], expected["kernel"]) < 1e-3


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.versions
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_init_needs_no_room_for_a_float32_leaf(state_dtype):
    params = [jnp.ones((512, 256 + i), jnp.bfloat16) for i in range(4)]
    compiled = jax.jit(oe.low_memory(optax.yogi(0.1), state_dtype).init).lower(params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < params[0].nbytes


def test_an_eager_init_makes_no_float32_array():
    def init(params):
        assert all(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(params))
        return ADAM.init(params)

    state = oe.low_memory(optax.GradientTransformation(init, ADAM.update), "int8").init(PARAMS)
    assert formats(state) == BOTH
