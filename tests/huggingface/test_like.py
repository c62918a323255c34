"""`save_like` and `--like`, on folders made by hand. tests/parity has the real libraries."""

import json
import os

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import optax_ema as oe
from optax_ema._io.checkpoints import safetensors
from optax_ema.pytorch import save_like
from tests.helpers import MODEL, assert_same_bits, files, lay_out, python, refused

INDEX, SHARDS = f"{MODEL}.index.json", [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)
FLAX = {"fc": {"kernel": jnp.asarray(WEIGHT.T + 1), "bias": jnp.float32([1, 2])}}
OWN = {"fc.weight": WEIGHT + 1, "fc.bias": np.float32([1, 2])}


def model(folder, offset=0, dtype=np.float32, prefix=""):
    tensors = {f"{prefix}fc.weight": WEIGHT + offset, f"{prefix}fc.bias": np.zeros(2) + offset}
    shards = {
        shard: {n: tensors[n].astype(dtype)} for shard, n in zip(SHARDS, tensors, strict=True)
    }
    index = {"metadata": {"total_size": 32}, "weight_map": dict(zip(tensors, SHARDS, strict=True))}
    return lay_out(folder, shards | {INDEX: index, "config.json": {"offset": offset}})


def tensors_in(folder):
    return {n: x for file in folder.glob("*.safetensors") for n, x in load_file(file).items()}


def test_the_folder_has_the_form_of_like(tmp_path):
    model(tmp_path / "run/checkpoint-9")
    like = model(tmp_path / "run/checkpoint-10", dtype=jnp.bfloat16)
    before, out = files(like), tmp_path / "new/best"
    save_like(out, FLAX, like=str(tmp_path / "run"))
    written = files(out)
    assert written.keys() == before.keys()
    assert all(data == before[path] for path, data in written.items() if path.name not in SHARDS)
    for shard, (name, expected) in zip(SHARDS, OWN.items(), strict=True):
        assert_same_bits(load_file(out / shard), {name: expected.astype(jnp.bfloat16)})
        with safe_open(out / shard, "numpy") as file:
            assert file.metadata() == {"format": "pt"}
        assert (out / shard).stat().st_mode == (out / INDEX).stat().st_mode
    assert (files(like), os.listdir(out.parent)) == (before, ["best"])


@pytest.mark.parametrize("prefix", ["", "_orig_mod."])
@pytest.mark.parametrize(
    ("params", "convert"),
    [
        (OWN, None),
        (OWN | {"fc.weight": np.asfortranarray(WEIGHT + 1)}, None),
        ({f"module.{name}": x for name, x in OWN.items()}, None),
        ({"fc": {"weight": WEIGHT + 1, "bias": np.float64([1, 2])}}, None),
        ({"params": FLAX}, None),
        ({"params": FLAX}, oe.pytorch.by_name(FLAX)),
        ({"fc": {"w": FLAX["fc"]["kernel"], "b": FLAX["fc"]["bias"]}}, None),
        (OWN | {"tied.weight": OWN["fc.weight"]}, None),
        ({"fc/kernel": FLAX["fc"]["kernel"], "fc/bias": FLAX["fc"]["bias"]}, None),
        ([WEIGHT[::-1] + 1, np.float32([1, 2])], lambda x: [x["fc.weight"][::-1], x["fc.bias"]]),
    ],
)
def test_each_form_of_params_gives_the_same_tensors(tmp_path, params, convert, prefix):
    save_like(
        tmp_path / "out", params, like=model(tmp_path / "like", prefix=prefix), convert=convert
    )
    assert_same_bits(tensors_in(tmp_path / "out"), {prefix + name: x for name, x in OWN.items()})


