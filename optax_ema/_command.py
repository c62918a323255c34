"""The `optax-ema` command: its arguments, its progress bar and its messages."""

import argparse
import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import NoReturn

_EXAMPLES = {
    "show": "optax-ema show checkpoints",
    "merge": "optax-ema merge checkpoints --item params --last 5 --out mean.safetensors",
    "extract": "optax-ema extract checkpoints --item params --out average.safetensors",
    "rebuild": "optax-ema rebuild checkpoints --sigma-rel 0.075 --out best",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def main(arguments: list[str] | None = None) -> None:
    options = vars(_parser().parse_args(arguments))
    with one_line_messages():
        # Imported late, so that --help is quick and a missing package is one line too.
        from optax_ema.posthoc import _verbs

        verb = getattr(_verbs, options.pop("verb"))
        if "out" not in options:
            verb(**options)
            return
        with _progress_bar() as progress:
            verb(**options, progress=progress)


@contextlib.contextmanager
def one_line_messages() -> Iterator[None]:
    """Each warning is a line on stderr, and so is a bad input, which also ends the program."""
    format_warning, unraisable_hook = warnings.formatwarning, sys.unraisablehook
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"
    # After one array has failed, Orbax's reads of the others report to an event loop that is gone.
    # That can happen until the program ends, so these are restored only after a success.
    sys.unraisablehook = lambda unraisable: None
    logging.disable(logging.ERROR)
    try:
        yield
    except (ModuleNotFoundError, OSError, ValueError) as error:
        sys.exit("error: " + " ".join(str(error).splitlines()))
    warnings.formatwarning, sys.unraisablehook = format_warning, unraisable_hook
    logging.disable(logging.NOTSET)


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[float, int], None]]:
    from tqdm import tqdm

    form = "reading {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(total=1, disable=None, leave=False, bar_format=form) as bar:

        def progress(done: float, total: int) -> None:
            bar.update(done / total - bar.n)
            if done == total:
                bar.close()

        yield progress


def add_widths(group: argparse._MutuallyExclusiveGroup) -> None:
    group.add_argument("--decay", type=float, help="the decay of a classic average, for each step")
    group.add_argument("--sigma-rel", type=float, help="the width of a power average, to 0.288")


def _coefficients(text: str) -> str | list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        return text


def _parser() -> Parser:
    raw = argparse.RawDescriptionHelpFormatter
    parser = Parser(
        prog="optax-ema",
        description="Averages of a model's weights, from the checkpoints of its training.",
        epilog="examples:\n  " + "\n  ".join(_EXAMPLES.values()),
        formatter_class=raw,
    )
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")

    def verb(name: str, purpose: str, path: str = "path", writes: bool = True) -> Parser:
        sub = verbs.add_parser(
            name,
            help=purpose,
            description=purpose,
            epilog=f"example:\n  {_EXAMPLES[name]}",
            formatter_class=raw,
        )
        count = "+" if path == "paths" else None
        sub.add_argument(
            path, nargs=count, metavar="PATH", help="a checkpoint, or a folder of them"
        )
        if writes:
            sub.add_argument(
                "--out", required=True, help="a new .safetensors file, or else a new Orbax folder"
            )
        return sub

    verb("show", "list the steps, items, averages and sizes", writes=False)

    merge = verb("merge", "write a weighted mean of checkpoints", "paths")
    merge.add_argument("--item", help="the weights' path in a checkpoint, such as state/params")
    merge.add_argument("--last", type=int, help="keep only this many of the latest")
    weighting = merge.add_mutually_exclusive_group()
    weighting.add_argument(
        "--coefficients",
        type=_coefficients,
        help="uniform (the default), 1-sqrt, or numbers such as 1,2,3",
    )
    add_widths(weighting)

    extract = verb("extract", "write the average that a training checkpoint holds")
    extract.add_argument("--step", type=float, help="the checkpoint's number (default: the latest)")
    extract.add_argument("--name", help="which average, if there are several: a key on its path")
    extract.add_argument("--item", help="the live weights' path; they fill in what is masked out")

    rebuild = verb("rebuild", "write another average, from saved power averages")
    add_widths(rebuild.add_mutually_exclusive_group(required=True))
    rebuild.add_argument(
        "--step",
        type=float,
        help="a checkpoint's number, or any step among snapshots (default: the last)",
    )
    return parser
