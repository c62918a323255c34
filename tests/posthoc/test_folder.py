"""Writing and reading snapshot folders: nothing is lost, mixed or misread."""

import functools
import json
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from optax_ema import posthoc
from tests.helpers import (
    DATA,
    assert_same_bits,
    cpu_mesh,
    files,
    python,
    refused,
    restored,
    through_orbax,
)

# The mean of all weights so far, which makes expected values a matter of hand arithmetic.
UNIFORM = 12**-0.5
TX = oe.power_ema(UNIFORM)


def save_run(folder, weights, state=None, tx=TX, **options):
    """Saves after each weight, and returns the states."""
    history = [tx.init({"w": 0.0}) if state is None else state]
    writer = posthoc.SnapshotWriter(folder, history[0], **options)
    for weight in weights:
        history.append(oe.update_ema(tx, history[-1], {"w": float(weight)}))
        writer.save(history[-1])
    return history


def mean(folder, step=None):
    return pytest.approx(posthoc.reconstruct(folder, sigma_rel=UNIFORM, step=step).params["w"])


@pytest.fixture
def sample(tmp_path):
    """The stored folder: the uniform mean of 1, 2, 6 in `w`, beside each other kind of leaf."""
    return shutil.copytree(DATA / "snapshots_v1", tmp_path / "snapshots")


def sample_tree(weight):
    return {
        "w": jnp.full(2, weight, float),
        "layers": [{"index": jnp.int32(2**24 + weight), "empty": jnp.ones((0, 2))}, None],
        "mask": jnp.array([0.1, -jnp.inf]),
        "key": jax.random.key(weight),
        "complex": jnp.complex64(1 + 2j),
        "hole": jnp.float32(weight),
    }


def test_the_stored_folder_opens_whole():
    result = posthoc.reconstruct(DATA / "snapshots_v1", sigma_rel=UNIFORM, params=sample_tree(9))
    np.testing.assert_allclose(result.params["w"], 3, rtol=1e-6)
    assert_same_bits(
        result.params, sample_tree(6) | {"w": result.params["w"], "hole": jnp.float32(9)}
    )
    assert (result.step, result.error) == (3, pytest.approx(0, abs=1e-4))
    with pytest.raises(ValueError, match="no value at 'hole'.*Pass params"):
        posthoc.reconstruct(DATA / "snapshots_v1", sigma_rel=UNIFORM)


def test_a_run_goes_on_in_the_stored_folder(sample):
    tx = oe.power_ema(UNIFORM, mask={name: name != "hole" for name in sample_tree(0)})
    advance = functools.partial(oe.update_ema, tx)
    state = functools.reduce(advance, map(sample_tree, [1, 2, 6]), tx.init(sample_tree(0)))
    posthoc.SnapshotWriter(sample, state).save(advance(state, sample_tree(7)))
    result = posthoc.reconstruct(sample, sigma_rel=UNIFORM, params=sample_tree(9))
    np.testing.assert_allclose(result.params["w"], 4, rtol=1e-6)


def test_a_poor_fit_is_refused_and_constant_weights_come_back_exactly(tmp_path, command):
    save_run(run := tmp_path / "run", [1] * 4, tx=oe.power_ema(0.05))
    message = r"error at step 4 is \d.*above 0.1, for sigma_rel=0.25,.*\(0.05\).*max_error"
    with refused(message):
        posthoc.reconstruct(run, sigma_rel=0.25)
    with refused(message):
        posthoc.sweep(run, [0.05, 0.25])
    assert "--max-error" in command("rebuild", run, "--sigma-rel=0.25", "--out=out")
    assert posthoc.reconstruct(run, sigma_rel=0.25, max_error=np.inf).params == {"w": 1}
    assert "Wrote" in command("rebuild", run, "--sigma-rel=0.25", "--max-error=9", "--out=out")


def test_the_error_is_the_distance_between_the_profiles(tmp_path):
    save_run(tmp_path, [1])
    error = posthoc.reconstruct(tmp_path, sigma_rel=(2 / 36) ** 0.5, max_error=0.6).error
    assert error == pytest.approx(0.5)  # |2s - 1| / |2s| over [0, 1]


def test_a_fit_may_not_amplify_the_rounding_of_bfloat16_snapshots(tmp_path):
    tx = optax.chain(*(oe.power_ema(width, state_dtype="bfloat16") for width in (0.05, 0.1)))
    state = tx.init({"w": 3.0})
    writer = posthoc.SnapshotWriter(tmp_path, state)
    for count in (94, 96, 98, 100):
        writer.save(tuple(each._replace(ema_count=jnp.int32(count)) for each in state))
    assert posthoc.reconstruct(tmp_path, sigma_rel=0.1).params == {"w": 3}
    with refused("bfloat16, and this fit makes their rounding"):
        posthoc.reconstruct(tmp_path, sigma_rel=0.04)


