"""The verb `show`: what a folder holds, and what `merge` would make of it."""

import collections

import jax
import numpy as np

from optax_ema._base.trees import Leaves
from optax_ema._base.types import PyTree
from optax_ema._checkpoints import finding, items, models, orbax, stored
from optax_ema._checkpoints.orbax import epath
from optax_ema._ema import ParamsEmaState
from optax_ema._state.search import find_all
from optax_ema.posthoc._snapshots import folders, rebuilding


def show(path: str) -> None:
    if folders.holds_snapshots(orbax.locate(path)):
        _show_snapshots(path)
        return
    checkpoints, passed_over = finding.survey(path)
    steps = ", ".join(str(c.step) for c in checkpoints if c.step is not None)
    count = f"{len(checkpoints)} checkpoint{'s' * (len(checkpoints) > 1)}"
    print(f"{count}: steps {steps}" if steps else count)
    latest = checkpoints[-1].path
    if latest != orbax.locate(path):
        print(f"merge would take {', '.join(c.path.name for c in checkpoints)}")
    for entry, rule in passed_over.items():
        print(f"passed over, as {rule.name}: {entry.name}")
    if orbax.is_step(latest) or not latest.is_dir():
        _show_tree(latest, items.whole(latest))
    else:
        _show_models(latest)


def _show_models(checkpoint: epath.Path) -> None:
    subfolders = models.subfolders(checkpoint)
    if models.at_top(checkpoint) or len(subfolders) == 1:
        model = models.choose(checkpoint)
        _show_tree(checkpoint, items.whole(checkpoint))
        print(f"merge would read {model.file.relative_to(checkpoint)}")
        for other in (other for other in model.others if not other.is_dir()):
            print(f"passed over, as another model: {other.relative_to(checkpoint)}")
    else:
        print(f"{checkpoint.name} holds several models, so merge needs --item")
    for name in subfolders:
        print(f"item {name}: {_size(items.weights(checkpoint, name))}")


def _show_tree(checkpoint: epath.Path, tree: PyTree) -> None:
    print(f"{checkpoint.name} holds {_size(tree)}")
    for name, item in items.choices(tree):
        print(f"item {name}: {_size(item)}")
    for part in find_all(tree, ParamsEmaState):
        scalars = Leaves({"count": part.scalar("ema_count"), **(part.field("ema_profile") or {})})
        facts = ", ".join(
            f"{key}={np.asarray(x)!s}" for (key, *_), x in stored.read(scalars).items()
        )
        place, size = "/".join(part.path) or "the root", _size(part.field("ema_params"))
        print(f"average at {place} ({facts}): {size}")


def _show_snapshots(directory: str) -> None:
    snapshots = rebuilding.list_snapshots(directory)
    times = collections.defaultdict(list)
    for snapshot in snapshots:
        times[snapshot.average[:2]].append(snapshot.step)
    print(f"{len(snapshots)} snapshots of {_size(list(snapshots[-1].source.leaves.values()))}")
    for (sigma_rel, every), steps in sorted(times.items()):
        print(f"sigma_rel={sigma_rel} update_every={every}: steps {', '.join(map(str, steps))}")


def _size(tree: PyTree) -> str:
    leaves = jax.tree.leaves(tree)
    parameters, size = sum(leaf.size for leaf in leaves), sum(leaf.nbytes for leaf in leaves)
    return f"{parameters:,} parameters in {len(leaves)} arrays, {size / 1e6:,.1f} MB"
