"""After a change of layout alone, an elementwise optimizer goes on as the unbroken run does."""

import collections
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import optax_ema as oe
from tests.helpers import SAVED, gradients, in_a_stack, random_like, step

pytestmark = pytest.mark.extras

RATE = optax.linear_schedule(0.1, 0.01, 10)
NAMES = "adabelief adadelta adagrad adam adamax adamw adan amsgrad lion nadam radam rmsprop yogi"
OPTIMIZERS = [
    *(getattr(optax, name) for name in NAMES.split()),
    functools.partial(optax.sgd, momentum=0.9),
    functools.partial(optax.rmsprop, centered=True, bias_correction=True, momentum=0.5),
    lambda rate: optax.contrib.ademamix(rate),  # The oldest Optax has none.
    oe.nadamw,
    functools.partial(oe.nadam, per_leaf_count=True),
    lambda rate: optax.chain(optax.adam(rate), oe.add_decoupled_weight_decay(0.1, rate)),
]


def by_name(function):
    return lambda params: jax.tree.map_with_path(lambda path, _: function(path[-1].key), params)


AVERAGES = [
    oe.ema(),
    oe.ema(0.9, debias=True, compensated=True),
    oe.ema(0.5, update_every=2, mask=by_name(lambda name: name != "b")),
    oe.power_ema(),
    oe.presets.swa(),
    oe.switch_ema(oe.ema(0.5), every=4),
    oe.primal_averaging(oe.ema(0.5)),
]
WRAPPERS = [
    lambda make: make(RATE),
    lambda make: optax.inject_hyperparams(lambda rate: make(rate))(RATE),
    lambda make: optax.MultiSteps(make(RATE), 2),
    lambda make: optax.apply_if_finite(make(RATE), 2),
    lambda make: optax.masked(make(RATE), by_name(lambda name: name != "table")),
    lambda make: optax.partition(
        {"w": make(RATE), "b": make(0.05), "table": make(RATE)}, by_name(str)
    ),
    lambda make: optax.contrib.sam(make(RATE), make(RATE), reset_state=False),
    lambda make: optax.contrib.schedule_free(make(RATE), RATE),
]
CHAINS = [optax.chain, lambda *txs: optax.named_chain(*zip("za", txs, strict=True))]
Agent = collections.namedtuple("Agent", "policy critic")
# Each holds the states of two runs, and gives them back.
CONTAINERS = [
    (lambda a, b: Agent(a, b), tuple),
    (lambda a, b: [a, b], tuple),
    (lambda a, b: {"z": a, "a": b}, lambda held: (held["z"], held["a"])),
    (lambda a, b: collections.OrderedDict(z=a, a=b), lambda held: tuple(held.values())),
]
LAYOUTS = [
    lambda name, layers: {name: layers},
    lambda name, layers: {name: dict(enumerate(layers))},
    lambda name, layers: {f"{name}_{n}": layer for n, layer in enumerate(layers, 1)},
]


def average_alone(params, state):
    """It follows MultiSteps or sam in some runs, where only its own state can be read."""
    is_average = lambda node: isinstance(node, oe.ParamsEmaState)  # noqa: E731
    (average,) = filter(is_average, jax.tree.leaves(state, is_leaf=is_average))
    return oe.ema_params(average, params)


SEEDS = [  # The last few have this library's optimizers, and every wrapper.
    pytest.param(seed, marks=[pytest.mark.full] * (seed < len(OPTIMIZERS) - len(WRAPPERS)))
    for seed in range(len(OPTIMIZERS))
]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_next_steps_are_those_of_the_unbroken_run(seed, tmp_path):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    wrapper = WRAPPERS[seed % len(WRAPPERS)]
    tx = pick(*CHAINS)(wrapper(OPTIMIZERS[seed % len(OPTIMIZERS)]), pick(*AVERAGES))
    (hold, release), saved, axis = pick(*CONTAINERS), pick(*SAVED.values()), pick(0, 1, -1)
    forms = [pick(*LAYOUTS), lambda name, layers: {name: in_a_stack(layers, axis)}][:: pick(1, -1)]
    rename = pick(None, {"old": "new"}, lambda path: path.replace("old", "new"))
    layers = [{"w": jnp.ones((2, 3)), "b": jnp.ones(3)}] * pick(2, 3)
    model = random_like({"table": jnp.ones(2), "layers": layers}, 0)

    def laid_out(tree, side):
        root = "new" if side or rename is None else "old"
        return {root: {"table": tree["table"]} | forms[side]("blocks", tree["layers"])}

    def carried(tree):
        """The old layout's tree in the new one, by where each element's number goes."""
        numbers, unravel = ravel_pytree(model)
        numbers = unravel(jnp.arange(numbers.size, dtype=numbers.dtype))
        values = ravel_pytree(tree)[0][jnp.argsort(ravel_pytree(laid_out(numbers, 0))[0])]
        return laid_out(unravel(values), 1)

    advance = jax.jit(functools.partial(step, tx))

    def run(side, grads, start=None):
        params, state = start or (laid_out(model, side), tx.init(laid_out(model, side)))
        for grad in grads:
            params, state = advance(params, state, laid_out(grad, side))
        return params, state

    grads, lengths = gradients(model, 9), (3, 6)
    runs = [run(0, grads[:n]) for n in lengths]
    old = saved(tmp_path, {"opt_state": hold(*(state for _, state in runs))})
    fresh = tx.init(laid_out(model, 1))
    states, started, dropped = oe.migrate(
        hold(fresh, fresh), old, rename=rename, stacked={"new/blocks": axis}
    )
    assert started == dropped == ()
    for n, (params, _), state in zip(lengths, runs, release(states), strict=True):
        actual, expected = run(1, grads[n:], (carried(params), state)), run(0, grads)
        for read in (lambda params, _: params, average_alone):
            # XLA may fuse a product and a sum for one shape, and not for another.
            chex.assert_trees_all_close(
                read(*actual), carried(read(*expected)), rtol=1e-5, atol=1e-6
            )
