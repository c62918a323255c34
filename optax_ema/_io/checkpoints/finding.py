"""Finding the finished checkpoints of a run, in the order of their steps.

steps.py reads the steps from names, and grouping.py says which entries form a series. The rules
here are these:

1. A folder with a series stands for its members. Any other path is one checkpoint. An Orbax
   checkpoint is never searched for a series.
2. If a step was saved in two formats, as `gpt2-5.safetensors` and `gpt2-5.pt`, the readable one
   stands for it. A step with no readable form stays in the series, so that using it is an error.
3. A listed path may lie inside its checkpoint. The step of the Trainer's
   `checkpoint-500/model.safetensors`, and of Orbax's `500/default`, is in the name of the folder.
   A folder without a trainer's name, such as `500`, counts only if the list has several paths.
4. A list keeps its order, unless it is one folder's series that a glob has sorted as text:
   `checkpoint-*` gives `checkpoint-1000` before `checkpoint-500`. A series is also sorted if the
   result does not depend on the order.
5. An unfinished save is skipped. It is one of these:

       Orbax            `500.orbax-checkpoint-tmp`, or `500` before it is committed
       transformers     `tmp-checkpoint-500`, or a `checkpoint-500` that holds
                        `checkpoint-is-incomplete.txt`, or that lacks the `trainer_state.json`
                        which an earlier checkpoint has
       any trainer      an empty folder

6. Not every number is a step: `epoch_3` counts epochs, and accelerate's `checkpoint_3` counts
   saves.

If the steps are unclear, as for `ckpt_500` beside `ckpt_900_best`, an error asks for a list.
"""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from optax_ema._common import checks
from optax_ema._common.messages import short_list
from optax_ema._io.checkpoints import grouping, listing, models, saves, steps
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.stored import Location

FORMATS_ADVICE = (
    "Pass an Orbax checkpoint, a .safetensors file, a Hugging Face checkpoint, or a folder of "
    "those. Pickles, such as .pt and .bin files, are never read."
)
_LIST_ADVICE = "Pass a list of the checkpoints, oldest first."


class Checkpoint(NamedTuple):
    """One checkpoint of a run.

    Attributes:
        entry: The file or folder to read.
        step: The step, or None if the name shows none.
        named_entry: The entry whose name holds the step: `entry` itself, or a folder above it.
    """

    entry: DiskEntry
    step: int | None
    named_entry: DiskEntry


class Series(NamedTuple):
    """The checkpoints that were found in a folder or in a list.

    Attributes:
        checkpoints: The finished ones, oldest first. Some may turn out not to be readable.
        unfinished: The saves that were skipped.
    """

    checkpoints: list[Checkpoint]
    unfinished: list[DiskEntry]


def find_series(folder: DiskEntry) -> Series:
    """Returns the series in a run's folder. Any other folder or file is a series of one."""
    members = _series_members(folder)
    if not members:
        return _split_off_unfinished(_checkpoints_from([folder]), may_skip=False)

    temporary = [entry for entry in members if steps.is_temporary(entry.name)]
    entries = [entry for entry in members if not steps.is_temporary(entry.name)]
    entries = _drop_unreadable_duplicates(entries)
    names = [entry.name for entry in entries]
    if len(names) > 1 and steps.steps_of_series(names) is None:
        raise ValueError(
            f"The names in {folder.path}, such as {short_list(names[:2])}, do not differ in one "
            f"whole number alone, so their steps are not clear. {_LIST_ADVICE}"
        )

    checkpoints = _sorted_by_step(_with_steps(entries, named_entries=entries))
    checkpoints += [Checkpoint(entry, step=None, named_entry=entry) for entry in temporary]
    return _split_off_unfinished(checkpoints, may_skip=True)


def find_in_list(locations: Iterable[Location], keep_order: bool, order_matters: bool) -> Series:
    """Returns the checkpoints at a list of paths, oldest first (rule 4).

    Args:
        locations: The path of each checkpoint.
        keep_order: Whether each position has a meaning, as with a list of coefficients. Then
            nothing is moved, and an unfinished save is an error.
        order_matters: Whether the caller's result depends on the order, as it does for the last
            few checkpoints. If not, any series may be sorted.
    """
    entries = [listing.open_entry(location, FORMATS_ADVICE) for location in locations]
    if not entries:
        raise ValueError(f"checkpoints is empty. {FORMATS_ADVICE}")
    checkpoints = _checkpoints_from(entries)
    if not keep_order and _are_in_one_folder(checkpoints):
        checkpoints = _put_in_order(checkpoints, order_matters=order_matters)
    return _split_off_unfinished(checkpoints, may_skip=not keep_order)


