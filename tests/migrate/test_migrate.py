import collections
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from tests.helpers import (
    assert_same_bits,
    cpu_mesh,
    field,
    gradients,
    host_copies,
    random_like,
    refused,
    through_orbax,
    train,
)

OLD = random_like({"body": [jnp.ones(2)], "head": {"kernel": jnp.ones(2)}}, 0)
WIDER = OLD | {"head": {"kernel": jnp.ones(3)}}
LABELS = {"body": "body", "head": "head"}
RATE = optax.linear_schedule(0.1, 0.0, 10)
LEAFWISE = oe.nadam(0.1, per_leaf_count=True)
CHAIN = optax.chain(LEAFWISE, oe.ema(0.5))
FROZEN = optax.set_to_zero()


def after(tx, steps=2, params=OLD):
    return train(tx, params, gradients(params, steps))[1]


def partition(body, head):
    return optax.partition({"body": body, "head": head}, LABELS)


WRAPPED = {
    "chain": optax.chain(optax.clip(1.0), oe.nadamw(), oe.add_decoupled_weight_decay(0.1, 0.1)),
    "averages": optax.chain(
        oe.ema(0.5, debias=True, compensated=True),
        oe.ema(0.9, mask={"body": False, "head": True}),
        oe.power_ema(0.05, state_dtype="bfloat16"),
        oe.power_ema(0.10),
    ),
    "a long chain": optax.chain(*(optax.trace(i / 12) for i in range(12))),
    "adamw": optax.adamw(RATE),
    "partition": partition(optax.adamw(RATE), CHAIN),
    "an empty label": optax.partition(
        {"all": CHAIN, "none": CHAIN}, {"body": "all", "head": "all"}
    ),
    "masked": optax.masked(CHAIN, {"body": False, "head": True}),
    "MultiSteps": optax.MultiSteps(optax.sgd(RATE, 0.9), 3),
    "inject_hyperparams": optax.inject_hyperparams(optax.adamw)(RATE),
    "apply_if_finite": optax.apply_if_finite(optax.sgd(RATE, 0.9), 3),
    "flatten": partition(optax.flatten(optax.sgd(0.1, 0.9)), optax.flatten(optax.sgd(0.1, 0.5))),
}


@functools.cache
def trained(name):
    return after(WRAPPED[name], 4)


@pytest.mark.parametrize("name", WRAPPED)
def test_if_nothing_changed_the_result_is_the_old_state(name, saved):
    state, started, dropped = oe.migrate(WRAPPED[name].init(OLD), saved(trained(name)))
    assert_same_bits(state, trained(name))
    assert started == dropped == ()


jit_migrate = jax.jit(lambda new, old: oe.migrate(new, old).opt_state)


@pytest.mark.versions
@pytest.mark.parametrize("name", WRAPPED)
def test_and_so_it_is_under_jit(name):
    assert_same_bits(jit_migrate(WRAPPED[name].init(OLD), trained(name)), trained(name))


@pytest.mark.parametrize("changed", [oe.power_ema(0.2), oe.power_ema(0.1, update_every=2)])
def test_under_jit_one_changed_power_average_starts_them_all_again(changed):
    old = after(optax.chain(LEAFWISE, oe.power_ema(0.05), oe.power_ema(0.1)))
    fresh = optax.chain(LEAFWISE, oe.power_ema(0.05), changed).init(OLD)
    assert_same_bits(jit_migrate(fresh, old), (old[0], *fresh[1:]))


@pytest.mark.parametrize(
    ("new", "params", "old"),
    [
        (oe.nadam(), WIDER, oe.nadam()),
        (oe.nadam(), OLD, LEAFWISE),
        (oe.ema(), WIDER, oe.ema()),
        (oe.nadam(), OLD, optax.adam(RATE)),
    ],
)
def test_under_jit_a_rule_that_reads_a_count_says_to_leave_it(new, params, old):
    with pytest.raises(TypeError, match="depends on the count at .*outside jit"):
        jit_migrate(new.init(params), old.init(OLD))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.masked(tx, {"body": True, "head": True}),
        lambda tx: partition(tx, tx),
        lambda tx: optax.MultiSteps(tx, 2),
        lambda tx: optax.apply_if_finite(optax.chain(optax.clip(1.0), tx), 2),
        lambda tx: optax.inject_hyperparams(lambda scale: optax.chain(tx, optax.scale(scale)))(1.0),
    ],
)
def test_states_pair_wherever_they_stand(wrap, saved):
    old = after(CHAIN)
    wrapped = oe.migrate(wrap(CHAIN).init(OLD), old).opt_state
    assert_same_bits(oe.migrate(CHAIN.init(OLD), saved(wrapped)).opt_state, old)


