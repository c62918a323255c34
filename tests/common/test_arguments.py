"""A bad argument gets an error with its name, its value and the remedy."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from optax_ema import presets
from tests.helpers import assert_same_bits, train

warmup_cosine = functools.partial(
    oe.warmup_cosine_schedule, init_value=0, peak_value=1, warmup_steps=0, total_steps=9
)
OUT_OF_RANGE = [
    (oe.nadam, {"learning_rate": -1, "b1": 1.0, "b2": 1.5, "eps": -1e-8}),
    (oe.nadamw, {"weight_decay": -0.1, "momentum_decay": -1}),
    (oe.scale_by_nadam, {"b1": -0.1}),
    (functools.partial(oe.add_decoupled_weight_decay, 0.1), {"learning_rate": -1}),
    (oe.ema, {"decay": 1.1, "update_after_step": -1, "update_every": 0}),
    (oe.ema, {"decay": -0.1, "update_after_step": 2**31, "update_every": 2.5}),
    (oe.power_ema, {"sigma_rel": 0.29, "update_every": 0}),
    (oe.power_ema, {"sigma_rel": 0}),
    (functools.partial(oe.switch_ema, oe.ema(), every=1), {"every": 0, "keep": 2}),
    (functools.partial(oe.primal_averaging, oe.ema()), {"interpolation": 1}),
    (functools.partial(oe.primal_averaging, oe.ema()), {"interpolation": -0.1}),
    (
        functools.partial(oe.ema_half_life_schedule, half_life=1),
        {"half_life": -1, "per_update": 0},
    ),
    (oe.ema_warmup_schedule, {"max_decay": 2, "inv_gamma": 0, "power": -1, "min_decay": -1}),
    (oe.ema_num_updates_schedule, {"max_decay": 2}),
    (functools.partial(oe.ema_linear_schedule, 0.9, 1.0), {"total_steps": 0}),
    (functools.partial(oe.ema_cosine_schedule, 0.9, total_steps=9), {"end_decay": 1.1}),
    (functools.partial(oe.cosine_weight_decay_schedule, 0, 1), {"total_steps": math.inf}),
    (warmup_cosine, {"peak_value": -1, "warmup_steps": 0.1, "total_steps": 9.5, "end_value": -1}),
    (functools.partial(oe.half_life_decay, half_life=1), {"half_life": 0, "per_update": 0}),
    (presets.dalle2, {"beta": 2, "min_value": 2, "update_every": 0}),
    (presets.ema_pytorch, {"beta": 2, "update_after_step": -1}),
    (presets.torch_ema, {"decay": 2}),
    (functools.partial(presets.ijepa, momentum=0.9, T_max=9), {"momentum": 2, "T_max": 0}),
    (presets.diffusers, {"decay": 2, "min_decay": 2, "inv_gamma": 0}),
    (presets.timm, {"warmup_gamma": 0, "warmup_power": -1}),
    (presets.swa, {"update_every": 0}),
]


@pytest.mark.parametrize(
    ("factory", "name", "value"),
    [(factory, *item) for factory, arguments in OUT_OF_RANGE for item in arguments.items()],
)
def test_numbers(factory, name, value):
    for bad in (value, math.nan):
        with pytest.raises(ValueError, match=f"^{name}={bad} is out of range. Pass "):
            factory(**{name: bad})
    for bad in ("1e-3", True, (0.9, 0.999)):
        with pytest.raises(TypeError, match=f"^{name} is .*Pass a real number"):
            factory(**{name: bad})
    with pytest.raises(ValueError, match=rf"^{name} has shape \(2,\). Pass a single"):
        factory(**{name: np.ones(2)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: oe.nadam(state_dtype="float16"), "state_dtype=float16 .* Pass None"),
        (lambda: oe.ema(state_dtype=jnp.int32), "state_dtype=int32 .* Pass None"),
        (lambda: oe.ema(state_dtype="bf16"), "state_dtype='bf16' is not a dtype. Pass"),
        (lambda: oe.ema(state_dtype="float64").init(1.0), "state_dtype=float64 .*jax_enable_x64"),
        (lambda: oe.ema(debias="no"), "debias is 'no'. Pass True or False"),
        (lambda: oe.ema(debias=True, update_after_step=5), "debias.*update_after_step=5.*Drop"),
        (lambda: oe.ema(compensated=True, state_dtype="bfloat16"), "compensated.*bfloat16.*Drop"),
        (lambda: oe.ema(np.float16(0.9)), "decay arrived as float16.*hyperparam_dtype"),
        (lambda: oe.ema(mask=True), "mask is the bare value True.*static_args"),
        (lambda: oe.nadam(mask=np.ones(2, bool)), "mask is the bare value.*static_args"),
        (
            lambda: oe.nadam(mask={"w": np.ones(2, bool)}),
            "mask holds .* at 'w'. Give each leaf one",
        ),
        (lambda: oe.ema().init({"f": jnp.tanh}), "params holds .* at 'f'.*eqx.filter"),
        (lambda: warmup_cosine(warmup_steps=10), "total_steps=9 is less than warmup_steps=10"),
        (lambda: oe.switch_ema(oe.power_ema(), 2), "tx is a power-function EMA.*Pass ema"),
        (lambda: oe.switch_ema(optax.ema(0.9), 2), "optax.ema averages the updates.*optax_ema.ema"),
        (lambda: oe.switch_ema(oe.ema, 2), "not a transformation. Pass ema"),
        (lambda: oe.primal_averaging(oe.power_ema()), "tx is a power-function EMA.*Pass ema"),
        (lambda: oe.primal_averaging(optax.adam(0.1)), "holds ScaleByAdamState.*Pass ema"),
        (lambda: oe.primal_averaging(0.99), "not a transformation. Pass ema"),
        (lambda: oe.nadam(b1=warmup_cosine()), "b1 is a function.*optax.inject_hyperparams"),
        (lambda: oe.ema(update_every=lambda n: 2), "update_every is a f.*inject_hyperparams"),
        (lambda: oe.half_life_decay(lambda n: n), "use ema_half_life_schedule"),
        (lambda: train(oe.nadam(lambda n: jnp.ones(2)), 1.0, [1.0]), "learning_rate schedule has"),
        (lambda: train(oe.ema(lambda n: jnp.bfloat16(0.9)), 1.0, [1.0]), "arrived as bfloat16"),
    ],
)
def test_other_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    "tx", [oe.nadamw(), oe.nadam(weight_decay=0.1), oe.add_decoupled_weight_decay(1, 1), oe.ema()]
)
def test_missing_params_are_named(tx):
    with pytest.raises(ValueError, match=r"params is None.*update\(updates, state, params\)"):
        tx.update(1.0, tx.init(1.0))


def test_nadam_without_decay_needs_no_params():
    tx = oe.nadam(0.1)
    assert tx.update(1.0, tx.init(1.0))[0] == pytest.approx(0.89435482 - 1)


def test_numbers_as_users_have_them_give_the_clean_result():
    def run(decay, every, steps):
        schedule = oe.ema_linear_schedule(decay, 1, steps)
        return train(
            optax.chain(oe.nadam(b2=decay), oe.ema(schedule, update_every=every)), 1.0, [1.0] * 3
        )

    assert_same_bits(run(np.float32(0.999), np.int64(2), 1e5), run(0.999, 2, 100_000))
    assert_same_bits(run(np.array(0.999), 2.0, jnp.array(100_000)), run(0.999, 2, 100_000))


def test_injection_on_bfloat16_parameters_names_hyperparam_dtype():
    one = jnp.ones((), jnp.bfloat16)
    with pytest.raises(ValueError, match="b1 arrived as bfloat16.*hyperparam_dtype=jnp.float32"):
        optax.inject_hyperparams(oe.nadam)(0.1).init(one)
    tx = optax.inject_hyperparams(oe.nadam, hyperparam_dtype=jnp.float32)(0.1)
    assert float(train(tx, one, [one], jit=True)[0]) == pytest.approx(0.8945, abs=1e-4)


def test_injection_of_a_mask_function_names_static_args():
    arguments = {"learning_rate": 0.1, "weight_decay": 0.1, "mask": oe.weight_decay_mask}
    params = {"kernel": jnp.ones((1, 1))}
    for init in (lambda tx: tx.init(params), lambda tx: jax.jit(tx.init)(params)):
        with pytest.raises(TypeError, match='static_args="mask"'):
            init(optax.inject_hyperparams(oe.nadamw)(**arguments))
    tx = optax.inject_hyperparams(oe.nadamw, static_args="mask")(**arguments)
    np.testing.assert_allclose(
        train(tx, params, [optax.tree.zeros_like(params)])[0]["kernel"], 0.99
    )


def test_injection_of_a_dtype_names_static_args():
    with pytest.raises(TypeError, match='static_args="state_dtype"'):
        optax.inject_hyperparams(oe.ema)(0.9, state_dtype=jnp.bfloat16).init(1.0)


@pytest.mark.parametrize(
    "given",
    [{"w": jnp.ones((2, 2))}, iter([jnp.ones(2)]), jax.tree_util.Partial(jnp.dot, jnp.eye(2))],
    ids=["parameters", "model.parameters()", "a callable tree"],
)
@pytest.mark.parametrize("factory", [oe.ema, oe.nadamw])
def test_parameters_as_the_first_argument_are_named(factory, given):
    with pytest.raises(TypeError, match="looks like a model or its parameters.*tx.init"):
        factory(given)


@pytest.mark.parametrize(
    ("factory", "schedule"),
    [
        (oe.ema, oe.ema_warmup_schedule),
        (oe.nadamw, oe.warmup_cosine_schedule),
        (oe.nadam, optax.cosine_decay_schedule),
    ],
)
def test_a_schedule_that_was_not_called_is_named(factory, schedule):
    with pytest.raises(TypeError, match=rf"Call it first, as in {schedule.__name__}\(...\)"):
        factory(schedule)


@pytest.mark.parametrize(
    "tx",
    [
        oe.ema(),
        oe.nadam(),
        oe.low_memory(oe.nadam()),
        oe.add_decoupled_weight_decay(0.1, 0.1),
        oe.stochastic_rounding(),
        oe.primal_averaging(oe.ema()),
        optax.chain(oe.nadamw(), oe.ema()),
    ],
)
def test_a_swapped_state_and_parameters_are_named(tx):
    params = {"w": jnp.ones(2), "b": jnp.ones(1)}
    with pytest.raises(TypeError, match=r"wrong order. Call tx.update\(updates, state, params\)"):
        tx.update(params, params, tx.init(params))


def test_optax_ema_in_the_place_of_ours_is_named():
    tx = optax.chain(oe.nadam(), optax.ema(0.9))
    for call in (oe.ema_params, lambda state: oe.update_ema(tx, state, 1.0)):
        with pytest.raises(ValueError, match="optax.ema averages the updates.*optax_ema.ema"):
            call(tx.init(1.0))
