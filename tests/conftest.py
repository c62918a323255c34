import logging
import runpy
import sys
import warnings

import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import optax_ema as oe
from optax_ema import _cli
from tests.helpers import ROOT, manage


@pytest.fixture(scope="session")
def trainer_run(tmp_path_factory):
    """A trainer's checkpoints of weights that are 1, 2, 6 and 7, with averages in the state."""
    masked = oe.ema(0.5, mask={"w": True, "b": False})
    tx = optax.named_chain(("half", masked), ("mean", oe.power_ema(12**-0.5)))
    state, saved = tx.init({"w": jnp.zeros(4), "b": 0.0}), {}
    for step, value in zip((10, 20, 30, 40), (1.0, 2.0, 6.0, 7.0), strict=True):
        params = {"w": jnp.full(4, value), "b": jnp.float32(value)}
        state = oe.update_ema(tx, state, params)
        saved[step] = {"params": params, "opt_state": (oe.nadam().init(params), state)}
    save = lambda step: ocp.args.StandardSave(saved[step])  # noqa: E731
    return manage(
        tmp_path_factory.mktemp("run"), save, saved, step_prefix="step", step_format_fixed_length=10
    )


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs it in a folder of its own, and gives its output or, if it fails, its one line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def call(*arguments):
        capsys.readouterr()
        try:
            _cli.main(list(map(str, arguments)))
        except SystemExit as exit:
            if exit.code:
                (line,) = (capsys.readouterr().err or exit.code).splitlines()
                return line
        return capsys.readouterr().out

    yield call
    logging.disable(logging.NOTSET)


@pytest.fixture
def example(capsys, monkeypatch, standard_promotion):
    """Runs a script in this process, and gives what it prints."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run