def test_a_wider_head_and_an_added_average(saved):
    old = after(LEAFWISE)
    (nadam, average), started, dropped = oe.migrate(CHAIN.init(WIDER), saved(old))
    assert_same_bits(nadam.mu, {"body": old.mu["body"], "head": {"kernel": jnp.zeros(3)}})
    assert (nadam.count, nadam.leaf_count) == (2, {"body": [2], "head": {"kernel": 0}})
    assert_same_bits(average, oe.ema().init(WIDER))
    of_head = tuple(f"{name}/head/kernel" for name in ("leaf_count", "leaf_mu_product", "mu", "nu"))
    assert dropped == of_head
    of_average = ("ema_count", "ema_decay", "ema_params/body/0", "ema_params/head/kernel")
    assert started == of_average + of_head


def test_the_result_shares_no_buffer_with_either_argument():
    old, new = after(LEAFWISE), CHAIN.init(WIDER)
    for leaf in jax.tree.leaves(oe.migrate(new, old).opt_state):
        leaf.delete()
    assert_same_bits((old, new), (after(LEAFWISE), CHAIN.init(WIDER)))


def test_a_label_that_is_unfrozen_starts_with_its_own_counters(saved):
    adamw = optax.adamw(RATE)
    state = oe.migrate(partition(adamw, adamw).init(OLD), saved(after(partition(FROZEN, adamw))))[0]
    assert field(state.inner_states["body"], "count") == [0, 0]
    assert field(state.inner_states["head"], "count") == [2, 2]


def test_a_schedule_goes_on_when_its_state_is_split_into_labels():
    adamw = optax.adamw(RATE)
    assert field(oe.migrate(partition(adamw, adamw).init(OLD), after(adamw))[0], "count") == [2] * 4


def test_to_a_count_for_each_leaf_and_back(saved):
    old = after(oe.nadam())
    state, started, dropped = oe.migrate(LEAFWISE.init(OLD), saved(old))
    assert jax.tree.leaves(state.leaf_count) == [2, 2]
    assert jax.tree.leaves(state.leaf_mu_product) == [old.mu_product] * 2
    assert started == dropped == ()
    back = oe.migrate(oe.nadam().init(OLD), state)
    assert_same_bits(back.opt_state, old)
    assert back.started == back.dropped == ()


def test_unequal_counts_do_not_merge_into_one():
    tx = partition(oe.nadam(), oe.nadam())
    late = after(partition(FROZEN, oe.nadam()))
    late = train(tx, OLD, [OLD], oe.migrate(tx.init(OLD), late).opt_state)[1]
    with refused("could resume from several old ones: 3 at .* and 1 at .*set this count"):
        oe.migrate(LEAFWISE.init(OLD), late)
    leafwise = oe.migrate(optax.tree.set(LEAFWISE.init(OLD), count=jnp.int32(3)), late).opt_state
    assert (leafwise.count, jax.tree.leaves(leafwise.leaf_count)) == (3, [1, 3])
    for old in (late, leafwise):
        with pytest.raises(ValueError, match="one count where .* several: .*per_leaf_count=True"):
            oe.migrate(oe.nadam().init(OLD), old)


def test_live_states_of_two_classes_with_the_same_fields_do_not_pair():
    with pytest.raises(ValueError, match="Nothing in old_state fits"):
        oe.migrate(optax.scale_by_belief().init(OLD), after(optax.scale_by_adam()))


def test_several_states_of_a_kind_pair_by_name_or_ask_for_names(tmp_path):
    old = after(optax.chain(LEAFWISE, oe.ema(0.9)))
    tx = optax.named_chain(("opt", LEAFWISE), ("slow", oe.ema(0.9)), ("fast", oe.ema(0.5)))
    with pytest.raises(ValueError, match='not clear.*{"opt": old.0., "slow": old.1.}'):
        oe.migrate(tx.init(OLD), old)
    state = oe.migrate(tx.init(OLD), {"opt": old[0], "slow": old[1]}).opt_state
    assert_same_bits((state["opt"], state["slow"], state["fast"]), (*old, oe.ema().init(OLD)))

    checkpoint = through_orbax(tmp_path, {"opt_state": state})
    swapped = optax.named_chain(("fast", oe.ema()), ("slower", oe.ema()), ("slow", oe.ema()))
    migrated = oe.migrate(swapped.init(OLD), checkpoint).opt_state
    assert {name: x.ema_count for name, x in migrated.items()} == {
        "fast": 0,
        "slower": 0,
        "slow": 2,
    }
    nameless = optax.chain(oe.ema(), oe.ema()).init(OLD)
    ordered = collections.OrderedDict((name, state[name]) for name in ("slow", "fast"))
    assert field(oe.migrate(nameless, ordered).opt_state, "ema_count") == [2, 0]
    with pytest.raises(ValueError, match="not clear"):  # Orbax has sorted the keys.
        oe.migrate(nameless, checkpoint)


