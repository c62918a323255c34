"""`load_weights`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file

from optax_ema.pytorch import by_name, load_weights, save_like
from tests.helpers import MODEL, assert_same_bits, cpu_mesh, files, lay_out, refused, template_of
from tests.huggingface.test_like import FLAX, OWN, SHARDS, WEIGHT, model


@pytest.mark.parametrize("params", [jax.tree.map(jnp.zeros_like, FLAX), template_of(FLAX)])
@pytest.mark.parametrize("source", ["run", "run/checkpoint-10", "one.safetensors", OWN])
def test_each_kind_of_source(tmp_path, source, params):
    model(tmp_path / "run/checkpoint-9")
    lay_out(
        model(tmp_path / "run/checkpoint-10", 1, jnp.bfloat16),
        {SHARDS[1]: {"fc.bias": OWN["fc.bias"]}},
    )
    lay_out(tmp_path, {"one.safetensors": {f"module.{name}": x for name, x in OWN.items()}})
    before = files(tmp_path)
    assert_same_bits(load_weights(params, source if source is OWN else tmp_path / source), FLAX)
    assert files(tmp_path) == before


def test_the_result_does_not_hang_on_the_file(tmp_path):
    lay_out(tmp_path, {MODEL: {"w": np.ones(2**18, np.float32), "empty": np.ones(0, np.float32)}})
    loaded = load_weights({"w": jnp.zeros(2**18), "empty": jnp.zeros(0)}, tmp_path)
    with open(tmp_path / MODEL, "r+b") as file:
        file.write(bytes(2**20))
    assert loaded["w"].min() == 1


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("spec", [P("x"), P("x", "y"), P(None, "y", "x"), P(None, None, "x"), P()])
def test_tensors_go_straight_into_the_shards(tmp_path, monkeypatch, spec):
    stack = np.random.default_rng(0).normal(size=(2, 300, 260)).astype(jnp.bfloat16)
    lay_out(tmp_path, {MODEL: {f"h.{i}.weight": x.T.copy() for i, x in enumerate(stack)}})
    sharding, put, placed = NamedSharding(cpu_mesh((2, 2), ("x", "y")), spec), jax.device_put, []
    monkeypatch.setattr(jax, "device_put", lambda x, to: placed.append(x.shape) or put(x, to))
    shapes = {"h": {"kernel": jax.ShapeDtypeStruct(stack.shape, np.float32, sharding=sharding)}}
    kernel = load_weights(shapes, tmp_path)["h"]["kernel"]
    assert (kernel.sharding, placed) == (sharding, [sharding.shard_shape(stack.shape)] * 4)
    assert_same_bits(kernel, np.float32(stack))


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("explicit", [False, True])
def test_an_abstract_nnx_model_under_a_mesh(explicit):
    def make():
        metadata = {"out_sharding": (None, "x")}
        return nnx.Linear(3, 2, kernel_metadata=metadata, rngs=nnx.Rngs(0))

    weights = {"weight": WEIGHT, "bias": OWN["fc.bias"]}
    with jax.set_mesh(mesh := cpu_mesh((2,), explicit=explicit)):
        structure, shapes = nnx.split(nnx.eval_shape(make))
        linear = nnx.merge(structure, load_weights(shapes, weights))
    assert linear.kernel[...].sharding == NamedSharding(mesh, P(None, "x"))
    np.testing.assert_array_equal(linear.kernel[...], WEIGHT.T)


@pytest.mark.usefixtures("on_the_cpu")
def test_a_leaf_in_the_hosts_memory_stays_there():
    sharding = NamedSharding(cpu_mesh((2,)), P("x"), memory_kind="pinned_host")
    loaded = load_weights({"w": jax.device_put(jnp.zeros(2), sharding)}, {"w": np.float32([1, 2])})
    assert (loaded["w"].sharding, np.asarray(loaded["w"]).tolist()) == (sharding, [1, 2])


def test_a_convert_that_is_no_function_is_named():
    with pytest.raises(TypeError, match="convert is .*by_name"):
        load_weights(FLAX, OWN, convert={"fc": "head"})


def test_a_mesh_without_devices_is_named():
    sharding = NamedSharding(cpu_mesh((2,)).abstract_mesh, P("x"))
    with refused("jax.set_mesh"):
        load_weights({"w": jax.ShapeDtypeStruct((2,), float, sharding=sharding)}, {"w": np.ones(2)})


def own_function(arrays):
    return {"fc": {"kernel": arrays["fc.weight"].T + 1}}


@pytest.mark.parametrize("convert", [None, by_name(FLAX), own_function])
def test_a_part_of_a_model_needs_ignore(tmp_path, convert):
    part, folder = (
        {"fc": {"kernel": jnp.zeros((3, 2))}},
        model(tmp_path, convert is not own_function, jnp.bfloat16),
    )
    with refused(r'would be lost: fc.bias.*ignore=\["fc.bias"\]'):
        load_weights(part, folder, convert=convert)
    loaded = load_weights(part, folder, convert=convert, ignore="*.bias")
    assert_same_bits(loaded["fc"], {"kernel": WEIGHT.T + 1})


def test_a_tie_in_a_file_is_found_by_its_values(tmp_path):
    others = {"head.weight": WEIGHT + 1, "other.weight": WEIGHT}
    with refused("would be lost: other.weight. "):
        load_weights(FLAX, lay_out(tmp_path, {MODEL: OWN | others}))


@pytest.mark.parametrize(
    ("params", "source", "message"),
    [
        (FLAX, "org/name", "As source, .*snapshot_download"),
        (FLAX, "pickled", "a pickle is never read.*with safetensors"),
        (FLAX, "cut", "damaged"),
        ({}, "cut", "no array to fill"),
    ],
)
def test_a_bad_source_is_named(tmp_path, params, source, message):
    lay_out(tmp_path, {"pickled/pytorch_model.bin": 0})
    shard = model(tmp_path / "cut") / SHARDS[0]
    shard.write_bytes(shard.read_bytes()[:-4])
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        load_weights(params, tmp_path / source)


class WithTables(nnx.Module):
    def __init__(self):
        self.fc = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        self.rope = jnp.arange(4.0)
        self.buffer = jnp.zeros(1)


@pytest.mark.parametrize("is_function", [False, True])
def test_a_plain_array_in_an_nnx_model_needs_no_tensor(tmp_path, is_function):
    def function(arrays):
        layer = {"kernel": arrays["fc.weight"].T, "bias": arrays["fc.bias"]}
        return {"fc": layer, "buffer": arrays["buffer"]}

    weights, convert = OWN | {"buffer": np.float32([5])}, function if is_function else None
    like, module = lay_out(tmp_path / "like", {MODEL: weights}), WithTables()
    nnx.update(module, load_weights(nnx.state(module), like, convert=convert))
    assert (module.rope.tolist(), module.buffer.tolist()) == ([0, 1, 2, 3], [5])
    save_like(tmp_path / "out", nnx.state(module), like=like, convert=convert)
    assert_same_bits(load_file(tmp_path / "out" / MODEL), weights)

    module.table = nnx.Param(jnp.zeros(1))
    with refused("without a tensor: table\\."):
        load_weights(nnx.state(module), like, convert=convert)
    with refused("without a tensor: rope"):  # Without Variables, all arrays look alike.
        load_weights(nnx.as_pure(nnx.state(WithTables())), like)
