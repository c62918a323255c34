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
from optax_ema.pytorch import export_adam, export_ema, export_nadam, load_adam, load_ema, load_nadam
from tests.helpers import cpu_mesh, refused
from tests.lower_bounds import OLD_JAX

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
    "ema-pytorch": named("ema_model._orig_mod.", step=np.array(7), initted=np.array(True))
    | {"online_model.fc.bias": 0 * BIAS},
    "DALLE2": named("ema_model.module.", step=np.array([7]), initted=np.ones(1, np.float32)),
    "torch-ema": {"decay": 0.9, "num_updates": 7, "shadow_params": [WEIGHT, BIAS]},
    "diffusers": {"decay": 0.9, "optimization_step": 7, "shadow_params": [WEIGHT, BIAS]},
    "AveragedModel": named("module.module.", n_averaged=np.array(7)),
}


@pytest.mark.versions
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_of_an_average_in_and_out(layout):
    saved, old = LAYOUTS[layout], TX.init(PARAMS)
    old = (old[0], old[1]._replace(ema_residual=optax.tree.ones_like(PARAMS)))
    step = 7 if layout == "AveragedModel" else None
    state = load_ema(old, saved, convert=to_jax, param_names=iter(NAMES), step=step)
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
    with refused("a warmup would erase the values.*step="):
        load_ema(oe.ema().init(PARAMS), saved, convert=to_jax, param_names=NAMES)


def test_loaded_arrays_take_the_dtype_and_the_sharding_of_the_state():
    mesh = cpu_mesh((2,), explicit=not OLD_JAX)
    params = jax.device_put(PARAMS, NamedSharding(mesh, P("x")))
    old = optax.chain(oe.nadam(state_dtype="bfloat16"), oe.ema()).init(params)
    new = load_nadam(old, optimizer(), convert=to_jax)
    new = load_ema(new, LAYOUTS["DALLE2"], convert=to_jax)
    describe = lambda leaf: (jax.typeof(leaf), leaf.sharding)  # noqa: E731
    assert jax.tree.map(describe, new) == jax.tree.map(describe, old)
    np.testing.assert_array_equal(new[0].nu["kernel"].astype(float), WEIGHT.T**2)


def test_loaded_arrays_do_not_share_memory_with_the_checkpoint():
    saved = {"module.w": np.ones(2**22, np.float32), "n_averaged": np.array(1)}
    state = load_ema(oe.ema().init({"w": jnp.zeros(2**22)}), saved, convert=dict, step=1)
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
    if tie is np.copy:  # It may be a frozen copy, which must not be overwritten.
        with refused("nothing for .'head.weight'.*one array under both names"):
            export_ema(state, template, convert=to_torch)
        template["module.head.weight"] = template["module.fc.weight"]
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


def adam(entries=None, **options):
    entries = [entry(WEIGHT), entry(BIAS)] if entries is None else entries
    saved = optimizer([{k: v for k, v in each.items() if k != "mu_product"} for each in entries])
    return saved | {"param_groups": [group | options for group in saved["param_groups"]]}


def counts(state):
    return [value for _, value in optax.tree.get_all_with_path(state, "count")]


@pytest.mark.versions
def test_adam_in_and_out():
    state = load_adam(optax.adamw(0.1).init(PARAMS), adam(), convert=to_jax)
    chex.assert_trees_all_equal(
        state[0], optax.ScaleByAdamState(7, EXPECTED, jax.tree.map(np.square, EXPECTED))
    )
    blank = adam([entry(0 * WEIGHT, 1), entry(0 * BIAS, 1)])
    chex.assert_trees_all_equal(
        export_adam(state, blank, convert=to_torch)["state"], adam()["state"]
    )


SGD = {
    "state": {},
    "param_groups": [{"params": [0, 1], "param_names": NAMES, "lr": 0.1, "momentum": 0}],
}


