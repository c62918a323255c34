"""The command's arguments."""

import argparse
from typing import Any, NoReturn

_EXAMPLES = {
    "show": "optax-ema show checkpoints",
    "merge": "optax-ema merge checkpoints --last 3 --out best",
    "extract": "optax-ema extract checkpoints --item params --like base-model --out average",
    "rebuild": "optax-ema rebuild checkpoints --sigma-rel 0.075 --out best",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def parse(arguments: list[str] | None) -> dict[str, Any]:
    """The verb under `verb`, and its arguments."""
    return vars(_parser().parse_args(arguments))


def _add_widths(group: argparse._MutuallyExclusiveGroup) -> None:
    group.add_argument("--decay", type=float, help="the decay of a classic average, for each step")
    group.add_argument("--sigma-rel", type=float, help="the width of a power average, to 0.288")


def _add_like(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--like",
        metavar="FOLDER",
        help="a Hugging Face model: --out gets its form or, if the checkpoints have a config "
        "of their own, only the files that they lack",
    )
    group.add_argument(
        "--rename",
        metavar="OLD=NEW",
        action="append",
        type=_renaming,
        help="a part of the names in FOLDER, and its path in the checkpoint; NEW,NEW splits it",
    )
    group.add_argument(
        "--frozen",
        metavar="PATTERN",
        action="append",
        help="tensors of FOLDER that are copied, if the checkpoint lacks them",
    )


def _renaming(text: str) -> tuple[str, list[str]]:
    old, equals, new = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(
            f"{text!r} has no '='. Write OLD=NEW, as in model.h=layers"
        )
    return old, new.split(",")


def _coefficients(text: str) -> str | list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        return text


def _parser() -> _Parser:
    raw = argparse.RawDescriptionHelpFormatter
    parser = _Parser(
        prog="optax-ema",
        description="Averages of a model's weights, from the checkpoints of its training.",
        epilog="examples:\n  " + "\n  ".join(_EXAMPLES.values()),
        formatter_class=raw,
    )
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")

    def verb(name: str, purpose: str, path: str = "path", writes: bool = True) -> _Parser:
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
                "--out", required=True, help="a new .safetensors file, or else a new folder"
            )
            sub.add_argument("--dtype", help="of the weights in --out, such as bfloat16")
            _add_like(sub.add_argument_group("for a Hugging Face folder"))
        return sub

    verb(
        "show",
        "list the steps, items, averages and sizes, and what merge would pass over",
        writes=False,
    )

    merge = verb("merge", "write a weighted mean of checkpoints", "paths")
    merge.add_argument(
        "--item", help="the weights in a checkpoint, such as state/params or unet_ema"
    )
    merge.add_argument("--last", type=int, help="keep only this many of the latest")
    weighting = merge.add_mutually_exclusive_group()
    weighting.add_argument(
        "--coefficients",
        type=_coefficients,
        help="uniform (the default), 1-sqrt, or numbers such as 1,2,3",
    )
    _add_widths(weighting)

    extract = verb("extract", "write the average that a training checkpoint holds")
    extract.add_argument("--step", type=float, help="the checkpoint's number (default: the latest)")
    extract.add_argument("--name", help="which average, if there are several: a key on its path")

    rebuild = verb("rebuild", "write another average, from saved power averages")
    _add_widths(rebuild.add_mutually_exclusive_group(required=True))
    rebuild.add_argument(
        "--step",
        type=float,
        help="a checkpoint's number, or any step among snapshots (default: the last)",
    )
    rebuild.add_argument(
        "--max-error", type=float, default=0.1, help="the worst fit to accept (default: 0.1)"
    )
    for each in (extract, rebuild):
        each.add_argument("--item", help="the live weights, which fill in what is not averaged")
    return parser
