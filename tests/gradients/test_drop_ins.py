"""`clip_by_global_norm` and `apply_if_finite`, beside Optax's."""

import chex
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from tests.helpers import (
    assert_same_bits,
    cpu_mesh,
    gradients,
    random_like,
    refused,
    step,
    through_flax,
    through_orbax,
    train,
)
from tests.lower_bounds import OLD_JAX

PARAMS = random_like({"kernel": np.ones((4, 64), np.float32), "bias": np.ones(4, np.float32)}, 0)


def spoiled(grads, value):
    return grads | {"bias": grads["bias"].at[1].set(value)}


def with_bad_steps(params, bad):
    """Gradients for each step. `bad` has the value to put into each, or 0."""
    return [spoiled(*pair) for pair in zip(gradients(params, len(bad)), bad, strict=True)]


def norm(tree):
    return np.sqrt(sum(np.sum(np.float64(leaf) ** 2) for leaf in jax.tree.leaves(tree)))


def chain_of(library):
    inner = optax.chain(library.clip_by_global_norm(1.0), oe.nadamw(0.1), oe.ema(0.9))
    return library.apply_if_finite(inner, 2)


@pytest.mark.versions
@pytest.mark.parametrize("max_norm", [0.0, 1.0, 100.0, np.inf])
def test_clipping_gives_optaxs_bits_in_float32(max_norm):
    ours, theirs = oe.clip_by_global_norm(max_norm), optax.clip_by_global_norm(max_norm)
    assert_same_bits(*(tx.update(PARAMS, tx.init(PARAMS)) for tx in (ours, theirs)))


@pytest.mark.parametrize(("dtype", "scale"), [(jnp.bfloat16, 1), (jnp.float16, 100)])
def test_half_precision_gradients_are_clipped_to_the_right_norm(dtype, scale):
    rows = scale * np.random.default_rng(0).normal(size=(272, 64))
    grads = list(rows.astype(dtype))
    updates, _ = oe.clip_by_global_norm(1.0).update(grads, optax.EmptyState())
    assert {update.dtype for update in updates} == {np.dtype(dtype)}
    assert norm(updates) == pytest.approx(1, rel=1e-3)


def test_small_half_precision_gradients_pass_unchanged():
    grads = optax.tree.cast(PARAMS, jnp.bfloat16)
    assert_same_bits(oe.clip_by_global_norm(100).update(grads, optax.EmptyState())[0], grads)


def test_clipping_odd_leaves():
    grads = {"z": jnp.complex64(3j), "python": 4.0, "half": jnp.bfloat16(12), "count": jnp.int32(9)}
    grads |= {"none": None, "empty": jnp.ones(0)}
    updates, _ = oe.clip_by_global_norm(6.5).update(grads, optax.EmptyState(), value=1.0)
    chex.assert_trees_all_close(updates, grads | {"z": 1.5j, "python": 2.0, "half": 6.0})
    assert oe.clip_by_global_norm(1).update({}, optax.EmptyState())[0] == {}


@pytest.mark.versions
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    "bad", [[np.nan, 0, np.inf, -np.inf, 0], [0, np.nan, np.nan], [0, np.nan, np.nan, np.nan]]
)
@pytest.mark.usefixtures("each_platform")
def test_skipping_gives_optaxs_results_and_gives_up_when_it_does(bad, jit):
    grads = with_bad_steps(PARAMS, bad)
    actual, expected = (train(chain_of(library), PARAMS, grads, jit=jit) for library in (oe, optax))
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=1e-6, atol=1e-7)
    assert np.isnan(actual[0]["kernel"]).all() == (bad.count(np.nan) == 3)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.usefixtures("each_platform")
def test_a_skipped_step_changes_no_bit_of_the_six_byte_chain():
    params = optax.tree.cast(PARAMS, jnp.bfloat16)
    inner = optax.chain(oe.low_memory(optax.adamw(0.1), "int8"), oe.ema(state_dtype="bfloat16"))
    tx = oe.apply_if_finite(optax.chain(oe.clip_by_global_norm(1.0), inner), np.inf)
    first, second, third = with_bad_steps(params, [0, np.nan, 0])
    new, state = train(tx, params, [second, first, second, third], jit=True)
    expected, expected_state = train(tx, params, [first, third], jit=True)
    assert_same_bits((new, state.inner_state), (expected, expected_state.inner_state))
    assert state.total_notfinite == 2
    assert oe.ema_metrics(state, new)["count"] == 2


