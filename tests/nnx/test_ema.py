import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import optax_ema as oe
from tests.helpers import DATA, assert_same_bits, random_like, through_orbax

pytestmark = pytest.mark.usefixtures("standard_promotion")


def make(**options):
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Linear(2, 2, rngs=rngs, **options),
        nnx.BatchNorm(2, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
    )
    return nnx.Sequential(*layers)


def shake(model, seed):
    floats = nnx.state(model, (nnx.Param, nnx.BatchStat))
    nnx.update(model, random_like(floats, seed))


def fill(model, value):
    floats = nnx.state(model, (nnx.Param, nnx.BatchStat))
    nnx.update(model, jax.tree.map(lambda x: jnp.full_like(x, value), floats))


@pytest.mark.versions
def test_it_equals_flaxs_under_jit_and_across_a_resume(tmp_path):
    model, only = make(), nnx.Not(nnx.RngState)
    theirs, ours = nnx.EMA(model, 0.9, only=only), oe.nnx.EMA(model, 0.9, only=only)
    update = nnx.jit(lambda ema, model: ema.update(model), donate_argnums=0)
    for step in range(20):
        shake(model, step)
        update(theirs, model), update(ours, model)
        if step == 9:
            saved, ours = nnx.state(ours), oe.nnx.EMA(make(), 0.9, only=only)
            nnx.update(ours, through_orbax(tmp_path, saved, nnx.state(ours)))
    assert jax.tree.structure(ours.params) == jax.tree.structure(theirs.params)
    for actual, expected in zip(*map(jax.tree.leaves, (ours.params, theirs.params)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_the_model_follows_later_updates():
    model = make(param_dtype=jnp.bfloat16)
    fill(model, 0)
    ema = oe.nnx.EMA(model, np.float32(0.5))
    averaged = ema.apply_to(model)
    fill(model, 4)
    ema.update(nnx.state(model))
    assert_same_bits(averaged.layers[0].bias[...], jnp.full(2, 2.0))
    assert np.all(averaged.layers[1].var[...] == 2)
    assert np.all(model.layers[0].bias[...] == 4)
    assert oe.ema_params(ema, nnx.state(model))["layers"][0]["bias"].dtype == jnp.bfloat16
    with pytest.raises(AttributeError):
        ema.decay = 0.9
    assert ema.decay == 0.5
    ema.params = nnx.state(model)
    assert np.all(averaged.layers[0].bias[...] == 4)


@pytest.mark.parametrize("only", [..., nnx.Param])
def test_running_the_model_changes_no_statistics_and_dropout_keeps_its_mode(only):
    model = make()
    ema = oe.nnx.EMA(model, only=only)
    averaged = ema.apply_to(model)
    averaged(jnp.full((4, 2), 4.0))
    assert not any(each.layers[1].mean[...].any() for each in (model, ema.apply_to(model)))
    assert not averaged.layers[2].deterministic
    assert not model.layers[1].use_running_average


def test_an_average_of_no_weight_gives_no_model():
    model = make()
    with pytest.raises(ValueError, match="holds no leaf"):
        oe.nnx.EMA(model, only=nnx.LoRAParam).apply_to(model)


def test_integers_are_copied():
    model = nnx.Dict(seen=nnx.Variable(jnp.int32(0)))
    ema = oe.nnx.EMA(model, 0.5)
    model.seen[...] = 2**24 + 1
    ema.update(model)
    assert ema.apply_to(model).seen[...] == 2**24 + 1


def dropout(seed=0):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(1, 1, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


def mask(model):
    return model.layers[1](jnp.ones(4096)) > 0


def assert_independent(masks):
    """Each two agree on half of their elements, give or take six standard deviations."""
    for a, b in itertools.combinations(np.reshape(masks, (-1, 4096)), 2):
        assert np.mean(a == b) == pytest.approx(0.5, abs=6 * 0.5 / 64)


def noisy_step(model, ema):
    averaged = ema.apply_to(model)
    masks = mask(averaged), mask(model), mask(averaged)
    ema.update(model)
    return masks


@pytest.mark.each_once
@pytest.mark.parametrize("jit", [lambda step: step, nnx.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "make_ema",
    [
        oe.nnx.EMA,
        lambda model: oe.nnx.EMA(nnx.state(model), oe.ema(compensated=True)),
        lambda model: oe.nnx.EMA(model, only=nnx.Param),
        lambda model: oe.nnx.EMA(nnx.state(model, nnx.Param)),
    ],
    ids=["model", "state", "only", "weights alone"],
)
def test_its_dropout_is_its_own_and_the_live_models_is_as_without_it(make_ema, jit):
    model, alone, step = dropout(), dropout(), jit(noisy_step)
    ema = make_ema(model)
    masks = np.array([step(model, ema) for _ in range(3)])
    assert_independent(masks)
    np.testing.assert_array_equal(masks[:, 1], [mask(alone) for _ in range(3)])


def test_its_streams_go_on_from_one_model_to_the_next_and_after_a_resume(tmp_path):
    model = dropout()
    ema = oe.nnx.EMA(model)
    masks = [mask(ema.apply_to(model)) for _ in range(2)]
    template = nnx.state(oe.nnx.EMA(nnx.eval_shape(dropout)))
    saved, resumed = through_orbax(tmp_path, nnx.state(ema), template), oe.nnx.EMA(dropout(1))
    nnx.update(resumed, saved)
    migrated = oe.migrate(oe.nnx.EMA(dropout(1)), ema).opt_state
    ema.params = nnx.state(model)
    following = [mask(each.apply_to(model)) for each in (ema, resumed, migrated)]
    np.testing.assert_array_equal(following[1:], [following[0]] * 2)
    assert_independent([*masks, following[0], mask(model)])


def test_stacked_layers_have_streams_of_their_own_too():
    model = nnx.vmap(dropout)(jax.random.split(jax.random.key(0), 3))
    averaged = oe.nnx.EMA(model).apply_to(model)
    assert_independent([nnx.vmap(mask)(each) for each in (averaged, model)])


def test_several_averages_with_masks_and_residuals():
    model = make()
    fill(model, 0)
    masked = oe.ema(0.75, mask=oe.weight_decay_mask, compensated=True)
    ema = oe.nnx.EMA(
        model, optax.named_chain(("fast", oe.ema(0.5)), ("slow", masked)), only=nnx.Param
    )
    fill(model, 4)
    ema.update(model)
    fast, slow = (ema.apply_to(model, name=name).layers[0] for name in ("fast", "slow"))
    assert [x[...].mean() for x in (fast.kernel, fast.bias, slow.kernel, slow.bias)] == [2, 2, 1, 4]


@pytest.mark.parametrize("form", [lambda ema: ema, nnx.state])
def test_the_other_functions_find_its_average(form, tmp_path):
    model, uniform = make(), 12**-0.5
    ema, fresh = (oe.nnx.EMA(model, oe.power_ema(uniform)) for _ in range(2))
    writer = oe.posthoc.SnapshotWriter(tmp_path, form(ema))
    for value in (1, 3):
        fill(model, value)
        ema.update(model)
        writer.save(form(ema))
    nnx.update(fresh, nnx.state(oe.migrate(form(fresh), form(ema)).opt_state))
    rebuilt = oe.posthoc.reconstruct(tmp_path, sigma_rel=uniform, params=nnx.state(model)).params
    for params in (fresh.params, oe.ema_params(form(ema), nnx.state(model)), rebuilt):
        np.testing.assert_allclose(params["layers"][1]["mean"][...], 2, rtol=1e-6)


def test_an_offloaded_average_gives_a_copy_and_says_so():
    model = make()
    fill(model, 0)
    ema = oe.nnx.EMA(model, oe.ema(0.5, offload=True), only=nnx.Param)
    fill(model, 4)
    nnx.jit(oe.nnx.EMA.update)(ema, model)
    with pytest.warns(UserWarning, match="does not follow later updates"):
        assert np.all(ema.apply_to(model).layers[0](jnp.zeros(2)) == 2)


def test_a_bare_array_is_refused():
    with pytest.raises(TypeError, match="at 'w', which is no Variable"):
        oe.nnx.EMA({"w": jnp.ones(2)})


def stored_run():
    """The run in data/nnx_state_v1, which was saved after one step from weights of 0."""
    model = nnx.Dict(w=nnx.Param(jnp.zeros(2, jnp.bfloat16)))
    tx = optax.chain(optax.sgd(1.0), oe.stochastic_rounding(), oe.ema(0.5, offload=True))
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param), oe.nnx.EMA(model, 0.75)


def stored_step(model, optimizer, ema):
    optimizer.update(model, optax.tree.ones_like(nnx.state(model)))
    ema.update(model)


@pytest.mark.versions
def test_the_stored_checkpoint_opens_and_continues():
    model, optimizer, ema = run = stored_run()
    nnx.update(run, ocp.StandardCheckpointer().restore(DATA / "nnx_state_v1", nnx.state(run)))
    stored_step(*run)
    assert optimizer.opt_state[1].rounding_count[...] == 2
    averages = oe.ema_params(optimizer)["w"], ema.params["w"]
    assert [x[...].tolist() for x in (model.w, *averages)] == [[-2] * 2, [-1.25] * 2, [-0.6875] * 2]
