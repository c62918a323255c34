"""The script behind `make parity`, and its recorded values."""

import json

import jax
import numpy as np
import pytest

import optax_ema as oe
from parity import check, record
from tests.coarse import DIVISION, FUNCTIONS, coarse_arithmetic

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.parametrize("dtype", ["float64"], indirect=True)
def test_the_recorded_values_are_those_of_the_oracles(dtype):
    recorded, live = json.loads((check.HERE / "recorded.json").read_text()), record.values()
    assert recorded.keys() == live.keys()
    for name, values in live.items():
        np.testing.assert_allclose(recorded[name], values, rtol=1e-7, atol=1e-9, err_msg=name)


def test_its_tolerances_allow_for_a_simulated_tpus_division(capsys):
    with coarse_arithmetic(FUNCTIONS | DIVISION):
        assert abs(jax.numpy.divide(1.0, 3.0) * 3 - 1) > 1e-5
        check.main([])
    assert "All 41 checks passed on the cpu." in capsys.readouterr().out


def test_it_fails_on_a_wrong_beta_and_on_nan(monkeypatch):
    cases = {
        "right": check.Case(oe.nadam(), 2, "nadam"),
        "wrong b1": check.Case(oe.nadam(b1=0.901), 2, "nadam"),
        "wrong b2": check.Case(oe.nadam(b2=0.9989), 2, "nadam"),
        "NaN": check.Case(oe.nadam(lambda n: float("nan")), 2, "nadam"),
    }
    monkeypatch.setattr(check, "float32_cases", lambda: cases)
    monkeypatch.setattr(check, "rounded_movements", dict)
    with pytest.raises(SystemExit, match=": wrong b1; wrong b2; NaN$"):
        check.main([])


@pytest.mark.usefixtures("on_the_cpu")
def test_falling_back_to_the_cpu_is_an_error():
    with pytest.raises(SystemExit, match="JAX fell back to the CPU"):
        check.main(["--accelerator"])
