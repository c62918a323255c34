"""The one way to warn, and the parts that several messages share."""

import inspect
import traceback
import warnings
from collections.abc import Iterable

from optax_ema._base.trees import MIGRATE

# What may stand between a user's line and this package, as `jit` and `optax.chain` do.
_LIBRARIES = {"chex", "contextlib", "equinox", "flax", "jax", "optax", "optax_ema"}


def warn(message: str) -> None:
    """Warns at the user's line. It is only for a result that is right, but may surprise."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    inside = [package in _LIBRARIES for package in packages]
    warnings.warn(message, stacklevel=[*inside, False].index(False) + 1)


def some(names: Iterable[str]) -> str:
    """The first few, for a message."""
    found = list(names)
    return (", ".join(found[:10]) or "none") + f" and {len(found) - 10} more" * (len(found) > 10)


def or_migrate(fault: str) -> str:
    """The message for a state that another transformation has made."""
    return f"{fault} If the run has changed, {MIGRATE}."
