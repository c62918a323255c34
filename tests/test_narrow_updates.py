"""A term that is added to a bfloat16 update is not lost, however small."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ema as oe
from tests.helpers import step

pytestmark = pytest.mark.usefixtures("standard_promotion")

RATE = 1e-3
DECAYING = {
    "after Lion": [optax.lion(RATE, weight_decay=0), oe.add_decoupled_weight_decay(0.1, RATE)],
    "in two halves": [
        optax.lion(RATE, weight_decay=0),
        *[oe.add_decoupled_weight_decay(0.05, RATE)] * 2,
    ],
    "nadamw": [oe.nadamw(RATE, b1=0, b2=0, weight_decay=0.1)],  # Its direction is the sign.
}


def mean_of(array):
    return np.float64(array).mean()


def full(value):
    return jnp.full(2**14, value, jnp.bfloat16)


@pytest.mark.long
@pytest.mark.parametrize("name", DECAYING)
def test_weights_decay_under_steps_that_are_500_times_larger(name):
    tx, start = optax.chain(*DECAYING[name], oe.stochastic_rounding()), full(0.02)
    advance = lambda n, carry: step(tx, *carry, full(1 - 2 * (n % 2)))  # noqa: E731
    end = jax.lax.fori_loop(0, 2000, advance, (start, tx.init(start)))[0]
    assert mean_of(end) / mean_of(start) == pytest.approx((1 - 1e-4) ** 2000, rel=0.01)


# Each adds 2**-10 to an update of 1, or of 1/2 once scaled, where a bfloat16 has no such digit.
@pytest.mark.parametrize(
    ("tx", "param", "average", "expected"),
    [
        (oe.add_decoupled_weight_decay(2**-10, 1.0, cautious=True), -1, None, 1),
        (oe.primal_averaging(oe.ema(1 - 2**-9), 0.5), 0, 0, 0.5),
        (oe.switch_ema(oe.ema(1.0), every=1, keep=0.5), 0, 2**-9, 0.5),
    ],
    ids=["cautious", "primal", "switch"],
)
def test_the_sum_is_right_on_average(tx, param, average, expected):
    state = tx.init(full(param if average is None else average))
    updates = tx.update(full(1), state._replace(**{state._fields[0]: jnp.int32(1)}), full(param))[0]
    assert updates.dtype == jnp.bfloat16
    assert mean_of(updates) - expected == pytest.approx(2**-10, rel=0.1)


def test_a_switch_keeps_its_share_of_an_update_that_is_too_small_for_the_weight():
    tx = oe.switch_ema(oe.ema(1.0), every=1, keep=0.75)
    state = tx.init(full(1))._replace(ema_count=jnp.int32(1))
    updates = tx.update(full(2**-10), state, full(1))[0]
    assert set(updates.tolist()) == {0, 2**-7}
    assert mean_of(updates) == pytest.approx(0.75 * 2**-10, rel=0.1)
