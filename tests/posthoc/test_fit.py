"""The coefficients of snapshots, against hand arithmetic."""

import numpy as np
import pytest

from optax_ema.posthoc._snapshots.fitting import Profiles, fit_power


def test_the_coefficients_are_the_best_that_add_up_to_one():
    # The snapshots' profiles on [0, 1] are 1 and 3 s**2, and the target's is 2 s. Along the line
    # between the two, the best share of the second is <2s - 1, 3s**2 - 1> / |3s**2 - 1|**2.
    fit = fit_power(Profiles(g=np.array([0.0, 2.0]), time=np.ones(2)), g=1.0, time=1)
    np.testing.assert_allclose(fit.coefficients, [3 / 8, 5 / 8], rtol=1e-8)
    assert fit.error == pytest.approx(1 / 8)


def test_a_lone_snapshot_counts_in_full_however_poorly_it_fits():
    # Without the constraint it would count <2s, 1> / |2s|**2 = 3/4.
    fit = fit_power(Profiles(g=np.ones(1), time=np.ones(1)), g=0.0, time=1)
    assert fit.coefficients == pytest.approx([1])