@pytest.mark.parametrize("through", [through_orbax, through_flax])
@pytest.mark.parametrize(("writer", "reader"), [(oe, optax), (optax, oe)])
def test_a_checkpoint_of_either_resumes_in_the_other(writer, reader, through, tmp_path):
    grads = with_bad_steps(PARAMS, [0, np.nan, np.nan, 0])
    params, state = train(chain_of(writer), PARAMS, grads[:2], jit=True)
    state = through(tmp_path, state, chain_of(reader).init(PARAMS))
    resumed = train(chain_of(reader), params, grads[2:], state, jit=True)
    unbroken = train(chain_of(optax), PARAMS, grads, jit=True)
    chex.assert_trees_all_close(resumed, unbroken, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("jit", "other_element"), [(False, 0), (True, 3)])
@pytest.mark.usefixtures("as_on_an_accelerator")
def test_the_inner_transformation_gets_no_nan_and_the_extra_arguments(jit, other_element):
    seen = []

    def update(updates, state, params=None, *, value):
        jax.debug.callback(lambda *arguments: seen.extend(arguments), updates, value)
        return updates, state

    tx = oe.apply_if_finite(optax.GradientTransformationExtraArgs(lambda _: (), update), 1)
    run = jax.jit(tx.update) if jit else tx.update
    run(jnp.array([np.nan, 3]), tx.init(jnp.ones(2)), value=7)
    jax.effects_barrier()
    assert [array.tolist() for array in seen] == [[0, other_element], 7]


@pytest.mark.versions
@pytest.mark.usefixtures("each_platform")
def test_the_derivative_through_a_skipped_step_is_that_without_it():
    @jax.jit
    @jax.grad
    def derivative(rate, grads):
        tx = oe.apply_if_finite(optax.chain(oe.nadam(rate), oe.ema(0.5)), 5)
        # These gradients depend on the parameters, as real ones do.
        params, state = jnp.ones(2), tx.init(jnp.ones(2))
        for grad in grads:
            params, state = step(tx, params, state, grad + params)
        return (params**2).sum()

    good, bad = [1.0, 2.0], [np.nan, 3e38]
    expected = derivative(0.1, jnp.array([good, good]))
    chex.assert_tree_all_finite(expected)
    chex.assert_trees_all_close(derivative(0.1, jnp.array([good, bad, good])), expected, rtol=1e-5)


@pytest.mark.usefixtures("each_platform")
def test_under_vmap_each_run_skips_its_own_steps():
    def run(max_norm, limit, grad):
        tx = oe.apply_if_finite(
            optax.chain(oe.clip_by_global_norm(max_norm), optax.sgd(1.0)), limit
        )
        return train(tx, jnp.float32(0), [grad])[0]

    results = jax.vmap(run)(jnp.arange(3.0), jnp.array([1, 0, 1]), jnp.array([np.nan, np.nan, 5]))
    np.testing.assert_array_equal(results, [0, np.nan, -2])


@pytest.mark.usefixtures("each_platform")
def test_skipping_odd_leaves():
    params = {"z": jnp.complex64(1j), "python": 1.0, "count": jnp.int32(9), "none": None}
    grads = params | {"count": jnp.int32(0)}
    tx = chain_of(oe)
    new, state = train(tx, params, [grads | {"z": jnp.complex64(np.nan)}], jit=True)
    chex.assert_trees_all_equal((new, state.inner_state), (params, tx.init(params).inner_state))
    assert train(tx, {}, [{}])[0] == {}


@pytest.mark.usefixtures("on_the_cpu")
def test_the_counters_lie_on_the_mesh_and_a_template_gives_a_template():
    mesh = cpu_mesh()
    params = jax.device_put(PARAMS, NamedSharding(mesh, P("x")))
    assert chain_of(oe).init(params).last_finite.sharding == NamedSharding(mesh, P())
    template = chain_of(oe).init(jax.eval_shape(lambda: PARAMS))
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(template))


