"""Against values recorded from dalle2-pytorch, diffusers, timm and a JEPA-style recipe."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ema as oe
from tests.helpers import recorded


def rows(file, *names):
    return [(name, row) for name in names for row in recorded(file, name)]


def assert_close(actual, expected, dtype):
    np.testing.assert_allclose(actual, expected, rtol=2e-6 if dtype == np.float32 else 1e-13)


@pytest.mark.parametrize(("name", "row"), rows("ema_decays.json", "dalle2", "diffusers", "timm"))
def test_decays(name, row, dtype):
    tx = getattr(oe.presets, name)(**row["arguments"])

    def decay(count):  # What is left of an average of 1 after a weight of 0.
        return oe.update_ema(tx, tx.init(1.0)._replace(ema_count=count), 0.0).ema_params

    expected = np.array(row["decay"])
    actual = jax.lax.map(decay, row["first_call"] + jnp.arange(len(expected), dtype=jnp.int32))
    assert_close(actual, expected, dtype)
    np.testing.assert_array_equal(actual == 1, expected == 1)


@pytest.mark.versions
@pytest.mark.parametrize(
    ("name", "row"),
    rows("schedules.json", "warmup_cosine_schedule", "cosine_weight_decay_schedule"),
)
def test_schedules(name, row, dtype):
    schedule = getattr(oe, name)(**row["arguments"])
    assert_close([schedule(k) for k in range(len(row["value"]))], row["value"], dtype)
