import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import optax_ema as oe
from tests.helpers import assert_same_bits, cpu_mesh, through_orbax

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = jnp.asarray(np.random.default_rng(0).normal(size=(16, 4)), jnp.float32)
TRAINED = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("frozen")))


class Model(nnx.Module):
    """BatchNorm, Dropout, a tied weight, scanned layers, and a part that is frozen."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.frozen = nnx.Linear(4, 4, rngs=rngs)
        self.value = nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        keys = jax.random.split(jax.random.key(1))
        self.stack = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(keys)
        self.zhead = nnx.Linear(4, 4, rngs=rngs)
        self.zhead.kernel = self.value.kernel

    def __call__(self, x):
        x = self.dropout(self.norm(self.value(self.frozen(x))))
        layers = nnx.scan(
            lambda x, layer: jnp.tanh(layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
        )
        return self.zhead(layers(x, self.stack))


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer):
    loss = lambda model: jnp.mean((model(X) - X) ** 2)  # noqa: E731
    optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, TRAINED))(model))


TX = optax.chain(oe.nadamw(0.1, mask=oe.weight_decay_mask), oe.ema(0.5))


def snapshot(*nodes, only=nnx.Variable):
    return jax.tree.map(jnp.copy, jax.tree.leaves(nnx.state(nodes, only)))


def trained(tx=TX, steps=3):
    """A model, its optimizer, and the average of its parameters by hand."""
    model = Model()
    optimizer = nnx.Optimizer(model, tx, wrt=TRAINED)
    average = snapshot(model, only=nnx.Param)
    for _ in range(steps):
        train_step(model, optimizer)
        average = [
            (a + x) / 2 for a, x in zip(average, snapshot(model, only=nnx.Param), strict=True)
        ]
    return model, optimizer, average


def assert_holds(model, average):
    for actual, expected in zip(snapshot(model, only=nnx.Param), average, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def by_rank(params):
    return jax.tree.map(lambda leaf: "matrix" if leaf.ndim > 1 else "vector", params)


@pytest.mark.parametrize(
    "tx",
    [
        TX,
        optax.partition({"matrix": TX, "vector": TX}, by_rank),
        optax.flatten(optax.chain(oe.nadam(0.1), oe.ema(0.5))),
    ],
)
def test_ema_model_is_an_independent_model_on_the_average(tx):
    model, optimizer, average = trained(tx)
    others = snapshot(model, only=nnx.BatchStat)
    averaged = oe.nnx.ema_model(model, optimizer, batch_stats="live")
    train_step(model, optimizer)
    assert_holds(averaged, average)
    assert_same_bits(snapshot(averaged, only=nnx.BatchStat), others)
    assert type(averaged.value.kernel) is nnx.Param
    assert averaged.zhead.kernel is averaged.value.kernel


@pytest.mark.versions
def test_ema_model_under_jit_and_copy_to():
    model, optimizer, average = trained()
    jitted = nnx.jit(lambda *pair: oe.nnx.ema_model(*pair, batch_stats="live"))
    assert_holds(jitted(model, optimizer), average)
    oe.nnx.copy_to(model, optimizer, batch_stats="live")
    assert_holds(model, average)
    train_step(model, optimizer)  # It would fail if the two shared a buffer.
    with pytest.raises(TypeError, match="optimizer is a tuple. Pass the nnx.Optimizer"):
        oe.nnx.copy_to(model, optimizer.opt_state)


def test_leaves_outside_wrt_are_filled_from_the_live_parameters():
    model, optimizer, average = trained()
    nnx.update(model, oe.ema_params(optimizer, nnx.state(model)))
    assert_holds(model, average)


def test_evaluating_on_the_average_leaves_training_bit_identical():
    model, optimizer, average = trained()

    def evaluate():
        with oe.nnx.average_parameters(model, optimizer, batch_stats="live") as swapped:
            assert_holds(swapped, average)
            nnx.jit(lambda model: model(X), donate_argnums=0)(model)
            oe.nnx.recompute_batch_stats(model, [X])
            model.eval()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate()
    train_step(model, optimizer)
    with oe.nnx.average_parameters(model, optimizer, batch_stats="live"):
        model(X)
    oe.nnx.ema_model(model, optimizer, batch_stats="live")(X)
    train_step(model, optimizer)
    assert_same_bits(snapshot(model, optimizer), snapshot(*trained(steps=5)[:2]))


@pytest.mark.versions
def test_inside_the_block_the_optimizer_can_be_neither_saved_nor_stepped(tmp_path):
    model, optimizer, _ = trained()
    before, earlier = snapshot(model, optimizer), nnx.state(optimizer)
    grads = optax.tree.ones_like(nnx.state(model, TRAINED))
    update = nnx.jit(lambda model, optimizer: optimizer.update(model, grads))
    cached = nnx.cached_partial(update, model, optimizer)
    with oe.nnx.average_parameters(model, optimizer, batch_stats="live"):
        assert optimizer.step[...] == 3
        for use in (
            lambda: nnx.state(optimizer),
            lambda: nnx.split((model, optimizer)),
            lambda: through_orbax(tmp_path, {"optimizer": optimizer.opt_state}),
            lambda: through_orbax(tmp_path, earlier),
            lambda: pickle.dumps(optimizer.opt_state),
            lambda: optimizer.update(model, grads),
            lambda: train_step(model, optimizer),
            cached,
        ):
            with pytest.raises(ValueError, match="average_parameters.*neither saved, stepped"):
                use()
    assert_same_bits(snapshot(model, optimizer), before)
    cached()
    assert optimizer.opt_state[1].ema_count[...] == 4


def test_the_block_works_under_jit():
    @nnx.jit
    def evaluate(model, optimizer):
        with oe.nnx.average_parameters(model, optimizer, batch_stats="live"):
            return snapshot(model, only=nnx.Param)

    model, optimizer, average = trained()
    np.testing.assert_allclose(evaluate(model, optimizer)[-1], average[-1], atol=1e-6)


@pytest.mark.usefixtures("on_the_cpu")
def test_variables_with_sharding_annotations():
    mesh = cpu_mesh()
    tx = optax.chain(optax.sgd(1.0), oe.ema(0.5, mask=oe.weight_decay_mask))
    with jax.set_mesh(mesh):
        zeros = nnx.with_partitioning(nnx.initializers.zeros, ("x",))
        model = nnx.Linear(4, 4, kernel_init=zeros, bias_init=zeros, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        optimizer.update(model, optax.tree.ones_like(nnx.state(model)))
        kernel = oe.nnx.ema_model(model, optimizer).kernel[...]
    assert np.all(np.asarray(kernel) == -0.5)
    assert kernel.sharding.shard_shape((4, 4)) == (1, 4)


def test_a_reset_state_goes_back_into_the_optimizer():
    model, optimizer, _ = trained()
    optimizer.opt_state = oe.reset_ema(optimizer.opt_state, nnx.state(model, nnx.Param))
    before = snapshot(model, only=nnx.Param)
    train_step(model, optimizer)
    after = snapshot(model, only=nnx.Param)
    assert_holds(
        oe.nnx.ema_model(model, optimizer, batch_stats="live"),
        [(a + b) / 2 for a, b in zip(before, after, strict=True)],
    )
    assert (optimizer.opt_state[0].count[...], optimizer.opt_state[1].ema_count[...]) == (4, 1)


def test_update_ema_averages_a_whole_model():
    model, tx = Model(), oe.ema(0.5)
    state = tx.init(nnx.state(model))
    model(X)
    state = oe.update_ema(tx, state, nnx.state(model))
    averaged = nnx.merge(nnx.graphdef(model), oe.ema_params(state, nnx.state(model)))
    np.testing.assert_allclose(averaged.norm.mean[...], model.norm.mean[...] / 2)
    assert_same_bits(snapshot(averaged, only=nnx.RngState), snapshot(model, only=nnx.RngState))


@pytest.mark.parametrize("momentum", [0.0, 0.99, 1.0])
@pytest.mark.parametrize("old", [100, np.nan])
def test_recomputed_statistics_are_the_plain_mean(momentum, old):
    model = nnx.BatchNorm(1, momentum=momentum, use_running_average=True, rngs=nnx.Rngs(0))
    model.mean[...] = jnp.full(1, old, float)
    oe.nnx.recompute_batch_stats(model, iter(jnp.array([[[0.0], [2.0]], [[4.0], [8.0]]])))
    assert (model.mean[...], model.var[...]) == (3.5, 2.5)
    assert (model.momentum, model.use_running_average) == (momentum, True)


def test_recomputing_changes_nothing_but_the_statistics():
    model = trained()[0]
    before = snapshot(model, only=nnx.Not(nnx.BatchStat))
    forward = nnx.jit(lambda model, batch: model(batch["x"]), donate_argnums=0)
    oe.nnx.recompute_batch_stats(model, [{"x": X[:8]}, {"x": X[8:]}], forward)
    np.testing.assert_allclose(
        model.norm.mean[...], model.value(model.frozen(X)).mean(0), atol=1e-6
    )
    assert_same_bits(snapshot(model, only=nnx.Not(nnx.BatchStat)), before)


def test_recomputing_from_nothing_is_an_error():
    model = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="batches is empty"):
        oe.nnx.recompute_batch_stats(model, [])
    with pytest.raises(ValueError, match="updated no batch statistics"):
        oe.nnx.recompute_batch_stats(
            model, [X], lambda model, x: model(x, use_running_average=True)
        )


@pytest.mark.parametrize("share", [False, True])
def test_a_frozen_base_is_shared_only_if_asked(share):
    model = nnx.LoRALinear(4, 4, lora_rank=1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.chain(optax.sgd(1.0), oe.ema(0.5)), wrt=nnx.LoRAParam)
    optimizer.update(model, optax.tree.ones_like(nnx.state(model, nnx.LoRAParam)))
    base = model.kernel[...].unsafe_buffer_pointer()

    def check(averaged):
        assert (averaged.kernel[...].unsafe_buffer_pointer() == base) == share
        assert np.all(averaged.lora.lora_b[...] == -0.5)

    averaged = oe.nnx.ema_model(model, optimizer, share_frozen=share)
    check(averaged)
    assert averaged.kernel is not model.kernel
    with oe.nnx.average_parameters(model, optimizer, share_frozen=share):
        check(model)
    assert np.all(model.lora.lora_b[...] == -1)


@pytest.mark.versions
@pytest.mark.parametrize("jit", [False, True])
def test_an_optimizer_is_reset_in_place(jit):
    model, optimizer, _ = trained()
    if jit:
        nnx.jit(lambda optimizer, model: oe.reset_ema(optimizer, model) and None)(optimizer, model)
    else:
        assert oe.reset_ema(optimizer, model) is optimizer
    averaged = oe.nnx.ema_model(model, optimizer, batch_stats="live")
    assert_holds(averaged, snapshot(model, only=nnx.Param))
    assert (optimizer.opt_state[0].count[...], optimizer.opt_state[1].ema_count[...]) == (3, 0)
    train_step(model, optimizer)  # It would fail if the two shared a buffer.


def test_values_are_set_and_loaded_in_place():
    model = nnx.Dict(w=nnx.Param(jnp.zeros(1)))
    ema = oe.nnx.EMA(model, 0.5)
    follower = ema.apply_to(model)
    optimizer = nnx.Optimizer(model, optax.chain(oe.nadam(), oe.ema()), wrt=nnx.Param)
    for holder in (ema, optimizer):
        assert oe.set_ema_params(holder, {"w": jnp.ones(1)}, step=4) is holder
        assert oe.ema_params(holder, {"w": jnp.zeros(1)})["w"] == 1
        saved = {"ema_model.w": np.float32([2]), "step": np.array(7)}
        assert oe.pytorch.load_ema(holder, saved, convert=dict) is holder
        assert oe.ema_metrics(holder, model)["count"] == 7
    assert follower.w[...] == 2

    entry = {"step": 5, "mu_product": 0.1, "exp_avg": np.float32([3]), "exp_avg_sq": np.ones(1)}
    saved = {"state": {0: entry}, "param_groups": [{"params": [0], "param_names": ["w"]}]}
    assert oe.pytorch.load_nadam(optimizer, saved, convert=dict) is optimizer
    assert optimizer.opt_state[0].mu["w"][...] == 3


def test_weights_that_are_loaded_after_the_optimizer_is_made():
    model = nnx.Dict(w=nnx.Param(jnp.zeros(1)))
    optimizer = nnx.Optimizer(model, optax.chain(optax.sgd(1.0), oe.ema(0.75)), wrt=nnx.Param)
    ema = oe.nnx.EMA(model, 0.75)
    model.w[...] = jnp.full(1, 8.0)
    assert oe.nnx.ema_model(model, optimizer).w[...] == 8
    assert oe.ema_params(ema, nnx.state(model))["w"][...] == 0  # It keeps PyTorch's rule.
    optimizer.update(model, jax.tree.map(lambda x: x / 2, nnx.state(model)))
    ema.update(model)
    assert oe.nnx.ema_model(model, optimizer).w[...] == 7
    assert ema.params["w"][...] == 1


@pytest.mark.parametrize("first", [0.99, oe.ema_warmup_schedule(), oe.presets.swa(), lambda n: 0.5])
def test_a_decay_in_the_place_of_the_model_is_named(first):
    with pytest.raises(TypeError, match="looks like a decay. Pass the model first"):
        oe.nnx.EMA(first)


@pytest.mark.parametrize("factory", [oe.ema, oe.nadamw, oe.power_ema, oe.presets.ema_pytorch])
def test_a_model_in_the_place_of_a_number_is_named(factory):
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    for given in (model, nnx.state(model), linen.Dense(1)):
        with pytest.raises(TypeError, match="looks like a model or its parameters.*tx.init"):
            factory(given)
