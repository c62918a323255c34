"""Checkpoints of a narrow state, and the functions that work on one from outside the step."""

import functools
import itertools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from tests.helpers import (
    DATA,
    SAVED,
    assert_same_bits,
    decoded,
    gradients,
    in_a_stack,
    is_coded,
    numbers,
    random_like,
    read_sample,
    restored,
    through_orbax,
    train,
)

PARAMS = random_like({"kernel": jnp.ones((4, 64)), "bias": jnp.ones(64)}, 0)
FORMATS = {None: 0, "float32": 0, "bfloat16": 2.0**-8, "int8": 2.0**-4}  # With their worst errors.


def chain(state_dtype, **options):
    adam = optax.adamw(optax.linear_schedule(0.1, 0, 10))
    return optax.chain(
        oe.low_memory(adam, state_dtype, **options) if state_dtype else adam, oe.ema(0.5)
    )


@functools.cache
def trained(state_dtype):
    return train(chain(state_dtype), PARAMS, gradients(PARAMS, 2), jit=True)[1]


def moments(state):
    return [optax.tree.get(state, name) for name in ("mu", "nu")]


def assert_within(actual, expected, error):
    for a, b in zip(numbers(actual), numbers(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=error, atol=error * abs(b).max() * 2.0**-11)


@pytest.mark.each_once
@pytest.mark.parametrize(
    "form", ["live", "flax", pytest.param("orbax", marks=pytest.mark.extras), "jit"]
)
@pytest.mark.parametrize(("old", "new"), list(itertools.product(FORMATS, repeat=2)))
def test_migrate_goes_between_any_two_formats(old, new, form, tmp_path):
    fresh = chain(new).init(PARAMS)
    if form == "jit":
        state = jax.jit(lambda a, b: oe.migrate(a, b).opt_state)(fresh, trained(old))
    else:
        state, started, dropped = oe.migrate(fresh, SAVED[form](tmp_path, trained(old)))
        assert started == ("storage_count",) * bool(new and not old)
        assert dropped == ("storage_count",) * bool(old and not new)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, fresh)
    assert_within(
        moments(state), moments(trained(old)), FORMATS[new] * (FORMATS[new] > FORMATS[old])
    )
    assert [x for _, x in optax.tree.get_all_with_path(state, "count")] == [2, 2]
    if old == new:
        assert_same_bits(state, trained(old))


def test_a_changed_mask_moves_only_its_own_leaves():
    fresh = chain("int8", mask={"kernel": True, "bias": False}).init(PARAMS)
    mu, old = (moments(x)[0] for x in (oe.migrate(fresh, trained("int8"))[0], trained("int8")))
    assert_same_bits(mu, old | {"bias": old["bias"].astype(jnp.float32)})


@pytest.mark.parametrize(("old", "new"), [("int8", "int8"), (None, "int8"), ("int8", None)])
def test_layers_are_stacked_and_taken_apart_as_numbers(old, new):
    layers = {"layers": [random_like(PARAMS, seed) for seed in range(3)]}
    stack = {"layers": in_a_stack(layers["layers"])}

    def stacked(moment):
        return {"layers": in_a_stack(jax.tree.map(decoded, moment["layers"], is_leaf=is_coded))}

    error = FORMATS[new] * (old is None)
    for before, after in ((layers, stack), (stack, layers)):
        state = train(chain(old), before, [before])[1]
        moved = oe.migrate(chain(new).init(after), state, stacked={"layers": 0}).opt_state
        pair = [moments(moved), moments(state)]
        pair[before is layers] = list(map(stacked, pair[before is layers]))
        # A stack of biases is a matrix, so it is in 8 bits where its layers are in 16.
        for name, allowed in (("kernel", error), ("bias", FORMATS[new])):
            assert_within(*([x["layers"][name] for x in side] for side in pair), allowed)


@pytest.mark.parametrize("rows", [6, 3, 128])
def test_a_resized_leaf_keeps_its_leading_block(rows):
    params = PARAMS | {"kernel": jnp.ones((rows, 64 if rows < 64 else 8))}  # Its rows turn.
    fresh, old = chain("int8").init(params), trained("int8")
    state, started, _ = oe.migrate(fresh, old, resize="kernel")
    assert ("mu/kernel" in started) == (rows > 4)
    for new, before in zip(moments(state), moments(old), strict=True):
        expected = np.zeros(params["kernel"].shape)
        expected[:4] = decoded(before["kernel"])[:rows, : expected.shape[1]]
        np.testing.assert_array_equal(decoded(new["kernel"]), expected)


