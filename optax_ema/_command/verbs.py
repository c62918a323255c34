"""What each verb calls, and what it prints."""

import collections
from typing import Any

import jax
import numpy as np

from optax_ema._base.trees import Leaves
from optax_ema._base.types import Name, Params, PyTree
from optax_ema._checkpoints import finding, items, models, orbax, output, stored
from optax_ema._checkpoints.orbax import epath
from optax_ema._convert.by_name import by_name
from optax_ema._ema import ParamsEmaState
from optax_ema._shipping.like import Like
from optax_ema._shipping.weights import Shipment
from optax_ema._state.search import find_all
from optax_ema.posthoc._mixing.extract import average_in, live_weights
from optax_ema.posthoc._mixing.merge import plan
from optax_ema.posthoc._mixing.saving import save, save_like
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
    item: str | None,
    last: int | None,
    coefficients: str | list[float] | None,
    decay: float | None,
    sigma_rel: float | None,
    **where: Any,
) -> None:
    out = _Output(**where, item=item)
    mix, _ = plan(
        paths[0] if len(paths) == 1 else paths, item, last, coefficients, decay, sigma_rel
    )
    out.save(mix)
    print(f"Wrote the mean of {len(mix.sources)} checkpoints to {out.path}.")
    for source, coefficient in zip(mix.sources, mix.coefficients[0], strict=True):
        print(f"{coefficient:.4f}  {source.location}")


def extract(path: str, step: int | None, name: Name, item: str | None, **where: Any) -> None:
    out, checkpoint = _Output(**where), finding.at_step(path, step).path
    mix = average_in(checkpoint, name)
    # Beside a like, a gap that nothing fills is an error of its own.
    is_filled = item is not None or out.shipment is None
    out.save(mix, live_weights(checkpoint, item, mix.latest.leaves) if is_filled else None)
    print(f"Wrote the average in {checkpoint} to {out.path}.")


def rebuild(
    path: str, sigma_rel: float | None, decay: float | None, step: int | None, **where: Any
) -> None:
    out = _Output(**where)
    mix, (error,), step = rebuilding.plan(path, [rebuilding.target(sigma_rel, decay)], step)
    out.save(mix, widened=True)
    print(f"Wrote the average at step {step} to {out.path}. Fit error: {error:.2g}")


class _Output:
    """Where and how a verb writes, which is checked before any work is done."""

    def __init__(
        self,
        out: str,
        like: str | None,
        rename: list[tuple[str, list[str]]] | None,
        frozen: list[str] | None,
        dtype: str | None,
        item: str | None = None,
    ) -> None:
        self.path, self.shipment = output.check(out, is_like=like is not None), None
        if like is not None:
            convert = by_name(None, rename=dict(rename or ()))
            self.shipment = Shipment(self.path, Like(like, item), convert, frozen or (), dtype)
        elif rename or frozen or dtype:
            raise ValueError(
                "--rename, --frozen and --dtype are for a Hugging Face folder. Pass --like."
            )

    def save(self, mix: Mix, params: Params = None, widened: bool = False) -> None:
        from tqdm import tqdm  # Only now, since `show` does without it.

        if self.shipment:
            notes = save_like(mix, self.shipment, params)
        else:
            form = "reading {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
            with tqdm(total=1, disable=None, leave=False, bar_format=form) as bar:
                mix.progress = lambda share: bar.update(share - bar.n) if share < 1 else bar.close()
                notes = save(mix, self.path, params, widened=widened)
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
