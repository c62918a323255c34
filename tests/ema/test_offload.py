"""Averages in the host's pinned memory."""

import functools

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
    step,
    template_of,
    through_orbax,
    train,
)
from tests.lower_bounds import OLD_JAX

pytestmark = pytest.mark.usefixtures("standard_promotion")

PARAMS = random_like({"a": jnp.ones((4, 2)), "b": jnp.ones(4), "c": jnp.ones((4, 1))}, 0)
GRADS = gradients(PARAMS, 4)
AVERAGES = {
    "plain": functools.partial(oe.ema, 0.5),
    "exact": functools.partial(oe.ema, 0.9, update_every=2, debias=True, compensated=True),
    "power": functools.partial(oe.power_ema, update_every=2, state_dtype="bfloat16"),
    "switch": lambda **options: oe.switch_ema(oe.ema(0.5, **options), every=2),
    "primal": lambda **options: oe.primal_averaging(oe.ema(0.5, update_every=2, **options), 0.5),
}


def both(name="exact"):
    return (optax.chain(optax.sgd(0.5), AVERAGES[name](offload=x)) for x in (True, False))


def memories(tree):
    return {leaf.sharding.memory_kind for leaf in jax.tree.leaves(tree)}


def assert_offloaded(state):
    assert memories((state[1].ema_params, state[1].ema_residual)) == {"pinned_host"}
    assert memories(state[1].ema_count) == {"device"}


@pytest.mark.versions
def test_an_old_jax_is_told_what_it_lacks():
    if OLD_JAX:
        with pytest.raises(ValueError, match="offload=True needs JAX 0.10"):
            oe.ema(offload=True)
    with pytest.raises(TypeError, match="offload is 'cpu'"):
        oe.ema(offload="cpu")


@pytest.mark.extras
@pytest.mark.parametrize("name", [pytest.param("plain", marks=pytest.mark.full), *[*AVERAGES][1:]])
def test_the_numbers_are_the_same_eagerly_jitted_donated_and_scanned(name):
    tx, plain = both(name)

    def donated(tx):
        params = jax.tree.map(jnp.copy, PARAMS)
        carry, jitted = (
            (params, tx.init(params)),
            jax.jit(functools.partial(step, tx), donate_argnums=(0, 1)),
        )
        return functools.reduce(lambda carry, grads: jitted(*carry, grads), GRADS, carry)

    def scanned(tx):
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *GRADS)
        return jax.lax.scan(
            lambda c, g: (step(tx, *c, g), None), (PARAMS, tx.init(PARAMS)), stacked
        )[0]

    assert_offloaded(tx.init(PARAMS))
    assert_offloaded(jax.jit(tx.init)(PARAMS))
    for run in (lambda tx: train(tx, PARAMS, GRADS), donated, scanned):
        params, state = run(tx)
        assert_offloaded(state)
        assert_same_bits((params, state), run(plain))


@pytest.mark.extras
@pytest.mark.parametrize("preset", oe.presets.__all__)
def test_every_preset_forwards_it(preset):
    arguments = {"torch_ema": (0.9,), "ijepa": (0.9, 10)}.get(preset, ())
    assert_offloaded((None, getattr(oe.presets, preset)(*arguments, offload=True).init(PARAMS)))


@pytest.mark.versions
@pytest.mark.extras
@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("explicit", [False, True])
def test_sharded_and_resumed(explicit, tmp_path):
    rows = NamedSharding(cpu_mesh(explicit=explicit), P("x"))
    (tx, plain), (params, *grads) = both(), jax.device_put([PARAMS, *GRADS], rows)
    abstract = template_of(params)
    saved = train(tx, params, grads[:2], jit=True)
    for index, start in enumerate((params, abstract)):
        resumed, state = through_orbax(tmp_path / str(index), saved, (start, tx.init(start)))
        assert_offloaded(state)
    donating = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    for grad in grads[2:]:
        resumed, state = donating(resumed, state, grad)
    assert_offloaded(state)
    assert state[1].ema_params["a"].sharding.shard_shape((4, 2)) == (1, 2)
    assert_same_bits((resumed, state), train(plain, params, grads, jit=True))
    assert oe.ema_params(state, params)["a"].sharding == rows


@pytest.mark.extras
def test_it_stays_on_the_host_through_every_change_and_is_read_onto_the_device(tmp_path):
    tx, plain = both()
    state, expected = (train(each, PARAMS, GRADS)[1] for each in (tx, plain))
    for change in (
        lambda state: oe.reset_ema(state, PARAMS),
        lambda state: oe.set_ema_params(state, PARAMS),
        jax.jit(lambda state: oe.reset_ema(state, PARAMS)),
        lambda state: oe.migrate(state, expected).opt_state,
    ):
        assert_offloaded(change(state))
        assert_same_bits(change(state), change(expected))
    back = oe.migrate(plain.init(PARAMS), state).opt_state
    for read in (
        oe.ema_params(state),
        oe.ema_params(state, PARAMS),
        jax.jit(oe.ema_params)(state),
        back[1][2],
    ):
        assert memories(read) == {"device"}
        assert_same_bits(read, expected[1].ema_params)
    assert_same_bits(through_orbax(tmp_path, state, plain.init(PARAMS)), expected)


