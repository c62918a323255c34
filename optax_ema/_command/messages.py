"""What the command writes on stderr: warnings, errors and a progress bar."""

import contextlib
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def one_line_messages() -> Iterator[None]:
    """Each warning is a line on stderr, and so is a bad input, which also ends the program."""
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


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[float, int], None]]:
    from tqdm import tqdm

    form = "reading {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(total=1, disable=None, leave=False, bar_format=form) as bar:

        def progress(done: float, total: int) -> None:
            bar.update(done / total - bar.n)
            if done == total:
                bar.close()

        yield progress