def test_a_time_is_saved_once_and_is_that_of_the_last_update(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_run("relative path", range(1, 8), tx=oe.power_ema(UNIFORM, update_every=3))
    assert sorted(p.name for p in (tmp_path / "relative path").iterdir()) == [
        "step_0000000003",
        "step_0000000006",
    ]
    assert mean("relative path") == 4.5


def test_a_second_run_is_refused_unless_it_restarts(tmp_path):
    early = posthoc.SnapshotWriter(tmp_path, TX.init({"w": 0.0}))
    history = save_run(tmp_path, [1, 2, 6])
    before = files(tmp_path)
    for second_run in (lambda: save_run(tmp_path, []), lambda: early.save(history[1])):
        with pytest.raises(FileExistsError, match="already holds snapshots.*restart=True"):
            second_run()
    with pytest.raises(ValueError, match="other leaves or shapes"):
        posthoc.SnapshotWriter(tmp_path, TX.init({"v": 0.0})._replace(ema_count=2))
    save_run(tmp_path, [], restart=True)
    assert files(tmp_path) == before

    save_run(tmp_path, [10, 20], restart=True)
    save_run(tmp_path, [7], restart=True)
    assert mean(tmp_path) == 7
    assert files(tmp_path / "superseded/0") == before
    assert mean(tmp_path / "superseded/1") == 15


def test_another_runs_state_at_a_saved_step_is_refused_unless_it_restarts(tmp_path):
    save_run(run := tmp_path / "run", [1, 2, 6])
    before, other = files(run), save_run(tmp_path / "other", [10, 20])[-1]
    with pytest.raises(FileExistsError, match="has other values at step 2.*restart=True"):
        posthoc.SnapshotWriter(run, other)
    assert files(run) == before
    save_run(run, [30], other, restart=True)
    assert (mean(run), files(run / "superseded/0")) == (20, before)


def test_a_resume_with_restart_keeps_its_own_history(tmp_path):
    save_run(tmp_path, [5], save_run(tmp_path, [1, 3])[-1], restart=True)
    assert (mean(tmp_path, step=1), mean(tmp_path)) == (1, 3)


def test_a_save_that_cannot_be_read_counts_only_from_its_step_on(tmp_path):
    save_run(tmp_path, [1, 3])
    (tmp_path / "step_0000000003").symlink_to("gone")
    assert mean(tmp_path, step=2) == 2
    with refused("0003 is damaged"):
        mean(tmp_path)


def test_a_writer_notices_another_in_its_folder(tmp_path):
    state = oe.update_ema(TX, TX.init({"w": 0.0}), {"w": 1.0})
    writer = posthoc.SnapshotWriter(tmp_path, state)
    writer.save(state)
    later = save_run(tmp_path, [2, 3], state)
    with pytest.raises(FileExistsError, match="Another run"):
        writer.save(later[1])


def test_going_back_in_time_takes_a_new_writer(tmp_path):
    history = save_run(tmp_path / "other", [1, 2])
    writer = posthoc.SnapshotWriter(tmp_path, history[0])
    writer.save(history[2])
    with pytest.raises(ValueError, match="at step 1, but step 2 .* open a new SnapshotWriter"):
        writer.save(history[1])


def test_a_resumed_run_that_diverges_rebuilds_its_own_history(tmp_path):
    history = save_run(tmp_path, [1, 3, 100, 100])
    save_run(tmp_path, [5], history[2])
    assert (mean(tmp_path), mean(tmp_path, step=2)) == (3, 2)
    assert mean(tmp_path / "superseded/0") == 51


def test_a_later_blow_up_does_not_reach_an_earlier_step(tmp_path):
    save_run(tmp_path, [1, 3, np.nan])
    assert mean(tmp_path, step=2) == 2


def test_a_writer_killed_in_mid_save_loses_nothing(tmp_path):
    killed = python(
        "-c",
        """
import os, signal, sys
import orbax.checkpoint as ocp
from tests.posthoc.test_folder import save_run

history = save_run(sys.argv[1], [1, 3])
# By now the arrays are on disk, and the save is not yet committed.
ocp.CompositeCheckpointHandler.finalize = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
save_run(sys.argv[1], [100], history[-1])
""",
        tmp_path,
    )
    assert killed.returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob("step_0000000003*"))) == 1
    assert mean(tmp_path) == 2
    save_run(tmp_path, [5], TX.init({"w": 2.0})._replace(ema_count=jnp.int32(2)))
    assert mean(tmp_path) == 3
    assert len(list(tmp_path.glob("superseded/0/step_0000000003*"))) == 1


def test_stray_files_are_ignored(tmp_path):
    for name in (".DS_Store", "step_0000000009"):
        (tmp_path / name).write_text("stray")
    (tmp_path / "step_0000000001 copy").mkdir()
    save_run(tmp_path, [1, 3])
    assert mean(tmp_path) == 2


