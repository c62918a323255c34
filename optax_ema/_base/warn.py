"""Messages that name several things, and warnings from any depth of the package."""

import inspect
import traceback
import warnings
from collections.abc import Iterable


def some(names: Iterable[str]) -> str:
    """The first few, for a message."""
    found = list(names)
    return (", ".join(found[:10]) or "none") + f" and {len(found) - 10} more" * (len(found) > 10)


def warn(message: str) -> None:
    """Warns at the line of the user's code that called the package."""
    frames = traceback.walk_stack(inspect.currentframe())
    inside = [frame.f_globals.get("__name__", "").startswith("optax_ema.") for frame, _ in frames]
    warnings.warn(message, stacklevel=[*inside, False].index(False) + 1)
