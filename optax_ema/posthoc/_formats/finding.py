"""Finding the checkpoints that a trainer wrote, and their steps."""

import collections
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from optax_ema._base import checks
from optax_ema.posthoc._formats import orbax, safetensors
from optax_ema.posthoc._formats.orbax import epath
from optax_ema.posthoc._formats.stored import Location

_KINDS = (
    "Pass an Orbax checkpoint, a .safetensors file, a Hugging Face checkpoint with safetensors, or "
    "a folder of those. Pickles, such as .pt and .bin files, are never read."
)


class Checkpoint(NamedTuple):
    path: epath.Path
    step: int | None


def find(checkpoints: Location | Iterable[Location]) -> list[Checkpoint]:
    """Those in a folder by step, or those in a list as given."""
    if isinstance(checkpoints, str | os.PathLike):
        path = _existing(checkpoints)
        return ([] if orbax.is_step(path) else _in_folder(path)) or _listed([path])
    paths = [_existing(location) for location in checkpoints]
    if not paths:
        raise ValueError(f"checkpoints is empty. {_KINDS}")
    return _listed(paths)


def at_step(location: Location, step: int | None) -> Checkpoint:
    """The checkpoint at `location` or, in a folder of them, that of `step` or the latest."""
    found = find(location)
    if step is None:
        return found[-1]
    by_step = {checkpoint.step: checkpoint for checkpoint in found}
    return by_step[checked_step(location, step, list(by_step))]


def checked_step(location: Location, step: int, steps: Sequence[int | None]) -> int:
    if (number := int(checks.whole("step", step, 0, float("inf")))) not in steps:
        raise ValueError(
            f"{location} has no checkpoint of step {number} that can be used. Pass one of {steps}."
        )
    return number


def _existing(location: Location) -> epath.Path:
    path = orbax.locate(location)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. {_KINDS}")
    return path


def _is_checkpoint(path: epath.Path) -> bool:
    if orbax.is_step(path):
        return orbax.is_finished(path)
    return safetensors.weights_in(path) is not None


def _in_folder(folder: epath.Path) -> list[Checkpoint]:
    series = collections.defaultdict(list)
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        hidden = path.name.startswith((".", "tmp-checkpoint-")) or safetensors.is_shard(path)
        if _numbers(path.name) and not hidden and _is_checkpoint(path):
            series[re.sub(r"\d+", "#", path.name)].append(path)
    # A name that no other resembles is a stray one, unless there is nothing else.
    series_of_several = [paths for paths in series.values() if len(paths) > 1]
    if not series:
        return []
    paths, *others = series_of_several or series.values()
    steps = _differing_numbers(paths) if len(paths) > 1 else [_step_in(paths[0])]
    if others or steps is None or len(set(steps)) < len(steps):
        names = [path.name for path in (paths[:1] + others[0][:1] if others else paths[:2])]
        raise ValueError(
            f"The names in {folder}, such as {names}, do not differ in one number alone, so their "
            "steps are not clear. Pass a list of the checkpoints, oldest first."
        )
    return sorted(map(Checkpoint, paths, steps), key=lambda checkpoint: checkpoint.step or 0)


def _listed(paths: list[epath.Path]) -> list[Checkpoint]:
    for path in paths:
        if not _is_checkpoint(path):
            raise ValueError(f"{path} is no finished checkpoint. {_KINDS}")
    # An item of a checkpoint, or its model.safetensors, has the step of its folder.
    numbered = [p.parent if not _numbers(p.name) and _is_checkpoint(p.parent) else p for p in paths]
    steps = _differing_numbers(numbered) or [_step_in(path) for path in numbered]
    return list(map(Checkpoint, paths, steps))


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]


def _differing_numbers(paths: list[epath.Path]) -> list[int | None] | None:
    if len({re.sub(r"\d+", "#", path.name) for path in paths}) > 1:
        return None
    columns = zip(*(_numbers(path.name) for path in paths), strict=True)
    differing = [list[int | None](column) for column in columns if len(set(column)) > 1]
    return differing[0] if len(differing) == 1 else None


def _step_in(path: epath.Path) -> int | None:
    numbers = _numbers(path.name)
    if len(numbers) > 1:
        numbers = [int(digits) for digits in re.findall(r"step\D?(\d+)", path.name)]
    return numbers[0] if len(numbers) == 1 else None