@pytest.mark.parametrize(
    ("functions", "tx", "saved", "message"),
    [
        ((load_nadam, export_nadam), TX, SGD, "another optimizer's.*'momentum'"),
        ((load_adam, export_adam), optax.adam(0.1), SGD, "another optimizer's"),
        ((load_adam, export_adam), optax.adam(0.1), adam(amsgrad=True), "amsgrad=True"),
        ((load_adam, export_adam), optax.adam(0.1), adam(foreach=None), "another optimizer's"),
        ((load_adam, export_adam), optax.adam(0.1), optimizer(), "is a NAdam's"),
        ((load_adam, export_adam), TX, adam(), "holds no Adam"),
    ],
)
def test_another_optimizer_is_refused(functions, tx, saved, message):
    for function, convert in zip(functions, (to_jax, to_torch), strict=True):
        with pytest.raises(ValueError, match=message):
            function(tx.init(PARAMS), saved, convert=convert)


USUAL = {"lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "initial_lr": 0.1}


@pytest.mark.parametrize(
    ("saved", "sign"),
    [
        (adam(**USUAL), "betas"),  # timm's RAdamLegacy
        (adam(**USUAL, delta=0.1, wd_ratio=0.1, nesterov=False), "delta"),  # Its AdamP
        (adam(**USUAL, amsgrad=False, caution=True), "caution"),
        (adam(**USUAL, correct_bias=False), "correct_bias"),
        (adam([entry(x) | {"m_schedule": 1.0} for x in (WEIGHT, BIAS)]), "m_schedule"),
        (adam([entry(x) | {"lr": 0.1} for x in (WEIGHT, BIAS)]), "lr"),
    ],
)
def test_an_optimizer_with_adams_state_and_other_keys_is_refused(saved, sign):
    for function, convert in ((load_adam, to_jax), (export_adam, to_torch)):
        with refused(f"another optimizer's, with .*{sign}.*keep only 'params'"):
            function(optax.adam(0.1).init(PARAMS), saved, convert=convert)


@pytest.mark.parametrize("keys", [{"correct_bias": True}, {"amsgrad": False, "WD_exclude": 1}])
def test_adam_from_another_library_or_with_a_users_keys_does_not(keys):
    assert load_adam(optax.adam(0.1).init(PARAMS), adam(**USUAL, **keys), convert=to_jax)[0][0] == 7


@pytest.mark.extras
def test_the_clock_of_a_scheduled_weight_decay_is_advanced():
    state = optax.adamw(0.1, weight_decay=optax.linear_schedule(1, 0, 9)).init(PARAMS)
    assert counts(load_adam(state, adam(), convert=to_jax)) == [7, 7]


@pytest.mark.parametrize(
    "tx",
    [
        oe.nadam(per_leaf_count=True),
        optax.partition({0: oe.nadam(), 1: oe.nadam()}, {"kernel": 0, "bias": 1}),
    ],
)
def test_unequal_steps_in_and_out(tx):
    saved = optimizer([entry(WEIGHT), entry(BIAS, 3) | {"mu_product": np.array(0.5, np.float32)}])
    state = load_nadam(tx.init(PARAMS), saved, convert=to_jax)
    assert counts(state)[0] == 7
    blank = optimizer([entry(0 * WEIGHT, 1), entry(0 * BIAS, 1)])
    chex.assert_trees_all_equal(
        export_nadam(state, blank, convert=to_torch)["state"], saved["state"]
    )


def test_a_parameter_without_state_starts_at_step_zero():
    state = oe.nadam(per_leaf_count=True).init(PARAMS)
    state = load_nadam(state, optimizer([entry(WEIGHT)]), convert=to_jax, weights=named(""))
    assert (state.leaf_count, state.leaf_mu_product) == (
        {"kernel": 7, "bias": 0},
        {"kernel": 0.25, "bias": 1},
    )


def test_names_that_contradict_the_checkpoints_are_refused():
    with pytest.raises(ValueError, match="in other places than the checkpoint's own names"):
        load_nadam(TX.init(PARAMS), optimizer(), convert=to_jax, param_names=NAMES[::-1])


@pytest.mark.parametrize("factor", [-1, 3, np.float32([1, -1])])
def test_a_convert_that_changes_the_values_of_moments_is_refused(factor):
    with pytest.raises(ValueError, match="changes the values of .*bias.*only rearranges"):
        load_nadam(
            TX.init(PARAMS),
            optimizer(),
            convert=lambda x: to_jax(x) | {"bias": factor * x["fc.bias"]},
        )
    state = load_nadam(TX.init(PARAMS), optimizer(), convert=to_jax)
    with pytest.raises(ValueError, match="changes the values of .*bias"):
        export_nadam(
            state, optimizer(), convert=lambda x: to_torch(x) | {"fc.bias": factor * x["bias"]}
        )


def test_many_rescaled_tensors_are_each_followed():
    saved = {f"w{i}": np.float32([i + 1]) for i in range(6)}

    def convert(arrays):
        return {name: 3 * arrays[name] + 1 for name in saved}

    with pytest.raises(ValueError, match=r"EMA of \['w4'\] would be lost"):
        load_ema(
            oe.ema().init({n: x for n, x in saved.items() if n != "w4"}),
            saved,
            convert=convert,
            step=1,
        )


def test_a_frozen_copy_is_not_taken_for_a_tie():
    def convert(arrays):
        return to_jax(arrays) | {"teacher": arrays["teacher.weight"]}

    state = TX.init(PARAMS | {"teacher": WEIGHT})
    with refused("'teacher.weight' has the values of 'fc.weight' but not its memory"):
        load_nadam(
            state,
            optimizer(),
            convert=convert,
            weights=named("") | {"teacher.weight": WEIGHT.copy()},
        )
    load_nadam(state, optimizer(), convert=convert, weights=named("") | {"teacher.weight": WEIGHT})


def test_the_other_counters():
    rate = optax.linear_schedule(1.0, 0.0, 10)
    decay = oe.add_decoupled_weight_decay(0.1, rate)
    state = optax.chain(
        optax.inject_hyperparams(oe.nadam)(rate), optax.scale_by_schedule(rate), decay
    ).init(PARAMS)
    left = load_nadam(state, optimizer(), convert=to_jax, advance_counters=False)
    assert sorted(counts(left)) == [0, 0, 0, 7]
    advanced = load_nadam(state, optimizer(), convert=to_jax)
    assert (counts(advanced), advanced[2].decay_count) == ([7] * 4, 7)


def test_a_new_label_and_another_optimizer_keep_their_clocks():
    adamw, sgd = (make(optax.linear_schedule(1.0, 0.0, 10)) for make in (optax.adamw, optax.sgd))
    tx = optax.partition({"new": adamw, "old": adamw}, {"kernel": "old", "bias": "new"})
    state = {"a": sgd.init(PARAMS), "b": tx.init(PARAMS)}
    state = load_adam(state, adam([entry(WEIGHT)]), convert=to_jax, weights=named(""))
    assert counts(state) == [0, 0, 0, 7, 7]


@pytest.mark.parametrize(
    ("load", "tx", "saved"), [(load_adam, optax.adam(0.1), adam), (load_nadam, TX, optimizer)]
)
def test_a_weight_that_torch_had_frozen_does_not_start_under_the_old_count(load, tx, saved):
    with refused("no moments for 'bias'.*Freeze it here too.*per_leaf_count.*optax.partition"):
        load(tx.init(PARAMS), saved([entry(WEIGHT)]), convert=to_jax, weights=named(""))


@pytest.mark.parametrize("function", [load_adam, export_adam])
def test_adams_complex_moments_are_refused(function):
    state = optax.adam(0.1).init({"w": jnp.ones(2, jnp.complex64)})
    saved = adam([entry(np.complex64([1j, 2]))]) | {"param_groups": [{"params": [0]}]}
    with refused("'w' is complex.*two weights, or use NAdam"):
        function(state, saved, convert=dict, param_names=["w"])


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        (named("module."), {}),
        (
            named("0.ema_model.", **{"0.step": np.array([1]), "1.ema_model.fc.bias": -BIAS}),
            {"prefix": "0."},
        ),
        (named("ema.module.", **{"model.fc.bias": -BIAS}), {"prefix": "ema"}),
        (named("module.", **{"fc.bias": -BIAS}), {"prefix": "module."}),
        (named("ema_model._fsdp_wrapped_module._checkpoint_wrapped_module.", step=np.array(1)), {}),
    ],
)
def test_step_prefix_and_wrapped_names(saved, options):
    state = load_ema(oe.ema().init(PARAMS), saved, convert=to_jax, step=9, **options)
    chex.assert_trees_all_equal((state.ema_count, state.ema_params), (9, EXPECTED))
    blank = {name: 0 * x if x is WEIGHT or x is BIAS else x for name, x in saved.items()}
    exported = export_ema(state._replace(ema_count=1), blank, convert=to_torch, **options)
    chex.assert_trees_all_equal(exported, saved)


