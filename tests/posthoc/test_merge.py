"""`merge` and `read_average`, on checkpoints as users write them."""

import asyncio
import functools
import json
import shutil
import warnings

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import save_file

import optax_ema as oe
from optax_ema import posthoc
from optax_ema._io.checkpoints import listing, orbax
from optax_ema.posthoc._mean import arithmetic
from tests.helpers import (
    assert_same_bits,
    cpu_mesh,
    files,
    manage,
    random_like,
    refused,
    template_of,
    train,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")

STEPS = (80, 90, 100, 120)  # As text, they sort in another order.
UNIFORM = 12**-0.5
WEIGHTINGS = [
    ({}, [0.25] * 4),
    ({"coefficients": np.array([1, 0, 3, 4])}, [1 / 8, 0, 3 / 8, 4 / 8]),
    ({"coefficients": "1-sqrt"}, [0.5, 0.5**0.5 - 0.5, 0.75**0.5 - 0.5**0.5, 1 - 0.75**0.5]),
    ({"decay": 0.9}, [0.9**40, 0.9**30 - 0.9**40, 0.9**20 - 0.9**30, 1 - 0.9**20]),
    (
        {"sigma_rel": (3 / 80) ** 0.5},
        np.array([8**3, 9**3 - 8**3, 10**3 - 9**3, 12**3 - 10**3]) / 12**3,
    ),
]


def weights_at(step):
    return random_like({"dense": {"kernel": jnp.ones((4, 2)), "bias": jnp.ones(4)}}, step)


def linen_state(folder):
    def state(step):
        params = flax.linen.Dense(2).init(jax.random.key(step), jnp.ones(4))["params"]
        return TrainState.create(apply_fn=None, params=params, tx=optax.adamw(0.1))

    return (
        manage(folder, lambda s: ocp.args.StandardSave(state(s)), STEPS),
        "params",
        lambda s: state(s).params,
    )


def composite(folder):
    def save(step):
        state = {"params": weights_at(step), "opt_state": oe.nadam().init(weights_at(step))}
        return ocp.args.Composite(state=ocp.args.StandardSave(state), meta=ocp.args.JsonSave({}))

    return (
        manage(folder, save, STEPS, step_prefix="step", step_format_fixed_length=10),
        "state/params",
        weights_at,
    )


def pytree_checkpointer(folder):
    for step in STEPS:
        ocp.PyTreeCheckpointer().save(folder / f"run2 at {step}", weights_at(step))
    return folder, None, weights_at


def orbax_v1(folder):
    with ocp.v1.training.Checkpointer(folder) as checkpointer:
        for step in STEPS:
            checkpointer.save(step, {"params": weights_at(step)})
    return folder, "params", weights_at


def flat_at(step, dtype=np.float32):
    layer = weights_at(step)["dense"]
    if np.dtype(dtype).itemsize == 1:  # Float8 matrices that differ have no mean.
        layer = jax.tree.map(np.ravel, layer)
    return {f"dense.{name}": np.asarray(x).astype(dtype) for name, x in layer.items()}


def safetensors_files(folder, dtype=np.float32):
    folder.mkdir()
    for step in STEPS:
        save_file(flat_at(step, dtype), folder / f"gpt2-{step}.safetensors")
    (folder / "notes-1.txt").write_text("stray")
    return folder, None, functools.partial(flat_at, dtype=dtype)


def hugging_face(folder):
    for name, step in [
        *((f"checkpoint-{s}", s) for s in STEPS),
        ("", 0),
        ("tmp-checkpoint-130", 0),
    ]:
        (folder / name).mkdir(parents=True, exist_ok=True)
        shards = {key: f"model-0000{i}-of-00002.safetensors" for i, key in enumerate(flat_at(0), 1)}
        for key, shard in shards.items():
            save_file({key: flat_at(step)[key]}, folder / name / shard)
        (folder / name / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": shards})
        )
        (folder / name / "optimizer.pt").write_bytes(b"cos\nabort\n(tR.")  # Unpickled, it aborts.
    (folder / "checkpoint-140").mkdir()
    return folder, None, flat_at


FORMS = {
    "linen": linen_state,
    "composite": composite,
    "PyTreeCheckpointer": pytree_checkpointer,
    "v1": orbax_v1,
    "safetensors": safetensors_files,
    "bfloat16": functools.partial(safetensors_files, dtype=jnp.bfloat16),
    "float8": functools.partial(safetensors_files, dtype=jnp.float8_e4m3fn),
    "Hugging Face": hugging_face,
}


def by_hand(trees, coefficients):
    return jax.tree.map(
        lambda *xs: np.tensordot(coefficients, np.array(xs).astype(np.float64), 1), *trees
    )


@pytest.mark.parametrize("form", FORMS)
def test_each_weighting_is_the_sum_by_hand(form, tmp_path):
    folder, item, tree_at = FORMS[form](tmp_path / "my run")
    before, trees = files(tmp_path), [tree_at(step) for step in STEPS]
    for arguments, coefficients in WEIGHTINGS:
        merged = posthoc.merge(folder, item=item, **arguments)
        assert merged.steps == STEPS
        np.testing.assert_allclose(merged.coefficients, coefficients, rtol=1e-9)
        assert jax.tree.structure(merged.params) == jax.tree.structure(trees[0])
        for actual, exact, saved in zip(
            *map(jax.tree.leaves, (merged.params, by_hand(trees, coefficients), trees[0])),
            strict=True,
        ):
            assert actual.dtype == saved.dtype
            info = jnp.finfo(actual.dtype)  # Half a unit in the last place, or float32's own sum.
            atol = max(3e-7, float(info.smallest_subnormal))
            rtol = float(info.eps) / 2
            if actual.dtype.itemsize == 2:  # Stochastic rounding gives either neighbour.
                rtol = float(info.eps)
            np.testing.assert_allclose(actual.astype(np.float64), exact, rtol=rtol, atol=atol)
    assert files(tmp_path) == before


class Deep(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(1, 1, use_bias=False, rngs=rngs) for _ in range(12)])
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


