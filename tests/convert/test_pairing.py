"""What `by_name` works out, what it refuses, and that one record serves both directions."""

import gc
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from optax_ema.pytorch import by_name, export_adam, export_ema, inverse, load_adam, load_ema
from tests.helpers import assert_same_bits, cpu_mesh, refused

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def assert_both_ways(weights, expected, **options):
    convert = by_name(jax.tree.map(np.zeros_like, expected), **options)
    assert_same_bits(convert(weights), expected)
    assert_same_bits(inverse(convert, weights)(expected), weights)


def adam_of(moments):
    entries = [{"step": 3, "exp_avg": x, "exp_avg_sq": x * x} for x in moments.values()]
    groups = [{"params": list(range(len(moments))), "param_names": list(moments)}]
    return {"state": dict(enumerate(entries)), "param_groups": groups}


@pytest.mark.versions
@pytest.mark.usefixtures("on_the_cpu")
def test_the_result_has_the_dtypes_and_shardings_of_params():
    columns = NamedSharding(cpu_mesh(), P(None, "x"))
    params = {"kernel": jax.device_put(np.zeros((3, 8), np.float32), columns), "bias": jnp.zeros(8)}
    weights = {"weight": normal(8, 3).astype(jnp.bfloat16), "bias": np.float64(normal(8))}
    result = by_name(params)(weights)
    assert (result["kernel"].sharding, result["bias"].committed) == (columns, False)
    assert_same_bits(
        result, {"kernel": np.float32(weights["weight"].T), "bias": np.float32(weights["bias"])}
    )


def test_convert_does_not_keep_the_first_weights_alive():
    params = {"bias": jnp.zeros(2)}
    convert, first = by_name(params), weakref.ref(params.pop("bias"))
    gc.collect()
    assert first() is None
    assert convert({"bias": np.float32([1, 2])})["bias"].tolist() == [1, 2]


@pytest.mark.parametrize("wrap", [lambda convert: convert, lambda convert: lambda x: convert(x)])
def test_moments_and_averages_are_not_rounded_to_the_dtype_of_the_weights(wrap):
    params, weights = {"kernel": jnp.zeros((3, 2), jnp.bfloat16)}, {"weight": normal(2, 3)}
    state = optax.chain(optax.adam(1.0), oe.ema()).init(optax.tree.cast(params, jnp.float32))
    convert = wrap(by_name(params))
    state = load_adam(state, adam_of(weights), convert=convert)
    state = load_ema(state, weights, convert=convert, step=3)
    for tree in (state[0][0].mu, state[1].ema_params):
        assert_same_bits(tree, {"kernel": weights["weight"].T})


def test_a_by_name_is_never_probed(monkeypatch):
    monkeypatch.setattr("optax_ema._io.convert.states.destinations", None)
    monkeypatch.setattr("optax_ema._io.convert.inverse.ElementNumbering", None)
    params, weights = {"kernel": jnp.zeros((3, 2))}, {"weight": normal(2, 3)}
    convert, state = by_name(params), optax.chain(optax.adam(1.0), oe.ema()).init(params)
    state = load_ema(
        load_adam(state, adam_of(weights), convert=convert), weights, convert=convert, step=3
    )
    back, blank = inverse(convert, weights), {"weight": np.ones((2, 3), np.float32)}
    assert_same_bits(export_ema(state, blank, convert=back), weights)
    chex.assert_trees_all_equal(
        export_adam(state, adam_of(blank), convert=back)["state"], adam_of(weights)["state"]
    )


FC, KERNEL = {"fc.weight": normal(2, 3)}, {"fc": {"kernel": jnp.zeros((3, 2))}}


@pytest.mark.parametrize(
    ("extra", "options"),
    [
        ({"head.weight": FC["fc.weight"]}, {}),
        ({"head.weight": FC["fc.weight"].copy()}, {}),
        ({"ids": np.arange(3), "mask": np.ones(2, bool), "rope.inv_freq": normal(2)}, {}),
        ({"h.0.attn.bias": normal(1, 1, 2, 2), "h.0.attn.masked_bias": normal()}, {}),
        ({"bn.running_mean": normal(2), "bn.running_var": normal(2)}, {"ignore": "*.running_*"}),
        ({"fc.bias": normal(2)}, {"ignore": ["*.bias", "nothing"]}),
        ({"fc.bias": normal(2)}, {"ignore": "*"}),
        ({"module.fc.bias": normal(2)}, {"ignore": "module.fc.bias"}),
        ({"fc.bias": normal(2)}, {"rename": {"fc.bias": None}}),
        ({"fc.bias": normal(2)}, {"rename": {"fc.weight": "fc/kernel"}.get}),
    ],
)
def test_what_may_have_no_leaf(extra, options):
    assert_same_bits(by_name(KERNEL, **options)(FC | extra), {"fc": {"kernel": FC["fc.weight"].T}})


