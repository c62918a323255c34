"""The command's arguments. Each reaches its verb's function in `verbs.py` as a keyword."""

import argparse
from typing import Any, NoReturn, TypeAlias

import optax_ema

_EXAMPLES = {
    "show": "optax-ema show checkpoints",
    "merge": "optax-ema merge checkpoints --last 3 --out best",
    "extract": "optax-ema extract checkpoints --item params --like base-model --out average",
    "rebuild": "optax-ema rebuild checkpoints --sigma-rel 0.075 --out best",
}
_PATH_HELP = "a checkpoint, or a folder of them"
_LIVE_ITEM_HELP = "the live weights, which fill in what is not averaged"


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


_Verbs: TypeAlias = "argparse._SubParsersAction[_Parser]"


def parse(arguments: list[str] | None) -> dict[str, Any]:
    """Returns the arguments by name, with the name of the verb under the key "verb"."""
    parser = _Parser(
        prog="optax-ema",
        description="Weight averages of a model, from the checkpoints of its training.",
        epilog="examples:\n  " + "\n  ".join(_EXAMPLES.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {optax_ema.__version__}")
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    _add_show(verbs)
    _add_merge(verbs)
    _add_extract(verbs)
    _add_rebuild(verbs)
    return vars(parser.parse_args(arguments))


def _add_show(verbs: _Verbs) -> None:
    purpose = "list the steps, items, EMAs and sizes, and what merge would skip"
    show = _add_verb(verbs, "show", purpose)
    show.add_argument("path", metavar="PATH", help=_PATH_HELP)


def _add_merge(verbs: _Verbs) -> None:
    merge = _add_verb(verbs, "merge", "write a weighted mean of checkpoints")
    merge.add_argument("paths", nargs="+", metavar="PATH", help=_PATH_HELP)
    _add_output_options(merge)
    merge.add_argument(
        "--item", help="the weights in a checkpoint, such as state/params or unet_ema"
    )
    merge.add_argument("--last", type=int, help="keep only this many of the latest")
    weighting = merge.add_mutually_exclusive_group()
    weighting.add_argument(
        "--coefficients",
        type=_parse_coefficients,
        help="uniform (the default), 1-sqrt, or numbers such as 1,2,3",
    )
    _add_ema_length_options(weighting)


def _add_extract(verbs: _Verbs) -> None:
    extract = _add_verb(verbs, "extract", "write the EMA that a training checkpoint holds")
    extract.add_argument("path", metavar="PATH", help=_PATH_HELP)
    _add_output_options(extract)
    # A step is parsed as a float, so that 1e5 works. One that is not whole is an error later.
    extract.add_argument("--step", type=float, help="the checkpoint's number (default: the latest)")
    extract.add_argument("--name", help="which EMA, if there are several: a key on its path")
    extract.add_argument("--item", help=_LIVE_ITEM_HELP)


def _add_rebuild(verbs: _Verbs) -> None:
    rebuild = _add_verb(verbs, "rebuild", "write another EMA, from saved power-function EMAs")
    rebuild.add_argument("path", metavar="PATH", help=_PATH_HELP)
    _add_output_options(rebuild)
    _add_ema_length_options(rebuild.add_mutually_exclusive_group(required=True))
    rebuild.add_argument(
        "--step",
        type=float,
        help="a checkpoint's number, or any step among snapshots (default: the last)",
    )
    rebuild.add_argument(
        "--max-error", type=float, default=0.1, help="the worst fit to accept (default: 0.1)"
    )
    rebuild.add_argument("--item", help=_LIVE_ITEM_HELP)


def _add_verb(verbs: _Verbs, name: str, purpose: str) -> _Parser:
    """Adds a verb without arguments, whose help ends with its line of `_EXAMPLES`."""
    return verbs.add_parser(
        name,
        help=purpose,
        description=purpose,
        epilog=f"example:\n  {_EXAMPLES[name]}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def _add_output_options(verb: _Parser) -> None:
    """Adds the options of every verb that writes, which are the arguments of `Destination`."""
    verb.add_argument("--out", required=True, help="a new .safetensors file, or else a new folder")
    verb.add_argument("--dtype", help="the dtype of the weights in --out, such as bfloat16")
    hugging_face = verb.add_argument_group("for a Hugging Face folder")
    hugging_face.add_argument(
        "--like",
        metavar="FOLDER",
        help="a Hugging Face model whose tensor names and files --out gets. Checkpoints with a "
        "config keep their own, and get only the files that they lack",
    )
    hugging_face.add_argument(
        "--rename",
        metavar="OLD=NEW",
        action="append",
        type=_parse_rename,
        help="a part of the names in FOLDER and its path in the checkpoint, as fc=head; "
        "qkv=q,k,v splits a fused tensor",
    )
    hugging_face.add_argument(
        "--frozen",
        metavar="PATTERN",
        action="append",
        help="a glob pattern for tensors of FOLDER that are copied, if the checkpoint lacks them",
    )
    hugging_face.add_argument(
        "--tied",
        metavar="ALIAS=NAME",
        action="append",
        type=_parse_tie,
        help="a tensor or a module of FOLDER that the checkpoint lacks, and the one whose new "
        "value it gets",
    )
    hugging_face.add_argument(
        "--lora-scale",
        type=float,
        help="if FOLDER is an adapter, the number by which the trained model multiplies a @ b",
    )


def _add_ema_length_options(group: argparse._MutuallyExclusiveGroup) -> None:
    """Adds the two ways to give the length of an EMA."""
    group.add_argument("--decay", type=float, help="the decay of an EMA, per training step")
    group.add_argument(
        "--sigma-rel", type=float, help="the length of a power-function EMA, up to 0.288"
    )


def _parse_rename(text: str) -> tuple[str, list[str]]:
    """Parses "qkv=q,k,v" as ("qkv", ["q", "k", "v"])."""
    if "=" not in text:
        raise argparse.ArgumentTypeError(
            f"{text!r} has no '='. Write OLD=NEW, as in model.h=layers"
        )
    old, new = text.split("=", maxsplit=1)
    return old, new.split(",")


def _parse_tie(text: str) -> tuple[str, str]:
    """Parses "head.weight=embed.weight" as a pair of names."""
    alias, _, name = text.partition("=")
    if not name:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not two names. Write ALIAS=NAME, as in head.weight=embed.weight"
        )
    return alias, name


def _parse_coefficients(text: str) -> str | list[float]:
    """Parses "1,2,3" as numbers. Other text is returned as a name, which the merge checks."""
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        return text
