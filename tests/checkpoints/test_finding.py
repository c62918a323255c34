"""Which checkpoints `merge` finds, in which order, and what it says of the rest."""

import builtins
import json
import os
import signal

import numpy as np
import orbax.checkpoint as ocp
import pytest

from optax_ema import posthoc
from optax_ema._io.checkpoints import finding, listing
from optax_ema._io.checkpoints.steps import ORBAX_TEMPORARY_SUFFIX
from tests.helpers import MODEL, lay_out, manage, python, refused

STATE = "trainer_state.json"
UNET = "diffusion_pytorch_model.safetensors"


def merged(checkpoints, **options):
    result = posthoc.merge(checkpoints, **options)
    return result.steps, result.params["w"].item()


def series(name, steps=(500, 1000, 1500)):
    """Files whose value is their step."""
    return {name.format(step): step for step in steps}


def glob(folder, pattern):
    return sorted(map(str, folder.glob(pattern)))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        (f"checkpoint-{{}}/{MODEL}", "*"),
        (f"checkpoint-{{}}/{MODEL}", "*/*"),
        ("checkpoint-{}/model_1.safetensors", "*/*"),
        (f"checkpoint-{{}}/text_encoder_2/{MODEL}", "*/*"),
        (f"checkpoint-{{}}/unet_ema/{UNET}", "*/*/*"),
        ("ckpt_{}.fp16.safetensors", "*"),
        ("llama3_step{}_rank0.safetensors", "*"),
        ("global_step{}/weights.safetensors", "*/*"),
        ("seed{}.safetensors", "*"),
        (f"qwen2.5-{{}}/{MODEL}", "*"),
    ],
)
def test_a_glob_is_put_in_the_order_of_its_steps(tmp_path, name, pattern):
    paths = glob(lay_out(tmp_path, series(name)), pattern)
    assert merged(paths, last=2) == ((1000, 1500), 1250)


@pytest.mark.parametrize("options", [{}, {"step_prefix": "run"}])
def test_a_glob_of_orbax_steps_is_too(tmp_path, options):
    save = lambda step: ocp.args.StandardSave({"w": np.float32([step])})  # noqa: E731
    manage(tmp_path, save, (5, 10, 15), **options)
    for pattern in ("*", "*/default"):
        assert merged(glob(tmp_path, pattern), last=2) == ((10, 15), 12.5)


def test_the_last_three_of_twelve_epochs(tmp_path):
    paths = glob(lay_out(tmp_path, series(f"epoch_{{}}/{MODEL}", range(1, 13))), "epoch_*")
    in_a_locale = sorted(paths, key=lambda path: path.replace("_", ""))
    for given in (tmp_path, paths, in_a_locale):
        assert merged(given, last=3) == ((10, 11, 12), 11)


def test_any_other_list_stays_as_it_is(tmp_path):
    one = glob(lay_out(tmp_path / "a", series(f"checkpoint-{{}}/{MODEL}")), "*")
    apart = glob(lay_out(tmp_path / "b", {f"a/step9/{MODEL}": 9, f"b/step1/{MODEL}": 1}), "*/*")
    seeds = glob(lay_out(tmp_path / "c", series(f"seed{{}}/checkpoint-7/{MODEL}", (1, 3))), "*/*")
    assert merged(one, coefficients=[0, 0, 1]) == ((1000, 1500, 500), 500)
    assert merged(apart, coefficients="1-sqrt") == ((9, 1), pytest.approx(1 + 8 * 0.5**0.5))
    assert merged(seeds) == ((7, 7), 2)


@pytest.mark.parametrize(
    ("name", "numbers"),
    [("step_{}", ("800k", "900k", "1M")), ("epoch_{}", (8.5, 9.5, 10.5)), ("a{0}b{0}", (8, 9, 10))],
)
def test_an_order_that_is_not_clear_needs_a_list_oldest_first(tmp_path, name, numbers):
    files = {f"{name.format(x)}.safetensors": value for value, x in enumerate(numbers)}
    with refused("do not differ in one whole number alone.*Pass a list"):
        merged(lay_out(tmp_path, files))
    with refused("numbers in their names fall"):
        merged(glob(tmp_path, "*"), last=2)
    assert merged([tmp_path / file for file in files], last=2) == ((None, None), 1.5)


def test_a_series_in_no_order_is_refused_where_the_order_matters(tmp_path):
    paths = glob(lay_out(tmp_path, series(f"checkpoint-{{}}/{MODEL}")), "*")[::-1]
    with refused("numbers in their names fall"):
        merged(paths, last=1)
    assert merged(paths) == ((500, 1000, 1500), 1000)


