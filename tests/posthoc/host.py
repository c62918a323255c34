"""One host of a sharded run, for test_hosts.py: FOLDER PROCESS PORT STOP_AT."""

import functools
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from optax_ema._io.checkpoints import orbax, safetensors
from optax_ema._io.huggingface.model_folder import ModelFolder

STEPS, STACK = 16, np.arange(4 * 8 * 12, dtype=np.float32).reshape(4, 8, 12)
TX = optax.chain(oe.nadamw(0.1, state_dtype="bfloat16"), oe.power_ema(0.05), oe.power_ema(0.10))
TX_MEAN = oe.power_ema(12**-0.5)


def run(folder, stop_at=None):
    rows = NamedSharding(Mesh(jax.devices("cpu"), "x"), P("x"))

    def draw(seed):
        values = np.random.default_rng(seed).normal(size=(8, 3)).astype(np.float32)
        return {"w": jax.make_array_from_callback(values.shape, rows, values.__getitem__)}

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, target):
        updates, state = TX.update(optax.tree.sub(params, target), state, params)
        return optax.apply_updates(params, updates), state

    params = draw(0)
    state = TX.init(params)
    with ocp.CheckpointManager(folder / "checkpoints") as manager:
        if start := manager.latest_step() or 0:
            params, state = manager.restore(start, args=ocp.args.StandardRestore((params, state)))
        writer = oe.posthoc.SnapshotWriter(folder / "snapshots", state)
        for done in range(start + 1, STEPS + 1):
            params, state = step(params, state, draw(done))
            if done % 2 == 0:
                writer.save(state)
            if done % 8 == 0:
                manager.save(done, args=ocp.args.StandardSave((params, state)))
                manager.wait_until_finished()
            if done == stop_at:
                (folder / f"waiting {jax.process_index()}").touch()
                time.sleep(120)
    merged = oe.posthoc.merge(folder / "checkpoints", item="0", params=params).params["w"]
    np.savez(folder / f"merged {jax.process_index()}", *(s.data for s in merged.addressable_shards))

    # One copy of a state from pmap lies on this host alone.
    stacked = jax.pmap(lambda w: oe.update_ema(TX_MEAN, TX_MEAN.init(w), w))(
        np.ones(jax.local_device_count())
    )
    one_copy = jax.tree.map(lambda x: x[0], stacked)
    oe.posthoc.SnapshotWriter(folder / "pmap", one_copy).save(one_copy)
    if jax.process_count() > 1:
        oe.pytorch.save_like(folder / "model", {"w": merged}, like=folder.parent / "like")
        assert (folder / "model/model.safetensors").exists()
    if jax.process_index() == 0:  # One host can read while the other has gone on.
        oe.posthoc.reconstruct(folder / "snapshots", sigma_rel=0.1)


def change_the_layout():
    """Stacks two layers as they grow, and splits them again, with each host's shards checked."""
    mesh = Mesh(jax.devices("cpu"), "x")

    def on(spec, values):
        sharding = NamedSharding(mesh, spec)
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    def check(array, expected):
        for shard in array.addressable_shards:
            np.testing.assert_array_equal(shard.data, expected[shard.index])

    layers, options = np.arange(128, dtype=np.float32).reshape(4, 8, 4), {"stacked": {"": 0}}
    for spec, rows in ((P("x"), 8), (P(None, None, "x"), 8), (P(None, "x"), 12)):
        fresh, apart = on(spec, np.zeros((4, rows, 4), np.float32)), [on(P("x"), x) for x in layers]
        stack = oe.migrate(fresh, apart, resize="*", **options).opt_state
        check(stack, np.pad(layers, [(0, 0), (0, rows - 8), (0, 0)]))
        back = oe.migrate(apart[::-1], stack, resize="*", **options).opt_state
        for array, expected in zip(back, layers, strict=True):
            check(array, expected)


def accumulate():
    """Each of the four devices has one column of the micro-batches, and one host has no data."""
    mesh = Mesh(jax.devices("cpu"), "x")
    values = np.float32([[0, 0, 1, 0], [0, 0, 2, 6]])
    x = jax.make_array_from_callback((2, 4), NamedSharding(mesh, P(None, "x")), values.__getitem__)

    def loss_fn(w, x):
        return w * x.sum() / jnp.count_nonzero(x)

    def step(w, x, axis_name=None):
        value_and_grad = oe.accumulated_value_and_grad(loss_fn, axis_name=axis_name)
        return value_and_grad(w, x, weights=jnp.count_nonzero(x, axis=1))

    specs = {"in_specs": (P(), P(None, "x")), "out_specs": P()}
    manual_step = jax.shard_map(functools.partial(step, axis_name="x"), mesh=mesh, **specs)
    for run_step in (step, manual_step):
        np.testing.assert_allclose(jax.device_get(jax.jit(run_step)(2.0, x)), (6, 3), rtol=1e-6)


def load_and_ship(folder):
    """A stack of four layers, in a file each. The first host alone cannot write the last folder."""
    mesh, mapped, gather = (
        Mesh(jax.devices("cpu"), "x"),
        ModelFolder.__getitem__,
        multihost_utils.process_allgather,
    )
    read, gathered = set(), []
    ModelFolder.__getitem__ = lambda like, name: read.add(name) or mapped(like, name)
    multihost_utils.process_allgather = lambda x, **k: gathered.append(x.size) or gather(x, **k)
    for index, spec in enumerate([P("x"), P(None, "x"), P(None, None, "x")]):
        shape = jax.ShapeDtypeStruct(STACK.shape, np.float32, sharding=NamedSharding(mesh, spec))
        kernel = oe.pytorch.load_weights({"h/kernel": shape}, folder / "base")["h/kernel"]
        assert sum(shard.data.size for shard in kernel.addressable_shards) == STACK.size // 2
        if index == 0:
            assert read == {f"h.{2 * jax.process_index() + n}.weight" for n in (0, 1)}
        oe.pytorch.save_like(
            folder / f"shipped{index}", {"h/kernel": -kernel}, like=folder / "base"
        )
    assert gathered == [STACK[0].size] * 12

    safetensors.write = None
    try:
        oe.pytorch.save_like(folder / "failed", {"h/kernel": kernel}, like=folder / "base")
    except OSError as error:
        (folder / f"error{jax.process_index()}").write_text(str(error))


if __name__ == "__main__":
    folder, process, port, stop_at = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(process),
        cluster_detection_method="deactivate",
        initialization_timeout=60,
        coordinator_bind_address=address,
    )
    read = orbax.Item.read

    def read_only_own_shards(item, wanted):
        arrays = read(item, wanted)
        if "checkpoints" in str(item.path):
            assert not any(array.is_fully_addressable for array in arrays.values())
        return arrays

    orbax.Item.read = read_only_own_shards
    run(Path(folder), int(stop_at))
    change_the_layout()
    accumulate()
    load_and_ship(Path(folder).parent)
