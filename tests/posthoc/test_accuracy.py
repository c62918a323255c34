"""Rebuilt averages against the same averages tracked directly."""

import functools
import warnings

import jax
import numpy as np
import optax
import pytest

import optax_ema as oe
from optax_ema import posthoc
from tests.helpers import states

T = 3200
TARGETS = [0.03, 0.075, 0.15, 0.25, {"decay": 0.99}, {"decay": oe.ema_warmup_schedule()}]
# (saves, update_every): the most error, over the distance from the oracle to the nearest snapshot.
BOUNDS = {
    (16, 1): [0.06, 0.005, 0.006, 0.15, 0.15, 0.01],
    (64, 1): [0.003, 0.0005, 0.0005, 0.02, 0.005, 0.001],
    # The decays' oracles see every step, and strided snapshots only one in ten.
    (16, 10): [0.06, 0.005, 0.006, 0.15, 0.25, 0.25],
    (64, 10): [0.003, 0.0005, 0.0005, 0.02, 0.25, 0.25],
}


@functools.cache
def walk():
    rng = np.random.default_rng(0)
    start, drift = rng.normal(size=(2, 256))
    moves = 0.3 / np.sqrt(T) * (rng.normal(size=(T, 256)) + drift / np.sqrt(T))
    return start.astype(np.float32), (start + np.cumsum(moves, axis=0)).astype(np.float32)


def tracked(tx):
    return jax.device_get(states(tx, *walk()))


@pytest.fixture(
    params=[pytest.param(key, marks=[pytest.mark.full] * (key != (16, 10))) for key in BOUNDS],
    ids=str,
)
def run(request, tmp_path_factory):
    (saves, every), folder = request.param, tmp_path_factory.mktemp("snapshots")
    tx = optax.chain(oe.power_ema(0.05, update_every=every), oe.power_ema(0.10, update_every=every))
    history, writer = tracked(tx), posthoc.SnapshotWriter(folder, tx.init(walk()[0]))
    steps = np.arange(1, saves + 1) * (T // saves)
    steps[:-1] += 3 * (every > 1)  # Off the stride.
    for step in steps:
        writer.save(jax.tree.map(lambda leaf, step=step: leaf[step - 1], history))
    return folder, np.vstack([state.ema_params[steps - 1] for state in history]), request.param


def error_of(result, oracle, snapshots):
    return np.linalg.norm(result.params - oracle) / np.linalg.norm(snapshots - oracle, axis=1).min()


def test_the_table(run, record_property):
    folder, snapshots, (saves, every) = run
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The fit's error")
        results = posthoc.sweep(folder, TARGETS[:4])
        results += [posthoc.reconstruct(folder, **target) for target in TARGETS[4:]]
    oracles = [oe.power_ema(width, update_every=every) for width in TARGETS[:4]]
    oracles += [oe.ema(**target, debias=True) for target in TARGETS[4:]]
    errors = [
        error_of(result, tracked(tx).ema_params[-1], snapshots)
        for result, tx in zip(results, oracles, strict=True)
    ]
    for column, error in enumerate(errors):
        record_property(f"post-hoc, {saves} saves, stride {every}, target {column}", float(error))
    assert np.all(np.array(errors) <= BOUNDS[saves, every]), errors

    earlier = posthoc.reconstruct(folder, sigma_rel=0.075, step=2000)
    assert earlier.step == 2000
    assert error_of(earlier, tracked(oracles[1]).ema_params[1999], snapshots) < 0.02
