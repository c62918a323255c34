"""The config of a new folder describes its tensors and its run, or there is no folder."""

import json
import os

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import optax_ema as oe
from optax_ema.pytorch import by_name, save_like
from tests.helpers import MODEL, lay_out, manage, refused
from tests.huggingface.test_like import INDEX, OWN, model


def ones(**rows):
    return {f"{name}.weight": np.ones((count, 4), np.float32) for name, count in rows.items()}


CONFIG = {"vocab_size": 16, "eos_token_id": 2, "intermediate_size": 6, "hidden_sizes": [5, 7]}
CONFIG |= {"max_position_embeddings": 8, "text_config": {"width": 9}, "tie_word_embeddings": False}
CONFIG |= {"transformers_version": "5.0.0", "num_hidden_layers": 2}
LIKE = ones(wte=16, lm_head=16, gate_up=12, positions=10, stage=7, inner=9)


@pytest.mark.parametrize("wrong", [{}, {"eos_token_id": 19}, {"vocab_size": 20}, {"vocab": 19}])
def test_a_grown_vocabulary_needs_its_entry(export, advice, wrong):
    params = LIKE | ones(wte=19, lm_head=19)
    advice("no entry of config has the new size.*set to 19", params, LIKE, CONFIG, config=wrong)
    result, config = export(params, LIKE, CONFIG, config={"vocab_size": np.int64(19)})
    assert (result["wte.weight"].shape, config["vocab_size"]) == ((19, 4), 19)


@pytest.mark.parametrize(
    ("rows", "entries"),
    [
        ({"gate_up": 22}, {"intermediate_size": 11}),
        ({"positions": 22}, {"max_position_embeddings": 20}),
        ({"stage": 3}, {"hidden_sizes": (5, 3)}),
        ({"inner": 3}, {"text_config": {"width": 3}}),
    ],
)
def test_an_entry_may_be_nested_or_give_a_part_of_the_size(export, rows, entries):
    result, _ = export(LIKE | ones(**rows), LIKE, CONFIG, config=entries)
    assert ones(**rows).keys() == {n for n, x in result.items() if x.shape != LIKE[n].shape}


def test_a_frozen_head_cannot_stay_behind_a_grown_vocabulary(advice):
    options = {"config": {"vocab_size": 19}, "frozen": "*"}
    advice("'lm_head.weight' would keep the shape", ones(wte=19), LIKE, CONFIG, **options)


def test_further_layers_need_a_like_that_has_them(advice):
    advice("no tensors for the new layers", LIKE, LIKE, CONFIG, config={"num_hidden_layers": 3})


def test_an_inner_text_config_gets_the_new_vocabulary(export):
    entries = {"transformers_version": "5.0.0", "text_config": {"vocab_size": 16}}
    _, config = export(ones(wte=19), ones(wte=16), entries, config={"vocab_size": 19})
    assert config["text_config"] == {"vocab_size": 19}


def test_one_label_in_a_list_drops_a_problem_type_that_needs_several(export):
    entries = {"problem_type": "single_label_classification"}
    _, config = export(ones(score=1), ones(score=2), entries, config={"id2label": ["reward"]})
    assert config == {"id2label": {"0": "reward"}}


@pytest.mark.parametrize("entries", [{"id2label": {"0": "a", "1": "b"}}, {"model_type": "bert"}])
def test_new_labels_need_a_new_classifier(advice, entries):
    like = ones(classifier=2)
    advice("num_labels from 2 to 3.*'classifier", like, like, entries, config={"num_labels": 3})


def test_the_size_is_judged_once_through_is_undone(export, advice):
    params, like = ones(wte=21), ones(wte=16)
    options = {"config": {"vocab_size": 19}}
    pad = lambda x: np.pad(x, [(0, 2), (0, 0)])  # noqa: E731
    convert = by_name(params, through={"*": (pad, lambda x: x[:-2])})
    assert export(params, like, CONFIG, convert=convert, **options)[0]["wte.weight"].shape[0] == 19
    convert = by_name(params, through={"*": (pad, lambda x: x[:16])})
    advice("would keep the shape", params, like, CONFIG, convert=convert, **options)


def test_a_timm_folder_takes_num_classes(export, advice):
    timm = {"architecture": "resnet18", "num_classes": 2, "label_names": ["a", "b"]}
    arguments = ones(fc=3), ones(fc=2), timm
    advice("timm.*num_classes", *arguments, config={"num_labels": 3})
    _, config = export(*arguments, config={"num_classes": 3})
    assert config == {"architecture": "resnet18", "num_classes": 3}


def test_an_adapter_cannot_change_its_rank(tmp_path):
    files = {"adapter_model.safetensors": ones(lora_A=2), "adapter_config.json": {"r": 2}}
    with refused("adapter of the new size"):
        save_like(tmp_path / "out", ones(lora_A=3), like=lay_out(tmp_path / "a", files), config={})


def test_an_entry_that_the_generation_config_has_too_changes_in_both(tmp_path):
    old = {"eos_token_id": 2, "do_sample": True}
    like = lay_out(tmp_path / "like", {MODEL: 1, "config.json": {}, "generation_config.json": old})
    entries = {"eos_token_id": [3, 4], "rope_theta": 5}
    save_like(tmp_path / "out", {"w": np.ones(1)}, like=like, config=entries)
    assert json.loads((tmp_path / "out/config.json").read_text()) == entries
    generation = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert generation == {"eos_token_id": [3, 4], "do_sample": True}


def test_the_step_of_a_diffusers_ema_is_the_runs(export, advice, command, tmp_path):
    params, entries = {"w": np.float32([1])}, {"optimization_step": 900}
    advice('config={"optimization_step": count}', params, params, entries)
    assert export(params, params, entries, config={"optimization_step": 7})[1] == {
        "optimization_step": 7
    }

    state = oe.set_ema_params(oe.ema().init(params), params, step=12)
    manage(tmp_path / "run", lambda _: ocp.args.StandardSave({"p": params, "s": state}), [48])
    assert "the plain model" in command("merge", "run", "--item=p", "--like=like", "--out=ema")
    command("extract", "run", "--like=like", "--out=ema")
    assert json.loads((tmp_path / "ema/config.json").read_text()) == {"optimization_step": 12}


def test_a_null_total_in_the_index_is_named(tmp_path):
    like = model(tmp_path / "like")
    index = json.loads((like / INDEX).read_text())
    lay_out(like, {INDEX: index | {"metadata": {"total_parameters": None}}})
    with refused("total_parameters of null.*Remove that entry"):
        save_like(tmp_path / "out", OWN, like=like, dtype=jnp.bfloat16)
    assert os.listdir(tmp_path) == ["like"]
    save_like(tmp_path / "out", OWN, like=lay_out(like, {INDEX: index}), dtype=jnp.bfloat16)
    assert json.loads((tmp_path / "out" / INDEX).read_text())["metadata"] == {"total_size": 16}
