"""Reading an EMA into half precision keeps its movement."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from tests.helpers import assert_same_bits, cpu_mesh, started, step, through_flax

each_half = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
VALUES = jnp.asarray(np.random.default_rng(0).normal(size=(8, 16)), jnp.float32)


def wide(x):
    return np.asarray(x).astype(np.float64)


@pytest.mark.long
@pytest.mark.parametrize("decay", [0.999, 0.9999])
def test_a_fine_tune_does_not_round_away(decay):
    base = jnp.asarray(np.random.default_rng(0).normal(0, 0.02, 200_000), jnp.bfloat16)
    tx = optax.chain(oe.nadam(1e-5), oe.ema(decay))

    def advance(_, carry):
        return step(tx, *carry, -jnp.ones_like(base))

    params, state = jax.lax.fori_loop(0, 200, advance, (base, tx.init(base)))
    stored = (wide(oe.ema_params(state)) - wide(base)).sum()
    read = (wide(oe.ema_params(state, params)) - wide(base)).sum()
    assert read / stored == pytest.approx(1, abs=0.02)


@each_half
@pytest.mark.parametrize("fraction", [1 / 16, 0.5, 15 / 16])
def test_equal_elements_rise_with_the_right_odds(dtype, fraction):
    unit, params = float(jnp.finfo(dtype).eps), jnp.ones((200, 200), dtype)
    state = started(oe.ema(), jnp.full(params.shape, 1 + fraction * unit))
    units = (wide(oe.ema_params(state, params)) - 1) / unit
    assert set(units.flat) == {0, 1}
    assert units.mean() == pytest.approx(fraction, abs=0.01)


@each_half
def test_every_value_that_the_dtype_holds_stays(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        values = values[~np.isnan(values)]
    state = oe.ema().init(values.astype(np.float32))._replace(ema_count=jnp.int32(1))
    assert_same_bits(oe.ema_params(state, jnp.zeros_like(values)), values)


@pytest.mark.versions
@pytest.mark.usefixtures("on_the_cpu")
def test_the_bits_are_the_same_in_every_read_and_for_tied_weights():
    state = started(oe.ema(), {"embed": VALUES, "head": VALUES})
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), state.ema_params)
    expected = oe.ema_params(state, params)
    assert_same_bits(expected["head"], expected["embed"])
    assert np.any(expected["head"] != params["head"])
    columns = NamedSharding(cpu_mesh(), P(None, "x"))
    sharded = started(oe.ema(), jax.device_put(state.ema_params, columns))
    for read in (
        jax.jit(oe.ema_params)(state, params),
        oe.ema_params(through_flax(None, state), params),
        oe.ema_params(sharded, jax.device_put(params, columns)),
    ):
        assert_same_bits(read, expected)


def test_writing_and_exporting_round_to_nearest():
    nearest = VALUES.astype(jnp.bfloat16)
    narrow = oe.ema(state_dtype="bfloat16").init({"w": VALUES})
    assert_same_bits(oe.set_ema_params(narrow, {"w": VALUES}, step=1).ema_params["w"], nearest)
    state = started(oe.ema(), {"w": VALUES})
    exported = oe.pytorch.export_ema(state, {"w": np.asarray(nearest)}, convert=dict)
    assert_same_bits(exported["w"], nearest)


@each_half
def test_the_derivative_passes_through(dtype):
    def total(values):
        return oe.ema_params(oe.ema().init(values), values.astype(dtype)).astype(float).sum()

    assert np.all(jax.jit(jax.grad(total))(VALUES) == 1)


def test_small_leaves_of_one_shape_are_rounded_independently():
    unit = 2.0**-7
    values = [jnp.float32(1 + unit * fraction) for fraction in np.linspace(0.2, 0.3, 400)]
    state = oe.ema().init(values)._replace(ema_count=jnp.int32(1))
    read = oe.ema_params(state, [jnp.ones((), jnp.bfloat16)] * len(values))
    assert (wide(jnp.stack(read)).mean() - 1) / unit == pytest.approx(0.25, abs=0.08)