MEAN = oe.ema(0.5)


@pytest.mark.parametrize(
    ("tx", "prefixes"),
    [
        (optax.named_chain(("opt", LEAFWISE), ("slow", MEAN)), [""]),
        (optax.named_chain(("slow", MEAN), ("fast", optax.chain(MEAN))), ["slow/", "fast/"]),
        (optax.chain(LEAFWISE, MEAN, optax.apply_if_finite(oe.power_ema(), 2)), ["1/", "2/"]),
        (optax.chain(optax.chain(MEAN, MEAN), MEAN), ["0/0/", "0/1/", "1/"]),
        (optax.chain(MEAN, optax.named_chain(("slow", MEAN))), ["0/", "slow/"]),
        (partition(MEAN, MEAN), [""]),
        (partition(*[optax.chain(MEAN, MEAN)] * 2), ["0/", "1/"]),
    ],
)
def test_several_states_of_a_kind_are_listed_under_their_names(tx, prefixes, tmp_path):
    old = through_orbax(tmp_path, {"opt_state": tx.init(OLD)})
    new = tx.init(OLD | {"body": [jnp.ones(2), jnp.ones(1)]})
    started = oe.migrate(new, old).started
    dropped = oe.migrate(tx.init(OLD), through_orbax(tmp_path / "new", {"opt_state": new})).dropped
    for listed in (started, dropped):
        averages = {entry for entry in listed if "ema_" in entry}
        assert averages == {f"{prefix}ema_params/body/1" for prefix in prefixes}
        assert all(entry.startswith(("leaf_", "mu/", "nu/")) for entry in set(listed) - averages)


def test_the_average_that_is_added_or_removed_is_named():
    one, two = (optax.named_chain(*((n, MEAN) for n in ns)).init(1.0) for ns in ("a", "ab"))
    entries = ("b/ema_count", "b/ema_decay", "b/ema_params")
    assert oe.migrate(two, one)[1:] == (entries, ())
    assert oe.migrate(one, two)[1:] == ((), entries)


@pytest.mark.versions
def test_injected_constants_are_fresh_and_schedules_go_on(saved):
    inject = optax.inject_hyperparams(optax.sgd)
    old = saved(after(inject(RATE, momentum=0.5)))
    state = oe.migrate(inject(RATE, momentum=0.25).init(OLD), old).opt_state
    assert state.hyperparams == {"learning_rate": pytest.approx(0.09), "momentum": 0.25}
    assert (state.count, state.hyperparams_states["learning_rate"].count) == (2, 2)
    assert oe.migrate(inject(0.5).init(OLD), old).opt_state.hyperparams["learning_rate"] == 0.5


def test_an_average_takes_its_new_options():
    old = oe.update_ema(oe.ema(0.5), oe.ema().init({"w": 0.0}), {"w": 2.0})
    state, started, _ = oe.migrate(oe.ema(debias=True, compensated=True).init({"w": 9.0}), old)
    assert state[2:5] == ({"w": 1}, 1, {"w": 0})
    assert started == ("ema_residual/w", "ema_weight")

    state = state._replace(ema_residual={"w": jnp.float32(0.5)})
    state, started, dropped = oe.migrate(oe.ema(state_dtype="bfloat16").init({"w": 9.0}), state)
    assert_same_bits(state.ema_params, {"w": jnp.bfloat16(1.5)})
    assert (started, dropped) == ((), ("ema_residual/w", "ema_weight"))


