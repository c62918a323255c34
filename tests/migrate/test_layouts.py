"""`stacked`, `resize` and a function as `rename`."""

import copy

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
    in_a_stack,
    random_like,
    refused,
    train,
)

LAYER = {"w": jnp.ones((4, 8)), "b": jnp.ones(8)}
APART = random_like({"embed": jnp.ones((5, 2)), "layers": [LAYER] * 12}, 0)
TX = optax.chain(oe.nadam(0.1, per_leaf_count=True), oe.ema(0.9, compensated=True))
STACKED = {"layers": 0}


def stack(tree, axis=0):
    return tree | {"layers": in_a_stack(tree["layers"], axis)}


def after(tx, params=APART, steps=2):
    return train(tx, params, gradients(params, steps))[1]


def jitted(fresh, old, **options):
    return jax.jit(lambda *states: oe.migrate(*states, **options).opt_state)(fresh, old)


@pytest.mark.each_once
@pytest.mark.versions
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_twelve_layers_into_a_stack_and_back(axis, saved):
    old, stacked = after(TX), {"layers": np.int64(axis)}
    state, *lists = oe.migrate(TX.init(stack(APART, axis)), saved(old), stacked=stacked)
    for name in ("mu", "nu", "ema_params", "ema_residual"):
        assert_same_bits(field(state, name), [stack(*field(old, name), axis)])
    assert jax.tree.leaves(state[0].leaf_count) == [2, 2, 2]
    back, *more = oe.migrate(TX.init(APART), saved(state), stacked=stacked)
    assert_same_bits(back, old)
    assert lists == more == [(), ()]


@pytest.mark.versions
def test_under_jit():
    tx, stacked = optax.chain(optax.adam(0.1), oe.ema(0.5)), {"layers": 1}
    old = after(tx)
    state = jitted(tx.init(stack(APART, 1)), old, stacked=stacked)
    assert_same_bits(state[0][0].nu, stack(old[0][0].nu, 1))
    assert_same_bits(jitted(tx.init(APART), state, stacked=stacked), old)


def test_layers_go_by_their_numbers_after_rename():
    old = {f"h_{n}": {"w": np.float32([n])} for n in (10, 2, 1)}
    new = {"model": {"layers": {"w": np.zeros((3, 1), np.float32)}}}
    params = oe.migrate(
        new,
        old,
        rename=lambda path: path.replace("h", "model/layers"),
        stacked={"model/layers/": 0},
    )[0]
    assert params["model"]["layers"]["w"].tolist() == [[1], [2], [10]]


def test_a_layer_that_keeps_its_path_stays_out_of_the_stack():
    old = {f"layers_{n}": float(n + 1) for n in range(3)}
    new, started, dropped = oe.migrate(
        {"layers_0": 0.0, "layers": np.zeros(2)}, old, stacked=STACKED
    )
    assert (new["layers_0"], new["layers"].tolist(), started, dropped) == (1, [2, 3], (), ())


def test_a_block_may_be_a_list_itself():
    old = {"layers": [[1.0, 2.0], [3.0, 4.0]]}
    new = oe.migrate({"layers": [np.zeros(2), np.zeros(2)]}, old, stacked=STACKED)[0]
    assert np.array(new["layers"]).tolist() == [[1, 3], [2, 4]]
    assert oe.migrate({"layers": [[0.0, 0.0], [0.0, 0.0]]}, new, stacked=STACKED)[0] == old


def test_linens_collections_may_have_their_own_axes():
    def variables(make):
        params = {"layers": make(1)}
        trace = optax.TraceState(params)
        return {"params": params, "batch_stats": {"layers": make(0)}, "opt_state": trace}

    layers = [jnp.arange(3.0), jnp.arange(3.0) + 3]
    new, old = variables(lambda axis: 0 * jnp.stack(layers, axis)), variables(lambda _: layers)
    migrated = oe.migrate(new, old, stacked={"params/layers": 1, "batch_stats/layers": 0})[0]
    assert_same_bits(migrated, variables(lambda axis: jnp.stack(layers, axis)))