@pytest.mark.parametrize(
    ("params", "weights", "message"),
    [
        (KERNEL, FC | {"fc.bias": normal(2)}, r'would be lost: fc.bias.*ignore=\["fc.bias"\]'),
        (KERNEL, FC | {"attn.bias": normal(2)}, "would be lost: attn.bias"),
        (KERNEL, FC | {"c_attn.bias": normal(1, 1, 2, 2)}, "would be lost: c_attn.bias"),
        (KERNEL, {n: np.ones((2, 3), np.float32) for n in (*FC, "head.weight")}, "lost: head"),
        ({"mean": 0.0}, {"running_mean": 1.0, "running_var": 2.0}, "would be lost: running_var"),
        (KERNEL, {"head.weight": normal(2, 3)}, "without a tensor: fc/kernel. .*: head.weight"),
        (KERNEL, {"fc.weight": np.ones((2, 3), np.int8)}, "int8.*codes.*their scale"),
        (KERNEL, {"fc.weight": np.ones((2, 3), jnp.float8_e4m3fn)}, "float8_e4m3fn.*codes"),
        ({"w": jnp.zeros(1, jnp.float16)}, {"w": np.float32([1e6])}, "float16, which cannot"),
        ({"w": jnp.zeros(1, jnp.int32)}, {"w": np.float32([0.5])}, "int32, which cannot"),
        ({"w": jnp.zeros(1)}, {"w": np.complex64([1j])}, "float32, which cannot"),
        (KERNEL, {"fc.weight": normal(3, 2), "fc.bias": normal(3)}, "does not fit 'fc/kernel'"),
    ],
)
def test_what_would_be_lost_is_refused(params, weights, message):
    with refused(message):
        by_name(params)(weights)


def test_the_loaders_lose_no_tensor_unless_it_is_ignored():
    weights, state = (
        FC | {"fc.bias": normal(2)},
        optax.chain(optax.adam(1.0), oe.ema()).init(KERNEL),
    )
    for load in (
        lambda convert: load_adam(state, adam_of(weights), convert=convert)[0][0].mu,
        lambda convert: load_ema(state, weights, convert=convert, step=1)[1].ema_params,
    ):
        with refused(r"\['fc.bias'\] would be lost"):
            load(by_name(KERNEL))
        assert_same_bits(load(by_name(KERNEL, ignore="*.bias"))["fc"]["kernel"], FC["fc.weight"].T)


def test_a_wrong_order_of_names_does_not_pass_for_kernels_that_are_in_out():
    weights = {"up.weight": normal(3, 2), "down.weight": normal(2, 3)}
    saved = adam_of(weights) | {"param_groups": [{"params": [0, 1]}]}
    shadows = {"shadow_params": list(weights.values()), "num_updates": 1}
    params = {"up/kernel": jnp.zeros((2, 3)), "down/kernel": jnp.zeros((3, 2))}
    state, swapped = optax.chain(optax.adam(1.0), oe.ema()).init(params), list(weights)[::-1]
    for load, checkpoint in ((load_adam, saved), (load_ema, shadows)):
        options = {"convert": by_name(params), "param_names": swapped}
        for given in (None, weights):
            with pytest.raises(ValueError, match="Check the order of param_names"):
                load(state, checkpoint, **options, weights=given)
        load(
            state, checkpoint, **options, weights=dict(zip(swapped, weights.values(), strict=True))
        )


def test_a_function_around_a_by_name_has_an_inverse_beside_ties_and_buffers():
    convert, weights = by_name(KERNEL), FC | {"head.weight": FC["fc.weight"], "ids": np.arange(2)}
    assert_same_bits(inverse(lambda arrays: convert(arrays), weights)(convert(weights)), FC)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_stack_is_found_from_the_shapes(axis):
    layers = [normal(2, 3) for _ in range(11)]
    weights = {f"h.{n}.mlp.0.weight": x for n, x in enumerate(layers)}
    assert_both_ways(weights, {"h": {"mlp": [{"w": np.stack([x.T for x in layers], axis)}]}})


def test_a_stack_that_fits_on_two_axes_asks_for_stacked():
    weights = {f"h.{n}.bias": normal(2) for n in range(2)}
    expected = {"h": {"bias": np.stack(list(weights.values()), 1)}}
    with refused("'h/bias'.* in 2 ways.*stacked="):
        by_name(expected)(weights)
    assert_both_ways(weights, expected, stacked={"h": 1})