def test_nnx_with_twelve_layers_and_random_streams(tmp_path):
    manage(tmp_path, lambda step: ocp.args.StandardSave(nnx.state(Deep(step))), STEPS)
    expected = by_hand([nnx.state(Deep(step), nnx.Param) for step in STEPS], [0.25] * 4)
    for params in (nnx.state(Deep(0)), nnx.state(nnx.eval_shape(lambda: Deep(0)))):
        model = nnx.merge(nnx.graphdef(Deep(0)), posthoc.merge(tmp_path, params=params).params)
        np.testing.assert_allclose(
            *map(jax.tree.leaves, (nnx.state(model, nnx.Param), expected)), atol=2e-7
        )
        assert_same_bits(*(nnx.state(m, nnx.RngState) for m in (model, Deep(120))))
    bare = posthoc.merge(tmp_path).params
    assert bare["dropout"]["rngs"]["key"]["value"] == Deep(120).dropout.rngs.key[...]


def test_equal_leaves_are_exact_and_the_rest_is_the_latests(tmp_path, monkeypatch):
    def tree(step):
        frozen = np.float32([0.1, -0.0, -np.inf, np.nan, 1e-40])
        others = {
            "count": np.int64([2**40 + step]),
            "flag": np.array(step > 100),
            "wide": np.float64([1 / 3]),
        }
        return {"frozen": frozen, "w": np.full(5, step, np.float32), **others}

    monkeypatch.setattr(orbax.Item, "batch_bytes", 24)
    monkeypatch.setattr(arithmetic, "_BLOCK_SIZE", 2)
    manage(tmp_path, lambda step: ocp.args.PyTreeSave(tree(step) | {"note": f"step {step}"}), STEPS)
    merged = posthoc.merge(tmp_path, last=2).params
    assert merged.pop("note") == "step 120"
    assert_same_bits(merged, tree(120) | {"w": np.full(5, 110, np.float32)})


def test_a_leaf_of_many_blocks(tmp_path):
    ramp = np.arange(16 * arithmetic._BLOCK_SIZE + 3, dtype=np.float32)
    ramp[-2] = -np.inf
    for step in (1, 5):
        save_file({"w": ramp + step}, tmp_path / f"{step}.safetensors")
    assert_same_bits(posthoc.merge(tmp_path, coefficients=[3, 1]).params, {"w": ramp + 2})


