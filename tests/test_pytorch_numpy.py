"""PyTorch checkpoints as NumPy state dicts, which need no torch."""

import copy

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from optax_ema.pytorch import export_ema, export_nadam, load_ema, load_nadam

NAMES = ["fc.weight", "fc.bias"]
WEIGHT, BIAS = np.arange(8, dtype=np.float32).reshape(2, 4), np.float32([8, 9])
PARAMS = {"kernel": jnp.zeros((4, 2)), "bias": jnp.zeros(2)}
EXPECTED = {"kernel": WEIGHT.T, "bias": BIAS}
TX = optax.chain(oe.nadam(), oe.ema(0.9, debias=True, compensated=True))


def to_jax(arrays):
    return {"kernel": arrays["fc.weight"].T, "bias": arrays["fc.bias"]}


def to_torch(tree):
    return {"fc.weight": tree["kernel"].T, "fc.bias": tree["bias"]}


def entry(value, step=7):
    scalars = {"step": np.array(step, np.float32), "mu_product": np.array(0.25, np.float32)}
    return scalars | {"exp_avg": value, "exp_avg_sq": value**2}


def optimizer(entries=None, names=NAMES):
    entries = [entry(WEIGHT), entry(BIAS)] if entries is None else entries
    groups = [{"params": [index], "param_names": [name]} for index, name in enumerate(names)]
    return {"state": dict(enumerate(entries)), "param_groups": groups}


def named(prefix, **others):
    return {f"{prefix}fc.weight": WEIGHT, f"{prefix}fc.bias": BIAS, **others}