def test_a_renamed_leaf_is_carried_and_others_are_listed_by_their_own_paths():
    params = {"w": PARAMS["kernel"], "head": PARAMS["kernel"]}
    old = optax.tree.set(trained("int8"), count=jnp.int32(0))  # Or the new head is refused.
    state, started, dropped = oe.migrate(chain("int8").init(params), old, rename={"kernel": "w"})
    assert started == ("ema_params/head", "mu/head", "nu/head")
    assert dropped == ("ema_params/bias", "mu/bias", "nu/bias")
    assert_same_bits(moments(state)[1]["w"], moments(trained("int8"))[1]["kernel"])


@pytest.mark.parametrize("form", ["live", "flax"])
def test_it_moves_from_inside_a_partition_to_around_it(form):
    adam, labels = optax.adam(0.1), {"kernel": "a", "bias": "b"}
    inside = optax.partition(dict.fromkeys("ab", oe.low_memory(adam, "int8")), labels)
    around = oe.low_memory(optax.partition(dict.fromkeys("ab", adam), labels), "int8")
    old = SAVED[form](None, train(inside, PARAMS, [PARAMS])[1])
    state, started, dropped = oe.migrate(around.init(PARAMS), old)
    assert started == dropped == ()
    assert_same_bits(state, train(around, PARAMS, [PARAMS])[1])


def test_a_template_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match="no values"):
        oe.migrate(chain("int8").init(jax.eval_shape(lambda: PARAMS)), trained("int8"))


def test_parameters_that_are_named_like_the_node_are_two_leaves():
    params = {"codes": PARAMS["kernel"], "top": PARAMS["kernel"]}
    state = train(chain("int8"), params, [params])[1]
    saved = SAVED["flax"](None, state)
    assert_same_bits(oe.migrate(chain("int8").init(params), saved).opt_state, state)


def test_an_average_before_it_is_named():
    state = optax.chain(oe.ema(), oe.low_memory(optax.lion(0.1), "int8")).init(PARAMS)
    with pytest.raises(ValueError, match="The EMA comes before the optimizer"):
        oe.ema_params(state)


@pytest.mark.extras
def test_posthoc_finds_the_average_and_the_weights_and_refuses_codes(tmp_path):
    state = trained("int8")
    through_orbax(tmp_path, {"params": PARAMS, "opt_state": state})
    path = tmp_path / "checkpoint"
    assert_same_bits(oe.posthoc.read_average(path), state[1].ema_params)
    assert_same_bits(oe.posthoc.merge([path], item="params").params, PARAMS)
    for item in ("opt_state", "opt_state/0/inner_state/0/mu/kernel"):
        with pytest.raises(ValueError, match="codes are not the moments' values.*migrate"):
            oe.posthoc.merge([path], item=item)


def stored_run():
    """The run in data/low_memory_v1, .msgpack and .pickle, which were saved after one step.

    Its gradients are -2**(i/8) for i up to 63, along each leaf's row.
    """
    row = -(2 ** (np.arange(64, dtype=np.float32) / 8))
    grads = {"wide": np.tile(row, (2, 1)), "tall": np.tile(row[:, None], 2), "vector": row}
    adam = optax.scale_by_adam(0.5, 0.75)
    return {dtype: oe.low_memory(adam, dtype) for dtype in FORMATS if dtype}, grads


@pytest.mark.versions
@pytest.mark.parametrize("library", ["orbax", "flax", "pickle", "no template"])
def test_the_stored_checkpoint_opens_and_continues(library):
    sides, grads = stored_run()
    fresh = {dtype: tx.init(grads) for dtype, tx in sides.items()}
    if library == "no template":
        states = oe.migrate(fresh, restored(DATA / "low_memory_v1")).opt_state
    else:
        states = read_sample(library, "low_memory_v1", fresh)
    assert jax.tree.structure(states) == jax.tree.structure(fresh)
    for dtype, tx in sides.items():
        error = 2 * FORMATS[dtype] + 1e-6
        expected = [jax.tree.map(f, grads) for f in (lambda g: g / 2, lambda g: g * g / 4)]
        assert_within(moments(states[dtype]), expected, error)
        updates, state = tx.update(grads, states[dtype])
        assert_within(updates, optax.tree.full_like(grads, -1), error)
        assert (state.storage_count, state.inner_state.count) == (2, 2)


def test_a_pickle_names_only_the_module_that_is_kept_for_it():
    data = pickle.dumps(oe.low_memory(optax.adam(0.1), "int8").init(PARAMS))
    assert set(re.findall(rb"optax_ema[a-z_.\d]+", data)) == {b"optax_ema._low_memory"}