def edit_manifest(save, change):
    manifest = json.loads((save / "manifest/metadata").read_text())
    change(manifest)
    (save / "manifest/metadata").write_text(json.dumps(manifest))


def truncate_data(save):
    for path in save.glob("average_0/**/d/*"):
        path.write_bytes(path.read_bytes()[:10])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate_data, "0002 is damaged"),
        (lambda save: shutil.rmtree(save / "average_0"), "0002 is damaged"),
        (lambda save: (save / "manifest/metadata").write_text("{"), "0002 is damaged"),
        (
            lambda save: edit_manifest(
                save, lambda m: m["averages"]["average_0"]["checksums"].update({"0": 1})
            ),
            "0002 is damaged.*checksums",
        ),
        *(
            (
                lambda save, bad=bad: edit_manifest(
                    save, lambda m: m["averages"]["average_0"].update(bad)
                ),
                f"0002 is damaged.*{next(iter(bad))}",
            )
            for bad in ({"sigma_rel": np.nan}, {"time": -2}, {"update_every": 0})
        ),
        *(
            (
                lambda save, edit=edit: edit_manifest(
                    save, lambda m: edit(*m["averages"].values())
                ),
                message,
            )
            for edit, message in [
                (lambda a: a.update(time=9), "damaged.*is not its step"),
                (lambda a: a.update(checksums={"7": 0}), "damaged.*checksums"),
                (lambda a: a["leaves"][0].update(path=[10**7]), "damaged.*far outside its list"),
                (lambda a: a["leaves"][0].update(path=[-1]), "damaged.*far outside its list"),
                (lambda a: a["leaves"][0].update(path=["a"] * 5000), "damaged.*over 100 keys"),
                (lambda a: a["leaves"][0].update(dtype="float16"), "damaged.*are not those"),
                (lambda a: a["leaves"].append({"path": ["w"], "hole": "none"}), "damaged.*twice"),
            ]
        ),
        (
            lambda save: edit_manifest(save, lambda m: m.update(format=2)),
            "format version 2.*Upgrade",
        ),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    save_run(tmp_path, [1, 2, 6])
    damage(tmp_path / "step_0000000002")
    with pytest.raises(ValueError, match=message):
        mean(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"sigma_rel": 0.1, "decay": 0.9}, "exactly one"),
        ({"sigma_rel": 0.3}, "sigma_rel=0.3 is out of range"),
        ({"decay": 1.0}, "no weight"),
        ({"decay": 0.9, "step": 0}, "step=0 is out of range"),
        ({"decay": 0.9, "step": 4}, "step=4 is past the last snapshot.* 1 to 3"),
    ],
)
def test_bad_targets(arguments, message):
    with pytest.raises(ValueError, match=message):
        posthoc.reconstruct(DATA / "snapshots_v1", **arguments)


def test_bad_folders_and_states(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        mean(tmp_path / "missing")
    with pytest.raises(ValueError, match="holds no snapshots"):
        mean(tmp_path)
    with pytest.raises(ValueError, match="no power-function EMA. It holds ParamsEmaState"):
        posthoc.SnapshotWriter(tmp_path, oe.ema().init(1.0))
    with pytest.raises(ValueError, match="take one copy"):
        posthoc.SnapshotWriter(tmp_path, jax.vmap(TX.init)(jnp.ones(2)))
    with pytest.raises(ValueError, match="the same mask"):
        posthoc.SnapshotWriter(tmp_path, optax.chain(TX, oe.power_ema(mask=[False])).init([1.0]))


def test_from_nnx_with_a_mask(tmp_path):
    model = nnx.Sequential(nnx.Linear(2, 2, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0)))
    tx = optax.chain(optax.sgd(1.0), oe.power_ema(UNIFORM, mask=oe.weight_decay_mask))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    writer = posthoc.SnapshotWriter(tmp_path, optimizer.opt_state)
    for _ in range(3):
        optimizer.update(model, optax.tree.ones_like(nnx.state(model)))
        writer.save(optimizer.opt_state)
    nnx.update(
        model, posthoc.reconstruct(tmp_path, sigma_rel=UNIFORM, params=nnx.state(model)).params
    )
    np.testing.assert_allclose(model.layers[0].kernel[...], -2, rtol=1e-6)
    np.testing.assert_array_equal(model.layers[0].bias[...], -3)