@pytest.mark.parametrize("options", [{"sigma_rel": 0.2}, {"decay": 0.9}])
@pytest.mark.parametrize(
    "files",
    [
        series(f"checkpoint_{{}}/{MODEL}", range(4)),
        series(f"checkpoint_{{}}/{MODEL}", (2, 4)) | {"checkpoint_4/random_states_0.pkl": 0},
        series(f"epoch_{{}}/{MODEL}", (2, 4)),
    ],
)
def test_saves_and_epochs_are_not_taken_for_steps(tmp_path, files, options):
    with refused("count saves or epochs"):
        merged(lay_out(tmp_path, files), **options)


@pytest.mark.parametrize("name", ["checkpoint-{}", "step_{}", "epoch1_step{}"])
def test_neighbours_that_are_called_steps_are_steps(tmp_path, name):
    lay_out(tmp_path, series(f"{name}/{MODEL}", (1, 2)))
    assert merged(tmp_path, decay=0.25) == ((1, 2), 1.75)


@pytest.mark.parametrize("state", ["random_states_0.pkl", "trainer_state.json"])
def test_the_models_of_one_checkpoint_are_no_series(tmp_path, state):
    models = {MODEL: 1, "model_1.safetensors": 5, "model_2.safetensors": 9}
    lay_out(tmp_path, models | dict.fromkeys([state, "optimizer_1.bin", "rng_state_0.pth"]))
    with pytest.warns(UserWarning, match="skipped: model_1.safetensors, model_2.safetensors"):
        assert merged(tmp_path)[1] == 1


def test_a_run_with_the_trainers_state_at_its_top_is_still_a_run(tmp_path):
    final = {MODEL: 0, "trainer_state.json": {}, "training_args.bin": 0, "runs/1/events": 0}
    lay_out(tmp_path, series(f"checkpoint-{{}}/{MODEL}") | final)
    assert merged(tmp_path) == ((500, 1000, 1500), 1000)


@pytest.mark.parametrize(("name", "expected"), [(MODEL, 2), (UNET, 1)])
def test_of_a_file_and_an_index_the_one_that_its_library_loads_is_read(tmp_path, name, expected):
    shard = name.replace(".", "-00001-of-00001.")
    lay_out(tmp_path, {f"{name}.index.json": {"weight_map": {"w": shard}}, shard: 1, name: 2})
    assert merged(tmp_path)[1] == expected


def test_an_index_of_numbered_shards_is_no_series(tmp_path):
    shards = {f"layers-{i}.safetensors": {name: np.float32([i])} for i, name in enumerate("vw")}
    index = {"weight_map": dict(zip("vw", shards, strict=True))}
    result = posthoc.merge(lay_out(tmp_path, shards | {f"{MODEL}.index.json": index}))
    assert result.params == {"v": 0, "w": 1}


def test_a_config_may_name_the_weights_but_not_outside_its_folder(tmp_path):
    for step in (1, 3):
        config = {"transformers_weights": "consolidated.safetensors"}
        files = {"config.json": config, "consolidated.safetensors": step}
        lay_out(tmp_path / f"checkpoint-{step}", files)
    assert merged(tmp_path) == ((1, 3), 2)
    config = {"transformers_weights": "../checkpoint-1/consolidated.safetensors"}
    with refused("leads outside its folder"):
        merged(lay_out(tmp_path, {"checkpoint-3/config.json": config}))


CHECKPOINTS = series(f"checkpoint-{{}}/{MODEL}", (1, 3))


@pytest.mark.parametrize(
    ("taken", "left_out"),
    [
        (CHECKPOINTS, ["mean2.safetensors", "mean3.safetensors", "avg_step2.safetensors"]),
        ({f"checkpoint-1/{MODEL}": 2}, [f"mean2/{MODEL}", f"mean3/{MODEL}"]),
        (CHECKPOINTS, ["best.safetensors", f"checkpoint-final/{MODEL}", "last.ckpt", "step_9.pt"]),
        (CHECKPOINTS, [f"unet/{UNET}", f"vae_2/{UNET}", "pytorch_model-00001-of-00002.bin"]),
        (CHECKPOINTS, [f".unfinished-1/best/{MODEL}", "checkpoint-3.zip", "step_4.png"]),
        (series("gpt2-{}.safetensors", (1, 3)), [MODEL, "gpt2-1.pt", "gpt2-3.pt", "log-4.txt"]),
        ({MODEL: 2}, ["model.fp16.safetensors", "global_step4/mp_rank_00_model_states.pt"]),
    ],
)
def test_what_is_no_part_of_the_series_is_left_out(tmp_path, taken, left_out):
    (tmp_path / "data2").symlink_to("nowhere")
    assert merged(lay_out(tmp_path, taken | dict.fromkeys(left_out, 99)))[1] == 2


