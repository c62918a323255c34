"""A state sharded apart from its parameters, as in ZeRO-1, on four simulated devices."""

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
from tests.helpers import assert_same_bits, cpu_mesh, started, step, train
from tests.lower_bounds import OLD_JAX

pytestmark = pytest.mark.usefixtures("on_the_cpu")

PARAMS, *GRADS = (
    {
        "kernel": rng.normal(size=(8, 4)).astype(np.float32),
        "half": rng.normal(size=(8, 4)).astype(jnp.bfloat16),
        "index": np.arange(4, dtype=np.int32) * (seed == 0),
    }
    for seed, rng in enumerate(map(np.random.default_rng, range(4)))
)
EVERYTHING = optax.chain(
    oe.nadam(0.1, weight_decay=0.1, per_leaf_count=True, state_dtype="bfloat16"),
    oe.nadamw(0.1, cautious_weight_decay=True),
    oe.add_decoupled_weight_decay(0.1, 0.1, cautious=True),
    oe.primal_averaging(oe.ema(0.5, update_every=2), 0.5),
    oe.stochastic_rounding(),
    oe.switch_ema(oe.ema(0.9, debias=True, compensated=True), every=2),
    oe.power_ema(update_every=2, state_dtype="bfloat16"),
)
AVERAGE = oe.ema(0.5, debias=True, compensated=True)


EXPLICIT = ["explicit", pytest.param("explicit, in context", marks=pytest.mark.full)]


@pytest.fixture(params=["automatic"] + EXPLICIT * (not OLD_JAX))
def mesh(request):
    mesh = cpu_mesh(explicit=request.param != "automatic")
    with jax.set_mesh(mesh) if "context" in request.param else contextlib.nullcontext():
        yield mesh


def is_explicit(mesh):
    return mesh.axis_types == (jax.sharding.AxisType.Explicit,)