@pytest.mark.parametrize(
    "wrap", [lambda tx: optax.partition({0: tx, 1: tx}, {"a": 0, "b": 1}), optax.flatten]
)
@pytest.mark.usefixtures("on_the_cpu")
def test_from_a_sharded_train_state(tmp_path, wrap):
    rows = NamedSharding(cpu_mesh(), P("x"))
    params = jax.device_put({"a": jnp.zeros((4, 2)), "b": jnp.zeros(4)}, rows)
    state = TrainState.create(
        apply_fn=None, params=params, tx=wrap(optax.chain(optax.sgd(1.0), TX))
    )
    writer = posthoc.SnapshotWriter(tmp_path, state)
    for _ in range(3):
        state = state.apply_gradients(grads=optax.tree.ones_like(params))
        writer.save(state)
    for leaf in posthoc.reconstruct(tmp_path, sigma_rel=UNIFORM, params=params).params.values():
        np.testing.assert_allclose(leaf, -2, rtol=1e-6)
        assert leaf.sharding == rows


def test_the_command(sample, command):
    listing = command("show", sample)
    assert "3 snapshots" in listing
    assert "update_every=1: steps 1, 2, 3" in listing

    arguments = ["--sigma-rel", UNIFORM, "--step", 2, "--out", "out"]
    assert "Fit error" in command("rebuild", sample, *arguments)
    np.testing.assert_allclose(restored(sample.parent / "out")["w"], 1.5, rtol=1e-6)

    truncate_data(sample / "step_0000000003")
    before = files(sample.parent)
    for bad, message in [
        (arguments, "already exists"),
        (["--sigma-rel", UNIFORM, "--out", "new"], "0003 is damaged"),
        (["--decay", 2, "--out", "new"], "decay=2.0 is out of range"),
        (["--decay", 0.9], "required: --out"),
    ]:
        assert message in command("rebuild", sample, *bad)
    assert files(sample.parent) == before


def test_a_changed_width_and_unequal_counts_are_refused(tmp_path):
    state = save_run(tmp_path, [1, 2], tx=oe.power_ema(0.05))[-1]
    writer = posthoc.SnapshotWriter(tmp_path, state)
    with pytest.raises(
        ValueError, match="sigma_rel or the stride .* changed.*reset_ema or migrate"
    ):
        writer.save(oe.update_ema(oe.power_ema(0.2), state, {"w": 3.0}))
    with pytest.raises(ValueError, match=r"unequal counts \[0, 2\].*migrate"):
        writer.save((state, TX.init({"w": 0.0})))


def test_a_rollback_under_the_same_writer_is_refused(tmp_path):
    good = oe.update_ema(TX, TX.init({"w": 0.0}), {"w": 1.0})
    writer = posthoc.SnapshotWriter(tmp_path, good)
    for state in (good, oe.update_ema(TX, good, {"w": 1e3}), good):
        writer.save(state)
    with pytest.raises(ValueError, match="step 2 is already saved, from another history"):
        writer.save(oe.update_ema(TX, good, {"w": 1.0}))


@pytest.mark.parametrize("steps_saved", [1, 2])
def test_of_two_resumed_writers_the_second_is_refused(tmp_path, steps_saved):
    state = save_run(tmp_path, [1, 100][:steps_saved])[1]
    first, second = (posthoc.SnapshotWriter(tmp_path, state) for _ in range(2))
    first.save(oe.update_ema(TX, state, {"w": 3.0}))
    with pytest.raises(FileExistsError, match="Another run"):
        second.save(oe.update_ema(TX, state, {"w": 50.0}))
    assert mean(tmp_path) == 2


@pytest.mark.parametrize("name", ["run[1]", "run\\1"])
def test_a_path_that_orbax_could_not_read_back_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="could not read it back"):
        save_run(tmp_path / name, [])


@pytest.mark.parametrize("size", [3, 4])
def test_an_int4_leaf_comes_back(tmp_path, size):
    tree = {"w": jnp.ones(1), "q": jnp.array([1, -2, 7, -8][:size], jnp.int4)}
    posthoc.SnapshotWriter(tmp_path, TX.init(tree)).save(oe.update_ema(TX, TX.init(tree), tree))
    assert_same_bits(posthoc.reconstruct(tmp_path, sigma_rel=UNIFORM, params=tree).params, tree)


def test_twelve_layers_resume_from_a_state_restored_without_a_template(tmp_path):
    def layers(value):
        return nnx.State({"layers": {i: nnx.Param(jnp.float32(i * value)) for i in range(12)}})

    first = oe.update_ema(TX, TX.init(layers(0)), layers(1))
    posthoc.SnapshotWriter(tmp_path / "s", first).save(first)
    writer = posthoc.SnapshotWriter(tmp_path / "s", through_orbax(tmp_path / "1", first))
    writer.save(through_orbax(tmp_path / "2", oe.update_ema(TX, first, layers(3))))
    # This target takes from both snapshots.
    rebuilt, *_ = posthoc.reconstruct(tmp_path / "s", sigma_rel=0.2, params=layers(0), max_error=1)
    values = np.array(jax.tree.leaves(rebuilt))
    np.testing.assert_allclose(values, np.arange(12) * values[1], rtol=1e-5)