@pytest.mark.parametrize(
    ("averages", "counts"),
    [
        ([oe.power_ema(0.10), oe.power_ema(0.05)], [2, 2]),
        ([oe.power_ema(0.10)], [2]),
        ([oe.power_ema(0.05), oe.power_ema(0.20)], [0, 0]),
        ([oe.power_ema(0.05), oe.power_ema(0.10, update_every=2)], [0, 0]),
        ([oe.power_ema(0.05), oe.ema()], [2, 0]),
    ],
)
def test_power_averages_pair_by_profile_and_share_a_clock(averages, counts):
    old = after(optax.chain(LEAFWISE, oe.power_ema(0.05), oe.power_ema(0.10)))
    fresh = optax.chain(LEAFWISE, *averages).init(OLD)
    state = oe.migrate(fresh, old).opt_state
    assert field(state, "ema_count") == counts
    assert field(state, "sigma_rel") == field(fresh, "sigma_rel")
    if counts == [2, 2]:
        assert_same_bits(state[1:], old[:0:-1])


def test_rename(saved):
    old, params = after(CHAIN), {"model": {"encoder": OLD["body"]}, "body": OLD["head"]}
    rename = {"body": "model/encoder", "head/": "body"}
    state, started, dropped = oe.migrate(CHAIN.init(params), saved(old), rename=rename)
    assert_same_bits(
        state[0].nu, {"model": {"encoder": old[0].nu["body"]}, "body": old[0].nu["head"]}
    )
    assert started == dropped == ()


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"bod": "x"}, r"\['bod'\], with which no path.*'body/0'"),
        ({"body/0": "x", "head/kernel": "x"}, "both 'body/0' and 'head/kernel' to 'x'"),
        ([("body", "x")], "Pass a dict"),
    ],
)
def test_a_bad_rename(rename, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oe.migrate(CHAIN.init(OLD), CHAIN.init(OLD), rename=rename)


def test_templates_are_refused():
    with pytest.raises(TypeError, match="opt_state has no values.*real parameters"):
        oe.migrate(jax.eval_shape(CHAIN.init, OLD), CHAIN.init(OLD))


def test_plain_trees_pair_by_path():
    Layer = collections.namedtuple("Layer", "count trace")
    old = {"a": Layer(np.ones(2), 2.0), "b/w": np.ones(1), "key": jax.random.key(1), "value": 1.0}
    new = {
        "a": Layer(jnp.zeros(3), jnp.bfloat16(0)),
        "b": {"w": jnp.zeros(1)},
        "key": jax.random.key(0),
    }
    params, started, dropped = oe.migrate(new, old, drop="a/count")
    expected = {"a": Layer(jnp.zeros(3), jnp.bfloat16(2)), "b": {"w": jnp.ones(1)}}
    assert_same_bits(params, expected | {"key": jax.random.key(1)})
    assert (started, dropped) == (("a/count",), ("a/count", "value"))


def test_an_equinox_model_is_unfrozen(saved, request):
    model = eqx.nn.MLP(2, 1, 2, 1, key=jax.random.key(0))
    everything = eqx.filter(model, eqx.is_array)
    head = eqx.tree_at(lambda m: (m.layers[0].weight, m.layers[0].bias), everything, (None, None))
    old = after(CHAIN, params=head)
    # flax.serialization knows no Equinox module.
    stored = old if "flax" in request.node.name else saved(old)
    state, started, dropped = oe.migrate(CHAIN.init(everything), stored)
    assert_same_bits(state[0].mu.layers[1], old[0].mu.layers[1])
    assert ("mu/layers/0/weight" in started, dropped) == (True, ())
    counts = train(CHAIN, everything, [everything], state)[1][0].leaf_count
    assert jax.tree.leaves(counts) == [1, 1, 3, 3]


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(("shape", "spec"), [((2, 2), P("y", "x")), ((2, 1), P(None, "x"))])
def test_onto_another_mesh_without_gathering(monkeypatch, shape, spec):
    def on(mesh, spec):
        return jax.device_put(
            {"w": np.arange(32, dtype=np.float32).reshape(8, 4)}, NamedSharding(mesh, spec)
        )

    tx = optax.chain(optax.adamw(0.1), oe.ema(0.5))
    first, second = on(cpu_mesh(), P("x")), on(cpu_mesh(shape, ("x", "y")), spec)
    old, fresh = train(tx, first, [first], jit=True)[1], tx.init(second)

    gathered = host_copies(monkeypatch)
    state = oe.migrate(fresh, old).opt_state
    assert (8, 4) not in gathered
    assert_same_bits(state, old)
    assert (8, 4) in gathered
    assert jax.tree.map(lambda x: x.sharding, state) == jax.tree.map(lambda x: x.sharding, fresh)
    train(tx, second, [second], state, jit=True)


def test_set_ema_params_keeps_the_count_and_gives_full_weight():
    tx = oe.ema(0.5, debias=True, compensated=True, mask={"a": True, "b": False})
    old = oe.update_ema(tx, tx.init({"a": 0.0, "b": 0.0}), {"a": 1.0, "b": 1.0})
    state = oe.set_ema_params(old._replace(ema_residual=old.ema_params), {"a": 4.0, "b": 9.0})
    assert (state.ema_count, state.ema_weight, state.ema_residual["a"]) == (1, 1, 0)
    assert oe.update_ema(tx, state, {"a": 2.0, "b": 0.0}).ema_params["a"] == 3
    with pytest.raises(ValueError, match=r"values has shape \(2,\) at 'a'"):
        oe.set_ema_params(state, {"a": jnp.ones(2)})


def draw(rng):
    """A configuration: which leaves train, NAdam's options, and an average's."""
    pick = lambda *choices: choices[rng.integers(len(choices))]  # noqa: E731
    average = {"mask": pick(None, None, {"a": True, "b": False})}
    average |= pick({}, {}, {"compensated": True}, {"state_dtype": "bfloat16"})
    average |= pick({}, {}, {"debias": True}, {"sigma_rel": 0.1}, {"sigma_rel": 0.2})
    nadam = {"per_leaf_count": pick(False, True), "state_dtype": pick(None, None, "bfloat16")}
    return {"b": pick(None, jnp.ones(2), jnp.ones(2)), "nadam": nadam, "average": average}


def build(configuration):
    average = configuration["average"]
    average = oe.power_ema(**average) if "sigma_rel" in average else oe.ema(0.5, **average)
    tx = optax.chain(oe.nadam(0.1, **configuration["nadam"]), average)
    return tx, {"a": jnp.ones(2), "b": configuration["b"]}


def held(configuration):
    """The leaves that a configuration's state has, each with what it is a part of."""
    average, trained = configuration["average"], "a" if configuration["b"] is None else "ab"
    averaged = "a" if average["mask"] else trained
    moments = {(f"{field}/{key}", "nadam") for field in ("mu", "nu") for key in trained}
    return moments | {(f"ema_params/{key}", average.get("sigma_rel")) for key in averaged}


@pytest.mark.parametrize("seed", range(40))
def test_any_change_is_right_or_noticed_and_migrate_mends_it(seed):
    rng = np.random.default_rng(seed)
    before, other = draw(rng), draw(rng)
    changed = rng.choice(list(before), 1 + (seed % 4 == 0), replace=False)
    later = before | {key: other[key] for key in changed}
    (first, old_params), (second, params) = build(before), build(later)
    old, fresh = after(first, params=old_params), second.init(params)

    if before["b"] is None and later["b"] is not None and not later["nadam"]["per_leaf_count"]:
        with refused("'b' would start at zero"):
            oe.migrate(fresh, old)
        return
    state, started, dropped = oe.migrate(fresh, old)
    for listed, own in ((started, held(later)), (dropped, held(before))):
        arrays = {name for name in listed if name.startswith(("mu/", "nu/", "ema_params/"))}
        assert arrays == {name for name, _ in own - (held(before) & held(later))}
    for name, part in held(later):
        index, (field_name, key) = part != "nadam", name.split("/")
        source = old if (name, part) in held(before) else fresh
        leaf, expected = (getattr(x[index], field_name)[key] for x in (state, source))
        # A residual that is dropped is added in, and may move the last bit.
        rounded = index and old[1].ema_residual is not None
        pair = np.float32([leaf, expected.astype(leaf.dtype)])
        np.testing.assert_allclose(*pair, rtol=2e-7 * rounded)
    is_same_average = before["average"].get("sigma_rel") == later["average"].get("sigma_rel")
    assert (state[0].count, state[1].ema_count) == (2, 2 * is_same_average)

    expected = second.update(params, state, params)  # Any warning here fails the test.
    try:
        updates, misused = second.update(params, old, params)
    except (UserWarning, ValueError) as complaint:
        assert "migrate" in str(complaint)  # noqa: PT017
        return
    if (misused[1].ema_profile or {}).get("sigma_rel", 0) >= 0:
        assert_same_bits(updates, expected[0])
        assert_same_bits(misused[1].ema_params["a"], expected[1][1].ema_params["a"])
        assert jax.tree.leaves(misused[1].ema_params)
        if params["b"] is not None:
            assert_same_bits(misused[1].ema_params["b"], expected[1][1].ema_params["b"])
