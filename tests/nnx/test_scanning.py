"""A run of 12 layers goes to one scanned stack and back, in NNX and in Linen."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import optax_ema as oe
from tests.helpers import through_orbax

pytestmark = pytest.mark.usefixtures("standard_promotion")

LAYERS, WIDTH = 12, 3
TX = optax.chain(optax.adamw(optax.linear_schedule(0.01, 0.0, 20)), oe.ema())
BATCHES = np.random.default_rng(0).normal(size=(9, 4, WIDTH)).astype(np.float32)
# XLA compiles a scan and a loop to other sums.
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6)


class Apart(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(LAYERS)])

    def __call__(self, x):
        for layer in self.layers:
            x += jnp.tanh(layer(x))
        return x


class Scanned(nnx.Module):
    def __init__(self, axis):
        make = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)), out_axes=axis)
        self.axis, self.layers = axis, make(jax.random.split(jax.random.key(1), LAYERS))

    def __call__(self, x):
        scan = nnx.scan(in_axes=(nnx.Carry, self.axis), out_axes=nnx.Carry)
        return scan(lambda x, layer: x + jnp.tanh(layer(x)))(x, self.layers)


@nnx.jit
def nnx_step(model, optimizer, batch):
    optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(batch) ** 2))(model))


@pytest.mark.parametrize(
    "axis", [pytest.param(0, marks=pytest.mark.full), pytest.param(1, marks=pytest.mark.versions)]
)
def test_in_nnx(axis, tmp_path):
    def run(model, batches, saved=None):
        optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
        for target, old in zip((model, optimizer), saved or (), strict=False):
            state, *lists = oe.migrate(nnx.state(target), old, stacked={"layers": axis})
            assert lists == [(), ()]
            nnx.update(target, state)
        for batch in batches:
            nnx_step(model, optimizer, batch)
        return [nnx.state(model), nnx.state(optimizer)]

    first = through_orbax(tmp_path, run(Apart(0), BATCHES[:3]))
    last = run(Apart(2), BATCHES[6:], run(Scanned(axis), BATCHES[3:6], first))
    jax.tree.map(assert_close, last, run(Apart(0), BATCHES))


def test_a_whole_models_average_with_its_statistics_and_random_streams():
    def block(rngs):
        return nnx.Dict(norm=nnx.BatchNorm(2, rngs=rngs), dropout=nnx.Dropout(0.5, rngs=rngs))

    old = oe.nnx.EMA(nnx.Dict(layers=nnx.List(block(nnx.Rngs(n)) for n in range(3))))
    new = oe.nnx.EMA(nnx.Dict(layers=nnx.vmap(block)(nnx.Rngs(9).split(3))))
    new, started, dropped = oe.migrate(new, old, stacked={"layers": 0, "streams/layers": 0})
    assert started == dropped == ()
    keys = [
        streams["dropout"]["rngs"]["key"]
        for streams in (new.streams["layers"], old.streams["layers"][2])
    ]
    assert keys[0][2] == keys[1][...]


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _=None):
        return x + jnp.tanh(linen.Dense(WIDTH)(x)), None


class Network(linen.Module):
    axis: int | None = None

    @linen.compact
    def __call__(self, x):
        if self.axis is not None:
            options = {"variable_axes": {"params": self.axis}, "split_rngs": {"params": True}}
            return linen.scan(Block, length=LAYERS, **options)(name="layers")(x, None)[0]
        for index in range(LAYERS):
            x, _ = Block(name=f"layers_{index}")(x)
        return x


@jax.jit
def linen_step(state, batch):
    def loss(params):
        return jnp.mean(state.apply_fn({"params": params}, batch) ** 2)

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


@pytest.mark.parametrize("axis", [0, pytest.param(1, marks=pytest.mark.full)])
def test_in_linen_with_one_call_for_the_whole_train_state(axis, tmp_path):
    def run(model, seed, batches, saved=None):
        params = model.init(jax.random.key(seed), BATCHES[0])["params"]
        state = TrainState.create(apply_fn=model.apply, params=params, tx=TX)
        if saved:
            state, *lists = oe.migrate(state, saved, stacked={"layers": axis})
            assert lists == [(), ()]
        for batch in batches:
            state = linen_step(state, batch)
        return state

    apart = Network()
    first = through_orbax(tmp_path, run(apart, 0, BATCHES[:3]))
    last = run(apart, 2, BATCHES[6:], run(Network(axis), 1, BATCHES[3:6], first))
    jax.tree.map(assert_close, last, run(apart, 0, BATCHES))