def test_a_list_is_taken_as_given(tmp_path):
    paths = [tmp_path / f"{name}.safetensors" for name in ("b-5", "a-5", "final")]
    for path, value in zip(paths, (1, 2, np.nan), strict=True):
        save_file({"a/w": np.float32([value])}, path)
    merged = posthoc.merge(map(str, paths), coefficients=[1, 3, 0])
    assert (merged.params, merged.steps) == ({"a/w": 1.75}, (5, 5, None))
    assert posthoc.merge(paths[:2], item="a").params == {"w": 1.5}
    assert posthoc.merge(paths[:2], params={"a": {"w": jnp.zeros(1)}}).params == {"a": {"w": 1.5}}
    with pytest.raises(ValueError, match=r"need rising steps.*\[5, 5, None\]"):
        posthoc.merge(paths, decay=0.9)


def test_read_average_reads_nothing_else(trainer_run, monkeypatch):
    read, keys = orbax.Item.read, []
    monkeypatch.setattr(
        orbax.Item, "read", lambda item, wanted: keys.extend(wanted) or read(item, wanted)
    )
    average = posthoc.read_average(trainer_run, step=20, name="half")
    assert (average["w"].tolist(), average["b"]) == ([1.25] * 4, None)
    assert keys == ["['opt_state'][1]['half']['ema_params']['w']"]


def test_read_average_with_params(trainer_run):
    params = {"w": jnp.zeros(4, jnp.bfloat16), "b": jnp.float32(9)}
    expected = params | {"w": jnp.full(4, 5.3125, jnp.bfloat16)}
    assert_same_bits(
        posthoc.read_average(trainer_run / "step_0000000040", name="half", params=params), expected
    )
    for arguments, message in [
        ({"params": template_of(params)}, "no value for 'b', and params has only its shape"),
        ({"params": params | {"w": jnp.zeros(3)}}, r"shape \(3,\) at 'w'"),
        ({"step": 25}, r"no checkpoint of step 25.*\[10, 20, 30, 40\]"),
        ({"name": None}, "0040, opt_state holds more than one EMA"),
    ]:
        with pytest.raises(ValueError, match=message):
            posthoc.read_average(trainer_run, **{"name": "half"} | arguments)


def test_reconstruct_needs_no_writer_and_a_writer_leaves_checkpoints_alone(trainer_run):
    result = posthoc.reconstruct(trainer_run, sigma_rel=UNIFORM, step=30)
    assert (result.step, result.params["b"]) == (30, pytest.approx(3))
    assert posthoc.sweep(trainer_run, [UNIFORM])[0].params["b"] == pytest.approx(4)
    with pytest.raises(FileExistsError, match="checkpoints that are not snapshots"):
        posthoc.SnapshotWriter(trainer_run, oe.power_ema().init(1.0), restart=True)


def test_step_is_a_checkpoints_number_and_not_the_averages_count(tmp_path):
    tx = optax.MultiSteps(optax.chain(optax.sgd(1.0), oe.power_ema(UNIFORM)), 2)
    grads = [jnp.float32(-1)] * 8  # After update k, the weight is k, and its mean (k + 1) / 2.
    save = lambda n: ocp.args.StandardSave({"s": train(tx, jnp.float32(0), grads[:n])[1]})  # noqa: E731
    manage(tmp_path, save, (1, 4, 5, 8))
    for step, expected in [
        (4, (4, 1.5)),
        (np.int64(5), (5, 1.5)),
        (8.0, (8, 2.5)),
        (None, (8, 2.5)),
    ]:
        (swept,) = posthoc.sweep(tmp_path, [UNIFORM], step=step)
        for result in (swept, posthoc.reconstruct(tmp_path, sigma_rel=UNIFORM, step=step)):
            assert (result.step, result.params) == pytest.approx(expected)
    for step in (1, 2, 9):  # Before the first update, a count of the average's, and past the end.
        with pytest.raises(ValueError, match=rf"no checkpoint of step {step} .*\[4, 5, 8\]"):
            posthoc.reconstruct(tmp_path, sigma_rel=UNIFORM, step=step)


