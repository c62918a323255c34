"""The arguments `rename`, `stacked`, `resize` and `drop`, checked and applied to the leaves.

They say how the model has changed. `rename`, `stacked` and `resize` must each apply to some path,
so that a misspelled one is an error and does not silently start leaves afresh.

`Rename` and `Stacks`, from `_common`, parse the first two. A `Rename` is called with a
path as text, and returns a list of one new path, or an empty list if it drops the leaf.
"""

import fnmatch
from collections.abc import Hashable, Iterable

from optax_ema._common import checks
from optax_ema._common.names import Rename, matching_prefixes, split_path, strip_collection
from optax_ema._common.stacks import Stacks
from optax_ema._common.trees import format_path, strip_value_keys
from optax_ema._common.types import Path, Unchecked
from optax_ema._migrate.leaves import is_flattened, shape_of
from optax_ema._state.classes import Role
from optax_ema._state.inventory import Inventory, StateLeaf

_PATHS_IN_A_MESSAGE = 8


class ModelChanges:
    """What the user's arguments mean for the per-parameter leaves of both sides.

    Attributes:
        paths: The *matching path* of each per-parameter leaf, new or old: the path of its parameter
            after `rename`. An old leaf that `rename` drops has no entry.
        stacks: The argument `stacked`.
        renamed: The new path of each old leaf that `rename` applies to, or None if it drops it.
        resizable: The new leaves that `resize` names.
        may_be_lost: The old leaves that the user allows to be left behind, wholly or in part.
            Naming a leaf in `resize` allows that, even if it then cannot be resized at all.
        drops_everything: Whether `drop` and `rename` let go of every old leaf that has a path.
        may_reorder: Whether `rename` may change the order of the parameters.
    """

    def __init__(
        self,
        new: Inventory,
        old: Inventory,
        *,
        rename: Unchecked,
        stacked: Unchecked,
        resize: Unchecked,
        drop: Unchecked,
    ) -> None:
        new_leaves = [leaf for leaf in new.leaves if leaf.is_per_parameter]
        old_leaves = [leaf for leaf in old.leaves if leaf.is_per_parameter]
        self._rename = Rename(rename)
        self.stacks = Stacks(stacked)

        self.renamed = _renamed_paths(old_leaves, self._rename)
        self.may_reorder = _may_reorder(self.renamed, is_function=callable(rename))
        self.resizable = _resizable_leaves(new_leaves, resize)
        self.paths = _matching_paths([*new_leaves, *old_leaves], self.renamed)
        _check_stacks_apply(self.stacks, self._paths_of(new_leaves), self._paths_of(old_leaves))

        droppable = {leaf for leaf in old_leaves if leaf not in self.paths}
        for pattern in checks.glob_patterns("drop", drop):
            droppable |= _leaves_matching(pattern, old_leaves)
        resizable_paths = self._paths_of(self.resizable)
        resized = {leaf for leaf in old_leaves if self.paths.get(leaf) in resizable_paths}
        self.may_be_lost = droppable | resized
        keeps_some = any(leaf.name and leaf not in droppable for leaf in old.leaves)
        self.drops_everything = bool(droppable) and not keeps_some

        # Adafactor's factors and L-BFGS's history do not have the shapes of their parameters.
        roles = {leaf.role for leaf in (*new_leaves, *old_leaves)}
        has_other_shapes = Role.FACTOR in roles or Role.HISTORY in roles
        self._shapes_are_comparable = not (has_other_shapes or self.resizable or self.stacks.axes)

    def rename_path(self, path: Path) -> list[Path]:
        """Returns a list of an old path after `rename`, or an empty list if `rename` drops it."""
        return self._rename("/".join(path)) if path else [path]

    def parameter_ids(self, leaves: Iterable[StateLeaf]) -> set[Hashable]:
        """Returns an id for the parameter of each leaf, which is the same on both sides.

        Where shapes can be compared, the shape is part of the id, so that a head which is replaced
        by a wider one counts as another parameter. The layers of a stack all have the stack's id.
        """
        kept = [leaf for leaf in leaves if leaf in self.paths]
        if self._shapes_are_comparable:
            return {(self.paths[leaf], shape_of(leaf)) for leaf in kept}
        return {self.stacks.stacked_path(self.paths[leaf]) for leaf in kept}

    def _paths_of(self, leaves: Iterable[StateLeaf]) -> set[Path]:
        return {self.paths[leaf] for leaf in leaves if leaf in self.paths}


def _split_keys(path: Path) -> Path:
    """Returns the path with each key split at its slashes, as a flat dict's `"a/b"` needs."""
    return split_path("/".join(path))


def _matching_paths(
    leaves: list[StateLeaf], renamed: dict[StateLeaf, Path | None]
) -> dict[StateLeaf, Path]:
    """Returns the path by which each leaf is matched, and none for one that `rename` drops."""
    paths = {}
    for leaf in leaves:
        path = renamed.get(leaf, _split_keys(leaf.path))
        if path is not None:
            paths[leaf] = strip_value_keys(path)
    return paths


