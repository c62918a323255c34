import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ema as oe
from tests.helpers import averages, states

T = 1000


def half_cosine(start, end, k):
    return start + (end - start) * math.sin(math.pi / 2 * min(k / T, 1)) ** 2


FORMULAS = {
    "warmup": (oe.ema_warmup_schedule(), lambda k: min(0.9999, 1 - (1 + k) ** (-2 / 3))),
    "slow warmup": (
        oe.ema_warmup_schedule(1.0, 1e4, 0.75),
        lambda k: -math.expm1(-0.75 * math.log1p(k / 1e4)),
    ),
    "bounded warmup": (
        oe.ema_warmup_schedule(0.9, 2.0, 1.0, 0.6),
        lambda k: k and min(0.9, max(0.6, 1 - 1 / (1 + k / 2))),
    ),
    "updates": (oe.ema_num_updates_schedule(0.999), lambda k: min(0.999, (k + 2) / (k + 11))),
    "linear": (oe.ema_linear_schedule(0.996, 1, T), lambda k: 0.996 + 0.004 * min(k / T, 1)),
    "falling": (oe.ema_linear_schedule(0.9, 0, T), lambda k: 0.9 * max(T - k, 0) / T),
    "cosine": (oe.ema_cosine_schedule(0.996, 1, T), lambda k: half_cosine(0.996, 1, k)),
    "half-life": (oe.ema_half_life_schedule(100, 8), lambda k: 0.5**0.08),
    "EDM's ramp": (
        oe.ema_half_life_schedule(lambda k: jnp.minimum(500_000, 0.05 * 512 * k), per_update=512),
        lambda k: k and 0.5 ** (512 / min(500_000, 0.05 * 512 * k)),
    ),
    "from zero": (oe.cosine_weight_decay_schedule(0, 0.4, T), lambda k: half_cosine(0, 0.4, k)),
    "to zero": (oe.warmup_cosine_schedule(0, 1, 0, T), lambda k: half_cosine(0, 1, max(T - k, 0))),
}


@pytest.mark.usefixtures("standard_promotion")  # EDM's ramp multiplies a count by a float.
@pytest.mark.parametrize("name", FORMULAS)
def test_formulas_for_python_and_traced_counts(name, dtype):
    schedule, formula = FORMULAS[name]
    counts = [0, 1, 2, 7, 500, 800, 999, 1000, 1500, 10**6, 2**31 - 1]
    expected = [formula(k) for k in counts]
    rtol = 2e-6 if dtype == np.float32 else 1e-13
    np.testing.assert_allclose([schedule(k) for k in counts], expected, rtol=rtol)
    traced = jax.jit(jax.vmap(schedule))(jnp.array(counts, jnp.int32))
    assert traced.dtype == dtype
    np.testing.assert_allclose(traced, expected, rtol=rtol)


@pytest.mark.parametrize("name", ["warmup", "updates", "linear", "cosine"])
def test_an_average_gets_the_exact_complement(name):
    schedule, formula = FORMULAS[name]
    tx = oe.ema(schedule)
    state = oe.update_ema(tx, tx.init(0.0)._replace(ema_count=jnp.int32(990)), 1.0)
    assert state.ema_params == pytest.approx(1 - formula(990), rel=2e-6)


def test_an_empty_phase():
    assert [oe.warmup_cosine_schedule(0, 1, 0, 4)(k) for k in (0, 2, 4)] == pytest.approx(
        [1, 0.5, 0]
    )
    assert [oe.warmup_cosine_schedule(0, 1, 4, 4)(k) for k in (2, 4, 5)] == [0.5, 1, 0]


@pytest.mark.parametrize("seed", range(6))
def test_a_momentum_rises_to_exactly_one_and_stays(seed):
    rng = np.random.default_rng(seed)
    start, steps = rng.uniform(), rng.integers(1, 5000)
    for factory in (oe.ema_linear_schedule, oe.ema_cosine_schedule):
        values = np.asarray(jax.jit(factory(start, 1.0, steps))(jnp.arange(10_000)))
        assert values[0] == np.float32(start)
        assert np.all(np.diff(values) >= 0)
        assert np.all(values[steps:] == 1)


def test_a_half_life_halves_the_distance():
    assert oe.half_life_decay(1000, per_update=250) == 0.5**0.25
    assert averages(oe.ema(oe.half_life_decay(8)), 1.0, [0] * 8)[-1] == pytest.approx(0.5)


