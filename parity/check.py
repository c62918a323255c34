"""Runs each transformation on this machine's default device, and compares it with recorded values.

It needs JAX and Optax, and no torch. `record.py` says where each value comes from.
"""

import argparse
import importlib.metadata
import itertools
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))  # The clone's package serves if none is installed.

import optax_ema as oe  # noqa: E402
from optax_ema import presets  # noqa: E402

STEPS, SLOW_STEPS = 1000, 50_000
COMPARED = [0, 1, 2, 3, 5, 10, 20, 50, 110, 200, 500, 999]
_TIME, _ELEMENT = np.ogrid[: STEPS + 1, 1:17]
_WAVES = np.sin(_ELEMENT * (1 + _TIME**2 / 7)) * np.exp(np.sin(_TIME / 50))
# The first weights, and what arrives on each step: a gradient, or a change of the weights.
START, INPUTS = np.float32(_WAVES[0]), np.float32(_WAVES[1:])

FLOAT32 = 3e-6
DIVISION = 198 * 2.0**-23  # The worst error of a reciprocal on a TPU v2 to v5e.
BFLOAT16 = 0.03


class Case(NamedTuple):
    tx: optax.GradientTransformation
    divisions: int = 0  # How many times a division's error can add up in the result.
    oracle: str | None = None  # Whose recorded values it should give, if not its own.

    @property
    def tolerance(self) -> float:
        return FLOAT32 + self.divisions * DIVISION


def float32_cases() -> dict[str, Case]:
    rate = oe.warmup_cosine_schedule(1e-3, 1e-2, 30, STEPS, 1e-3)
    decay = oe.cosine_weight_decay_schedule(0.04, 0.4, STEPS)
    direction = optax.chain(oe.scale_by_nadam(), optax.scale(-2e-3))
    cases = {
        "nadam": Case(oe.nadam(), 2),
        "nadam, per_leaf_count": Case(oe.nadam(per_leaf_count=True), 2, "nadam"),
        "nadam, inject_hyperparams": Case(optax.inject_hyperparams(oe.nadam)(), 2, "nadam"),
        "scale_by_nadam": Case(direction, 2, "nadam"),
        "low_memory, float32": Case(oe.low_memory(oe.nadam(), "float32"), 2, "nadam"),
        "nadam, coupled decay": Case(oe.nadam(weight_decay=0.1), 2),
        "nadamw, schedules": Case(oe.nadamw(rate, weight_decay=decay), 4),
        "add_decoupled_weight_decay": Case(oe.add_decoupled_weight_decay(0.5, 0.5)),
        "cautious decay": Case(oe.add_decoupled_weight_decay(0.5, 0.5, cautious=True)),
        "ema, constant": Case(oe.ema(0.99)),
        "ema, compensated": Case(oe.ema(0.99, compensated=True), 0, "ema, constant"),
        "ema, debias": Case(oe.ema(0.99, debias=True), 2),
        "ema, warmup": Case(oe.ema(), 2),
        "ema, half-life": Case(oe.ema(oe.ema_half_life_schedule(lambda n: 20 * n, 64)), 2),
        "primal_averaging": Case(oe.primal_averaging(oe.ema(0.9))),
        "power_ema": Case(oe.power_ema(0.1), 2),
        "switch_ema": Case(oe.switch_ema(oe.ema(), every=10, keep=0.25), 2),
        "presets.dalle2": Case(presets.dalle2(update_after_step=10), 2),
        "presets.diffusers": Case(presets.diffusers(), 2),
        "presets.ema_pytorch": Case(presets.ema_pytorch(), 2),
        "presets.ijepa": Case(presets.ijepa(0.9, STEPS), 2),
        "presets.swa": Case(presets.swa(), 2),
        "presets.timm": Case(presets.timm(use_warmup=True), 2),
        "presets.torch_ema": Case(presets.torch_ema(0.99), 2),
    }
    if jax.__version_info__ >= (0, 10):
        offloaded = presets.ema_pytorch(offload=True)
        cases["ema, offload"] = Case(offloaded, 2, "presets.ema_pytorch")
    return cases


def history(tx: optax.GradientTransformation) -> np.ndarray:
    """The average, or else the update, at the compared steps. Every step sets out from `START`.

    So no result is the small difference of large ones, and each shows all of its digits.
    """
    params = jnp.asarray(START)
    update, state, seen = jax.jit(tx.update), tx.init(params), []
    for n, arriving in enumerate(INPUTS):
        updates, state = update(arriving, state, params)
        if n in COMPARED:
            is_average = isinstance(state, oe.ParamsEmaState)
            seen.append([updates, oe.ema_params(state)] if is_average else [updates])
    return np.float64(seen)