@pytest.mark.parametrize("other", ["adapter_model.safetensors", f"vae/{UNET}", "mean2.safetensors"])
def test_another_model_in_a_checkpoint_warns(tmp_path, other):
    with pytest.warns(UserWarning, match=f"skipped: {other.split('/')[0]}") as seen:
        assert merged(lay_out(tmp_path, {MODEL: 2, other: 99}))[1] == 2
    assert seen[0].filename == __file__


@pytest.mark.parametrize(
    "files",
    [
        series(f"ckpt_{{}}/{MODEL}") | {f"ckpt_2000_best/{MODEL}": 0},
        series("gpt2-{}.safetensors") | {"mean_step3.safetensors": 0},
        series(f"epoch_{{}}/{MODEL}") | {f"checkpoint-7/{MODEL}": 0},
        {"step_5.safetensors": 0, "step_05.safetensors": 0},
    ],
)
def test_several_series_are_refused(tmp_path, files):
    with refused("steps are not clear. Pass a list"):
        merged(lay_out(tmp_path, files))


def forbid(monkeypatch, place):
    """As for another user's files. The tests may run as root, who can read anything."""

    def guarded(function):
        def call(path, *arguments, **options):
            if str(path) == str(place):
                raise PermissionError(13, "Permission denied", str(path))
            return function(path, *arguments, **options)

        return call

    monkeypatch.setattr(os, "listdir", guarded(os.listdir))
    monkeypatch.setattr(builtins, "open", guarded(open))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda step, _: lay_out(step, {"pytorch_model.bin": 0}), "holds no weights.*never read"),
        (lambda step, _: lay_out(step, {"consolidated.safetensors": 0}), "holds no weights"),
        (lambda step, _: step.symlink_to("/gone"), "is a link to /gone, which is gone"),
        (lambda step, patch: forbid(patch, lay_out(step, {MODEL: 0})), "may not be read"),
        (lambda step, patch: forbid(patch, lay_out(step, {MODEL: 0}) / MODEL), "may not be read"),
    ],
)
def test_a_step_that_cannot_be_read_is_an_error_if_it_counts(tmp_path, monkeypatch, make, message):
    make(lay_out(tmp_path, CHECKPOINTS | {MODEL: 99}) / "checkpoint-4", monkeypatch)
    for given in (tmp_path, glob(tmp_path, "checkpoint-*")):
        with refused(f"checkpoint-4.*{message}"):
            merged(given, last=2)
    assert merged(lay_out(tmp_path, {f"checkpoint-5/{MODEL}": 5}), last=1) == ((5,), 5)


def test_a_series_that_ends_in_pickles_or_is_all_pickles_is_refused(tmp_path):
    for folder, files in {
        "a": series("gpt2-{}.safetensors") | {"gpt2-2000.bin": 0},
        "b": series("checkpoint-{}/pytorch_model.bin") | {MODEL: 0},
    }.items():
        with refused("holds no weights that can be read"):
            merged(lay_out(tmp_path / folder, files))


@pytest.mark.parametrize(
    "last",
    [
        {f"checkpoint-4/{name}": {} for name in ("checkpoint-is-incomplete.txt", STATE)},
        {"checkpoint-4/optimizer.pt": 0},
        {f"tmp-checkpoint-4/{STATE}": {}},
    ],
)
def test_a_save_that_was_cut_short_is_passed_over(command, tmp_path, last):
    name = next(iter(last)).split("/")[0]
    states = {f"checkpoint-{step}/{STATE}": {} for step in (1, 3)}
    run = lay_out(tmp_path / "run", CHECKPOINTS | states | last | {f"{name}/{MODEL}": 99})
    for given in (run, glob(run, "checkpoint-*"), glob(run, f"checkpoint-*/{MODEL}")):
        assert merged(given, last=2) == ((1, 3), 2)
    assert f"skipped, as an unfinished save: {name}" in command("merge", run, "--out=best")
    with refused(f"{name} is empty, or an unfinished save"):
        merged([run / "checkpoint-3", run / name], coefficients=[1, 1])


def test_the_temporary_suffix_is_that_of_orbax():
    assert ocp.path.step.TMP_DIR_SUFFIX == ORBAX_TEMPORARY_SUFFIX


