"""The command's folders: what goes in comes out. tests/parity has the real libraries."""

import json
import os

import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

import optax_ema as oe
from tests.helpers import (
    MODEL,
    assert_same_bits,
    files,
    lay_out,
    manage,
    modules,
    restored,
    started,
)

ADAPTER, UNIFORM = "adapter_model.safetensors", 12**-0.5


def run_of(folder, checkpoint):
    for step in (1, 3):
        lay_out(folder / f"checkpoint-{step}", checkpoint(step))
    return folder


def texts(folder):
    return {str(p): json.loads(x) for p, x in files(folder).items() if p.suffix == ".json"}


@pytest.fixture
def refusal(command, tmp_path):
    """The command's error, once it is known to be short and to have changed nothing."""

    def call(*arguments):
        before = files(tmp_path), os.listdir(tmp_path)
        line = command(*arguments, "--out=out")
        assert (line[:7], files(tmp_path), os.listdir(tmp_path)) == ("error: ", *before)
        assert len(line) < 400
        return line

    return call


BASE = {
    "config.json": {"model_type": "a", "eos_token_id": 1},
    "generation_config.json": {"eos_token_id": 1},
    "tokenizer.json": {},
    "special_tokens_map.json": {"eos_token": "old"},
}


@pytest.mark.parametrize(
    ("weights", "own", "added"),
    [
        (MODEL, {"config.json": BASE["config.json"] | {"rope_theta": 5}}, list(BASE)[1:]),
        (MODEL, {"config.json": {"eos_token_id": 2}}, list(BASE)[2:]),
        (MODEL, {"config.json": {}, "tokenizer_config.json": {"eos_token": "new"}}, []),
        (ADAPTER, {"adapter_config.json": {"lora_alpha": 7}}, list(BASE)[2:]),
    ],
)
def test_like_adds_only_what_does_not_override_the_run(command, tmp_path, weights, own, added):
    run_of(tmp_path / "run", lambda step: own | {weights: step})
    lay_out(tmp_path / "base", BASE | {MODEL: {"other.name": np.zeros(5, np.float16)}})
    command("merge", "run", "--like=base", "--out=out")
    assert texts(tmp_path / "out") == own | {name: BASE[name] for name in added}
    assert_same_bits(load_file(tmp_path / "out" / weights), {"w": np.float32([2])})


@pytest.mark.parametrize(
    "given",
    [
        "run",
        f"run/checkpoint-1/{MODEL} run/checkpoint-3/{MODEL}",
        "run/checkpoint-3 run/checkpoint-1 --coefficients=1,1",
    ],
)
def test_the_config_is_the_latest_checkpoints(command, tmp_path, given):
    run_of(tmp_path / "run", lambda step: {MODEL: step, "config.json": {"step": step}})
    command("merge", *given.split(), "--out=out")
    assert texts(tmp_path / "out") == {"config.json": {"step": 3}}


def test_checkpoints_without_a_config_take_the_form_of_like(command, tmp_path):
    run_of(tmp_path / "run", lambda step: {MODEL: {"_orig_mod.w": np.float32([step])}})
    lay_out(tmp_path / "base", BASE | {MODEL: 0})
    command("merge", "run", "--like=base", "--out=out")
    assert (texts(tmp_path / "out"), load_file(f"out/{MODEL}")) == (BASE, {"w": 2})
    command("merge", "run", "--out=bare")
    assert load_file(f"bare/{MODEL}") == {"_orig_mod.w": 2}


@pytest.mark.parametrize(
    ("own", "base", "message"),
    [
        ({"config.json": {"model_type": "b"}}, BASE, "is a a model, and the checkpoints are b"),
        ({"config.json": {}}, modules("head") | {f"head/{MODEL}": 0}, "its module head"),
        (modules("head") | {"head/pytorch_model.bin": 0}, {}, "head is a module of the model"),
        (modules("head"), {}, "head is a module of the model, but is missing"),
        (modules("../head"), {}, "leads outside its folder"),
    ],
)
def test_a_folder_that_would_not_load_is_refused(refusal, tmp_path, own, base, message):
    run_of(tmp_path / "run", lambda step: own | {MODEL: step})
    lay_out(tmp_path / "base", base | {MODEL: 0})
    assert message in refusal("merge", "run", "--like=base")


def test_a_normalize_needs_no_folder(command, tmp_path):
    run_of(tmp_path / "run", lambda step: modules("Normalize") | {MODEL: step})
    command("merge", "run", "--out=best")
    assert {path.name for path in files(tmp_path / "best")} == {MODEL, "modules.json"}


@pytest.mark.parametrize("out", [[], ["--dtype=bfloat16"]])
def test_a_diverged_checkpoint_or_differing_codes_leave_nothing(refusal, tmp_path, out):
    run_of(tmp_path / "a", lambda step: {MODEL: np.nan if step == 1 else 0})
    run_of(tmp_path / "b", lambda step: {MODEL: {"w": np.full((2, 2), step, np.int8)}})
    assert "checkpoint-1 has NaN" in refusal("merge", "a", *out)
    assert "quantized weights have no mean" in refusal("merge", "b", *out)


