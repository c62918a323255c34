"""Reading the training step from the name of a checkpoint. Nothing here touches the disk.

The rules:

1. A number in a name is a run of digits, with any decimals and a unit: `500` in `checkpoint-500`,
   `8.5` in `epoch_8.5`, `800k` in `step_800k`. Only plain digits can be a step.
2. The digits of a dtype or of a process's rank are not numbers: `ckpt_500.fp16.safetensors` and
   `step500_rank0.safetensors` each have only the number 500.
3. The pattern of a name has `#` for each number, and no file suffix: `gpt2-500.safetensors` and
   `gpt2-900.pt` both have the pattern `gpt#-#`. The names of one series share a pattern.
4. In a series, the step is the one number that differs: 500 and 900 there, and not 2.
5. A name on its own has its only number as its step. Of several, the step is the last one in an
   Orbax checkpoint (`run2_500`), and otherwise the one after a label (`llama3_step500`).
6. These patterns are known to be a trainer's checkpoints:

       checkpoint-#       the Trainer of transformers, and the training scripts of diffusers
       checkpoint_#       `save_state` of accelerate
       step_#, epoch_#    the scripts of accelerate and transformers that call `save_state`

7. These names mark a save in progress. The mark is no part of the numbers or of the pattern.

       500.orbax-checkpoint-tmp    Orbax, perhaps with more text after it
       tmp-checkpoint-500          transformers 4.36 to 4.39
"""

import re
from collections.abc import Sequence

# Orbax's TMP_DIR_SUFFIX. It is repeated here so that loading a model need not import Orbax.
ORBAX_TEMPORARY_SUFFIX = ".orbax-checkpoint-tmp"

_NUMBER_OR_LOOKALIKE = re.compile(
    r"""
    (?i: fp | bf | (?<![a-z]) (?:int | rank[-_]?) ) \d+   # fp16, int8, rank_0: matched to skip them
    | (?P<number> \d+ (?:\.\d+)? (?:[kKM](?![a-z]))? )    # 500, 8.5, 800k
    """,
    re.VERBOSE,
)
_UNIT_EXPONENTS = {"k": "e3", "K": "e3", "M": "e6"}
_FILE_SUFFIX = re.compile(r"\.(safetensors|bin|pt|pth|ckpt)$")
# `finding.may_count_saves` says which of these number their steps, and which do not.
_TRAINER_PATTERNS = ("checkpoint-#", "checkpoint_#", "step_#", "epoch_#")
_TEMPORARY_MARK = re.compile(rf"^tmp-(?=checkpoint-)|{re.escape(ORBAX_TEMPORARY_SUFFIX)}.*")
# A label, and at most one separator, before a digit. The first of these that matches counts.
_STEP_LABELS = (
    re.compile(r"(?i:step)\D?(?=\d)"),
    re.compile(r"(?i:checkpoint|ckpt)\D?(?=\d)"),
)


def numbers_in(name: str) -> list[str]:
    """Returns the numbers in a name, as text (rules 1 and 2).

    >>> numbers_in("llama3_step800k_rank0.fp16.safetensors")
    ['3', '800k']
    """
    matches = _NUMBER_OR_LOOKALIKE.finditer(_TEMPORARY_MARK.sub("", name))
    return [match["number"] for match in matches if match["number"]]


def pattern_of(name: str) -> str:
    """Returns what the names of one series have in common, whatever their format (rule 3).

    >>> pattern_of("gpt2-500.fp16.safetensors")
    'gpt#-#.fp16'
    """

    def hide_number(match: re.Match[str]) -> str:
        return "#" if match["number"] else match[0]

    final_name = _TEMPORARY_MARK.sub("", name)
    stem = _FILE_SUFFIX.sub("", final_name)
    return _NUMBER_OR_LOOKALIKE.sub(hide_number, stem)


def steps_of_series(names: Sequence[str]) -> list[int] | None:
    """Returns the step of each name, or None unless they are a series of two or more (rule 4).

    In a series, the names share a pattern and differ in exactly one number, which is a different
    whole number in each.

    >>> steps_of_series(["gpt2-900", "gpt2-500"])
    [900, 500]
    >>> steps_of_series(["epoch1_step500", "epoch2_step900"]) is None
    True
    """
    patterns = {pattern_of(name) for name in names}
    if len(patterns) > 1:
        return None

    # The first column holds the first number of each name, and so on.
    rows = [numbers_in(name) for name in names]
    columns = zip(*rows, strict=False)
    varying_columns = [column for column in columns if len(set(column)) > 1]
    if len(varying_columns) != 1:
        return None

    numbers = varying_columns[0]
    if not all(number.isdigit() for number in numbers):
        return None
    steps = [int(number) for number in numbers]
    are_distinct = len(set(steps)) == len(steps)  # Those of step_5 and step_05 are not.
    return steps if are_distinct else None


def step_of_single(name: str, *, is_orbax: bool) -> int | None:
    """Returns the step of a checkpoint that is in no series, or None if it is unclear (rule 5)."""
    numbers = numbers_in(name)
    if len(numbers) == 1:
        return _as_step(numbers[0])
    if numbers and is_orbax:
        return _as_step(numbers[-1])  # Orbax puts the step after any prefix.
    return labelled_step(name)


def labelled_step(name: str) -> int | None:
    """Returns the whole number after "step", or else after "checkpoint" or "ckpt", or None."""
    for label in _STEP_LABELS:
        match = label.search(name)
        if match:
            after_label = name[match.end() :]
            return _as_step(numbers_in(after_label)[0])
    return None


def is_trainer_name(name: str) -> bool:
    """Returns whether a known trainer gives its checkpoints such names (rule 6)."""
    return pattern_of(name) in _TRAINER_PATTERNS


def is_temporary(name: str) -> bool:
    """Returns whether a name marks a save in progress (rule 7)."""
    return bool(_TEMPORARY_MARK.search(name))


def numeric_values(name: str) -> list[float]:
    """Returns the values of the numbers in a name, by which names of one pattern can be compared.

    >>> numeric_values("epoch_8.5_step_800k")
    [8.5, 800000.0]
    """
    values = []
    for number in numbers_in(name):
        unit = number[-1]
        if unit in _UNIT_EXPONENTS:
            values.append(float(number.removesuffix(unit) + _UNIT_EXPONENTS[unit]))
        else:
            values.append(float(number))
    return values


def _as_step(number: str) -> int | None:
    """Returns a number of plain digits as an int, and None for one such as 8.5 or 800k."""
    return int(number) if number.isdigit() else None
