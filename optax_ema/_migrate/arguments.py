"""`rename`, `resize`, `drop` and `stacked`, checked against the paths that the two states have."""

import fnmatch
from collections.abc import Iterable

import numpy as np

from optax_ema._common import checks
from optax_ema._common.names import Rename, Stacks, matching_prefixes, split_path, strip_collection
from optax_ema._common.trees import format_path
from optax_ema._common.types import Path, Unchecked
from optax_ema._state.inventory import StateLeaf


def split_keys(path: Path) -> Path:
    """A flat dict may have a whole path in one key."""
    return split_path("/".join(path))


def is_flattened(leaf: StateLeaf) -> bool:
    """Whether it may be the one vector that `optax.flatten` makes of all the parameters."""
    return bool(leaf.field) and not leaf.name and np.ndim(leaf.value) == 1


def renamed(leaves: list[StateLeaf], rule: Rename) -> dict[StateLeaf, Path | None]:
    """The new path of each old leaf that `rename` speaks of."""
    names = {x: "/".join(split_keys(x.name)) for x in leaves if x.name}
    paths = set(map(split_path, names.values()))
    used = {prefix for path in paths for prefix in matching_prefixes(path, rule.prefixes)}
    if unused := rule.prefixes.keys() - used:
        raise ValueError(
            f"rename has {_some(unused)}, with which no path in old_state starts. Use a prefix of "
            f"its paths, which include {_some(paths)}. A state under optax.flatten has no paths."
        )
    spoken_of = filter(rule.applies_to, dict.fromkeys(names.values()))
    targets = {name: next(iter(rule(name)), None) for name in spoken_of}
    origins = dict[Path, str]()
    for name, target in targets.items():
        if target is not None and origins.setdefault(target, name) != name:
            raise ValueError(
                f"rename sends both {origins[target]!r} and {name!r} to {format_path(target)}. Keep one."
            )
    return {leaf: targets[name] for leaf, name in names.items() if name in targets}


def matched(leaves: list[StateLeaf], pattern: str) -> set[StateLeaf]:
    """Those whose path matches, with Linen's collection or without."""
    matches = set()
    for leaf in leaves:
        texts = ["/".join(leaf.name), "/".join(strip_collection(leaf.name))]
        if not leaf.state.is_optimizer:  # In a user's NamedTuple, errors show the field too.
            texts.append(str(leaf))
        if any(fnmatch.fnmatchcase(text, pattern) for text in texts):
            matches.add(leaf)
    return matches


def resized(leaves: list[StateLeaf], resize: Unchecked) -> set[StateLeaf]:
    named = [leaf for leaf in leaves if not is_flattened(leaf)]
    found = {pattern: matched(named, pattern) for pattern in checks.glob_patterns("resize", resize)}
    if unused := sorted(pattern for pattern, matches in found.items() if not matches):
        raise ValueError(
            f"resize has {unused}, which no path in opt_state matches. Pass a pattern for a "
            f'whole path, such as "embed/*". The paths include {_some(x.name for x in named)}.'
        )
    return set().union(*found.values())


def check_stacks(stacks: Stacks, news: set[Path], olds: set[Path]) -> None:
    """Each path must lead to a stack and its layers, or to leaves that need no stacking."""

    def made_of(layers: set[Path]) -> set[Path]:
        return {run.keys for run in stacks.layer_groups((keys, keys) for keys in layers)}

    for path in stacks.axes:
        ours, theirs = (
            {keys for keys in own if path in stacks.containing(keys)} for own in (news, olds)
        )
        is_same = ours and theirs and (ours <= theirs or theirs <= ours)
        if not (is_same or ours & made_of(theirs) or theirs & made_of(ours)):
            raise ValueError(
                f"stacked has {format_path(path)}, which is no stack on one side with its layers on the "
                f"other. The new paths include {_some(ours or news)}, and the old ones "
                f"{_some(theirs or olds)}. Pass the path up to the layers' numbers, and "
                "use rename where the two sides differ in it."
            )


def _some(paths: Iterable[Path]) -> list[str]:
    return sorted({"/".join(path) for path in paths})[:8]
