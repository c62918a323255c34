"""The core's options, on NNX's Variables."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_ema as oe
from tests.ema.test_offload import assert_offloaded, both, memories
from tests.helpers import assert_same_bits, cpu_mesh, through_orbax


@pytest.mark.versions
@pytest.mark.parametrize("as_tree", [False, True])
def test_stacked_biases_neither_decay_nor_are_averaged(as_tree):
    model = nnx.vmap(lambda key: nnx.Linear(3, 3, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0))
    )
    nnx.update(model, optax.tree.ones_like(nnx.state(model)))
    mask = oe.weight_decay_mask(nnx.state(model)) if as_tree else oe.weight_decay_mask
    tx = optax.chain(oe.nadamw(mask=mask), oe.ema(mask=mask))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, optax.tree.zeros_like(nnx.state(model)))
    assert jnp.all(model.kernel[...] < 1)
    assert jnp.all(model.bias[...] == 1)
    assert [x.shape for x in jax.tree.leaves(optimizer.opt_state[1].ema_params)] == [(2, 3, 3)]


def test_exclude_reads_nnx_paths_alike_with_and_without_variables():
    state = nnx.state(nnx.Sequential(*(nnx.Linear(1, 1, rngs=nnx.Rngs(0)) for _ in range(2))))
    for params in (state, nnx.as_pure(state)):
        mask = oe.weight_decay_mask(params, exclude="layers/1/kernel")
        assert jax.tree.leaves(mask) == [False, True, False, False]


@pytest.mark.versions
@pytest.mark.parametrize("as_saved", [lambda state: state, lambda state: nnx.to_pure_dict(state)])
def test_an_nnx_checkpoint_without_a_template(tmp_path, as_saved):
    model = nnx.Sequential(nnx.Linear(2, 2, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0)))
    tx = optax.chain(optax.sgd(1.0), oe.ema(0.5, mask=oe.weight_decay_mask))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, optax.tree.ones_like(nnx.state(model)))
    saved = through_orbax(tmp_path, as_saved(nnx.state(optimizer)))
    nnx.update(model, oe.ema_params(saved, nnx.state(model)))
    assert np.all(model.layers[0].kernel[...] == -0.5)
    assert np.all(model.layers[0].bias[...] == -1)


@pytest.mark.usefixtures("on_the_cpu", "standard_promotion")
@pytest.mark.parametrize("devices", [1, 4])
def test_offload_with_annotations_and_donation(devices):
    @nnx.jit(donate_argnums=(0, 1))
    def train_step(model, optimizer):
        optimizer.update(model, optax.tree.ones_like(nnx.state(model)))

    def run(tx):
        with jax.set_mesh(cpu_mesh((devices,))):
            init = nnx.with_partitioning(nnx.initializers.normal(), ("x", None))
            model = nnx.Linear(4, 2, kernel_init=init, rngs=nnx.Rngs(0))
            optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
            for _ in range(3):
                train_step(model, optimizer)
            return optimizer.opt_state, nnx.state(oe.nnx.ema_model(model, optimizer))

    (state, averaged), expected = map(run, both())
    assert_offloaded(state)
    assert memories(averaged) == {"device"}
    assert state[1].ema_params["kernel"].sharding.shard_shape((4, 2)) == (4 // devices, 2)
    assert_same_bits(*map(jax.tree.leaves, ((state, averaged), expected)))


@pytest.mark.parametrize(
    "mask",
    [
        nnx.PathContains("encoder"),
        nnx.Not(nnx.PathContains("encoder")),
        nnx.LoRAParam,
        (nnx.Param, nnx.BatchStat),
        "encoder",
        ...,
        lambda path, variable: True,
    ],
)
def test_a_filter_as_a_mask_gets_an_error_that_shows_a_mask(mask):
    for factory in (oe.ema, oe.nadamw, functools.partial(oe.add_decoupled_weight_decay, 1, 1)):
        with pytest.raises(TypeError, match="NNX filter.* mask=lambda") as error:
            factory(mask=mask)
    shown = eval(str(error.value).split(" mask=")[1])
    model = nnx.Dict(encoder=nnx.Param(jnp.ones(2)), head=nnx.Param(jnp.ones(3)))
    optimizer = nnx.Optimizer(model, oe.ema(mask=shown), wrt=nnx.Param)
    assert [x.size for x in jax.tree.leaves(optimizer.opt_state.ema_params)] == [2]


@pytest.mark.versions
@pytest.mark.usefixtures("on_the_cpu", "standard_promotion")
@pytest.mark.parametrize("explicit", [False, True])
def test_an_offloaded_average_takes_the_optimizers_sharding(explicit):
    with jax.set_mesh(cpu_mesh(explicit=explicit)):
        metadata = {"out_sharding": (None, None), "optimizer_sharding": ("x", None)}
        model = nnx.Dict(kernel=nnx.Param(jnp.zeros((8, 2)), **metadata))
        tx = optax.chain(optax.sgd(1.0), oe.ema(0.5, compensated=True, offload=True))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for expected in (0, -0.5):
            assert_offloaded(optimizer.opt_state)
            for leaf in jax.tree.leaves(optimizer.opt_state[1][2:]):
                assert leaf.sharding.shard_shape((8, 2)) == (2, 2)
            assert np.all(oe.nnx.ema_model(model, optimizer).kernel[...] == expected)
            nnx.jit(nnx.Optimizer.update)(optimizer, model, optax.tree.ones_like(nnx.state(model)))
        if explicit:  # There a sharding is part of a type, which the model's code relies on.
            with pytest.warns(UserWarning, match="on the host"):
                averaged = oe.nnx.EMA(model, oe.ema(offload=True)).apply_to(model)
            assert averaged.kernel[...].is_fully_replicated


def test_the_averaged_model_of_a_wrong_chain_is_refused():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.chain(oe.ema(), optax.adam(0.1)), wrt=nnx.Param)
    for read in (oe.nnx.ema_model, oe.nnx.copy_to, lambda model, _: oe.ema_params(optimizer)):
        with pytest.raises(ValueError, match="comes before the optimizer"):
            read(model, optimizer)


def test_a_mask_function_that_looks_for_variables_is_not_asked_again():
    def all_but_lora(params):
        is_variable = lambda node: isinstance(node, nnx.Variable)  # noqa: E731
        return jax.tree.map(lambda x: type(x) is not nnx.LoRAParam, params, is_leaf=is_variable)

    model = nnx.LoRALinear(1, 1, lora_rank=1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, oe.ema(0.5, mask=all_but_lora), wrt=nnx.Param)
    optimizer.update(model, optax.tree.ones_like(nnx.state(model)))
    averaged = oe.nnx.ema_model(model, optimizer)
    assert (averaged.bias[...], averaged.lora.lora_b[...]) == (0.5, 1)