def put(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def assert_share(tree, share):
    """Each device holds that share of every array, and all of every scalar."""
    for leaf in jax.tree.leaves(tree):
        sizes = [shard.data.size for shard in leaf.addressable_shards]
        assert sizes == [leaf.size * share if leaf.ndim else 1] * 4


@functools.cache
def unsharded():
    with contextlib.nullcontext() if OLD_JAX else jax.set_mesh(None):
        return jax.device_get(train(EVERYTHING, PARAMS, GRADS, jit=True))


@pytest.mark.versions
def test_a_quarter_of_the_state_gives_the_unsharded_numbers(mesh):
    params, state = put(PARAMS, mesh), EVERYTHING.init(put(PARAMS, mesh, "x"))
    pinned = {} if is_explicit(mesh) else {"out_shardings": (NamedSharding(mesh, P()), None)}
    chex.clear_trace_counter()
    jitted = jax.jit(chex.assert_max_traces(lambda *args: step(EVERYTHING, *args), n=1), **pinned)
    for grads in GRADS:
        params, state = jitted(params, state, put(grads, mesh))
        assert_share(params, 1)
        assert_share(state, 1 / 4)
    # A CPU's compiler may fuse a product and a sum in a loop of one length and not of another.
    chex.assert_trees_all_close(jax.device_get((params, state)), unsharded(), rtol=0, atol=2e-7)


def test_an_eager_step_keeps_the_state_sharded(mesh):
    tx, params = optax.chain(oe.nadamw(), AVERAGE), put(PARAMS, mesh)
    assert_share(tx.update(params, tx.init(put(PARAMS, mesh, "x")), params)[1], 1 / 4)


@pytest.mark.versions
def test_explicit_axes_also_serve_on_a_jax_that_cannot_reshard():
    mesh, tx = cpu_mesh(explicit=True), oe.ema(0.0, state_dtype="bfloat16")
    params, tx = put(PARAMS, mesh, "x"), optax.chain(oe.nadam(0.0), tx)
    state = jax.jit(lambda params: tx.update(params, tx.init(params), params)[1])(params)
    assert_share(state[0].mu["kernel"], 1 / 4)
    assert_same_bits(jax.jit(oe.ema_params)(state, put(PARAMS, mesh))["half"], PARAMS["half"])


@pytest.mark.versions
@pytest.mark.extras
@pytest.mark.parametrize(
    ("of_state", "of_params", "of_grads"),
    [(P(), P("x"), P("x")), (P("x"), P(None, "x"), P(None, "x")), (P("x"), P(), P("x"))],
    ids=str,
)
def test_on_explicit_axes_any_three_shardings_are_kept(of_state, of_params, of_grads):
    mesh, matrices = cpu_mesh(explicit=True), {name: PARAMS[name] for name in ("kernel", "half")}
    state = EVERYTHING.init(put(matrices, mesh, *of_state))
    grads, params = put(matrices, mesh, *of_grads), put(matrices, mesh, *of_params)
    results = jax.eval_shape(EVERYTHING.update, grads, state, params)
    specs = functools.partial(jax.tree.map, lambda x: jax.typeof(x).sharding.spec)
    assert specs(results) == specs((grads, state))


@pytest.mark.extras
def test_an_offloaded_average_stays_sharded_on_the_host(mesh):
    tx, params = oe.ema(0.0, update_every=2, offload=True), put(GRADS[0], mesh)
    state = jax.jit(functools.partial(oe.update_ema, tx))(tx.init(put(PARAMS, mesh, "x")), params)
    assert_same_bits(oe.ema_params(state, params), params)
    for result in (state, jax.jit(oe.reset_ema)(state, params)):
        assert_share(result, 1 / 4)
        assert result.ema_params["kernel"].sharding.memory_kind == "pinned_host"


WRITERS = {
    "reset_ema": oe.reset_ema,
    "set_ema_params": lambda state, values: oe.set_ema_params(state, values, step=7),
    "migrate": lambda state, params: oe.migrate(state, oe.ema().init(params)).opt_state,
}


@pytest.mark.each_once
@pytest.mark.versions
@pytest.mark.parametrize("name", WRITERS)
def test_writing_keeps_the_sharding_also_under_jit(mesh, name):
    write, params = WRITERS[name], put(PARAMS, mesh)
    state = AVERAGE.init(put(GRADS[0], mesh, "x"))
    for result in (write(state, params), jax.jit(write)(state, params)):
        assert_share(result, 1 / 4)
        assert_same_bits(oe.ema_params(result, params), params)
    assert_share(jax.jit(functools.partial(write, state))(params).ema_params, 1 / 4)


@pytest.mark.versions
def test_reading_gives_the_sharding_of_the_parameters(mesh):
    state, params = started(AVERAGE, put(PARAMS, mesh, "x")), put(GRADS[0], mesh)
    results = [oe.ema_params(state, params), jax.jit(lambda s: oe.ema_params(s, params))(state)]
    if is_explicit(mesh):
        results.append(jax.jit(oe.ema_params)(state, params))
    for result in results:
        assert_share(result, 1)
        assert_same_bits(result, PARAMS)


@pytest.mark.versions
@pytest.mark.parametrize(
    "options", [{}, pytest.param({"offload": True}, marks=pytest.mark.extras)], ids=str
)
def test_a_stride_under_shard_map_takes_updates_that_differ_by_device(options):
    tx = oe.switch_ema(oe.ema(0.5, update_every=2, compensated=True, **options), every=1)

    def run(params, own):
        updates = {"own": own, "shared": jnp.ones(1)}
        return oe.ema_params(train(tx, params, [updates, jax.tree.map(jnp.zeros_like, params)])[1])

    # On the host each leaf waits for the last, and so counts as differing too, at any stride.
    shared = P("x") if options else P()
    specs = {"in_specs": (P(), P("x")), "out_specs": {"own": P("x"), "shared": shared}}
    params = {"own": jnp.zeros(1), "shared": jnp.zeros(1)}
    averages = jax.jit(jax.shard_map(run, mesh=cpu_mesh(), **specs))(params, jnp.arange(4.0))
    assert averages["own"].tolist() == [0, 0.5, 1, 1.5]
    assert set(averages["shared"].tolist()) == {0.5}