@pytest.mark.versions
def test_random_streams_and_scalars_stack_along_their_only_axis():
    layers = [{"key": jax.random.key(n), "gain": jnp.float32(n)} for n in range(3)]
    new = {"layers": {"key": jax.random.split(jax.random.key(9), 3), "gain": jnp.zeros(3)}}
    new = oe.migrate(new, {"layers": layers}, stacked={"layers": 1})[0]
    assert_same_bits(new, {"layers": in_a_stack(layers)})
    back = oe.migrate({"layers": layers[::-1]}, new, stacked={"layers": 1})[0]
    assert_same_bits(back, {"layers": layers})


@pytest.mark.parametrize("params", [APART, stack(APART)])
def test_the_same_call_serves_once_the_layout_has_changed(params):
    old = after(TX, params)
    assert_same_bits(oe.migrate(TX.init(params), old, stacked=STACKED).opt_state, old)


def test_a_stack_is_split_among_labels_and_joined_again():
    labels = {"embed": "low", "layers": ["low"] * 6 + ["high"] * 6}
    tx, old = optax.partition({"low": TX, "high": TX}, labels), after(TX, stack(APART))
    state, started, dropped = oe.migrate(tx.init(APART), old, stacked=STACKED)
    assert_same_bits(stack(oe.ema_params(state)), old[1].ema_params)
    assert started == dropped == ()
    assert_same_bits(oe.migrate(TX.init(stack(APART)), state, stacked=STACKED).opt_state, old)


def test_each_residual_that_is_dropped_is_added_in():
    old = oe.ema(compensated=True).init({"layers": [1.0, 2.0]})
    old = old._replace(ema_residual={"layers": [0.25, 0.5]})
    state = oe.migrate(oe.ema().init({"layers": jnp.zeros(2)}), old, stacked=STACKED)[0]
    assert state.ema_params["layers"].tolist() == [1.25, 2.5]


def test_layers_of_unequal_counts_do_not_stack():
    late = after(TX, APART | {"layers": [None, *APART["layers"][1:]]})
    old = oe.migrate(TX.init(APART), late).opt_state
    with pytest.raises(ValueError, match="stack 'layers/b' has one count.*0 at .*layers/0/b.*2 at"):
        oe.migrate(TX.init(stack(APART)), old, stacked=STACKED)


def test_adafactors_factors_stack_on_axis_0_and_are_refused_on_another():
    tx = optax.scale_by_factored_rms(min_dim_size_to_factor=13)
    params = {"layers": [{"w": jnp.ones((16, 16))}] * 12}
    old = after(tx, params)
    state, started, dropped = oe.migrate(tx.init(stack(params)), old, stacked=STACKED)
    assert_same_bits((state.v_row, state.v_col), (stack(old.v_row), stack(old.v_col)))
    assert started == dropped == ()
    with refused("'layers/w' would start at zero"):
        oe.migrate(tx.init(stack(params, 1)), old, stacked={"layers": 1})


def adafactor_on(shape, grads=()):
    tx, params = (
        optax.scale_by_factored_rms(min_dim_size_to_factor=2),
        {"w": jnp.ones(shape), "b": jnp.ones(2)},
    )
    return train(tx, params, [params | {"w": jnp.float32(grad)} for grad in grads])


def factor_along(axis, shape, state):
    """Optax's rule: `v_row` lacks the largest axis, and `v_col` the second largest."""
    return (state.v_col if np.argsort(shape)[-1] == axis else state.v_row)["w"]


