"""Lists a snapshot folder, or rebuilds an average from it as an Orbax checkpoint."""

import argparse
import collections
import sys
import warnings
from typing import NoReturn

import jax
import numpy as np

from optax_ema._trees import is_masked
from optax_ema.posthoc import _folder, _rebuild


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def _parse() -> argparse.Namespace:
    parser = _Parser(prog="python -m optax_ema.posthoc", description=__doc__)
    parser.add_argument("directory", metavar="DIR", help="the folder of a SnapshotWriter")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--sigma-rel", type=float, help="the width of a power average, to 0.288")
    kind.add_argument("--decay", type=float, help="the decay of a classic average")
    parser.add_argument("--step", type=float, help="the step to rebuild (default: the last saved)")
    parser.add_argument("--out", help="a new folder for the Orbax checkpoint")
    args = parser.parse_args()
    has_target = args.sigma_rel is not None or args.decay is not None
    if has_target and not args.out:
        parser.error("Pass --out, a new folder for the rebuilt parameters.")
    if not has_target and (args.out is not None or args.step is not None):
        parser.error("Pass --sigma-rel or --decay, to say which average to rebuild.")
    return args


def _list(directory: str) -> None:
    snapshots = _folder.list_snapshots(directory)
    times = collections.defaultdict(list)
    for snapshot in snapshots:
        times[snapshot.average[:2]].append(snapshot.average.time)
    sizes = [np.prod(e["shape"], dtype=int) for e in snapshots[-1].entries if "shape" in e]
    print(f"{len(snapshots)} snapshots of {sum(sizes):,} parameters in {len(sizes)} arrays")
    for (sigma_rel, every), steps in sorted(times.items()):
        print(f"sigma_rel={sigma_rel} update_every={every}: steps {', '.join(map(str, steps))}")


def _show_progress(done: int, total: int) -> None:
    print(f"reading snapshot {done}/{total}", end="\n" if done == total else "\r", flush=True)


def _write(args: argparse.Namespace) -> None:
    out = _folder.locate(args.out)
    if out.exists():
        raise FileExistsError(f"{out} already exists. Pass a new folder as --out.")
    target = _rebuild.target(args.sigma_rel, args.decay)
    (result,), _ = _rebuild.rebuild(args.directory, [target], args.step, _show_progress)

    leaves, structure = jax.tree.flatten(result.params, is_leaf=is_masked)
    kept = [None if is_masked(leaf) or leaf.size == 0 else leaf for leaf in leaves]
    params = jax.tree.unflatten(structure, kept)
    # Orbax wants a container, which a lone array or the vector of optax.flatten is not.
    _folder.write_params(out, params if isinstance(params, dict | list) else {"params": params})
    print(f"Wrote the average at step {result.step} to {out}. Fit error: {result.error:.2g}")
    if absent := sum(leaf is None for leaf in kept):
        print(f"Masked-out or empty leaves, written as None: {absent}")


def _main() -> None:
    args = _parse()
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"
    # After one array has failed, Orbax's reads of the others report to an event loop that is gone.
    sys.unraisablehook = lambda unraisable: None
    try:
        _write(args) if args.out else _list(args.directory)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    _main()
