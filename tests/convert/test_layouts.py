"""Layouts that a shape alone does not show, and what `describe` says of a pairing."""

import json
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optax_ema.pytorch import by_name, load_weights
from tests.convert.test_pairing import assert_both_ways, normal
from tests.helpers import assert_same_bits, refused


def swap(x):
    return np.swapaxes(x, -1, -2)


SWAP = (swap, swap)
CONV1D = {"attn.c_attn.weight": normal(2, 6), "attn.c_attn.bias": normal(6)}
CONV1D |= {"attn.c_proj.weight": normal(2, 2), "attn.c_proj.bias": normal(2)}


def transposed(weights):
    return {name.replace("weight", "kernel"): x.T for name, x in weights.items()}


def test_how_a_sibling_fits_outranks_its_bias():
    assert_both_ways(CONV1D, transposed(CONV1D))


def test_a_bias_that_has_misled_once_counts_nowhere():
    weights = CONV1D | {"mlp.c_fc.weight": normal(2, 8), "mlp.c_fc.bias": normal(8)}
    part = {name: x for name, x in transposed(weights).items() if "c_attn" not in name}
    assert_same_bits(by_name(part, ignore="*.c_attn.*")(weights), part)


LINEAR = {"mlp.up.weight": normal(6, 2), "mlp.up.bias": normal(6), "mlp.out.weight": normal(2, 2)}


@pytest.mark.parametrize("pattern", ["*.up.weight", "*.weight"])
def test_after_the_advice_for_an_oblong_kernel_its_square_sibling_is_right_too(pattern):
    in_torchs_order = {name.replace("weight", "kernel"): x for name, x in LINEAR.items()}
    with refused("'mlp.up.weight'.*through="):
        by_name(in_torchs_order)(LINEAR)
    assert_both_ways(LINEAR, in_torchs_order, through={pattern: SWAP})


@pytest.mark.parametrize(
    ("oblong", "square", "leading"),
    [
        ("experts.down_proj", "experts.gate_up_proj", (3,)),
        ("mlp.up.weight", "attn.q.weight", ()),
    ],
)
def test_a_square_leaf_beside_one_that_through_transposes_must_be_named(oblong, square, leading):
    weights = {oblong: normal(*leading, 4, 2), square: normal(*leading, 4, 4)}
    expected = {name: swap(x) for name, x in weights.items()}
    with refused(f"'{square}' is square.*through=.*in_out="):
        by_name(expected, through={oblong: SWAP})(weights)
    assert_both_ways(weights, expected, through={oblong: SWAP, square: SWAP})
    expected[square] = weights[square]
    assert_both_ways(weights, expected, through={oblong: SWAP}, in_out=square)


def test_square_experts_in_a_leaf_whose_name_shows_no_layout_must_be_named():
    weights = {f"experts.{n}.up.weight": normal(4, 4) for n in range(3)}
    expected = {"experts/up": np.stack([x.T for x in weights.values()])}
    with refused("is square.*through="):
        by_name(expected, rename={"up.weight": "up"})(weights)
    assert_both_ways(weights, expected, rename={"up.weight": "up"}, through={"*": SWAP})


def test_a_square_embedding_needs_no_option():
    weights = {"wpe.weight": normal(4, 4)}
    assert_both_ways(
        weights, {"positions": weights["wpe.weight"]}, rename={"wpe.weight": "positions"}
    )


def split_heads(dim):
    return (
        lambda x: swap(x.reshape(-1, dim, x.shape[1])),
        lambda x: swap(x).reshape(-1, x.shape[1]),
    )


@pytest.mark.parametrize(
    ("layer", "heads", "options"),
    [("q", 2, {}), ("q_einsum", 2, {}), ("q_einsum", 3, {}), ("q", 3, {"in_out": "q.weight"})],
)
def test_a_result_of_through_with_the_shape_of_its_leaf_is_taken_as_it_is(layer, heads, options):
    weight = normal(heads * 3, 5)
    kernel = np.stack([weight[3 * head : 3 * head + 3].T for head in range(heads)])
    through = {"*": split_heads(3)}
    assert_both_ways(
        {f"{layer}.weight": weight}, {layer: {"w": kernel}}, through=through, **options
    )


def test_where_a_convolution_fits_too_the_name_decides_or_it_is_an_error():
    weight, through = normal(3, 5, 3), {"*": (np.negative, np.negative)}
    assert_both_ways(
        {"conv.weight": weight}, {"conv/kernel": -weight.T}, through=through, in_out="*"
    )
    assert_both_ways({"proj.weight": weight}, {"proj/kernel": weight.T})
    for layer, options in [("proj", {"through": through}), ("experts", {})]:
        with refused("both as it is and as a convolution.*in_out="):
            by_name({f"{layer}/kernel": weight}, **options)({f"{layer}.weight": weight})
    # The advice, for a convolution.
    through = {"*": (lambda x: -x.T, lambda x: -x.T)}
    assert_both_ways(
        {"proj.weight": weight}, {"proj/kernel": -weight.T}, through=through, in_out="*"
    )