@pytest.mark.parametrize("half_life", [1e6, 1e8, 10**10])
def test_a_long_half_life_keeps_its_digits(half_life):
    for given in (half_life, lambda k: half_life, lambda k: jnp.float32(half_life)):
        moved = averages(oe.ema(oe.ema_half_life_schedule(given)), 0.0, [1])[0]
        assert moved == pytest.approx(-math.expm1(-math.log(2) / half_life), rel=1e-6, abs=0)


def test_a_half_life_in_samples_holds_while_the_batch_grows():
    batches = jnp.array([16, 16, 32, 64, 128, 256])
    decay = oe.ema_half_life_schedule(128, per_update=lambda k: batches[k])
    expected = 0.5 ** (np.cumsum(np.asarray(batches)) / 128)
    np.testing.assert_allclose(averages(oe.ema(decay), 1.0, [0] * 6), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("half_life", "per_update", "expected"),
    [
        (0, 1, 0.1),
        (lambda k: -1, 1, 0.1),
        (0, lambda k: 0, 0.1),
        (math.inf, 1, 1e9),
        (1, lambda k: -1, 1e9),
    ],
)
def test_the_ends_of_a_half_life_copy_or_keep_exactly(half_life, per_update, expected):
    tx = oe.ema(oe.ema_half_life_schedule(half_life, per_update))
    assert averages(tx, 1e9, [0.1])[0] == np.float32(expected)


def test_the_ema_pytorch_preset_copies_during_its_warmup():
    tx = oe.presets.ema_pytorch(update_after_step=2, update_every=1, power=1)
    np.testing.assert_allclose(averages(tx, 0.0, range(1, 7)), [1, 2, 3, 3.5, 4, 4.5], rtol=1e-6)


def test_the_torch_ema_preset_warms_up_below_its_cap():
    history = states(oe.presets.torch_ema(0.9999), 0.0, jnp.ones(3))
    np.testing.assert_allclose(history.ema_params, [0.818182, 0.954545, 0.986014], rtol=1e-6)
    assert history.ema_decay[0] == pytest.approx(2 / 11)


def test_the_swa_preset_averages_checkpoints():
    np.testing.assert_allclose(averages(oe.presets.swa(), 100.0, [1, 2, 6]), [1, 1.5, 3], rtol=1e-6)


@pytest.mark.parametrize(
    ("preset", "flag"), [("diffusers", "use_ema_warmup"), ("timm", "use_warmup")]
)
def test_in_these_presets_the_floor_wins_over_the_cap(preset, flag):
    tx = getattr(oe.presets, preset)(decay=0.25, min_decay=0.75, **{flag: True})
    assert states(tx, 0.0, jnp.ones(9)).ema_decay[-1] == 0.75


@pytest.mark.parametrize("preset", oe.presets.__all__)
def test_presets_forward_their_options(preset):
    factory = getattr(oe.presets, preset)
    required = {"torch_ema": [0.9], "ijepa": [0.9, 9]}.get(preset, [])
    state = factory(*required, mask=[True, False], state_dtype="bfloat16").init([1.0, 1.0])
    assert [leaf.dtype for leaf in jax.tree.leaves(state.ema_params)] == [jnp.bfloat16]
    assert factory(*required, compensated=True).init(1.0).ema_residual == 0


@pytest.mark.parametrize(
    "call",
    [
        "ema_warmup_schedule(max_decay=0.99, inv_gamma=2, power=0.75, min_decay=0.1)",
        "ema_num_updates_schedule(max_decay=0.99)",
        "ema_linear_schedule(init_decay=0.996, end_decay=1.0, total_steps=1000)",
        "ema_cosine_schedule(init_decay=0.996, end_decay=1.0, total_steps=1000)",
        "ema_half_life_schedule(half_life=500.0, per_update=4.0)",
        "cosine_weight_decay_schedule(init_value=0.04, end_value=0.4, total_steps=10)",
        "warmup_cosine_schedule(init_value=0, peak_value=1, warmup_steps=2, total_steps=6, "
        "end_value=0.1)",
    ],
)
def test_a_schedule_shows_its_arguments(call):
    assert repr(eval(f"oe.{call}")) == call