def test_a_prefix_that_matches_nothing():
    with pytest.raises(ValueError, match="starts with prefix='2.'.*'0.fc.weight'"):
        load_ema(oe.ema().init(PARAMS), named("0."), convert=to_jax, prefix="2.", step=1)


def test_a_classic_average_is_not_loaded_as_a_power_average():
    alone = named("ema_model.", step=np.array(7), initted=np.array(True))  # Or a KarrasEMA.
    for tx in (oe.power_ema(), oe.ema()):
        assert load_ema(tx.init(PARAMS), alone, convert=to_jax).ema_count == 7
    with refused("plain EMA.*Load it into ema or a preset"):
        load_ema(oe.power_ema().init(PARAMS), LAYOUTS["ema-pytorch"], convert=to_jax)


@pytest.mark.parametrize(
    ("start", "stride", "calls", "updates"),
    [(0, 2, 5, 3), (900, 1, 1000, 100), *((0, 1, n, n) for n in (0, 1, 50_001, 100_000))],
)
def test_an_exported_mean_has_the_number_of_its_updates(start, stride, calls, updates):
    tx = oe.presets.swa(start, stride)
    state = jax.lax.fori_loop(0, calls, lambda _, x: oe.update_ema(tx, x, PARAMS), tx.init(PARAMS))
    assert export_ema(state, LAYOUTS["AveragedModel"], convert=to_torch)["n_averaged"] == updates


