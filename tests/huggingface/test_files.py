"""Which files of `like` are copied."""

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from optax_ema.pytorch import load_weights, save_like
from tests.helpers import MODEL, files, lay_out, modules, refused

NEEDED = """
    config.json generation_config.json tokenizer.json tokenizer.model tokenizer.model.v3 merges.txt
    prophetnet.tokenizer preprocessor_config.json chat_template.jinja 1_Pooling/config.json
    additional_chat_templates/tools.jinja qformer_tokenizer/vocab.txt
""".split()  # noqa: SIM905
PRIVATE = """
    args.json notes.txt train.py generated_predictions.txt training_config.json trainer_state.json
    optimizer.pt training_args.bin pytorch_model.bin pytorch_model.bin.index.json README.md
    eval_results.json zero_to_fp32.py wandb/config.json adapter_config.json prompt.jinja .env
    qformer_tokenizer/notes.txt 1_Pooling/train.py
""".split()  # noqa: SIM905
NEW = {"w": np.float32([2])}


def copied(tmp_path):
    save_like(tmp_path / "out", NEW, like=tmp_path / "like")
    new, old = files(tmp_path / "out"), files(tmp_path / "like")
    assert all(data == old[path] for path, data in new.items() if path.name != MODEL)
    return {str(path) for path in new} - {MODEL}


def test_only_what_a_model_is_loaded_from_is_copied(command, tmp_path):
    others = {name: {"name": name} for name in NEEDED + PRIVATE}
    lay_out(tmp_path / "like", {MODEL: 1} | others | modules("1_Pooling"))
    assert copied(tmp_path) == {*NEEDED, "modules.json"}
    note = command("merge", f"like/{MODEL}", "--like=like", "--out=merged").splitlines()[0]
    tops = {name.split("/")[0] for name in PRIVATE} - {"qformer_tokenizer", "1_Pooling", ".env"}
    assert note == f"Left out, since no model is loaded from them: {', '.join(sorted(tops))}"


def test_the_code_that_a_config_names_is_copied_with_its_imports(tmp_path):
    code = {
        "modeling.py": "import torch, helper\nfrom .layers import A\nfrom . import ops",
        "helper.py": "from .modeling import *",
        "layers.py": "def f():\n    from .kernels.fast import g",
        "kernels/__init__.py": "",
        "kernels/fast.py": "from ..deep import h",
        "deep.py": "",
        "ops.py": "from ..up import x",
        "tokens.py": "FILES = {'vocab_file': 'words.txt'}",
        "words.txt": "",
    }
    others = {"train.py": "import modeling", "kernels/old.py": "", "other.py": "", "../up.py": ""}
    elsewhere = ["someone/model--other.Model", f"{tmp_path}/up.Model", "../up.Model"]
    configs = {
        "config.json": {"auto_map": dict(enumerate(["modeling.Model", *elsewhere]))},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["tokens.Slow", None]}},
    }
    like = lay_out(tmp_path / "like", {MODEL: 1} | configs | code | others)
    for name, text in (code | others).items():
        (like / name).write_text(text)
    assert copied(tmp_path) == {*code, *configs}


@pytest.mark.parametrize("out", [f"out/{MODEL}", "out.safetensors"])
def test_a_hash_in_the_metadata_is_dropped(command, tmp_path, out):
    kept = {"format": "pt", "modelspec.title": "x"}
    save_file(NEW, tmp_path / MODEL, kept | {"sshs_model_hash": "0", "modelspec.hash_sha256": "0"})
    command("merge", MODEL, f"--out={out.removesuffix(f'/{MODEL}')}", *["--like=."] * ("/" in out))
    with safe_open(tmp_path / out, "numpy") as file:
        assert file.metadata() == kept


def test_the_modules_of_a_sentence_model_are_part_of_it(tmp_path):
    like = lay_out(tmp_path / "like", {MODEL: 1, f"2_Dense/{MODEL}": 3} | modules("2_Dense"))
    params = NEW | {"2_Dense": {"w": np.float32([4])}}
    assert load_weights(params, like)["2_Dense"]["w"] == 3
    with refused("old values: 2_Dense.w"):
        save_like(tmp_path / "out", NEW, like=like)
    save_like(tmp_path / "out", params, like=like)
    assert load_file(tmp_path / "out/2_Dense" / MODEL) == {"w": 4}
