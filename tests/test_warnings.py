"""Every warning points at the user's line, whatever stands between it and the package."""

import inspect

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optax_ema as oe
from tests.helpers import ROOT

PARAMS = {"w": jnp.ones(2)}
NARROW, CHAIN = optax.chain(oe.ema(state_dtype="bfloat16")), optax.chain(oe.ema())
MODEL = nnx.Linear(1, 1, rngs=nnx.Rngs(0))


def changed_optimizer():
    optimizer = nnx.Optimizer(MODEL, optax.chain(oe.ema(debias=True)), wrt=nnx.Param)
    optimizer.tx = CHAIN
    return optimizer


CALLS = {
    "chain": lambda: CHAIN.update(PARAMS, NARROW.init(PARAMS), PARAMS),
    "jit": lambda: jax.jit(CHAIN.update)(PARAMS, NARROW.init(PARAMS), PARAMS),
    "update_ema": lambda: oe.update_ema(CHAIN, NARROW.init(PARAMS), PARAMS),
    "nadam": lambda: oe.nadam().update(PARAMS, oe.nadam(state_dtype="bfloat16").init(PARAMS)),
    "init": lambda: optax.chain(oe.low_memory(optax.adagrad(0.1))).init(PARAMS),
    "nnx": lambda: nnx.jit(nnx.Optimizer.update)(changed_optimizer(), MODEL, nnx.state(MODEL)),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.usefixtures("standard_promotion")
def test_it_points_at_the_users_line(name):
    with pytest.warns(UserWarning, match="migrate|saves no memory") as caught:
        CALLS[name]()
    line = inspect.getsourcelines(CALLS[name])[1]
    assert {(warning.filename, warning.lineno) for warning in caught} == {(__file__, line)}


def test_there_is_one_way_to_warn():
    warning = [p for p in ROOT.glob("optax_ema/**/*.py") if "warnings.warn" in p.read_text()]
    assert warning == [ROOT / "optax_ema/_common/messages.py"]
