"""`low_memory` inside `nnx.Optimizer`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from tests.helpers import assert_same_bits, cpu_mesh, numbers, random_like, through_orbax, train

pytestmark = [pytest.mark.usefixtures("on_the_cpu", "standard_promotion"), pytest.mark.versions]

KERNEL = np.asarray(random_like(jnp.ones((64, 128), jnp.bfloat16), 0))
ADAMW = optax.adamw(0.1, mask=oe.weight_decay_mask)
TX = optax.chain(oe.low_memory(ADAMW, "int8"), oe.stochastic_rounding(), oe.ema(0.5))


def make(tx=TX, **metadata):
    model = nnx.Dict(kernel=nnx.Param(jnp.array(KERNEL), **metadata))
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


@nnx.jit(donate_argnums=1)
def step(model, optimizer):
    optimizer.update(model, jax.tree.map(lambda _: jnp.asarray(KERNEL), nnx.state(model)))


def assert_like_bare_arrays(model, optimizer, steps):
    bare = {"kernel": KERNEL}
    expected = train(TX, bare, [bare] * steps, jit=True)
    assert_same_bits(*map(jax.tree.leaves, ((model, optimizer.opt_state), expected)))


@pytest.mark.each_once
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("key", ["out_sharding", "optimizer_sharding"])
@pytest.mark.parametrize("form", ["names", "spec", "sharding"])
def test_top_does_not_inherit_the_annotation_of_its_rows(explicit, key, form):
    mesh = cpu_mesh((2, 2), ("x", "y"), explicit)
    forms = {
        "names": ("x", "y"),
        "spec": P("x", "y"),
        "sharding": NamedSharding(mesh.abstract_mesh, P("x", "y")),
    }
    with jax.set_mesh(mesh):
        model, optimizer = make(**{"out_sharding": (None, None), key: forms[form]})
        for _ in range(2):
            codes, top = (x[...] for x in optimizer.opt_state[0].inner_state[0].nu["kernel"])
            assert codes.sharding.shard_shape(codes.shape) == (32, 64)
            assert top.sharding.shard_shape(top.shape) == (32, 1)
            step(model, optimizer)
    assert_like_bare_arrays(model, optimizer, 2)


def test_an_abstract_optimizer_gives_the_shardings_to_restore_into(tmp_path):
    with jax.set_mesh(mesh := cpu_mesh()):
        model, optimizer = make(out_sharding=(None, "x"))
        step(model, optimizer)
        structure, abstract = nnx.get_abstract_model(lambda: make(out_sharding=(None, "x")), mesh)
        saved = through_orbax(tmp_path, nnx.state((model, optimizer)), abstract)
        model, optimizer = nnx.merge(structure, saved)
        step(model, optimizer)
    assert_like_bare_arrays(model, optimizer, 2)


@pytest.mark.parametrize("as_saved", [lambda state: state, nnx.to_pure_dict])
def test_a_checkpoint_without_a_template_migrates_to_either_format(tmp_path, as_saved):
    model, optimizer = make()
    step(model, optimizer)
    saved = through_orbax(tmp_path, as_saved(nnx.state(optimizer)))["opt_state"]
    plain = make(optax.chain(oe.low_memory(ADAMW, "float32"), oe.stochastic_rounding(), oe.ema()))[
        1
    ]
    for new in (make()[1], plain):
        new.opt_state, started, dropped = oe.migrate(new.opt_state, saved)
        assert started == dropped == ()
        for pair in zip(numbers(new.opt_state), numbers(optimizer.opt_state), strict=True):
            np.testing.assert_array_equal(*pair)


def test_a_running_optimizer_changes_to_eight_bits():
    model, old = make(optax.chain(oe.low_memory(ADAMW, "float32"), oe.ema(0.5)))
    step(model, old)
    new = nnx.Optimizer(model, TX, wrt=nnx.Param)
    new.opt_state = oe.migrate(new.opt_state, old.opt_state).opt_state
    step(model, new)
    moved = np.float64(KERNEL) - np.float64(model.kernel[...])
    assert np.mean(moved * np.sign(np.float64(KERNEL))) == pytest.approx(0.2, rel=0.02)
    assert oe.nnx.ema_model(model, new).kernel.dtype == jnp.bfloat16


@pytest.mark.parametrize("kind", [{"ref": True}, {"hijax": True}])
def test_ref_and_hijax_variables(kind):
    model, optimizer = make(**kind)
    optimizer.update(model, nnx.state(make()[0]))
    moved = np.float64(KERNEL) - np.float64(model.kernel[...])
    assert np.mean(moved * np.sign(np.float64(KERNEL))) == pytest.approx(0.1, rel=0.02)