def test_three_checkpoints_take_few_questions_to_the_disk(tmp_path, monkeypatch):
    files = {f"checkpoint-{n}/{name}": {} for n in (1, 2, 3) for name in (STATE, "config.json")}
    run, asked = lay_out(tmp_path, files | series(f"checkpoint-{{}}/{MODEL}", (1, 2, 3))), []
    for name in ("stat", "lstat", "listdir", "scandir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, real=real, **k: asked.append(a) or real(*a, **k))
    assert len(finding.find_series(listing.open_entry(run, "")).checkpoints) == 3
    assert len(asked) == 1 + 2 * 4  # Whether the run exists, and each folder's kind and entries.


def test_the_digits_of_a_dtype_or_a_rank_are_no_step(tmp_path):
    lay_out(tmp_path, {"a/model.fp16.safetensors": 1, "a/model.bf16.safetensors": 3})
    with pytest.raises(ValueError, match="several variants: model.bf16.safetensors, model.fp16"):
        merged(tmp_path / "a")
    assert merged(glob(tmp_path, "a/*")) == ((None, None), 2)
    with pytest.raises(ValueError, match="holds no weights"):
        merged(lay_out(tmp_path / "b", series("model_rank{}.safetensors", (0, 1))))
    both = series("step{}_rank0.safetensors") | series("step{}_rank1.safetensors")
    with pytest.raises(ValueError, match="steps are not clear"):
        merged(lay_out(tmp_path / "c", both))


@pytest.mark.parametrize(
    ("name", "index"),
    [
        (f"unet_ema/{UNET}", None),
        ("pytorch_lora_weights.safetensors", None),
        ("my_adapter/adapter_model.safetensors", None),
        ("model.fp16.safetensors", None),
        ("layers-0.safetensors", f"{MODEL}.index.json"),
        ("model.fp16-00001-of-00001.safetensors", f"{MODEL}.index.fp16.json"),
        ("diffusion_pytorch_model-00001-of-00001.fp16.safetensors", f"{UNET}.index.fp16.json"),
    ],
)
def test_ordinary_runs_merge_with_their_steps(tmp_path, name, index):
    lay_out(tmp_path, series(f"checkpoint-{{}}/{name}"))
    for checkpoint in tmp_path.iterdir() if index else ():
        lay_out(checkpoint, {index: {"weight_map": {"w": name}}})
    assert merged(tmp_path) == ((500, 1000, 1500), 1000)
    assert merged(tmp_path / "checkpoint-500") == ((500,), 500)


def test_an_item_names_a_prefix_or_else_a_subfolder(tmp_path):
    lay_out(tmp_path, {f"checkpoint-1/unet/{UNET}": 1, f"checkpoint-1/unet_ema/{UNET}": 2})
    with pytest.raises(ValueError, match="several models.*'unet', 'unet_ema'.*--item"):
        merged(tmp_path)
    assert merged(tmp_path, item="unet_ema/") == ((1,), 2)
    lay_out(tmp_path, {f"checkpoint-1/{MODEL}": {"unet/w": np.float32([3])}})
    assert (merged(tmp_path, item="unet")[1], merged(tmp_path, item="unet_ema")[1]) == (3, 2)
    with pytest.raises(ValueError, match="no arrays at item='vae'. Choose from 'unet', 'unet_ema'"):
        merged(tmp_path, item="vae")


def test_lone_subfolders_of_different_names_are_refused(tmp_path):
    lay_out(tmp_path, {f"checkpoint-1/unet/{UNET}": 1, f"checkpoint-2/unet_ema/{UNET}": 3})
    with refused("different subfolders.*1/unet and .*2/unet_ema"):
        merged(tmp_path)


def test_a_last_above_the_number_found_warns(tmp_path):
    with pytest.warns(UserWarning, match="last is 5.* only 2: checkpoint-1, checkpoint-3"):
        assert merged(lay_out(tmp_path, CHECKPOINTS), last=5) == ((1, 3), 2)
    assert merged(tmp_path, last=2) == ((1, 3), 2)


KILLED = """
import os, signal, sys
import numpy as np, orbax.checkpoint as ocp

mode = ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE)
options = ocp.CheckpointManagerOptions(atomicity_options=mode, enable_async_checkpointing=False)
with ocp.CheckpointManager(sys.argv[1], options=options) as manager:
    for step in (1, 2, 3):
        if step == 3:
            ocp.StandardCheckpointHandler.finalize = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        manager.save(step, args=ocp.args.StandardSave({"w": np.float32([step])}))
"""


def test_a_save_that_was_killed_in_place_is_unfinished(tmp_path, caplog):
    assert python("-c", KILLED, tmp_path).returncode == -signal.SIGKILL
    assert (tmp_path / "3/default").exists()
    assert merged(tmp_path) == ((1, 2), 1.5)
    for marker in tmp_path.rglob("commit_success.txt"):  # An older Orbax wrote none on a disk.
        marker.unlink()
    (tmp_path / "1/_CHECKPOINT_METADATA").unlink()
    assert merged(tmp_path) == ((1, 2), 1.5)
    assert "does not exist" not in caplog.text


def test_a_dtype_that_cannot_be_read_is_named(tmp_path):
    header = json.dumps({"w": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}).encode()
    (tmp_path / MODEL).write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    with pytest.raises(ValueError, match="holds 'w' in the dtype F4"):
        merged(tmp_path)
