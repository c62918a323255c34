"""Lists a snapshot folder, or rebuilds an average from it as an Orbax checkpoint."""

import argparse

from optax_ema._command import listing, verbs
from optax_ema._command.messages import one_line_messages
from optax_ema._command.parser import Parser, add_widths


def _parse() -> argparse.Namespace:
    parser = Parser(prog="python -m optax_ema.posthoc", description=__doc__)
    parser.add_argument("directory", metavar="DIR", help="the folder of a SnapshotWriter")
    add_widths(parser.add_mutually_exclusive_group())
    parser.add_argument("--step", type=float, help="the step to rebuild (default: the last saved)")
    parser.add_argument("--out", help="a new folder for the Orbax checkpoint")
    args = parser.parse_args()
    has_target = args.sigma_rel is not None or args.decay is not None
    if has_target and not args.out:
        parser.error("Pass --out, a new folder for the rebuilt parameters.")
    if not has_target and (args.out is not None or args.step is not None):
        parser.error("Pass --sigma-rel or --decay, to say which average to rebuild.")
    return args


def _show_progress(done: float, total: int) -> None:
    print(f"reading snapshot {int(done)}/{total}", end="\n" if done == total else "\r", flush=True)


def _main() -> None:
    args = _parse()
    with one_line_messages():
        if args.out:
            verbs.rebuild(
                args.directory,
                args.out,
                None,
                args.sigma_rel,
                args.decay,
                args.step,
                _show_progress,
            )
        else:
            listing.show_snapshots(args.directory)


if __name__ == "__main__":
    _main()