def at_step(folder: DiskEntry, series: Series, step: int | None) -> DiskEntry:
    """Returns the checkpoint of `step` in the series of `folder`, or the latest if it is None."""
    if step is None:
        return series.checkpoints[-1].entry
    by_step = {checkpoint.step: checkpoint.entry for checkpoint in series.checkpoints}
    return by_step[checked_step(folder, step, list(by_step))]


def checked_step(folder: DiskEntry, step: int, known: Sequence[int | None]) -> int:
    """Returns `step` as an int. Raises an error unless it is a `known` step of `folder`."""
    number = int(checks.whole_number("step", step, 0, float("inf")))
    if number not in known:
        raise ValueError(
            f"{folder.path} has no checkpoint of step {number} that can be used. Pass one of "
            f"{known}."
        )
    return number


def index_of_latest(found: list[Checkpoint]) -> int:
    """Returns the index of the latest checkpoint.

    That is -1, unless they are one folder's series, which `keep_order` may have left in any order.
    """
    numbers = steps.steps_of_series([checkpoint.named_entry.name for checkpoint in found])
    if numbers and _are_in_one_folder(found):
        return numbers.index(max(numbers))
    return -1


def may_count_saves(found: list[Checkpoint]) -> bool:
    """Returns whether the numbers in the names may count saves or epochs, not steps (rule 6)."""
    example = found[-1].named_entry
    name = example.name.lower()
    if "step" in name:
        return False
    if "epoch" in name:
        return True
    if example.is_orbax or "checkpoint-" in name:
        return False

    # accelerate numbers its saves checkpoint_0, checkpoint_1 and so on.
    has_accelerate_name = steps.pattern_of(example.name) == "checkpoint_#"
    if has_accelerate_name and example.has_name_starting_with("random_states_"):
        return True
    # Under any other name, two consecutive numbers suggest a count of saves.
    numbers = {checkpoint.step for checkpoint in found if checkpoint.step is not None}
    return any(number + 1 in numbers for number in numbers)


def is_readable(entry: DiskEntry) -> bool:
    """Returns whether an entry is an Orbax checkpoint, or a model in safetensors."""
    return entry.is_orbax or models.is_model(entry)


def check_readable(entry: DiskEntry) -> None:
    """Raises an error that says why, if an entry is not a readable checkpoint."""
    if is_readable(entry):
        return
    if entry.is_denied or any(child.is_denied for child in entry.entries.values()):
        raise ValueError(f"{entry.path} may not be read. Get the permission, or pass a list.")
    if not entry.path.exists():
        target = os.readlink(entry.path)
        raise ValueError(f"{entry.path} is a link to {target}, which is gone. {_LIST_ADVICE}")
    models.check_no_unreadable_weights(entry)
    raise ValueError(f"{entry.path} holds no weights that can be read. {FORMATS_ADVICE}")


def is_unfinished(entry: DiskEntry) -> bool:
    """Returns whether an entry, seen on its own, is a save that is in progress or was cut short."""
    if not steps.is_temporary(entry.name) and entry.is_orbax:
        from optax_ema._io.checkpoints import orbax  # A run of safetensors needs no Orbax.

        return not orbax.is_committed(entry.path, entry.entries)
    return saves.looks_unfinished(entry)


def _series_members(folder: DiskEntry) -> list[DiskEntry]:
    """Returns the entries of the folder's one series, or [] if it has none (rule 1)."""
    if folder.is_orbax:
        return []
    candidates = grouping.candidate_series(folder)
    if len(candidates) > 1:
        examples = short_list(members[0].name for members in candidates)
        raise ValueError(
            f"{folder.path} holds several series, such as {examples}, so their steps are not "
            f"clear. {_LIST_ADVICE}"
        )
    return candidates[0] if candidates else []


def _drop_unreadable_duplicates(entries: list[DiskEntry]) -> list[DiskEntry]:
    """Drops each unreadable entry whose name has the numbers of a readable one (rule 2)."""

    def numbers_of(entry: DiskEntry) -> tuple[str, ...]:
        return tuple(steps.numbers_in(entry.name))

    readable = {entry for entry in entries if is_readable(entry)}
    covered = {numbers_of(entry) for entry in readable}
    return [entry for entry in entries if entry in readable or numbers_of(entry) not in covered]


def _checkpoints_from(entries: list[DiskEntry]) -> list[Checkpoint]:
    """Returns a checkpoint for each path that the user gave, in the same order."""
    return _with_steps(entries, _named_entries(entries))


def _named_entries(entries: list[DiskEntry]) -> list[DiskEntry]:
    """Returns, for each entry, itself or the folder above it whose name holds its step (rule 3)."""
    enclosing = [saves.enclosing_save(entry) for entry in entries]
    trainer_saves = [save for save in enclosing if save is not None]
    each_has_its_own_save = len({save.path for save in trainer_saves}) == len(entries)
    if each_has_its_own_save:
        return trainer_saves

    # Otherwise go up until the names differ, as from 500/default and 900/default to 500 and 900.
    named_entries = entries
    while _are_namesakes(named_entries):
        named_entries = [entry.parent for entry in named_entries]
    return named_entries


