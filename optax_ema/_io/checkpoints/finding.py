"""Finding the checkpoints that a trainer wrote, and putting them in the order of their steps."""

import collections
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from optax_ema._common import checks
from optax_ema._common.messages import short_list
from optax_ema._io.checkpoints import listing, models, orbax, safetensors, steps
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.stored import Location

FORMATS_ADVICE = (
    "Pass an Orbax checkpoint, a .safetensors file, a Hugging Face checkpoint, or a folder of "
    "those. Pickles, such as .pt and .bin files, are never read."
)
_LIST = "Pass a list of the checkpoints, oldest first."


class Checkpoint(NamedTuple):
    entry: DiskEntry
    step: int | None
    named_entry: DiskEntry  # What has the step in its name: the entry itself, or a folder above it.


class Series(NamedTuple):
    checkpoints: list[Checkpoint]  # Oldest first. Some may turn out not to be readable.
    unfinished: list[DiskEntry]


def find_series(folder: DiskEntry) -> Series:
    """The series in a folder. Without one, the folder or file is a checkpoint itself."""
    members = [] if folder.is_orbax else _members(folder)
    if not members:
        return _finished(_as_given([folder]), may_pass=False)
    # Of the entries of one step, such as 5.safetensors and 5.pt, a readable one stands for it.
    spare = [x for x in members if steps.is_temporary(x.name)]
    taken = {tuple(steps.numbers(x.name)) for x in members if x not in spare and is_readable(x)}
    members = [
        x
        for x in members
        if x not in spare and (is_readable(x) or tuple(steps.numbers(x.name)) not in taken)
    ]
    numbers = _steps(members)
    if len(members) > 1 and not steps.of_series([x.name for x in members]):
        raise ValueError(
            f"The names in {folder.path}, such as {short_list(x.name for x in members[:2])}, do not "
            f"differ in one whole number alone, so their steps are not clear. {_LIST}"
        )
    found = sorted(map(Checkpoint, members, numbers, members), key=lambda c: c.step or 0)
    return _finished(found + [Checkpoint(x, None, x) for x in spare], may_pass=True)


def in_list(locations: Iterable[Location], keep_order: bool, order_matters: bool) -> Series:
    """One folder's series is put in order if a glob has sorted it as text. Other lists stay."""
    if not (
        found := _as_given([listing.open_entry(location, FORMATS_ADVICE) for location in locations])
    ):
        raise ValueError(f"checkpoints is empty. {FORMATS_ADVICE}")
    names = [checkpoint.named_entry.name for checkpoint in found]
    if keep_order or len({checkpoint.named_entry.path.parent for checkpoint in found}) > 1:
        return _finished(found, may_pass=not keep_order)
    # In most locales, a shell sorts without regard to case and punctuation.
    is_glob = names in (sorted(names), sorted(names, key=lambda x: re.sub(r"\W|_", "", x.lower())))
    is_series = steps.of_series([name for name in names if not steps.is_temporary(name)])
    has_steps = is_series or all(steps.stated(name) is not None for name in names)
    if has_steps and (is_glob or not order_matters):
        found.sort(key=lambda checkpoint: checkpoint.step or 0)
    elif order_matters and (is_series or is_glob):
        keys = [steps.natural(name) for name in names]
        if any(a[0] == b[0] and a > b for a, b in itertools.pairwise(keys)):
            raise ValueError(
                f"The checkpoints are taken as oldest first, but the numbers in their names fall: "
                f"{short_list(names)}. List them oldest first, or pass a list of coefficients."
            )
    return _finished(found, may_pass=True)


def at_step(folder: DiskEntry, series: Series, step: int | None) -> DiskEntry:
    """The checkpoint of `step`, or else the latest."""
    by_step = {checkpoint.step: checkpoint.entry for checkpoint in series.checkpoints}
    if step is None:
        return series.checkpoints[-1].entry
    return by_step[checked_step(folder, step, list(by_step))]


def latest_in(found: list[Checkpoint]) -> int:
    """A list that is kept in its order may be one folder's series in any order."""
    numbers = steps.of_series([checkpoint.named_entry.name for checkpoint in found])
    is_one_folder = len({checkpoint.named_entry.path.parent for checkpoint in found}) == 1
    return numbers.index(max(numbers)) if numbers and is_one_folder else -1


def counts_saves(found: list[Checkpoint]) -> bool:
    """Whether the numbers in the names may be other than training steps."""
    named, numbers = found[-1].named_entry, {checkpoint.step for checkpoint in found}
    if "step" in (name := named.name.lower()) or "epoch" in name:
        return "step" not in name
    if named.is_orbax or "checkpoint-" in name:
        return False
    # accelerate numbers its saves as checkpoint_0, checkpoint_1 and so on.
    is_accelerates = steps.pattern(named.name) == "checkpoint_#" and _has(named, "random_states_")
    are_neighbours = any(step is not None and step + 1 in numbers for step in numbers)
    return is_accelerates or are_neighbours


