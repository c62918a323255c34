"""Runs that change, in Flax, and Variables of other kinds."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from tests.helpers import assert_same_bits, cpu_mesh, through_flax, through_orbax

pytestmark = pytest.mark.usefixtures("standard_promotion")

TX = optax.chain(oe.nadam(0.1, per_leaf_count=True), oe.ema(0.5))
HALF = optax.chain(optax.sgd(1.0), oe.ema(0.5))


def layers(count):
    return nnx.Sequential(*(nnx.Linear(1, 1, rngs=nnx.Rngs(i)) for i in range(count)))


def step(model, optimizer):
    params = nnx.as_pure(nnx.state(model, optimizer.wrt, graph=optimizer.graph))
    optimizer.update(model, jax.tree.map(lambda x: nnx.Param(jnp.ones_like(x)), params))


@pytest.mark.parametrize(
    "saved",
    [
        lambda folder, optimizer: optimizer.opt_state,
        lambda folder, optimizer: through_orbax(folder, nnx.state(optimizer)),
        lambda folder, optimizer: through_flax(folder, nnx.to_pure_dict(nnx.state(optimizer))),
    ],
)
def test_twelve_nnx_layers_are_unfrozen(saved, tmp_path):
    model = layers(12)
    head = nnx.Optimizer(model, TX, wrt=nnx.PathContains(10))
    step(model, head)
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    optimizer.opt_state, started, dropped = oe.migrate(optimizer.opt_state, saved(tmp_path, head))
    assert "mu/layers/2/bias" in started
    assert "mu/layers/10/bias" not in started
    assert set(dropped) <= {"step"}
    step(model, optimizer)
    np.testing.assert_allclose(model.layers[10].bias[...], 0.81598639 - 1, rtol=1e-6)
    np.testing.assert_allclose(model.layers[2].bias[...], 0.89435482 - 1, rtol=1e-6)


def test_a_whole_optimizer_and_its_nnx_state_migrate():
    model, tx = (
        layers(1),
        optax.inject_hyperparams(lambda rate: optax.chain(optax.sgd(rate), TX))(1.0),
    )
    old, fresh = (nnx.Optimizer(model, tx, wrt=nnx.Param) for _ in range(2))
    step(model, old)
    assert_same_bits(nnx.state(oe.migrate(fresh, old).opt_state), nnx.state(old))
    assert_same_bits(oe.migrate(nnx.state(fresh), old).opt_state, nnx.state(old))


@pytest.mark.parametrize("through", [through_orbax, through_flax])
def test_a_linen_train_state_grows_a_head(through, tmp_path):
    def create(classes):
        model = linen.Sequential([linen.Dense(2), linen.Dense(classes)])
        params = model.init(jax.random.key(classes), jnp.ones(2))["params"]
        return TrainState.create(apply_fn=None, params=params, tx=TX)

    old = create(2)
    old = old.apply_gradients(grads=old.params)
    state, started, _ = oe.migrate(create(3), through(tmp_path, old), drop="layers_1/*")
    assert state.step == 1
    assert {"params/layers_1/bias", "nu/layers_1/bias"} <= set(started)
    assert_same_bits(state.params["layers_0"], old.params["layers_0"])
    assert_same_bits(state.opt_state[0].nu["layers_0"], old.opt_state[0].nu["layers_0"])


@pytest.mark.usefixtures("on_the_cpu")
def test_a_leafs_count_does_not_inherit_its_sharding():
    with jax.set_mesh(cpu_mesh()):
        zeros = nnx.with_partitioning(nnx.initializers.zeros, ("x", None))
        model = nnx.Linear(4, 4, kernel_init=zeros, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
        nnx.jit(step)(model, optimizer)
    state = optimizer.opt_state[0]
    assert state.leaf_count["kernel"][...].sharding.is_fully_replicated
    assert not state.mu["kernel"][...].sharding.is_fully_replicated
    specs = linen.get_partition_spec(TX.init({"w": linen.Partitioned(jnp.ones(4), ("x",))}))[0]
    assert (specs.leaf_count["w"], specs.mu["w"]) == (P(), P("x"))


@pytest.mark.each_once
@pytest.mark.versions
@pytest.mark.parametrize("kind", [{"ref": True}, {"hijax": True}, {"ref": True, "hijax": True}])
@pytest.mark.parametrize("everywhere", [False, True])
def test_ref_and_hijax_variables(kind, everywhere):
    with nnx.var_defaults(**kind):
        model = nnx.Sequential(
            nnx.Linear(1, 1, rngs=nnx.Rngs(0)), nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        )
    bias = lambda model: model.layers[0].bias[...]  # noqa: E731
    with nnx.var_defaults(**kind if everywhere else {"ref": False}):
        optimizer = nnx.Optimizer(
            model, optax.chain(oe.add_decoupled_weight_decay(0, 0), HALF), wrt=nnx.Param
        )
        step(model, optimizer)
        averaged = oe.nnx.ema_model(model, optimizer, batch_stats="live")
        assert (bias(model), bias(averaged)) == (-1, -0.5)
        assert oe.nnx.teacher(model, optimizer).layers[1](jnp.ones((2, 1))).mean() == -0.5
        with oe.nnx.average_parameters(model, optimizer, batch_stats="live"):
            assert bias(model) == -0.5
            oe.nnx.recompute_batch_stats(model, [jnp.zeros((2, 1))])
            assert model.layers[1].mean[...] == -0.5
        assert (bias(model), model.layers[1].mean[...]) == (-1, 0)

        new = nnx.Optimizer(model, optax.chain(optax.scale(1.0), TX), wrt=nnx.Param)
        new.opt_state = oe.migrate(new.opt_state, optimizer.opt_state).opt_state
        step(model, new)
        oe.nnx.copy_to(model, new, batch_stats="live")
        assert bias(model) == pytest.approx((-0.5 - 1.10564518) / 2)
        assert bias(averaged) == -0.5
        oe.reset_ema(optimizer, nnx.state(model))
        assert bias(oe.nnx.teacher(model, optimizer)) == bias(model)


def test_the_helpers_follow_the_graph_mode_of_the_optimizer():
    model = layers(2)
    model.layers[1].bias = model.layers[0].bias  # Only graph mode allows a tied Variable.
    optimizer = nnx.Optimizer(model, HALF, wrt=nnx.Param, graph=True)
    step(model, optimizer)
    with nnx.set_graph_mode(False):
        assert oe.nnx.ema_model(model, optimizer, batch_stats="live").layers[1].bias[...] == -0.5
        assert oe.nnx.teacher(model, optimizer).layers[1].bias[...] == -0.5
        with oe.nnx.average_parameters(model, optimizer, batch_stats="live"):
            assert model.layers[1].bias[...] == -0.5


def test_batches_with_labels_get_an_error_that_names_forward():
    with pytest.raises(TypeError, match="batch that is a tuple.*forward="):
        oe.nnx.recompute_batch_stats(nnx.BatchNorm(1, rngs=nnx.Rngs(0)), [(jnp.ones((2, 1)), 0)])


def test_an_unknown_optimizers_variables_are_no_weights():
    kind = collections.namedtuple("Heavy", "velocity")
    tx = optax.GradientTransformation(kind, None)

    def state(classes):
        model = nnx.Dict(body=nnx.Param(jnp.ones(2)), head=nnx.Param(jnp.ones(classes)))
        return nnx.state(nnx.Optimizer(model, tx, wrt=nnx.Param))

    assert oe.migrate(state(4), state(3)).started == ("opt_state/velocity/head",)
