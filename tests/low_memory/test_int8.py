"""The format of 8 bits, against hand arithmetic and its formula in Python's integers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optax_ema._common.storage import Coded, int8
from optax_ema._common.storage import int8_formulas as codes
from optax_ema._common.storage.rounding import round_to_small_float
from tests.helpers import decoded

pytestmark = pytest.mark.versions
SIGNED, UNSIGNED = np.dtype(np.int8), np.dtype(np.uint8)
each_dtype = pytest.mark.parametrize("dtype", [SIGNED, UNSIGNED], ids=str)
EVERY_NOISE = (np.arange(2**12, dtype=np.uint32) << 20)[:, None] + np.uint32(2**19)


def coded(x, dtype, noise=0):
    x = jnp.asarray(x, jnp.float32)
    top = codes.row_scale_of(x, dtype, (x.ndim - 1,))
    return Coded(codes.quantize(x, top, dtype, np.broadcast_to(np.uint32(noise), x.shape)), top)


def over_all_noise(row, dtype):
    return decoded(coded(np.tile(row, (len(EVERY_NOISE), 1)), dtype, EVERY_NOISE))


def test_a_row_by_hand():
    # 1.0 has the exponent 127, and so the level 1016. 1.5 is four eighths above, and 0.25 16 below.
    signed = coded([1.5, -1, 0.25, 0, np.inf], SIGNED)
    assert (signed.codes.tolist(), signed.top.tolist()) == ([127, -123, 107, 0, -128], [1020])
    unsigned = coded([1.4, 1, 1e-20, 0, np.nan, -1], UNSIGNED)
    assert (unsigned.codes.tolist(), unsigned.top.tolist()) == ([253, 250, 1, 0, 255, 255], [1020])
    assert [coded([0], dtype).top.item() for dtype in (SIGNED, UNSIGNED)] == [134, 261]


@each_dtype
@pytest.mark.parametrize("platform", ["cpu", "default"])
def test_codes_follow_the_formula(dtype, platform, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda x, **ways: ways[platform](x))
    rng, last = np.random.default_rng(0), 127 if dtype == SIGNED else 254
    x = np.float32(2 ** (rng.uniform(-15, 0, (50, 40)) + rng.uniform(-90, 120, (50, 1))))
    noise = rng.integers(2**32, size=x.shape, dtype=np.uint32)
    b = np.int64(x.view(np.int32))
    top = -(-b.max(axis=1, keepdims=True) // 2**20)
    sign = rng.choice([-1, 1], x.shape) if dtype == SIGNED else 1
    actual = coded(sign * x, dtype, noise)
    np.testing.assert_array_equal(actual.top, top)
    np.testing.assert_array_equal(actual.codes, sign * (((b + (noise >> 12)) >> 20) - top + last))


@pytest.mark.each_once
@each_dtype
@pytest.mark.parametrize("xp", [np, jnp], ids=["numpy", "jax"])
@pytest.mark.parametrize("noise", [0, 2**32 - 1])
def test_every_code_reads_as_its_number_and_is_stored_again_exactly(dtype, xp, noise):
    every = np.tile(np.arange(256).astype(dtype), (3, 1))
    held = Coded(every, np.int16([[134 if dtype == SIGNED else 261], [1016], [2039]]))
    values = codes.dequantize(*map(xp.asarray, held))
    assert values.dtype == np.float32
    assert isinstance(values, np.ndarray) == (xp is np)
    np.testing.assert_array_equal(values, decoded(held))
    np.testing.assert_array_equal(coded(values, dtype, noise).codes, every)


@each_dtype
def test_rounding_has_no_bias(dtype):
    row = np.float32([1.3, 1.99, 0.01, 1e-4, -0.7 if dtype == SIGNED else 0.7])
    np.testing.assert_allclose(over_all_noise(row, dtype).mean(axis=0), row, rtol=3e-5)


def test_below_the_window_a_signed_value_goes_to_zero_or_one_without_bias():
    least = 1.25 * 2.0**-16  # 126 eighths of an octave below 1.
    values = over_all_noise([1, 0.9 * least, -0.25 * least, 0], SIGNED)[:, 1:] / least
    assert set(np.unique(values)) == {-1, 0, 1}
    np.testing.assert_allclose(values.mean(axis=0), [0.9, -0.25, 0], atol=2.0**-12)


def test_below_the_window_a_denominator_never_goes_to_zero():
    values = over_all_noise([1, 1e-12, 1e-37, 0], UNSIGNED)[:, 1:]
    assert np.all(values == [1.375 * 2.0**-32] * 2 + [0])


@each_dtype
def test_the_largest_floats_stay_finite(dtype):
    assert np.all(over_all_noise([np.finfo(np.float32).max], dtype) == 1.875 * 2.0**127)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *[(shape, None) for shape in [(), (4096,), (63, 63), (4096, 8, 32)]],
        *[(shape, 1) for shape in [(4, 64), (63, 4096), (64, 384), (50_257, 768)]],
        *[(shape, 0) for shape in [(64, 63), (64, 1), (64, 385), (768, 50_257)]],
        ((12, 768, 3072), 2),
        ((12, 768, 16), 1),
    ],
)
def test_the_axis_of_a_row(shape, axis):
    assert int8.row_axis(shape) == axis


def test_a_value_that_is_rounded_once_goes_to_the_nearest():
    x = jnp.array([[-1.9, 1.06, 1.07, np.inf, 1e-9], [0.5, 0.53, 0.535, 0, 0]])
    expected = [[-1.875, 1, 1.125, np.nan, 0], [0.5, 0.5, 0.5625, 0, 0]]
    held = int8.quantize_to_nearest(x, int8.template(x.shape, 1, is_signed=True))
    np.testing.assert_array_equal(decoded(held), expected)
    assert held.top.tolist() == [[1024], [1009]]


def test_float16_is_rounded_without_bias_and_with_a_slope_of_one():
    row = np.float32([1.0003, -1.9999, 1e-8, -2e-5, 0.5, 0])
    x = jnp.tile(row, (len(EVERY_NOISE), 1))
    rounded = round_to_small_float(x, np.float16, EVERY_NOISE)
    assert rounded.dtype == np.float16
    gaps = np.float64(rounded).mean(axis=0) - row
    assert np.all(abs(gaps) <= np.float64(abs(np.spacing(np.float16(row)))) / 2**12)
    slope = jax.grad(lambda x: round_to_small_float(x, np.float16, np.uint32(0)).astype(float))
    assert slope(jnp.float32(0.3)) == 1
    assert round_to_small_float(jnp.float32(np.inf), np.float16, np.uint32(0)) == np.inf
