"""The `optax-ema` command. Each warning is one line on stderr, and so is a bad input."""

import contextlib
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Iterator

from optax_ema._cli.parser import parse


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    with _one_line_messages():
        # Imported late, so that --help is quick and a missing package is one line too.
        from optax_ema._cli import verbs

        getattr(verbs, options.pop("verb"))(**options)


@contextlib.contextmanager
def _one_line_messages() -> Iterator[None]:
    format_warning, unraisable_hook = warnings.formatwarning, sys.unraisablehook
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"
    # After one array has failed, Orbax's reads of the others report to an event loop that is gone.
    # That can happen until the program ends, so these are restored only after a success.
    sys.unraisablehook = _keep_only_ctrl_c
    logging.disable(logging.ERROR)
    try:
        yield
    except KeyboardInterrupt:
        print("error: interrupted by Ctrl-C", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except (MemoryError, ModuleNotFoundError, OSError, ValueError) as error:
        sys.exit("error: " + (" ".join(str(error).splitlines()) or type(error).__name__))
    warnings.formatwarning, sys.unraisablehook = format_warning, unraisable_hook
    logging.disable(logging.NOTSET)


def _keep_only_ctrl_c(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops one that lands in a callback of the garbage collector, such as JAX's."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