@pytest.mark.parametrize(
    ("before", "later", "needs_weights"),
    [
        ((512, 768), (2048, 768), False),
        ((768, 512), (768, 2048), False),
        ((4, 6), (5, 6), False),
        ((6, 6), (8, 6), True),
        ((6, 6), (6, 8), True),
        ((4, 6), (6, 6), True),
        ((6, 4), (6, 6), True),
        ((4, 6), (9, 7), True),
    ],
)
def test_each_of_adafactors_factors_stays_on_its_axis(before, later, needs_weights):
    grad = np.outer(*(np.arange(1, n + 1) for n in before)) * np.linspace(1, 2, before[1])
    (weights, old), (params, fresh) = adafactor_on(before, [grad]), adafactor_on(later)
    sides = {"params": params, "state": fresh}, {"params": weights, "state": old}
    state = oe.migrate(*sides, resize="w").opt_state["state"]
    for axis in (0, 1):
        expected = np.pad(np.mean(grad**2, 1 - axis), (0, later[axis] - before[axis]))
        np.testing.assert_allclose(factor_along(axis, later, state), expected, rtol=1e-4)
    if needs_weights:
        with refused("which axis of 'w' each factor is of.*pass the weights too"):
            oe.migrate(fresh, old, resize="w")
    else:
        assert_same_bits(oe.migrate(fresh, old, resize="w").opt_state, state)


def test_a_leaf_that_grows_into_factors_has_new_moments():
    old = adafactor_on((1, 6), [np.ones((1, 6))])[1]
    with refused("'w' would start at zero"):
        oe.migrate(adafactor_on((4, 6))[1], old, resize="w")


def test_the_memory_of_lbfgs_keeps_its_own_axis_first():
    tx = optax.scale_by_lbfgs(memory_size=12)
    old = random_like(tx.init(APART), 0)
    state = oe.migrate(tx.init(stack(APART)), old, stacked=STACKED).opt_state
    assert_same_bits(state.diff_updates_memory, stack(old.diff_updates_memory, 1))


def test_a_flattened_state_is_not_reordered():
    adam = optax.flatten(optax.adam(0.1))
    tx, old, new = optax.chain(adam, oe.ema()), {"a": 1.0, "b": 1.0}, {"b": 1.0, "c": 1.0}
    with refused("is one vector, as optax.flatten makes"):
        oe.migrate(tx.init(stack(APART)), tx.init(APART), stacked=STACKED)
    for each, rename in ((tx, {"a": "c"}), (adam, lambda path: path.replace("a", "c"))):
        with refused("is one vector.*Leave it out of old_state"):
            oe.migrate(each.init(new), each.init(old), rename=rename)
    with pytest.raises(ValueError, match="resize has .*no path in opt_state matches"):
        oe.migrate(adam.init(jnp.ones(3)), adam.init(jnp.ones(2)), resize="*")


