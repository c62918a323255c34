"""Accumulating on several devices, beside the large batch on one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from tests.gradients.model import (
    assert_close,
    large_batch,
    make_microbatches,
    make_params,
    mean_loss,
    token_counts,
    token_losses,
)
from tests.helpers import cpu_mesh, refused, relative_error

pytestmark = [pytest.mark.extras, pytest.mark.usefixtures("on_the_cpu")]

# Each column is a device's. The first has nothing but padding, and so has the last micro-batch.
MICROBATCHES = make_microbatches([[0, 0, 5, 1], [0, 4, 0, 1], [0, 2, 5, 0], [0, 0, 0, 0]])
ROWS = P(None, "x")
SHARDED = {"embedding": P("x"), "layers": P(None, "x")}


def accumulated(params, microbatches, loss_fn=mean_loss, **options):
    value_and_grad = oe.accumulated_value_and_grad(loss_fn, **options)
    return value_and_grad(params, microbatches, weights=token_counts(microbatches))


def on_each_device(function, param_specs=P(), rows=ROWS, mesh=None, **options):  # noqa: B008
    specs = {"in_specs": (param_specs, rows), "out_specs": (P(), param_specs)}
    return jax.jit(jax.shard_map(function, mesh=mesh or cpu_mesh(), **specs, **options))


def expected():
    return large_batch(make_params(), MICROBATCHES)


def gathered_loss(shards, microbatch):
    params = {
        "embedding": jax.lax.all_gather(shards["embedding"], "x", tiled=True),
        "layers": jax.lax.all_gather(shards["layers"], "x", axis=1, tiled=True),
    }
    return mean_loss(params, microbatch)


@pytest.mark.versions
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_gives_the_global_loss_and_gradient(check_vma):
    run = on_each_device(functools.partial(accumulated, axis_name="x"), check_vma=check_vma)
    assert_close(run(make_params(), MICROBATCHES), expected())


@pytest.mark.versions
def test_shard_map_with_sharded_parameters_that_the_loss_gathers():
    step = functools.partial(accumulated, loss_fn=gathered_loss, axis_name="x")
    assert_close(on_each_device(step, SHARDED)(make_params(), MICROBATCHES), expected())


def test_shard_map_over_two_axes():
    step = functools.partial(accumulated, axis_name=["x", "y"])
    run = on_each_device(step, rows=P(None, ("x", "y")), mesh=cpu_mesh((2, 2), ("x", "y")))
    assert_close(run(make_params(), MICROBATCHES), expected())


@pytest.mark.versions
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.usefixtures("each_platform")
def test_shard_map_in_half_precision(dtype):
    params = make_params(dtype)
    _, grads = on_each_device(functools.partial(accumulated, axis_name="x"))(params, MICROBATCHES)
    for name, grad in expected()[1].items():
        assert grads[name].dtype == dtype
        assert relative_error(grads[name], grad) < 0.03


def test_the_gradients_of_replicated_parameters_are_exchanged_once():
    run = on_each_device(functools.partial(accumulated, axis_name="x"))
    program = run.lower(make_params(), MICROBATCHES).compile().as_text()
    loops = program[: program.index("ENTRY")]
    assert " all-reduce(" in program
    assert " all-reduce(" not in loops


@pytest.mark.parametrize("mapped", [jax.pmap, jax.vmap])
def test_pmap_and_a_named_vmap(mapped):
    step = functools.partial(accumulated, axis_name="x")
    by_device = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1)[:, :, None], MICROBATCHES)
    results = mapped(step, axis_name="x", in_axes=(None, 0))(make_params(), by_device)
    assert_close(results, jax.tree.map(lambda leaf: np.stack([leaf] * 4), expected()))


@pytest.mark.parametrize("averages", [False, True])
def test_equal_weights_whether_or_not_the_loss_averages_over_the_devices(averages):
    def loss_fn(w, microbatch):
        x, key = microbatch
        loss = w * x.mean() + 0 * jax.random.normal(key[0])
        return jax.lax.pmean(loss, "x") if averages else loss

    keys = jax.random.split(jax.random.key(0), (2, 4))
    run = on_each_device(oe.accumulated_value_and_grad(loss_fn, axis_name="x"))
    assert run(jnp.float32(2), (jnp.arange(8.0).reshape(2, 4), keys)) == (7, 3.5)


def test_a_loss_over_all_devices_with_their_common_weights_needs_no_axis_name():
    def global_loss(params, microbatch):
        mask = microbatch["mask"].astype(float)
        total = (token_losses(params, microbatch["tokens"]) * mask).sum()
        return jax.lax.psum(total, "x") / jax.lax.psum(mask.sum(), "x")

    def step(params, microbatches):
        weights = jax.lax.psum(token_counts(microbatches), "x")
        return oe.accumulated_value_and_grad(global_loss)(params, microbatches, weights=weights)

    assert_close(on_each_device(step)(make_params(), MICROBATCHES), expected())


@pytest.mark.versions
def test_a_mean_of_each_devices_mean_is_an_error():
    with refused(re.escape("Pass axis_name=('x',)")):
        on_each_device(accumulated)(make_params(), MICROBATCHES)

    def averaged(params, microbatch):
        return jax.lax.pmean(mean_loss(params, microbatch), "x")

    step = functools.partial(accumulated, loss_fn=averaged, axis_name="x")
    with refused("same loss on all devices.*Remove its pmean"):
        on_each_device(step)(make_params(), MICROBATCHES)


def test_a_negative_weight_on_one_device_gives_nan_on_all():
    value_and_grad = oe.accumulated_value_and_grad(lambda w, x: w * x[0], axis_name="x")
    run = on_each_device(lambda w, x: value_and_grad(w, x, weights=x[:, 0]))
    assert np.isnan(run(jnp.float32(1), np.float32([[0, 0, -1, 0]]))).all()


def explicit_loss(params, microbatch):
    """Explicit axes need to be told how each product is sharded, so this gathers the weights."""
    x = params["embedding"].at[microbatch["tokens"]].get(out_sharding=P("x"))
    params = jax.reshard(params, P())
    x, _ = jax.lax.scan(lambda x, kernel: (x + jnp.tanh(x @ kernel), None), x, params["layers"])
    logits = x @ params["embedding"].T
    losses = jax.nn.logsumexp(logits, axis=-1) - logits[..., 0]
    mask = microbatch["mask"].astype(losses.dtype)
    return (losses * mask).sum() / mask.sum()


def placed(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


@pytest.mark.versions
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("specs", [SHARDED, P()])
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.usefixtures("each_platform")
def test_gradients_are_sharded_as_their_parameters(explicit, specs, dtype):
    mesh = cpu_mesh(explicit=explicit)
    params = placed(make_params(dtype), mesh, specs)
    step = functools.partial(accumulated, loss_fn=explicit_loss if explicit else mean_loss)
    with jax.set_mesh(mesh):
        _, grads = jax.jit(step)(params, placed(MICROBATCHES, mesh, ROWS))
    for name, grad in expected()[1].items():
        assert grads[name].sharding.is_equivalent_to(params[name].sharding, grad.ndim)
        assert relative_error(grads[name], grad) < (1e-5 if dtype == jnp.float32 else 0.03)


@pytest.mark.versions
@pytest.mark.parametrize("row_of", [lambda w, i: w[i], lambda w, i: w[1, :4].sum()])
def test_an_explicitly_sharded_parameter_may_be_indexed(row_of):
    def loss_fn(w, index):
        return row_of(w, index).sum()

    mesh = cpu_mesh(explicit=True)
    w = placed(jnp.ones((2, 8)), mesh, P(None, "x"))
    with jax.set_mesh(mesh):
        _, grad = jax.jit(oe.accumulated_value_and_grad(loss_fn))(w, np.int32([1, 1]))
        np.testing.assert_array_equal(grad, jax.grad(loss_fn)(w, 1))


def test_a_sharded_leading_axis_is_an_error_whose_remedy_works():
    mesh = cpu_mesh(explicit=True)
    microbatches = placed(MICROBATCHES, mesh, P("x"))
    step = jax.jit(functools.partial(accumulated, loss_fn=explicit_loss))
    with jax.set_mesh(mesh):
        with refused(re.escape("jax.reshard(microbatches, jax.P(None, 'x'))")):
            step(make_params(), microbatches)
        results = step(make_params(), jax.reshard(microbatches, jax.P(None, "x")))
    assert_close(results, expected())