def rounded_movements() -> dict[str, tuple[float, float]]:
    """The mean movement by steps that are below the spacing, and its formula's."""
    ones = jnp.ones((64, 64), jnp.bfloat16)

    def after(tx: Any, value: float, carries: bool = False, start: jax.Array = ones) -> Any:
        def step(_: int, carry: Any) -> Any:
            updates, state = tx.update(jnp.full_like(start, value), carry[1], carry[0])
            return optax.apply_updates(carry[0], updates) if carries else carry[0], state

        return jax.lax.fori_loop(0, STEPS, step, (start, tx.init(start)))

    moments = after(oe.nadam(b1=0.999, state_dtype="bfloat16"), 1.0)[1]
    average = after(oe.ema(0.999, state_dtype="bfloat16"), 1.0)[1].ema_params
    movements = {
        "nadam, bfloat16 mu": (np.float64(moments.mu).mean(), 1 - 0.999**STEPS),
        "nadam, bfloat16 nu": (np.float64(moments.nu).mean(), 1 - 0.999**STEPS),
        "ema, bfloat16": (np.float64(average).mean() - 1, 1 - 0.999**STEPS),
    }
    rounders = {
        "stochastic_rounding": oe.stochastic_rounding(),
        "ema": oe.ema(),
        "primal_averaging": oe.primal_averaging(oe.ema(0.0), 0.25),  # With no memory, y is z.
        "switch_ema": oe.switch_ema(oe.ema(0.0), every=2),
    }
    for (name, tx), dtype in itertools.product(rounders.items(), ("bfloat16", "float16")):
        weights = after(tx, 2.0**-13, carries=True, start=ones.astype(dtype))[0]
        movements[f"{name}, {dtype} weights"] = np.float64(weights).mean() - 1, STEPS * 2.0**-13
    # One random number serves a whole step, so it takes many steps to average that out.
    slow = oe.ema(0.999999)
    state = jax.lax.fori_loop(
        0, SLOW_STEPS, lambda _, x: oe.update_ema(slow, x, 1.05), slow.init(1.0)
    )
    movements["ema, slow"] = float(state.ema_params) - 1, 0.05 * (1 - 0.999999**SLOW_STEPS)
    adam = optax.scale_by_adam(0.999, 0.999)
    for dtype in ("bfloat16", "int8"):
        narrow = after(oe.low_memory(adam, dtype), -1.0)[1]
        _, mu, nu = oe.migrate(adam.init(jnp.ones(ones.shape)), narrow).opt_state
        movements[f"low_memory, {dtype} mu"] = np.float64(mu).mean(), 0.999**STEPS - 1
        movements[f"low_memory, {dtype} nu"] = np.float64(nu).mean(), 1 - 0.999**STEPS
    return movements


def results() -> dict[str, tuple[float, float]]:
    """Each check's worst relative error, and its tolerance."""
    recorded, rows = json.loads((HERE / "recorded.json").read_text()), {}
    for name, case in float32_cases().items():
        expected = np.array(recorded[case.oracle or name])
        gaps = np.linalg.norm(history(case.tx) - expected, axis=-1)
        rows[name] = np.max(gaps / np.linalg.norm(expected, axis=-1)), case.tolerance
    for name, (actual, expected) in rounded_movements().items():
        rows[name] = abs(actual / expected - 1), BFLOAT16
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", action="store_true", help="fail if JAX runs on the CPU")
    wants_accelerator = parser.parse_args(arguments).accelerator
    device = jnp.zeros(()).device
    print(f"Device: {device.device_kind}, on the {device.platform} back end")
    packages = ("jax", "jaxlib", "optax", "numpy")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages))
    print(f"Python {sys.version.split()[0]}, optax_ema from {Path(oe.__file__).parent}", flush=True)
    if wants_accelerator and device.platform == "cpu":
        sys.exit(
            "An accelerator was asked for, but JAX fell back to the CPU. Check its driver, that "
            "JAX was installed for it, and that JAX_PLATFORMS does not leave it out."
        )

    rows = results()
    missed = [name for name, (error, tolerance) in rows.items() if not error <= tolerance]
    print(f"\n{'':40}{'worst error':>12}{'tolerance':>12}")
    for name, (error, tolerance) in rows.items():
        print(f"{name:40}{error:12.1e}{tolerance:12.1e}  {'MISSED' if name in missed else 'ok'}")
    print(
        f"\nErrors are relative. In float32 the tolerance is {FLOAT32:.0e}, plus {DIVISION:.1e} "
        "for each division on the way,\nwhich is what a TPU's division can be off. For rounding, "
        "it is for the mean movement."
    )
    if missed:
        sys.exit(f"Missed on the {device.platform}: {'; '.join(missed)}")
    print(f"All {len(rows)} checks passed on the {device.platform}.")


if __name__ == "__main__":
    main()
