import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_ema as oe
from tests.helpers import assert_same_bits, cpu_mesh, sgd_with_half, through_orbax
from tests.nnx.test_model import TRAINED, X, assert_holds, snapshot, trained

pytestmark = pytest.mark.usefixtures("standard_promotion")


class Noisy(nnx.Module):
    """It gives the masks of a plain layer, a stacked one, and one that each call splits."""

    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.weight = nnx.Param(jnp.ones(()))
        self.plain, self.split = (nnx.Dropout(0.5, rngs=rngs) for _ in range(2))
        keys = jax.random.split(rngs())
        self.stack = nnx.vmap(lambda key: nnx.Dropout(0.5, rngs=nnx.Rngs(key)))(keys)

    def __call__(self):
        draw = lambda layer: layer(jnp.ones(4096)) > 0  # noqa: E731
        split = nnx.split_rngs(splits=2)(nnx.vmap(draw))(self.split)
        return jnp.stack([draw(self.plain), *nnx.vmap(draw)(self.stack), *split])


def noisy(seed=0):
    model = Noisy(seed)
    return model, nnx.Optimizer(model, sgd_with_half(), wrt=nnx.Param)


@nnx.jit(donate_argnums=(0, 1))
def taught_step(model, optimizer):
    def loss(model):
        teacher = oe.nnx.teacher(model, optimizer)
        return model.weight[...], jnp.stack([teacher(), teacher(), model()])

    grads, masks = nnx.grad(loss, has_aux=True)(model)
    optimizer.update(model, grads)
    return masks


def assert_independent(masks):
    for a, b in itertools.combinations(np.reshape(masks, (-1, 4096)), 2):
        assert 0.46 < np.mean(a == b) < 0.54


def test_every_mask_is_new_and_the_students_are_as_without_it_also_after_a_resume(tmp_path):
    first, alone, resumed = noisy(), Noisy(), noisy(seed=1)
    masks = [taught_step(*first) for _ in range(2)]
    nnx.update(resumed, through_orbax(tmp_path, nnx.state(first), nnx.state(resumed)))
    masks += [taught_step(*resumed) for _ in range(2)]
    assert_independent(masks)
    np.testing.assert_array_equal([each[-1] for each in masks], [alone() for _ in masks])
    np.testing.assert_array_equal(taught_step(*first), masks[2])


@pytest.mark.versions
def test_a_second_teacher_has_the_first_ones_streams_until_the_student_draws():
    model, optimizer = noisy()
    first, second = (oe.nnx.teacher(model, optimizer)() for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert_independent([first, model(), oe.nnx.teacher(model, optimizer)()])


@pytest.mark.parametrize("make", [oe.nnx.teacher, lambda m, _: oe.nnx.EMA(m).apply_to(m)])
def test_streams_that_were_restored_as_numpy_and_bare_key_data(make):
    model, alone = (nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2))
    model.rngs.key.set_value(np.array(jax.random.key_data(model.rngs.key[...])))
    model.rngs.count.set_value(np.zeros((), np.uint32))
    optimizer, ones = nnx.Optimizer(model, oe.ema(), wrt=nnx.Param), jnp.ones(4096)
    theirs = make(model, optimizer)(ones)
    # NNX adds to a NumPy count in place while JAX may still be reading it, so a draw would race.
    model.rngs.count.set_value(jnp.array(model.rngs.count[...]))
    own = model(ones)
    assert_independent([theirs, own])
    np.testing.assert_array_equal(own, alone(ones))


@pytest.mark.parametrize(
    "make", [oe.nnx.teacher, functools.partial(oe.nnx.ema_model, batch_stats="live")]
)
def test_statistics_that_were_restored_as_numpy_are_not_written_into(make):
    model = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    model.mean.set_value(np.zeros(4, np.float32))
    make(model, nnx.Optimizer(model, oe.ema(), wrt=nnx.Param))(X)
    assert not model.mean[...].any()


def test_ema_model_has_streams_of_its_own_too():
    model, optimizer = noisy()
    assert_independent([oe.nnx.ema_model(model, optimizer)(), model()])


@pytest.mark.parametrize(
    "make", [oe.nnx.teacher, functools.partial(oe.nnx.ema_model, share_frozen=True)]
)
def test_the_gradient_does_not_pass_through_a_weight_that_is_masked_out(make):
    model = nnx.Dict(e=nnx.Param(jnp.array(2.0)), h=nnx.Param(jnp.array(3.0)))
    optimizer = nnx.Optimizer(model, oe.ema(mask={"e": False, "h": True}), wrt=nnx.Param)

    def loss(model):
        teacher = make(model, optimizer)
        return (model.e[...] * model.h[...] - (1 + teacher.e[...] * teacher.h[...])) ** 2 / 2

    assert jax.tree.leaves(nnx.grad(loss)(model)) == [-3, -2]


