"""The names and layouts that `by_name` knows, and the `inverse` of a user's own function."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from optax_ema.pytorch import by_name, inverse
from tests.helpers import DATA


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def nested(path, leaf):
    for key in reversed(path.split("/")):
        leaf = {key: leaf}
    return leaf


@pytest.mark.parametrize(
    ("name", "path"),
    [
        *(("a.0.b.weight", f"a/0/b/{leaf}") for leaf in ("scale", "embedding", "weight")),
        *(
            ("a.0.b.bias", f"{path}/b/bias")
            for path in ("a/layers/0", "a_0", "a/layers_0", "params/a_0")
        ),
        ("layers.10.bias", "layers/layers_10/bias"),
        ("norm.weight", "norm/scale"),
        ("norm.bias", "norm/b"),
        ("LayerNorm.gamma", "LayerNorm/scale"),
        ("LayerNorm.beta", "LayerNorm/bias"),
        ("fc.kernel", "fc/kernel"),
        ("fc.w", "module/fc/w"),
        ("conv_1.scale", "conv_1/scale"),
        ("module._orig_mod.norm.running_mean", "batch_stats/norm/mean"),
        ("norm.running_var", "norm/var"),
        ("attn.value.bias", "attn/value/bias"),
    ],
)
def test_names_pair(name, path):
    tensor = normal(2, 3).astype(jnp.bfloat16)
    result = by_name(nested(path, jax.ShapeDtypeStruct((2, 3), jnp.bfloat16)))({name: tensor})
    expected = nested(path, tensor.copy())
    tensor[:] = 0
    chex.assert_trees_all_equal(result, expected)
    chex.assert_trees_all_equal_dtypes(result, expected)


def test_kernels_are_transposed_unless_they_are_in_out():
    weights = {
        "conv.weight": normal(5, 4, 3, 2),
        "fc.weight": normal(2, 2),
        "c_fc.weight": normal(2, 2),
    }
    expected = {
        "conv": np.einsum("oihw->hwio", weights["conv.weight"]),
        "fc": weights["fc.weight"].T,
    }
    expected = {
        name: {"kernel": x} for name, x in (expected | {"c_fc": weights["c_fc.weight"]}).items()
    }
    for in_out in ("c*", ["c_*.weight"]):
        chex.assert_trees_all_equal(by_name(expected, in_out=in_out)(weights), expected)


def test_a_name_of_its_own_wins_over_weight():
    weights = {"weight": np.ones(1), "scale": np.zeros(1)}
    assert by_name({"scale": 1.0 * np.ones(1), "embedding": np.ones(1)})(weights) == {
        "scale": 0,
        "embedding": 1,
    }


@pytest.mark.parametrize(
    "rename",
    [
        {"net": "body", "net.fc": "head"},
        lambda name: name.replace("net.fc.", "head/").replace("net", "body"),
    ],
)
def test_rename(rename):
    params = {"body": {"fc2": {"bias": 0.0}}, "head": {"bias": 0.0}}
    converted = by_name(params, rename=rename)({"net.fc2.bias": 1.0, "net.fc.bias": 2.0})
    assert converted == {"body": {"fc2": {"bias": 1}}, "head": {"bias": 2}}


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("wrap", [lambda tree: tree, lambda tree: {"params": tree}])
def test_layers_are_stacked_in_the_order_of_their_numbers(axis, wrap):
    layers = [normal(2, 3, seed=n) for n in range(11)]
    weights = dict(sorted((f"h.{n}.mlp.0.weight", x) for n, x in enumerate(layers)))
    kernel = np.stack([x.T for x in layers], axis)
    expected = wrap(nested("model/layers/mlp/layers/0/kernel", kernel))
    convert = by_name(expected, rename={"h": "model/layers"}, stacked={"model/layers": axis})
    chex.assert_trees_all_equal(convert(weights), expected)
    chex.assert_trees_all_equal(inverse(convert, weights)(expected), weights)


@pytest.mark.parametrize(
    ("stacked", "shapes", "message"),
    [
        ({"layer": 0}, [3, 3], "has 'layer', under which params has no leaf.*layers/bias"),
        ({"layers": 0}, [3, 3, 3], "'layers/bias'.* 2 layers.* has 3. Check the axis.*ignore="),
        ({"layers": 2}, [3, 3], "'layers/bias' the axis 2"),
        ({"layers": 0}, [3, 4], r"no stack.*'layers.1.bias' has \(4,\)"),
        (None, [4, 4], r"'layers/bias', whose layers are \(3,\).*through="),
        (None, [3, 3, 3], "'layers/bias'.* no axis for the 3 tensors.*ignore="),
        (["layers"], [3, 3], "Pass a dict from the path of each stack"),
    ],
)
def test_a_bad_stack_is_named(stacked, shapes, message):
    weights = {f"layers.{n}.bias": normal(size) for n, size in enumerate(shapes)}
    with pytest.raises((TypeError, ValueError), match=message):
        by_name(nested("layers/bias", np.zeros((2, 3))), stacked=stacked)(weights)


def test_a_linear_splits_into_heads():
    weight = np.arange(24.0).reshape(6, 4)
    weights = {"q.weight": weight, "q.bias": weight[:, 0], "o.weight": weight.T}
    shapes = {"q": {"kernel": (4, 2, 3), "bias": (2, 3)}, "o": {"kernel": (2, 3, 4)}}
    params = by_name(jax.tree.map(np.zeros, shapes, is_leaf=lambda x: type(x) is tuple))(weights)
    for head, dim in np.ndindex(2, 3):
        row = weight[3 * head + dim]
        np.testing.assert_array_equal(params["q"]["kernel"][:, head, dim], row)
        np.testing.assert_array_equal(params["o"]["kernel"][head, dim], row)
        assert params["q"]["bias"][head, dim] == row[0]


@pytest.mark.parametrize(
    ("leaf", "shape"), [("kernel", (3, 4, 2)), ("kernel", (4, 1, 2, 3)), ("embedding", (6, 2, 2))]
)
def test_and_into_no_other_shape(leaf, shape):
    with pytest.raises(ValueError, match=r"'weight' has the shape \(6, 4\), which does not fit"):
        by_name({leaf: np.zeros(shape)})({"weight": normal(6, 4)})


WEIGHTS = {name: normal(40, 30, seed=ord(name)) for name in "abc"} | {"n": np.array(3)}
ORDER = np.random.default_rng(0).permutation(40)


def rearrange(arrays):
    q, k = np.split(arrays["a"], 2)
    stacked = jnp.stack([arrays["b"][ORDER], arrays["c"]], -1).astype(jnp.bfloat16)
    return {"heads": [q.T.reshape(5, 6, 20), k.astype(np.float16)], "stacked": stacked}


@pytest.mark.versions
@pytest.mark.parametrize("chunk", [2**20, 700])
def test_the_inverse_undoes_any_rearrangement(chunk, monkeypatch):
    monkeypatch.setattr("optax_ema._io.convert.numbering._CHUNK", chunk)
    other = {
        name: np.random.default_rng(1).integers(-99, 99, x.shape).astype(np.float32)
        for name, x in WEIGHTS.items()
    }
    back = inverse(rearrange, WEIGHTS)
    result = back(jax.tree.map(np.float32, rearrange(other)))
    chex.assert_trees_all_equal(result, {name: other[name] for name in "abc"})
    assert list(back({"stacked": rearrange(other)["stacked"]})) == ["b", "c"]
    with pytest.raises(ValueError, match=r"lacks 'heads/1', a part of \['a'\]"):
        back({"heads": rearrange(other)["heads"][:1]})


def test_a_tensor_of_more_than_2_to_the_24_elements_through_bfloat16():
    shape = (2**12 + 1, 2**12)
    back = inverse(lambda x: x["w"].astype(jnp.bfloat16)[::-1], {"w": np.zeros(shape, np.float32)})
    numbers = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    assert np.array_equal(back(numbers[::-1])["w"], numbers)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda x: -x["a"], "arithmetic"),
        (lambda x: x["a"] * 2, "arithmetic|changes the values"),
        (lambda x: x["a"] + 1e-3, "changes the values of 'a'"),
        (lambda x: abs(x["a"]), "changes the values of 'a'"),
        (lambda x: x["a"] + x["b"], "arithmetic|changes the values"),
        (lambda x: x["a"][1:], "leaves a part of 'a' out"),
        (lambda x: np.pad(x["a"], 1), "pads"),
        (lambda x: [x["a"], x["a"].T], "uses 'a' twice"),
    ],
)
def test_what_has_no_inverse_is_refused(convert, message):
    with pytest.raises(ValueError, match=f"convert has no inverse: .*({message})"):
        inverse(convert, WEIGHTS)


def recorded_checkpoint(name):
    def arrays(node):
        return np.array(node["tensor"], node["dtype"]) if "tensor" in node else node

    return json.loads((DATA / "torch_checkpoints.json").read_text(), object_hook=arrays)[name]


PARAMS = {"fc": {"kernel": jnp.zeros((2, 1)), "bias": jnp.zeros(1)}}


@pytest.mark.parametrize("first_step", [0, 1])
def test_a_recorded_timm_run_loads_and_goes_on(first_step):
    run, convert = recorded_checkpoint(f"timm from {first_step}"), by_name(PARAMS)
    tx = oe.presets.timm(**run["arguments"], first_step=first_step)
    state = tx.init(PARAMS)
    for step, (live, averaged) in enumerate(zip(run["live"], run["averaged"], strict=True), 1):
        state = oe.update_ema(tx, state, convert(live))
        chex.assert_trees_all_close(state.ema_params, convert(averaged), atol=1e-6)
        if step == 5:
            state = oe.pytorch.load_ema(tx.init(PARAMS), averaged, convert=convert, step=step)


def test_a_recorded_lightning_checkpoint_loads():
    checkpoint = recorded_checkpoint("lightning")
    saved = checkpoint["optimizer_states"][0]
    saved["state"] = {
        int(key): entry for key, entry in saved["state"].items()
    }  # JSON made them text.
    convert, state = by_name(PARAMS), optax.chain(optax.adamw(0.1), oe.ema()).init(PARAMS)
    state = oe.pytorch.load_adam(
        state, saved, convert=convert, param_names=["fc.weight", "fc.bias"]
    )
    state = oe.pytorch.load_ema(
        state,
        checkpoint["state_dict"],
        convert=convert,
        prefix="ema.",
        step=checkpoint["global_step"],
    )
    assert state[0][0].count == state[1].ema_count == 3
    np.testing.assert_array_equal(state[0][0].nu["fc"]["kernel"].T, saved["state"][0]["exp_avg_sq"])
    np.testing.assert_array_equal(
        state[1].ema_params["fc"]["kernel"].T, checkpoint["state_dict"]["ema.module.fc.weight"]
    )
