"""Stacks inside stacks, as experts are in scanned layers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ema as oe
from tests.helpers import assert_same_bits, cpu_mesh

W = np.arange(2 * 4 * 3 * 5, dtype=np.float32).reshape(2, 4, 3, 5)  # Layer, expert, in, out.
GATE, NESTED = -W[:, :, 0, 0], {"layers": 0, "layers/experts": 1}


def model(layers, experts, axes=(0, 1)):
    """With each of its two stacks whole, or apart."""
    w = np.moveaxis(W, (0, 1), axes)
    of_layers, of_experts = (axis % 4 for axis in axes)

    def layer(w, gate, axis):
        return {
            "gate": gate,
            "experts": {"w": w} if experts else [{"w": x} for x in np.moveaxis(w, axis, 0)],
        }

    if layers:
        return {"layers": layer(w, np.moveaxis(GATE, 0, axes[0]), of_experts)}
    pairs = zip(np.moveaxis(w, of_layers, 0), GATE, strict=True)
    return {"layers": [layer(*pair, of_experts - (of_layers < of_experts)) for pair in pairs]}


def jitted(new, old, **options):
    return jax.jit(lambda *trees: oe.migrate(*trees, **options).opt_state)(new, old)


def eager(new, old, **options):
    state, started, dropped = oe.migrate(new, old, **options)
    assert started == dropped == ()
    return state


@pytest.mark.parametrize("migrate", [eager, jitted])
@pytest.mark.parametrize("axes", [(0, 1), (1, 0), (-1, 1)])
@pytest.mark.parametrize("forms", ["00 11", "01 11", "10 11", "00 01", "00 10", "11 11"])
def test_either_stack_or_both_are_made_and_split(forms, axes, migrate):
    one, other = (model(*map(int, form), axes) for form in forms.split())
    stacked = dict(zip(NESTED, axes, strict=True))
    for new, old in ((one, other), (other, one)):
        assert_same_bits(migrate(jax.tree.map(np.zeros_like, new), old, stacked=stacked), new)


@pytest.mark.usefixtures("on_the_cpu")
def test_moments_go_into_a_stack_that_is_sharded_by_experts():
    tx, apart = optax.adam(0.1, b1=0.5), jax.tree.map(jnp.asarray, model(0, 0))
    whole = jax.device_put(model(1, 1), NamedSharding(cpu_mesh(), P(None, "x")))
    mu = eager(tx.init(whole), tx.update(apart, tx.init(apart))[1], stacked=NESTED)[0].mu
    assert mu["layers"]["experts"]["w"].sharding == whole["layers"]["experts"]["w"].sharding
    np.testing.assert_array_equal(mu["layers"]["experts"]["w"], W / 2)


def test_what_makes_no_nested_stack_is_refused():
    ragged = model(0, 0)
    ragged["layers"][1]["experts"].pop()
    for old, stacked, message in [
        (ragged, NESTED, "The 7 layers of 'layers/experts/w' .* no whole stack"),
        (model(0, 0), NESTED | {"layers/experts": 0}, "another for each stack"),
        (model(0, 0), NESTED | {"layers/experts": 2}, "3 layers along axis 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            oe.migrate(model(1, 1), old, stacked=stacked)
    with pytest.raises(ValueError, match="has 'layers/experts', which is no stack on one side"):
        oe.migrate(model(0, 1), model(1, 0), stacked=NESTED)


def test_none_in_a_dict_drops_a_prefix():
    old, new = {"head": {"w": 1.0}, "w": 2.0}, {"head": {"w": 0.0}, "w": 0.0}
    assert oe.migrate(new, old, rename={"head": None})[0] == {"head": {"w": 0.0}, "w": 2.0}