@pytest.mark.parametrize(
    ("experts", "axes", "stacked"),
    [
        (4, (0, 1), None),
        (4, (1, 0), {"h": 1}),
        (2, (0, 1), {"h": 0, "h/e": 1}),
        (2, (1, 0), {"h": 1, "h/e": 0}),
    ],
)
def test_stacks_nest(experts, axes, stacked):
    whole = normal(2, experts, 3, 5)
    weights = {f"h.{i}.e.{j}.weight": whole[i, j].T for i, j in np.ndindex(2, experts)}
    expected = {"h": {"e": {"kernel": np.moveaxis(whole, (0, 1), axes)}}}
    assert_both_ways(weights, expected, stacked=stacked)
    assert_both_ways(weights, {"h": [{"e": {"kernel": x}} for x in whole]}, stacked=stacked)
    weights.popitem()
    with refused("no stack.*some are missing"):
        by_name(expected, stacked=stacked)(weights)


def test_a_shorter_stack_takes_the_layers_that_are_not_ignored():
    weights, params = (
        {f"h.{n}.bias": np.full(3, n, np.float32) for n in range(4)},
        {"h": {"b": jnp.zeros((2, 3))}},
    )
    assert by_name(params, ignore="h.[01].*")(weights)["h"]["b"][:, 0].tolist() == [2, 3]


CONV1D = {"attn.c_attn.weight": normal(2, 6), "attn.c_proj.weight": normal(2, 2)}
LINEAR = {"mlp.up.weight": normal(6, 2), "mlp.out.weight": normal(2, 2)}


def kernels(weights, leaf="kernel"):
    return {name.replace("weight", leaf): x if "c_" in name else x.T for name, x in weights.items()}


@pytest.mark.parametrize("in_out", [(), "*.c_attn.weight", "*.c_*"])
def test_a_square_kernel_is_as_the_others_of_its_module(in_out):
    assert_both_ways(CONV1D | LINEAR, kernels(CONV1D | LINEAR), in_out=in_out)


def test_the_others_count_even_if_they_have_no_leaf():
    square, weights = (
        {"attn.c_proj.kernel": CONV1D["attn.c_proj.weight"]},
        CONV1D | {"attn.c_attn.bias": normal(6)},
    )
    assert_same_bits(by_name(square, ignore="*.c_attn.*")(weights), square)
    part = oe.pytorch.load_weights(square, CONV1D, convert=by_name(kernels(CONV1D)), ignore="*")
    assert_same_bits(part, square)


@pytest.mark.parametrize(
    ("weights", "leaf"),
    [
        (CONV1D | {"head.weight": normal(2, 2)}, "kernel"),
        (CONV1D | {"attn.up.weight": normal(6, 2)}, "kernel"),
        ({"c_table.weight": normal(6, 2), "head.weight": normal(2, 2)}, "w"),
    ],
)
def test_a_square_kernel_that_could_be_either_asks_for_in_out(weights, leaf):
    with refused("both transposed and not.*in_out="):
        by_name(kernels(weights, leaf))(weights)
    assert_both_ways(weights, kernels(weights, leaf), in_out="*c_*")


@pytest.mark.parametrize(
    "rename",
    [
        {"qkv": ("q", "k", "v")},
        {"h": "h", "qkv": ["q", "k", "v"]},
        lambda name: tuple(name.replace("qkv", part) for part in "qkv"),
    ],
)
@pytest.mark.parametrize("is_in_out", [False, True])
def test_a_fused_tensor_is_split_by_the_sizes_of_its_leaves(rename, is_in_out):
    heads = {"q": 4, "k": 2, "v": 2}
    parts = {
        n: {"kernel": normal(7, 5, size, 3), "bias": normal(7, size, 3)}
        for n, size in heads.items()
    }
    weights = {}
    for layer in range(7):
        fused = np.hstack([parts[n]["kernel"][layer].reshape(5, -1) for n in heads])
        weights[f"h.{layer}.qkv.weight"] = fused if is_in_out else fused.T
        weights[f"h.{layer}.qkv.bias"] = np.hstack([parts[n]["bias"][layer].ravel() for n in heads])
    assert_both_ways(weights, {"h": parts}, rename=rename)


def test_a_fused_tensor_that_does_not_add_up_is_refused():
    rename, weights = {"ab": ("a", "b")}, {"ab.bias": normal(5)}
    parts = {"a": {"bias": np.zeros(2)}, "b": {"bias": np.zeros(3)}}
    with refused(r"its parts, which add up to \(5,\)"):
        by_name(parts, rename=rename)({"ab.bias": normal(6)})
    with refused("splits 'ab.bias'.* none for 'b/bias'"):
        by_name({"a": parts["a"]}, rename=rename)(weights)
    with refused("lacks 'b/bias', a part of 'ab.bias'"):
        inverse(by_name(parts, rename=rename), weights)({"a": parts["a"]})