def test_a_loaded_mean_needs_its_step_and_keeps_its_number_of_updates():
    tx, saved = oe.presets.swa(1000), {"module.w": np.float32(5), "n_averaged": np.array(499)}
    with refused("AveragedModel counts its updates.*Pass step="):
        load_ema(tx.init({"w": 0.0}), saved, convert=dict)
    state = load_ema(tx.init({"w": 0.0}), saved, convert=dict, step=1499)
    assert export_ema(state, saved, convert=dict)["n_averaged"] == 499
    assert oe.update_ema(tx, state, {"w": 0.0}).ema_params["w"] == pytest.approx(4.99)


def test_statistics_come_from_linens_variables_or_the_export_is_refused():
    variables = {"params": {"bn": {"bias": jnp.ones(1)}}, "batch_stats": {"bn": {"mean": BIAS[:1]}}}
    weights = {"bn.bias": np.zeros(1, np.float32), "bn.running_mean": np.float32([3])}
    template = {f"{side}_model.{n}": x for side in ("ema", "online") for n, x in weights.items()}
    state = oe.set_ema_params(
        oe.ema().init(variables["params"]), {"bn": {"bias": BIAS[1:]}}, step=1
    )
    with refused("statistics would stay beside trained weights: bn.running_mean.*params="):
        export_ema(state, template, convert=lambda tree: {"bn.bias": tree["bn"]["bias"]})
    back = oe.pytorch.inverse(oe.pytorch.by_name(variables), weights)
    exported = export_ema(state, template, convert=back, params=variables)
    assert [x.item() for x in exported.values()] == [9, 8, 1, 8]


def test_a_zeroed_state_is_exported_as_a_fresh_one():
    zeroed = optax.tree.zeros_like(TX.init(PARAMS))
    exported = export_nadam(zeroed, optimizer(), convert=to_torch)["state"]
    assert [(each["step"], each["mu_product"]) for each in exported.values()] == [(0, 1)] * 2