@pytest.mark.extras
@pytest.mark.parametrize("name", ["exact", "primal"])
def test_update_sends_a_state_that_is_on_the_device_to_the_host(name):
    tx, plain = both(name)
    assert_offloaded(train(tx, PARAMS, GRADS[:2], plain.init(PARAMS), jit=True)[1])


@pytest.mark.versions
@pytest.mark.extras
@pytest.mark.parametrize("jit", [False, True])
def test_a_state_that_the_user_put_on_the_host_works(jit):
    tx = optax.chain(
        oe.nadam(), oe.add_decoupled_weight_decay(0.1, 0.1), oe.stochastic_rounding(), oe.ema(0.5)
    )
    on_host = jax.device_put(tx.init(PARAMS), jax.memory.Space.Host)
    params, state = train(tx, PARAMS, GRADS, on_host, jit)
    assert memories(state) == {"pinned_host"}
    assert_same_bits((params, state), train(tx, PARAMS, GRADS, jit=jit))


@pytest.mark.extras
@pytest.mark.parametrize("wrap", [optax.MultiSteps, optax.apply_if_finite])
def test_inside_a_wrapper_that_may_skip_the_step(wrap):
    actual, expected = (train(wrap(tx, 2), PARAMS, GRADS, jit=True) for tx in both("plain"))
    assert_same_bits(actual, expected)


@pytest.mark.versions
@pytest.mark.extras
@pytest.mark.parametrize("wrap", [lambda tx: tx, oe.primal_averaging])
def test_every_transfer_of_a_strided_average_is_inside_its_branch(wrap):
    tx = wrap(oe.ema(update_every=2, offload=True))
    program = jax.make_jaxpr(tx.update)(PARAMS, tx.init(PARAMS), PARAMS).jaxpr

    def transfers(jaxpr, branch=None):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "device_put":
                yield branch
            for index, inner in enumerate(jax.extend.core.jaxprs_in_params(equation.params)):
                yield from transfers(inner, index if equation.primitive.name == "cond" else branch)

    assert list(transfers(program)) == [1] * 2 * len(PARAMS)


@pytest.mark.extras
def test_snapshots_of_an_offloaded_average(tmp_path):
    tx = oe.power_ema(12**-0.5, offload=True)
    state = tx.init(jnp.zeros(2))
    writer = oe.posthoc.SnapshotWriter(tmp_path, state)
    writer.save(oe.update_ema(tx, state, jnp.ones(2)))
    np.testing.assert_array_equal(oe.posthoc.reconstruct(tmp_path, sigma_rel=12**-0.5).params, 1)


@pytest.mark.versions
@pytest.mark.extras
def test_a_scalar_stays_on_the_device_where_accumulation_and_donation_need_it():
    params = PARAMS | {"temperature": jnp.float32(1)}
    grads = gradients(params, 2)

    def accumulated(tx):
        return train(optax.MultiSteps(tx, 2), params, grads, jit=True)

    def donated(tx):
        def with_loss_first(params, state):
            return 2 * params["temperature"], *step(tx, params, state, grads[0])

        own = jax.tree.map(jnp.copy, params)
        return jax.jit(with_loss_first, donate_argnums=(0, 1))(own, tx.init(own))

    tx, plain = both()
    for run in (accumulated, donated):
        assert_same_bits(run(tx), run(plain))
    for state in (tx.init(params), donated(tx)[2]):
        assert memories((state[1].ema_params["a"], state[1].ema_residual["a"])) == {"pinned_host"}
        assert memories([x for x in jax.tree.leaves(state) if not x.ndim]) == {"device"}


@pytest.mark.extras
def test_a_scalar_that_was_stored_from_the_host_still_loads(tmp_path):
    tx, params = oe.ema(0.5, offload=True), {"temperature": jnp.float32(1)}
    old = tx.init(params)._replace(ema_params=jax.device_put(params, jax.memory.Space.Host))
    restored = through_orbax(tmp_path, old, tx.init(params))
    for state in (old, restored, oe.migrate(tx.init(params), old).opt_state):
        assert oe.ema_params(oe.update_ema(tx, state, {"temperature": 3.0})) == {"temperature": 2}


@pytest.mark.extras
def test_under_vmap_it_works_without_a_stride_and_fails_with_one():
    def batch_of_runs(tx):
        advance = jax.jit(jax.vmap(lambda state, x: oe.update_ema(tx, state, x)))
        return advance(jax.vmap(tx.init)(jnp.zeros((2, 3))), jnp.ones((2, 3)))

    assert np.all(np.asarray(batch_of_runs(oe.ema(0.5, offload=True)).ema_params) == 0.5)
    with pytest.raises(Exception, match="memory"):
        batch_of_runs(oe.ema(offload=True, update_every=2))
