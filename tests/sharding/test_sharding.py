"""On four simulated devices."""

import contextlib
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from tests.helpers import (
    COLLECTIVE,
    assert_same_bits,
    cpu_mesh,
    gradients,
    random_like,
    step,
    template_of,
    train,
)
from tests.lower_bounds import OLD_JAX

pytestmark = pytest.mark.usefixtures("on_the_cpu")

with jax.default_device(jax.devices("cpu")[0]):
    PARAMS = random_like({"kernel": jnp.ones((8, 4)), "bias": jnp.ones(4)}, 0)
    GRADS = gradients(PARAMS, 4)
TX = optax.chain(
    oe.nadamw(0.1, mask=oe.weight_decay_mask, state_dtype="bfloat16"),
    oe.add_decoupled_weight_decay(0.1, 0.1),
    oe.switch_ema(oe.ema(0.9, debias=True, compensated=True), every=3),
    oe.power_ema(update_every=2, state_dtype="bfloat16"),
    oe.primal_averaging(oe.ema(0.9)),
)


def make_mesh(shape=(2, 2), explicit=False):
    return cpu_mesh(shape, ("x", "y"), explicit)


def shard(tree, mesh):
    specs = {2: P("x", "y"), 1: P("y"), 0: P()}
    return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, specs[x.ndim])), tree)


def assert_sharded(tree, mesh):
    for leaf, expected in zip(*map(jax.tree.leaves, (tree, shard(tree, mesh))), strict=True):
        assert leaf.sharding.is_equivalent_to(expected.sharding, leaf.ndim)


EXPLICIT = [pytest.param("explicit", marks=pytest.mark.full), "explicit, in context"]


@pytest.fixture(params=["automatic"] + EXPLICIT * (not OLD_JAX))
def mesh(request):
    mesh = make_mesh(explicit=request.param != "automatic")
    with jax.set_mesh(mesh) if "context" in request.param else contextlib.nullcontext():
        yield mesh


@pytest.mark.each_once
@pytest.mark.parametrize("init", [TX.init, jax.jit(TX.init)], ids=["eager", "jit"])
def test_state_follows_the_parameters_and_the_step_traces_once(mesh, init):
    params = shard(jax.tree.map(np.array, PARAMS), mesh)  # A copy, since it is donated.
    state = init(params)
    chex.clear_trace_counter()
    jitted = jax.jit(
        chex.assert_max_traces(lambda *args: step(TX, *args), n=1), donate_argnums=(0, 1)
    )
    for grads in GRADS:
        assert_sharded((params, state), mesh)
        params, state = jitted(params, state, shard(grads, mesh))
    assert_sharded(oe.ema_params(state, params, name=2), mesh)
    assert_sharded(oe.reset_ema(state, jax.device_get(PARAMS), name=2), mesh)
    with contextlib.nullcontext() if OLD_JAX else jax.set_mesh(None):
        assert_same_bits((params, state), train(TX, PARAMS, GRADS, jit=True))


def test_the_step_has_no_collective(mesh):
    params = shard({"kernel": jnp.ones((1024, 512)), "other": jnp.ones((1024, 512))}, mesh)
    program = jax.jit(functools.partial(step, TX)).lower(params, TX.init(params), params)
    assert not COLLECTIVE.search(program.compile().as_text())
    assert COLLECTIVE.search(jax.jit(optax.tree.norm).lower(params).compile().as_text())


def test_state_stays_on_the_device_of_the_parameters():
    state = TX.init(jax.device_put(PARAMS, jax.devices("cpu")[2]))
    assert {device for leaf in jax.tree.leaves(state) for device in leaf.devices()} == {
        jax.devices("cpu")[2]
    }


@pytest.mark.versions
def test_pmap():
    def replicate(tree):
        return jax.tree.map(lambda leaf: jnp.stack([leaf] * 4), tree)

    @functools.partial(jax.pmap, axis_name="devices", backend="cpu")
    def parallel_step(params, state, grads):
        return step(TX, params, state, jax.lax.pmean(grads, "devices"))

    params, state = replicate(PARAMS), jax.pmap(TX.init, backend="cpu")(replicate(PARAMS))
    for grads in GRADS:
        params, state = parallel_step(params, state, replicate(grads))
    expected = oe.ema_params(train(TX, PARAMS, GRADS, jit=True)[1], name=2)
    chex.assert_trees_all_close(
        oe.ema_params(state, params, name=2), replicate(expected), rtol=1e-5
    )


def test_a_checkpoint_resumes_on_another_mesh(tmp_path):
    first, second = make_mesh(), make_mesh((4, 1))
    abstract = template_of(shard(PARAMS, second))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "a", train(TX, shard(PARAMS, first), GRADS[:2], jit=True))
        checkpointer.wait_until_finished()
        params, state = checkpointer.restore(tmp_path / "a", (abstract, TX.init(abstract)))
    assert_sharded(state, second)
    assert_same_bits(
        train(TX, params, GRADS[2:], state, jit=True), train(TX, PARAMS, GRADS, jit=True)
    )


@pytest.mark.versions
def test_rounded_bfloat16_weights_repeat_on_any_sharding_and_after_a_resume(mesh):
    tx = optax.chain(optax.scale(1e-3), oe.stochastic_rounding())
    params, *grads = jax.tree.map(lambda x: np.asarray(x).astype(jnp.bfloat16), [PARAMS, *GRADS])
    halfway, state = jax.device_get(
        train(tx, shard(params, mesh), shard(grads[:2], mesh), jit=True)
    )
    with contextlib.nullcontext() if OLD_JAX else jax.set_mesh(None):
        assert_same_bits(
            train(tx, halfway, grads[2:], state, jit=True), train(tx, params, grads, jit=True)
        )