def on(mesh, spec, tree):
    return jax.device_put(tree, NamedSharding(mesh, spec))


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("spec", [P(None, "x"), P(None, None, "x"), P("x")])
def test_a_sharded_stack_is_made_and_split_without_gathering(monkeypatch, spec, explicit):
    tx, mesh = optax.chain(optax.adam(0.1), oe.ema(0.5)), cpu_mesh(explicit=explicit)
    layers = {"layers": [layer["w"] for layer in APART["layers"]]}
    apart, whole = on(mesh, P("x"), layers), on(mesh, spec, stack(layers))
    fresh, old = tx.init(whole), oe.migrate(tx.init(apart), after(tx, layers)).opt_state

    gathered, placed, put = host_copies(monkeypatch), [], jax.make_array_from_callback

    def spy(shape, sharding, make):
        return put(shape, sharding, lambda index: placed.append(make(index)) or placed[-1])

    monkeypatch.setattr(jax, "make_array_from_callback", spy)
    state = oe.migrate(fresh, old, stacked=STACKED).opt_state
    assert {block.size for block in placed} == {12 * 4 * 8 // 4}
    back = oe.migrate(tx.init(apart), state, stacked=STACKED).opt_state
    assert not {(4, 8), (12, 4, 8)} & set(gathered)
    assert state[0][0].mu["layers"].sharding == whole["layers"].sharding
    assert back[1].ema_params["layers"][3].sharding.is_equivalent_to(apart["layers"][3].sharding, 2)
    assert_same_bits(state[0][0].mu, stack(jax.device_get(old[0][0].mu)))
    assert_same_bits(back, old)


@pytest.mark.extras
@pytest.mark.usefixtures("on_the_cpu")
def test_an_offloaded_stack_stays_on_the_host():
    tx, mesh = oe.ema(offload=True), cpu_mesh()
    apart, whole = on(mesh, P("x"), [LAYER["w"], 2 * LAYER["w"]]), jnp.zeros((2, 4, 8))
    with jax.set_mesh(mesh):
        fresh = tx.init(on(mesh, P(None, "x"), whole))
        average = oe.migrate(fresh, tx.init(apart), stacked={"": 0}).opt_state.ema_params
    assert average.sharding == fresh.ema_params.sharding
    assert average.sharding.memory_kind == "pinned_host"
    np.testing.assert_array_equal(average, np.stack(apart))


def vocabulary(rows, width=4):
    return random_like({"embed": {"table": jnp.ones((rows, width))}, "head": jnp.ones(2)}, rows)


@pytest.mark.each_once
@pytest.mark.versions
@pytest.mark.parametrize("resize", ["embed/*", ["*table"]])
def test_a_vocabulary_grows_from_100_to_102(resize, saved):
    params, old = train(TX, vocabulary(100), gradients(vocabulary(100), 2))
    grown, started, dropped = oe.migrate(vocabulary(102), saved(params), resize=resize)
    new_rows = vocabulary(102)["embed"]["table"][100:]
    assert_same_bits(grown["embed"]["table"], jnp.vstack([params["embed"]["table"], new_rows]))
    assert (started, dropped) == (("embed/table",), ())

    state, started, dropped = oe.migrate(TX.init(grown), saved(old), resize=resize)
    rows = dict.fromkeys(("ema_residual", "mu", "nu"), jnp.zeros((2, 4))) | {"ema_params": new_rows}
    for name, fresh in rows.items():
        (new,), (kept,) = field(state, name), field(old, name)
        assert_same_bits(new["embed"]["table"], jnp.vstack([kept["embed"]["table"], fresh]))
    assert (started, dropped) == (tuple(f"{name}/embed/table" for name in sorted(rows)), ())
    assert state[0].leaf_count["embed"]["table"] == 2
    assert_same_bits(jitted(TX.init(grown), old, resize=resize, restart_average=False), state)


def test_what_shrinks_is_dropped_and_another_rank_starts_again():
    old, table = vocabulary(5), ("embed/table",)
    new, *lists = oe.migrate(vocabulary(3), old, resize="*")
    assert_same_bits(new["embed"]["table"], old["embed"]["table"][:3])
    assert lists == [(), table]
    assert oe.migrate(vocabulary(3, width=6), old, resize="*")[1:] == (table, table)
    flat = old | {"embed": {"table": jnp.zeros(20)}}
    assert_same_bits(oe.migrate(flat, old, resize="*").opt_state, flat)
    with refused("would be lost: 'embed/table'"):
        oe.migrate(vocabulary(3), old, resize="head")


@pytest.mark.parametrize("migrate", [jitted, lambda *a, **k: oe.migrate(*a, **k).opt_state])
def test_layers_may_be_stacked_and_resized_at_once(migrate):
    options, layers = {"stacked": {"": 1}, "resize": "*"}, [jnp.ones(1), jnp.full(1, 2.0)]
    assert migrate(jnp.zeros((2, 2)), layers, **options).tolist() == [[1, 2], [0, 0]]
    back = migrate([jnp.zeros(2)] * 2, jnp.float32([[1, 2]]), **options)
    assert np.array(back).tolist() == [[1, 0], [2, 0]]
    assert migrate(jnp.zeros((1, 3)), jnp.ones((1, 2)), **options).tolist() == [[1, 1, 0]]


@pytest.mark.usefixtures("on_the_cpu")
def test_sharded_rows_grow_without_gathering(monkeypatch):
    rows = jnp.arange(200.0).reshape(100, 2)
    old, fresh = (on(cpu_mesh(), P("x"), x) for x in (rows, -jnp.ones((104, 2))))
    gathered = host_copies(monkeypatch)
    new = oe.migrate(fresh, old, resize="*").opt_state
    assert not {(100, 2), (104, 2)} & set(gathered)
    assert new.sharding == fresh.sharding
    assert_same_bits(new, jnp.vstack([rows, -jnp.ones((4, 2))]))


@pytest.mark.extras
@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(
    ("new", "options"),
    [([jnp.zeros(4)] * 4, {"stacked": {"": 0}}), (jnp.zeros((8, 4)), {"resize": "*"})],
)
def test_under_jit_explicit_axes_get_an_error_that_says_to_leave_it(new, options):
    new, old = on(cpu_mesh(explicit=True), P("x"), (new, jnp.ones((4, 4))))
    with pytest.raises(TypeError, match="explicit mesh axes.*outside jit"):
        jitted(new, old, **options)
    assert np.sum(np.array(oe.migrate(new, old, **options).opt_state)) == 16


def test_a_function_renames_and_drops():
    old, rename = {"a": 1.0, "b": 2.0, "c": 3.0}, {"a": "b", "b": "a"}.get
    new = dict.fromkeys(old, 0.0)
    assert oe.migrate(new, old, rename=rename) == ({"a": 2, "b": 1, "c": 0}, ("c",), ("c",))


ELEVEN = APART | {"layers": APART["layers"][:11]}
RAGGED = APART | {"layers": [LAYER | {"b": jnp.ones(3)}, *APART["layers"][1:]]}
NESTED = {"model": APART}


@pytest.mark.parametrize(
    ("new", "old", "options", "message"),
    [
        (stack(APART), ELEVEN, {}, "'layers/b'.* 12 layers.* has 11. Check the axis.*its own"),
        (ELEVEN, stack(APART), {}, "'layers/b'.* 12 layers.* has 11"),
        (stack(APART), stack(ELEVEN), {}, "'layers/b'.* 12 layers.* has 11.*pass this path in res"),
        (stack(APART), RAGGED, {}, r"layers of 'layers/b' have the shapes \[\(3,\), \(8,\)\]"),
        (stack(APART), APART, {"stacked": {"layers": 1}}, "8 layers along axis 1.*Check the axis"),
        (stack(APART), APART, {"stacked": {"layers": 2}}, r"'layers/b' the axis 2.*\(12, 8\)"),
        (stack(APART), APART, {"stacked": {"layer": 0}}, "has 'layer', .*'layers/b'.*Pass the"),
        (stack(APART), NESTED, {}, "has 'layers', .*'model/embed'.*use rename"),
        ({"model": stack(APART)}, NESTED, {"stacked": {"model": 0}}, "has 'model', .*numbers"),
        (APART, APART, {"stacked": "layers"}, "stacked is 'layers'. Pass a dict"),
        (APART, APART, {"stacked": {"layers": True}}, "stacked is .*'layers'.*the axis"),
        (APART, APART, {"resize": "emb"}, r"resize has \['emb'\].*whole path.*'embed'"),
        (APART, APART, {"resize": 3}, "resize is 3. Pass a glob pattern"),
        (APART, APART, {"rename": lambda path: 3}, "rename gave 3 for 'embed'. Give the new"),
        (APART, APART, {"rename": lambda path: "x"}, "both 'embed' and 'layers/0/b' to 'x'"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_changed(new, old, options, message):
    tx, options = optax.sgd(0.1, momentum=0.9), {"stacked": STACKED} | options
    states, given = (tx.init(new), after(tx, old, steps=1)), copy.deepcopy(options)
    with pytest.raises((TypeError, ValueError), match=message):
        oe.migrate(*states, **options)
    assert_same_bits(states, (tx.init(new), after(tx, old, steps=1)))
    assert options == given
