"""Which model a path stands for, and where a folder may be written."""

import os

import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

from optax_ema import posthoc
from optax_ema.pytorch import load_weights, save_like
from tests.helpers import MODEL, files, lay_out, refused, restored

NEW = {"w": np.float32([7])}
ADAPTER = "adapter_model.safetensors"


def value_at(path):
    return load_weights(NEW, path)["w"].item()


def test_the_model_at_the_top_of_a_run_wins_over_its_checkpoints(tmp_path):
    run = lay_out(tmp_path / "run", {MODEL: 1, "tokenizer.json": {}, f"checkpoint-6/{MODEL}": 6})
    assert value_at(run) == 1
    save_like(tmp_path / "out", NEW, like=run)
    assert sorted(os.listdir(tmp_path / "out")) == [MODEL, "tokenizer.json"]


@pytest.mark.parametrize(
    ("layout", "message", "meant"),
    [
        ({f"best/{MODEL}": 1, f"checkpoint-6/{MODEL}": 6}, "best beside its checkpoints", "best"),
        ({MODEL: 2, "model_1.safetensors": 1}, "several models.*one such", "model_1.safetensors"),
        ({MODEL: 2, ADAPTER: 1, "adapter_config.json": {}}, "a model and an adapter", ADAPTER),
        ({MODEL: 1, ADAPTER: 2, "adapter_config.json": {}}, "a model and an adapter", MODEL),
    ],
)
def test_a_folder_of_several_models_asks_which_is_meant(tmp_path, layout, message, meant):
    folder = lay_out(tmp_path / "folder", layout)
    with refused(message):
        value_at(folder)
    with refused(message):
        save_like(tmp_path / "out", NEW, like=folder)
    assert os.listdir(tmp_path) == ["folder"]
    assert value_at(folder / meant) == 1


@pytest.mark.parametrize(
    ("file", "config"), [(MODEL, "config.json"), (ADAPTER, "adapter_config.json")]
)
def test_either_part_of_a_model_with_an_adapter_is_written_alone(tmp_path, file, config):
    like = {MODEL: 1, ADAPTER: 2, "config.json": {}, "adapter_config.json": {}}
    save_like(tmp_path / "out", NEW, like=lay_out(tmp_path / "like", like) / file)
    assert set(os.listdir(tmp_path / "out")) == {file, config}
    with refused("a model and an adapter"):
        posthoc.merge(tmp_path / "like")


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_a_pipeline_is_no_like(tmp_path, has_checkpoints):
    layout = {"model_index.json": {}, f"unet/{MODEL}": 1, "unet/config.json": {}}
    if has_checkpoints:
        layout[f"checkpoint-6/unet/{MODEL}"] = 6
    pipeline = lay_out(tmp_path / "pipeline", layout)
    assert value_at(pipeline) == 1
    with refused("diffusers pipeline.*subfolder, such as unet"):
        save_like(tmp_path / "out", NEW, like=pipeline)
    save_like(tmp_path / "out", NEW, like=pipeline / "unet")
    assert value_at(tmp_path / "out") == 7


def test_a_part_with_weights_of_its_own_is_copied_whole(tmp_path):
    shard = "model-1-of-1.safetensors"
    parts = {"speech_tokenizer/config.json": {}, f"speech_tokenizer/{shard}": 2}
    parts[f"speech_tokenizer/{MODEL}.index.json"] = {"weight_map": {"w": shard}}
    parts |= {"codec/config.json": {}, f"codec/{MODEL}": 3}
    config = {"audio_codec": "./codec", "_name_or_path": "best"}
    others = {f"best/{MODEL}": 4, "speech_tokenizer/training_args.bin": 0}
    like = lay_out(tmp_path / "like", {MODEL: 1, "config.json": config} | parts | others)
    save_like(out := tmp_path / "out", NEW, like=like)
    assert {str(path) for path in files(out)} == {MODEL, "config.json", *parts}
    assert [value_at(out / part) for part in ("", "speech_tokenizer", "codec")] == [7, 2, 3]


@pytest.mark.parametrize(
    ("layout", "source", "message"),
    [
        ({"a.pt": 0}, "a.pt", "pickle is never read.*torch.load"),
        ({"pytorch_model.bin": 0, f"checkpoint-6/{MODEL}": 6}, "", "pickle is never read"),
        ({"model-1-of-2.safetensors": 1, "model-2-of-2.safetensors": 2}, "", "shards but no index"),
        ({"model-1-of-2.safetensors": 1}, "model-1-of-2.safetensors", "only one shard"),
    ],
)
def test_weights_that_cannot_be_read_are_named(tmp_path, layout, source, message):
    with refused(message):
        value_at(lay_out(tmp_path, layout) / source)


def test_an_item_in_a_temporary_orbax_folder_is_unfinished(tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "500/default", NEW)
    save = (tmp_path / "500").rename(tmp_path / "500.orbax-checkpoint-tmp")
    with refused("an unfinished save"):
        posthoc.merge(save / "default")


def test_swapped_arguments_are_named(tmp_path):
    like = lay_out(tmp_path / "like", {MODEL: 1})
    with pytest.raises(TypeError, match=r"Call load_weights\(params, source\)"):
        load_weights(like, NEW)
    with pytest.raises(TypeError, match=r"Call save_like\(directory, params"):
        save_like(NEW, tmp_path / "out", like=like)


@pytest.mark.parametrize("out", ["x.pt", "x.bin", "x.msgpack"])
def test_an_out_that_names_another_format_is_an_error(command, tmp_path, out):
    lay_out(tmp_path, {MODEL: 1})
    assert "which is never written" in command("merge", MODEL, f"--out={out}")
    with refused("which is never written"):
        save_like(out, NEW, like=MODEL)
    assert os.listdir(tmp_path) == [MODEL]


def test_an_empty_folder_may_be_the_output_and_stays_private(command, tmp_path):
    like = lay_out(tmp_path / "like", {MODEL: 1})
    for name in ("out", "orbax"):
        (tmp_path / name).mkdir(mode=0o700)
    save_like("out", NEW, like=like)
    assert (load_file(f"out/{MODEL}"), os.stat("out").st_mode & 0o777) == (NEW, 0o700)
    command("merge", f"like/{MODEL}", "--out=orbax")
    assert restored(tmp_path / "orbax") == {"w": 1}


def test_a_hidden_file_a_link_and_the_working_directory_are_not_replaced(tmp_path, monkeypatch):
    like = lay_out(tmp_path / "like", {MODEL: 1})
    with pytest.raises(FileExistsError, match="already exists"):
        save_like(lay_out(tmp_path / "out", {".env": 0}), NEW, like=like)
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    monkeypatch.chdir(tmp_path / "empty")
    for out in (tmp_path / "link", "."):
        with pytest.raises(FileExistsError, match="a new folder inside it"):
            save_like(out, NEW, like=like)
    save_like(tmp_path / "link/new", NEW, like=like)
    assert value_at("new") == 7
