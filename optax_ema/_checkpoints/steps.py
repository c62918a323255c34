"""What the names of checkpoints say about their steps."""

import re
from collections.abc import Sequence

from optax_ema._checkpoints import orbax
from optax_ema._checkpoints.orbax import epath

# The digits of a dtype or of a rank are no step, so they match outside the group.
_NUMBER = re.compile(r"(?:fp|bf|(?<![a-z])(?:int|rank[-_]?))\d+|(\d+)", re.IGNORECASE)
_LABELS = ("step", "checkpoint|ckpt")
_UNITS = {"k": 10**3, "K": 10**3, "M": 10**6}


def numbers(name: str) -> list[str]:
    return [digits for digits in _NUMBER.findall(name) if digits]


def pattern(name: str) -> str:
    """What the names of one series have in common."""
    return _NUMBER.sub(lambda match: "#" if match[1] else match[0], name)


def stated(path: epath.Path) -> int | None:
    """The number that the name calls a step, as `checkpoint-5`, `ckpt5` and Orbax's names do."""
    for label in _LABELS:
        if match := re.search(rf"(?:{label})\D?(\d+)", path.name, re.IGNORECASE):
            return int(match[1])
    match = re.fullmatch(r"(?:.+_)?(\d+)", path.name)
    return int(match[1]) if match and orbax.is_step(path) else None


def unit(path: epath.Path) -> int:
    """1,000 for `step_800k`. The checkpoint's number is 800 all the same."""
    match = re.search(r"\d([kKM])(\.safetensors.*)?$", path.name)
    return _UNITS[match[1]] if match else 1


def is_trainers(path: epath.Path) -> bool:
    """Whether the name is of a kind that trainers give their checkpoints."""
    return stated(path) is not None or bool(re.search(r"(epoch|iter)\D?\d", path.name, re.I))


def is_hugging_face(path: epath.Path) -> bool:
    return bool(re.fullmatch(r"checkpoint-\d+", path.name))


def of_series(paths: Sequence[epath.Path]) -> list[int | None] | None:
    """The one number that differs between names that are otherwise alike, if it is a whole one."""
    patterns = {pattern(path.name) for path in paths}
    if len(patterns) > 1:
        return None
    columns = zip(*(numbers(path.name) for path in paths), strict=True)
    differing = [(i, column) for i, column in enumerate(columns) if len(set(map(int, column))) > 1]
    if len(differing) != 1:
        return None
    ((index, column),) = differing
    follows_a_point = index > 0 and patterns.pop().split("#")[index] == "."
    # 0.25 and 0.5 are fractions. Those of gpt2.500 and gpt2.1000 would not end in 0.
    is_fraction = follows_a_point and not any(re.fullmatch(r"\d+0", digits) for digits in column)
    return None if is_fraction and len(set(map(len, column))) > 1 else list(map(int, column))


def of_one(path: epath.Path) -> int | None:
    found = numbers(path.name)
    return int(found[0]) if len(found) == 1 else stated(path)
