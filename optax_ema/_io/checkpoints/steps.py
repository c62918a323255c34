"""What the names of checkpoints say about their steps."""

import re
from collections.abc import Sequence

from optax_ema._io.checkpoints.orbax import ocp

# The digits of a dtype or of a rank are no step, so they match outside the group.
_NUMBER = re.compile(
    r"(?i:fp|bf|(?<![a-z])(?:int|rank[-_]?))\d+|(\d+(?:\.\d+)?(?:[kKM](?![a-z]))?)"
)
_UNITS = {"k": "e3", "K": "e3", "M": "e6"}
# checkpoint-N is of transformers' Trainer and of diffusers' scripts, checkpoint_N of accelerate's
# save_state, and step_N and epoch_N of the scripts of accelerate and transformers that use it.
_TRAINERS = re.compile(r"(checkpoint[-_]|step_|epoch_)#")
# Until a save is whole, Orbax adds this suffix, and transformers 4.36 to 4.39 added this prefix.
_TEMPORARY = re.compile(rf"^tmp-(?=checkpoint-)|{re.escape(ocp.path.step.TMP_DIR_SUFFIX)}.*")
_FORMAT = re.compile(r"\.(safetensors|bin|pt|pth|ckpt)$")


def is_temporary(name: str) -> bool:
    return bool(_TEMPORARY.search(name))


def numbers(name: str) -> list[str]:
    return [digits for digits in _NUMBER.findall(_TEMPORARY.sub("", name)) if digits]


def pattern(name: str) -> str:
    """What the names of one series have in common, whatever their format."""
    stem = _FORMAT.sub("", _TEMPORARY.sub("", name))
    return _NUMBER.sub(lambda match: "#" if match[1] else match[0], stem)


def is_trainers(name: str) -> bool:
    return bool(_TRAINERS.fullmatch(pattern(name)))


def natural(name: str) -> tuple[str, list[float]]:
    """A key that sorts by the values of the numbers."""
    return pattern(name), [float(x[:-1] + _UNITS.get(x[-1], x[-1])) for x in numbers(name)]


def stated(name: str) -> int | None:
    """The whole number that the name calls a step, as `checkpoint-5` and `ckpt5` do."""
    for label in ("step", "checkpoint|ckpt"):
        if match := re.search(rf"(?i:{label})\D?(?=\d)", name):
            return _whole(numbers(name[match.end() :])[0])
    return None


def of_series(names: Sequence[str]) -> list[int] | None:
    """The one whole number in which all the names differ."""
    if len(set(map(pattern, names))) > 1:
        return None
    columns = [column for column in zip(*map(numbers, names), strict=False) if len(set(column)) > 1]
    found = [step for x in columns[0] if (step := _whole(x)) is not None] if columns else []
    return found if len(columns) == 1 and len(set(found)) == len(names) else None


def of_one(name: str, is_orbax: bool) -> int | None:
    """Orbax puts the step last, after any prefix."""
    found = numbers(name)
    return _whole(found[-1]) if len(found) == 1 or (found and is_orbax) else stated(name)


def _whole(number: str) -> int | None:
    return int(number) if number.isdigit() else None
