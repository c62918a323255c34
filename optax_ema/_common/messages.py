"""The one way to warn, and the parts that several messages share."""

import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterable

from optax_ema._common.trees import MIGRATE_ADVICE

# What may stand between a user's line and this package, as `jit` and `optax.chain` do.
_LIBRARIES = {"chex", "contextlib", "equinox", "flax", "jax", "optax", "optax_ema"}

OPTAX_EMA_ADVICE = "optax.ema averages the updates. For the weights, use optax_ema.ema."


def warn(message: str) -> None:
    """Warns at the user's line. It is only for a result that is right, but may surprise."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    inside = [package in _LIBRARIES for package in packages]
    warnings.warn(message, stacklevel=[*inside, False].index(False) + 1)


def short_list(names: Iterable[str]) -> str:
    """The first of them, in about a line."""
    found = list(names)
    ends = itertools.accumulate(len(name) + 2 for name in found[:10])
    most = max(sum(end < 80 for end in ends), 1)
    return (", ".join(found[:most]) or "none") + f" and {len(found) - most} more" * (
        len(found) > most
    )


def with_migrate_advice(fault: str) -> str:
    """The message for a state that another transformation has made."""
    return f"{fault} If the run has changed, {MIGRATE_ADVICE}."


def format_call(name: str, **arguments: object) -> str:
    """Returns the text of a call, such as `ema_num_updates_schedule(max_decay=0.99)`."""
    listed = ", ".join(f"{key}={value}" for key, value in arguments.items())
    return f"{name}({listed})"
