"""An EMA starts from the weights of its first update, whatever `init` saw."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optax_ema as oe
from tests.helpers import (
    assert_same_bits,
    gradients,
    manage,
    random_like,
    step,
    through_flax,
    train,
)

ZEROS, FIVES = ({"w": jnp.full(3, value), "b": jnp.float32(value)} for value in (0.0, 5.0))
HALF = optax.chain(optax.sgd(1.0), oe.ema(0.5))
AVERAGES = {
    "constant": oe.ema(0.999),
    "DINO": oe.ema(oe.ema_cosine_schedule(0.996, 1.0, 100)),
    "own schedule": oe.ema(lambda n: 0.9),
    "frozen": oe.ema(1.0, debias=True),
    "debiased": oe.ema(0.9, debias=True),
    "default": oe.ema(),
    "late": oe.ema(0.9, update_after_step=2),
    "strided": oe.ema(0.9, update_every=2),
    "compensated": oe.ema(0.9, compensated=True),
    "bfloat16": oe.ema(0.9, state_dtype="bfloat16"),
    "masked": oe.ema(0.9, mask={"w": True, "b": False}),
    "injected": optax.inject_hyperparams(oe.ema)(0.9),
    "power": oe.power_ema(),
    "strided power": oe.power_ema(update_every=4),
    "switch": oe.switch_ema(oe.ema(0.9), 2),
    "primal": oe.primal_averaging(oe.ema(0.9)),
    "torch_ema": oe.presets.torch_ema(0.999),
    "ijepa": oe.presets.ijepa(0.996, 100),
    "timm": oe.presets.timm(first_step=1),
    "timm, resumed": oe.presets.timm(first_step=2),
    "dalle2": oe.presets.dalle2(update_after_step=0),
    "diffusers": oe.presets.diffusers(),
    "ema_pytorch": oe.presets.ema_pytorch(update_after_step=0),
    "swa": oe.presets.swa(),
}


@pytest.mark.parametrize("name", ["constant", "DINO", "strided power"])
@pytest.mark.parametrize("jit", [False, True])
def test_weights_that_are_loaded_after_init(name, jit):
    tx = AVERAGES[name]
    _, state = train(tx, FIVES, [ZEROS], tx.init(ZEROS), jit=jit)
    assert_same_bits(oe.ema_params(state), FIVES)
    assert state.ema_decay >= 0


@pytest.mark.parametrize("name", AVERAGES)
def test_each_step_is_that_of_a_run_whose_init_saw_the_weights(name):
    tx, params = optax.chain(optax.sgd(0.1), AVERAGES[name]), random_like(ZEROS, 0)
    advance = jax.jit(functools.partial(step, tx))
    late, early = (params, tx.init(ZEROS)), (params, oe.reset_ema(tx.init(params), params))
    for grad in gradients(params, 3):
        late, early = advance(*late, grad), advance(*early, grad)
        assert_same_bits(late, early)


@pytest.mark.versions
@pytest.mark.parametrize("platform", ["cpu", "default"])
@pytest.mark.parametrize("every", [1, 2])
def test_each_platforms_way_starts_once(platform, every, monkeypatch):
    def chosen(*arguments, **branches):
        return branches.get(platform, branches["default"])(*arguments)

    tx = optax.chain(optax.sgd(1.0), oe.ema(0.5, update_every=every))
    params, ones = jnp.full(7 + len(platform), 8.0), jnp.ones(7 + len(platform))  # Traced anew.
    monkeypatch.setattr(jax.lax, "platform_dependent", chosen)
    params, state = train(tx, params, [2 * ones] * 3, tx.init(ones), jit=True)
    # The weights go from 8 to 6, 4 and 2.
    assert (params[0], oe.ema_params(state)[0]) == (2, {1: 3.75, 2: 4.5}[every])


@pytest.mark.versions
@pytest.mark.parametrize("offload", [False, pytest.param(True, marks=pytest.mark.extras)])
def test_under_vmap_only_the_fresh_runs_start(offload):
    tx = oe.ema(0.5, offload=offload)
    state = jax.vmap(tx.init)(jnp.zeros((2, 3)))._replace(ema_decay=jnp.array([-1.0, 0.0]))
    _, state = jax.jit(jax.vmap(tx.update))(jnp.zeros((2, 3)), state, jnp.full((2, 3), 4.0))
    assert np.asarray(state.ema_params)[:, 0].tolist() == [4, 2]


def test_the_derivative_goes_to_the_weights_of_the_first_update():
    def average(initial, loaded):
        return oe.ema_params(step(HALF, loaded, HALF.init(initial), 1.0)[1])

    assert jax.jit(jax.grad(average, (0, 1)))(0.0, 5.0) == (0, 1)


def test_a_marked_state_with_another_count_is_not_fresh():
    state = optax.tree.set(HALF.init(ZEROS), ema_count=jnp.int32(9))
    assert oe.ema_params(state, FIVES)["b"] == 0
    assert oe.ema_params(step(HALF, FIVES, state, ZEROS)[1])["b"] == 2.5


def ones_by_migrate(state, ones):
    return oe.migrate(state, through_flax(None, oe.reset_ema(state, ones))).opt_state


def ones_by_load_ema(state, ones):
    saved = {f"ema_model.{name}": np.asarray(x) for name, x in ones.items()}
    return oe.pytorch.load_ema(state, saved, convert=dict, step=0)


@pytest.mark.parametrize(
    "write",
    [
        oe.reset_ema,
        functools.partial(oe.set_ema_params, step=0),
        jax.jit(oe.set_ema_params),
        ones_by_load_ema,
        ones_by_migrate,
    ],
)
def test_values_that_are_written_on_purpose_stay(write):
    state = write(HALF.init(ZEROS), optax.tree.ones_like(ZEROS))
    assert oe.ema_params(state, FIVES)["b"] == 1
    assert oe.ema_params(step(HALF, FIVES, state, ZEROS)[1])["b"] == 3


def test_a_fresh_state_stays_fresh_through_a_checkpoint_and_migrate():
    saved = through_flax(None, HALF.init(ZEROS))
    state = oe.migrate(HALF.init(ZEROS), saved).opt_state
    assert oe.ema_params(step(HALF, FIVES, state, ZEROS)[1])["b"] == 5


@pytest.mark.parametrize("tx", [HALF, optax.flatten(HALF)])
def test_a_fresh_state_reads_as_params_outside_jit_and_else_as_stored(tx):
    state = tx.init(ZEROS)
    read = oe.ema_params(state, FIVES)
    assert_same_bits(read, FIVES)
    assert read["w"].unsafe_buffer_pointer() != FIVES["w"].unsafe_buffer_pointer()
    assert_same_bits(jax.jit(oe.ema_params)(state, FIVES), ZEROS)
    assert_same_bits(oe.ema_params(state, jax.eval_shape(lambda: FIVES)), ZEROS)
    assert not any(map(np.any, jax.tree.leaves(oe.ema_params(state))))


def test_only_the_fresh_part_of_a_partition_reads_as_params():
    tx = optax.partition({"w": HALF, "b": HALF}, {"w": "w", "b": "b"})
    state = oe.reset_ema(tx.init(ZEROS), ZEROS, name="b")
    assert_same_bits(oe.ema_params(state, FIVES), {"w": FIVES["w"], "b": ZEROS["b"]})


def test_a_fresh_state_is_exported_as_params():
    template = {name: np.ones(x.shape, np.float32) for name, x in ZEROS.items()}
    exported = oe.pytorch.export_ema(HALF.init(ZEROS), template, convert=dict, params=FIVES)
    assert exported["w"].tolist() == [5, 5, 5]


@pytest.mark.extras
def test_a_fresh_state_on_disk(tmp_path, command):
    saved = {"params": FIVES, "opt_state": HALF.init(ZEROS)}
    run = manage(tmp_path / "run", lambda _: ocp.args.StandardSave(saved), [0])
    assert_same_bits(oe.posthoc.read_average(run, params=FIVES), FIVES)
    assert_same_bits(oe.posthoc.read_average(run), ZEROS)
    command("extract", run, "--item=params", "--out=out.safetensors")
    assert oe.posthoc.merge(["out.safetensors"]).params["w"].tolist() == [5, 5, 5]


def test_update_ema_keeps_the_tree_that_init_saw():
    tx = oe.ema(0.5)
    assert oe.ema_params(oe.update_ema(tx, tx.init(ZEROS), FIVES), FIVES)["b"] == 2.5


def test_primal_averaging_starts_anew_at_a_count_of_0_without_the_mark():
    tx = oe.primal_averaging(oe.ema(0.5))
    state = oe.reset_ema(tx.init(ZEROS), ZEROS)
    assert_same_bits(oe.ema_params(step(tx, FIVES, state, ZEROS)[1]), FIVES)