def test_a_key_of_rename_that_starts_a_name_applies_only_there():
    weights = {"h.bias": normal(1), "a.h.w1.bias": normal(1)}
    expected = {"layers/bias": weights["h.bias"], "a/h/up/bias": weights["a.h.w1.bias"]}
    assert_both_ways(weights, expected, rename={"h": "layers", "w1": "up"})


def pad(x):
    return np.pad(x, [(0, 2), (0, 0)])


THROUGH = {
    "norm.*": (lambda x: x + 1, lambda x: x - 1),
    "q.*": (lambda x: x[[1, 2, 0]], lambda x: x[[2, 0, 1]]),
    "embed.*": (pad, lambda x: x[:-2]),
    "nothing": (np.exp, np.exp),
}
TINY = {
    "norm.weight": np.float32([2**-12, -0.5]),
    "q.weight": normal(3, 2),
    "embed.weight": normal(3, 2),
}


def passed(weights, offset):
    q, table = weights["q.weight"], weights["embed.weight"]
    norm = np.float32(weights["norm.weight"]) + offset
    return {
        "norm/scale": norm,
        "q/kernel": np.float32([q[1], q[2], q[0]]).T,
        "embed/embedding": np.float32(pad(table)),
    }


def test_through_in_and_out():
    assert_both_ways(TINY, passed(TINY, 1), through=THROUGH)
    halves = {name: x.astype(jnp.bfloat16) for name, x in TINY.items()}
    assert_same_bits(by_name(passed(TINY, 1), through=THROUGH)(halves), passed(halves, 1))


def test_two_pairs_apply_in_their_order_and_may_work_in_place():
    through = {
        "w": (lambda x: np.add(x, 1, x), lambda x: x - 1),
        "*": (lambda x: x * 2, lambda x: x / 2),
    }
    assert_both_ways({"w": np.float32([3])}, {"w": np.float32([8])}, through=through)


def test_moments_skip_an_offset_and_an_average_takes_it():
    convert = by_name(params := passed(TINY, 1), through=THROUGH)
    state = optax.chain(optax.adam(1.0), oe.ema()).init(params)
    state = load_ema(
        load_adam(state, adam_of(TINY), convert=convert), TINY, convert=convert, step=3
    )
    assert_same_bits((state[0][0].mu, state[1].ema_params), (passed(TINY, 0), params))
    back, blank = inverse(convert, TINY), {name: np.ones_like(x) for name, x in TINY.items()}
    assert_same_bits(export_ema(state, blank, convert=back), TINY)
    chex.assert_trees_all_equal(
        export_adam(state, adam_of(blank), convert=back)["state"], adam_of(TINY)["state"]
    )


@pytest.mark.parametrize(
    "pair",
    [
        (lambda x: 2 * x, lambda x: x / 2),
        (np.negative,) * 2,
        (lambda x: 1 - x,) * 2,
        (np.sinh, np.arcsinh),
    ],
)
def test_moments_refuse_a_pair_that_scales(pair):
    convert, state = by_name(KERNEL, through={"fc.*": pair}), optax.adam(1.0).init(KERNEL)
    with refused(r"through\['fc.\*'\] scales 'fc.weight'"):
        load_adam(state, adam_of(FC), convert=convert)
    with refused("scales 'fc.weight'"):
        export_adam(state, adam_of(FC), convert=inverse(convert, FC))


@pytest.mark.parametrize(
    "pair",
    [
        (lambda x: x + 1, lambda x: x + 1),
        (lambda x: x + 1e-5, np.copy),
        (lambda x: np.float32(x.astype(jnp.bfloat16)), np.copy),
        (np.copy, lambda x: x[:1]),
        (lambda x: x * np.nan, np.copy),
    ],
)
def test_a_pair_that_does_not_undo_itself_is_refused(pair):
    convert = by_name(KERNEL, through={"*": pair})
    for call in (convert, lambda weights: inverse(convert, weights)):
        with refused("does not undo itself: 'fc.weight'"):
            call(FC)


@pytest.mark.parametrize(
    "options",
    [
        {"through": {"*": np.exp}},
        {"through": [np.exp, np.log]},
        {"ignore": 3},
        {"rename": {"a": 3}},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(TypeError, match=f"^{next(iter(options))} "):
        by_name(KERNEL, **options)