def checked_step(folder: DiskEntry, step: int, known: Sequence[int | None]) -> int:
    if (number := int(checks.whole_number("step", step, 0, float("inf")))) not in known:
        raise ValueError(
            f"{folder.path} has no checkpoint of step {number} that can be used. Pass one of "
            f"{known}."
        )
    return number


def is_readable(entry: DiskEntry) -> bool:
    return entry.is_orbax or models.is_model(entry)


def check_readable(entry: DiskEntry) -> None:
    if is_readable(entry):
        return
    if entry.is_denied or any(x.is_denied for x in entry.entries.values()):
        raise ValueError(f"{entry.path} may not be read. Get the permission, or pass a list.")
    if not entry.path.exists():
        raise ValueError(
            f"{entry.path} is a link to {os.readlink(entry.path)}, which is gone. {_LIST}"
        )
    raise ValueError(f"{entry.path} holds no weights that can be read. {FORMATS_ADVICE}")


def is_unfinished(entry: DiskEntry) -> bool:
    if steps.is_temporary(entry.name):
        return True
    if entry.is_orbax:
        return not orbax.is_committed(entry.path, entry.entries)
    # transformers' JITCheckpointCallback keeps this file there while it saves.
    is_empty = entry.is_folder and not entry.entries and not entry.is_denied
    return is_empty or "checkpoint-is-incomplete.txt" in entry.entries


def _finished(found: list[Checkpoint], may_pass: bool) -> Series:
    series, with_state = Series([], []), set()
    for checkpoint in found:
        named = checkpoint.named_entry
        run = named.path.parent, steps.pattern(named.name)
        if has_state := "trainer_state.json" in named.entries:  # The Trainer writes it last.
            with_state.add(run)
        lacks_state = run in with_state and named.entries and not has_state
        if lacks_state or is_unfinished(named) or is_unfinished(checkpoint.entry):
            series.unfinished.append(named)
        else:
            series.checkpoints.append(checkpoint)
    if series.unfinished and not (may_pass and series.checkpoints):
        raise ValueError(
            f"{series.unfinished[-1].path} is empty, or an unfinished save. {FORMATS_ADVICE}"
        )
    return series


def _members(folder: DiskEntry) -> list[DiskEntry]:
    """The entries whose names are those of the folder's series."""
    alike = collections.defaultdict(list)
    for entry in folder.entries.values():
        if steps.numbers(entry.name):
            alike[steps.pattern(entry.name)].append(entry)
    groups = [g for g in alike.values() if any(_is_trainers(x) or x.is_orbax for x in g)]
    if not groups:
        own = _own_parts(folder)
        others = ([x for x in group if x.name not in own] for group in alike.values())
        groups = [group for group in others if any(map(is_readable, group))]
        # A stray, such as mean2.safetensors or t5/, does not make a run of a model's folder.
        strays = {x.name for group in groups for x in group if len(group) == 1}
        is_model = strays and (
            models.has_weights(folder) or models.subfolders(folder).keys() - strays
        )
        groups = [] if is_model and len(strays) == len(groups) else groups
    if len(groups) > 1:
        raise ValueError(
            f"{folder.path} holds several series, such as {short_list(g[0].name for g in groups)}, so "
            f"their steps are not clear. {_LIST}"
        )
    return groups[0] if groups else []


def _is_trainers(entry: DiskEntry) -> bool:
    """A file of such a name counts only as safetensors: `step_5.pt` is often an optimizer's."""
    is_weights = entry.is_folder or safetensors.is_whole(entry.name) or not entry.path.exists()
    return steps.is_trainers(entry.name) and is_weights


def _own_parts(folder: DiskEntry) -> set[str]:
    """The entries whose numbers count the parts of one checkpoint."""
    tops = models.at_top(folder)[:1]
    own = {x.name for x in (*tops, *models.modules(folder))}
    own |= {shard for top in tops for shard in safetensors.weight_map(top).values()}
    # accelerate's model_1.safetensors beside model.safetensors, and a pipeline's text_encoder_2.
    if _has(folder, "random_states_", "trainer_state.json", "model_index.json"):
        own |= {n for n in folder.entries if re.sub(r"_\d+\b", "", n) in folder.entries}
    return own


def _has(folder: DiskEntry, *starts: str) -> bool:
    return any(name.startswith(starts) for name in folder.entries)


def _as_given(entries: list[DiskEntry]) -> list[Checkpoint]:
    """Each with the step in the name of its trainer's folder, or else where the paths differ."""

    def trainers(entry: DiskEntry) -> DiskEntry | None:
        above = (entry, entry.parent, entry.parent.parent)
        return next((x for x in above if steps.is_trainers(x.name)), None)

    named = list(filter(None, map(trainers, entries)))
    if len({x.path for x in named}) < len(entries):
        named = entries
        while len({x.name for x in named}) == 1 and len({x.path for x in named}) > 1:
            named = [x.parent for x in named]
    return list(map(Checkpoint, entries, _steps(named), named))


def _steps(entries: list[DiskEntry]) -> Sequence[int | None]:
    return steps.of_series([x.name for x in entries]) or [
        steps.of_one(x.name, x.is_orbax) for x in entries
    ]
