"""The one way to warn, and the parts that several messages share."""

import inspect
import itertools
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


def some(names: Iterable[str], most: int = 10) -> str:
    """The first few, for a message."""
    found = list(names)
    rest = len(found) - most
    return (", ".join(found[:most]) or "none") + f" and {rest} more" * (rest > 0)


def few(names: Iterable[str]) -> str:
    """The same in about a line, for a message that has several lists."""
    found = list(names)
    ends = itertools.accumulate(len(name) + 2 for name in found[:10])
    return some(found, max(sum(end < 80 for end in ends), 1))


def or_migrate(fault: str) -> str:
    """The message for a state that another transformation has made."""
    return f"{fault} If the run has changed, {MIGRATE}."