@pytest.mark.extras
@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.usefixtures("each_platform")
def test_a_state_that_is_sharded_otherwise_than_the_weights_stays_so(explicit):
    mesh = cpu_mesh(explicit=explicit)
    tx, grads = chain_of(oe), with_bad_steps(PARAMS, [0, np.nan])
    state = tx.init(jax.device_put(PARAMS, NamedSharding(mesh, P("x"))))
    params, sharded_grads = jax.device_put((PARAMS, grads), NamedSharding(mesh, P()))
    actual = train(tx, params, sharded_grads, state, jit=True)
    chex.assert_trees_all_close(jax.device_get(actual), train(tx, PARAMS, grads), rtol=1e-5)
    assert not actual[1].inner_state[2].ema_params["kernel"].is_fully_replicated


@pytest.mark.versions
@pytest.mark.extras
def test_an_offloaded_ema_is_fetched_only_inside_a_branch_and_never_selected():
    tx = oe.apply_if_finite(optax.chain(optax.sgd(1.0), oe.ema(0.5, offload=True)), 2)
    program = jax.make_jaxpr(tx.update)(PARAMS, tx.init(PARAMS), PARAMS).jaxpr
    users = set()
    for equation in program.eqns:
        if any(array.aval.memory_space == jax.memory.Space.Host for array in equation.invars):
            users.add(equation.primitive.name)
    assert users == {"cond"}

    grads = [optax.tree.full_like(PARAMS, value) for value in (np.nan, 2, np.inf)]
    params, state = train(tx, PARAMS, grads, jit=True)
    assert optax.tree.get(state, "ema_params")["bias"].sharding.memory_kind == "pinned_host"
    chex.assert_trees_all_close(params["bias"], PARAMS["bias"] - 2)
    chex.assert_trees_all_close(oe.ema_params(state)["bias"], PARAMS["bias"] - 1, rtol=1e-6)


@pytest.mark.usefixtures("as_on_an_accelerator")
def test_an_accelerators_program_has_no_branch():
    def program(library):
        tx = library.apply_if_finite(optax.sgd(0.1, momentum=0.9), 2)
        return str(jax.make_jaxpr(tx.update)(PARAMS, tx.init(PARAMS)))

    assert "cond[" in program(optax)
    assert "cond[" not in program(oe)


@pytest.mark.usefixtures("standard_promotion", "each_platform")
def test_updates_may_have_another_dtype_than_the_gradients():
    tx = oe.apply_if_finite(optax.add_decayed_weights(0.5), 2)
    updates, _ = jax.jit(tx.update)(jnp.bfloat16(1), tx.init(1.0), jnp.float32(3))
    assert (updates, updates.dtype) == (2.5, jnp.float32)


@pytest.mark.usefixtures("standard_promotion")
def test_a_run_moves_off_multi_steps_through_migrate():
    inner = optax.chain(optax.clip_by_global_norm(1.0), oe.nadamw(0.1), oe.ema(0.9))
    first, second = gradients(PARAMS, 2)
    params, old = train(optax.apply_if_finite(optax.MultiSteps(inner, 2), 2), PARAMS, [first] * 2)
    state = oe.migrate(chain_of(oe).init(params), old).opt_state
    resumed = train(chain_of(oe), params, [second], state)
    chex.assert_trees_all_close(resumed, train(chain_of(optax), PARAMS, [first, second]), rtol=1e-5)


@pytest.mark.usefixtures("standard_promotion")
def test_inside_multi_steps_a_nan_stays_in_the_sum_as_the_manual_says():
    tx = optax.MultiSteps(oe.apply_if_finite(optax.sgd(1.0), 100), 2)
    params, state = train(tx, jnp.float32(0), jnp.array([np.nan, 1, 1, 1]), jit=True)
    assert params == 0
    assert np.isnan(state.acc_grads)


def test_bad_arguments():
    with refused("max_norm=-1 is out of range"):
        oe.clip_by_global_norm(-1)
    with refused("max_consecutive_errors=-1 is out of range"):
        oe.apply_if_finite(oe.ema(), -1)
    with pytest.raises(TypeError, match="inner is .*not a transformation"):
        oe.apply_if_finite(oe.ema, 5)
    with pytest.raises(TypeError, match="wrong order"):
        chain_of(oe).update(PARAMS, PARAMS, chain_of(oe).init(PARAMS))


@pytest.mark.versions
def test_accumulating_says_which_jax_it_needs(monkeypatch):
    if not OLD_JAX:
        monkeypatch.setattr(jax, "__version_info__", (0, 9, 2))
    with pytest.raises(ImportError, match="needs JAX 0.10 or later.*MultiSteps"):
        oe.accumulated_value_and_grad(jnp.multiply)
