"""The memory of `reconstruct` as snapshots grow in number, and the time of a long run's fit.

It writes 6 GB to a temporary folder. The parameters are one array, which is the worst case.
"""

import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from merge import in_a_new_process

import optax_ema as oe
from optax_ema._ema.power import exponent
from optax_ema._schedules.decay_pair import as_decay_function
from optax_ema.posthoc._snapshots import fitting

SIZE, SAVES = 25_000_000, 32


def write(folder: str) -> None:
    tx = optax.chain(oe.power_ema(0.05), oe.power_ema(0.10))
    state = tx.init(jnp.zeros(SIZE))
    writer = oe.posthoc.SnapshotWriter(folder, state)
    for step in range(SAVES):
        state = oe.update_ema(tx, state, jax.random.normal(jax.random.key(step), (SIZE,)))
        writer.save(state)


def read(folder: str, step: int) -> None:
    oe.posthoc.reconstruct(folder, sigma_rel=0.075, step=step)


def time_fits(steps: int = 10**7, saves: int = 200) -> None:
    times = np.repeat(np.linspace(steps / saves, steps, saves), 2)
    snapshots = fitting.Profiles(np.tile(exponent(np.array([0.05, 0.10])), saves), times)
    for name, fit, target in [
        ("sigma_rel=0.075", fitting.fit_power, exponent(0.075)),
        ("decay=0.99999", fitting.fit_decay, as_decay_function(0.99999)),
        (
            "a warmup schedule",
            fitting.fit_decay,
            as_decay_function(oe.ema_warmup_schedule(0.99999)),
        ),
    ]:
        start = time.perf_counter()
        fit(snapshots, target, steps)
        print(f"Fit of {name}, {saves} saves, {steps:,} steps: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        in_a_new_process(write, folder)
        for step in (SAVES // 8, SAVES):
            seconds, memory = in_a_new_process(read, folder, step)
            print(
                f"{2 * step} snapshots of {SIZE:,} parameters: {seconds:.1f} s, and a peak of "
                f"{memory / (4 * SIZE):.1f} times one snapshot above the idle process"
            )
    time_fits()
