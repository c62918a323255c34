"""What the manual's pitfalls and recipes say in words alone."""

import digits
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import optax_ema as oe
from tests.helpers import averages

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_flatten_hides_half_precision_weights_from_an_average():
    def moves(tx):
        params = {"kernel": jnp.ones(1000, jnp.bfloat16), "scale": jnp.ones(1)}
        updates, _ = tx.update(optax.tree.full_like(params, 2**-10), tx.init(params), params)
        return jnp.any(optax.apply_updates(params, updates)["kernel"] > 1)

    assert moves(oe.ema())
    assert not moves(optax.flatten(oe.ema()))
    assert moves(optax.chain(optax.flatten(oe.ema()), oe.stochastic_rounding()))


def test_a_fresh_state_rounds_an_equal_update_alike_unless_its_count_is_carried():
    tx, weights = oe.stochastic_rounding(), jnp.ones(1000, jnp.bfloat16)
    small = jnp.full_like(weights, 2**-10)
    first, state = tx.update(small, tx.init(weights), weights)
    assert jnp.array_equal(tx.update(small, tx.init(weights), weights)[0], first)
    carried = optax.tree.set(tx.init(weights), rounding_count=state.rounding_count)
    assert not jnp.array_equal(tx.update(small, carried, weights)[0], first)


def test_a_train_state_with_fp8_layers():
    layer = linen.Dense(4, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    variables = jax.jit(layer.init)(jax.random.key(0), jnp.ones((2, 4)))
    state = TrainState.create(apply_fn=layer.apply, params=variables, tx=oe.ema())
    averaged = state.params | {"params": oe.ema_params(state.opt_state, state.params["params"])}
    assert jax.tree.structure(averaged) == jax.tree.structure(variables)


def test_the_first_update_mends_a_variable_that_overrides_get_value():
    class Doubled(nnx.Param):
        def get_value(self, **options):
            return 2 * super().get_value(**options)

    model = nnx.Dict(w=Doubled(jnp.ones(1)))
    optimizer = nnx.Optimizer(model, oe.ema(0.999), wrt=nnx.Param)
    assert oe.nnx.ema_model(model, optimizer).w.get_value() == 2
    optimizer.update(model, optax.tree.zeros_like(nnx.state(model)))
    assert oe.nnx.ema_model(model, optimizer).w.get_value() == model.w.get_value() == 2


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (oe.ema(lambda n: jnp.where((n + 1) % 3 == 0, 0.0, 1.0)), [0, 0, 3, 3, 3, 6]),
        (oe.ema(0.0, update_every=3), [1, 1, 1, 4, 4, 4]),
    ],
)
def test_when_a_target_network_is_copied(tx, expected):
    assert averages(tx, 0.0, [1, 2, 3, 4, 5, 6]).tolist() == expected


def test_resuming_a_schedule_from_weights_alone():
    def first_step(tx, count):
        return -float(tx.update(1.0, optax.tree.set(tx.init(1.0), count=jnp.int32(count)))[0])

    rate, right = optax.linear_schedule(0.2, 0.0, 10_000), first_step(oe.nadam(0.1), 0)
    assert round(first_step(oe.nadam(rate), 5000) / right) == 34
    assert first_step(oe.nadam(lambda n: rate(n + 5000)), 0) == pytest.approx(right)
    assert first_step(oe.nadam(rate, per_leaf_count=True), 5000) == pytest.approx(right)


def test_a_label_gives_a_new_head_an_average_of_its_own():
    swa = oe.presets.swa()
    old = swa.init({"body": 0.0})._replace(ema_count=jnp.int32(100_000))
    own = optax.partition({"old": swa, "new": swa}, {"body": "old", "head": "new"})
    state = oe.migrate(own.init({"body": 0.0, "head": 0.0}), old).opt_state
    averaged = oe.ema_params(oe.update_ema(own, state, {"body": 1.0, "head": 1.0}))
    assert averaged == pytest.approx({"body": 1 / 100_001, "head": 1}, rel=1e-3)


@pytest.mark.long
@pytest.mark.usefixtures("standard_promotion")
def test_on_digits_recomputed_statistics_beat_the_live_ones():
    train, held_out = digits.load()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        lambda x: x.reshape(len(x), -1),
        nnx.Linear(784, 128, rngs=rngs),
        nnx.BatchNorm(128, rngs=rngs),
        nnx.relu,
        nnx.Linear(128, 128, rngs=rngs),
        nnx.BatchNorm(128, rngs=rngs),
        nnx.relu,
        nnx.Linear(128, 10, rngs=rngs),
    )
    tx = optax.chain(optax.adamw(3e-2), oe.ema(0.999, debias=True))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def train_step(model, optimizer, batch):
        optimizer.update(model, nnx.grad(digits.classifier_loss)(model, batch))

    for step in range(1000):
        train_step(model, optimizer, digits.batch(train, step))

    def accuracy(batch_stats):
        averaged = oe.nnx.ema_model(model, optimizer, batch_stats=batch_stats)
        averaged.eval()
        return np.mean(averaged(held_out.images).argmax(-1) == held_out.labels)

    recomputed = accuracy([digits.batch(train, step).images for step in range(20)])
    assert recomputed > 0.95
    assert recomputed > accuracy("live") + 0.01
