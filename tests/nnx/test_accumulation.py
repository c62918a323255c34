"""`nnx.accumulated_value_and_grad`, beside a Python loop over `nnx.value_and_grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from tests.gradients.model import assert_close
from tests.helpers import cpu_mesh, refused

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = np.random.default_rng(0).normal(size=(4, 8, 4)).astype(np.float32)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.LoRALinear(4, 4, lora_rank=1, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(jnp.tanh(self.norm(self.linear(x))))


def make_stack(layers=2):
    keys = jax.random.split(jax.random.key(0), layers)
    return nnx.vmap(lambda key: Block(nnx.Rngs(key)))(keys)


def stack_loss(stack, x):
    run_layers = nnx.scan(nnx.remat(lambda x, block: block(x)), out_axes=nnx.Carry)
    return jnp.mean((run_layers(x, stack) - 1) ** 2)


def python_loop(loss_fn, model, *args, weights, wrt=nnx.Param):
    value_and_grad = nnx.jit(nnx.value_and_grad(loss_fn, argnums=nnx.DiffState(0, wrt)))
    results = [value_and_grad(model, x, *args) for x, w in zip(X, weights, strict=True) if w]
    shares = [weight for weight in weights if weight]
    return jax.tree.map(lambda *values: np.average(values, 0, shares), *results)


def changing_state(*objects):
    return nnx.state(objects, nnx.Any(nnx.BatchStat, nnx.RngCount))


@pytest.mark.versions
@pytest.mark.parametrize("wrt", [nnx.Param, nnx.LoRAParam])
@pytest.mark.parametrize("jit", [False, True])
def test_streams_and_statistics_advance_as_in_a_loop_but_not_on_padding(jit, wrt):
    model, expected_model, weights = make_stack(), make_stack(), [2, 0, 5, 1]
    value_and_grad = oe.nnx.accumulated_value_and_grad(stack_loss, wrt=wrt)
    run = nnx.jit(value_and_grad) if jit else value_and_grad
    padded = X * np.float32([1, np.nan, 1, 1])[:, None, None]
    actual = run(model, padded, weights=np.array(weights))

    assert_close(actual, python_loop(stack_loss, expected_model, weights=weights, wrt=wrt))
    assert_close(changing_state(model), changing_state(expected_model))
    assert model.dropout.rngs.count[...].tolist() == [3, 3]


def test_further_arguments_advance_too_and_may_be_anything():
    def loss_fn(model, x, rngs, metric, axes, name):
        loss = jnp.mean(model(x + rngs.normal(x.shape)).sum(tuple(axes)) ** 2)
        metric.update(**{name: loss})
        return loss

    def make():
        rngs = nnx.Rngs(0)
        return nnx.Linear(4, 2, rngs=rngs), rngs, nnx.metrics.Average()

    (model, *args), (expected_model, *expected_args) = make(), make()
    actual = oe.nnx.accumulated_value_and_grad(loss_fn)(model, X, *args, np.array([1]), "values")

    def with_constants(*arguments):
        return loss_fn(*arguments, [1], "values")

    assert_close(
        actual, python_loop(with_constants, expected_model, *expected_args, weights=[1] * 4)
    )
    assert args[0].default.count[...] == expected_args[0].default.count[...]
    assert_close(args[1].compute(), actual[0])


def test_a_whole_step_with_a_tied_variable_under_plain_jit():
    def make():
        linear = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        model = nnx.Sequential(linear, jnp.tanh, linear)
        tx = oe.apply_if_finite(optax.chain(oe.clip_by_global_norm(1), optax.sgd(1), oe.ema()), 5)
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    def loss_fn(model, x):
        return jnp.mean(model(x) ** 2), x.sum()

    @jax.jit
    def step(graphdef, state):
        model, optimizer = nnx.merge(graphdef, state)
        (_, sums), grads = oe.nnx.accumulated_value_and_grad(loss_fn, has_aux=True)(model, X)
        optimizer.update(model, grads)
        return sums, nnx.state((model, optimizer))

    model, optimizer = make()
    optimizer.update(model, nnx.grad(loss_fn, has_aux=True)(model, X)[0])
    sums, state = step(*nnx.split(make()))
    assert_close(jax.tree.leaves(state), jax.tree.leaves(nnx.state((model, optimizer))))
    np.testing.assert_allclose(sums, X.sum((1, 2)), rtol=1e-5)


@pytest.mark.versions
def test_the_loop_carries_no_frozen_weight():
    graphdef, state = nnx.split(make_stack(layers=3))
    value_and_grad = oe.nnx.accumulated_value_and_grad(stack_loss, wrt=nnx.LoRAParam)
    program = jax.make_jaxpr(lambda state: value_and_grad(nnx.merge(graphdef, state), X))(state)
    (loop,) = (equation for equation in program.eqns if equation.primitive.name == "scan")
    shapes = [variable.aval.shape for variable in loop.outvars]
    assert (3, 4, 1) in shapes
    assert (3, 4, 4) not in shapes


def test_a_frozen_parameter_that_the_loss_assigns_to_does_change():
    model = nnx.Dict(w=nnx.LoRAParam(jnp.float32(1)), codebook=nnx.Param(jnp.float32(0)))

    def loss_fn(model, x):
        model.codebook[...] += x
        return model.w * model.codebook

    value_and_grad = oe.nnx.accumulated_value_and_grad(loss_fn, wrt=nnx.LoRAParam)
    loss, _ = value_and_grad(model, np.float32([1, 2]))
    assert (loss, model.codebook[...]) == (2, 3)


@pytest.mark.parametrize("kind", [{"ref": True}, {"hijax": True}])
def test_variables_of_other_kinds(kind):
    def loss_fn(model, x):
        model.total[...] += x
        return model.w[...] * x

    model = nnx.Dict(
        w=nnx.Param(jnp.float32(1), **kind), total=nnx.BatchStat(jnp.float32(0), **kind)
    )
    _, grads = oe.nnx.accumulated_value_and_grad(loss_fn)(model, np.float32([1, 2]))
    assert (grads["w"][...], model.total[...]) == (1.5, 3)


@pytest.mark.versions
@pytest.mark.usefixtures("on_the_cpu")
def test_under_shard_map_a_devices_own_state_skips_its_padding_and_a_shared_one_stays_shared():
    def loss_fn(model, x):
        model.previous[...] = model.total[...]  # It varies only from the second micro-batch on.
        model.total[...] += x.sum()
        model.calls[...] += 1
        return model.w[...] * x.sum()

    def step(x):
        zeros = {name: nnx.BatchStat(jnp.float32(0)) for name in ("previous", "total", "calls")}
        model = nnx.Dict(w=nnx.Param(jnp.float32(1)), **zeros)
        value_and_grad = oe.nnx.accumulated_value_and_grad(loss_fn, axis_name="x")
        _, grads = value_and_grad(model, x, weights=x[:, 0] > 0)
        return grads["w"][...], model.calls[...], model.total[None], model.previous[None]

    run = jax.shard_map(
        step, mesh=cpu_mesh(), in_specs=P(None, "x"), out_specs=(P(), P(), P("x"), P("x"))
    )
    results = jax.jit(run)(np.float32([[0, 1, 2, 0], [0, 0, 0, 0], [0, 3, 0, 6]]))
    assert [result.tolist() for result in results] == [3, 2, [0, 4, 2, 6], [0, 1, 0, 0]]


def test_a_new_variable_is_an_error_whose_remedy_works():
    def sowing(model, x):
        model.seen = nnx.Intermediate(x.max())
        return model(x).mean()

    def popping(model, x):
        return sowing(model, x), nnx.pop(model, nnx.Intermediate)

    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    with refused("adds or removes the Variable 'seen.*nnx.pop"):
        oe.nnx.accumulated_value_and_grad(sowing)(model, X)
    assert not hasattr(model, "seen")
    (_, sown), _ = oe.nnx.accumulated_value_and_grad(popping, has_aux=True)(model, X)
    assert_close(jax.tree.leaves(sown), [X.max((1, 2))])


def test_other_mistakes():
    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="Use optax_ema.nnx.accumulated_value_and_grad"):
        oe.accumulated_value_and_grad(stack_loss)(model, X)
    with refused("pass a wrt that selects"):
        oe.nnx.accumulated_value_and_grad(stack_loss, wrt=nnx.LoRAParam)(model, X)

    scale_type = nnx.variable_type_from_name("_overwrite_with_gradient", allow_register=True)
    model.scale = scale_type(jnp.ones(1))
    with refused("fp8 layers"):
        oe.nnx.accumulated_value_and_grad(stack_loss, wrt=(nnx.Param, scale_type))(model, X)