def test_it_is_the_average_and_neither_a_gradient_nor_a_change_reaches_any_variable():
    model, optimizer, average = trained()
    before = snapshot(model, optimizer)
    assert_holds(oe.nnx.teacher(model, optimizer), average)

    def output(model, optimizer, x):
        teacher = oe.nnx.teacher(model, optimizer)
        training = teacher(x)
        teacher.eval()
        return jnp.sum(training * teacher(x))

    floats = nnx.All(nnx.Variable, lambda _, variable: variable.dtype == jnp.float32)
    argnums = (nnx.DiffState(0, floats), nnx.DiffState(1, floats), 2)
    *grads, of_x = nnx.jit(nnx.grad(output, argnums=argnums))(model, optimizer, X)
    assert len(jax.tree.leaves(grads)) > 3 * len(snapshot(model, only=TRAINED))
    assert not any(grad.any() for grad in jax.tree.leaves(grads))
    assert of_x.any()

    teacher = oe.nnx.teacher(model, optimizer)
    teacher.eval()
    nnx.jit(lambda teacher: None, donate_argnums=0)(teacher)
    assert_same_bits(snapshot(model, optimizer), before)
    assert not model.dropout.deterministic


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("explicit", [False, True])
def test_a_named_offloaded_average_of_a_sharded_bfloat16_model(explicit):
    averages = {"slow": oe.ema(0.75, offload=True), "fast": oe.primal_averaging(oe.ema(0.5), 0.5)}
    tx = optax.named_chain(("sgd", optax.sgd(1.0)), *reversed(averages.items()))
    with jax.set_mesh(cpu_mesh(explicit=explicit)):
        zeros = nnx.with_partitioning(nnx.initializers.zeros, ("x",))
        layer = nnx.Linear(4, 4, kernel_init=zeros, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        model = nnx.Sequential(layer, nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        optimizer.update(model, optax.tree.ones_like(nnx.state(model, nnx.Param)))
        for name, expected in (("fast", -0.5), ("slow", -0.75 / 4)):
            teacher = nnx.jit(functools.partial(oe.nnx.teacher, name=name))(model, optimizer)
            kernel = teacher.layers[0].kernel[...]
            assert np.all(np.asarray(kernel) == expected)
            assert (kernel.dtype, kernel.sharding.shard_shape((4, 4))) == (jnp.bfloat16, (1, 4))


@pytest.mark.usefixtures("on_the_cpu")
def test_a_jitted_step_holds_no_copy_of_the_weights():
    """Each matrix takes 1 MB, and the one that is trained needs a gradient of that size."""
    rngs = nnx.Rngs(0)
    frozen, head = (nnx.Linear(512, 512, rngs=rngs) for _ in range(2))
    model = nnx.Dict(frozen=frozen, head=head, dropout=nnx.Dropout(0.5, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.chain(oe.nadamw(), oe.ema()), wrt=TRAINED)

    def scratch(teach):
        def train_step(model, optimizer, x):
            def loss(model):
                run = lambda model: model.head(model.dropout(model.frozen(x)))  # noqa: E731
                target = run(oe.nnx.teacher(model, optimizer)) if teach else x
                return jnp.mean((run(model) - target) ** 2)

            optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, TRAINED))(model))

        jitted = nnx.jit(train_step, donate_argnums=(0, 1))
        memory = jitted.lower(model, optimizer, jnp.ones((2, 512))).compile().memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes

    assert scratch(True) < scratch(False) + 2**16 < 1.5 * 2**20


def test_a_teacher_takes_an_ema_object_and_its_statistics():
    model = nnx.BatchNorm(1, momentum=0.0, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    ema = oe.nnx.EMA(model, 0.5)
    model(jnp.full((2, 1), 4.0))
    model.bias[...] = jnp.full(1, 6, jnp.bfloat16)
    ema.update(model)

    @nnx.jit
    def run(model, ema):
        teacher = oe.nnx.teacher(model, ema)
        values = teacher.mean[...], teacher.bias[...]
        return values, nnx.grad(lambda model: oe.nnx.teacher(model, ema)(X[:, :1]).sum())(model)

    (mean, bias), grads = run(model, ema)
    assert (mean, bias, bias.dtype) == (2, 3, jnp.bfloat16)
    assert not any(map(np.any, jax.tree.leaves(grads)))
    assert ema.params["mean"][...] == 2
    with pytest.raises(TypeError, match="call its apply_to"):
        oe.nnx.ema_model(model, ema)
