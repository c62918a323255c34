"""The batch statistics of a model on the averaged weights."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optax_ema as oe
from tests.helpers import assert_same_bits, refused

pytestmark = pytest.mark.usefixtures("standard_promotion")

BATCHES = jnp.array([[[0.0], [2.0]], [[4.0], [8.0]]])  # Their means are 1 and 6.
SGD = optax.chain(optax.sgd(1.0), oe.ema(0.5))
NEEDS_BATCHES = "statistics at 'norm'.*batch_stats=.*\"live\".*right if they are frozen"


class Model(nnx.Module):
    def __init__(self):
        self.shift = nnx.Param(jnp.zeros(1))
        self.norm = nnx.BatchNorm(1, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.norm(x + self.shift[...])


def stepped(tx=SGD, wrt=nnx.Param, make=Model):
    """After a step of plain SGD, each trained weight has fallen by 1, and its EMA by 0.5."""
    model = make()
    optimizer = nnx.Optimizer(model, tx, wrt=wrt)
    optimizer.update(model, optax.tree.ones_like(nnx.state(model, wrt)))
    model.norm.mean[...] = jnp.full(1, 100.0)
    return model, optimizer


def by_ema_model(model, optimizer, **options):
    return oe.nnx.ema_model(model, optimizer, **options).norm.mean[...]


def by_copy_to(model, optimizer, **options):
    oe.nnx.copy_to(model, optimizer, **options)
    return model.norm.mean[...]


def by_average_parameters(model, optimizer, **options):
    with oe.nnx.average_parameters(model, optimizer, **options):
        mean = model.norm.mean[...]
    assert model.norm.mean[...] == 100
    return mean


each_reader = pytest.mark.parametrize("mean_of", [by_ema_model, by_copy_to, by_average_parameters])


@each_reader
def test_live_statistics_are_refused_and_each_remedy_works(mean_of):
    model, optimizer = stepped()
    before = jax.tree.leaves(nnx.state(model))
    with refused(NEEDS_BATCHES):
        mean_of(model, optimizer)
    with refused("batches is empty"):
        mean_of(model, optimizer, batch_stats=[])
    assert_same_bits(jax.tree.leaves(nnx.state(model)), before)
    assert mean_of(*stepped(), batch_stats="live") == 100
    assert mean_of(*stepped(), batch_stats=iter(BATCHES)) == 3.5 - 0.5


@each_reader
def test_forward_says_how_to_run_a_batch(mean_of):
    batches = [{"x": x} for x in BATCHES]
    forward = lambda model, batch: model(batch["x"])  # noqa: E731
    assert mean_of(*stepped(), batch_stats=batches, forward=forward) == 3


def labels(params):
    return jax.tree.map_with_path(lambda path, _: "norm" in str(path), params)


def frozen_by_label(trained):
    return optax.partition({False: trained, True: optax.set_to_zero()}, labels)


@pytest.mark.parametrize(
    ("tx", "wrt"),
    [
        (SGD, nnx.PathContains("shift")),
        (frozen_by_label(SGD), nnx.Param),
        (optax.chain(frozen_by_label(optax.adam(0.1)), oe.ema()), nnx.Param),
    ],
)
def test_a_frozen_layer_keeps_its_statistics(tx, wrt):
    assert by_ema_model(*stepped(tx, wrt)) == 100


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.sgd(1.0), oe.ema(mask={"shift": True, "norm": False})),
        optax.partition({False: optax.chain(oe.nadam(), oe.ema()), True: optax.sgd(1.0)}, labels),
        optax.partition({True: SGD, False: optax.set_to_zero()}, labels),
    ],
)
def test_a_layer_that_trains_is_not_taken_for_frozen(tx):
    with refused(NEEDS_BATCHES):
        by_ema_model(*stepped(tx))


def test_plain_sgd_beside_adam_and_a_freezing_label_is_not_taken_for_frozen():
    groups = {False: optax.adam(0.1), True: optax.sgd(1.0), 2: optax.set_to_zero()}
    with refused(NEEDS_BATCHES):
        by_ema_model(*stepped(optax.chain(optax.partition(groups, labels), oe.ema())))


def test_recomputing_leaves_the_statistics_of_a_frozen_backbone():
    class OnBackbone(Model):
        def __init__(self):
            super().__init__()
            self.backbone = nnx.BatchNorm(1, use_running_average=True, epsilon=0, rngs=nnx.Rngs(0))
            self.backbone.mean[...] = jnp.full(1, 10.0)

        def __call__(self, x):
            return super().__call__(self.backbone(x))

    trained = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("backbone")))
    averaged = oe.nnx.ema_model(*stepped(wrt=trained, make=OnBackbone), batch_stats=BATCHES)
    assert (averaged.backbone.mean[...], averaged.norm.mean[...]) == (10, 3.5 - 10 - 0.5)


def test_a_teacher_keeps_the_live_statistics():
    assert oe.nnx.teacher(*stepped()).norm.mean[...] == 100


def test_bad_arguments():
    model, optimizer = stepped()
    for bad in ("frozen", True, {"mean": BATCHES}):
        with pytest.raises(TypeError, match="Pass an iterable of training batches"):
            oe.nnx.ema_model(model, optimizer, batch_stats=bad)
    with refused("forward has no batches"):
        oe.nnx.ema_model(model, optimizer, batch_stats="live", forward=print)
    with pytest.raises(TypeError, match="cannot be recomputed under jit"):
        nnx.jit(lambda *pair: by_ema_model(*pair, batch_stats=BATCHES))(model, optimizer)