@pytest.mark.parametrize(
    ("params", "convert", "dtype", "message"),
    [
        (OWN | {"head.weight": WEIGHT}, None, "float32", "Leaves without a tensor: head.weight"),
        (FLAX | {"head": WEIGHT}, oe.pytorch.by_name(FLAX), "float32", "without a tensor: head"),
        (OWN | {"head": WEIGHT}, dict, "float32", "no leaf at 'head'"),
        (FLAX, lambda x: x["other"], "float32", "convert needs 'other'"),
        (OWN, lambda x: {n: 2 * a for n, a in x.items()}, "float32", "convert has no inverse"),
        (OWN | {"fc.weight": WEIGHT.T}, None, "float32", r"shape \(2, 3\), .*\(3, 2\).*config="),
        ({"fc": {"kernel": WEIGHT}}, None, "float32", "does not fit 'fc/kernel'"),
        (OWN | {"fc.bias": np.float32([1, np.nan])}, None, "bfloat16", "'fc.bias' would hold NaN"),
        (OWN | {"fc.bias": np.float32([1, np.inf])}, None, "float32", "or an infinity"),
        ({}, None, "float32", "no array to write"),
        (OWN | {"fc.bias": np.float32([1, 1e6])}, None, "float16", "'fc.bias' is to be float16"),
        (OWN | {"fc.bias": np.float32([1, 0.5])}, None, "int8", "'fc.bias' is to be int8"),
        (OWN | {"fc.bias": np.float32([1, 0.3])}, None, "float8_e4m3fn", "quantized only if"),
        (OWN | {"fc.bias": np.int8([1, 2])}, None, "float32", "is int8 on one side"),
    ],
)
def test_a_misfit_is_named_and_leaves_nothing(tmp_path, params, convert, dtype, message):
    like = model(tmp_path / "like", dtype=dtype)
    with refused(message):
        save_like(tmp_path / "new/out", params, like=like, convert=convert)
    assert os.listdir(tmp_path) == ["like"]


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_that_leads_outside_its_folder_is_refused(command, tmp_path, absolute):
    victim = str(tmp_path / "good" / SHARDS[0]) if absolute else f"inner/../../good/{SHARDS[0]}"
    lay_out(model(tmp_path / "good"), {"own.safetensors": OWN})
    lay_out(model(tmp_path / "bad"), {"inner/notes.txt": 0})
    lay_out(tmp_path / "bad", {INDEX: {"weight_map": {"fc.weight": victim, "fc.bias": SHARDS[1]}}})
    before = files(tmp_path)
    with pytest.raises(ValueError, match="leads outside its folder"):
        save_like("out", OWN, like="bad")
    for source, like in [("good/own.safetensors", "bad"), ("bad", "good")]:
        assert "leads outside" in command("merge", source, "--like", like, "--out=out")
    assert (files(tmp_path), sorted(os.listdir(tmp_path))) == (before, ["bad", "good"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("merge like --like=like --out=other", "other already exists"),
        ("merge like --like=like --out=out.safetensors", "is a local folder"),
        ("merge like --like=org/name --out=out", "snapshot_download"),
        (
            "merge like --like=like/config.json --out=out",
            "is not a folder or a safetensors file. As like",
        ),
        ("merge like --like=RUN --out=out", "is an Orbax checkpoint"),
        ("merge other --like=like --out=out", "Leaves without a tensor: w"),
        ("merge like --like=like --frozen=x --out=out", "keep their own tensors"),
        ("merge like --like=pipeline --out=out", "several models"),
        ("extract RUN --name=mean --like=like --out=out", "(--rename)"),
        ("rebuild RUN --sigma-rel=0.288 --like=like --out=out", "without a tensor: b, w"),
        ("merge like --like=like --rename=fc --out=out", "Write OLD=NEW"),
        ("merge like --like=like --dtype=int8 --out=out", "Pass one of bfloat16"),
        ("merge like --frozen=x --out=out", "Pass --like"),
    ],
)
def test_a_bad_like_or_out_is_one_line(command, trainer_run, tmp_path, arguments, message):
    model(tmp_path / "like")
    lay_out(
        tmp_path, dict.fromkeys([f"other/{MODEL}", f"pipeline/a/{MODEL}", f"pipeline/b/{MODEL}"], 0)
    )
    before = files(tmp_path)
    line = command(*(word.replace("RUN", str(trainer_run)) for word in arguments.split()))
    assert line.startswith("error: ")
    assert message in line
    assert (files(tmp_path), len(os.listdir(tmp_path))) == (before, 3)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("merge --item=params", 4),
        ("extract --name=mean", 4),
        ("extract --name=half --item=params", 7),
        (f"rebuild --sigma-rel={12**-0.5} --step=30", 3),
    ],
)
def test_each_verb_writes_a_folder(command, trainer_run, tmp_path, arguments, expected):
    lay_out(
        tmp_path / "like", {MODEL: {"w": np.zeros(4, np.float16), "b": np.zeros((), np.float16)}}
    )
    verb, *options = arguments.split()
    command(verb, trainer_run, *options, "--like=like", "--out=out")
    assert_same_bits(tensors_in(tmp_path / "out")["b"], np.float16(expected))


def test_merge_writes_each_shard_before_it_reads_the_next(command, tmp_path, monkeypatch):
    for step, offset in ((1, 0), (2, 2**-7)):
        model(tmp_path / f"run/checkpoint-{step}", 1 + offset, jnp.bfloat16)
    read, write, events = safetensors.File.read, safetensors.write, []
    monkeypatch.setattr(
        safetensors.File, "read", lambda f, wanted: events.append(f.path.name) or read(f, wanted)
    )
    monkeypatch.setattr(safetensors, "write", lambda *a: events.append("write") or write(*a))
    command("merge", "run", "--dtype=float32", "--out=out")
    assert events == [event for shard in SHARDS for event in (shard, shard, "write")]
    # It is not rounded to the checkpoints' bfloat16 on its way to float32.
    assert tensors_in(tmp_path / "out")["fc.bias"].tolist() == [1 + 2**-8] * 2


def test_a_damaged_shard_is_named_and_leaves_nothing(command, tmp_path, monkeypatch):
    write, shard = safetensors.write, model(tmp_path / "run") / SHARDS[1]
    monkeypatch.setattr(
        safetensors, "write", lambda *a: write(*a) or shard.write_bytes(b"  " + shard.read_bytes())
    )
    assert f"error: {shard} is damaged" in command("merge", "run", "--like=run", "--out=out")
    assert os.listdir(tmp_path) == ["run"]


def test_it_needs_no_torch_and_no_hugging_face_library(tmp_path):
    blocked = json.dumps(["torch", "transformers", "peft", "diffusers", "huggingface_hub"])
    program = f"""
import sys
sys.modules.update(dict.fromkeys({blocked}))
import numpy as np, optax_ema as oe
params = {{"fc": {{"kernel": np.ones((3, 2)), "bias": np.ones(2)}}}}
oe.pytorch.save_like(sys.argv[1], params, like=sys.argv[2])
assert oe.pytorch.load_weights(params, sys.argv[1])["fc"]["bias"].sum() == 2
"""
    assert python("-c", program, tmp_path / "out", model(tmp_path / "like")).stderr == ""
    assert tensors_in(tmp_path / "out")["fc.weight"].sum() == 6
