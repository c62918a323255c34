"""Which tensors belong to a leaf, by their names alone."""

import collections
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from optax_ema._common.names import (
    LayerGroup,
    Rename,
    Stacks,
    matching_prefixes,
    split_path,
    strip_collection,
)
from optax_ema._common.types import Path
from optax_ema._io.convert import tensors

# A tensor's name, and which of the paths that `rename` gives it is meant.
Part: TypeAlias = tuple[str, int]

_OF_LEAVES = dict.fromkeys(("kernel", "scale", "embedding", "w"), "weight")
_OF_LEAVES |= {"b": "bias", "mean": "running_mean", "var": "running_var"}
_OF_TENSORS = {"gamma": "weight", "beta": "bias"}


def keys_of(name: str) -> Path:
    return split_path(name.replace(".", "/"))


def renamed(names: Iterable[str], rename: Rename) -> dict[str, list[Path]]:
    """Each tensor's paths. A key of `rename` with which no name starts applies inside the names."""
    names = list(names)
    used = {old for name in names for old in matching_prefixes(keys_of(name), rename.prefixes)}
    inner = dict.fromkeys(rename.prefixes.keys() - used)
    return {name: rename(name, inner) for name in names}


def runs_of(
    leaves: Mapping[Path, Path], spelled: Mapping[str, list[Path]], stacks: Stacks
) -> dict[Path, LayerGroup[Part]]:
    """For each leaf, one tensor, or else the layers of a stack in `stacked`, or of any other."""
    spare = {(name, i): keys for name, paths in spelled.items() for i, keys in enumerate(paths)}
    found: dict[Path, LayerGroup[Part]] = {}
    ways: list[Callable[[list[tuple[Path, Part]]], list[LayerGroup[Part]]]] = [
        lambda parts: [LayerGroup(keys, (), (), {(): part}) for keys, part in parts],
        stacks.layer_groups,
        lambda parts: stacks.layer_groups(parts, unlisted=True),
    ]
    for way in ways:
        if left := {path: keys for path, keys in leaves.items() if path not in found}:
            found |= _closest(left, way([(keys, part) for part, keys in spare.items()]))
            used = {part for run in found.values() for part in run.by_numbers.values()}
            spare = {part: keys for part, keys in spare.items() if part not in used}
    return {path: found[path] for path in leaves if path in found}


def _closest(
    leaves: Mapping[Path, Path], runs: list[LayerGroup[Part]]
) -> dict[Path, LayerGroup[Part]]:
    """The closest spelling wins, and one that is ambiguous pairs nothing."""
    chosen: dict[Path, int] = {}
    last_keys = [({}, {}), (_OF_LEAVES, {}), (_OF_LEAVES, _OF_TENSORS)]
    for index_form, trim, (of_leaves, of_tensors) in itertools.product(
        (_as_is, _plain_indices), (_as_is, _unwrapped), last_keys
    ):
        sides = collections.defaultdict[Path, tuple[list[Path], list[int]]](lambda: ([], []))
        for path in leaves.keys() - chosen.keys():
            sides[index_form(_ending(trim(leaves[path]), of_leaves))][0].append(path)
        for index in set(range(len(runs))).difference(chosen.values()) if sides else ():
            if (keys := index_form(_ending(runs[index].keys, of_tensors))) in sides:
                sides[keys][1].append(index)
        chosen |= {a[0]: b[0] for a, b in sides.values() if len(a) == len(b) == 1}
    return {path: runs[index] for path, index in chosen.items()}


def _as_is(keys: Path) -> Path:
    return keys


def _unwrapped(keys: Path) -> Path:
    return keys_of(tensors.clean_name(".".join(strip_collection(keys))))


def _ending(keys: Path, others: Mapping[str, str]) -> Path:
    return (*keys[:-1], *(others.get(key, key) for key in keys[-1:]))


def _plain_indices(keys: Path) -> Path:
    """`a/0`, for that and for `a/layers/0`, `a_0` and `a/layers_0`."""
    path = re.sub(r"_(?=\d+(/|$|_\d))", "/", "/".join(keys))
    return split_path(re.sub(r"(^|/)(layers/)+(?=\d+(/|$))", "/", path))
