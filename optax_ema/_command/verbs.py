"""What each verb calls, and what it prints."""

import collections

import jax
import numpy as np

from optax_ema._base.trees import Leaves
from optax_ema._base.types import Name, Params, PyTree
from optax_ema._checkpoints import finding, items, models, orbax, output, stored
from optax_ema._checkpoints.orbax import epath
from optax_ema._ema import ParamsEmaState
from optax_ema._shipping.like import Like
from optax_ema._state.search import find_all
from optax_ema.posthoc._mixing.extract import average_in, live_weights
from optax_ema.posthoc._mixing.merge import plan
from optax_ema.posthoc._mixing.saving import save
from optax_ema.posthoc._mixing.sums import Mix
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


def merge(
    paths: list[str],
    out: str,
    like: str | None,
    item: str | None,
    last: int | None,
    coefficients: str | list[float] | None,
    decay: float | None,
    sigma_rel: float | None,
) -> None:
    place = output.check(out, is_like=like is not None)
    mix, _ = plan(
        paths[0] if len(paths) == 1 else paths, item, last, coefficients, decay, sigma_rel
    )
    _save(mix, place, None if like is None else Like(like, item))
    print(f"Wrote the mean of {len(mix.sources)} checkpoints to {place}.")
    for source, coefficient in zip(mix.sources, mix.coefficients[0], strict=True):
        print(f"{coefficient:.4f}  {source.location}")


def extract(
    path: str, out: str, like: str | None, step: int | None, name: Name, item: str | None
) -> None:
    place, form = output.check(out, is_like=like is not None), None if like is None else Like(like)
    checkpoint = finding.at_step(path, step).path
    mix = average_in(checkpoint, name)
    _save(mix, place, form, live_weights(checkpoint, item, mix.latest.leaves))
    print(f"Wrote the average in {checkpoint} to {place}.")


def rebuild(
    path: str,
    out: str,
    like: str | None,
    sigma_rel: float | None,
    decay: float | None,
    step: int | None,
) -> None:
    place, form = output.check(out, is_like=like is not None), None if like is None else Like(like)
    mix, (error,), step = rebuilding.plan(path, [rebuilding.target(sigma_rel, decay)], step)
    _save(mix, place, form, widened=True)
    print(f"Wrote the average at step {step} to {place}. Fit error: {error:.2g}")


def _save(
    mix: Mix, out: epath.Path, like: Like | None, params: Params = None, widened: bool = False
) -> None:
    from tqdm import tqdm  # Only now, since `show` does without it.

    form = "reading {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(total=1, disable=None, leave=False, bar_format=form) as bar:
        mix.progress = lambda share: bar.update(share - bar.n) if share < 1 else bar.close()
        notes = save(mix, out, like, params, widened=widened)
    for note in notes:
        print(note)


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
