"""The package's only way to warn, and the parts that several messages share."""

import inspect
import traceback
import warnings
from collections.abc import Iterable

from optax_ema._common.trees import MIGRATE_ADVICE

# The packages whose frames may lie between a user's line and `warn`, as with `jit` or `chain`.
_LIBRARIES = {"chex", "contextlib", "equinox", "flax", "jax", "optax", "optax_ema"}

_MAX_LISTED_NAMES = 10
_MAX_LIST_WIDTH = 80

OPTAX_EMA_ADVICE = "optax.ema averages the updates. For the weights, use optax_ema.ema."


def warn(message: str) -> None:
    """Issues a warning that points at the user's line, however deep in libraries the call is.

    Use it only for a result that is right but may surprise. Raise an error for anything else.
    """
    stacklevel = 1
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package not in _LIBRARIES:
            break
        stacklevel += 1
    warnings.warn(message, stacklevel=stacklevel)


def short_list(names: Iterable[str]) -> str:
    """Returns the first names, joined by commas to about one line, and a count of the rest.

    It shows at most ten names, and always the first, however long that is.

    Examples:
        >>> short_list(["bias", "kernel"])
        'bias, kernel'
        >>> short_list("abcdefghijkl")
        'a, b, c, d, e, f, g, h, i, j and 2 more'
        >>> short_list([])
        'none'
    """
    names = list(names)
    shown: list[str] = []
    width = 0
    for name in names[:_MAX_LISTED_NAMES]:
        width += len(name) + len(", ")
        if shown and width >= _MAX_LIST_WIDTH:
            break
        shown.append(name)

    text = ", ".join(shown) or "none"
    if len(shown) < len(names):
        text += f" and {len(names) - len(shown)} more"
    return text


def with_migrate_advice(fault: str) -> str:
    """Appends the advice to use `migrate` to a sentence that says how a state does not fit."""
    return f"{fault} If the run has changed, {MIGRATE_ADVICE}."


def format_call(name: str, **arguments: object) -> str:
    """Returns the text of a call to the function `name`, by which a schedule describes itself.

    The values are formatted with `str`, so a string gets no quotes.

    Examples:
        >>> format_call("ema_half_life_schedule", half_life=500, per_update=1)
        'ema_half_life_schedule(half_life=500, per_update=1)'
    """
    listed = ", ".join(f"{key}={value}" for key, value in arguments.items())
    return f"{name}({listed})"