def adapter(seed=0, name="q.lora_A.weight", **config):
    start, change = np.random.default_rng(seed).standard_normal((2, config.get("r", 2), 64))
    settings = {"r": 2, "lora_alpha": 2, "target_modules": ["q", "v"]} | config
    return {ADAPTER: {name: start + change * ("note" in config)}, "adapter_config.json": settings}


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (adapter(), adapter(seed=1), "have a cosine of"),
        (adapter(name="q/lora_a"), adapter(1, "q/lora_a"), "have a cosine of"),
        (adapter(), adapter(r=3), "another r "),
        (adapter(), adapter(lora_alpha=4), "another lora_alpha"),
        (adapter(), adapter(target_modules=["q"]), "another target_modules"),
    ],
)
def test_the_adapters_of_two_runs_are_refused(refusal, tmp_path, first, second, message):
    line = refusal("merge", lay_out(tmp_path / "a", first), lay_out(tmp_path / "b", second))
    assert message in line
    assert "add_weighted_adapter" in line


def test_an_adapter_that_has_moved_far_in_one_run_is_merged(command, tmp_path):
    moved = adapter(target_modules=["v", "q"], note="", rank_pattern={})  # Its cosine is 0.7.
    folders = lay_out(tmp_path / "a", adapter()), lay_out(tmp_path / "b", moved)
    assert "Wrote" in command("merge", *folders, "--out=out")


def test_orbax_checkpoints_are_rounded_once_on_their_way_to_like(command, tmp_path):
    def save(step):
        return ocp.args.StandardSave(
            {"fc": {"kernel": jnp.full((1, 2), 1 + step * 2**-7, "bfloat16")}}
        )

    manage(tmp_path / "run", save, (0, 1))
    lay_out(tmp_path / "like", {MODEL: {"fc.weight": np.zeros((2, 1), np.float32)}})
    command("merge", "run", "--like=like", "--out=out")
    assert load_file(f"out/{MODEL}")["fc.weight"].tolist() == [[1 + 2**-8]] * 2


@pytest.mark.parametrize(
    ("source", "out", "read"),
    [
        ("", "out", lambda out: load_file(out / MODEL)),
        ("", "out.safetensors", load_file),
        (f"/{MODEL}", "out", restored),
    ],
)
def test_a_narrower_dtype_is_reached_without_bias(command, tmp_path, source, out, read):
    def tensors(step):
        weight = np.full(40_000, 1 + step * 2**-10, np.float32)
        return {MODEL: {"w": weight, "tied": weight, "count": np.int32([step])}}

    run_of(tmp_path, tensors)
    paths = (f"checkpoint-{step}{source}" for step in (1, 3))
    command("merge", *paths, "--dtype=bfloat16", f"--out={out}")
    result = read(tmp_path / out)
    assert_same_bits(result["tied"], result["w"])
    assert (result["w"].dtype, result["count"].dtype, result["count"]) == ("bfloat16", "int32", 3)
    # A quarter go up by 2**-7, which leaves the mean with a deviation of 1.7e-5.
    assert result["w"].astype(float).mean() == pytest.approx(1 + 2**-9, abs=7e-5)


def test_an_average_reaches_the_live_weights_dtype_without_bias(command, tmp_path):
    live = jnp.ones(40_000, jnp.bfloat16)
    state = started(oe.ema(), {"w": jnp.full(40_000, 1 + 2**-9)})
    manage(tmp_path / "run", lambda _: ocp.args.StandardSave({"p": {"w": live}, "s": state}), [1])
    command("extract", "run", "--item=p", "--out=out.safetensors")
    command("extract", "run", "--item=p", "--dtype=float32", "--out=wide.safetensors")
    narrow, wide = (load_file(f"{name}.safetensors")["w"] for name in ("out", "wide"))
    assert (narrow.dtype, set(wide.tolist())) == ("bfloat16", {1 + 2**-9})
    assert narrow.astype(float).mean() == pytest.approx(1 + 2**-9, abs=7e-5)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("form", ["nnx", "variables", "train state"])
def test_rebuild_takes_the_runs_statistics_or_is_refused(command, refusal, tmp_path, form):
    tx, saved = optax.chain(oe.power_ema(UNIFORM)), {}
    state = tx.init({"bn": {"scale": jnp.zeros(1)}})
    for step in (1, 2, 3):
        params, stats = {"scale": jnp.float32([2 * step])}, {"mean": jnp.float32([10 * step])}
        state = oe.update_ema(tx, state, {"bn": params})
        variables = {"params": {"bn": params}, "batch_stats": {"bn": stats}}
        item, saved[step] = {
            "nnx": ("model", {"model": {"bn": params | stats}, "opt_state": state}),
            "variables": ("variables", {"variables": variables, "opt_state": state}),
            "train state": ("params", variables | {"opt_state": state}),
        }[form]
    manage(tmp_path / "run", lambda step: ocp.args.StandardSave(saved[step]), saved)
    names = "bn.weight", "bn.running_mean"
    lay_out(tmp_path / "like", {MODEL: {name: np.zeros(1, np.float32) for name in names}})
    arguments = "rebuild", "run", f"--sigma-rel={UNIFORM}", "--step=2", "--like=like"
    line = refusal(*arguments)
    assert ("bn.running_mean" in line, "--item" in line, "--frozen" in line) == (True, True, False)
    assert "Wrote" in command(*arguments, f"--item={item}", "--out=out")
    assert load_file(f"out/{MODEL}") == {"bn.weight": pytest.approx(3), "bn.running_mean": 20}
    command("merge", "run", f"--item={item}", "--like=like", "--out=mean")
    assert load_file(f"mean/{MODEL}") == {"bn.weight": 4, "bn.running_mean": 20}
