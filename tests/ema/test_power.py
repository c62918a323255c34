import numpy as np

from optax_ema._ema.power import exponent


def test_the_exponent_solves_the_papers_equation():
    g = np.array([0, 0.5, 2, 7, 100, 1e4])
    sigma_rel = np.sqrt((g + 1) / ((g + 2) ** 2 * (g + 3)))
    np.testing.assert_allclose(exponent(sigma_rel), g, rtol=1e-10, atol=1e-12)