def test_stacked_takes_glob_patterns():
    both = normal(3, 2, 2, 5, 4)
    weights, layers = {}, []
    for n, (keys, values) in enumerate(both):
        weights[f"h.{n}.k.weight"] = swap(keys).reshape(8, 5)
        weights[f"h.{n}.v.weight"] = swap(values).reshape(8, 5)
        layers.append({"kv": {"w": both[n]}})
    options = {"rename": {"k": "kv/0", "v": "kv/1"}, "through": {"*": split_heads(4)}}
    with refused("in 2 ways.*stacked="):
        by_name({"h": layers}, **options)(weights)
    for pattern in ("h/*/kv", "*kv", "params/h/[0-2]/kv"):
        assert_both_ways(weights, {"h": layers}, stacked={pattern: 0}, **options)
    with refused("under which params has no leaf"):
        by_name({"h": layers}, stacked={"*/qkv": 0})


@pytest.mark.parametrize(("outer", "inner"), [(3, 2), (2, 3), (2, 2)])
@pytest.mark.parametrize("is_outer_stacked", [True, False])
def test_a_list_of_lists_is_stacked_on_either_side(outer, inner, is_outer_stacked):
    whole = normal(outer, inner, 5, 4)
    weights = {f"h.{i}.{j}.weight": whole[i, j].T for i, j in np.ndindex(outer, inner)}
    stacks = whole.swapaxes(0, 1) if is_outer_stacked else whole
    expected = {"h": [{"kernel": stack} for stack in stacks]}
    if outer != inner:
        assert_both_ways(weights, expected)
        return
    with refused("may stack") as caught:
        by_name(expected)(weights)
    for_outer, for_inner = map(json.loads, re.findall(r"\{.*?\}", str(caught.value)))
    assert_both_ways(weights, expected, stacked=for_outer if is_outer_stacked else for_inner)


def test_the_bias_of_an_equinox_convolution():
    layer = eqx.nn.Conv2d(2, 4, 3, key=jax.random.key(0))
    weights = {"weight": normal(4, 2, 3, 3), "bias": normal(4)}
    expected = {"weight": weights["weight"], "bias": weights["bias"][:, None, None]}
    loaded = load_weights(layer, weights)
    assert_same_bits({"weight": loaded.weight, "bias": loaded.bias}, expected)
    assert_both_ways(weights, expected)


def test_batch_statistics_without_a_leaf_are_an_error_unless_they_are_ignored():
    weights = {"bn.weight": normal(2), "bn.running_mean": normal(2), "bn.running_var": normal(2)}
    params = {"bn": {"scale": weights["bn.weight"]}}
    for convert in (None, lambda arrays: {"bn": {"scale": arrays["bn.weight"]}}):
        with refused("batch statistics.*nnx.state") as caught:
            load_weights(params, weights, convert=convert)
        ignore = json.loads(re.search(r"ignore=(\[.*\])", str(caught.value))[1])
        assert_same_bits(load_weights(params, weights, convert=convert, ignore=ignore), params)


def test_a_tensor_that_a_function_drops_is_not_hidden_by_those_that_it_adds():
    weights = {name: normal(2) for name in "abcd"}

    def convert(arrays):
        return {"sum": arrays["a"] + arrays["d"]}

    with refused("would be lost: b, c."):
        load_weights({"sum": jnp.zeros(2)}, weights, convert=convert)
    loaded = load_weights({"sum": jnp.zeros(2)}, weights, convert=convert, ignore="[bc]")
    assert_same_bits(loaded, convert(weights))


def test_describe_has_a_line_for_each_tensor_and_raises_nothing():
    shapes = {"h/q/kernel": (4, 2, 6), "h/k/kernel": (4, 2, 3), "conv/kernel": (3, 2, 5)}
    shapes |= {"o/kernel": (2, 3, 4), "norm/scale": (4,), "fc/kernel": (4, 9), "new/bias": (1,)}
    weights = {"h.0.qk.weight": normal(9, 4), "h.1.qk.weight": normal(9, 4)}
    weights |= {"conv.weight": normal(5, 2, 3), "o.weight": normal(4, 6), "norm.weight": normal(4)}
    weights |= {"copy.weight": weights["o.weight"], "ids": np.arange(2), "skip": normal(1)}
    weights |= {"old.bias": normal(1), "fc.weight": normal(8, 4)}
    convert = by_name(
        {name: np.zeros(shape) for name, shape in shapes.items()},
        rename={"qk": ("q", "k"), "old": "older"},
        stacked={"h": 1},
        through={"norm.*": (np.negative, np.negative)},
        ignore="skip",
    )
    *lines, misfit, missing = convert.describe(weights).splitlines()
    assert lines == [
        *(
            f"h.{n}.qk.weight (9, 4) -> h/q/kernel[:, {n}] (4, 6): rows 0 to 5, transposed; "
            f"h/k/kernel[:, {n}] (4, 3): rows 6 to 8, transposed"
            for n in range(2)
        ),
        "conv.weight (5, 2, 3) -> conv/kernel (3, 2, 5): transposed to the axes (2, 1, 0), as a "
        "convolution",
        "o.weight (4, 6) -> o/kernel (2, 3, 4): transposed, reshaped",
        "norm.weight (4,) -> norm/scale (4,): through 'norm.*'",
        "copy.weight (4, 6) has no leaf. It equals o.weight, and is skipped.",
        "ids (2,) has no leaf. It is a buffer.",
        "skip (1,) has no leaf. It is ignored.",
        "old.bias (1,) has no leaf. Its path is older/bias.",
    ]
    assert re.match(r"fc.weight \(8, 4\) does not load: .*'fc/kernel', of \(4, 9\)", misfit)
    assert missing == "The leaf new/bias (1,) has no tensor."
