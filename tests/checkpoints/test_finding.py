"""Which checkpoints `merge` finds, in which order, and what it says of the rest."""

import json
import re
import signal

import numpy as np
import orbax.checkpoint as ocp
import pytest

from optax_ema import posthoc
from optax_ema._checkpoints import rules
from tests.helpers import MODEL, ROOT, lay_out, manage, python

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


def test_any_other_list_stays_and_warns_where_its_order_matters(tmp_path):
    stated = glob(lay_out(tmp_path / "a", series(f"checkpoint-{{}}/{MODEL}")), "*")
    unstated = glob(lay_out(tmp_path / "b", series("seed{}.safetensors")), "*")
    apart = glob(lay_out(tmp_path / "c", {f"a/step9/{MODEL}": 9, f"b/step1/{MODEL}": 1}), "*/*")
    for paths, options, expected in [
        (stated, {"coefficients": [0, 0, 1]}, ((1000, 1500, 500), 500)),
        (stated[::-1], {"last": 1}, ((1000,), 1000)),
        (unstated, {"last": 2}, ((1500, 500), 1000)),
        (apart, {"coefficients": "1-sqrt"}, ((9, 1), pytest.approx(1 + 8 * 0.5**0.5))),
    ]:
        with pytest.warns(UserWarning, match="numbers in their names fall") as seen:
            assert merged(paths, **options) == expected
        assert seen[0].filename == __file__
    assert merged(unstated) == ((1000, 1500, 500), 1000)


def test_thousands_and_millions_count_in_the_order_and_in_a_decay(tmp_path):
    values = {"step_800k": 0, "step_900k": 4, "step_1M": 8}
    paths = glob(lay_out(tmp_path, {f"{k}.safetensors": x for k, x in values.items()}), "*")
    assert merged(paths, decay=0.25**1e-5) == ((800, 900, 1), pytest.approx(4 * 3 / 16 + 8 * 3 / 4))


@pytest.mark.parametrize("state", ["random_states_0.pkl", "trainer_state.json"])
def test_the_models_of_one_checkpoint_are_no_series(tmp_path, state):
    models = {MODEL: 1, "model_1.safetensors": 5, "model_2.safetensors": 9}
    lay_out(tmp_path, models | dict.fromkeys([state, "optimizer_1.bin", "rng_state_0.pth"]))
    with pytest.warns(UserWarning, match="passed over: model_1.safetensors, model_2.safetensors"):
        assert merged(tmp_path)[1] == 1


def test_a_run_with_the_trainers_state_at_its_top_is_still_a_run(tmp_path):
    final = {MODEL: 0, "trainer_state.json": {}, "training_args.bin": 0, "runs/1/events": 0}
    lay_out(tmp_path, series(f"checkpoint-{{}}/{MODEL}") | final)
    assert merged(tmp_path) == ((500, 1000, 1500), 1000)


@pytest.mark.parametrize("shard", [{"model-00001-of-00001.safetensors": 1}, {}])
def test_a_single_file_wins_over_a_stale_index(tmp_path, shard):
    index = {f"{MODEL}.index.json": {"weight_map": {"w": "model-00001-of-00001.safetensors"}}}
    with pytest.warns(UserWarning, match=f"{MODEL} is read.*passed over: {MODEL}.index.json"):
        assert merged(lay_out(tmp_path, index | shard | {MODEL: 2}))[1] == 2


CHECKPOINTS = series(f"checkpoint-{{}}/{MODEL}", (1, 3))


