"""A user's program, which `make check-types` gives to mypy. It is never run.

Each `type: ignore` names an error that mypy must find, since an unused one fails the check.
"""

from typing import assert_type

import optax_ema as oe


def right_calls() -> None:
    assert_type(oe.__version__, str)
    assert_type(oe.ema_window(oe.ema(0.999), steps=100).mean_age, float)
    assert_type(oe.migrate((), ()).started, tuple[str, ...])
    assert_type(oe.posthoc.merge("run", last=3).coefficients, tuple[float, ...])


def misspelt_names() -> None:
    oe.nadamww()  # type: ignore[attr-defined]
    oe.presets.tim()  # type: ignore[attr-defined]
    oe.linen.recompute_stats()  # type: ignore[attr-defined]
    oe.nnx.ema_modell()  # type: ignore[attr-defined]
    oe.posthoc.marge()  # type: ignore[attr-defined]
    oe.pytorch.load_weight()  # type: ignore[attr-defined]


def wrong_arguments() -> None:
    oe.nadamw(lr=1e-3)  # type: ignore[call-arg]
    oe.accumulated_value_and_grad(sum, argnums=0)  # type: ignore[call-arg]
    oe.ema("0.999")  # type: ignore[arg-type]
    oe.presets.swa(every=2)  # type: ignore[call-arg]
    oe.linen.recompute_batch_stats()  # type: ignore[call-arg]
    oe.nnx.ema_model()  # type: ignore[call-arg]
    oe.posthoc.merge("run", last="3")  # type: ignore[arg-type]
    oe.pytorch.load_weights({}, source=3)  # type: ignore[arg-type]
