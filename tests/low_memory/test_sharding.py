"""On four simulated devices."""

import contextlib
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from tests.helpers import (
    COLLECTIVE,
    assert_same_bits,
    bytes_of,
    cpu_mesh,
    gradients,
    host_copies,
    is_coded,
    random_like,
    step,
    template_of,
    through_flax,
    through_orbax,
    train,
)

pytestmark = [pytest.mark.usefixtures("on_the_cpu"), pytest.mark.extras]

# A row of the head runs along its first axis.
SHAPES = {"kernel": (128, 192), "head": (64, 512)}
PARAMS = jax.device_get(random_like({k: jnp.ones(x, jnp.bfloat16) for k, x in SHAPES.items()}, 0))
GRADS = jax.device_get(gradients(PARAMS, 3))
ROWS, COLUMNS = P("x", None), P(None, "x")
each_format = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
each_mesh = pytest.mark.parametrize("explicit", [False, True], ids=["automatic", "explicit"])


def chain(state_dtype):
    # With these betas the products are exact, so it does not matter which of them XLA fuses.
    optimizer = oe.low_memory(optax.adamw(0.01, b1=0.5, b2=0.75), state_dtype)
    return optax.chain(optimizer, oe.stochastic_rounding(), oe.ema(state_dtype="bfloat16"))


@functools.cache
def on_one_device(state_dtype):
    return jax.device_get(train(chain(state_dtype), PARAMS, GRADS, jit=True))


def shard(tree, spec, explicit=False):
    return jax.device_put(tree, NamedSharding(cpu_mesh(explicit=explicit), spec))


def assert_a_quarter_on_each(state):
    assert all(len(x.devices()) == 4 for x in jax.tree.leaves(state))
    own = bytes_of([x.addressable_shards[0].data for x in jax.tree.leaves(state)])
    assert own / bytes_of(state) == pytest.approx(0.25, abs=0.01)


def assert_same_shardings(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)


@pytest.mark.each_once
@each_mesh
@pytest.mark.parametrize(
    ("state_dtype", "spec"),
    [
        ("bfloat16", COLUMNS),
        ("int8", ROWS),
        pytest.param("int8", COLUMNS, marks=pytest.mark.versions),
    ],
    ids=str,
)
def test_along_either_axis_nothing_is_gathered_and_the_bits_are_one_devices(
    state_dtype, spec, explicit
):
    tx, (params, *grads) = chain(state_dtype), shard([PARAMS, *GRADS], spec, explicit)
    state = tx.init(params)
    assert_a_quarter_on_each(state)
    assert_same_shardings(jax.jit(tx.init)(params), state)
    assert_same_shardings(tx.init(template_of(params)), state)

    chex.clear_trace_counter()
    jitted = jax.jit(chex.assert_max_traces(lambda *arguments: step(tx, *arguments), n=1))
    program = jitted.lower(params, state, params).compile().as_text()
    assert set(COLLECTIVE.findall(program)) == ({"all-reduce"} if state_dtype == "int8" else set())
    result = params, state
    for grad in grads:
        result = jitted(*result, grad)
    assert_same_shardings(result, (params, state))
    assert_same_bits(result, on_one_device(state_dtype))


def test_where_each_row_is_whole_there_is_no_collective():
    tx, params = chain("int8"), shard(PARAMS["kernel"], ROWS)
    program = jax.jit(functools.partial(step, tx)).lower(params, tx.init(params), params).compile()
    assert not COLLECTIVE.findall(program.as_text())


@pytest.mark.parametrize(
    "shape", [(1601, 192), pytest.param((50_257, 64), marks=pytest.mark.full), (64, 1601)], ids=str
)
def test_awkward_shapes_have_the_codes_of_one_device(shape):
    tx, grad = oe.low_memory(optax.adam(0.1), "int8"), random_like(jnp.ones(shape), 0)
    sharded = shard(grad, ROWS if shape[1] % 4 else COLUMNS)
    state = train(tx, sharded, [sharded] * 2, jit=True)[1]
    assert is_coded(optax.tree.get(state, "nu"))
    assert_same_bits(state, train(tx, grad, [grad] * 2, jit=True)[1])


@pytest.mark.each_once
@each_mesh
@each_format
def test_the_state_is_sharded_over_replicated_weights(state_dtype, explicit):
    tx, (params, *grads) = chain(state_dtype), shard([PARAMS, *GRADS], P(), explicit)
    result = start = params, tx.init(shard(PARAMS, COLUMNS, explicit))
    wanted = {} if explicit else {"out_shardings": jax.tree.map(lambda x: x.sharding, start)}
    jitted = jax.jit(functools.partial(step, tx), **wanted)
    with jax.set_mesh(cpu_mesh(explicit=True)) if explicit else contextlib.nullcontext():
        for grad in grads:
            result = jitted(*result, grad)
    assert_same_shardings(result, start)
    assert_a_quarter_on_each(result[1])
    assert_same_bits(result, on_one_device(state_dtype))


@pytest.mark.each_once
@each_format
@pytest.mark.parametrize("round_trip", [through_orbax, through_flax])
def test_a_run_resumes_on_another_mesh_in_as_many_bytes(state_dtype, round_trip, tmp_path):
    tx = chain(state_dtype)
    saved = train(tx, shard(PARAMS, ROWS), GRADS[:2], jit=True)
    abstract = template_of(shard(PARAMS, COLUMNS))
    params, state = round_trip(tmp_path, saved, (abstract, tx.init(abstract)))
    assert bytes_of(state) == bytes_of(saved[1])
    assert_same_bits(train(tx, params, GRADS[2:], state, jit=True), on_one_device(state_dtype))


@pytest.mark.each_once
@each_mesh
@pytest.mark.parametrize(
    ("old", "new"), [("float32", "int8"), ("int8", "int8"), ("int8", "float32")]
)
def test_migrate_keeps_the_new_shardings_and_gathers_nothing(old, new, explicit, monkeypatch):
    before = train(chain(old), shard(PARAMS, ROWS, explicit), GRADS[:1], jit=True)[1]
    fresh = chain(new).init(shard(PARAMS, COLUMNS, explicit))
    with monkeypatch.context() as patch:
        gathered = host_copies(patch)
        state = oe.migrate(fresh, before).opt_state
    assert not set(gathered) & set(SHAPES.values())
    assert_same_shardings(state, fresh)
    on_the_host = oe.migrate(*jax.device_get((fresh, before))).opt_state
    assert all(isinstance(x, np.ndarray) for x in jax.tree.leaves(on_the_host))
    assert_same_bits(state, on_the_host)
