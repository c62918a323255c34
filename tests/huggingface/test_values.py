"""The values that are shipped: their rounding, their dtypes and shapes, and what has no leaf."""

import json
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from optax_ema._common.sharding import gathering
from optax_ema.pytorch import by_name, save_like
from tests.helpers import MODEL, assert_same_bits, cpu_mesh, host_copies, lay_out, manage, refused
from tests.huggingface.test_like import INDEX, OWN, WEIGHT, model, tensors_in

BF16 = jnp.bfloat16


@pytest.fixture
def ship(export):
    def call(*arguments, **options):
        tensors, _ = export(*arguments, **options)
        return tensors

    return call


@pytest.mark.parametrize("scale", [1, -(2**-14)])
@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        ("float32", "bfloat16"),
        ("float32", "float16"),
        ("float64", "bfloat16"),
        ("float64", "float32"),
        ("float16", "bfloat16"),
    ],
)
def test_an_eighth_of_a_step_moves_an_eighth_of_the_weights(ship, wide, narrow, scale):
    step, shape = float(jnp.finfo(narrow).eps), (600, 500)
    params = {name: np.full(shape, scale * (1 + step / 8), wide) for name in "ab"}
    like = dict.fromkeys("ab", np.zeros(shape, narrow))
    first, again = ship(params, like), ship(params, like)
    moved = {name: (np.float64(x) / scale - 1) / step for name, x in first.items()}
    assert np.unique(moved["a"]).tolist() == [0, 1]
    assert abs(moved["a"].mean() - 1 / 8) < 0.003  # Five standard errors.
    assert abs((moved["a"] * moved["b"]).mean() - 1 / 64) < 0.003
    assert_same_bits(first, again)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_what_the_dtype_holds_comes_back_bit_for_bit(ship, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = every.astype(np.float32)
    tensors = {"all": every[~np.isnan(wide)], "small": every[abs(wide) < 1]}
    assert_same_bits(ship(jax.tree.map(np.float32, tensors), tensors), tensors)


def test_a_mask_keeps_its_infinity_and_its_lowest_float32_stays_finite(ship):
    params = {"mask": np.float32([np.finfo(np.float32).min, -np.inf])}
    shipped = ship(params, {"mask": np.array([0, -np.inf], BF16)})
    assert shipped["mask"].tolist() == [-(2 - 2**-7) * 2**127, -np.inf]


STACK = np.random.default_rng(0).normal(size=(4, 520, 516)).astype(np.float32)
LAYERS = {f"h.{i}.weight": np.ascontiguousarray(x.T) for i, x in enumerate(STACK)}


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("spec", [P("x"), P(None, "x"), P(None, None, "x"), P()])
def test_a_sharded_stack_is_never_gathered_and_rounds_as_its_tensors_do(ship, monkeypatch, spec):
    like = {name: x.astype(BF16) for name, x in LAYERS.items()}
    params = {"h": {"kernel": jax.device_put(STACK, NamedSharding(cpu_mesh(), spec))}}
    gathered = host_copies(monkeypatch)
    assert_same_bits(ship(params, like, dtype="float32"), LAYERS)
    assert_same_bits(ship(params, like), ship(LAYERS, like))
    assert spec == P() or STACK.shape not in gathered


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("spec", [P("x"), P(None, "x"), P(None, None, "x")])
def test_cutting_a_layer_out_on_the_devices_gathers_nothing(spec, explicit):
    values, mesh = STACK[:, :4, :8], cpu_mesh(explicit=explicit)
    stack = jax.device_put(values, NamedSharding(mesh, spec))
    arguments = (
        stack,
        tuple((axis, spec[-1:] == ("x",) and len(spec) == axis + 1) for axis in (0, 1)),
        (2, 3),
    )
    np.testing.assert_array_equal(gathering._cut_layer(*arguments), values[2:3, 3:4])
    assert "all-gather" not in gathering._cut_layer.lower(*arguments).compile().as_text()


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("memory", ["device", "pinned_host"])
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("spec", [P(None, "x"), P("y", "x"), P(None, "x", None, "y")])
def test_experts_that_are_sharded_on_their_own_axis(ship, monkeypatch, spec, explicit, memory):
    # An accelerator's arrays take this route, and so do those on several hosts.
    monkeypatch.setattr(gathering, "_is_in_local_cpu_memory", lambda array: False)
    experts, mesh = STACK[:2, :4, :48].reshape(2, 4, 6, 8), cpu_mesh((2, 2), ("x", "y"), explicit)
    tensors = {f"h.{i}.e.{j}.weight": experts[i, j].T.copy() for i, j in np.ndindex(2, 4)}
    kernel = jax.device_put(experts, NamedSharding(mesh, spec, memory_kind=memory))
    with jax.set_mesh(mesh):
        assert_same_bits(
            ship({"h/e/kernel": kernel}, jax.tree.map(np.zeros_like, tensors)), tensors
        )


def test_a_stack_on_the_default_device(ship):
    assert_same_bits(ship({"h": {"kernel": jnp.asarray(STACK)}}, LAYERS), LAYERS)


BUFFERS = {
    "ids": np.arange(2),
    "rope.inv_freq": np.float32([1, 0.3]),
    "attn.bias": np.ones((1, 1, 2, 2), np.float32),
}


@pytest.mark.parametrize(
    "options",
    [
        {"frozen": "fc.bias"},
        {"frozen": ["*", "nothing"]},
        {"convert": by_name(OWN, ignore="*.bias")},
        {"convert": by_name(OWN, rename={"fc.bias": None})},
        {"convert": lambda arrays: {"fc.weight": arrays["fc.weight"]}, "frozen": "*.bias"},
    ],
)
def test_buffers_and_what_is_named_are_copied(ship, options):
    new = {"fc.weight": WEIGHT + 5}
    assert_same_bits(ship(new, OWN | BUFFERS, **options), OWN | BUFFERS | new)


def test_any_other_tensor_is_an_error_with_patterns_to_paste(ship):
    rng = np.random.default_rng(0)
    like = {f"model.layers.{n}.{a}.weight": rng.random(2) for n in range(30) for a in "abcdefgh"}
    like |= dict.fromkeys(["model.embed.weight", "lm_head.weight"], rng.random(2))
    new = {"model.embed.weight": np.ones(2)}
    with refused("would keep their old values: model.layers.0.a.weight") as caught:
        ship(new, like)
    frozen = json.loads(re.search(r"frozen=(\[.*\])", str(caught.value))[1])
    assert_same_bits(ship(new, like, frozen=frozen), like | new | {"lm_head.weight": np.ones(2)})


TIED = dict.fromkeys(["embed.weight", "lm_head.weight"], (WEIGHT + 1).astype(BF16))


@pytest.mark.parametrize(
    ("options", "is_tied_in_config", "follows"),
    [
        ({}, True, True),
        ({"frozen": "lm_head.*"}, True, True),
        ({"frozen": "lm_head.weight"}, True, False),
        ({"frozen": "*"}, False, False),
        ({"tied": {"lm_head": "embed"}}, False, True),
        ({"convert": by_name({}, ignore="lm_head.*")}, False, False),
        ({"convert": by_name({}, rename={"lm_head": None})}, True, True),
    ],
)
def test_a_tied_tensor_gets_the_new_value(ship, options, is_tied_in_config, follows):
    entries = {"tie_word_embeddings": is_tied_in_config}
    shipped = ship({"embed": {"embedding": WEIGHT / 7}}, TIED, entries, **options)
    np.testing.assert_allclose(np.float32(shipped["embed.weight"]), WEIGHT / 7, rtol=2**-7)
    assert_same_bits(shipped["lm_head.weight"], (shipped if follows else TIED)["embed.weight"])


def test_constant_tensors_are_no_ties(ship):
    with refused("old values: b.weight"):
        ship({"a.weight": np.zeros(2)}, {"a.weight": np.ones(2), "b.weight": np.ones(2)})


def test_through_is_undone_and_is_checked_on_like(ship):
    like, params = (
        {"norm.weight": np.array([0.5, 0], BF16)},
        {"norm": {"scale": np.float32([2, 1 + 2**-12])}},
    )
    convert = by_name(params, through={"*": (lambda x: x + 1, lambda x: x - 1)})
    assert ship(params, like, convert=convert)["norm.weight"].tolist() == [1, 2**-12]
    with refused("does not undo itself"):
        ship(params, like, convert=by_name(params, through={"*": (np.copy, np.zeros_like)}))


@pytest.mark.parametrize("dtype", ["float32", np.float32, jnp.float32, np.dtype("float32")])
def test_dtype_is_that_of_all_floats_and_of_the_config_and_the_index(tmp_path, dtype):
    inner = {"model_type": "text", "dtype": "bfloat16"}
    like = model(tmp_path / "like", 3, BF16)
    lay_out(like, {"config.json": {"torch_dtype": "bfloat16", "text_config": inner}})
    save_like(
        out := tmp_path / "out", {"fc.weight": WEIGHT / 7}, like=like, frozen="*", dtype=dtype
    )
    assert_same_bits(tensors_in(out), {"fc.weight": WEIGHT / 7, "fc.bias": np.float32([3, 3])})
    expected = {"torch_dtype": "float32", "text_config": inner | {"dtype": "float32"}}
    assert json.loads((out / "config.json").read_text()) == expected
    assert json.loads((out / INDEX).read_text())["metadata"] == {"total_size": 4 * (6 + 2)}


def test_with_config_one_axis_may_differ(tmp_path):
    like, out = model(tmp_path / "like"), tmp_path / "out"
    index = json.loads((like / INDEX).read_text()) | {"metadata": {"total_parameters": 8}}
    old = {"id2label": {"0": "a"}, "label2id": {"a": 0}, "text_config": {"a": 1, "b": 2}}
    lay_out(like, {INDEX: index, "config.json": old})
    kernel = np.arange(9, dtype=np.float32).reshape(3, 3)
    params = {"fc": {"kernel": kernel, "bias": np.ones(3, np.float32)}}
    with refused("config="):
        save_like(out, params, like=like)
    with refused(r"does not fit 'fc/kernel', of \(4, 5\)"):
        save_like(
            out, {"fc": {"kernel": np.ones((4, 5)), "bias": np.ones(5)}}, like=like, config={}
        )
    save_like(out, params, like=like, config={"num_labels": np.int64(3), "text_config": {"b": "é"}})
    assert_same_bits(tensors_in(out), {"fc.weight": kernel.T, "fc.bias": params["fc"]["bias"]})
    expected = {"num_labels": 3, "text_config": {"a": 1, "b": "é"}}
    assert json.loads((out / "config.json").read_bytes()) == expected
    index["metadata"] = {"total_parameters": 12, "total_size": 48}
    assert json.loads((out / INDEX).read_text()) == index


def test_extract_rounds_a_float32_average_of_bfloat16_weights_only_once(command, tmp_path):
    live = {"w": jnp.ones(20_000, BF16), "frozen": jnp.full(2, 3, BF16)}
    state = oe.ema(mask={"w": True, "frozen": False}).init(live)
    state = oe.set_ema_params(state, live | {"w": jnp.full(20_000, 1 + 2**-10)}, step=1)
    manage(tmp_path / "run", lambda _: ocp.args.StandardSave({"live": live, "state": state}), [1])
    lay_out(tmp_path / "like", {MODEL: jax.tree.map(np.zeros_like, live)})
    command("extract", "run", "--item=live", "--like=like", "--out=out")
    assert abs((tensors_in(tmp_path / "out")["w"] > 1).mean() - 1 / 8) < 0.012
    assert tensors_in(tmp_path / "out")["frozen"].tolist() == [3, 3]
    assert 'frozen=["frozen"] (--frozen)' in command("extract", "run", "--like=like", "--out=gap")


def test_the_command_renames_freezes_and_widens(command, tmp_path):
    trained = {"layers": {name: {"kernel": STACK[:2, :3, :n]} for name, n in (("a", 1), ("b", 4))}}
    manage(tmp_path / "run", lambda _: ocp.args.StandardSave(trained), [1])
    like = {f"h.{i}.ab.weight": np.zeros((5, 3), BF16) for i in range(2)}
    lay_out(tmp_path / "like", {MODEL: like | {"head.bias": np.ones(1, BF16)}})
    options = "--rename h=layers --rename ab=a,b --frozen head.* --dtype float32"
    command("merge", "run", "--like=like", "--out=out", *options.split())
    expected = {
        name: np.vstack([x[:3, :1].T, x[:3, :4].T]) for name, x in zip(like, STACK, strict=False)
    }
    assert_same_bits(tensors_in(tmp_path / "out"), expected | {"head.bias": np.float32([1])})


def test_a_terminal_gets_a_progress_bar(ship, capsys, monkeypatch):
    ship(OWN, OWN)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    ship(OWN, OWN)
    assert "writing" in capsys.readouterr().err
