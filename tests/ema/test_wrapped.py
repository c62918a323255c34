"""`update_ema` and `primal_averaging`, through the wrappers that users write."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ema as oe
from tests.helpers import sgd_with_half, train


def with_update(wrap):
    return lambda tx: optax.GradientTransformationExtraArgs(tx.init, wrap(tx.update))


def logging(update):
    def logged(updates, state, params, **extra_args):
        assert not extra_args
        updates, state = update(updates, state, params)
        assert isinstance(state, oe.ParamsEmaState)
        assert oe.ema_params(state).shape == ()
        return updates, state

    return logged


WRAPPERS = {
    "no extra arguments": lambda tx: optax.GradientTransformation(*tx),
    "dropping": with_update(lambda update: lambda u, s, p, **_: update(u, s, p)),
    "logging": with_update(logging),
    "jitted": with_update(jax.jit),
    "jitted, no extra arguments": lambda tx: optax.GradientTransformation(
        tx.init, jax.jit(lambda u, s, p: tx.update(u, s, p))
    ),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
ZERO, FOUR = jnp.float32(0), jnp.float32(4)


@pytest.mark.versions
@each_wrapper
@pytest.mark.parametrize(
    "average",
    [oe.ema(0.5), oe.switch_ema(oe.ema(0.5), 1), oe.primal_averaging(oe.ema(0.5))],
    ids=["plain", "switch", "primal"],
)
def test_update_ema_moves_toward_the_tree(wrap, average):
    tx = wrap(average)
    state = oe.update_ema(tx, tx.init(ZERO), FOUR)
    assert type(state) is oe.ParamsEmaState
    assert state.ema_params == 2
    assert jax.jit(oe.update_ema, static_argnums=0)(tx, state, FOUR).ema_params == 3


@pytest.mark.versions
def test_update_ema_still_refuses_a_jitted_optimizer():
    tx = WRAPPERS["jitted"](sgd_with_half())
    with pytest.raises(ValueError, match="Pass the EMA alone"):
        oe.update_ema(tx, tx.init(ZERO), FOUR)


@pytest.mark.versions
@each_wrapper
@pytest.mark.parametrize("outside", [False, True])
def test_primal_averaging_steers(wrap, outside):
    average = oe.ema(0.5)
    primal = (
        wrap(oe.primal_averaging(average, 0.5))
        if outside
        else oe.primal_averaging(wrap(average), 0.5)
    )
    params, state = train(primal, ZERO, jnp.array([-1.0, -3.0]))
    # z is -1 and then -4, and the parameter lies halfway between it and the average.
    assert (params, state.ema_params) == (-3.125, -2.25)
    assert type(state) is oe.ParamsEmaState


def test_primal_averaging_over_a_wrapper_that_may_skip_the_step():
    def skipping(update):
        return lambda u, s, p: jax.lax.cond(jnp.isfinite(u), update, lambda *_: (ZERO, s), u, s, p)

    tx = oe.primal_averaging(with_update(skipping)(oe.ema(0.5)), 0.5)
    assert train(tx, ZERO, jnp.array([-1, jnp.nan, -3]))[0] == -3.125


def test_update_ema_shows_a_mask_function_the_tree():
    tx, tree = optax.masked(oe.ema(0.5), oe.weight_decay_mask), {"w": jnp.ones((1, 1)), "b": FOUR}
    state = oe.update_ema(tx, tx.init(optax.tree.zeros_like(tree)), tree)
    assert oe.ema_params(state, tree) == {"w": 0.5, "b": 4}


def test_primal_averaging_twice_is_refused():
    tx = oe.primal_averaging(oe.primal_averaging(oe.ema()))
    with pytest.raises(TypeError, match="Wrap the EMA only once"):
        train(tx, ZERO, [FOUR])