@pytest.mark.parametrize(
    ("taken", "left_out"),
    [
        ({"step_800k.safetensors": 1, "step_900k.safetensors": 3}, ["step_1M.safetensors"]),
        (series(f"ckpt_{{}}00/{MODEL}", (1, 3)), [f"ckpt_300_best/{MODEL}"]),
        ({MODEL: 2}, ["checkpoint-1/pytorch_model.bin", "checkpoint-2/pytorch_model.bin"]),
        (CHECKPOINTS, ["mean2.safetensors", "mean3.safetensors"]),
        (CHECKPOINTS, ["avg_step2.safetensors", "avg_step3.safetensors"]),
        ({f"checkpoint-1/{MODEL}": 2}, [f"mean2/{MODEL}", f"mean3/{MODEL}"]),
        (CHECKPOINTS, ["best.safetensors", f"checkpoint-final/{MODEL}"]),
        (CHECKPOINTS, ["checkpoint-4/consolidated.safetensors"]),
        (CHECKPOINTS, ["checkpoint-4/global_step4/mp_rank_00_model_states.pt", "last.ckpt"]),
        (series("gpt2-{}.safetensors", (1, 3)), ["mean_step3.safetensors"]),
        (series(f"epoch_{{}}/{MODEL}", (1, 3)), [f"checkpoint-7/{MODEL}"]),
        ({MODEL: 2}, ["model.fp16.safetensors", "model.int8.safetensors", "mean2.safetensors"]),
        ({MODEL: 2}, ["adapter_model.safetensors", f"vae/{UNET}"]),
    ],
)
def test_what_is_left_out_is_named(tmp_path, taken, left_out):
    with pytest.warns(UserWarning, match="passed over") as seen:
        assert merged(lay_out(tmp_path, taken | dict.fromkeys(left_out, 99)))[1] == 2
    (message,) = [str(warning.message) for warning in seen]
    assert all(name.split("/")[0] in message for name in left_out)


def test_a_final_pipeline_or_adapter_and_unfinished_saves_are_passed_over_quietly(tmp_path):
    run = series(f"checkpoint-{{}}/style/{UNET}", (1, 3)) | {"model_index.json": {"vae_2": []}}
    rest = [
        f"style/{UNET}",
        f"vae_2/{UNET}",
        f"tmp-checkpoint-4/{MODEL}",
        "checkpoint-5/rng_state.pth",
    ]
    rest += ["pytorch_model-00001-of-00002.bin", f".unfinished-1/best/{MODEL}", "train.bin"]
    (tmp_path / "data2").symlink_to("nowhere")
    assert merged(lay_out(tmp_path, run | dict.fromkeys(rest, 99))) == ((1, 3), 2)


def test_a_decimal_is_no_step(tmp_path):
    names = series("epoch_{}.safetensors", (0.25, 0.5, 0.75))
    with pytest.raises(ValueError, match="or it is a fraction.*Pass a list"):
        merged(lay_out(tmp_path / "a", names))
    assert merged(glob(tmp_path / "a", "*"), last=2) == ((None, None), 0.625)
    assert merged(lay_out(tmp_path / "b", series("gpt2.{}.safetensors")))[0] == (500, 1000, 1500)


def test_the_digits_of_a_dtype_or_a_rank_are_no_step(tmp_path):
    lay_out(tmp_path, {"a/model.fp16.safetensors": 1, "a/model.bf16.safetensors": 3})
    with pytest.raises(ValueError, match="several variants: model.bf16.safetensors, model.fp16"):
        merged(tmp_path / "a")
    assert merged(glob(tmp_path, "a/*")) == ((None, None), 2)
    with pytest.raises(ValueError, match="no finished checkpoint"):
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


def test_lone_subfolders_of_different_names_warn(tmp_path):
    lay_out(tmp_path, {f"checkpoint-1/unet/{UNET}": 1, f"checkpoint-2/unet_ema/{UNET}": 3})
    with pytest.warns(UserWarning, match="different subfolders.*1/unet/.*2/unet_ema/"):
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


def test_the_manuals_table_mirrors_the_rules():
    table = (
        (ROOT / "docs/checkpoints.md").read_text().partition("| Taken for |")[2].split("\n\n")[0]
    )
    rows = re.findall(r"^\| (.*?) \|.*\| (.*) \|$", table, re.M)
    assert [(name.lower(), "warning" in fate) for name, fate in rows] == [
        (rule.name, bool(rule.remedy)) for rule in rules.RULES
    ]