@pytest.mark.parametrize("counts", [(10, 20, 10, 20), (10, 12, 12, 22), (5, 15, 8, 18)])
def test_checkpoints_from_before_a_restart_of_the_averages_are_left_out(tmp_path, counts):
    def save(step):
        start = oe.power_ema(UNIFORM).init(jnp.float32(1 if step > 20 else 99))
        return ocp.args.StandardSave(
            {"s": start._replace(ema_count=jnp.int32(counts[step // 10 - 1]))}
        )

    manage(tmp_path, save, (10, 20, 30, 40))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        result = posthoc.reconstruct(tmp_path, sigma_rel=0.2, max_error=1)
    if counts[2] < 10 or counts[1] > counts[2]:
        assert "started again after" in str(seen[0].message)
        assert result.params == 1
    else:  # Steps that were skipped are no restart.
        assert not any("started again" in str(warning.message) for warning in seen)


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("form", ["linen", "safetensors"])
def test_sharded_templates(form, tmp_path):
    folder, item, tree_at = FORMS[form](tmp_path / "run")
    rows = NamedSharding(cpu_mesh((2, 2), ("x", "y")), P("x"))
    params = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=rows), tree_at(0)
    )
    merged = posthoc.merge(folder, item=item, params=params).params
    assert {leaf.sharding for leaf in jax.tree.leaves(merged)} == {rows}
    assert_same_bits(merged, posthoc.merge(folder, item=item).params)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"item": None}, "0010 holds an optimizer's state.*--item.: 'params'"),
        ({"item": "model"}, "no arrays at item='model'. Choose from 'params'"),
        ({"decay": 0.9, "coefficients": "uniform"}, "at most one"),
        ({"coefficients": "linear"}, "coefficients is 'linear'. Pass"),
        ({"coefficients": [1, 2]}, "Pass 4 numbers"),
        ({"coefficients": [0] * 4}, "not all 0"),
        ({"coefficients": [1, np.nan, 1, 1]}, r"coefficients\[1\]=nan"),
        ({"last": 0}, "last=0 is out of range"),
        ({"decay": 2}, "decay=2 is out of range"),
    ],
)
def test_bad_arguments(trainer_run, arguments, message):
    with pytest.raises(ValueError, match=message):
        posthoc.merge(trainer_run, **{"item": "params"} | arguments)


def test_an_oldest_checkpoint_that_outweighs_the_latest_warns(trainer_run):
    with pytest.warns(UserWarning, match="oldest checkpoint stands for all steps up to 10") as seen:
        posthoc.merge(trainer_run, item="params", decay=0.99)
    assert seen[0].filename == __file__


@pytest.mark.usefixtures("on_the_cpu")
def test_reading_keeps_the_callers_64_bit_mode_and_works_in_an_event_loop(tmp_path):
    tree = {"w": np.full(4, 1 / 3), "tokens": np.full(4, 2**40)}
    manage(tmp_path, lambda step: ocp.args.StandardSave(tree), (1, 2))

    async def as_in_a_notebook(params=None):
        return posthoc.merge(tmp_path, params=params).params

    assert_same_bits(asyncio.run(as_in_a_notebook()), tree)
    with jax.enable_x64(True):
        params = jax.device_put(tree, NamedSharding(cpu_mesh(), P("x")))
        assert_same_bits(posthoc.merge(tmp_path, params=params).params, tree)
        assert_same_bits(asyncio.run(as_in_a_notebook(params)), tree)


def test_unclear_folders(tmp_path):
    (tmp_path / "weights-1.pt").write_text("")
    for checkpoints, message in [
        (tmp_path, "holds no weights.*never read"),
        (tmp_path / "missing", "missing does not exist"),
        ([], "checkpoints is empty"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            posthoc.merge(checkpoints)
    paths = [tmp_path / f"{name}.safetensors" for name in ("step500-loss0.91", "step1000-loss0.85")]
    for path in paths:
        save_file(flat_at(0), path)
    with pytest.raises(ValueError, match="do not differ in one whole number alone.*Pass a list"):
        posthoc.merge(tmp_path)
    assert posthoc.merge(paths).steps == (500, 1000)


def truncate(*paths):
    for path in paths:
        path.write_bytes(path.read_bytes()[:-9])


SHARD = "checkpoint-90/model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("form", "damage", "message"),
    [
        (
            "safetensors",
            lambda f: truncate(f / "gpt2-90.safetensors"),
            "gpt2-90.safetensors is damaged",
        ),
        ("Hugging Face", lambda f: (f / SHARD).unlink(), f"{SHARD} is damaged"),
        ("Hugging Face", lambda f: save_file({}, f / SHARD), f"{SHARD} lacks 'dense.kernel'"),
        ("linen", lambda f: truncate(*f.glob("90/**/d/*")), "90/default is damaged"),
        (
            "safetensors",
            lambda f: save_file(flat_at(0) | {"dense.bias": np.ones(3)}, f / "gpt2-90.safetensors"),
            r"gpt2-90.safetensors has other leaves.* at 'dense.bias' it has floats of shape \(3,\)",
        ),
        (
            "safetensors",
            lambda f: save_file(flat_at(0) | {"extra": np.ones(3)}, f / "gpt2-90.safetensors"),
            "gpt2-90.safetensors has other leaves.* at 'extra'",
        ),
    ],
)
def test_damage_is_named(tmp_path, form, damage, message):
    folder, item, _ = FORMS[form](tmp_path / "run")
    damage(folder)
    with pytest.raises(ValueError, match=message):
        posthoc.merge(folder, item=item)


@pytest.mark.parametrize(("use_ocdbt", "shard"), [(True, "ocdbt.process_0/d/*"), (False, "w/0")])
def test_a_missing_orbax_shard_is_not_read_as_zeros(tmp_path, use_ocdbt, shard):
    large = {"w": np.random.default_rng(0).random(4096)}  # Orbax keeps small arrays in its index.
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt)).save(tmp_path / "1", large)
    max((tmp_path / "1").glob(shard), key=lambda path: path.stat().st_size).unlink()
    with pytest.raises(ValueError, match="1 is damaged"):
        posthoc.merge(tmp_path)


