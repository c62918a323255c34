"""Finding the checkpoints that a trainer wrote, and putting them in the order of their steps."""

import collections
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from optax_ema._base import checks
from optax_ema._base.messages import some, warn
from optax_ema._checkpoints import models, orbax, rules, steps
from optax_ema._checkpoints.orbax import epath
from optax_ema._checkpoints.rules import Rule
from optax_ema._checkpoints.stored import Location

KINDS = (
    "Pass an Orbax checkpoint, a .safetensors file, a Hugging Face checkpoint with safetensors, or "
    "a folder of those. Pickles, such as .pt and .bin files, are never read."
)


class Checkpoint(NamedTuple):
    path: epath.Path
    step: int | None


class Survey(NamedTuple):
    checkpoints: list[Checkpoint]  # Oldest first.
    passed_over: dict[epath.Path, Rule]


def find(
    checkpoints: Location | Iterable[Location],
    *,
    keep_order: bool = False,
    order_matters: bool = False,
) -> list[Checkpoint]:
    """Those in a folder, or those in a list. It warns of what a user could miss."""
    if not isinstance(checkpoints, str | os.PathLike):
        return _in_list([orbax.existing(x, KINDS) for x in checkpoints], keep_order, order_matters)
    found, passed_over = survey(checkpoints)
    for rule in rules.RULES:
        names = [path.name for path, own in passed_over.items() if own is rule]
        if names and rule.remedy:
            warn(
                f"In {orbax.locate(checkpoints)}, these are passed over, each as {rule.name}: "
                f"{some(names)}. {rule.remedy}"
            )
    return found


def survey(location: Location) -> Survey:
    """The series of checkpoints in a folder. Without one, the location is a checkpoint itself."""
    path = orbax.existing(location, KINDS)
    entries = [] if orbax.is_step(path) else models.entries(path)
    taken_for = {entry: rule for entry in entries if (rule := rules.rule_for(entry))}
    numbered = [entry for entry, rule in taken_for.items() if rule is rules.NUMBERED]
    if numbered and not _is_one_checkpoint(path, numbered):
        found = _series(numbered)
        used = {checkpoint.path for checkpoint in found}
    else:
        found = _as_given([path])
        used = set(filter(models.is_checkpoint, entries))  # models.choose speaks for these.
    return Survey(found, {entry: rule for entry, rule in taken_for.items() if entry not in used})


def at_step(location: Location, step: int | None) -> Checkpoint:
    """The checkpoint at `location` or, in a folder of them, that of `step` or the latest."""
    found = find(location)
    if step is None:
        return found[-1]
    by_step = {checkpoint.step: checkpoint for checkpoint in found}
    return by_step[checked_step(location, step, list(by_step))]


def checked_step(location: Location, step: int, known: Sequence[int | None]) -> int:
    if (number := int(checks.whole("step", step, 0, float("inf")))) not in known:
        raise ValueError(
            f"{location} has no checkpoint of step {number} that can be used. Pass one of {known}."
        )
    return number


def _has_trainers_state(folder: epath.Path) -> bool:
    names = (path.name for path in models.entries(folder))
    return any(name == "trainer_state.json" or name.startswith("random_states_") for name in names)


def _is_one_checkpoint(folder: epath.Path, numbered: list[epath.Path]) -> bool:
    """Whether the numbers in a folder count its models, as in model_1.safetensors, not steps."""
    if any(p.is_dir() and (steps.is_trainers(p) or _has_trainers_state(p)) for p in numbered):
        return False
    if _has_trainers_state(folder):
        return models.is_checkpoint(folder)
    is_stray = len(numbered) == 1 or steps.is_hugging_face(folder)
    return is_stray and bool(models.at_top(folder)) and not any(map(steps.is_trainers, numbered))


def _series(numbered: list[epath.Path]) -> list[Checkpoint]:
    alike = collections.defaultdict(list)
    for path in numbered:
        alike[steps.pattern(path.name)].append(path)
    best = max(map(_likelihood, alike.values()))
    paths, *rivals = (paths for paths in alike.values() if _likelihood(paths) == best)
    numbers = steps.of_series(paths) if len(paths) > 1 else [steps.of_one(paths[0])]
    if rivals or numbers is None or len(set(numbers)) < len(numbers):
        names = [path.name for path in (paths[:1] + rivals[0][:1] if rivals else paths[:2])]
        raise ValueError(
            f"The names in {paths[0].parent}, such as {names}, do not differ in one number alone, "
            "or it is a fraction. So their steps are not clear. Pass a list of the checkpoints, "
            "oldest first."
        )
    return sorted(map(Checkpoint, paths, numbers), key=lambda checkpoint: checkpoint.step or 0)


def _likelihood(series: list[epath.Path]) -> tuple[bool, ...]:
    """A trainer's names beat others, several beat a stray one, and its folders beat files."""
    is_trainers, several = steps.is_trainers(series[0]), len(series) > 1
    in_folders = is_trainers and series[0].is_dir()
    return in_folders or (is_trainers and several), several, in_folders


def _in_list(paths: list[epath.Path], keep_order: bool, order_matters: bool) -> list[Checkpoint]:
    """A shell's glob is put in the order of its steps, and any other list stays as it is."""
    if not paths:
        raise ValueError(f"checkpoints is empty. {KINDS}")
    found, named = _as_given(paths), list(map(_named_after, paths))
    names, stated = [path.name for path in named], list(map(steps.stated, named))
    is_glob = len({path.parent for path in named}) == 1 and names == sorted(set(names))
    if is_glob and None not in stated and not keep_order:
        times = [(step or 0) * steps.unit(path) for step, path in zip(stated, named, strict=True)]
        return [found[index] for index in sorted(range(len(found)), key=times.__getitem__)]
    known = [(c.step, p) for c, p in zip(found, named, strict=True) if c.step is not None]
    times = [step * steps.unit(path) for step, path in known]
    if order_matters and times != sorted(times):
        warn(
            f"The checkpoints are taken as oldest first, but the numbers in their names fall: "
            f"{some(path.name for _, path in known)}. A shell's glob is not in the order of the "
            "steps. If this order is not meant, pass their folder, or list them oldest first."
        )
    return found


def _as_given(paths: list[epath.Path]) -> list[Checkpoint]:
    for path in paths:
        if not rules.is_checkpoint(path):
            raise ValueError(f"{path} is no finished checkpoint. {KINDS}")
    named = list(map(_named_after, paths))
    return list(map(Checkpoint, paths, steps.of_series(named) or map(steps.of_one, named)))


def _named_after(path: epath.Path) -> epath.Path:
    """What has the step in its name: the path itself, or the checkpoint that it is a part of."""
    if steps.is_trainers(path):
        return path
    folders = [path.parent, path.parent.parent]
    if not orbax.is_step(path) and (inside := list(filter(steps.is_hugging_face, folders))):
        return inside[0]
    is_checkpoint = any(
        is_(path.parent) for is_ in (steps.is_trainers, orbax.is_step, models.at_top)
    )
    return path.parent if is_checkpoint and not steps.numbers(path.name) else path
