"""`ema_window`, against each library's formula in float64 and against the transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from optax_ema import presets


def warmup(k, cap=0.9999):
    return np.minimum(1 - (1 + np.maximum(k, 0)) ** (-2 / 3), cap)


def strided(n, every, decays):
    return np.where(n % every == 0, decays, 1)


def power(sigma_rel, every=1):
    g = np.roots([1, 7, 16 - sigma_rel**-2, 12 - sigma_rel**-2]).real.max()  # Karras et al., alg. 2
    return lambda n: strided(n + 1, every, np.maximum(1 - every / (n + 1), 0) ** (g + 1))


# Each average, and its decay on the calls n.
AVERAGES = {
    "default": (oe.ema(), warmup),
    "constant": (oe.ema(0.999), lambda n: 0 * n + 0.999),
    "slow": (oe.ema(0.999999), lambda n: 0 * n + 0.999999),
    "ema_pytorch": (presets.ema_pytorch(), lambda n: strided(n, 10, warmup(n - 100))),
    "dalle2": (
        presets.dalle2(update_after_step=500),
        lambda n: strided(n, 10, np.where(n <= 510, 0, warmup(n - 500))),
    ),
    "torch_ema": (presets.torch_ema(0.9999), lambda n: np.minimum((n + 2) / (n + 11), 0.9999)),
    "diffusers": (
        presets.diffusers(),
        lambda n: np.where(n == 0, 0, np.minimum((1 + n) / (10 + n), 0.9999)),
    ),
    "timm": (presets.timm(), lambda n: np.where(n <= 1, 0, 0.9999)),
    "ijepa": (presets.ijepa(0.996, 200_000), lambda n: 0.996 + 0.004 * n / 200_000),
    "swa": (presets.swa(), lambda n: n / (n + 1)),
    "power 0.05": (oe.power_ema(0.05), power(0.05)),
    "power 0.25, strided": (oe.power_ema(0.25, update_every=7), power(0.25, 7)),
}


def shares_by_hand(decays):
    shares, left = [], 1.0
    for decay in reversed(decays.tolist()):
        shares.append(left * (1 - decay))
        left *= decay
    return np.array([left, *reversed(shares)])


@pytest.mark.parametrize("name", AVERAGES)
def test_it_is_the_formula_in_float64(name):
    average, decay_at = AVERAGES[name]
    steps = 100_000
    expected = shares_by_hand(decay_at(np.arange(steps, dtype=np.float64)))
    shares, mean_age, sigma_rel = oe.ema_window(average, steps)
    assert shares.dtype == np.float64
    assert shares.sum() == pytest.approx(1, abs=1e-12)
    np.testing.assert_allclose(shares, expected, rtol=1e-4, atol=1e-200)
    ages = steps - np.arange(steps + 1)
    assert mean_age == pytest.approx(np.average(ages, weights=expected), rel=1e-5)
    deviation = np.sqrt(np.cov(ages, aweights=expected, ddof=0))
    assert sigma_rel == pytest.approx(deviation / steps, rel=1e-5)


OTHERS = {
    "debiased": oe.ema(0.999, debias=True, update_every=3),
    "never updated": oe.ema(1.0, debias=True),
    "own schedule": oe.ema(lambda n: jnp.where(n % 5 == 0, 0.9, 0.999)),
}


@pytest.mark.parametrize("name", [*AVERAGES, *OTHERS])
def test_it_is_what_the_transformation_does_to_impulses(name):
    average, steps = OTHERS.get(name) or AVERAGES[name][0], 1000
    times = jnp.arange(steps + 1)

    def advance(state, time):  # Element s is 1 after step s, and 0 at all other times.
        return oe.update_ema(average, state, jnp.float32(times == time)), None

    state, _ = jax.lax.scan(advance, average.init(jnp.float32(times == 0)), times[1:])
    shares = oe.ema_window(average, steps).shares
    np.testing.assert_allclose(shares, oe.ema_params(state), rtol=1e-4, atol=1e-12)


def test_a_power_ema_has_the_length_that_it_was_given():
    assert oe.ema_window(oe.power_ema(0.08), 1e4).sigma_rel == pytest.approx(0.08, rel=1e-4)


def test_storage_options_and_wrappers_change_nothing():
    stored = oe.ema(0.5, state_dtype="bfloat16", mask={"w": True})
    for average in (stored, oe.switch_ema(stored, 2), oe.primal_averaging(stored)):
        assert oe.ema_window(average, np.int64(2)).shares.tolist() == [0.25, 0.25, 0.5]


@pytest.mark.parametrize(
    ("average", "steps", "message"),
    [
        (0.999, 10, r"a float, and no transformation.*ema\(0.999\)"),
        (optax.chain(oe.nadam(), oe.ema()), 10, "Pass the EMA alone"),
        (optax.ema(0.9), 10, "optax.ema averages the updates"),
        (oe.ema(), 0, "steps=0 is out of range"),
    ],
)
def test_bad_arguments(average, steps, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oe.ema_window(average, steps)