def test_a_base_with_other_names_is_to_be_saved_again(tmp_path):
    for name, prefix in (("base", ""), ("tuned", "transformer.")):
        save_file({f"{prefix}wte.weight": np.ones(1)}, tmp_path / f"{name}.safetensors")
    with refused("save it again with the same class"):
        posthoc.merge(sorted(tmp_path.iterdir()))


def test_an_array_that_was_saved_alone(tmp_path):
    def save(step):
        w, v = (ocp.args.ArraySave(np.float32([step])), ocp.args.StandardSave({"v": np.ones(1)}))
        return ocp.args.Composite(w=w, state=v)

    manage(tmp_path, save, (1, 3))
    assert posthoc.merge(tmp_path).params == {"w": {"checkpoint": 2}, "state": {"v": 1}}


@pytest.mark.usefixtures("on_the_cpu")
def test_a_handler_that_the_trainer_has_registered_is_not_used(tmp_path):
    def tree(step):
        return {"w": jnp.full(4, step, float), "key": jax.random.key(step)}

    manage(tmp_path, lambda step: ocp.args.StandardSave(tree(step)), (1, 3))
    rows, kinds = NamedSharding(cpu_mesh(), P("x")), ocp.type_handlers
    usual, params = kinds.get_type_handler(jax.Array), tree(0) | {"w": jnp.zeros(4, device=rows)}
    kinds.register_type_handler(jax.Array, kinds.SingleReplicaArrayHandler(), override=True)
    try:
        results = [posthoc.merge(tmp_path, params=each).params for each in (None, params)]
    finally:
        kinds.register_type_handler(jax.Array, usual, override=True)
    assert_same_bits(results, [tree(3) | {"w": tree(2)["w"]}] * 2)


def test_a_step_that_is_gone_counts_only_from_its_step_on(trainer_run, tmp_path):
    folder = shutil.copytree(trainer_run, tmp_path / "run")
    (folder / "step_0000000050").symlink_to("gone")
    assert posthoc.reconstruct(folder, sigma_rel=UNIFORM, step=30).params["b"] == pytest.approx(3)
    for read in (functools.partial(posthoc.reconstruct, sigma_rel=UNIFORM), posthoc.read_average):
        with refused("0050 is a link"):
            read(folder)


def test_an_unfinished_save_is_passed_over(trainer_run, tmp_path):
    folder = shutil.copytree(trainer_run, tmp_path / "run")
    (folder / "step_0000000040").rename(folder / "step_0000000040.orbax-checkpoint-tmp")
    assert posthoc.merge(folder, item="default/params").steps == (10, 20, 30)


def test_a_part_is_read_from_any_nesting_of_lists_and_dicts(tmp_path):
    one = np.ones(2)
    tree = {
        "l": [one, {"a": 2 * one, "b": 3 * one}, [4 * one, {"c": 5 * one}], None, {}],
        "z": 6 * one,
    }
    ocp.PyTreeCheckpointer().save(tmp_path / "saved", tree)
    item = orbax.Item(listing.locate(tmp_path / "saved"))
    for value, leaf in enumerate(jax.tree.leaves(item.tree), 1):
        assert jax.tree.map(list, item.read({leaf.key: None})) == {leaf.key: [value] * 2}
    assert item.read({}) == {}
