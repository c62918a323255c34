import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax.training.train_state import TrainState

import optax_ema as oe
from tests.helpers import assert_same_bits

pytestmark = pytest.mark.usefixtures("standard_promotion")

BATCHES = jnp.array([[[0.0], [2.0]], [[4.0], [8.0]]])


def recompute(model, variables, batches):
    def apply_fn(variables, batch):
        return model.apply(variables, batch, mutable="batch_stats")[1]["batch_stats"]

    return oe.linen.recompute_batch_stats(jax.jit(apply_fn), variables, batches)


@pytest.mark.parametrize("momentum", [0.0, 0.99])
@pytest.mark.parametrize("container", [dict, flax.core.freeze])
def test_recomputed_statistics_are_the_plain_mean(momentum, container):
    model = nn.BatchNorm(use_running_average=False, momentum=momentum)
    variables = dict(model.init(jax.random.key(0), BATCHES[0]))
    variables["batch_stats"] = {"mean": jnp.full(1, 100.0), "var": jnp.ones(1)}
    new = recompute(model, container(variables), iter(BATCHES))
    np.testing.assert_allclose(jax.tree.leaves(new["batch_stats"]), [[3.5], [2.5]], rtol=2e-6)
    assert type(new) is type(container(variables))
    assert variables["batch_stats"]["mean"] == 100


def test_frozen_layers_and_spectral_vectors_keep_their_values():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=True, epsilon=0, name="frozen")(x)
            x = nn.BatchNorm(use_running_average=False, name="live")(x)
            return nn.SpectralNorm(nn.Dense(3), name="spectral")(x, update_stats=True)

    variables = Network().init(jax.random.key(0), BATCHES[0])
    old = variables["batch_stats"]
    old["frozen"] = {"mean": jnp.full(1, 1.5), "var": jnp.full(1, 4.0)}
    new = recompute(Network(), variables, BATCHES)["batch_stats"]
    np.testing.assert_allclose(
        jax.tree.leaves(new["live"]), [[(3.5 - 1.5) / 2], [2.5 / 4]], rtol=2e-6
    )
    assert_same_bits([new["frozen"], new["spectral"]], [old["frozen"], old["spectral"]])


def test_mistakes_are_named():
    model = nn.BatchNorm(use_running_average=False)
    variables = model.init(jax.random.key(0), BATCHES[0])
    with pytest.raises(ValueError, match="batches is empty"):
        recompute(model, variables, [])
    with pytest.raises(ValueError, match="no 'batch_stats'"):
        recompute(model, variables["params"], BATCHES)
    with pytest.raises(ValueError, match="returned batch_stats has no leaf at 'mean'"):
        oe.linen.recompute_batch_stats(lambda variables, batch: variables, variables, BATCHES)


def test_train_state_with_dropout_tied_scanned_and_frozen_layers():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x = nn.BatchNorm(use_running_average=False)(nn.Dense(4)(x))
            return nn.Dropout(0.5, deterministic=False)(x), None

    class Network(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(5, 4)
            axes, rngs = {"params": 0, "batch_stats": 0}, {"params": True, "dropout": True}
            blocks = nn.scan(Block, variable_axes=axes, split_rngs=rngs, length=2)(name="blocks")
            return embed.attend(blocks(nn.Dense(4, name="frozen")(embed(tokens)), None)[0])

    def forward(variables, tokens):
        return Network().apply(variables, tokens, mutable="batch_stats", rngs=jax.random.key(1))

    @jax.jit
    def train_step(state, stats):
        def loss(params):
            logits, new = forward({"params": params, **stats}, tokens)
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean(), new

        grads, stats = jax.grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads), stats

    tokens = jnp.arange(15) % 5
    stats, params = flax.core.pop(Network().init(jax.random.key(0), tokens), "params")
    tx = optax.partition(
        {False: optax.chain(oe.nadamw(0.1), oe.ema(0.5)), True: optax.set_to_zero()},
        {name: name == "frozen" for name in params},
    )
    state, expected = TrainState.create(apply_fn=None, params=params, tx=tx), params
    for _ in range(3):
        state, stats = train_step(state, stats)
        expected = optax.incremental_update(state.params, expected, 0.5)
    averaged = oe.ema_params(state.opt_state, state.params)
    assert optax.tree.allclose(averaged, expected, atol=1e-6)
    assert_same_bits(averaged["frozen"], params["frozen"])

    apply_fn = lambda variables, batch: forward(variables, batch)[1]["batch_stats"]  # noqa: E731
    new = oe.linen.recompute_batch_stats(apply_fn, {"params": averaged, **stats}, [tokens])
    x = averaged["Embed_0"]["embedding"][tokens] @ params["frozen"]["kernel"]
    first = jax.tree.map(lambda leaf: leaf[0], averaged["blocks"]["Dense_0"])
    mean = new["batch_stats"]["blocks"]["BatchNorm_0"]["mean"][0]
    np.testing.assert_allclose(mean, (x @ first["kernel"] + first["bias"]).mean(0), atol=1e-5)


@pytest.mark.parametrize("boxed", [nn.with_partitioning, nn.with_logical_partitioning])
def test_low_memory_gives_top_a_box_that_leaves_its_row_whole(boxed):
    model = nn.Dense(64, kernel_init=boxed(nn.initializers.zeros, ("x", "y")))
    tx = oe.low_memory(optax.adam(0.5), "int8")
    state = TrainState.create(
        apply_fn=None, params=model.init(jax.random.key(0), jnp.ones(8)), tx=tx
    )
    specs = nn.get_partition_spec(state).opt_state.inner_state[0].nu["params"]["kernel"]
    assert tuple(map(tuple, specs)) == (("x", "y"), ("x", None))

    step = jax.jit(lambda state: state.apply_gradients(grads=optax.tree.ones_like(state.params)))
    saved = flax.serialization.to_bytes(step(state))
    new = step(flax.serialization.from_bytes(state, saved))
    assert jax.tree.structure(new) == jax.tree.structure(state)
    assert new.params["params"]["kernel"].value.mean() == pytest.approx(-1, rel=0.01)