LAYOUTS = {
    "ema-pytorch": named("ema_model._orig_mod.", step=np.array(7), initted=np.array(True)),
    "DALLE2": named("ema_model.module.", step=np.array([7]), initted=np.ones(1, np.float32)),
    "torch-ema": {"decay": 0.9, "num_updates": 7, "shadow_params": [WEIGHT, BIAS]},
    "diffusers": {"decay": 0.9, "optimization_step": 7, "shadow_params": [WEIGHT, BIAS]},
    "AveragedModel": named("module.module.", n_averaged=np.array(7)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_of_an_average_in_and_out(layout):
    saved, old = LAYOUTS[layout], TX.init(PARAMS)
    old = (old[0], old[1]._replace(ema_residual=optax.tree.ones_like(PARAMS)))
    state = load_ema(old, saved, convert=to_jax, param_names=iter(NAMES))
    chex.assert_trees_all_equal(oe.ema_params(state), EXPECTED)
    assert (state[1].ema_count, state[1].ema_weight, state[0].count) == (7, 1, 0)
    assert optax.tree.norm(state[1].ema_residual) == 0

    blank = jax.tree.map(lambda x: x if x is saved.get("decay") else x * (x != x), saved)
    before = copy.deepcopy(blank)
    chex.assert_trees_all_equal(
        export_ema(state, blank, convert=to_torch, param_names=NAMES), saved
    )
    chex.assert_trees_all_equal(blank, before)


def test_a_missing_counter_stays_as_it_is():
    saved = LAYOUTS["torch-ema"] | {"num_updates": None}
    state = oe.ema().init(PARAMS)._replace(ema_count=jnp.int32(3))
    assert load_ema(state, saved, convert=to_jax, param_names=NAMES).ema_count == 3
    assert export_ema(state, saved, convert=to_torch, param_names=NAMES)["num_updates"] is None


def test_loaded_arrays_take_the_dtype_and_the_sharding_of_the_state():
    mesh = jax.make_mesh((2,), ("x",))
    params = jax.device_put(PARAMS, NamedSharding(mesh, P("x")))
    old = optax.chain(oe.nadam(state_dtype="bfloat16"), oe.ema()).init(params)
    new = load_nadam(old, optimizer(), convert=to_jax)
    new = load_ema(new, LAYOUTS["DALLE2"], convert=to_jax)
    describe = lambda leaf: (jax.typeof(leaf), leaf.sharding)  # noqa: E731
    assert jax.tree.map(describe, new) == jax.tree.map(describe, old)
    np.testing.assert_array_equal(new[0].nu["kernel"].astype(float), WEIGHT.T**2)


def test_loaded_arrays_do_not_share_memory_with_the_checkpoint():
    saved = {"module.w": np.ones(2**22, np.float32), "n_averaged": np.array(1)}
    state = load_ema(oe.ema().init({"w": jnp.zeros(2**22)}), saved, convert=dict)
    saved["module.w"][:] = 5
    assert np.all(state.ema_params["w"] == 1)


def test_groups_with_their_own_momentum_go_to_the_parts_of_a_partition():
    saved = optimizer([entry(WEIGHT), entry(BIAS) | {"mu_product": np.array(0.5, np.float32)}])
    tx = optax.partition({"a": oe.nadam(), "b": oe.nadam(b1=0.5)}, {"kernel": "a", "bias": "b"})
    state = load_nadam(tx.init(PARAMS), saved, convert=to_jax)
    assert [x for _, x in optax.tree.get_all_with_path(state, "mu_product")] == [0.25, 0.5]
    exported = export_nadam(
        state, optimizer([entry(0 * WEIGHT, 1), entry(0 * BIAS, 1)]), convert=to_torch
    )
    chex.assert_trees_all_equal(exported["state"], saved["state"])
    with pytest.raises(ValueError, match="unequal values of mu_product.*optax.partition"):
        load_nadam(TX.init(PARAMS), saved, convert=to_jax)


def test_a_fresh_optimizer_loads_as_a_fresh_state():
    state = load_nadam(TX.init(PARAMS), optimizer(), convert=to_jax)
    chex.assert_trees_all_equal(load_nadam(state, optimizer([]), convert=to_jax), TX.init(PARAMS))


def test_convert_may_join_and_rescale():
    def convert(arrays):
        return {"both": np.r_[arrays["fc.weight"].ravel(), arrays["fc.bias"] * 3 + 1]}

    state = load_ema(oe.ema().init({"both": jnp.zeros(10)}), LAYOUTS["DALLE2"], convert=convert)
    np.testing.assert_array_equal(state.ema_params["both"], [*range(8), 25, 28])


@pytest.mark.parametrize("tie", [lambda x: x, np.copy])
def test_a_tied_weight_is_found_under_its_other_name(tie):
    def convert(arrays):
        return to_jax(arrays | {"fc.weight": arrays["head.weight"]})

    live = -WEIGHT
    weights = {"fc.weight": live, "head.weight": tie(live), "fc.bias": BIAS}
    state = load_nadam(TX.init(PARAMS), optimizer(), convert=convert, weights=weights)
    state = load_ema(
        state, LAYOUTS["torch-ema"], convert=convert, param_names=NAMES, weights=weights
    )
    chex.assert_trees_all_equal(state[0].mu, oe.ema_params(state), EXPECTED)
    template = {f"module.{name}": x for name, x in weights.items()} | {"n_averaged": np.array(0)}
    np.testing.assert_array_equal(
        export_ema(state, template, convert=to_torch)["module.head.weight"], WEIGHT
    )


@pytest.mark.parametrize(
    ("saved", "options", "message"),
    [
        (optimizer([entry(WEIGHT)]), {}, "convert needs 'fc.bias'.*weights="),
        (optimizer(), {"convert": lambda x: {"bias": x["fc.bias"]}}, "nothing for .* 'kernel'"),
        (
            optimizer([entry(WEIGHT), entry(BIAS), entry(BIAS)], [*NAMES, "extra"]),
            {},
            r"\['extra'\] would be lost",
        ),
        (
            optimizer([entry(WEIGHT.T), entry(BIAS)]),
            {},
            r"'kernel', made of 'fc.weight', the shape \(2, 4\)",
        ),
        (optimizer([entry(WEIGHT), entry(BIAS, 3)]), {}, "'fc.weight' has 7.0, 'fc.bias' has 3.0"),
        (optimizer(), {"param_names": NAMES[:1]}, "1 names for 2 parameters.*'fc.weight'"),
        (optimizer(), {"param_names": [*NAMES, "extra"]}, "3 names for 2 parameters.*'extra'"),
        (optimizer(), {"param_names": ["w", "module.w"]}, "both stand for 'w'"),
        (optimizer() | {"param_groups": [{"params": [0, 1]}]}, {}, "no names. Pass param_names"),
        (
            optimizer([{"step": 1, "exp_avg": 0, "exp_avg_sq": 0}]),
            {},
            "'fc.weight' lacks .*mu_product",
        ),
        ({"optimizer": optimizer()}, {}, r"keys \['optimizer'\]"),
        ("checkpoint.pt", {}, "is a str.*weights_only=True"),
    ],
)
def test_load_nadam_names_what_is_wrong(saved, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load_nadam(TX.init(PARAMS), saved, **{"convert": to_jax} | options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ema_model.extra": BIAS + 1}, r"\['extra'\]"),
        ({"ema_model.fc.weight": WEIGHT.T}, "'fc.weight'.* the shape"),
    ],
)
@pytest.mark.parametrize(("function", "convert"), [(load_ema, to_jax), (export_ema, to_torch)])
def test_an_average_that_does_not_fit_names_the_parameter(function, convert, change, message):
    with pytest.raises(ValueError, match=message):
        function(TX.init(PARAMS), named("ema_model.", step=np.array(7)) | change, convert=convert)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda tree: {"fc.weight": tree["kernel"].T}, "'bias' would be lost: convert drops it"),
        (lambda tree: {"fc.weight": tree["kernel"].T, "b": tree["bias"]}, r"names it \['b'\]"),
        (lambda tree: to_torch(tree) | {"fc.weight": tree["kernel"]}, "'fc.weight' the shape"),
    ],
)
def test_an_export_drops_nothing_silently(convert, message):
    state = load_nadam(TX.init(PARAMS), optimizer(), convert=to_jax)
    for export, template in ((export_nadam, optimizer()), (export_ema, LAYOUTS["DALLE2"])):
        with pytest.raises(ValueError, match=message):
            export(state, template, convert=convert)


def test_an_unknown_layout_lists_the_keys_and_the_layouts():
    with pytest.raises(ValueError, match=r"'fc.weight', 'fc.bias'.*ema-pytorch.*AveragedModel"):
        load_ema(TX.init(PARAMS), named(""), convert=to_jax)
