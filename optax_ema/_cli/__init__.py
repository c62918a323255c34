"""The `optax-ema` command, which is `optax_ema.posthoc` from a shell.

The verb `show` describes a folder. `merge`, `extract` and `rebuild` each plan a result, and hand it
to a `Destination` to compute and write. Each warning is one line on stderr, and so is a bad input.

Terms:
    verb: A subcommand.
    item: The path to the weights inside a checkpoint, such as `state/params`, or the subfolder of
        one model, such as `unet_ema`.
    live weights: The weights that were being trained, as opposed to their EMA.
    snapshot: A saved copy of a power-function EMA, from which `rebuild` computes other EMAs. It is
        in a trainer's checkpoint, or in the *snapshot folder* of a `SnapshotWriter`.

Modules, in reading order:
    __init__: `main`, which runs a verb and turns its errors into one line.
    parser: The arguments of each verb.
    verbs: One function for each verb, which has its name and takes its arguments as keywords.
    destination: `Destination`, which chooses the format of `--out` and writes it.
    describe: What `show` prints.

Types from other folders:
    WeightedMean: A weighted mean of pytrees on disk, which is computed only as it is written. It
        has `sources`, of which one is the `latest`, and a matrix of `coefficients` with a row for
        each result, so just one here. A stored EMA is a mean of one source.
    DiskEntry: A file or a folder, with its `path`, its `name` and its `entries` by name.
    ModelFiles: The safetensors `files` of one model, and their `folder`. If it has `item_keys`,
        `--item` has chosen only some of its tensors. A `ModelFolder` is one opened for export.
    Leaves: A dict of a pytree's leaves by path. `absent` has the paths that are masked out or None.
"""

import contextlib
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Iterator

from optax_ema._cli.parser import parse


def main(arguments: list[str] | None = None) -> None:
    """Runs the command with `arguments`, or else with those of the process."""
    options = parse(arguments)
    verb_name = options.pop("verb")
    with _one_line_messages():
        # Imported late, so that --help is quick, and a missing package is a one-line error too.
        from optax_ema._cli import verbs

        run_verb = getattr(verbs, verb_name)
        run_verb(**options)


@contextlib.contextmanager
def _one_line_messages() -> Iterator[None]:
    """Prints each warning as one line, silences logging, and exits with one line on bad input."""
    original_format_warning = warnings.formatwarning
    original_unraisable_hook = sys.unraisablehook
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"
    sys.unraisablehook = _ignore_all_but_ctrl_c
    logging.disable(logging.ERROR)
    try:
        yield
    except KeyboardInterrupt:
        print("error: interrupted by Ctrl-C", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except (MemoryError, ModuleNotFoundError, OSError, ValueError) as error:
        message = " ".join(str(error).splitlines()) or type(error).__name__
        sys.exit(f"error: {message}")

    # These are restored only after a success. Once one array has failed, Orbax's reads of the
    # others report to an event loop that is gone, and they may do so until the program ends.
    warnings.formatwarning = original_format_warning
    sys.unraisablehook = original_unraisable_hook
    logging.disable(logging.NOTSET)


def _ignore_all_but_ctrl_c(unraisable: "sys.UnraisableHookArgs") -> None:
    """Silences an exception that Python cannot raise, but sends a Ctrl-C again a moment later.

    Python drops a `KeyboardInterrupt` that lands in a callback of the garbage collector, such as
    JAX's. The command would then keep running.
    """
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