def _are_namesakes(entries: list[DiskEntry]) -> bool:
    """Returns whether the entries all have one name, but not all the same path."""
    names = {entry.name for entry in entries}
    paths = {entry.path for entry in entries}
    return len(names) == 1 and len(paths) > 1


def _with_steps(entries: list[DiskEntry], named_entries: list[DiskEntry]) -> list[Checkpoint]:
    """Returns a checkpoint for each entry, with the step in the name of its named entry."""
    numbers: Sequence[int | None] | None
    numbers = steps.steps_of_series([named.name for named in named_entries])
    if numbers is None:
        numbers = [
            steps.step_of_single(named.name, is_orbax=named.is_orbax) for named in named_entries
        ]
    return [
        Checkpoint(entry, step, named)
        for entry, step, named in zip(entries, numbers, named_entries, strict=True)
    ]


def _sorted_by_step(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    return sorted(checkpoints, key=lambda checkpoint: checkpoint.step or 0)


def _are_in_one_folder(checkpoints: list[Checkpoint]) -> bool:
    folders = {checkpoint.named_entry.path.parent for checkpoint in checkpoints}
    return len(folders) == 1


def _put_in_order(checkpoints: list[Checkpoint], *, order_matters: bool) -> list[Checkpoint]:
    """Returns the listed checkpoints of one folder, sorted by step where that is safe (rule 4).

    names                               the order matters     it does not
    checkpoint-1000, checkpoint-500     sorted: a glob        sorted
    step_900, step_500                  an error              sorted
    step_1M, step_800k                  an error              kept: no clear steps
    best, last                          kept                  kept
    """
    names = [checkpoint.named_entry.name for checkpoint in checkpoints]
    final_names = [name for name in names if not steps.is_temporary(name)]
    is_series = steps.steps_of_series(final_names) is not None
    has_steps = is_series or all(steps.labelled_step(name) is not None for name in names)
    may_be_glob = _is_sorted_as_text(names)

    if has_steps and (may_be_glob or not order_matters):
        return _sorted_by_step(checkpoints)
    # What is left to check is a series in the user's own order, such as step_900, step_500, and a
    # glob of names without clear steps, such as step_1M, step_800k.
    if order_matters and (is_series or may_be_glob):
        _check_numbers_do_not_fall(names)
    return checkpoints


def _is_sorted_as_text(names: list[str]) -> bool:
    """Returns whether names are in the order that Python's `sorted` or a shell's glob gives."""

    def locale_key(name: str) -> str:
        # In most locales, a shell sorts without regard to case and punctuation.
        return re.sub(r"\W|_", "", name.lower())

    return names == sorted(names) or names == sorted(names, key=locale_key)


def _check_numbers_do_not_fall(names: list[str]) -> None:
    """Raises an error if a name is followed by one of the same pattern with lower numbers."""
    for earlier, later in itertools.pairwise(names):
        are_comparable = steps.pattern_of(earlier) == steps.pattern_of(later)
        if are_comparable and steps.numeric_values(earlier) > steps.numeric_values(later):
            raise ValueError(
                "The checkpoints are taken as oldest first, but the numbers in their names fall: "
                f"{short_list(names)}. List them oldest first, or pass a list of coefficients."
            )


def _split_off_unfinished(checkpoints: list[Checkpoint], *, may_skip: bool) -> Series:
    """Separates the finished checkpoints from the unfinished saves (rule 5).

    An unfinished save is an error if `may_skip` is false, or if no checkpoint is finished.
    """
    finished = []
    unfinished = []
    # The Trainer writes trainer_state.json last. So once a checkpoint of a run has had that file,
    # one without it that is later in this list was cut short.
    runs_with_state = set()
    for checkpoint in checkpoints:
        save = checkpoint.named_entry
        run = (save.path.parent, steps.pattern_of(save.name))
        has_state = "trainer_state.json" in save.entries
        if has_state:
            runs_with_state.add(run)
        # A save that lists no entries, such as a file or a forbidden folder, shows nothing.
        lacks_state = run in runs_with_state and bool(save.entries) and not has_state

        if lacks_state or is_unfinished(save) or is_unfinished(checkpoint.entry):
            unfinished.append(save)
        else:
            finished.append(checkpoint)

    if unfinished and (not may_skip or not finished):
        raise ValueError(f"{unfinished[-1].path} is empty, or an unfinished save. {FORMATS_ADVICE}")
    return Series(finished, unfinished)