def _renamed_paths(old_leaves: list[StateLeaf], rename: Rename) -> dict[StateLeaf, Path | None]:
    """Returns the new path of each old leaf that `rename` applies to, or None if it drops it."""
    names = {leaf: "/".join(_split_keys(leaf.name)) for leaf in old_leaves if leaf.name}
    distinct_names = list(dict.fromkeys(names.values()))  # `mu` and `nu` have the same ones.
    _check_prefixes_apply(rename, {split_path(name) for name in distinct_names})

    targets: dict[str, Path | None] = {}
    for name in distinct_names:
        if rename.applies_to(name):
            new_paths = rename(name)
            targets[name] = new_paths[0] if new_paths else None
    _check_targets_differ(targets)
    return {leaf: targets[name] for leaf, name in names.items() if name in targets}


def _check_prefixes_apply(rename: Rename, old_paths: set[Path]) -> None:
    """Raises an error if `rename` has a prefix with which no old path starts."""
    unused = set(rename.prefixes)
    for path in old_paths:
        unused.difference_update(matching_prefixes(path, rename.prefixes))
    if unused:
        raise ValueError(
            f"rename has {_first_few(unused)}, with which no path in old_state starts. Use a "
            f"prefix of its paths, which include {_first_few(old_paths)}. A state under "
            "optax.flatten has no paths."
        )


def _check_targets_differ(targets: dict[str, Path | None]) -> None:
    """Raises an error if `rename` sends two old names to one new path."""
    name_by_target: dict[Path, str] = {}
    for name, target in targets.items():
        if target is None:
            continue
        if target in name_by_target:
            raise ValueError(
                f"rename sends both {name_by_target[target]!r} and {name!r} to "
                f"{format_path(target)}. Keep one."
            )
        name_by_target[target] = name


def _may_reorder(renamed: dict[StateLeaf, Path | None], *, is_function: bool) -> bool:
    """Returns whether `rename` moves or drops some leaf, or may be meant to."""
    if not renamed:
        # A flattened state has no paths to call a function with, so its effect cannot be seen.
        return is_function
    return any(path != _split_keys(leaf.name) for leaf, path in renamed.items())


def _resizable_leaves(new_leaves: list[StateLeaf], resize: Unchecked) -> set[StateLeaf]:
    """Returns the leaves that `resize` names, or raises an error if a pattern names none."""
    candidates = [leaf for leaf in new_leaves if not is_flattened(leaf)]
    resizable = set()
    unused = set()
    for pattern in checks.glob_patterns("resize", resize):
        matches = _leaves_matching(pattern, candidates)
        resizable |= matches
        if not matches:
            unused.add(pattern)
    if unused:
        examples = _first_few(leaf.name for leaf in candidates)
        raise ValueError(
            f"resize has {sorted(unused)}, which no path in opt_state matches. Pass a pattern for "
            f'a whole path, such as "embed/*". The paths include {examples}.'
        )
    return resizable


def _leaves_matching(pattern: str, leaves: list[StateLeaf]) -> set[StateLeaf]:
    """Returns the leaves whose path matches a glob pattern, with Linen's `params/` or without."""
    matches = set()
    for leaf in leaves:
        spellings = ["/".join(leaf.name), "/".join(strip_collection(leaf.name))]
        if not leaf.state.is_optimizer:  # In a user's NamedTuple, errors show the field too.
            spellings.append(str(leaf))
        if any(fnmatch.fnmatchcase(spelling, pattern) for spelling in spellings):
            matches.add(leaf)
    return matches


def _check_stacks_apply(stacks: Stacks, new_paths: set[Path], old_paths: set[Path]) -> None:
    """Raises an error if a path in `stacked` does not lead to the same layers on both sides."""
    for stack in stacks.axes:
        new_inside = {path for path in new_paths if stack in stacks.containing(path)}
        old_inside = {path for path in old_paths if stack in stacks.containing(path)}
        if not _hold_same_layers(stacks, new_inside, old_inside):
            raise ValueError(
                f"stacked has {format_path(stack)}, which is no stack on one side with its layers "
                f"on the other. The new paths include {_first_few(new_inside or new_paths)}, and "
                f"the old ones {_first_few(old_inside or old_paths)}. Pass the path up to the "
                "layers' numbers, and use rename where the two sides differ in it."
            )


def _hold_same_layers(stacks: Stacks, new_paths: set[Path], old_paths: set[Path]) -> bool:
    """Returns whether one side has the other's layers as a stack, or both have the same layout."""
    if not new_paths or not old_paths:
        return False
    if new_paths <= old_paths or old_paths <= new_paths:  # The same call works on every resume.
        return True
    if new_paths & _paths_once_stacked(stacks, old_paths):
        return True
    return bool(old_paths & _paths_once_stacked(stacks, new_paths))


def _paths_once_stacked(stacks: Stacks, layer_paths: set[Path]) -> set[Path]:
    """Returns the paths of the stacks that these layers can make: `layers/w` for `layers/0/w`."""
    groups = stacks.layer_groups((path, path) for path in layer_paths)
    return {group.keys for group in groups}


def _first_few(paths: Iterable[Path]) -> list[str]:
    """Returns the first few distinct paths in sorted order, for a message."""
    return sorted({"/".join(path) for path in paths})[:_PATHS_IN_A_MESSAGE]
